//! What `dispatch::calls` needs of a target that runs tool calls.

use async_trait::async_trait;
use bytes::Bytes;

use super::tool_answer::EndedRun;
use super::transport::Upstream;
use crate::model::{Delivery, Outcome, Posted, Unreachable};
use crate::omnara::project::Error;
use crate::omnara::ready_call::ServedTools;
use crate::omnara::tool_calls::CallId;
use crate::time::Clock;

/// A call that can be sent now.
pub struct PreparedCall {
    pub id: CallId,
    pub is_idempotent: bool,
    pub body: Bytes,
}

/// Why a call is not sent now.
pub enum Unprepared {
    /// The call needs no result from this relay. `missed_tool` is set if its tool should probably have run.
    Skipped {
        reason: &'static str,
        missed_tool: Option<String>,
    },
    Failed {
        outcome: Outcome,
        error: String,
    },
}

/// The app that runs a target's tools, and the Omnara project that calls them. The simulator has its own.
#[async_trait]
pub trait Tools: Send + Sync {
    fn upstream(&self) -> &dyn Upstream;

    fn served(&self) -> ServedTools;

    fn project_id(&self) -> &str;

    /// Finds out whether the app is up, with a request that runs nothing.
    async fn probe(&self) -> Result<(), Unreachable>;

    async fn prepare(&self, delivery: &Delivery, clock: &Clock)
    -> Result<PreparedCall, Unprepared>;

    /// Writes the request at most once.
    async fn run(&self, delivery: &Delivery, call: PreparedCall, clock: &Clock) -> EndedRun;

    /// An error means that the same result should be posted again later.
    async fn post_result(
        &self,
        call: &CallId,
        result: Bytes,
        clock: &Clock,
    ) -> Result<Posted, Error>;
}
