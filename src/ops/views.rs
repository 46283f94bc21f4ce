//! The responses that the API returns, which the dashboard and the CLI also render.
//!
//! Times are RFC 3339 strings. Type and field names are released, and the doc comments appear in
//! `schema/openapi.json`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::source::Signing;
use crate::store::Coverage;
use crate::text::counted;

#[derive(Debug, Deserialize, Serialize, ToSchema)]
pub struct ErrorBody {
    pub error: ErrorDetail,
    /// When `status` cannot read the store, the conditions that the relay knows of without it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub diagnostics: Vec<Diagnostic>,
}

#[derive(Debug, Deserialize, Serialize, ToSchema)]
pub struct ErrorDetail {
    pub code: String,
    pub message: String,
}

/// One page of a list, newest first.
#[derive(Debug, Deserialize, Serialize, ToSchema)]
pub struct Page<T> {
    pub data: Vec<T>,
    /// Pass this as `cursor` to get the next page. It is null on the last page.
    pub next_cursor: Option<String>,
    /// Set if a search of events ran out of time, so that the page is short or empty although it is not the last.
    /// It is about how many events are left to search.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unsearched: Option<i64>,
    /// Set if `where` failed on an event, which was therefore left out. It gives the first such event and the cause.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub where_error: Option<String>,
}

impl<T> Page<T> {
    pub fn new(data: Vec<T>, next_cursor: Option<String>) -> Self {
        Self {
            data,
            next_cursor,
            unsearched: None,
            where_error: None,
        }
    }
}

#[derive(
    Clone, Copy, Debug, Default, Deserialize, Serialize, ToSchema, PartialEq, Eq, PartialOrd, Ord,
)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Critical,
    #[default]
    Warning,
}

impl Severity {
    pub fn name(self) -> &'static str {
        match self {
            Self::Critical => "critical",
            Self::Warning => "warning",
        }
    }
}

/// A condition that needs an operator's attention.
#[derive(Clone, Debug, Default, Deserialize, Serialize, ToSchema)]
pub struct Diagnostic {
    /// Names this condition for as long as it lasts, as in `dead_events:app`.
    pub key: String,
    /// The kind of condition, as in `dead_events`.
    pub code: String,
    pub severity: Severity,
    pub since: String,
    pub summary: String,
    /// What to do. Commands are in backticks.
    pub remedy: String,
    /// This and the next two fields are present if the condition is about one source, target or event.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub event: Option<String>,
    /// The summary without any text that could quote an event.
    #[serde(skip)]
    pub summary_for_log: String,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize, ToSchema, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum TargetHealth {
    #[default]
    Ok,
    Failing,
    Slow,
    Down,
    Paused,
}

impl TargetHealth {
    pub const ALL: [Self; 5] = [
        Self::Ok,
        Self::Failing,
        Self::Slow,
        Self::Down,
        Self::Paused,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Failing => "failing",
            Self::Slow => "slow",
            Self::Down => "down",
            Self::Paused => "paused",
        }
    }
}

/// A delivery that has failed, with its own last error.
#[derive(Debug, Deserialize, Serialize, ToSchema)]
pub struct Failure {
    pub event: String,
    pub error: String,
}

/// One destination of alerts. Apart from its settings, this is what the replica that answers has done.
#[derive(Clone, Debug, Default, Deserialize, Serialize, ToSchema)]
pub struct AlertStatus {
    pub origin: String,
    /// `json` or `slack`.
    pub format: String,
    pub after_seconds: f64,
    /// The number of conditions that have lasted long enough to be sent, and have not been resolved.
    pub firing: usize,
    pub last_sent_at: Option<String>,
    /// Why an alert that is waiting could not be sent.
    pub error: Option<String>,
}

#[derive(Debug, Deserialize, Serialize, ToSchema)]
pub struct Status {
    pub version: String,
    pub ready: bool,
    /// The reason that the relay is not ready.
    pub problem: Option<String>,
    /// True if this replica is refusing new events so that it can be drained.
    pub ingest_stopped: bool,
    /// Everything that needs attention, most severe first. It is empty if all is well.
    #[serde(default)]
    pub diagnostics: Vec<Diagnostic>,
    #[serde(default)]
    pub alerts: BTreeMap<String, AlertStatus>,
    pub targets: BTreeMap<String, TargetStatus>,
    pub sources: BTreeMap<String, SourceStatus>,
    pub store: StoreStatus,
    /// Null unless `ingest.acme` is set.
    #[serde(default)]
    pub certificate: Option<CertificateStatus>,
    /// The number of streams that this replica serves now, to `listen`, `tail` and open dashboards.
    #[serde(default)]
    pub streams: usize,
    /// The token that made this request. It is null if the relay has no token.
    #[serde(default)]
    pub caller: Option<Caller>,
}

