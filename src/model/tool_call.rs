//! What the relay records about a custom tool call that it runs for an agent.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::delivery::GiveUp;
use crate::time::Timestamp;

/// The name of the target kind that runs tool calls.
pub const TOOLS_KIND: &str = "omnara-tools";

/// Names one request to run a tool. It is random, so that no two replicas use the same one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub struct RunId(pub i64);

/// A request to run a tool, which is stored before it is sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    pub id: RunId,
    /// If this request may have run the tool, no other is sent.
    pub is_last: bool,
    /// When the replica that sent the request last said that it still waits for the answer.
    pub heard_at: Timestamp,
}

/// What is known about a run once its request has ended.
#[derive(Clone, Debug, PartialEq)]
pub enum RunEnd {
    Answered(ToolResult),
    /// The app will post its result to the relay later.
    Accepted,
    /// Nothing was sent, or the answer shows that the tool did not run.
    NotRun,
    /// The tool may have run, but there is no result. Unless the call can run again, it fails for this reason.
    NoResult(GiveUp),
}

/// Why no tool ran for a ready call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Miss {
    /// No target serves the tool, so the agent is still waiting.
    Unserved,
    /// Omnara completed the call before the relay ran it, and no worker is known to have given the result.
    CompletedEarly,
}

impl Miss {
    /// A cause is stored as its index in this list.
    pub const ALL: [Self; 2] = [Self::Unserved, Self::CompletedEarly];
}

/// A result in the form that Omnara takes.
#[derive(Clone, Debug, PartialEq)]
pub struct ToolResult {
    pub body: Bytes,
    /// Its outcome and the start of its content, for people to read.
    pub summary: String,
}

/// What Omnara did with a result, once no retry could change it.
#[derive(Clone, Debug, PartialEq)]
pub enum Posted {
    Taken,
    /// Omnara needs no result for the call any more. This says why.
    NotNeeded(String),
    /// Omnara will never take this result, and the agent is still waiting. This has Omnara's answer.
    Refused(String),
}

/// What is kept of a call's result, other than its body.
#[derive(Clone, Debug, Default)]
pub struct ResultRecord {
    /// The id of the call, if this delivery may have run it. No other delivery can then run that call.
    pub call: Option<String>,
    /// This is missing until the app has given a result.
    pub stored_at: Option<Timestamp>,
    /// The start of the result. Until there is one, it is the app's last report of progress.
    pub summary: Option<String>,
    /// When Omnara took the result or the failure, or turned out not to need it.
    pub posted_at: Option<Timestamp>,
    /// What Omnara answered, unless it simply took the result.
    pub note: Option<String>,
    /// The words of the failure that the relay posted, if it did.
    pub failure: Option<String>,
}
