//! Applies a target's `max_age` to its backlog.
//!
//! It runs beside the lane and not in it, because deliveries must also expire while the lane is paused or
//! holding. It does not poll: it sleeps until the oldest pending delivery is due to expire.

use std::time::{Duration, Instant};

use super::lane::RetryPolicy;
use crate::store::{Expiry, LaneLease, Store};
use crate::time::Clock;

const SHORTEST_SLEEP: Duration = Duration::from_millis(250);
/// The sleep is measured on the monotonic clock, so it is cut short in case the wall clock has stepped.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);

/// Returns at once if the policy has no `max_age`. Otherwise it never returns.
pub async fn run(lane: &LaneLease, policy: &RetryPolicy, store: &Store, clock: &Clock) {
    let Some(max_age) = policy.max_age else {
        return;
    };
    let target = &*lane.target;
    let health = store
        .task_failures()
        .task(format!("apply max_age to {target}"));
    loop {
        let started = Instant::now();
        let began_at = clock.timestamp();
        let expiry = Expiry {
            cutoff: began_at - max_age,
            reports_failures: policy.runs_tools,
        };
        let result = store.outbox.expire(lane, expiry).await;
        health.record(&result);
        let next = match result {
            Ok(expired) => {
                if expired.count > 0 {
                    tracing::error!(
                        target,
                        count = expired.count,
                        "gave up on deliveries that are older than max_age"
                    );
                }
                expired.oldest_left.unwrap_or(began_at) + max_age
            }
            Err(_) => began_at + Duration::from_secs(1),
        };
        let rest = SHORTEST_SLEEP.max(started.elapsed() * 4);
        clock
            .sleep(next.since(clock.timestamp()).min(LONGEST_SLEEP).max(rest))
            .await;
    }
}