/// The ingest listener's automatic certificate.
#[derive(Debug, Deserialize, Serialize, ToSchema)]
pub struct CertificateStatus {
    pub domains: Vec<String>,
    /// This and `renews_at` are null until there is a certificate.
    pub expires_at: Option<String>,
    pub renews_at: Option<String>,
    /// Why the last try to obtain or save a certificate failed.
    pub error: Option<String>,
}

#[derive(Debug, Deserialize, Serialize, ToSchema)]
pub struct Caller {
    pub name: String,
    /// `read`, `operate` or `admin`.
    pub role: String,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize, ToSchema, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum LaneState {
    Healthy,
    Holding,
    Paused,
}

impl LaneState {
    pub fn name(self) -> &'static str {
        match self {
            Self::Healthy => "healthy",
            Self::Holding => "holding",
            Self::Paused => "paused",
        }
    }
}

/// The counts cover the deliveries that are stored now, so retention lowers `delivered` and `canceled`.
#[derive(Debug, Deserialize, Serialize, ToSchema)]
pub struct TargetStatus {
    /// Whether deliveries are being sent. `healthy` does not mean that they succeed; `health` says that.
    pub state: LaneState,
    #[serde(default)]
    pub health: TargetHealth,
    /// False if the target was removed from the config. Its deliveries are kept until it is added back.
    pub configured: bool,
    pub kind: Option<String>,
    /// The scheme, host and port of the target's URL. The rest is omitted because it may be secret.
    pub origin: Option<String>,
    /// The origin, followed by a short digest of the whole URL if another target has the same origin.
    #[serde(default)]
    pub address: Option<String>,
    pub pending: i64,
    pub delivered: i64,
    pub dead: i64,
    pub canceled: i64,
    /// The number of deliveries ever made. Retention does not lower it.
    pub delivered_total: i64,
    /// The age of the oldest pending event, or 0 if none is pending.
    pub oldest_pending_seconds: f64,
    /// The total size of the bodies of pending and dead deliveries, which retention cannot remove.
    pub held_bytes: i64,
    pub last_error: Option<String>,
    pub last_error_at: Option<String>,
    /// A recent delivery that has failed, and that will be retried.
    #[serde(default)]
    pub retrying: Option<Failure>,
    #[serde(default)]
    pub newest_dead: Option<Failure>,
    /// When the target's `Retry-After` ends. It is set only while that keeps a holding lane from sending.
    pub quiet_until: Option<String>,
    /// For an ordered target, up to ten failing events that block the later events with the same agent or `order_by` value.
    pub blockers: Vec<Blocker>,
    /// Null unless the target runs tool calls.
    #[serde(default)]
    pub tool_calls: Option<ToolCallsStatus>,
    /// How many deliveries workers hold now. Null unless this is a pull target.
    #[serde(default)]
    pub leased: Option<i64>,
}

impl TargetStatus {
    /// Whether the target's last error is Omnara's, so that the app is not at fault.
    pub fn waits_for_omnara(&self) -> bool {
        let omnara_error = self
            .tool_calls
            .as_ref()
            .and_then(|calls| calls.omnara_error.as_ref());
        omnara_error.is_some() && omnara_error == self.last_error.as_ref()
    }
}

impl ToolCallsStatus {
    /// The pending calls that are past waiting to be sent.
    pub fn under_way(&self) -> i64 {
        self.in_flight + self.running + self.unposted
    }
}

/// The counts are included in the target's `pending`, and stop at 10,000.
#[derive(Debug, Deserialize, Serialize, ToSchema)]
pub struct ToolCallsStatus {
    /// The calls that have been sent to the app, and that it has yet to answer.
    pub in_flight: i64,
    /// The calls that the app answered with 202, and whose results it has yet to post.
    pub running: i64,
    /// Those of `running` from which nothing has been heard for twice the target's `timeout`.
    pub overdue: i64,
    /// The results and failures that are stored, and that Omnara has yet to take.
    pub unposted: i64,
    /// Set while Omnara's API keeps calls from being confirmed, or results from being posted.
    pub omnara_error: Option<String>,
}

#[derive(Debug, Deserialize, Serialize, ToSchema)]
pub struct Blocker {
    pub id: String,
    pub webhook_id: String,
    /// This and `sequence` are null if the target uses `order_by`.
    pub agent: Option<String>,
    pub sequence: Option<i64>,
    pub attempts: i64,
    pub error: Option<String>,
}

