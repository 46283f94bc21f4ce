//! The pages about agents' timelines.

pub mod detail;
pub mod gaps;
pub mod list;
pub mod missing;
pub mod timeline;
pub mod tool_calls;
pub mod transcript;
