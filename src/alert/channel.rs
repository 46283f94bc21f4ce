//! The alerts of one destination: which conditions are firing, and which alerts wait to be sent.

use std::collections::VecDeque;
use std::time::Duration;

use crate::backoff::Backoff;
use crate::ops::alert_message::Alert;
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

    /// Queues the alerts that are due. `after` is the destination's.
    fn queue(&mut self, name: &str, after: Duration, current: &[Diagnostic], now: Uptime) {
        let delays = Delays {
            raise: after,
            first_clear: after.clamp(SHORTEST_CLEAR, LONGEST_FIRST_CLEAR),
            longest_clear: LONGEST_CLEAR,
        };
        let own_failure = format!("alert_failing:{name}");
        let current: Vec<_> = current
            .iter()
            .filter(|diagnostic| diagnostic.key != own_failure)
            .cloned()
            .collect();
        for change in self.conditions.update(&current, delays, now) {
            self.waiting.extend(match change {
                Change::Raised(diagnostic) => Some(Alert::new(diagnostic, false)),
                Change::Cleared(diagnostic) => Some(Alert::new(diagnostic, true)),
                Change::Changed(_) => None,
            });
        }
        self.waiting
            .drain(..self.waiting.len().saturating_sub(MAX_WAITING));
    }

    /// Queues the alerts that are due, and sends them in order. Returns those that the destination took.
    pub async fn update(
        &mut self,
        to: &AlertDestination,
        current: &[Diagnostic],
        ops: &Ops,
    ) -> Vec<Alert> {
        self.queue(&to.name, to.after, current, ops.clock.uptime());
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

#[cfg(test)]
mod tests {
    use super::*;

    fn diagnostic(key: &str) -> Diagnostic {
        Diagnostic {
            key: key.into(),
            ..Diagnostic::default()
        }
    }

    /// Returns the key of each alert that is queued at this second, and whether it is resolved.
    fn queued(channel: &mut Channel, second: i64, keys: &[&str]) -> Vec<(String, bool)> {
        let current: Vec<_> = keys.iter().map(|key| diagnostic(key)).collect();
        channel.queue(
            "ops",
            Duration::from_secs(10),
            &current,
            Uptime::from_millis(second * 1000),
        );
        channel
            .waiting
            .drain(..)
            .map(|alert| (alert.diagnostic.key, alert.is_resolved))
            .collect()
    }

    #[test]
    fn a_condition_is_sent_once_it_has_lasted_but_never_to_the_destination_that_it_is_about() {
        let (channel, keys) = (&mut Channel::default(), ["down", "alert_failing:ops"]);
        assert_eq!(queued(channel, 0, &keys), []);
        assert_eq!(queued(channel, 10, &keys), [("down".into(), false)]);
        assert_eq!(queued(channel, 11, &[]), []);
        assert_eq!(queued(channel, 21, &[]), [("down".into(), true)]);
    }

    #[test]
    fn an_adopted_alert_is_resolved_without_being_sent_again() {
        let channel = &mut Channel::default();
        channel.adopt(diagnostic("down"), Uptime::default());
        assert_eq!(queued(channel, 60, &["down"]), []);
        assert_eq!(queued(channel, 61, &[]), []);
        assert_eq!(queued(channel, 71, &[]), [("down".into(), true)]);
    }
}
