//! What the relay knows about Omnara: the shapes of its events, and a client for its API.
//!
//! The `omnara` source, backfill and the tools target all depend on these shapes. They live here so that an event has the same
//! fields, and therefore the same dedupe keys, whether it arrived as a webhook or was read from the API.

pub mod api;
pub mod completion;
pub mod lists;
pub mod project;
pub mod ready_call;
pub mod result;
pub mod settings;
pub mod tool_calls;
pub mod webhook;
