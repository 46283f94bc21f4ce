//! The circuit breaker: whether the target is down, and how the lane finds out that it is back.
//!
//! A run of `unavailable` responses can mean that the target is down, or that it cannot take these
//! particular events. Holding is right for the first, and would starve the good events in the second. The
//! breaker therefore holds only when a run is longer than its *allowance*, and learns the allowance from
//! the successes that end such runs:
//!
//! - If a different event succeeds, the failures may have been the events' own, so the allowance grows to a
//!   multiple of that run. It grows by a bounded step, so one stray success in an outage costs few requests.
//! - If an event that had been unavailable succeeds, the failures were the target's, so the allowance is reset.
//! - Any other success shrinks it, so a healthy target is soon held after five failures again.

use std::time::Duration;

use super::retry::LONGEST_RETRY_AFTER;
use crate::model::{Delivery, EarlyRetry, EventId, Outcome};
use crate::store::Probe;
use crate::time::Uptime;

const LEAST_ALLOWANCE: u32 = 5;
const MAX_ALLOWANCE: u32 = 2048;
/// If a fixed share of events fails, a run this many times as long as one that was seen is very unlikely.
const ALLOWANCE_PER_FAILURE: u32 = 20;
/// One success can raise the allowance to this, or to four times what it was.
const FIRST_STEP: u32 = 64;
/// A failed early retry counts as a quarter of a failure. A few are events that always fail, but a long run
/// of them means that the target never did recover.
const FULL_WEIGHT: u32 = 4;

const CONNECT_EVERY: Duration = Duration::from_millis(500);
const FASTEST_PROBE: Duration = Duration::from_secs(1);
const SLOWEST_PROBE: Duration = Duration::from_secs(30);
/// Probes slow down after the target has been down for this long.
const FAST_PROBES_FOR: Duration = Duration::from_secs(120);
/// A new delivery is used as a probe at the fastest rate, until this many new ones have failed. Without that,
/// old events that always fail would make a good one wait for the slowest probe.
const FAST_PROBES_OF_NEW: u32 = 60;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    /// The window grows by one for each answer, and so doubles with each round of requests.
    Closed {
        window: usize,
    },
    Unreachable {
        connect_at: Uptime,
    },
    /// A connection has succeeded, but no request has been answered yet.
    Reconnected {
        probe_at: Uptime,
    },
    Unavailable(Probing),
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Probing {
    since: Uptime,
    /// When the last probe started, unless the next may start at once.
    probed_at: Option<Uptime>,
    /// Probes alternate between untried deliveries and the others, which they go through in order. Neither
    /// kind can then keep the lane holding by always failing.
    untried_next: bool,
    last_in_order: EventId,
    has_new: bool,
    untried_probes: u32,
}

impl Probing {
    fn starting(now: Uptime) -> Self {
        Self {
            since: now,
            probed_at: Some(now),
            untried_next: true,
            ..Self::default()
        }
    }

    fn next_probe_at(&self) -> Uptime {
        let Some(probed_at) = self.probed_at else {
            return self.since;
        };
        let interval = probed_at.since(self.since + FAST_PROBES_FOR) / 4;
        let at_once = self.has_new && self.untried_probes < FAST_PROBES_OF_NEW;
        probed_at
            + if at_once {
                FASTEST_PROBE
            } else {
                interval.clamp(FASTEST_PROBE, SLOWEST_PROBE)
            }
    }
}

/// What the lane may do now.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Permit {
    /// Have up to this many requests in flight.
    Window(usize),
    /// Try to connect. Tries may overlap, because one can hang for longer than the interval.
    Connect { at: Uptime },
    /// Send one delivery. Unless `overlap` is set, wait until no other probe is in flight.
    Probe {
        at: Uptime,
        probe: Probe,
        overlap: bool,
    },
}

/// What is known about the deliveries of a request from their earlier attempts.
#[derive(Clone, Copy, Default)]
pub struct History {
    early_retry: EarlyRetry,
    was_unavailable: bool,
}

impl History {
    pub fn of(deliveries: &[Delivery]) -> Self {
        let backoffs = deliveries.iter().map(|delivery| &delivery.backoff);
        Self {
            early_retry: backoffs
                .clone()
                .map(|backoff| backoff.early_retry)
                .min()
                .unwrap_or_default(),
            was_unavailable: backoffs.clone().any(|backoff| backoff.was_unavailable),
        }
    }

