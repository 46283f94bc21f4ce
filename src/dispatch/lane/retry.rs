//! Schedules retries: what an attempt's outcome does to its delivery, as a pure function.

use std::time::Duration;

use crate::backoff::Backoff;
use crate::model::{Attempt, EarlyRetry, EventId, GiveUp, Outcome, RetryState, Transition};
use crate::time::Timestamp;

pub const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(3600);
const LONGEST_POST_DELAY: Duration = Duration::from_secs(15);
const POSTS_RETRIED_AT_LEAST: Duration = Duration::from_secs(7 * 86_400);

#[derive(Clone, Debug, Default)]
pub struct RetryPolicy {
    pub first_delay: Duration,
    pub max_delay: Duration,
    pub give_up_after: Duration,
    pub give_up_on: Vec<u16>,
    pub max_attempts: Option<i64>,
    /// The lane does not apply this itself. `dispatch::expiry` does, and so does the target before it sends.
    pub max_age: Option<Duration>,
    /// The deliveries are tool calls, so their agents must be told when the relay gives up.
    pub runs_tools: bool,
}

/// An attempt that has just ended.
pub struct EndedAttempt<'a> {
    pub attempt: &'a Attempt,
    pub outcome: Outcome,
    /// The lane sent it to find out whether the target is back, whether or not the delivery was due.
    pub is_probe: bool,
    /// The lane is holding after this attempt, so the failure counts as part of an outage.
    pub is_holding: bool,
    pub now: Timestamp,
    /// The time on the lane's clock, which stops while the lane is paused or holding.
    pub lane_time: Timestamp,
}

impl RetryPolicy {
    /// The delay after this many failures, give or take a quarter.
    ///
    /// The jitter is seeded by the event, so it spreads out events that failed together and is still the same
    /// in every run. backon's own jitter is not used, because it only adds, and does so after the cap.
    fn delay(&self, failures: i64, event: EventId) -> Duration {
        let base = Backoff::new(self.first_delay, self.max_delay)
            .after(failures.try_into().unwrap_or(u32::MAX));
        let seed = event.0.cast_unsigned().rotate_left(24) ^ failures.cast_unsigned();
        let jitter = 0.75 + fastrand::Rng::with_seed(seed).f64() / 2.0;
        let jittered = Duration::from_millis((base.as_millis() as f64 * jitter).round() as u64);
        jittered.min(self.max_delay).max(Duration::from_millis(1))
    }

    pub fn give_up(&self, cause: GiveUp) -> Transition {
        match self.runs_tools && cause != GiveUp::OtherProject {
            true => Transition::ReportFailure(cause),
            false => Transition::Dead(cause),
        }
    }

    /// The policy for posting a tools target's results. An agent waits for each, so the delays are short, and the limits
    /// on calling the app do not apply.
    pub fn for_posts(&self) -> Self {
        Self {
            first_delay: self.first_delay.min(LONGEST_POST_DELAY),
            max_delay: self.max_delay.min(LONGEST_POST_DELAY),
            give_up_after: self.give_up_after.max(POSTS_RETRIED_AT_LEAST),
            ..Self::default()
        }
    }

    /// Whether this is a refusal that makes the relay give up, by `give_up_on` or `max_attempts`.
    pub fn is_last_try(&self, before: &RetryState, attempt: &Attempt, outcome: Outcome) -> bool {
        let Some(status) = attempt.status else {
            return false;
        };
        let is_final = self.give_up_on.contains(&status);
        match outcome {
            Outcome::Denied => is_final,
            Outcome::Rejected => {
                is_final
                    || self
                        .max_attempts
                        .is_some_and(|most| before.failures + 1 >= most)
            }
            _ => false,
        }
    }

