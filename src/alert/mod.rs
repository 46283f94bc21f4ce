//! Sends diagnostics to a webhook or to Slack: once when a condition has lasted, and once when it clears.
//!
//! An alert is sent straight from memory, so it still goes out when the store is full or away. The store only
//! keeps a restart or another replica from sending it again.
//!
//! | File | Job |
//! |---|---|
//! | `channel` | The alerts of one destination: which are firing, and which wait to be sent |
//! | `records` | What replicas tell each other through the store |
//! | `worker` | Decides which replica sends, and runs the channels |

mod channel;
mod records;
mod worker;

pub use worker::run;
