//! A delivery: one event for one target, and its retry state.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::event::StoredEvent;
use super::order::{OrderKey, OrderRule};
use crate::memory::Charge;
use crate::time::Timestamp;

/// How far a tool call has got. Unlike the delivery's state, it is kept through a cancel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum CallStage {
    #[default]
    Queued,
    /// The app answered a tool call with 202, and will post its result to the relay.
    Accepted,
    /// The app's result for a tool call is stored, so the app is never called for it again.
    Answered,
    /// A tool call needed no result from this relay.
    Skipped,
}

/// Why the relay stopped trying a delivery.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum GiveUp {
    /// The last attempt's error says why no retry could succeed.
    Permanent,
    Status,
    FailedTooLong,
    MaxAttempts,
    MaxAge,
    TimedOut,
    ResultRefused,
    /// The app failed, or its connection broke.
    NoAnswer,
    /// The replica that sent a tool's request stopped before it could store the answer.
    Interrupted,
    /// The config has changed, and the call's target no longer serves its tool.
    Unserved,
    Canceled,
    Erased,
    /// The call is in a project that the target cannot read, so its agent cannot be told either.
    OtherProject,
    NotPosted,
    /// The sender wanted a live reply, and can no longer use one.
    TooLate,
}

impl GiveUp {
    pub fn reason(self) -> &'static str {
        match self {
            Self::Permanent => "no retry could succeed",
            Self::Status => "the target's status is in give_up_on",
            Self::FailedTooLong => "it kept failing for longer than give_up_after",
            Self::MaxAttempts => "it failed max_attempts times",
            Self::MaxAge => "it is older than max_age",
            Self::TimedOut => "the tool timed out, and must not run again",
            Self::ResultRefused => "Omnara cannot take the tool's result",
            Self::NoAnswer => {
                "the tool may have run without giving a result, and must not run again"
            }
            Self::Interrupted => "the relay stopped while the tool may have been running",
            Self::Unserved => "the target no longer serves the tool",
            Self::Canceled => "the call was canceled",
            Self::Erased => "the call was erased",
            Self::OtherProject => "the call belongs to another project",
            Self::TooLate => "the sender needed a live answer, and got none while it could use one",
            Self::NotPosted => "Omnara kept failing to take the tool's result",
        }
    }

    /// What an agent is told about its tool call. It contains nothing that the app sent.
    pub fn message_for_agent(self, may_have_run: bool) -> String {
        let cause = match self {
            Self::Permanent | Self::Status | Self::OtherProject => "The call was refused.",
            Self::FailedTooLong | Self::MaxAttempts => {
                "The tool's server kept failing, so the call was abandoned."
            }
            Self::MaxAge | Self::TooLate => "The tool gave no result in time.",
            Self::TimedOut => "The tool timed out.",
            Self::NoAnswer => "The tool's server failed before it gave a result.",
            Self::Interrupted => "The call was interrupted before the tool gave a result.",
            Self::ResultRefused | Self::NotPosted => "The tool's result is too large or not valid.",
            Self::Unserved => "The tool is no longer available.",
            Self::Canceled | Self::Erased => "An operator canceled the call.",
        };
        match may_have_run {
            true => format!(
                "{cause} The tool may have done its work, so check before you call it again."
            ),
            false => format!("{cause} The tool was not run."),
        }
    }
}

/// When a target accepts a request after failing some, the deliveries that are backing off are retried at
/// once. Each delivery gets one such early retry.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum EarlyRetry {
    #[default]
    Available,
    /// The backoff has been cut short, and the delivery has not been sent since.
    Scheduled,
    /// The early retry failed too, so the cause is probably the event and not the target.
    Used,
}

/// The retry state of a delivery. A replay resets it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RetryState {
    /// The number of failures that count towards the delay.
    pub failures: i64,
    /// The time of the first failure on the lane's clock, which stops while the lane is paused or holding.
    pub failing_since: Option<Timestamp>,
    /// The earliest time of the next attempt.
    pub retry_at: Option<Timestamp>,
    /// The end of the target's `Retry-After`. Neither an early retry nor a probe is sent before it.
    pub not_before: Option<Timestamp>,
    /// The time of the last failure, while the target's next success may still cut this backoff short.
    pub delayed_at: Option<Timestamp>,
    pub early_retry: EarlyRetry,
    /// Whether the last attempt found the target unavailable.
    pub was_unavailable: bool,
}

/// A pending delivery with its event, as a lane holds it.
#[derive(Clone, Debug)]
pub struct Delivery {
    pub stored: Arc<StoredEvent>,
    /// Increases with each replay. The result of an attempt changes the delivery's state only if the
    /// generation is still the one that was sent.
    pub generation: i64,
    /// The number of attempts that have been made, over all generations.
    pub attempts: i64,
    pub backoff: RetryState,
    /// Sent in place of the event's `webhook-id`, after a replay with a new id.
    pub new_id: Option<String>,
    pub order_rule: Option<OrderRule>,
    pub order_key: Option<OrderKey>,
    /// A later event of the same agent has already been delivered.
    pub late: bool,
    pub replayed_at: Option<Timestamp>,
    pub expires_at: Option<Timestamp>,
    /// The context of this attempt's span, while traces are on.
    pub traceparent: Option<Arc<str>>,
    /// Its share of the memory budget, which is given back when its last clone is dropped.
    pub charge: Option<Arc<Charge>>,
}

impl Delivery {
    pub fn new(stored: Arc<StoredEvent>) -> Self {
        Self {
            stored,
            generation: 0,
            attempts: 0,
            backoff: RetryState::default(),
            new_id: None,
            order_rule: None,
            order_key: None,
            late: false,
            replayed_at: None,
            expires_at: None,
            traceparent: None,
            charge: None,
        }
    }

    pub fn webhook_id(&self) -> &str {
        self.new_id
            .as_deref()
            .unwrap_or(&self.stored.event.webhook_id)
    }

    /// The time from which `max_age` is counted.
    pub fn queued_at(&self) -> Timestamp {
        self.replayed_at.unwrap_or(self.stored.received_at)
    }

    pub fn bytes(&self) -> usize {
        self.stored.event.body.len()
    }
}
