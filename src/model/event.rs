//! An event: one webhook as its source parsed it, before and after it is stored.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::ids::EventId;
use super::order::Order;
use super::reply::LiveDelivery;
use super::sameness::Sameness;
use super::tenant::Tenant;
use crate::time::Timestamp;

/// The Omnara event types that carry an agent's `sequence`.
pub const TIMELINE_TYPES: [&str; 4] = [
    "agent_input",
    "model_output",
    "tool_result",
    "context_checkpoint",
];
pub const TOOL_CALL_UPDATE: &str = "tool_call_update";
/// The type of an event in which its source finds none.
pub const UNKNOWN_TYPE: &str = "unknown";
/// The type of a batch whose elements differ in type.
pub const BATCH_TYPE: &str = "batch";

/// Starts a `unique` key that a request uses up even if it is a duplicate.
pub const NONCE_KEY: &str = "nonce";

#[derive(Clone, Debug, Default)]
pub struct Event {
    pub source: Arc<str>,
    /// The source's `kind` when the event arrived. It is kept with the event because the source may
    /// have been removed from the config by the time the event is delivered.
    pub source_kind: Arc<str>,
    pub tenant: Option<Tenant>,
    /// The id that targets see as `webhook-id`. It is also the first dedupe key.
    pub webhook_id: String,
    pub event_type: String,
    pub element_types: ElementTypes,
    pub agent: Option<String>,
    /// The event's position on its agent's timeline. Only a verified event has one.
    pub sequence: Option<i64>,
    pub verified: bool,
    pub backfilled: bool,
    /// An agent is blocked until this event is handled, so it is sent ahead of any backlog.
    pub urgent: bool,
    /// The headers and the query that are kept from the request, as [`KeptRequest`](super::KeptRequest) writes them.
    pub headers: String,
    pub body: Bytes,
}

/// The dedupe keys of an event, other than its webhook id and its position on a timeline.
///
/// Each key contains a line feed and a webhook id never does, so the two cannot be confused.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DedupeKeys {
    /// The event is a duplicate if this key is already stored. Otherwise the key is stored with it.
    pub unique: Option<String>,
    /// A key that is stored for later events to find, but that does not make this event a duplicate.
    pub also: Option<String>,
    /// If this key is already stored, a later state of the same thing arrived before this event.
    pub superseded_by: Option<String>,
    /// A key that all the updates of one thing share. The first event that has it marks when that thing began.
    pub series: Option<String>,
    /// A tool call or an approval that backfill must not forward again, even after retention has removed this event.
    pub ready_call: Option<String>,
    /// What the event must share with a stored one that has its webhook id, in order to be its duplicate.
    pub sameness: Sameness,
    /// A key for each element of a batch. The event is a duplicate if all of them are already stored.
    pub elements: Vec<String>,
    pub latest: Option<Latest>,
}

/// For a sender whose distinct events can have the same body, as when an issue is resolved, reopened and resolved.
/// The event is a duplicate only if it repeats the latest one about its subject. Both keys pass to each new event.
#[derive(Clone, Debug, PartialEq)]
pub struct Latest {
    pub subject: String,
    pub body: String,
    /// How long the sender goes on retrying.
    pub within: Duration,
}

/// The types of a batch's elements, if they differ. Each has a line feed before and after it, so that SQL can find one.
#[derive(Clone, Debug, Default)]
pub struct ElementTypes(pub Option<String>);

impl ElementTypes {
    pub fn new(types: &[String]) -> Self {
        Self(Some(format!("\n{}\n", types.join("\n"))))
    }

    pub fn iter(&self) -> impl Iterator<Item = &str> {
        self.0
            .iter()
            .flat_map(|types| types.lines())
            .filter(|name| !name.is_empty())
    }
}

impl Event {
    /// The source and the tenant, within which the event is deduplicated.
    pub fn scope(&self) -> &Arc<str> {
        self.tenant.as_ref().map_or(&self.source, Tenant::scope)
    }

    pub fn labels(&self) -> EventLabels {
        EventLabels {
            source: self.source.clone(),
            event_type: self.event_type.clone(),
            tenant: self.tenant.clone(),
        }
    }

    /// The event's own type, and then those of its elements.
    pub fn types(&self) -> impl Iterator<Item = &str> {
        [&*self.event_type]
            .into_iter()
            .chain(self.element_types.iter())
    }
}

/// The names under which statistics count an event.
#[derive(Debug)]
pub struct EventLabels {
    pub source: Arc<str>,
    pub event_type: String,
    pub tenant: Option<Tenant>,
}

/// A target that an event is routed to.
#[derive(Clone, Debug)]
pub struct Destination {
    pub target: Arc<str>,
    pub order: Option<Order>,
    /// Set if the target's filter failed on this event. The delivery is then dead from the start.
    pub filter_error: Option<String>,
    /// The event is a tool call, and this target must tell its agent if it fails.
    pub answers_call: bool,
    pub live: Option<LiveDelivery>,
    /// The target's deliveries take turns by this.
    pub fair_key: Arc<str>,
}

/// An event that has been verified and routed, and is ready to be stored.
#[derive(Clone, Debug, Default)]
pub struct NewEvent {
    pub event: Arc<Event>,
    pub keys: DedupeKeys,
    pub destinations: Vec<Destination>,
    /// The name of the tool, if the event is a ready call that no target will answer.
    pub unserved_tool: Option<String>,
    /// The store sets this on the way to its writer, if the body is worth compressing.
    pub compressed_body: Option<Bytes>,
}

#[derive(Debug, Default)]
pub struct StoredEvent {
    pub id: EventId,
    /// The id that users see.
    pub public_id: String,
    pub received_at: Timestamp,
    /// When the event that supersedes this one was received, if that event arrived first.
    pub superseded_at: Option<Timestamp>,
    /// When the first event of its [series](DedupeKeys::series) was received, which may be this event.
    pub series_began_at: Option<Timestamp>,
    pub event: Arc<Event>,
}
