//! Starts everything that a lane's state allows, and asks to be woken when something else will be allowed.

use std::time::Duration;

use super::state::{InFlight, Lane, Mode};
use crate::dispatch::lane::breaker::{Breaker, Permit};
use crate::dispatch::lane::completer::FlushDecision;
use crate::dispatch::lane::fetcher::Need;
use crate::dispatch::lane::protocol::{Effect, Now};
use crate::model::{Delivery, EventId};
use crate::store::{FetchMode, FetchRequest, LaneTask};
use crate::time::Uptime;

const MAX_BYTES_IN_FLIGHT: usize = 64 << 20;
/// A target that has had no request for this long may have been scaled down.
const IDLE_AFTER: Duration = Duration::from_secs(5);
/// This many pending deliveries, with no success since a failure, are a backlog that may be waiting for the app.
const SMALLEST_BACKLOG: usize = 3;
/// Fewer failures in a row say too little to go against the `first_delay` that the user chose.
const FAILING_TOGETHER: i64 = 5;
/// The wait between samples grows by a step with each, within these bounds.
const SAMPLE_WAITS: [Duration; 2] = [Duration::from_secs(3), Duration::from_secs(30)];
const SAMPLE_STEP: Duration = Duration::from_millis(50);
const CHECK_LEASE_EVERY: Duration = Duration::from_millis(250);
/// How long a lane that is stopping waits for its last writes.
const LAST_WRITES_WITHIN: Duration = Duration::from_secs(3);

/// A time at which something that cannot start now will be able to.
type Later = Option<Uptime>;

impl Lane {
    pub(super) fn start_effects(&mut self, now: Now, effects: &mut Vec<Effect>) {
        if self.mode == Mode::Stopped {
            return;
        }
        if self.fetcher.running().is_none() && self.prefetch.remove_completed() {
            self.fetcher.require(Need::Backlog);
        }
        self.fetcher.check_next_due(now.uptime);
        let waits = [
            self.advance_mode(now, effects),
            self.start_sends(now, effects),
            self.start_connect(now, effects),
            self.start_fetch(now, effects),
            self.start_sample(now.uptime),
            self.start_flush(now, effects),
            self.fetcher.next_due,
        ];
        if let Mode::Draining { deadline } = self.mode
            && self.in_flight.is_empty()
            && (self.completer.is_flushed() || now.uptime >= deadline)
        {
            self.mode = Mode::Stopped;
            return effects.push(Effect::Exit);
        }
        // A tick that comes too early does no harm, so a timer is replaced only by an earlier one.
        if let Some(at) = waits
            .into_iter()
            .flatten()
            .min()
            .filter(|&at| self.wake_at.is_none_or(|set| at < set))
        {
            self.wake_at = Some(at);
            effects.push(Effect::WakeAt(at));
        }
    }

    /// Does what each mode does by itself, without an input.
    fn advance_mode(&mut self, now: Now, effects: &mut Vec<Effect>) -> Later {
        // A target that was down when it became a pull target has no address left to probe.
        if self.policy.is_pulled() && self.breaker.is_open() {
            self.breaker = Breaker::default();
            self.saved.current.holding = false;
            self.saved.current.retry_after_until = None;
            if self.mode == Mode::Holding {
                self.set_mode(Mode::Flowing);
            }
        }
        match self.mode {
            Mode::Paused | Mode::Holding | Mode::Flowing => self
                .saved
                .set_suspended(self.mode != Mode::Flowing, now.wall),
            Mode::ReorderPending if self.in_flight.is_empty() => {
                self.completer.schedule(LaneTask::Reorder {
                    from: EventId::FIRST,
                    through: EventId::LAST,
                });
                self.set_mode(Mode::Reordering);
            }
            Mode::Fenced => return Some(now.uptime + CHECK_LEASE_EVERY),
            Mode::Draining { mut deadline } => {
                let last_writes = now.uptime + LAST_WRITES_WITHIN;
                if self.in_flight.is_empty() {
                    deadline = deadline.min(last_writes);
                } else if now.uptime >= deadline {
                    self.abort_requests(now, effects);
                    deadline = last_writes;
                }
                self.mode = Mode::Draining { deadline };
                return Some(deadline);
            }
            Mode::Unknown | Mode::ReorderPending | Mode::Reordering | Mode::Stopped => {}
        }
        None
    }