#[derive(Debug, Deserialize, Serialize, ToSchema)]
pub struct SourceStatus {
    /// This and the next three fields are null if the source was removed from the config.
    pub kind: Option<String>,
    pub path: Option<String>,
    /// What targets get of the sender's signature: `refreshed` for each attempt, the `original`, or `none`.
    pub signature: Option<String>,
    /// False if nothing in the sender's requests tells a retry from a new event.
    pub deduplicates: Option<bool>,
    /// The number of new events ever accepted, including backfilled ones.
    pub accepted: i64,
    pub duplicates: i64,
    pub backfilled: i64,
    /// The number of events that are stored now.
    pub stored: i64,
    pub unrouted: i64,
    /// The number of events in the state `duplicate`.
    #[serde(default)]
    pub kept_duplicates: i64,
    /// The number of refused requests that are kept for `recover`.
    #[serde(default)]
    pub kept_rejections: i64,
    /// The number of ranges missing from timelines; `missing` counts the events in them. Both are null unless
    /// the source's `events` lists all four timeline types.
    pub gaps: Option<i64>,
    pub missing: Option<i64>,
    /// Null unless backfill is configured.
    pub backfill: Option<Sweep>,
}

/// The last sweep of Omnara's API.
#[derive(Debug, Default, Deserialize, Serialize, ToSchema)]
pub struct Sweep {
    /// Null until the first sweep has finished.
    pub finished_at: Option<String>,
    pub requests: u64,
    pub recovered: u64,
    pub error: Option<String>,
    /// Events created before this time were skipped.
    #[serde(default)]
    pub since: Option<String>,
    /// True if events were left for a later sweep, because they are newer than `grace`.
    #[serde(default)]
    pub skipped_recent: bool,
    /// True if the source has `poll` set.
    #[serde(default)]
    pub polling: bool,
}

#[derive(Debug, Deserialize, Serialize, ToSchema)]
pub struct Backfilled {
    pub sources: BTreeMap<String, Sweep>,
}

#[derive(Debug, Deserialize, Serialize, ToSchema)]
pub struct StoreStatus {
    /// `sqlite` or `postgres`.
    pub kind: String,
    pub bytes: u64,
    pub wal_bytes: u64,
    pub max_bytes: Option<u64>,
    /// The limit on `bytes`: `max_bytes`, minus the space for the write-ahead log and the disk reserve.
    pub usable_bytes: Option<u64>,
    pub disk_free_bytes: Option<u64>,
    pub nearly_full: bool,
    pub full: bool,
}

#[derive(Debug, Deserialize, Serialize, ToSchema)]
pub struct Event {
    pub id: String,
    pub webhook_id: String,
    pub source: String,
    #[serde(rename = "type")]
    pub event_type: String,
    /// For the type `batch`, the types of its elements.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub element_types: Vec<String>,
    pub received_at: String,
    /// The first of `dead`, `pending`, `canceled` and `delivered` that one of its deliveries is in. With no
    /// deliveries, it is `duplicate` if `duplicate_of` is set, and otherwise `unrouted`.
    pub state: String,
    pub agent: Option<String>,
    pub sequence: Option<i64>,
    pub bytes: u64,
    pub verified: bool,
    pub backfilled: bool,
    /// The number of duplicates that were acknowledged and dropped.
    pub duplicates: i64,
    /// The id of the event that this one was taken to repeat. It is stored because its body differs.
    #[serde(default)]
    pub duplicate_of: Option<String>,
    /// Set if the event's body, headers and answers have been erased.
    #[serde(default)]
    pub erased_at: Option<String>,
    pub deliveries: Vec<Delivery>,
    /// Pass this as `after` to list the events stored after this one.
    pub cursor: String,
    /// The stored headers, except those that hold a credential. A list of events leaves them out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub headers: Option<BTreeMap<String, String>>,
}

/// An event, with what a client needs in order to repeat its request. It holds no secret.
#[derive(Debug, Deserialize, Serialize, ToSchema)]
pub struct EventCopy {
    #[serde(flatten)]
    pub event: Event,
    /// The query string, without parameters that hold a credential.
    pub query: Option<String>,
    /// How the sender signs. Only hookhold's own commands should read this.
    #[schema(value_type = Object)]
    pub signing: Signing,
    /// Null if the body is larger than 64 KiB. Download it from `/api/v1/events/{id}/body` then.
    pub body_base64: Option<String>,
}

