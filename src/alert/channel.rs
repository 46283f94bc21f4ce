//! The alerts of one destination: which conditions are firing, and which alerts wait to be sent.

use std::collections::VecDeque;
use std::time::Duration;

use super::message::Alert;
use crate::backoff::Backoff;
use crate::ops::alerts::AlertDestination;
use crate::ops::views::Diagnostic;
use crate::ops::{Change, Debouncer, Delays, Ops};
use crate::time::Uptime;

/// A condition is resolved once it has stayed away for the destination's `after`, within these bounds.
const SHORTEST_CLEAR: Duration = Duration::from_secs(5);
const LONGEST_FIRST_CLEAR: Duration = Duration::from_secs(60);
const LONGEST_CLEAR: Duration = Duration::from_mins(30);
const MAX_WAITING: usize = 100;
const RETRY: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(30));

#[derive(Default)]
pub struct Channel {
    conditions: Debouncer,
    waiting: VecDeque<Alert>,
    retry_at: Uptime,
    failures: u32,
}

impl Channel {
    /// Takes over an alert that was sent as firing, unless this channel is about to resolve it.
    pub fn adopt(&mut self, diagnostic: Diagnostic, now: Uptime) {
        if self
            .waiting
            .iter()
            .all(|alert| alert.diagnostic.key != diagnostic.key)
        {
            self.conditions.adopt(diagnostic, now);
        }
    }

    /// Queues the alerts that are due, and sends them in order. Returns those that the destination took.
    pub async fn update(
        &mut self,
        to: &AlertDestination,
        current: &[Diagnostic],
        ops: &Ops,
    ) -> Vec<Alert> {
        let delays = Delays {
            raise: to.after,
            first_clear: to.after.clamp(SHORTEST_CLEAR, LONGEST_FIRST_CLEAR),
            longest_clear: LONGEST_CLEAR,
        };
        let own_failure = format!("alert_failing:{}", to.name);
        let current = Vec::from_iter(current.iter().filter(|it| it.key != own_failure).cloned());
        for change in self.conditions.update(&current, delays, ops.clock.uptime()) {
            self.waiting.extend(match change {
                Change::Raised(diagnostic) => Some(Alert::new(diagnostic, false)),
                Change::Cleared(diagnostic) => Some(Alert::new(diagnostic, true)),
                Change::Changed(_) => None,
            });
        }
        self.waiting
            .drain(..self.waiting.len().saturating_sub(MAX_WAITING));
        ops.alert_states.update(&to.name, |status| {
            status.firing = self.conditions.count_raised()
        });

        let mut sent = Vec::new();
        while let Some(alert) = self
            .waiting
            .front()
            .filter(|_| ops.clock.uptime() >= self.retry_at)
        {
            let error = alert.send(to, ops).await.err().map(|refusal| refusal.0);
            if error.is_some() {
                self.failures += 1;
                self.retry_at = ops.clock.uptime() + RETRY.after(self.failures);
            } else {
                self.failures = 0;
                sent.extend(self.waiting.pop_front());
            }
            ops.alert_states
                .update(&to.name, |status| status.error = error);
        }
        sent
    }
}