    /// Returns `None` if nothing was sent, in which case no attempt is recorded.
    pub fn transition(
        &self,
        event: EventId,
        before: &RetryState,
        ended: &EndedAttempt,
    ) -> Option<Transition> {
        let retry_after = match ended.outcome {
            Outcome::Unreachable | Outcome::DependencyUnavailable => return None,
            Outcome::Delivered => return Some(Transition::Delivered),
            Outcome::PermanentFailure(cause) => return Some(self.give_up(cause)),
            Outcome::ConnectionClosed | Outcome::BatchRejected => {
                return Some(Transition::Unchanged);
            }
            Outcome::Unavailable { retry_after } => retry_after,
            Outcome::Denied | Outcome::Rejected => None,
        };
        let failing_since = before.failing_since.unwrap_or(ended.lane_time);
        // A failure that is the target's, and not the event's, does not lengthen the delivery's backoff.
        let targets_fault = ended.outcome == Outcome::Denied
            || ended.is_probe && ended.outcome != Outcome::Rejected;
        let failures = if targets_fault {
            before.failures.max(1)
        } else {
            before.failures + 1
        };
        let failing_for = ended.lane_time.since(failing_since);
        if ended
            .attempt
            .status
            .is_some_and(|status| self.give_up_on.contains(&status))
        {
            return Some(self.give_up(GiveUp::Status));
        }
        if failing_for > self.give_up_after && ended.outcome != Outcome::Denied {
            return Some(self.give_up(GiveUp::FailedTooLong));
        }
        if self.max_attempts.is_some_and(|most| failures >= most)
            && !targets_fault
            && !ended.is_holding
        {
            return Some(self.give_up(GiveUp::MaxAttempts));
        }
        let not_before = retry_after.map(|wait| ended.now + wait.min(LONGEST_RETRY_AFTER));
        let has_early_retry = before.early_retry == EarlyRetry::Available;
        Some(Transition::Retry(RetryState {
            failures,
            failing_since: Some(failing_since),
            retry_at: not_before.max(Some(ended.now + self.delay(failures, event))),
            not_before,
            delayed_at: (has_early_retry || ended.is_probe).then_some(ended.now),
            early_retry: if has_early_retry {
                EarlyRetry::Available
            } else {
                EarlyRetry::Used
            },
            was_unavailable: matches!(ended.outcome, Outcome::Unavailable { .. }),
        }))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn policy(first_ms: u64, max_ms: u64) -> RetryPolicy {
        let (first_delay, max_delay) = (
            Duration::from_millis(first_ms),
            Duration::from_millis(max_ms),
        );
        RetryPolicy {
            first_delay,
            max_delay,
            give_up_after: Duration::MAX,
            ..RetryPolicy::default()
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn the_delay_doubles_within_a_quarter_and_never_passes_the_cap(
            first in 1..100_000u64, over in 0..100_000_000u64, failures in 1..40i64, event: i64,
        ) {
            let (cap, policy) = ((first + over) as f64, policy(first, first + over));
            let base = (first as f64 * 2f64.powi(failures as i32 - 1)).min(cap);
            let delay = policy.delay(failures, EventId(event)).as_millis();
            prop_assert!(delay as f64 >= base * 0.749 - 1.0 && delay as f64 <= (base * 1.251 + 1.0).min(cap), "{delay} for {base}");
            prop_assert_eq!(delay, policy.delay(failures, EventId(event)).as_millis());
        }
    }

    #[test]
    fn any_number_of_failures_waits_at_most_the_cap() {
        for failures in [100, 100_000, i64::MAX] {
            assert!(
                (450_000..=600_000).contains(
                    &policy(1000, 600_000)
                        .delay(failures, EventId(7))
                        .as_millis()
                )
            );
        }
    }

    #[test]
    fn events_that_failed_together_are_spread_out() {
        let delays: Vec<_> = (1..=1000)
            .map(|event| policy(1000, 600_000).delay(1, EventId(event)).as_millis())
            .collect();
        for tenth in (750..1250).step_by(50) {
            let share = delays
                .iter()
                .filter(|delay| (tenth..tenth + 50).contains(*delay))
                .count();
            assert!(
                (50..150).contains(&share),
                "{share} in 1,000 wait about {tenth} ms"
            );
        }
    }
}
