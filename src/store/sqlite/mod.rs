//! The store as one SQLite file, in WAL mode, synced at every commit.
//!
//! One thread does all the writing. It takes everything that is waiting, commits it together, and only then
//! answers the callers. Reads use their own connections, and a second thread does most of the checkpointing.

pub mod backup;
mod checkpointer;
mod committer;
mod connection;
mod damaged_content;
mod database;
mod deliveries;
mod directory;
mod driver;
#[cfg(test)]
mod in_memory;
mod inbox;
mod insert;
mod key_filter;
mod key_index;
mod open_file;
mod order;
mod read_threads;
mod row_cache;
mod salvage;
mod scrub;
mod settings;
mod space;
mod unused_bytes;
mod upgrade;
mod writer;
mod written_pages;

pub use backup::verify_backup;
pub use database::{Database, check_can_open, undelivered_in};
pub use directory::{create_private_dir, is_in_use};
#[cfg(test)]
pub use in_memory::{InMemory, SimulatedFault};
pub use salvage::salvage;
pub use scrub::{ScrubProgress, ScrubStep};
pub use settings::SqliteSettings;
