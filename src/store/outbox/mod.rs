//! The path of an event: insert, fetch or claim, and complete.

mod backlog;
pub mod claim;
pub mod complete;
pub mod cursor;
pub mod due;
pub mod expiry;
pub mod fetch;
pub mod handle;
pub mod insert;
pub mod lane_tasks;
pub mod lanes;
pub mod load;
mod query;
pub mod replies;
mod scan;
mod submit;
mod turns;
pub mod worker_leases;
