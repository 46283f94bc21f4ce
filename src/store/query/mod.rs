//! Read-only SQL that both backends run as it is written.
//!
//! Each function runs inside the caller's transaction, and reads a bounded number of rows through an
//! index, so that no read holds a connection or SQLite's write-ahead log for long.

pub mod audit;
pub mod events;
pub mod export;
pub mod fetch;
pub mod id_buckets;
pub mod lanes;
pub mod metadata;
pub mod overview;
pub mod recent;
pub mod rejections;
pub mod retention;
pub mod search;
pub mod sessions;
pub mod stream;
pub mod submissions;
pub mod timeline_page;
pub mod timelines;
pub mod tool_results;
pub mod worker_leases;
