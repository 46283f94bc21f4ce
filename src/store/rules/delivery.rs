//! A delivery's row, and every transition that it can make.
//!
//! Each transition checks the state that it leaves, and does nothing from any other. That is why a late
//! result cannot undo a cancel or a replay, and why writing the same result twice is harmless.

use std::sync::Arc;
use std::time::Duration;

use crate::model::{
    AgentId, Attempt, Backoff, CallProgress, Completion, Destination, EarlyRetry, EventId, GiveUp,
    Order, OrderKey, OrderRule, Posted, Stage, State, Transition, WorkerLease,
};
use crate::time::Timestamp;

/// The due time of a delivery that can be sent now.
pub const DUE_NOW: Timestamp = Timestamp::EPOCH;
/// The due time of an urgent delivery that can be sent now. It sorts before every other.
pub const DUE_URGENTLY: Timestamp = Timestamp::from_millis(-1);

/// The due time of a tool call whose app will post its result later. It never comes, so no lane sends the call.
pub const AWAITING_RESULT: Timestamp = Timestamp::from_millis(i64::MAX - 2);
/// The due time of a tool call whose result or failure has yet to be posted to Omnara. It never comes either.
pub const AWAITING_POST: Timestamp = Timestamp::from_millis(i64::MAX - 1);

/// How a delivery came to exist, which decides whether a replay applies the target's filters to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Routing {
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
    pub state: State,
    pub size: usize,
    pub urgent: bool,
    pub routing: Routing,
    pub generation: i64,
    pub attempts: i64,
    /// `None` if the delivery is not pending, or if it waits behind another with the same order key.
    pub due_at: Option<Timestamp>,
    /// When the future times in this row were set. See [`Self::reschedule`].
    pub scheduled_at: Option<Timestamp>,
    pub backoff: Backoff,
    pub new_id: Option<String>,
    pub order_rule: Option<OrderRule>,
    /// Set only while the delivery is pending.
    pub order_key: Option<OrderKey>,
    /// The delivery's position among those with the same order key.
    pub sequence: Option<i64>,
    pub finished_at: Option<Timestamp>,
    /// The first attempt, if it succeeded. Most deliveries therefore need no row in `attempts`.
    pub first_success: Option<Attempt>,
    pub stage: Stage,
    pub gave_up: Option<GiveUp>,
    pub replayed_at: Option<Timestamp>,
    /// It stays if the delivery is canceled or expires, so that the worker's answer is still recorded.
    pub lease: Option<WorkerLease>,
    /// Set while the delivery is dead, unless it died in storage format 1.
    pub died_at: Option<Timestamp>,
}

