//! A relay under test. It is either the binary, or the library running on a clock that the test advances.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::join_all;
use hookhold::{Clock, Config};
use http::Request;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::http::{self as client, Connection, HttpResponse};
use super::process::Process;
use super::{CommandOutput, Receiver, SECRET, Webhook, eventually, hookhold, run};

/// The token of a [`Setup`], unless a test sets another.
pub const ADMIN_TOKEN: &str = "the-usual-admin-token";

#[derive(Clone)]
pub enum Store {
    Sqlite,
    Postgres(String),
}

/// A config and its directory, which outlive any one run of the relay.
#[derive(Clone)]
pub struct Setup {
    dir: Arc<TempDir>,
    config: toml::Table,
}

impl Setup {
    /// A config with one Omnara source named `omnara`, and no target.
    pub fn without_targets() -> Self {
        Self { dir: Arc::new(tempfile::tempdir().unwrap()), config: toml::Table::new() }.with(&format!(
            "ingest.listen = '127.0.0.1:0'\nadmin = {{ listen = '127.0.0.1:0', token = '{ADMIN_TOKEN}' }}\nsources.omnara = {{ kind = 'omnara', secrets = ['{SECRET}'] }}"
        ))
    }

    /// A config with one Omnara source named `omnara`, and one target named `app`.
    pub fn to(app: &Receiver) -> Self {
        Self::without_targets().with(&format!("targets.app.url = '{}'", app.url()))
    }

    /// Merges this TOML into the config, replacing keys that are already set.
    pub fn with(mut self, more: &str) -> Self {
        merge(&mut self.config, more.parse().unwrap());
        self
    }

    /// Removes a key such as `targets.app` from the config.
    pub fn without(mut self, dotted: &str) -> Self {
        let mut names = dotted.split('.');
        let key = names.next_back().unwrap();
        let table = names.fold(&mut self.config, |table, name| {
            table[name].as_table_mut().unwrap()
        });
        table.remove(key).unwrap();
        self
    }

    pub fn on(self, store: &Store) -> Self {
        match store {
            Store::Sqlite => self,
            Store::Postgres(url) => self.with(&format!("store.url = '{url}'")),
        }
    }

    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    pub fn database(&self) -> PathBuf {
        self.dir().join("hookhold-data/hookhold.db")
    }

    /// Writes `hookhold.toml`.
    pub fn write(&self) -> PathBuf {
        let file = self.dir().join("hookhold.toml");
        std::fs::write(&file, self.config.to_string()).unwrap();
        file
    }

    /// Runs a command in the config's directory, and waits for it to exit.
    pub async fn run(&self, args: &[&str]) -> CommandOutput {
        self.write();
        run(&mut hookhold(self.dir(), args)).await
    }

    pub async fn start(&self) -> Relay {
        self.write();
        self.start_as(&mut hookhold(self.dir(), &["serve"])).await
    }

    pub async fn replace(&self) -> Result<Relay, String> {
        self.write();
        self.try_start_as(&mut hookhold(self.dir(), &["serve", "--replace"]))
            .await
    }

    /// Starts the relay in a private mount namespace, after running this shell script in it.
    pub async fn start_with_mounts(&self, script: &str) -> Relay {
        self.write();
        let mut command = Command::new("unshare");
        command.args((!rustix::process::geteuid().is_root()).then_some("--map-root-user"));
        command.args([
            "--mount",
            "sh",
            "-c",
            &format!("{script} && exec \"$0\" serve"),
            env!("CARGO_BIN_EXE_hookhold"),
        ]);
        self.start_as(command.current_dir(self.dir())).await
    }

    /// Starts any command that runs `hookhold serve`, and reads the listen addresses from its log.
    pub async fn start_as(&self, command: &mut Command) -> Relay {
        let started = self.try_start_as(command).await;
        started.unwrap_or_else(|log| panic!("the relay did not start:\n{log}"))
    }

    /// Returns the relay's log if it exits before it listens.
    pub async fn try_start(&self) -> Result<Relay, String> {
        self.write();
        self.try_start_as(&mut hookhold(self.dir(), &["serve"]))
            .await
    }

