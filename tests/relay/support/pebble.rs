//! Pebble, which is a real ACME authority, with a DNS server that resolves every name to loopback.

use std::net::SocketAddr;
use std::process::Command;

use ::http::Request;
use serde_json::json;
use tempfile::TempDir;
use tokio::net::{TcpSocket, TcpStream};

use super::port::reserve_port;
use super::process::Process;
use super::server::Server;
use super::{https, until};

pub struct Pebble {
    /// Where the authority connects to validate a domain, in place of port 443.
    pub validated: SocketAddr,
    directory: SocketAddr,
    management: SocketAddr,
    dns: SocketAddr,
    processes: Vec<Process>,
    dir: TempDir,
    _ports: [TcpSocket; 4],
}

impl Pebble {
    pub async fn start() -> Self {
        let ports = [(); 4].map(|()| reserve_port());
        let [validated, directory, management, dns] = ports.each_ref().map(|(_, address)| *address);
        let dir = tempfile::tempdir().unwrap();
        let pair = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
        let config = json!({ "pebble": {
            "listenAddress": directory, "managementListenAddress": management,
            "certificate": "cert.pem", "privateKey": "key.pem",
            "httpPort": validated.port(), "tlsPort": validated.port(),
        } });
        for (name, text) in [
            ("config.json", config.to_string()),
            ("cert.pem", pair.cert.pem()),
            ("key.pem", pair.signing_key.serialize_pem()),
        ] {
            std::fs::write(dir.path().join(name), text).unwrap();
        }
        let mut pebble = Self {
            validated,
            directory,
            management,
            dns,
            processes: Vec::new(),
            dir,
            _ports: ports.map(|(socket, _)| socket),
        };
        pebble.resume().await;
        pebble
    }

    pub fn stop(&mut self) {
        self.processes.clear();
    }

    /// The authority starts with a new root, and with no accounts.
    pub async fn resume(&mut self) {
        let dns = self.dns.to_string();
        let mut resolver = Command::new("pebble-challtestsrv");
        resolver.args(["-dns01", &dns, "-management", "127.0.0.1:0"]);
        resolver.args(["-defaultIPv6=", "-http01=", "-https01=", "-tlsalpn01="]);
        let mut authority = Command::new("pebble");
        authority.args(["-config", "config.json", "-dnsserver", &dns]);
        authority.envs([("PEBBLE_VA_NOSLEEP", "1"), ("PEBBLE_WFE_NONCEREJECT", "0")]);
        for (name, mut command) in [("resolver", resolver), ("authority", authority)] {
            command
                .current_dir(&self.dir)
                .stdout(std::process::Stdio::null());
            self.processes
                .push(Process::spawn(&mut command, self.dir.path().join(name)));
        }
        for address in [self.dns, self.directory, self.management] {
            until("Pebble listens", async || {
                assert!(
                    self.processes.iter_mut().all(Process::is_running),
                    "Pebble did not start"
                );
                TcpStream::connect(address).await.is_ok()
            })
            .await;
        }
    }

    /// The `[ingest]` table of a relay that this authority can validate.
    pub fn config(&self) -> String {
        format!(
            "[ingest]
             listen = '{}'
             acme = {{ domains = ['hooks.test'], contact = 'ops@example.com', directory = 'https://{}/dir', ca_file = '{}' }}",
            self.validated,
            self.directory,
            self.dir.path().join("cert.pem").display()
        )
    }

    /// This version of Pebble has no renewal information, so nginx serves a directory that adds it, with a window that has passed.
    /// Returns the server, whose `asked.log` lists the requests for it, and the config that uses it.
    pub async fn wanting_renewals(&self) -> (Server, String) {
        let server = Server::reserve();
        let (address, pebble, dir) = (server.address, self.directory, self.dir.path().display());
        let directory = json!({
            "newNonce": format!("https://{pebble}/nonce-plz"), "newAccount": format!("https://{pebble}/sign-me-up"),
            "newOrder": format!("https://{pebble}/order-plz"), "renewalInfo": format!("https://{address}/renewal-info"),
        });
        let window = json!({ "suggestedWindow": { "start": "2020-01-01T00:00:00Z", "end": "2020-01-02T00:00:00Z" } });
        let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|name| format!("{name}_temp_path {name};"))
            .concat();
        server.write("nginx.conf", &format!(
            "daemon off; pid nginx.pid; events {{}} http {{ {temporary} access_log off; server {{
                listen {address} ssl; ssl_certificate {dir}/cert.pem; ssl_certificate_key {dir}/key.pem;
                location /dir {{ return 200 '{directory}'; }}
                location /renewal-info/ {{ access_log asked.log; add_header Retry-After 21600; return 200 '{window}'; }}
            }} }}"
        ));
        let config = self
            .config()
            .replace(&pebble.to_string(), &address.to_string());
        (
            server
                .run("nginx", &["-p", ".", "-e", "stderr", "-c", "nginx.conf"])
                .await,
            config,
        )
    }

    /// The root of the certificates that it issues, as PEM.
    pub async fn root(&self) -> String {
        let own = std::fs::read_to_string(self.dir.path().join("cert.pem")).unwrap();
        let request = Request::get("/roots/0").body(Default::default()).unwrap();
        let response = https::send(self.management, "127.0.0.1", &own, request);
        response.await.unwrap().0.text()
    }
}