#[derive(Debug)]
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
            state: State::Pending,
            size: event.size,
            urgent: event.urgent,
            routing: Routing::Matched,
            generation: 0,
            attempts: 0,
            due_at: None,
            scheduled_at: None,
            backoff: Backoff::default(),
            new_id: None,
            order_rule: None,
            order_key: None,
            sequence: None,
            finished_at: None,
            first_success: None,
            stage: Stage::Queued,
            gave_up: None,
            replayed_at: None,
            lease: None,
            died_at: None,
        };
        row.set_order(event, destination.order);
        row
    }

    pub fn queue(&self) -> Option<QueueId> {
        let target = self.id.target.clone();
        self.order_key.map(|key| QueueId { key, target })
    }

    /// The due time that the delivery has when nothing but its own backoff delays it.
    pub fn due_after_backoff(&self) -> Timestamp {
        match self
            .lease
            .map_or(self.backoff.retry_at, |lease| lease.until)
        {
            _ if self.awaits_post() => AWAITING_POST,
            _ if self.stage == Stage::Accepted => AWAITING_RESULT,
            DUE_NOW if self.urgent => DUE_URGENTLY,
            retry_at => retry_at,
        }
    }

    /// Whether this is a tool call that only needs its result or its failure to be posted.
    fn awaits_post(&self) -> bool {
        self.state == State::Pending && (self.stage == Stage::Answered || self.gave_up.is_some())
    }

    /// The time of the next attempt, if the delivery is waiting for one.
    pub fn next_attempt_at(&self) -> Option<Timestamp> {
        self.due_at
            .filter(|&at| at > DUE_NOW && at < AWAITING_RESULT && self.lease.is_none())
    }

    /// Puts a pending delivery under this order. One that joins a queue is not due until
    /// [`order::advance`](super::order::advance) makes it the queue's head.
    pub fn set_order(&mut self, event: &EventSummary, order: Option<Order>) {
        if self.state != State::Pending {
            return;
        }
        let position = order.and_then(|order| match order.rule {
            OrderRule::Agent { .. } => event.agent.map(OrderKey::of_agent).zip(event.sequence),
            OrderRule::Expression { .. } => order.key.map(|key| (key, event.id.0)),
        });
        let position = position.filter(|_| !self.awaits_post());
        self.order_rule = order.map(|order| order.rule);
        (self.order_key, self.sequence) = position.unzip();
        self.due_at = position.is_none().then(|| self.due_after_backoff());
    }

    /// Applies the result of an attempt. Returns the attempt if it needs a row of its own.
    ///
    /// The request was sent whatever has happened to the delivery since, so the attempt is always counted.
    pub fn complete(&mut self, completion: &Completion, now: Timestamp) -> Option<AttemptRow> {
        if completion.attempt_number <= self.attempts {
            return None;
        }
        self.attempts = completion.attempt_number;
        self.lease = None;
        // A tool has run even if its call was replayed meanwhile, so it must not run again.
        if completion.generation == self.generation || completion.call.is_some() {
            self.apply_transition(completion, now);
        }
        let attempt = completion.attempt.clone();
        if self.attempts == 1 && completion.transition == Transition::Delivered {
            self.first_success = Some(attempt);
            return None;
        }
        Some(self.attempt_row(attempt))
    }

    /// A success counts even if the delivery was canceled or expired while its request was in flight.
    fn apply_transition(&mut self, completion: &Completion, now: Timestamp) {
        let is_open = self.awaits_target();
        match (completion.transition, &completion.call) {
            (Transition::Delivered, None) if self.state != State::Delivered => {
                self.gave_up = None;
                self.finish(State::Delivered, now);
            }
            (Transition::Delivered, Some(CallProgress::Answered(_)))
                if is_open || self.state == State::Canceled && self.gave_up.is_none() =>
            {
                self.set_answered();
            }
            _ if !is_open => {}
            (Transition::Delivered, Some(CallProgress::Accepted)) => {
                self.stage = Stage::Accepted;
                self.clear_backoff();
            }
            (Transition::Delivered, Some(CallProgress::Skipped)) => {
                self.stage = Stage::Skipped;
                self.finish(State::Delivered, now);
            }
            (Transition::Dead(cause), _) => self.give_up(cause, false, now),
            (Transition::ReportFailure(cause), _) => self.give_up(cause, true, now),
            (Transition::Retry(backoff), _) => {
                self.backoff = backoff;
                self.scheduled_at = Some(completion.completed_at);
                self.apply_backoff();
            }
            (Transition::Delivered | Transition::Unchanged, _) => {}
        }
    }

    /// Whether the delivery still needs an answer from its target. Only then can it expire, or take a result.
    pub fn awaits_target(&self) -> bool {
        self.state == State::Pending && !self.awaits_post()
    }

    /// With `reports_failure`, the delivery stays pending until its agent has been told.
    pub fn give_up(&mut self, cause: GiveUp, reports_failure: bool, now: Timestamp) {
        self.gave_up = Some(cause);
        match reports_failure {
            true => self.queue_post(),
            false => self.finish(State::Dead, now),
        }
    }

    /// Records that the app's result is stored. If the call has been canceled, a replay will post it.
    pub fn set_answered(&mut self) {
        self.stage = Stage::Answered;
        if self.state == State::Pending {
            self.queue_post();
        }
    }

    /// The tool has finished, so the call leaves its order queue and lets the next one run.
    fn queue_post(&mut self) {
        self.order_key = None;
        self.due_at = Some(AWAITING_POST);
        self.clear_backoff();
    }

    /// Applies what Omnara did with a post, and returns whether that is still relevant. `gave_up` is the
    /// reason for the failure that was posted, or `None` if the app's answer was.
    pub fn on_posted(&mut self, gave_up: Option<GiveUp>, posted: &Posted, now: Timestamp) -> bool {
        let is_current =
            self.gave_up == gave_up && (gave_up.is_some() || self.stage == Stage::Answered);
        match (self.state, posted) {
            _ if !is_current => return false,
            // Omnara has refused even the failure, and there is no simpler result to post.
            (State::Pending, Posted::Refused(_)) if gave_up.is_some() => {
                self.finish(State::Dead, now)
            }
            (State::Pending, Posted::Refused(_)) => self.give_up(GiveUp::ResultRefused, true, now),
            (State::Pending | State::Canceled, Posted::Taken | Posted::NotNeeded(_)) => {
                self.finish(gave_up.map_or(State::Delivered, |_| State::Dead), now);
            }
            _ => return false,
        }
        true
    }

    /// Makes the delivery dead because the target's filter failed, and returns the attempt that says so.
    pub fn fail_filter(&mut self, error: &str, now: Timestamp) -> AttemptRow {
        self.give_up(GiveUp::Permanent, false, now);
        self.routing = Routing::FilterFailed;
        self.attempts += 1;
        self.attempt_row(Attempt::failed(now, error))
    }

    /// Returns whether the delivery was in a state that can be canceled.
    pub fn cancel(&mut self, now: Timestamp) -> bool {
        let applies = matches!(self.state, State::Pending | State::Dead);
        if applies {
            self.finish(State::Canceled, now);
        }
        applies
    }

    /// Undoes a cancel, and returns whether the delivery was canceled. `dead` says which state it was in.
    ///
    /// Unlike a replay, this keeps the delivery's webhook id, its age and the stage of its tool call.
    pub fn restore(
        &mut self,
        dead: bool,
        event: &EventSummary,
        order: Option<Order>,
        now: Timestamp,
    ) -> bool {
        if self.state != State::Canceled {
            return false;
        }
        if dead {
            self.finish(State::Dead, now);
        } else {
            self.state = State::Pending;
            self.finished_at = None;
            self.set_order(event, order);
        }
        true
    }

    /// Makes the delivery pending, with no backoff.
    ///
    /// One that is pending already keeps its generation, so that a request that is in flight still counts,
    /// and keeps its place in its queue. A tool call that is running or has a result is not run again.
    pub fn replay(&mut self, event: &EventSummary, order: Option<Order>, now: Timestamp) {
        self.replayed_at = Some(now);
        if self.state == State::Pending {
            return self.clear_backoff();
        }
        if self.stage != Stage::Answered {
            self.stage = Stage::Queued;
        }
        self.abandon_lease();
        self.gave_up = None;
        self.state = State::Pending;
        self.generation += 1;
        self.finished_at = None;
        self.died_at = None;
        self.new_id = None;
        self.set_order(event, order);
    }

    /// A request that is in flight has the old id, so its result must not finish the delivery.
    pub fn set_new_id(&mut self, id: String) {
        self.abandon_lease();
        self.new_id = Some(id);
        self.generation += 1;
    }

    /// Ends a worker's lease without a result. It still counts as an attempt, so its receipt is never reused.
    pub fn abandon_lease(&mut self) {
        if self.lease.take().is_some() {
            self.attempts += 1;
            self.apply_backoff();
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
                not_before if not_before > now => not_before,
                _ if self.urgent => DUE_NOW,
                _ => self.backoff.retry_at.min(now),
            };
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
        let times = [
            self.due_at.as_mut(),
            self.scheduled_at.as_mut(),
            self.lease.as_mut().map(|lease| &mut lease.until),
            self.backoff.delayed_at.as_mut(),
            Some(&mut self.backoff.retry_at),
            Some(&mut self.backoff.not_before),
        ];
        for time in times
            .into_iter()
            .flatten()
            .filter(|time| **time > DUE_NOW && **time < AWAITING_RESULT)
        {
            *time = (*time - step).max(DUE_NOW);
        }
    }

    fn clear_backoff(&mut self) {
        self.backoff = Backoff::default();
        self.scheduled_at.take_if(|_| self.lease.is_none());
        self.apply_backoff();
    }

    pub(super) fn apply_backoff(&mut self) {
        self.due_at = self.due_at.map(|_| self.due_after_backoff());
    }

    fn finish(&mut self, state: State, now: Timestamp) {
        self.state = state;
        self.finished_at = (state != State::Dead).then_some(now);
        self.died_at = (state == State::Dead).then_some(now);
        self.due_at = None;
        self.scheduled_at = None;
        self.backoff = Backoff::default();
        self.order_key = None;
    }

    pub fn attempt_row(&self, attempt: Attempt) -> AttemptRow {
        AttemptRow {
            delivery: self.id.clone(),
            number: self.attempts,
            attempt,
        }
    }
}