    /// A delivery that has failed while others succeeded says little about the target by failing again.
    fn weight(self) -> u32 {
        match self.early_retry {
            EarlyRetry::Available => FULL_WEIGHT,
            EarlyRetry::Scheduled => 1,
            EarlyRetry::Used => 0,
        }
    }
}

#[derive(Debug)]
pub struct Breaker {
    phase: Phase,
    allowance: u32,
    /// The `unavailable` responses since the last other response, each counted by its weight.
    unavailable_run: u32,
    /// The failures of any kind since the last success, not counting early retries.
    failure_run: u32,
    /// The end of the longest `Retry-After` in this run of failures.
    retry_after: Option<Uptime>,
}

impl Default for Breaker {
    fn default() -> Self {
        Self {
            phase: Phase::Closed { window: usize::MAX },
            allowance: LEAST_ALLOWANCE,
            unavailable_run: 0,
            failure_run: 0,
            retry_after: None,
        }
    }
}

impl Breaker {
    /// Goes on with a hold that an earlier process began. `retry_after` is how long the target's
    /// `Retry-After` still lasts.
    pub fn resume_holding(retry_after: Duration, now: Uptime) -> Self {
        if retry_after.is_zero() {
            return Self {
                phase: Phase::Unreachable { connect_at: now },
                ..Self::default()
            };
        }
        Self {
            phase: Phase::Unavailable(Probing {
                probed_at: None,
                ..Probing::starting(now)
            }),
            retry_after: Some(now + retry_after.min(LONGEST_RETRY_AFTER)),
            ..Self::default()
        }
    }

    pub fn is_open(&self) -> bool {
        !matches!(self.phase, Phase::Closed { .. })
    }

    /// Until when a `Retry-After` forbids probes.
    pub fn retry_after_until(&self, now: Uptime) -> Option<Uptime> {
        self.retry_after
            .filter(|&until| until > now && matches!(self.phase, Phase::Unavailable(_)))
    }

    pub fn permit(&self) -> Permit {
        match self.phase {
            Phase::Closed { window } => Permit::Window(window),
            Phase::Unreachable { connect_at } => Permit::Connect { at: connect_at },
            Phase::Reconnected { probe_at } => Permit::Probe {
                at: probe_at,
                probe: Probe::First,
                overlap: true,
            },
            Phase::Unavailable(probing) => Permit::Probe {
                at: probing
                    .next_probe_at()
                    .max(self.retry_after.unwrap_or_default()),
                probe: match probing.untried_next {
                    true => Probe::Untried(probing.last_in_order),
                    false => Probe::After(probing.last_in_order),
                },
                overlap: false,
            },
        }
    }

    pub fn on_connect_started(&mut self, now: Uptime) {
        if let Phase::Unreachable { connect_at } = &mut self.phase {
            *connect_at = now + CONNECT_EVERY;
        }
    }

    pub fn on_connected(&mut self, now: Uptime) {
        if let Phase::Unreachable { .. } = self.phase {
            self.phase = Phase::Reconnected { probe_at: now };
        }
    }

    pub fn on_probe_chosen(&mut self, delivery: &Delivery, now: Uptime) {
        match &mut self.phase {
            Phase::Reconnected { probe_at } => *probe_at = now + CONNECT_EVERY,
            Phase::Unavailable(probing) => {
                let found_untried = probing.untried_next && delivery.backoff.failures == 0;
                probing.probed_at = Some(now);
                probing.has_new &= !probing.untried_next || found_untried;
                probing.untried_next = !found_untried;
                if found_untried {
                    probing.untried_probes += 1;
                } else {
                    probing.last_in_order = delivery.stored.id;
                }
            }
            Phase::Closed { .. } | Phase::Unreachable { .. } => {}
        }
    }

    pub fn on_new_delivery(&mut self) {
        if let Phase::Unavailable(probing) = &mut self.phase {
            probing.has_new = true;
        }
    }

    /// Probes at once and at the fastest rate, because something has changed that may have fixed the target.
    pub fn probe_soon(&mut self, now: Uptime) {
        if let Phase::Unavailable(probing) = &mut self.phase {
            *probing = Probing {
                since: now,
                probed_at: None,
                untried_probes: 0,
                ..*probing
            };
        }
    }

    pub fn ignore_retry_after(&mut self) {
        self.retry_after = None;
    }

