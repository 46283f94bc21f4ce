//! An open store: its three handles, and what they share.

use std::sync::Arc;

use futures_util::FutureExt;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::admin::handle::Admin;
use super::agents::handle::Agents;
use super::backend::{Backend, Database};
use super::context::Context;
use super::error::Result;
use super::health::Health;
use super::lease::ReplicaLease;
use super::metadata;
use super::notifier::Notifications;
use super::outbox::handle::Outbox;
use super::outbox::insert;
use super::postgres::{self, PostgresSettings};
use super::sqlite::{self, SqliteSettings};
use crate::telemetry::TaskFailures;
use crate::time::{Clock, Timestamp};

#[derive(Clone, Debug, PartialEq)]
pub enum Location {
    Sqlite(SqliteSettings),
    Postgres(PostgresSettings),
}

/// Clones share the store's connections.
#[derive(Clone)]
pub struct Store {
    pub outbox: Outbox,
    pub admin: Admin,
    pub agents: Agents,
    pub(super) backend: Arc<Backend>,
    failures: TaskFailures,
}

impl Store {
    /// Opens or creates the store, and migrates it to the current storage format.
    pub async fn open(location: &Location, clock: Clock) -> Result<Self> {
        let context = Context::new(clock, |txn, events| insert::insert(txn, events).boxed());
        let database = match location {
            Location::Sqlite(settings) => {
                Database::Sqlite(sqlite::Database::open(settings, &context).await?)
            }
            Location::Postgres(settings) => {
                Database::Postgres(postgres::Database::open(settings, &context).await?)
            }
        };
        Ok(Self::new(database, context))
    }

    /// A store that needs no thread and no runtime, for the simulator. Each of its transactions yields once
    /// before it runs, so that whoever polls decides how operations interleave.
    #[cfg(test)]
    pub fn in_memory(clock: Clock) -> Self {
        let context = Context::new(clock, |txn, events| insert::insert(txn, events).boxed());
        Self::new(
            Database::InMemory(sqlite::InMemory::new(&context).into()),
            context,
        )
    }

    #[cfg(test)]
    pub fn simulate(&self, fault: Option<sqlite::SimulatedFault>) {
        if let Database::InMemory(database) = &self.backend.database {
            *database.fault.lock() = fault;
        }
    }

    /// Tells every subscriber to read the store, as PostgreSQL's poll does.
    #[cfg(test)]
    pub fn refresh_all(&self) {
        self.backend.notifier.refresh_all();
    }

    fn new(database: Database, context: Context) -> Self {
        let backend = Arc::new(Backend::new(database, context));
        Self {
            outbox: Outbox::new(backend.clone()),
            admin: Admin {
                backend: backend.clone(),
            },
            agents: Agents::new(backend.clone()),
            backend,
            failures: TaskFailures::default(),
        }
    }

    pub fn health(&self) -> Health {
        self.backend.health.get()
    }

    /// Where the background tasks that work on this store say that they are failing.
    pub fn task_failures(&self) -> &TaskFailures {
        &self.failures
    }

    /// Resolves if one of the store's own tasks ends, after which nothing can be stored.
    pub async fn stopped(&self) {
        self.backend.stopped().await;
    }

    /// Commits what is waiting, and closes the connections.
    pub async fn close(&self) {
        self.backend.close().await;
    }

    /// Runs `work` whenever this replica holds the named lease, and returns after `stop`.
    ///
    /// `work` is given a token that is canceled at `stop`, or when the lease should move to another replica,
    /// and must then return. If the lease is lost, `work` is dropped.
    pub async fn while_leased<F: Future<Output = ()>>(
        &self,
        name: &str,
        stop: &CancellationToken,
        mut work: impl FnMut(ReplicaLease, CancellationToken) -> F,
    ) {
        match self.backend.postgres() {
            Some(database) => database.while_leased(name, stop, work).await,
            None => work(ReplicaLease::default(), stop.clone()).await,
        }
    }

    /// Whether any replica holds the named lease. SQLite has no leases.
    pub async fn is_leased(&self, name: String) -> Result<bool> {
        if !self.is_shared() {
            return Ok(false);
        }
        self.backend
            .read(name, |sql, name| postgres::is_leased(sql, name).boxed())
            .await
    }

    /// Replaces any earlier subscription to this name in this process.
    pub fn subscribe(&self, name: Arc<str>) -> Notifications {
        self.backend.notifier.subscribe(name)
    }

    /// Whether other replicas may write to the store.
    pub fn is_shared(&self) -> bool {
        self.backend.postgres().is_some()
    }

    /// Changes after each commit that this replica makes.
    pub fn watch_commits(&self) -> watch::Receiver<()> {
        self.backend.notifier.watch_commits()
    }

    /// When the named task first ran. The first call stores `now`.
    pub async fn first_ran(&self, task: &str, now: Timestamp) -> Result<Timestamp> {
        let name = format!("{task}{}", metadata::FIRST_RAN);
        match self
            .metadata(name.clone())
            .await?
            .and_then(|at| at.parse().ok())
        {
            Some(at) => Ok(Timestamp::from_millis(at)),
            None => self
                .set_metadata(name, now.as_millis().to_string())
                .await
                .map(|()| now),
        }
    }

    pub async fn metadata(&self, name: String) -> Result<Option<String>> {
        self.backend
            .read(name, |sql, name| metadata::get(sql, name).boxed())
            .await
    }

    /// The names that start with `prefix`, each with its value.
    pub async fn metadata_with_prefix(
        &self,
        prefix: &'static str,
    ) -> Result<Vec<(String, String)>> {
        self.backend
            .read(prefix, |sql, prefix| {
                metadata::with_prefix(sql, prefix).boxed()
            })
            .await
    }

    pub async fn remove_metadata(&self, name: String) -> Result<()> {
        let write = self.backend.write(name, |txn, name| {
            async move { metadata::remove_metadata(txn, name) }.boxed()
        });
        write.await
    }

    pub async fn set_metadata(&self, name: String, value: String) -> Result<()> {
        let write = self.backend.write((name, value), |txn, (name, value)| {
            async move { metadata::set_metadata(txn, name, value) }.boxed()
        });
        write.await
    }
}
