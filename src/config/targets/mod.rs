//! Validates the `[targets.*]` tables. The keys that are particular to a kind are in [`crate::targets`].

pub mod keys;
pub mod lanes;
mod retry;
mod routing;
