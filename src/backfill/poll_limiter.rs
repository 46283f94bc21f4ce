//! Keeps polling of an idle project under a tenth of Omnara's rate limit.
//!
//! Every interval, polling lists the ready tool calls and the agents that may have new events. All its other
//! lists share a slower rate, of two requests in three intervals. With the default interval, that adds up to
//! 9,600 requests an hour.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::time::{Clock, Uptime};

/// An agent asks for approval just after it acts. For this many intervals after any activity, approvals are
/// therefore listed in every interval, and not at the slower rate.
const BUSY_FOR_INTERVALS: u32 = 3;

pub struct PollLimiter {
    clock: Clock,
    interval: Duration,
    /// This lock is fair, so the callers take turns.
    next_slow_request: tokio::sync::Mutex<Uptime>,
    busy_until: Mutex<Uptime>,
    became_busy: Notify,
    has_many_agents: AtomicBool,
}

impl PollLimiter {
    pub fn new(clock: &Clock, interval: Duration) -> Self {
        Self {
            clock: clock.clone(),
            interval,
            next_slow_request: Default::default(),
            busy_until: Mutex::default(),
            became_busy: Notify::new(),
            has_many_agents: AtomicBool::new(false),
        }
    }

    pub async fn wait_for_slow_request(&self) {
        let mut next = self.next_slow_request.lock().await;
        self.clock.sleep_until(*next).await;
        *next = self.clock.uptime() + self.interval + self.interval / 2;
    }

    pub fn on_activity(&self) {
        *self.busy_until.lock() =
            self.clock.uptime() + self.interval.saturating_mul(BUSY_FOR_INTERVALS);
        self.became_busy.notify_waiters();
    }

    /// Returns as soon as an agent has recently done something.
    pub async fn wait_until_busy(&self) {
        let became_busy = self.became_busy.notified();
        if *self.busy_until.lock() <= self.clock.uptime() {
            became_busy.await;
        }
    }

    /// Whether the agents that are not archived take more than one request to list.
    pub fn has_many_agents(&self) -> bool {
        self.has_many_agents.load(Ordering::Relaxed)
    }

    pub fn set_many_agents(&self, many: bool) {
        self.has_many_agents.store(many, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use futures_util::FutureExt;

    #[tokio::test]
    async fn slow_lists_get_two_requests_in_three_intervals_and_activity_lasts_for_three() {
        let (clock, interval) = (Clock::manual(), Duration::from_secs(2));
        let limiter = PollLimiter::new(&clock, interval);
        limiter.on_activity();
        let mut seen = Vec::new();
        for _ in 0..7 {
            seen.push((
                limiter.wait_for_slow_request().now_or_never().is_some(),
                limiter.wait_until_busy().now_or_never().is_some(),
            ));
            clock.advance(interval / 2);
        }
        let (slow, busy): (Vec<_>, Vec<_>) = seen.into_iter().unzip();
        assert_eq!(slow, [true, false, false, true, false, false, true]);
        assert_eq!(busy, [true, true, true, true, true, true, false]);
    }
}
