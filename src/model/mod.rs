//! The data types that every other module shares: events, deliveries, attempts and their ids.
//!
//! Nothing here does I/O. The rules that change this data are in `store::rules` and `dispatch::lane`.

pub mod ao;
mod attempt;
mod delivery;
mod event;
mod ids;
mod kept_request;
mod latencies;
mod order;
mod pull;
mod rejection;
mod reply;
mod retention;
mod sameness;
mod sizes;
mod state;
mod tenant;
mod tool_call;

pub use attempt::{
    Attempt, AttemptResult, Completion, Outcome, SendResult, Transition, Unreachable,
};
pub use delivery::{CallStage, Delivery, EarlyRetry, GiveUp, RetryState};
pub use event::{
    BATCH_TYPE, DedupeKeys, Destination, ElementTypes, Event, EventLabels, Latest, NONCE_KEY,
    NewEvent, StoredEvent, TIMELINE_TYPES, TOOL_CALL_UPDATE, UNKNOWN_TYPE,
};
pub use ids::{AgentId, EventId, derived_webhook_id, random_id, usable_webhook_id};
pub use kept_request::{
    HeaderUse, KeptHeader, KeptRequest, TRACEPARENT, TRACESTATE, encoded_body, is_credential_name,
    request_line,
};
pub use latencies::Latencies;
pub use order::{Order, OrderKey, OrderRule};
pub use pull::{LeaseAction, PULL_KIND, Receipt, WorkerLease};
pub use rejection::{KeptRejection, RefusalRun, Rejection, RejectionId};
pub use reply::{LiveDelivery, Reply};
pub use retention::Retention;
pub use sameness::{Elements, Sameness};
pub use sizes::{count_in_list, count_within};
pub use state::{DeliveryState, State};
pub use tenant::Tenant;
pub use tool_call::{Miss, Posted, ResultRecord, Run, RunEnd, RunId, TOOLS_KIND, ToolResult};