    pub fn observe(&mut self, outcome: Outcome, history: History, now: Uptime) {
        let first_failure = u32::from(history.weight() == FULL_WEIGHT);
        match outcome {
            Outcome::Delivered => {
                // A target that has been failing everything gets its load back gradually.
                let recovering = self.failure_run >= self.allowance;
                self.learn_allowance(history);
                self.failure_run = 0;
                self.on_answered(recovering);
            }
            Outcome::PermanentFailure(_) if !self.is_open() => {}
            Outcome::Rejected | Outcome::PermanentFailure(_) => {
                self.failure_run = self.failure_run.saturating_add(first_failure);
                self.on_answered(false);
            }
            Outcome::ConnectionClosed | Outcome::BatchRejected => {}
            Outcome::Unreachable => {
                // The process that asked for a pause is gone, and its replacement has asked for none.
                self.retry_after = None;
                if !matches!(self.phase, Phase::Unreachable { .. }) {
                    self.phase = Phase::Unreachable {
                        connect_at: now + CONNECT_EVERY,
                    };
                }
            }
            Outcome::Denied | Outcome::DependencyUnavailable => self.open(now),
            Outcome::Unavailable { retry_after } => {
                self.failure_run = self.failure_run.saturating_add(first_failure);
                self.unavailable_run = self.unavailable_run.saturating_add(history.weight());
                if let Some(wait) = retry_after.filter(|_| first_failure > 0) {
                    self.retry_after = self
                        .retry_after
                        .max(Some(now + wait.min(LONGEST_RETRY_AFTER)));
                }
                match self.phase {
                    Phase::Closed { .. } if self.unavailable_run < self.allowance * FULL_WEIGHT => {
                    }
                    Phase::Unreachable { .. } | Phase::Reconnected { .. } if first_failure == 0 => {
                        self.on_answered(true)
                    }
                    _ => self.open(now),
                }
            }
        }
    }

    fn learn_allowance(&mut self, history: History) {
        let shrunk = self.allowance - (self.allowance - LEAST_ALLOWANCE).div_ceil(16);
        let run = self.unavailable_run.div_ceil(FULL_WEIGHT);
        let step = FIRST_STEP.max(self.allowance * 4).min(MAX_ALLOWANCE);
        let grown = run.saturating_mul(ALLOWANCE_PER_FAILURE).min(step);
        self.allowance = if history.was_unavailable {
            LEAST_ALLOWANCE
        } else {
            shrunk.max(grown)
        };
    }

    fn on_answered(&mut self, restart_window: bool) {
        self.unavailable_run = 0;
        self.retry_after = None;
        let window = match self.phase {
            Phase::Closed { window } if !restart_window => window.saturating_add(1),
            _ => 2,
        };
        self.phase = Phase::Closed { window };
    }