    async fn try_start_as(&self, command: &mut Command) -> Result<Relay, String> {
        let mut process = Process::spawn(
            command,
            self.dir().join(format!("{:x}.log", fastrand::u64(..))),
        );
        let (ingest, admin) = eventually("the relay listens", async || {
            if !process.is_running() {
                return Some(Err(process.log()));
            }
            addresses(&process.log()).map(Ok)
        })
        .await?;
        Ok(Relay {
            ingest,
            admin,
            setup: self.clone(),
            clock: Clock::default(),
            running: Running::Binary(process),
        })
    }

    /// Runs the relay in this process, which requires a multi-threaded runtime.
    pub async fn start_on(&self, clock: &Clock) -> Relay {
        let relay = hookhold::Relay::start(Config::load(self.write()).unwrap(), clock.clone())
            .await
            .unwrap();
        let ingest = relay.ingest_address();
        let admin = relay.admin_address();
        Relay {
            ingest,
            admin,
            setup: self.clone(),
            clock: clock.clone(),
            running: Running::Library(Box::new(relay)),
        }
    }
}

fn merge(into: &mut toml::Table, more: toml::Table) {
    for (key, value) in more {
        match (into.get_mut(&key), value) {
            (Some(toml::Value::Table(into)), toml::Value::Table(more)) => merge(into, more),
            (_, value) => drop(into.insert(key, value)),
        }
    }
}

fn addresses(log: &str) -> Option<(SocketAddr, SocketAddr)> {
    let between = |before: &str, after| {
        log.split_once(before)?
            .1
            .split_once(after)
            .map(|(between, _)| between)
    };
    let address = |text: &str| text.rsplit("//").next()?.split('/').next()?.parse().ok();
    let ingest = between("  source  ", ',').or(between("\"ingest\":\"", '"'))?;
    let admin = between("  dashboard  ", '\n').or(between("\"admin\":\"", '"'))?;
    address(ingest).zip(address(admin))
}

enum Running {
    Binary(Process),
    Library(Box<hookhold::Relay>),
}

/// A running relay. Dropping it kills it, as `kill -9` does.
pub struct Relay {
    pub ingest: SocketAddr,
    pub admin: SocketAddr,
    clock: Clock,
    running: Running,
    setup: Setup,
}

impl Relay {
    /// Unix seconds, by the relay's clock.
    pub fn now(&self) -> i64 {
        self.clock.now() / 1000
    }

    pub async fn post(&self, webhook: &Webhook) -> HttpResponse {
        client::send(self.ingest, webhook.request(self.now())).await
    }

    /// Posts an event, asserts that it is acknowledged as new, and returns its event id.
    pub async fn accept(&self, webhook: &Webhook) -> String {
        let response = self.post(webhook).await;
        assert!(
            response.status == 200 && response.json()["duplicate"] == false,
            "{response:?}"
        );
        response.json()["id"].as_str().unwrap().to_owned()
    }

    /// Posts the events concurrently, in no particular order, and asserts that each is acknowledged.
    pub async fn accept_all(&self, webhooks: &[Webhook]) {
        join_all(
            webhooks
                .chunks(webhooks.len().div_ceil(16))
                .map(async |chunk| {
                    let mut connection = Connection::open(self.ingest).await.unwrap();
                    for webhook in chunk {
                        let response = connection.send(webhook.request(self.now())).await.unwrap();
                        assert_eq!(response.status, 200, "{response:?}");
                    }
                }),
        )
        .await;
    }

    /// Posts this many new events, and returns their webhook ids.
    pub async fn accept_many(&self, count: usize) -> std::collections::HashSet<String> {
        let webhooks: Vec<_> = std::iter::repeat_with(Webhook::unique)
            .take(count)
            .collect();
        self.accept_all(&webhooks).await;
        webhooks.into_iter().map(|webhook| webhook.id).collect()
    }

