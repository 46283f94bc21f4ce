//! A durable webhook relay: it verifies each event, syncs it to disk, acknowledges it, and forwards it with
//! retries. Most people want the `hookhold` binary. This library runs the same relay inside a program or a test:
//!
//! ```no_run
//! # async fn run() -> Result<(), hookhold::Error> {
//! let config = hookhold::Config::load("hookhold.toml")?;
//! let relay = hookhold::Relay::start(config, hookhold::Clock::default()).await?;
//! println!("listening on {}", relay.ingest_address());
//! relay.run_until(async { _ = tokio::signal::ctrl_c().await }).await
//! # }
//! ```
//!
//! The modules are private. `docs/architecture.md` describes them, and `cargo doc --document-private-items` each file.

// What the brokers share is built whichever of them are, so that no shared code needs a condition.
#![cfg_attr(
    not(all(feature = "amqp", feature = "nats", feature = "redis")),
    allow(dead_code)
)]

mod acme;
mod alert;
mod api;
mod backfill;
mod backoff;
mod cli;
mod config;
mod dashboard;
mod dispatch;
mod error;
mod http;
mod ingest;
mod json;
mod maintenance;
mod memory;
mod model;
mod omnara;
mod ops;
mod payload;
mod relay;
mod route;
mod settings;
mod signature;
mod source;
mod store;
mod targets;
mod telemetry;
mod template;
mod text;
mod time;
mod wake;
mod wildcard;

#[doc(hidden)]
pub use cli::main;
pub use config::Config;
pub use error::Error;
pub use relay::Relay;
pub use time::Clock;

#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzz;
#[cfg(test)]
mod testing;
