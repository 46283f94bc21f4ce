//! A real PostgreSQL server in a temporary directory.

use std::fs::Permissions;
use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;
use tokio::net::TcpSocket;

/// The user that runs the server when the tests run as root, because PostgreSQL refuses to run as root.
const NOBODY: u32 = 65_534;

pub struct Postgres {
    dir: TempDir,
    port: (TcpSocket, SocketAddr),
}

fn chown_to_server(path: &Path) {
    if rustix::process::geteuid().is_root() {
        std::os::unix::fs::chown(path, Some(NOBODY), Some(NOBODY)).unwrap();
    }
}

/// Makes the command run as the server's user, if the tests run as root.
pub fn drop_root(command: &mut Command) {
    if rustix::process::geteuid().is_root() {
        command.uid(NOBODY).gid(NOBODY);
    }
}

impl Postgres {
    pub fn start() -> Self {
        let server = Self {
            dir: tempfile::tempdir().unwrap(),
            port: super::port::reserve_port(),
        };
        chown_to_server(server.dir.path());
        server.run(
            "initdb",
            &[
                "--no-sync",
                "--no-locale",
                "--encoding=UTF8",
                "--auth=trust",
                "--username=relay",
            ],
        );
        server.control("start");
        server
    }

    /// Starts a copy of this server, as a standby is once it has been promoted.
    pub fn promoted_copy(&self) -> Self {
        let copy = Self {
            dir: tempfile::tempdir().unwrap(),
            port: super::port::reserve_port(),
        };
        chown_to_server(copy.dir.path());
        copy.run(
            "pg_basebackup",
            &[
                "--no-sync",
                "--checkpoint=fast",
                "--pgdata=data",
                "--dbname",
                &self.url(),
            ],
        );
        copy.control("start");
        copy
    }

    pub fn restart_as_standby(&self) {
        let signal = self.dir.path().join("data/standby.signal");
        std::fs::write(&signal, "").unwrap();
        chown_to_server(&signal);
        self.control("restart");
    }

    pub fn address(&self) -> SocketAddr {
        self.port.1
    }

    pub fn url(&self) -> String {
        Self::url_at(self.address())
    }

    /// The URL for an address that forwards to a server.
    pub fn url_at(address: SocketAddr) -> String {
        format!("postgres://relay@{address}/postgres")
    }

    /// Runs `pg_ctl` with `start`, `stop` or `restart`. The server is stopped abruptly, as in a crash.
    pub fn control(&self, action: &str) {
        let options = format!(
            "-p {} -c listen_addresses=127.0.0.1 -c unix_socket_directories=",
            self.port.1.port()
        );
        self.run(
            "pg_ctl",
            &[
                action,
                "--wait",
                "--mode=immediate",
                "--log=server.log",
                "-o",
                &options,
            ],
        );
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.dir.path().join("server.log")).unwrap()
    }

    /// Restarts it with TLS.
    pub fn serve_tls(&self, certificate: &str, key: &str) {
        for (name, pem) in [("server.crt", certificate), ("server.key", key)] {
            let file = self.dir.path().join("data").join(name);
            std::fs::write(&file, pem).unwrap();
            std::fs::set_permissions(&file, Permissions::from_mode(0o600)).unwrap();
            chown_to_server(&file);
        }
        self.sql("ALTER SYSTEM SET ssl = on");
        self.control("restart");
    }

    /// Runs the statements and returns their output, with columns joined by `|`. A store's tables need no
    /// schema name.
    pub fn sql(&self, statements: &str) -> String {
        let url = format!("{}?options=-csearch_path%3Dhookhold,public", self.url());
        self.run(
            "psql",
            &["-XAtq", "-v", "ON_ERROR_STOP=1", "-c", statements, &url],
        )
    }

    fn run(&self, program: &str, args: &[&str]) -> String {
        let output = self.command(program).args(args).output().unwrap();
        assert!(output.status.success(), "{program} {args:?}: {output:?}");
        String::from_utf8_lossy(&output.stdout).trim().to_owned()
    }

    fn command(&self, program: &str) -> Command {
        // Debian keeps the server's programs off the PATH.
        let versions = std::fs::read_dir("/usr/lib/postgresql")
            .into_iter()
            .flatten()
            .flatten();
        let newest = versions
            .map(|version| version.path().join("bin").join(program))
            .filter(|path| path.exists())
            .max();
        let mut command = Command::new(newest.unwrap_or_else(|| PathBuf::from(program)));
        command
            .current_dir(self.dir.path())
            .env("PGDATA", self.dir.path().join("data"));
        drop_root(&mut command);
        command
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        let _ = self
            .command("pg_ctl")
            .args(["stop", "--wait", "--mode=immediate"])
            .output();
    }
}
