//! The pages that list, show and act on events.

pub mod actions;
pub mod confirm;
pub mod curl;
pub mod detail;
pub mod erase;
pub mod filters;
pub mod find;
pub mod list;
pub mod listing;
