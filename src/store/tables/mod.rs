//! The columns of the tables that every feature uses, and the loading of events by id.

pub mod deliveries;
pub mod details;
pub mod events;
pub mod rows;
pub mod stats;
