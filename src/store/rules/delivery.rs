//! A delivery's row, and the transitions that every kind of delivery can make.
//!
//! Each transition checks the state that it leaves, and does nothing from any other. That is why a late
//! result cannot undo a cancel or a replay, and why writing the same result twice is harmless.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::{
    AgentId, Attempt, CallStage, Completion, DeliveryState, Destination, EarlyRetry, EventId,
    GiveUp, Order, OrderKey, OrderRule, RetryState, State, Transition,
};
use crate::time::Timestamp;

/// How a delivery came to exist, which decides whether a replay applies the target's filters to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Routing {
    #[default]
    Matched,
    /// A filter failed on the event, so it is not known whether the target wants it.
    FilterFailed,
    /// `replay --to` created it, regardless of the filters.
    Forced,
}

/// What a delivery needs to know about its event.
#[derive(Clone, Copy, Debug, Default)]
pub struct EventSummary {
    pub id: EventId,
    pub size: usize,
    pub urgent: bool,
    pub agent: Option<AgentId>,
    pub sequence: Option<i64>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DeliveryId {
    pub event: EventId,
    pub target: Arc<str>,
}

/// The pending deliveries of one target that share an order key.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueueId {
    pub key: OrderKey,
    pub target: Arc<str>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct DeliveryRow {
    pub id: DeliveryId,
    pub state: DeliveryState,
    pub size: usize,
    pub urgent: bool,
    pub routing: Routing,
    pub generation: i64,
    pub attempts: i64,
    pub new_id: Option<String>,
    pub stage: CallStage,
    pub gave_up: Option<GiveUp>,
    /// How many requests may have run the tool, if this is a tool call.
    pub runs: i64,
    /// Omnara has completed the tool call, so nothing can change what its agent was told.
    pub is_closed: bool,
    pub replayed_at: Option<Timestamp>,
    /// See [`LiveDelivery::expires_at`](crate::model::LiveDelivery::expires_at). A replay removes it.
    pub expires_at: Option<Timestamp>,
    /// This and the fields below it are set only while the delivery is pending.
    pub backoff: RetryState,
    /// When the future times in this row were set. See [`Self::reschedule`].
    pub scheduled_at: Option<Timestamp>,
    pub order_rule: Option<OrderRule>,
    pub order_key: Option<OrderKey>,
    /// The delivery's position among those with the same order key.
    pub sequence: Option<i64>,
    /// A finished delivery has none, so all replays take their turns together, and do not delay new events.
    pub fair_key: Arc<str>,
}

#[derive(Clone, Debug)]
pub struct AttemptRow {
    pub delivery: DeliveryId,
    pub number: i64,
    pub attempt: Attempt,
}

impl DeliveryRow {
    /// A pending delivery. If the destination has a filter error, the caller goes on to [`Self::fail_filter`].
    pub fn new(event: &EventSummary, destination: &Destination) -> Self {
        let mut row = Self {
            id: DeliveryId {
                event: event.id,
                target: destination.target.clone(),
            },
            state: DeliveryState::Ready,
            size: event.size,
            urgent: event.urgent,
            routing: Routing::Matched,
            generation: 0,
            attempts: 0,
            new_id: None,
            stage: CallStage::Queued,
            gave_up: None,
            runs: 0,
            is_closed: false,
            replayed_at: None,
            expires_at: destination.live.and_then(|live| live.expires_at),
            backoff: RetryState::default(),
            scheduled_at: None,
            order_rule: None,
            order_key: None,
            sequence: None,
            fair_key: destination.fair_key.clone(),
        };
        row.set_order(event, destination.order);
        row
    }

    pub fn queue(&self) -> Option<QueueId> {
        self.order_key.map(|key| QueueId {
            key,
            target: self.id.target.clone(),
        })
    }

    /// Gives a pending delivery the state that follows from its tool call, its lease, its turn and its backoff.
    pub(super) fn settle(&mut self, is_blocked: bool) {
        if self.stage == CallStage::Answered || self.gave_up.is_some() {
            // The tool has finished, so the call leaves its order queue and lets the next one run.
            (self.order_key, self.sequence) = (None, None);
            self.state = DeliveryState::AwaitingPost;
        } else if let Some(lease) = self.state.lease() {
            self.state = DeliveryState::Leased(lease);
        } else if !self.state.is_being_worked_on() {
            self.state = match is_blocked {
                true => DeliveryState::Blocked,
                false => DeliveryState::due_at(self.backoff.retry_at),
            };
        }
    }

    /// Puts a pending delivery under this order. One that joins a queue is blocked until
    /// [`order::advance`](super::order::advance) makes it the queue's head.
    pub fn set_order(&mut self, event: &EventSummary, order: Option<Order>) {
        if self.state.is_pending() {
            self.enqueue(event, order);
        }
    }

