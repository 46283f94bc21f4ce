//! A lane's requests: when one may go, and what follows from its answer.

use super::Lane;
use crate::clock::Millis;
use crate::dispatch::breaker::Permit;
use crate::dispatch::rethrown;
use crate::dispatch::retry::Moment;
use crate::event::{Attempt, Delivery, Outcome, Release, Settlement};
use crate::target::{Report, Verdict};

const BYTES_IN_FLIGHT: usize = 64 << 20;

pub(super) struct Flight {
    report: Report,
    probe: bool,
    bytes: usize,
}

impl Lane {
    pub(super) fn launch(&mut self, uptime: Millis) -> Option<Millis> {
        let (settings, holding) = (self.settings.clone(), self.breaker.is_holding());
        let batch = settings.target.batch();
        let window = match self.breaker.permit() {
            Permit::Window(window) => window.min(settings.concurrency),
            // While holding, only a probe is ever claimed.
            _ => settings.concurrency,
        };
        while self.hand.ready() > 0
            && self.flights.len() < window
            && self.bytes_in_flight < BYTES_IN_FLIGHT
            && self.books.has_credit(batch.0)
            // A request that is not full waits for the one before it, and gathers more meanwhile.
            && (holding || self.flights.is_empty() || self.hand.fills(batch))
        {
            if let Some(later) = self.pace.wait_until(settings.rate_limit, uptime) {
                return Some(later);
            }
            self.pace.spend(settings.rate_limit, uptime);
            let deliveries = self.hand.next(batch);
            if let Some(probe) = deliveries.first().filter(|_| holding) {
                let untried = probe.attempts == 0 && !self.last_probe.1;
                self.last_probe = (if untried { self.last_probe.0 } else { probe.stored.number }, untried);
                self.probes_in_flight += 1;
                self.breaker.probed(uptime);
            }
            let (settings, clock, bytes) =
                (settings.clone(), self.clock.clone(), deliveries.iter().map(Delivery::bytes).sum());
            self.bytes_in_flight += bytes;
            self.flights.spawn(async move {
                Flight { report: settings.target.send(deliveries, &clock).await, probe: holding, bytes }
            });
        }
        None
    }

    pub(super) fn land_all(&mut self, mut next: Option<Flight>) {
        while let Some(Flight { report, probe, bytes }) = next {
            self.bytes_in_flight -= bytes;
            self.probes_in_flight -= usize::from(probe);
            report.verdicts.into_iter().for_each(|verdict| self.settle(verdict, probe));
            if self.breaker.is_holding() || !self.informed || self.books.state.paused {
                report.again.into_iter().flatten().for_each(|delivery| self.give_back(&delivery));
            } else {
                self.hand.regroup(report.again);
            }
            next = self.flights.try_join_next().and_then(rethrown);
        }
    }

    fn settle(&mut self, Verdict { deliveries, attempt, outcome }: Verdict, probe: bool) {
        let (now, uptime, was_holding) = (self.clock.now(), self.clock.uptime(), self.breaker.is_holding());
        self.journal.attempted(&attempt, outcome, deliveries.len());
        // A failure that no request led to says nothing about the target.
        if outcome != Outcome::Hopeless || attempt.status.is_some() {
            let release = deliveries.iter().map(|delivery| delivery.release).min();
            self.breaker.observe(outcome, release.unwrap_or(Release::Unused), uptime);
            self.books.state.quiet_until =
                self.breaker.quiet_until(uptime).map(|until| now + (until - uptime));
        }
        let holding = self.breaker.is_holding();
        if holding != was_holding {
            self.journal.holding(holding, &attempt, outcome, uptime);
            self.books.keep_time(holding, now);
            self.put_down();
        }
        self.note_error(&attempt, outcome);
        let moment = Moment { now, lane_time: self.books.lane_time(now) };
        for delivery in &deliveries {
            match self.settings.retry.next(delivery, &attempt, outcome, probe, moment) {
                None => self.give_back(delivery),
                Some(next) => {
                    self.journal.settled(delivery, &attempt, next, holding, uptime);
                    self.books.enter(Settlement::new(delivery, attempt.clone(), next, probe, now));
                }
            }
        }
        if outcome == Outcome::Delivered {
            self.books.succeeded(now);
        }
    }

    fn give_back(&mut self, delivery: &Delivery) {
        self.hand.forget(delivery.stored.number);
        self.behind = true;
    }

    /// An outage that repeats one error is written down once.
    fn note_error(&mut self, attempt: &Attempt, outcome: Outcome) {
        let state = &mut self.books.state;
        let repeated = outcome == Outcome::Unreachable
            && state.last_error == attempt.error
            && state.last_error_at >= state.stalled_since;
        if attempt.error.is_some() && !repeated {
            (state.last_error, state.last_error_at) = (attempt.error.clone(), Some(self.clock.now()));
        }
    }
}
