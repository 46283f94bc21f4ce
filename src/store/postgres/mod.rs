//! The store in PostgreSQL, shared by any number of replicas.
//!
//! Replicas write concurrently, and are kept consistent by row locks and unique indexes. Each transaction
//! sends its statements in pipelines: an insert takes one round trip to lock and read, and one to write and
//! commit, with a third if it changes an order queue.
//!
//! Nothing is set on a session, and no statement is prepared through a pooler, so one in transaction mode can share the
//! server's connections with other clients.

mod backup;
mod connect;
mod database;
mod deliveries;
mod group_commit;
mod insert;
mod leases;
mod monitor;
mod notifications;
mod order;
mod pool;
mod prepared;
mod replicas;
mod session;
mod settings;
mod space;
mod statement;
mod trust;
mod upgrade;
mod url;
mod watermark;

pub use database::Database;
pub use leases::is_leased;
pub use settings::PostgresSettings;