    fn start_sends(&mut self, now: Now, effects: &mut Vec<Effect>) -> Later {
        if self.in_flight.is_empty()
            && self.prefetch.has_ready()
            && now.uptime.since(self.answered_at) > IDLE_AFTER
        {
            self.adaptive.start_again();
        }
        let limit = self.limit();
        let window = match self.breaker.permit() {
            _ if !self.is_active() => return None,
            // A tool can take minutes, so a window that grows with each answer would keep agents waiting.
            _ if self.policy.retry.runs_tools => limit,
            Permit::Window(window) => window.min(limit),
            // While the lane is holding, only a probe is ever ready.
            Permit::Connect { .. } | Permit::Probe { .. } => limit,
        };
        let is_probe = self.mode == Mode::Holding;
        let batch = self.policy.batch;
        while self.prefetch.has_ready()
            && self.in_flight.len() < window
            && self.bytes_in_flight < MAX_BYTES_IN_FLIGHT
            && self.completer.has_capacity(batch.count)
        {
            // A batch that is not full waits, and gathers more meanwhile.
            if !is_probe && !self.prefetch.fills(batch) {
                match batch.max_wait.map(|wait| self.batch_deadline(now, wait)) {
                    None if !self.in_flight.is_empty() => return None,
                    Some(deadline) if deadline > now.uptime => return Some(deadline),
                    _ => {}
                }
            }
            if let Some(until) = self.breaker.retry_after_until(now.uptime) {
                return Some(until);
            }
            if let Err(next_slot) = self
                .rate_limiter
                .acquire(self.policy.rate_limit, now.uptime)
            {
                return Some(next_slot);
            }
            let group = self.prefetch.take_group(batch);
            self.batch_due_at = None;
            self.last_request.0 += 1;
            self.sending += group.deliveries.len();
            self.bytes_in_flight += group.deliveries.iter().map(Delivery::bytes).sum::<usize>();
            let sent = InFlight {
                deliveries: group.deliveries.clone(),
                sent_at: now.wall,
                is_probe,
                round: self.adaptive.round(),
            };
            self.in_flight.insert(self.last_request, sent);
            if self.in_flight.len() >= limit {
                self.adaptive.on_limited();
            }
            effects.push(Effect::Send {
                request: self.last_request,
                deliveries: group.deliveries,
                connection: group.connection,
            });
        }
        None
    }

    /// The wait counts from when the first delivery became due, so a backlog does not wait at all. The deadline
    /// never moves later, even if the wall clock is set back.
    fn batch_deadline(&mut self, now: Now, max_wait: Duration) -> Uptime {
        let waited = now
            .wall
            .since(self.prefetch.due_since().unwrap_or(now.wall));
        let deadline = now.uptime + max_wait.saturating_sub(waited);
        *self
            .batch_due_at
            .insert(self.batch_due_at.map_or(deadline, |at| at.min(deadline)))
    }

    /// An unreachable target is probed with a bare connection, so that no body is read until it can be sent.
    fn start_connect(&mut self, now: Now, effects: &mut Vec<Effect>) -> Later {
        let Permit::Connect { at } = self.breaker.permit() else {
            return None;
        };
        if self.mode != Mode::Holding || !self.has_work || self.connects_in_flight >= self.limit() {
            return None;
        }
        if at > now.uptime {
            return Some(at);
        }
        self.connects_in_flight += 1;
        self.breaker.on_connect_started(now.uptime);
        effects.push(Effect::Connect);
        self.start_connect(now, effects)
    }

