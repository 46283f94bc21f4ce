//! An attempt: one request to a target, how it is classified, and what the store records for it.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use super::delivery::{Delivery, GiveUp, RetryState};
use super::event::EventLabels;
use super::ids::EventId;
use super::order::OrderKey;
use crate::text;
use crate::time::Timestamp;

/// The record of one request, as `show` and the dashboard display it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Attempt {
    pub at: Timestamp,
    pub duration: Duration,
    pub status: Option<u16>,
    pub error: Option<String>,
    /// The response body, without its middle if it is long.
    pub answer: Option<String>,
    /// The answer, or a worker's error, was given for several events at once. It may quote any of them.
    pub is_shared: bool,
}

impl Attempt {
    /// An attempt that failed without a response.
    pub fn failed(at: Timestamp, error: &str) -> Self {
        Self {
            at,
            error: Some(text::line(&text::abridged(error, 512), 512)),
            ..Self::default()
        }
    }

    /// An attempt that finished its delivery without a request, for this reason.
    pub fn skipped(at: Timestamp, reason: &str) -> Self {
        Self {
            at,
            answer: Some(reason.into()),
            ..Self::default()
        }
    }

    pub fn ended_at(&self) -> Timestamp {
        self.at + self.duration
    }
}

/// A target's classification of an attempt. It decides what happens to the delivery and to the lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Delivered,
    /// No connection could be made, so nothing was sent.
    Unreachable,
    /// The target timed out, or said that it cannot take requests now.
    Unavailable {
        retry_after: Option<Duration>,
    },
    /// A reused connection closed after the request was written. That usually means that the target
    /// closed an idle connection just as it was reused, so the request is resent at once on a new one.
    ConnectionClosed,
    /// Nothing was sent, because another service that the attempt needs has failed.
    DependencyUnavailable,
    /// The target refuses the relay's credentials, so no event is at fault.
    Denied,
    /// The target refused this event, but may accept it later.
    Rejected,
    /// The target refused a batch without saying which event is at fault. Each half is resent at once.
    BatchRejected,
    /// No retry can succeed.
    PermanentFailure(GiveUp),
}

/// A target cannot be reached, so nothing was sent. The message gives the cause, and the remedy if one is known.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unreachable(pub String);

/// One attempt, and the deliveries that it carried.
#[derive(Debug)]
pub struct AttemptResult {
    pub deliveries: Vec<Delivery>,
    pub attempt: Attempt,
    pub outcome: Outcome,
    /// The store has the attempt already, as it does for the last one of a tool call.
    pub is_recorded: bool,
}

impl AttemptResult {
    pub fn new(delivery: Delivery, attempt: Attempt, outcome: Outcome) -> Self {
        Self::of_batch(vec![delivery], attempt, outcome)
    }

    pub fn of_batch(deliveries: Vec<Delivery>, mut attempt: Attempt, outcome: Outcome) -> Self {
        if deliveries.len() > 1 {
            attempt.answer.take_if(|_| outcome == Outcome::Delivered);
            attempt.is_shared = attempt.answer.is_some();
        }
        Self {
            deliveries,
            attempt,
            outcome,
            is_recorded: false,
        }
    }

    /// The result for a delivery that can never be sent, so that no request was made.
    pub fn unsendable(delivery: Delivery, at: Timestamp, cause: &dyn Error) -> Self {
        Self::new(
            delivery,
            Attempt::failed(at, &cause.to_string()),
            Outcome::PermanentFailure(GiveUp::Permanent),
        )
    }
}

/// What became of the deliveries that a lane gave to a target for one request.
#[derive(Debug, Default)]
pub struct SendResult {
    pub results: Vec<AttemptResult>,
    /// Deliveries that did not fit into the request.
    pub unsent: Vec<Delivery>,
    /// Deliveries that were not sent, because the store says that they are no longer due.
    pub stale: Vec<EventId>,
}

impl SendResult {
    /// Sends only the first delivery, for a kind of target that takes one in each request.
    pub async fn of_first<F: Future<Output = AttemptResult>>(
        deliveries: Vec<Delivery>,
        send: impl FnOnce(Delivery) -> F,
    ) -> Self {
        let mut deliveries = deliveries.into_iter();
        let Some(first) = deliveries.next() else {
            return Self::default();
        };
        Self {
            results: vec![send(first).await],
            unsent: deliveries.collect(),
            stale: Vec::new(),
        }
    }
}

impl From<AttemptResult> for SendResult {
    fn from(result: AttemptResult) -> Self {
        Self {
            results: vec![result],
            ..Self::default()
        }
    }
}

/// How an attempt changes its delivery.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transition {
    Delivered,
    Dead(GiveUp),
    /// The delivery is a tool call, and becomes dead once its agent has been told that it failed.
    ReportFailure(GiveUp),
    Retry(RetryState),
    /// The attempt is recorded, but the delivery stays due and its backoff does not grow.
    Unchanged,
}

/// An attempt and its transition, waiting to be written to the store. It holds no event, so a lane can keep
/// many of them while the store is failing.
#[derive(Clone, Debug)]
pub struct Completion {
    pub event: EventId,
    /// The event's time of receipt, unless the event could not be read.
    pub received_at: Option<Timestamp>,
    /// The names under which statistics count this attempt. If it is `None`, the store reads them from the event's row.
    pub labels: Option<Arc<EventLabels>>,
    pub generation: i64,
    pub order_key: Option<OrderKey>,
    pub attempt_number: i64,
    pub attempt: Attempt,
    pub transition: Transition,
    /// When the transition was decided. The times in its backoff are relative to this one.
    pub completed_at: Timestamp,
}

impl Completion {
    pub fn new(
        delivery: &Delivery,
        attempt: Attempt,
        transition: Transition,
        completed_at: Timestamp,
    ) -> Self {
        Self {
            event: delivery.stored.id,
            received_at: Some(delivery.stored.received_at),
            labels: Some(delivery.stored.event.labels().into()),
            generation: delivery.generation,
            order_key: delivery.order_key,
            attempt_number: delivery.attempts + 1,
            attempt,
            transition,
            completed_at,
        }
    }
}
