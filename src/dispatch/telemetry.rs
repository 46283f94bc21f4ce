//! A lane's log lines and metrics. A failing target is logged at intervals with a count, not once an event.
//!
//! That a target is down, or is back, is logged from the diagnostics.

use std::sync::Arc;
use std::time::Duration;

use metrics::{Counter, Histogram};

use super::lane::Report;
use crate::model::{Attempt, Completion, GiveUp, Outcome, Transition};
use crate::time::{Timestamp, Uptime};

const LOG_EVERY: Duration = Duration::from_secs(30);
/// The values of the `outcome` label, which are released names.
const OUTCOME_LABELS: [&str; 6] = [
    "delivered",
    "unreachable",
    "unavailable",
    "denied",
    "rejected",
    "hopeless",
];

/// Returns `None` for a failure that is not the target's.
fn label_index(outcome: Outcome) -> Option<usize> {
    Some(match outcome {
        Outcome::DependencyUnavailable => return None,
        Outcome::Delivered => 0,
        Outcome::Unreachable => 1,
        Outcome::Unavailable { .. } | Outcome::ConnectionClosed => 2,
        Outcome::Denied => 3,
        Outcome::Rejected | Outcome::BatchRejected => 4,
        Outcome::PermanentFailure(_) => 5,
    })
}

pub struct LaneTelemetry {
    target: Arc<str>,
    attempts: [Counter; OUTCOME_LABELS.len()],
    durations: Histogram,
    latencies: Histogram,
    failures: LogLimiter,
    deaths: LogLimiter,
}

#[derive(Default)]
struct LogLimiter {
    count: u64,
    logged_at: Option<Uptime>,
}

impl LogLimiter {
    /// Counts one occurrence. If it is time to log, returns how many there have been since the last line.
    fn count(&mut self, now: Uptime) -> Option<u64> {
        self.count += 1;
        self.logged_at
            .is_none_or(|at| now.since(at) >= LOG_EVERY)
            .then(|| {
                self.logged_at = Some(now);
                std::mem::take(&mut self.count)
            })
    }
}

impl LaneTelemetry {
    pub fn new(target: Arc<str>) -> Self {
        let attempts = |outcome| metrics::counter!("hookhold_attempts_total", "target" => target.clone(), "outcome" => outcome);
        Self {
            attempts: OUTCOME_LABELS.map(attempts),
            durations: metrics::histogram!("hookhold_attempt_duration_seconds", "target" => target.clone()),
            latencies: metrics::histogram!("hookhold_delivery_latency_seconds", "target" => target.clone()),
            target,
            failures: LogLimiter::default(),
            deaths: LogLimiter::default(),
        }
    }

    /// Only the status of a response is logged, because its body could echo the event's.
    pub fn record(&mut self, report: Report, now: Uptime) {
        let target = &*self.target;
        match report {
            Report::Attempted {
                outcome,
                duration,
                deliveries,
            } => {
                if let Some(index) = label_index(outcome) {
                    self.attempts[index].increment(deliveries as u64);
                    self.durations.record(duration);
                }
            }
            Report::Completed {
                event,
                attempt,
                transition,
                holding,
            } => {
                self.on_completed(
                    &event.public_id,
                    event.received_at,
                    &attempt,
                    transition,
                    holding,
                    now,
                );
            }
            Report::Draining { in_flight } => {
                tracing::info!(target, in_flight, "waiting for the target's answers")
            }
        }
    }

    /// Records how a worker's lease ended. A worker's own words are left out, because they could quote the event.
    pub fn record_lease(&mut self, completion: &Completion, now: Uptime) {
        let outcome = match completion.transition {
            Transition::Delivered => Outcome::Delivered,
            Transition::Dead(cause @ GiveUp::Permanent) => Outcome::PermanentFailure(cause),
            _ => Outcome::Rejected,
        };
        let attempt = Attempt {
            error: None,
            answer: None,
            ..completion.attempt
        };
        self.record(
            Report::Attempted {
                outcome,
                duration: attempt.duration,
                deliveries: 1,
            },
            now,
        );
        if let Some(received_at) = completion.received_at {
            let event = completion.event.to_public(received_at);
            self.on_completed(
                &event,
                received_at,
                &attempt,
                completion.transition,
                false,
                now,
            );
        }
    }

    fn on_completed(
        &mut self,
        event: &str,
        received_at: Timestamp,
        attempt: &Attempt,
        transition: Transition,
        holding: bool,
        now: Uptime,
    ) {
        let target = &*self.target;
        let status = attempt.status;
        tracing::debug!(target, event, status, ?transition, "attempt");
        match transition {
            Transition::Delivered => self.latencies.record(attempt.ended_at().since(received_at)),
            Transition::Dead(cause) | Transition::ReportFailure(cause) => {
                if let Some(count) = self.deaths.count(now) {
                    tracing::error!(
                        target,
                        count,
                        latest = event,
                        status,
                        cause = cause.reason(),
                        "gave up; see `hookhold events --state dead`"
                    );
                }
            }
            Transition::Retry(_) if !holding => {
                let error = attempt.error.as_deref().filter(|_| status.is_none());
                if let Some(count) = self.failures.count(now) {
                    tracing::warn!(
                        target,
                        count,
                        latest = event,
                        status,
                        error,
                        "attempts failed, and will be retried"
                    );
                }
            }
            Transition::Retry(_) | Transition::Unchanged => {}
        }
    }
}