#[derive(Debug, Deserialize, Serialize, ToSchema)]
pub struct Delivery {
    pub target: String,
    /// `pending`, `delivered`, `dead` or `canceled`.
    pub state: String,
    pub attempt_count: i64,
    /// Set while the delivery is backing off, or waiting for a gap in its timeline to be filled.
    pub next_attempt_at: Option<String>,
    /// True if the delivery is waiting for an earlier event with the same agent or `order_by` value.
    pub blocked: bool,
    pub replayed: bool,
    /// The `webhook-id` that the delivery is sent with, after a replay with `new_id`.
    pub new_id: Option<String>,
    pub finished_at: Option<String>,
    /// The first attempt and the most recent ones, up to twenty, oldest first. A list of events has only the
    /// last attempt.
    pub attempts: Vec<Attempt>,
    /// Why the relay gave up on the delivery.
    #[serde(default)]
    pub gave_up: Option<String>,
    /// For a tool call, the steps that it has taken so far. A list of events leaves them out.
    #[serde(default)]
    pub steps: Vec<Step>,
}

#[derive(Debug, Deserialize, Serialize, ToSchema)]
pub struct Step {
    /// `ready`, `ran`, `result`, `posted` or `skipped`.
    pub name: String,
    pub at: Option<String>,
    pub detail: String,
}

#[derive(Debug, Deserialize, Serialize, ToSchema)]
pub struct PulledBatch {
    pub data: Vec<PulledDelivery>,
}

#[derive(Debug, Deserialize, Serialize, ToSchema)]
pub struct PulledDelivery {
    /// Names this lease in `ack`, `nack` and `extend`.
    pub receipt: String,
    pub event_id: String,
    pub attempt: i64,
    /// The headers that an HTTP target would get, with a signature that was made for this attempt.
    pub headers: BTreeMap<String, String>,
    /// The query of the sender's request, if the target forwards it.
    pub query: Option<String>,
    pub body_base64: String,
}

#[derive(Debug, Deserialize, Serialize, ToSchema)]
pub struct Applied {
    /// How many of the receipts named a lease that had not ended.
    pub applied: usize,
}

#[derive(Debug, Deserialize, Serialize, ToSchema)]
pub struct ResultStored {
    /// True if the call had a result already, in which case this request is ignored.
    pub duplicate: bool,
}

#[derive(Debug, Deserialize, Serialize, ToSchema)]
pub struct Attempt {
    pub number: i64,
    pub at: String,
    pub duration_ms: i64,
    pub status: Option<u16>,
    pub error: Option<String>,
    /// The start of the target's response body.
    pub answer: Option<String>,
}

#[derive(Debug, Deserialize, Serialize, ToSchema)]
pub struct Rejection {
    /// With `at`, this tells the dashboard's rows apart.
    #[serde(skip)]
    pub number: i64,
    pub at: String,
    pub source: Option<String>,
    pub path: String,
    /// The address of the other end of the connection, which may be a proxy.
    pub from: String,
    pub webhook_id: Option<String>,
    pub status: u16,
    pub code: String,
    /// The likely cause, and the remedy.
    pub hint: String,
    /// True if the whole request is kept, so that `recover` can verify it again.
    #[serde(default)]
    pub kept: bool,
}

/// A range of sequence numbers missing from an agent's timeline. Both `from` and `to` are included.
#[derive(Debug, Deserialize, Serialize, ToSchema)]
pub struct Gap {
    pub source: String,
    pub agent: String,
    pub from: i64,
    pub to: i64,
    pub opened_at: String,
    pub age_seconds: i64,
    /// True if Omnara has stopped retrying, so that only backfill can fill the gap.
    pub lost: bool,
    /// Names the gap when it is dismissed.
    #[serde(skip)]
    pub key: String,
}

#[derive(Debug, Default, Deserialize, Serialize, ToSchema)]
pub struct Matched {
    /// The number of events that were changed, or that would be in a dry run.
    pub matched: usize,
    pub deliveries: usize,
    /// The number of deliveries that were not replayed, because their target's filters exclude the event or
    /// fail on it.
    #[serde(default)]
    pub filtered_out: usize,
    /// Those of `filtered_out` that the replay cancels: they were dead because a filter failed on the event, and the
    /// filters now exclude it.
    #[serde(default)]
    pub canceled: usize,
    /// Those of `deliveries` that had succeeded, and that the replay sends again.
    #[serde(default)]
    pub resent: usize,
    /// Those of `deliveries` that a cancel found to be pending tool calls. Their agents are told that they failed.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub calls_failed: usize,
    /// The tool calls that were not replayed, because their agents already have a result.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub calls_left: usize,
    /// For a replay with `new_id`, the sources whose own id for an event cannot be renewed, because it is in the
    /// body or only the sender can sign it. These events get only a new `webhook-id`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sender_id_kept: Vec<String>,
    /// Set if `where` failed on an event, which was therefore left out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub where_error: Option<String>,
    /// For a replay or a cancel, the number of deliveries to each target.
    #[serde(default)]
    pub targets: BTreeMap<String, usize>,
    /// For an erase by `contains`, the number of kept refused requests that hold the text, and so go too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub refused_requests: Option<usize>,
    /// Set if an erase could not yet clear the old bytes from the store's files.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub warning: Option<String>,
    /// The range of events that matched. Pass a dry run's `span` as `cursor` to exclude events older or newer
    /// than those that it counted.
    pub span: Option<String>,
    /// Set if `limit` stopped the action early. Pass it as `cursor` to continue.
    pub next_cursor: Option<String>,
    #[serde(skip)]
    pub coverage: Coverage,
}

