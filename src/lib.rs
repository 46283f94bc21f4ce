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
//! # Module map
//!
//! An event passes through the modules from left to right:
//!
//! ```text
//! sender ─▶ ingest ─▶ source ─▶ route ─▶ store ─▶ dispatch ─▶ target ─▶ receiver
//!                                 ▲        ▲
//!                        backfill ┘        └ ops ◀─┬─ api ◀─ cli
//!                                                  └─ dashboard
//! ```
//!
//! The modules are private; read them with `cargo doc --document-private-items`. Each may import only the
//! modules listed before it, which `tests/relay/layout.rs` enforces.
//!
//! | Module | Purpose |
//! |---|---|
//! | `time` | The wall clock and the monotonic clock, as distinct types. Tests can advance both |
//! | `text` | Makes untrusted text safe to store and show |
//! | `json` | Reads a few fields of a JSON object without parsing the rest |
//! | `payload` | Reads a compressed, form-encoded or non-UTF-8 body as JSON |
//! | `error` | The library's public error |
//! | `model` | Events, deliveries, attempts and their ids. Data only |
//! | `telemetry` | Sets up logs, metrics and traces |
//! | `signature` | Verifies and creates webhook signatures |
//! | `template` | Filters and body templates |
//! | `http` | The HTTP server and client, connection limits and TLS |
//! | `omnara` | Omnara's event formats and its API client |
//! | `source` | For each kind of sender, verifies a request and extracts its type and deduplication keys |
//! | `route` | Chooses the targets for an event |
//! | `store` | The outbox, on SQLite or PostgreSQL. It deduplicates events and holds all the SQL |
//! | `target` | For each kind of target, sends a delivery and classifies the result. Never imports `store` |
//! | `dispatch` | Runs one lane for each target, which applies its retries, breaker, ordering and rate limit |
//! | `ingest` | The public listener, which accepts and acknowledges webhooks, and keeps refused ones |
//! | `backfill` | Fetches missed events from Omnara's API |
//! | `maintenance` | Retention, and the expiry of gaps and agents |
//! | `acme` | Obtains and renews the ingest listener's certificate |
//! | `ops` | Status, diagnostics, queries and actions, which the API, the dashboard and the CLI share |
//! | `alert` | Sends diagnostics to a webhook or to Slack |
//! | `api` | The admin API, its authentication, and `/metrics` |
//! | `dashboard` | The web pages. Imports `ops`, never `api` |
//! | `config` | Turns a file or flags into each module's validated settings |
//! | `relay` | Starts, reloads and stops the modules as one server |
//! | `cli` | The commands of the `hookhold` binary |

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
