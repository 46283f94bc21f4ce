//! One event for one target, and what becomes of it.

use std::sync::Arc;

use super::Stored;
use crate::clock::Millis;

/// ```text
///            ┌─▶ delivered ─┐
/// pending ───┼─▶ dead ──────┼── replay ─▶ pending
///            └─▶ canceled ──┘
/// ```
/// A dead delivery can also be canceled, which lets retention remove it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Pending,
    Delivered,
    Dead,
    Canceled,
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            Self::Pending => "pending",
            Self::Delivered => "delivered",
            Self::Dead => "dead",
            Self::Canceled => "canceled",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        [Self::Pending, Self::Delivered, Self::Dead, Self::Canceled].into_iter().find(|s| s.name() == name)
    }
}

/// A target that takes an event.
#[derive(Clone, Debug)]
pub struct Destination {
    pub target: Arc<str>,
    /// Set when the event must wait its turn on its agent's timeline: how long to wait at a hole.
    pub order_wait: Option<Millis>,
    /// The target's filter could not judge the event, so the delivery starts dead, for this reason.
    pub failure: Option<String>,
}

/// The target's recovery cuts a delivery's backoff short once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Release {
    Unused,
    /// It has not been tried since.
    Granted,
    /// It has failed again, so the fault may well be its own.
    Spent,
}

/// A pending delivery in a lane's hands.
#[derive(Clone, Debug)]
pub struct Delivery {
    pub stored: Arc<Stored>,
    /// How many times it has been replayed. An outcome counts only for the round that it was claimed in.
    pub round: i64,
    pub attempts: i64,
    /// The failures of this round that lengthen its backoff.
    pub failures: i64,
    /// Its first failure of this round, on the lane's clock, which stops while paused or holding.
    pub failing_since: Option<Millis>,
    pub release: Release,
    /// Sent in place of the event's `webhook-id`, after a replay with a new id.
    pub new_id: Option<String>,
    /// The store's number for the agent whose turn it holds, when the target is ordered.
    pub turn: Option<i64>,
    /// Something after it on its timeline has been delivered.
    pub late: bool,
}

impl Delivery {
    pub fn fresh(stored: Arc<Stored>) -> Self {
        Self {
            stored,
            round: 0,
            attempts: 0,
            failures: 0,
            failing_since: None,
            release: Release::Unused,
            new_id: None,
            turn: None,
            late: false,
        }
    }

    pub fn webhook_id(&self) -> &str {
        self.new_id.as_deref().unwrap_or(&self.stored.event.webhook_id)
    }

    pub fn bytes(&self) -> usize {
        self.stored.event.body.len()
    }
}

/// What is remembered of one try.
#[derive(Clone, Debug, Default)]
pub struct Attempt {
    pub at: Millis,
    pub duration_ms: Millis,
    pub status: Option<u16>,
    /// Why it failed, in plain words.
    pub error: Option<String>,
    /// The start of the target's answer.
    pub answer: Option<String>,
}

impl Attempt {
    pub fn ended_at(&self) -> Millis {
        self.at + self.duration_ms
    }
}

/// What a try means for the delivery and its lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Delivered,
    /// Nothing was sent.
    Unreachable,
    /// The target is there but cannot take anything now.
    Unavailable {
        retry_after: Option<Millis>,
    },
    /// The target refuses the relay itself, so no event is at fault.
    Denied,
    /// The target refuses this event, for now.
    Rejected,
    /// No retry can succeed.
    Hopeless,
}

impl Outcome {
    pub const NAMES: [&str; 6] =
        ["delivered", "unreachable", "unavailable", "denied", "rejected", "hopeless"];

    /// Its place in [`Self::NAMES`].
    pub fn index(self) -> usize {
        match self {
            Self::Delivered => 0,
            Self::Unreachable => 1,
            Self::Unavailable { .. } => 2,
            Self::Denied => 3,
            Self::Rejected => 4,
            Self::Hopeless => 5,
        }
    }
}

/// Where a delivery goes after an attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    Delivered,
    Dead,
    Retry {
        due_at: Millis,
        /// The target's `Retry-After`: no release or probe comes before it.
        not_before: Millis,
        failures: i64,
        failing_since: Millis,
    },
}

/// An attempt and its consequence, to be recorded. It holds no body, so many can wait for a failing store.
#[derive(Clone, Debug)]
pub struct Settlement {
    pub event: i64,
    /// The event's, unless it could not be read.
    pub received_at: Option<Millis>,
    pub round: i64,
    pub bytes: usize,
    /// The agent's number and the event's sequence, when the target is ordered.
    pub turn: Option<(i64, i64)>,
    /// The target's recovery may cut short the backoff that follows.
    pub releasable: bool,
    pub attempt_number: i64,
    pub attempt: Attempt,
    pub next: Next,
    pub settled_at: Millis,
}

impl Settlement {
    /// A probe is sent for the lane's sake, and does not use up the delivery's release.
    pub fn new(delivery: &Delivery, attempt: Attempt, next: Next, probe: bool, settled_at: Millis) -> Self {
        Self {
            event: delivery.stored.number,
            received_at: Some(delivery.stored.received_at),
            round: delivery.round,
            bytes: delivery.bytes(),
            turn: delivery.turn.zip(delivery.stored.event.sequence),
            releasable: probe || delivery.release == Release::Unused,
            attempt_number: delivery.attempts + 1,
            attempt,
            next,
            settled_at,
        }
    }
}