#[derive(Debug, Deserialize, Serialize, ToSchema)]
pub struct Paused {
    pub target: String,
    pub paused: bool,
}

#[derive(Debug, Deserialize, Serialize, ToSchema)]
pub struct Drained {
    pub drained: bool,
    pub pending: i64,
    /// The targets that have pending deliveries and are paused, and so will not drain.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub paused: Vec<String>,
}

#[derive(Debug, Deserialize, Serialize, ToSchema)]
pub struct Recovered {
    /// The number of new events that were accepted, or that would be in a dry run.
    pub recovered: usize,
    /// The number of events that passed, but that the relay had already.
    pub duplicates: usize,
    /// The number of requests that do not pass with today's settings either. They stay kept.
    pub still_refused: usize,
    #[serde(skip)]
    pub types: Vec<String>,
    #[serde(skip)]
    pub targets: Vec<String>,
}

/// The lists hold dotted config keys, such as `targets.app.url`, and no values.
#[derive(Clone, Debug, Default, Deserialize, Serialize, ToSchema)]
pub struct Reloaded {
    pub added: Vec<String>,
    pub changed: Vec<String>,
    pub removed: Vec<String>,
    /// The settings that differ from those that the relay started with, and that only a restart applies.
    pub needs_restart: Vec<String>,
    /// Settings that are valid, but are probably mistakes.
    pub warnings: Vec<String>,
}

#[derive(Debug, Default, Deserialize, Serialize, ToSchema)]
pub struct AlertsTested {
    /// The names of the destinations that took the alert.
    pub sent: Vec<String>,
    /// The error for each of the others.
    pub failed: BTreeMap<String, String>,
}

#[derive(Debug, Deserialize, Serialize, ToSchema)]
pub struct AuditEntry {
    /// This tells the dashboard's rows apart.
    #[serde(skip)]
    pub number: i64,
    pub at: String,
    /// The token's name, `anonymous` if the relay has no token, or `SIGHUP`.
    pub actor: String,
    pub action: String,
    /// The request's ids, filters and options.
    #[schema(value_type = Object)]
    pub filter: serde_json::Map<String, serde_json::Value>,
    /// How many events or other things the action applied to.
    pub count: Option<usize>,
    /// How many dead deliveries a replay canceled, because their target's filters exclude them.
    #[serde(default)]
    pub canceled: Option<usize>,
    /// Set if the action failed, in which case it may have done part of its work.
    pub error: Option<String>,
}

impl Matched {
    /// States what a replay does besides replaying. `is_preview` selects the tense.
    pub fn side_effects(&self, is_preview: bool) -> Vec<String> {
        let mut sentences = Vec::new();
        if self.canceled > 0 {
            sentences.push(format!(
                "It also {} {} on which a filter had failed, and that the filters now exclude.",
                if is_preview { "cancels" } else { "canceled" },
                counted(self.canceled, "dead letter")
            ));
        }
        if self.calls_failed > 0 {
            sentences.push(format!(
                "Omnara is told of {}, so that no agent goes on waiting.",
                counted(self.calls_failed, "canceled tool call")
            ));
        }
        if self.calls_left > 0 {
            sentences.push(format!(
                "It {} out {} that Omnara has completed. A replay neither runs such a tool again nor changes what its agent was told.",
                if is_preview { "leaves" } else { "left" },
                counted(self.calls_left, "tool call")
            ));
        }
        if !self.sender_id_kept.is_empty() {
            sentences.push(format!(
                "The sender's own id cannot be renewed for {}, because it is in the body or only the sender can sign it. \
                 An app that deduplicates by that id will drop the replay.",
                self.sender_id_kept.join(", ")
            ));
        }
        sentences
    }
}

fn is_zero(count: &usize) -> bool {
    *count == 0
}