    fn enqueue(&mut self, event: &EventSummary, order: Option<Order>) {
        let position = order.and_then(|order| match order.rule {
            OrderRule::Agent { .. } => event.agent.map(OrderKey::Agent).zip(event.sequence),
            OrderRule::Expression { .. } => order.key.map(|key| (key, event.id.0)),
        });
        self.order_rule = order.map(|order| order.rule);
        (self.order_key, self.sequence) = position.unzip();
        self.settle(position.is_some());
    }

    /// Applies the result of an attempt. Returns the attempt if it needs a row of its own.
    ///
    /// The request was sent whatever has happened to the delivery since, so the attempt is always counted.
    pub fn complete(&mut self, completion: &Completion, now: Timestamp) -> Option<AttemptRow> {
        if completion.attempt_number <= self.attempts {
            return None;
        }
        self.attempts = completion.attempt_number;
        self.end_lease();
        if completion.generation == self.generation {
            self.apply_transition(completion, now);
        }
        let attempt = completion.attempt.clone();
        match &mut self.state {
            DeliveryState::Delivered { first_attempt, .. }
                if self.attempts == 1 && attempt.error.is_none() =>
            {
                *first_attempt = Some(attempt);
                None
            }
            _ => Some(self.attempt_row(attempt)),
        }
    }

    /// A success counts even if the delivery was canceled or expired while its request was in flight.
    fn apply_transition(&mut self, completion: &Completion, now: Timestamp) {
        match completion.transition {
            Transition::Delivered if self.state.group() != State::Delivered => {
                self.gave_up = None;
                self.set_delivered(now);
            }
            _ if !self.state.awaits_target() => {}
            Transition::Dead(cause) => self.give_up(cause, false, now),
            Transition::ReportFailure(cause) => self.give_up(cause, true, now),
            Transition::Retry(backoff) => {
                self.backoff = backoff;
                self.scheduled_at = Some(completion.completed_at);
                self.apply_backoff();
            }
            Transition::Delivered | Transition::Unchanged => {}
        }
    }

    /// With `reports_failure`, the delivery stays pending until its agent has been told.
    pub fn give_up(&mut self, cause: GiveUp, reports_failure: bool, now: Timestamp) {
        self.gave_up = Some(cause);
        match reports_failure {
            true => {
                (self.backoff, self.scheduled_at) = Default::default();
                self.settle(false);
            }
            false => self.set_dead(now),
        }
    }

    /// Gives up on a live delivery whose time has passed, unless it is still being sent.
    pub fn expire_if_too_late(&mut self, now: Timestamp) {
        let is_leased = self.state.lease().is_some_and(|lease| lease.until > now);
        if self.state.awaits_target() && !is_leased && self.expires_at.is_some_and(|at| at <= now) {
            self.give_up(GiveUp::TooLate, false, now);
        }
    }

    /// Gives up on the delivery because the target's filter failed, and returns the attempt that says so.
    pub fn fail_filter(
        &mut self,
        error: &str,
        reports_failure: bool,
        now: Timestamp,
    ) -> AttemptRow {
        self.give_up(GiveUp::Permanent, reports_failure, now);
        self.routing = Routing::FilterFailed;
        self.attempts += 1;
        self.attempt_row(Attempt::failed(now, error))
    }

    /// Returns whether the delivery was in a state that can be canceled.
    pub fn cancel(&mut self, now: Timestamp) -> bool {
        let applies = matches!(self.state.group(), State::Pending | State::Dead);
        if self.state.group() == State::Dead {
            // This is how an undo knows that it was dead.
            self.gave_up.get_or_insert(GiveUp::Permanent);
        }
        if applies {
            self.finish(DeliveryState::Canceled {
                at: now,
                lease: self.state.lease(),
            });
        }
        applies
    }

    /// Undoes a cancel, and returns whether that was possible. One on which the relay had given up is dead again.
    ///
    /// Unlike a replay, this keeps the delivery's webhook id, its age and the stage of its tool call.
    pub fn undo_cancel(
        &mut self,
        event: &EventSummary,
        order: Option<Order>,
        now: Timestamp,
    ) -> bool {
        let dead = self.gave_up.is_some();
        let applies = self.state.group() == State::Canceled && (dead || !self.is_closed);
        match applies {
            true if dead => self.set_dead(now),
            true => {
                if self.stage == CallStage::Accepted {
                    self.state = DeliveryState::AwaitingResult { heard_at: now };
                }
                self.enqueue(event, order);
            }
            false => {}
        }
        applies
    }

    /// Makes the delivery pending, with no backoff. Returns its first attempt, if that now needs a row of its own.
    ///
    /// One that is pending already keeps its generation, so that a request that is in flight still counts,
    /// and keeps its place in its queue. A tool call keeps its result and its count of runs.
    pub fn replay(
        &mut self,
        event: &EventSummary,
        order: Option<Order>,
        now: Timestamp,
    ) -> Option<AttemptRow> {
        self.replayed_at = Some(now);
        self.expires_at = None;
        if self.state.is_pending() {
            self.clear_backoff();
            return None;
        }
        if self.stage != CallStage::Answered {
            self.stage = CallStage::Queued;
        }
        let first_attempt = self.first_attempt_row();
        self.abandon_lease();
        // A result that Omnara refused is gone, so only the failure can be posted again.
        self.gave_up
            .take_if(|cause| *cause != GiveUp::ResultRefused);
        self.generation += 1;
        self.new_id = None;
        self.enqueue(event, order);
        first_attempt
    }

