//! Removes events and bookkeeping, for retention and to make room.

pub mod delete;
pub mod evict;
pub mod expired;
