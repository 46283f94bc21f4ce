//! What apps and workers call: pulling deliveries, and answering tool calls.

pub mod pull;
pub mod tool_calls;
