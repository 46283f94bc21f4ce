//! Operations over any number of rows.
//!
//! Each one plans a bounded batch on a reading connection, applies it in one short write, and repeats. No
//! batch holds a lock or the SQLite writer for long, so acknowledgements stay fast while these run.

pub mod actions;
pub mod coverage;
pub mod erase;
pub mod expiry;
pub mod lane_tasks;
pub mod plan;
pub mod prune;
pub mod search;
pub mod transfer;
