//! The outbox. All SQL lives here and in `schema/`.
//!
//! Each operation is written once, against [`sql::Sql`], and runs on SQLite or PostgreSQL. Every write goes
//! through one writer that commits whatever is waiting together; reads take a connection of their own.

mod accept;
mod backup;
mod browse;
mod claim;
mod committer;
mod conversation;
mod engine;
mod enqueue;
mod era;
mod error;
mod lanes;
mod lease;
mod notice;
mod order;
mod overview;
mod positions;
mod postgres;
mod readers;
mod record;
mod retention;
mod search;
mod sql;
mod sqlite;
mod steer;
mod tally;
mod timeline;
mod transfer;
mod writer;

use std::sync::Arc;

use crate::clock::Clock;
pub use accept::Accepted;
pub use browse::{DeliveryRecord, EventRecord, Gap};
pub use claim::{Claimed, Wanted};
pub use conversation::{Conversation, Side};
pub use engine::Health;
pub use error::{Error, Result};
pub use lanes::LaneState;
pub use lease::Lease;
pub use notice::{Notice, Notices};
pub use overview::{SourceCounts, TargetCounts};
pub use positions::{Position, Swept};
pub use postgres::PostgresSettings;
pub use record::Ledger;
pub use retention::Retention;
pub use search::{Filter, StateFilter};
pub use sqlite::{SqliteSettings, create_private_dir};
pub use steer::{Action, Routing};

#[derive(Clone, Debug, PartialEq)]
pub enum Location {
    Sqlite(SqliteSettings),
    Postgres(PostgresSettings),
}

enum Backend {
    Sqlite(sqlite::Database),
    Postgres(postgres::Database),
}

#[derive(Clone)]
pub struct Store(Arc<Inner>);

struct Inner {
    // Fields drop in order, and the directory's lock must outlast every connection.
    writer: writer::Writer,
    readers: readers::Readers,
    backend: Backend,
    notices: notice::Board,
    clock: Clock,
}

impl Store {
    pub async fn open(location: &Location, clock: Clock) -> Result<Self> {
        let (location, notices) = (location.clone(), notice::Board::default());
        blocking(move || {
            let (backend, engine): (_, Box<dyn engine::Engine>) = match &location {
                Location::Sqlite(settings) => {
                    let (database, engine) = sqlite::open(settings)?;
                    (Backend::Sqlite(database), Box::new(engine))
                }
                Location::Postgres(settings) => {
                    let (database, engine) = postgres::open(settings, notices.clone())?;
                    (Backend::Postgres(database), Box::new(engine))
                }
            };
            let writer = writer::Writer::start(engine, clock.clone(), notices.clone())?;
            Ok(Self(Arc::new(Inner { writer, readers: Default::default(), backend, notices, clock })))
        })
        .await
    }

    pub fn kind(&self) -> &'static str {
        match self.0.backend {
            Backend::Sqlite(_) => "sqlite",
            Backend::Postgres(_) => "postgres",
        }
    }

    pub fn health(&self) -> Health {
        self.0.writer.health()
    }

    /// Resolves if the writer is gone, after which nothing can be stored.
    pub async fn stopped(&self) {
        self.0.writer.stopped().await;
    }

    /// Commits what is waiting, and closes the database.
    pub async fn close(&self) {
        self.0.readers.close();
        self.0.writer.close().await;
    }
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.unwrap_or(Err(Error::Stopped))
}
