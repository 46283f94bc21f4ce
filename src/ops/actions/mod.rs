//! The operations that change a relay. Each one is recorded in the audit log.

pub mod bulk;
pub mod erase;
pub mod gaps;
pub mod reload;