    fn open(&mut self, now: Uptime) {
        if !matches!(self.phase, Phase::Unavailable(_)) {
            self.phase = Phase::Unavailable(Probing::starting(now));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::model::StoredEvent;

    const BUSY: Outcome = Outcome::Unavailable { retry_after: None };
    const OK: Outcome = Outcome::Delivered;
    const START: Uptime = Uptime::from_millis(0);
    const ASKS_FOR_45_S: Outcome = Outcome::Unavailable {
        retry_after: Some(Duration::from_secs(45)),
    };

    fn after(outcomes: &[Outcome]) -> Breaker {
        let mut breaker = Breaker::default();
        for &outcome in outcomes {
            breaker.observe(outcome, History::default(), START);
        }
        breaker
    }

    /// How many more `unavailable` responses it takes to open the breaker.
    fn failures_until_open(mut breaker: Breaker) -> usize {
        let open_after_one_more = |_: &usize| {
            breaker.observe(BUSY, History::default(), START);
            breaker.is_open()
        };
        (1..10_000).find(open_after_one_more).unwrap()
    }

    fn probe_at(breaker: &Breaker) -> Uptime {
        let Permit::Probe { at, .. } = breaker.permit() else {
            panic!("it is not probing")
        };
        at
    }

    /// Fails a probe with a delivery that has failed before, and returns when the probe was sent.
    fn fail_probe(breaker: &mut Breaker) -> Uptime {
        let stored = StoredEvent {
            id: EventId::FIRST,
            public_id: String::new(),
            received_at: Default::default(),
            superseded_at: None,
            series_began_at: None,
            event: Arc::default(),
        };
        let mut delivery = Delivery::new(stored.into());
        delivery.backoff.failures = 1;
        let now = probe_at(breaker);
        breaker.on_probe_chosen(&delivery, now);
        breaker.observe(BUSY, History::default(), now);
        now
    }

    #[test]
    fn a_healthy_target_is_held_after_five_unavailable_responses_in_a_row() {
        assert_eq!(failures_until_open(after(&[OK; 10])), 5);
        assert!(!after(&[Outcome::Rejected; 100]).is_open());
    }

    #[test]
    fn a_target_that_fails_a_fixed_share_of_events_is_not_held_once_it_has_accepted_a_few() {
        for percent in [10, 50, 90, 98] {
            let mut random = fastrand::Rng::with_seed(percent.into());
            let mut breaker = Breaker::default();
            let mut successes = 0;
            while successes < 500 {
                let fails = random.u8(..100) < percent;
                successes += usize::from(!fails);
                breaker.observe(if fails { BUSY } else { OK }, History::default(), START);
                assert!(
                    successes < 3 || !breaker.is_open(),
                    "{percent}% after {successes}"
                );
            }
        }
    }

    #[test]
    fn one_stray_success_in_an_outage_allows_a_bounded_number_of_requests() {
        assert_eq!(
            failures_until_open(after(&[&[BUSY; 500][..], &[OK]].concat())),
            64
        );
    }

    #[test]
    fn the_allowance_returns_to_five_when_a_failed_event_succeeds_or_failures_stop() {
        let mixed = [BUSY, BUSY, BUSY, OK].repeat(20);
        assert_eq!(failures_until_open(after(&mixed)), 60);
        assert_eq!(
            failures_until_open(after(&[&mixed[..], &[OK; 50]].concat())),
            5
        );
        let mut breaker = after(&mixed);
        breaker.observe(
            OK,
            History {
                was_unavailable: true,
                ..History::default()
            },
            START,
        );
        assert_eq!(failures_until_open(breaker), 5);
    }

    #[test]
    fn a_delivery_that_has_failed_its_early_retry_cannot_open_the_breaker() {
        let mut breaker = Breaker::default();
        for _ in 0..100 {
            breaker.observe(
                BUSY,
                History {
                    early_retry: EarlyRetry::Used,
                    was_unavailable: true,
                },
                START,
            );
        }
        assert_eq!(breaker.permit(), Permit::Window(usize::MAX));
    }

    #[test]
    fn probes_are_a_second_apart_for_two_minutes_and_then_slow_to_thirty_unless_an_event_is_new() {
        let mut breaker = after(&[BUSY; 5]);
        let times: Vec<_> = std::iter::repeat_with(|| fail_probe(&mut breaker))
            .take(150)
            .collect();
        let pauses: Vec<_> = times
            .windows(2)
            .map(|pair| pair[1].since(pair[0]))
            .collect();
        assert!(pauses.is_sorted() && pauses[..120].iter().all(|&pause| pause == FASTEST_PROBE));
        assert_eq!(pauses.last(), Some(&SLOWEST_PROBE));
        breaker.on_new_delivery();
        assert_eq!(probe_at(&breaker), times[149] + FASTEST_PROBE);
    }

    #[test]
    fn no_probe_is_sent_before_a_retry_after() {
        let breaker = after(&[ASKS_FOR_45_S, BUSY, BUSY, BUSY, BUSY]);
        assert_eq!(probe_at(&breaker), Uptime::from_millis(45_000));
    }

    #[test]
    fn an_unreachable_target_is_tried_twice_a_second_whatever_it_asked_before() {
        let mut breaker = after(&[ASKS_FOR_45_S, Outcome::Unreachable]);
        for at in (500..600_000).step_by(500).map(Uptime::from_millis) {
            assert_eq!(breaker.permit(), Permit::Connect { at });
            breaker.on_connect_started(at);
            breaker.observe(Outcome::Unreachable, History::default(), at);
        }
    }

    #[test]
    fn after_any_run_of_failures_the_window_doubles_with_each_round() {
        for failure in [
            BUSY,
            Outcome::Unreachable,
            Outcome::Rejected,
            Outcome::Denied,
        ] {
            let mut breaker = after(&[failure, failure, failure, failure, failure, OK]);
            for window in [2, 4, 8, 16] {
                assert_eq!(breaker.permit(), Permit::Window(window), "{failure:?}");
                for _ in 0..window {
                    breaker.observe(OK, History::default(), START);
                }
            }
        }
    }
}
