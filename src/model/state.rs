//! The states of a delivery.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::attempt::Attempt;
use super::pull::WorkerLease;
use super::tool_call::Run;
use crate::text::display_as_serialized;
use crate::time::Timestamp;

/// ```text
/// Blocked ─▶ Ready ◀─▶ BackingOff              finished: Delivered, Dead, Canceled
///              ├─▶ Leased
///              └─▶ Started ─▶ AwaitingResult ─▶ AwaitingPost
/// ```
///
/// Any pending state can lead to a finished one, and a replay leads back. A request that is in flight has no state
/// of its own unless it runs a tool, so after a crash its delivery is simply still due.
#[derive(Clone, Debug, PartialEq)]
pub enum DeliveryState {
    /// An earlier delivery with the same order key must finish first.
    Blocked,
    Ready,
    /// It waits after a failure, at a gap in its timeline, or for a bulk replay to end.
    BackingOff {
        until: Timestamp,
    },
    /// A worker of a pull target has it.
    Leased(WorkerLease),
    /// A request to run the tool may have been sent.
    Started(Run),
    /// The app has accepted a tool call, and will post its result later. `heard_at` is when it did so, or last reported progress.
    AwaitingResult {
        heard_at: Timestamp,
    },
    /// A tool call's result or failure has yet to be posted to Omnara.
    AwaitingPost,
    /// A first attempt that succeeds is kept here, so most deliveries need no other history.
    Delivered {
        at: Timestamp,
        first_attempt: Option<Attempt>,
    },
    /// A lease outlives an expiry or a cancel, so that the worker's answer is still recorded.
    Dead {
        at: Timestamp,
        lease: Option<WorkerLease>,
    },
    Canceled {
        at: Timestamp,
        lease: Option<WorkerLease>,
    },
}

impl DeliveryState {
    /// The state of a delivery that can be sent at this time, or at once if there is none.
    pub fn due_at(time: Option<Timestamp>) -> Self {
        time.map_or(Self::Ready, |until| Self::BackingOff { until })
    }

    pub fn group(&self) -> State {
        match self {
            Self::Delivered { .. } => State::Delivered,
            Self::Dead { .. } => State::Dead,
            Self::Canceled { .. } => State::Canceled,
            _ => State::Pending,
        }
    }

    pub fn is_pending(&self) -> bool {
        self.group() == State::Pending
    }

    pub fn is_due(&self, now: Timestamp) -> bool {
        *self == Self::Ready || self.next_attempt_at().is_some_and(|at| at <= now)
    }

    /// Whether the delivery needs nothing but its turn and its time in order to be sent.
    pub fn awaits_attempt(&self) -> bool {
        matches!(self, Self::Blocked | Self::Ready | Self::BackingOff { .. })
    }

    /// Whether the delivery still needs an answer from its target. Only then can it expire, or take a result.
    pub fn awaits_target(&self) -> bool {
        self.is_pending() && *self != Self::AwaitingPost
    }

    pub fn next_attempt_at(&self) -> Option<Timestamp> {
        match *self {
            Self::BackingOff { until } => Some(until),
            _ => None,
        }
    }

    pub fn run(&self) -> Option<Run> {
        match *self {
            Self::Started(run) => Some(run),
            _ => None,
        }
    }

    /// Whether a worker or a tool may be working on the delivery now.
    pub fn is_being_worked_on(&self) -> bool {
        matches!(
            self,
            Self::Leased(_) | Self::Started(_) | Self::AwaitingResult { .. }
        )
    }

    pub fn lease(&self) -> Option<WorkerLease> {
        match *self {
            Self::Leased(lease) => Some(lease),
            Self::Dead { lease, .. } | Self::Canceled { lease, .. } => lease,
            _ => None,
        }
    }

    pub fn lease_mut(&mut self) -> Option<&mut WorkerLease> {
        match self {
            Self::Leased(lease) => Some(lease),
            Self::Dead { lease, .. } | Self::Canceled { lease, .. } => lease.as_mut(),
            _ => None,
        }
    }

    /// The time from which retention counts. A dead delivery has none, because it waits for an operator.
    pub fn finished_at(&self) -> Option<Timestamp> {
        match *self {
            Self::Delivered { at, .. } | Self::Canceled { at, .. } => Some(at),
            _ => None,
        }
    }

    pub fn died_at(&self) -> Option<Timestamp> {
        match *self {
            Self::Dead { at, .. } => Some(at),
            _ => None,
        }
    }

    pub fn first_attempt(&self) -> Option<&Attempt> {
        match self {
            Self::Delivered { first_attempt, .. } => first_attempt.as_ref(),
            _ => None,
        }
    }
}

/// The state of a delivery, as users see it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Pending,
    Delivered,
    Dead,
    Canceled,
}

impl State {
    pub const ALL: [Self; 4] = [Self::Pending, Self::Delivered, Self::Dead, Self::Canceled];

    pub fn name(self) -> &'static str {
        match self {
            Self::Pending => "pending",
            Self::Delivered => "delivered",
            Self::Dead => "dead",
            Self::Canceled => "canceled",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|state| state.name() == name)
    }
}

display_as_serialized!(State);