    /// An app that refuses everything opens no breaker, and its backlog sinks into long backoffs. One delivery is therefore
    /// retried every few seconds, and its success retries the rest. That would use up the tries of `max_attempts`, or run a tool.
    fn start_sample(&mut self, now: Uptime) -> Later {
        let retry = &self.policy.retry;
        let is_failing = self.mode == Mode::Flowing && self.saved.current.failure_run > 0;
        if !is_failing {
            (self.sampled_at, self.samples) = (now, 0);
        }
        if !is_failing
            || !self.in_flight.is_empty()
            || retry.runs_tools
            || retry.max_attempts.is_some()
        {
            return None;
        }
        let [shortest, longest] = SAMPLE_WAITS;
        let wait = (SAMPLE_STEP * self.samples).clamp(shortest, longest);
        let wait = match self.saved.current.failure_run < FAILING_TOGETHER {
            true => wait.max(retry.first_delay),
            false => wait,
        };
        let at = self.sampled_at.max(self.answered_at) + wait;
        if at > now {
            return Some(at);
        }
        (self.sampled_at, self.samples) = (now, self.samples.saturating_add(1));
        self.completer.schedule(LaneTask::Sample {
            among: SMALLEST_BACKLOG,
        });
        Some(now + wait)
    }

    fn start_fetch(&mut self, now: Now, effects: &mut Vec<Effect>) -> Later {
        let need = self.fetcher.need()?;
        let (mode, at) = self.next_fetch(need, now.uptime)?;
        let at = at.max(self.fetcher.not_before);
        if at > now.uptime {
            return Some(at);
        }
        self.fetcher.start(mode);
        effects.push(Effect::Fetch(FetchRequest {
            mode,
            in_lane: self.prefetch.events(),
            revision: self.control.revision,
            expects_urgent: need == Need::Immediate,
        }));
        None
    }

    /// The fetch that would meet this need, and when it may start. `None` means that it must wait for an input.
    fn next_fetch(&self, need: Need, now: Uptime) -> Option<(FetchMode, Uptime)> {
        let immediate = need == Need::Immediate;
        let mode = match (self.mode, self.breaker.permit()) {
            (Mode::Unknown, _) => FetchMode::Control,
            (Mode::Flowing, _) if self.policy.is_pulled() => {
                immediate.then_some(FetchMode::Control)?
            }
            (Mode::Flowing, _) => {
                let [urgent, other] = self.prefetch.fetch_limits(self.read_ahead());
                let useful = if immediate {
                    urgent.count > 0
                } else {
                    other.count > 0
                };
                useful.then_some(FetchMode::Due { urgent, other })?
            }
            (Mode::Holding, Permit::Connect { .. }) if immediate || !self.has_work => {
                FetchMode::Peek
            }
            (Mode::Holding | Mode::Paused, _) if immediate => FetchMode::Control,
            (Mode::Holding, Permit::Probe { at, probe, overlap }) => {
                let free = !self.prefetch.has_ready()
                    && self.in_flight.len() < self.limit()
                    && (overlap
                        || self.policy.retry.runs_tools
                        || self.in_flight.values().all(|sent| !sent.is_probe));
                return free.then_some((FetchMode::Probe(probe), at));
            }
            _ => return None,
        };
        Some((mode, now))
    }

    fn start_flush(&mut self, now: Now, effects: &mut Vec<Effect>) -> Later {
        if !self.prefetch.has_canceled_unrecorded() {
            self.saved.current.settled_revision = self.control.revision;
        }
        let at_once =
            matches!(self.mode, Mode::Draining { .. }) || self.prefetch.has_canceled_unrecorded();
        match self
            .completer
            .poll(now.uptime, at_once, || self.saved.take_change())
        {
            FlushDecision::Nothing => None,
            FlushDecision::WaitUntil(at) => Some(at),
            FlushDecision::Flush(flush) => {
                effects.push(Effect::Flush(flush));
                None
            }
        }
    }
}
