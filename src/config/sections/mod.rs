//! Validates the sections that concern the whole relay.

pub mod acme;
pub mod alerts;
pub mod listeners;
pub mod storage;
pub mod tokens;
