//! Sends deliveries to targets, and classifies each result as an [`Outcome`](crate::model::Outcome).
//!
//! Each kind of target has a file that implements [`Sender`](sender::Sender), and owns its transport. To add
//! a kind, write that file and construct it in `config/transports.rs`. Nothing here reads the store or decides
//! when to retry, which is the lane's job.

mod ao;
mod ao_record;
mod batch;
pub mod broker;
mod configured;
mod forwarding;
mod json_array;
mod pull;
mod sender;
mod tool_answer;
mod tools;
mod transport;
mod webhook;

pub use ao::AoSender;
pub use configured::{Target, Transport};
pub use forwarding::Forwarding;
pub use json_array::ArraySender;
pub use pull::PulledRequest;
pub use sender::{BatchLimit, Connection};
pub use tool_answer::EndedRun;
#[cfg(test)]
pub use tool_answer::interpret as interpret_tool_answer;
pub use tools::{HttpTools, PreparedCall, Tools, Unprepared};
#[cfg(test)]
pub use transport::Exchange;
pub use transport::{BodyLimit, HttpTransport};
pub use webhook::WebhookSender;
