//! Both stores: failures, retention, replicas and upgrades.

mod cluster_failures;
mod damage;
pub mod disk;
mod encryption;
mod eviction;
mod failover;
mod litestream;
mod migrate;
mod postgres;
mod postgres_connections;
mod replicas;
mod retention;
mod upgrade;
pub mod upgrade_format_2;
