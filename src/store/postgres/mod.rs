//! The store in PostgreSQL, shared by replicas.
//!
//! Every write holds one advisory lock, so the cluster has one writer at a time, as SQLite does. Copies
//! cannot race, nothing can deadlock, and group commit spreads the lock's cost over a batch.

mod batch;
mod engine;
mod listen;
mod session;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio_postgres::Config;
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::engine::Engine;
use super::notice::Board;
use super::sql::{Sql, params};
use super::{Error, Result};
use crate::net::tls;
use engine::PostgresEngine;
use session::PostgresSession;

const MIGRATIONS: &[&str] = &[include_str!("../../../schema/postgres/0001_outbox.sql")];
const OLDEST_SERVER: i64 = 15_00_00;

/// `Config` hides its password when printed.
#[derive(Clone, Debug, PartialEq)]
pub struct PostgresSettings {
    config: Box<Config>,
    ca_file: Option<PathBuf>,
}

impl PostgresSettings {
    /// The error completes "the URL …", and never quotes it.
    pub fn new(url: &str, ca_file: Option<PathBuf>) -> std::result::Result<Self, &'static str> {
        // Whenever TLS is used the server's certificate and name are checked, which is what these ask for.
        let url = url
            .replace("sslmode=verify-full", "sslmode=require")
            .replace("sslmode=verify-ca", "sslmode=require");
        let mut config: Config = url.parse().ok().filter(|_| url.starts_with("postgres")).ok_or(
            "is not a PostgreSQL URL that hookhold can read: write postgres://user:password@host/database, with \
             special characters percent-encoded, and name any root certificate in ca_file",
        )?;
        if config.get_application_name().is_none() {
            config.application_name("hookhold");
        }
        config.connect_timeout(Duration::from_secs(2)).tcp_user_timeout(Duration::from_secs(10));
        config.keepalives_idle(Duration::from_secs(15));
        Ok(Self { config: Box::new(config), ca_file })
    }

    /// Where it is, with no credentials.
    pub fn place(&self) -> String {
        let host = self.config.get_hosts().first().map_or_else(String::new, |host| match host {
            tokio_postgres::config::Host::Tcp(name) => name.clone(),
            tokio_postgres::config::Host::Unix(dir) => dir.display().to_string(),
        });
        let port = self.config.get_ports().first().unwrap_or(&5432);
        format!("PostgreSQL at {host}:{port}/{}", self.config.get_dbname().unwrap_or_default())
    }
}

#[derive(Clone)]
struct Server {
    config: Arc<Config>,
    tls: MakeRustlsConnect,
    runtime: Handle,
}

pub struct Database {
    server: Server,
    _listening: DropGuard,
}

/// Blocks, on a thread that belongs to the runtime.
pub fn open(settings: &PostgresSettings, board: Board) -> Result<(Database, PostgresEngine)> {
    let tls = MakeRustlsConnect::new(tls::client(settings.ca_file.as_deref()).map_err(Error::Failed)?);
    let server = Server { config: Arc::new((*settings.config).clone()), tls, runtime: Handle::current() };
    let opened =
        PostgresEngine::new(server.clone()).and_then(|mut engine| migrate(&mut engine).map(|()| engine));
    let engine =
        opened.map_err(|cause| Error::Failed(format!("cannot open {}: {cause}", settings.place())))?;
    let stop = CancellationToken::new();
    server.runtime.spawn(stop.clone().run_until_cancelled_owned(listen::listen(server.clone(), board)));
    Ok((Database { server, _listening: stop.drop_guard() }, engine))
}

/// Under the writers' lock, so replicas that start together take turns.
fn migrate(engine: &mut PostgresEngine) -> Result<()> {
    let mut tries = 0;
    while let Err(cause) = engine.begin() {
        engine.roll_back(&cause);
        tries += 1;
        if tries == 5 {
            return Err(cause);
        }
    }
    let mut sql = Sql(engine.session());
    if sql.value("SELECT CAST(current_setting('server_version_num') AS BIGINT)", &[])? < Some(OLDEST_SERVER) {
        return Err(Error::Failed("hookhold needs PostgreSQL 15 or later".into()));
    }
    sql.execute("CREATE TABLE IF NOT EXISTS hookhold_migrations (version BIGINT PRIMARY KEY)", &[])?;
    let version: i64 = sql.value("SELECT max(version) FROM hookhold_migrations", &[])?.unwrap_or(0);
    let known = usize::try_from(version).ok().filter(|&version| version <= MIGRATIONS.len());
    let applied = known.ok_or_else(|| Error::newer(version, MIGRATIONS.len()))?;
    for (at, migration) in MIGRATIONS.iter().enumerate().skip(applied) {
        engine.script(migration).map_err(|cause| {
            Error::Failed(format!(
                "{cause}. Give hookhold a database or a schema of its own, where it may create tables"
            ))
        })?;
        engine
            .session()
            .execute("INSERT INTO hookhold_migrations (version) VALUES (?1)", &params![at + 1])?;
    }
    engine.script("COMMIT")
}

impl Database {
    pub fn connect(&self) -> Result<PostgresSession> {
        PostgresSession::connect(&self.server)
    }
}