    /// A request that is in flight has the old id, so its result must not finish the delivery.
    pub fn set_new_id(&mut self, id: String) {
        self.abandon_lease();
        self.new_id = Some(id);
        self.generation += 1;
    }

    /// Ends a worker's lease without a result. It still counts as an attempt, so its receipt is never reused.
    pub fn abandon_lease(&mut self) {
        self.attempts += i64::from(self.state.lease().is_some());
        self.end_lease();
    }

    /// An ordered delivery waits for its turn again, because another may have come before it meanwhile.
    pub fn end_lease(&mut self) {
        match &mut self.state {
            DeliveryState::Leased(_) => {
                self.state = DeliveryState::Ready;
                self.settle(self.order_key.is_some());
            }
            DeliveryState::Dead { lease, .. } | DeliveryState::Canceled { lease, .. } => {
                *lease = None
            }
            _ => {}
        }
    }

    /// Cuts the backoff short if the delivery last failed before `recovered_at`, but never its `Retry-After`.
    ///
    /// The delivery becomes a retry that is due, and does not move to the front of the backlog. A run of
    /// events that always fail therefore cannot get ahead of the events that have never been tried.
    pub fn retry_early(&mut self, recovered_at: Timestamp, now: Timestamp) {
        if self
            .backoff
            .delayed_at
            .take_if(|at| *at <= recovered_at)
            .is_some()
        {
            self.backoff.early_retry = EarlyRetry::Scheduled;
            self.backoff.retry_at = match self.backoff.not_before {
                Some(not_before) if not_before > now => Some(not_before),
                _ if self.urgent => None,
                _ => self.backoff.retry_at.min(Some(now)),
            };
            self.apply_backoff();
        }
    }

    /// Ends the backoff, and leaves the delivery its early retry.
    pub fn retry_as_sample(&mut self, now: Timestamp) {
        if self.backoff.delayed_at.is_some() && self.backoff.not_before <= Some(now) {
            self.backoff.retry_at = self.backoff.retry_at.min(Some(now));
            self.apply_backoff();
        }
    }

    /// Corrects the row's times after the clock was set back by at least `step`.
    ///
    /// A row that was scheduled at what is now a future time predates the step, and is moved back with the
    /// clock. Any other row has at most its original delay left, and needs no correction.
    pub fn reschedule(&mut self, step: Duration, now: Timestamp) {
        let Some(scheduled_at) = self.scheduled_at.filter(|&at| at > now) else {
            return;
        };
        // A row that is ahead by much less than the step may be ahead for another reason, such as a second step.
        let ahead = scheduled_at.since(now);
        let step = if ahead > step / 2 {
            step.max(ahead)
        } else {
            ahead
        };
        let due_at = match &mut self.state {
            DeliveryState::BackingOff { until } => Some(until),
            state => state.lease_mut().map(|lease| &mut lease.until),
        };
        let times = [
            due_at,
            self.scheduled_at.as_mut(),
            self.backoff.delayed_at.as_mut(),
            self.backoff.retry_at.as_mut(),
            self.backoff.not_before.as_mut(),
        ];
        for time in times.into_iter().flatten() {
            *time = *time - step;
        }
    }

    pub(super) fn clear_backoff(&mut self) {
        self.backoff = RetryState::default();
        self.scheduled_at.take_if(|_| self.state.lease().is_none());
        self.apply_backoff();
    }

    fn apply_backoff(&mut self) {
        if self.state.is_pending() {
            self.settle(self.state == DeliveryState::Blocked);
        }
    }

    pub(super) fn set_delivered(&mut self, now: Timestamp) {
        self.finish(DeliveryState::Delivered {
            at: now,
            first_attempt: None,
        });
    }

    pub(super) fn set_dead(&mut self, now: Timestamp) {
        self.finish(DeliveryState::Dead {
            at: now,
            lease: self.state.lease(),
        });
    }

    pub(super) fn finish(&mut self, state: DeliveryState) {
        self.state = state;
        self.backoff = RetryState::default();
        self.scheduled_at = None;
        self.fair_key = Arc::default();
        (self.order_rule, self.order_key, self.sequence) = (None, None, None);
    }

    pub fn attempt_row(&self, attempt: Attempt) -> AttemptRow {
        AttemptRow {
            delivery: self.id.clone(),
            number: self.attempts,
            attempt,
        }
    }

    pub fn first_attempt_row(&self) -> Option<AttemptRow> {
        let attempt = self.state.first_attempt()?.clone();
        Some(AttemptRow {
            number: 1,
            ..self.attempt_row(attempt)
        })
    }
}