    /// Calls the admin listener, with the config's token if it has one.
    pub async fn call(&self, method: &str, path: &str, body: Option<Value>) -> HttpResponse {
        let mut request = Request::builder()
            .method(method)
            .uri(path)
            .header("content-type", "application/json");
        if let Some(token) = self.token() {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        client::send(
            self.admin,
            request
                .body(body.map_or(Bytes::new(), |body| body.to_string().into()))
                .unwrap(),
        )
        .await
    }

    /// Sends a request to the admin listener. If it has no `authorization`, it gets [`ADMIN_TOKEN`].
    pub async fn send_admin(&self, mut request: Request<Bytes>) -> HttpResponse {
        request
            .headers_mut()
            .entry("authorization")
            .or_insert(format!("Bearer {ADMIN_TOKEN}").parse().unwrap());
        client::send(self.admin, request).await
    }

    pub fn token(&self) -> Option<&str> {
        self.setup.config["admin"].get("token")?.as_str()
    }

    /// Sends a GET to a path under `/api/v1/`, and asserts that it succeeds.
    pub async fn api_get(&self, path: &str) -> Value {
        let response = self.call("GET", &format!("/api/v1/{path}"), None).await;
        assert_eq!(response.status, 200, "{response:?}");
        response.json()
    }

    /// Sends a POST to a path under `/api/v1/`, and asserts that it succeeds.
    pub async fn api_post(&self, path: &str, body: Value) -> Value {
        let response = self
            .call("POST", &format!("/api/v1/{path}"), Some(body))
            .await;
        assert_eq!(response.status, 200, "{response:?}");
        response.json()
    }

    /// Waits for the status to have this value at this JSON pointer, and returns the status.
    pub async fn wait_for(&self, pointer: &str, value: impl Into<Value>) -> Value {
        let value = value.into();
        let check = async || {
            Some(self.api_get("status").await)
                .filter(|status| status.pointer(pointer) == Some(&value))
        };
        eventually(&format!("{pointer} is {value}"), check).await
    }

    /// Waits for a diagnostic with this code, and returns it.
    pub async fn diagnostic(&self, code: &str) -> Value {
        let find = async || {
            let status = self.api_get("status").await;
            status["diagnostics"]
                .as_array()?
                .iter()
                .find(|diagnostic| diagnostic["code"] == code)
                .cloned()
        };
        eventually(&format!("the status has the diagnostic {code}"), find).await
    }

    pub async fn wait_until_well(&self) {
        self.wait_for("/diagnostics", json!([])).await;
    }

    /// Waits until no delivery is pending. After that, a test can assert that something was never sent.
    pub async fn drain(&self) {
        let drained = self
            .api_post(
                "drain",
                json!({ "timeout_seconds": super::TEST_TIMEOUT.as_secs() - 5 }),
            )
            .await;
        assert_eq!(drained["pending"], 0, "{}", self.api_get("status").await);
    }

    /// The value of one series, named in full with its labels.
    pub async fn metric(&self, series: &str) -> Option<f64> {
        let text = client::get(self.admin, "/metrics").await.text();
        text.lines()
            .find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
    }

    /// Builds a CLI command that connects to this relay.
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = hookhold(self.setup.dir(), args);
        command
            .env("HOOKHOLD_ADMIN", format!("http://{}", self.admin))
            .envs(self.token().map(|token| ("HOOKHOLD_ADMIN_TOKEN", token)));
        command
    }

    pub async fn cli(&self, args: &[&str]) -> CommandOutput {
        run(&mut self.command(args)).await
    }

    fn process(&self) -> &Process {
        let Running::Binary(process) = &self.running else {
            panic!("this relay is not a process")
        };
        process
    }

    pub fn pid(&self) -> Pid {
        self.process().pid()
    }

    pub fn log(&self) -> String {
        self.process().log()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    /// Reloads the relay with a new config, as SIGHUP does, and waits until it has been applied.
    pub async fn reload(&self, setup: &Setup) {
        let file = setup.write();
        if let Running::Library(relay) = &self.running {
            return relay.reload(Config::load(file).unwrap());
        }
        let reloads = || self.log().matches("reloaded the config").count();
        let before = reloads();
        self.signal(Signal::HUP);
        super::until("the relay has reloaded", async || reloads() > before).await;
    }

    pub async fn wait_for_exit(&mut self) {
        if let Running::Binary(process) = &mut self.running {
            process.exit_code().await;
        }
    }

    /// Stops the relay as SIGTERM does. Returns its log, or an empty string if it ran in this process.
    pub async fn stop(mut self) -> String {
        match &mut self.running {
            Running::Library(relay) => relay
                .run_until(async {})
                .await
                .map(|()| String::new())
                .unwrap(),
            Running::Binary(process) => {
                kill_process(process.pid(), Signal::TERM).unwrap();
                assert_eq!(process.exit_code().await, Some(0));
                process.log()
            }
        }
    }
}
