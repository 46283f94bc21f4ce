//! Runs a real server program, such as nginx or Redis, on a reserved loopback port.

use std::fs::File;
use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process_group};
use tempfile::TempDir;
use tokio::net::{TcpSocket, TcpStream};

/// Dropping it kills the program and its children. If the test is failing, its log is printed.
pub struct Server {
    pub address: SocketAddr,
    dir: TempDir,
    command: Option<Command>,
    child: Option<Child>,
    _port: TcpSocket,
}

impl Server {
    /// Reserves a port and a directory, so that the program's config can be written before it runs.
    pub fn reserve() -> Self {
        let (_port, address) = super::port::reserve_port();
        Self {
            address,
            dir: tempfile::tempdir().unwrap(),
            command: None,
            child: None,
            _port,
        }
    }

    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    pub fn write(&self, file: &str, text: &str) {
        std::fs::write(self.dir().join(file), text).unwrap();
    }

    /// A command that runs in the server's directory. Debian installs some servers outside a user's PATH, and
    /// the `rabbitmq-server` that it puts there would use the system's own data.
    pub fn command(&self, program: &str, args: &[&str]) -> Command {
        let path = format!(
            "/usr/lib/rabbitmq/bin:{}:/usr/sbin",
            std::env::var("PATH").unwrap()
        );
        let mut command = Command::new(program);
        command.args(args).current_dir(self.dir()).env("PATH", path);
        command.stdin(Stdio::null()).process_group(0);
        command
    }

    pub async fn run(self, program: &str, args: &[&str]) -> Self {
        let command = self.command(program, args);
        self.run_command(command).await
    }

    pub async fn run_command(mut self, command: Command) -> Self {
        self.command = Some(command);
        self.start().await;
        self
    }

    /// Starts the program again, and waits until it listens.
    pub async fn start(&mut self) {
        let log = File::options()
            .create(true)
            .append(true)
            .open(self.dir().join("log"))
            .unwrap();
        let command = self.command.as_mut().unwrap();
        let spawned = command.stdout(log.try_clone().unwrap()).stderr(log).spawn();
        let child = self
            .child
            .insert(spawned.unwrap_or_else(|error| panic!("{command:?}: {error}")));
        let started = Instant::now();
        while TcpStream::connect(self.address).await.is_err() {
            assert!(child.try_wait().unwrap().is_none(), "{command:?} exited");
            // RabbitMQ takes long to start on a busy machine.
            assert!(
                started.elapsed() < Duration::from_mins(3),
                "{command:?} does not listen"
            );
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    #[allow(dead_code, reason = "only the tests of brokers use it")]
    pub fn signal(&self, signal: Signal) {
        kill_process_group(Pid::from_child(self.child.as_ref().unwrap()), signal).unwrap();
    }

    /// Ends the program as `kill -9` does.
    pub fn kill(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = kill_process_group(Pid::from_child(&child), Signal::KILL);
            let _ = child.wait();
        }
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.dir().join("log")).unwrap_or_default()).into()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            eprintln!("the server's log:\n{}", self.log());
        }
    }
}

/// Tinyproxy, which requires the user `relay` and the password `proxy-password`.
pub async fn tinyproxy() -> Server {
    let server = Server::reserve();
    let config = format!(
        "Port {}\nListen 127.0.0.1\nTimeout 600\nLogLevel Connect\nBasicAuth relay proxy-password\n",
        server.address.port()
    );
    server.write("proxy.conf", &config);
    server.run("tinyproxy", &["-d", "-c", "proxy.conf"]).await
}

/// Runs `openssl` in `dir`. The arguments are split on spaces.
pub fn openssl(dir: &Path, args: &str) {
    let output = Command::new("openssl")
        .args(args.split(' '))
        .current_dir(dir)
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
}

/// Writes `ca.pem`, and the certificates `server.pem` and `client.pem` that it signed, each with its `.key`.
pub fn write_certificates(dir: &Path) {
    let key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";
    openssl(
        dir,
        &format!("req -x509 {key} -subj /CN=ca -keyout ca.key -out ca.pem"),
    );
    for name in ["server", "client"] {
        openssl(
            dir,
            &format!(
                "req -x509 {key} -subj /CN={name} -CA ca.pem -CAkey ca.key -keyout {name}.key -out {name}.pem \
             -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
            ),
        );
    }
}
