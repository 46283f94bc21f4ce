//! Remembers what the rules cannot read from the present state: when each condition began.

use std::collections::HashMap;
use std::time::Duration;

use super::condition::Condition;
use crate::ops::views::{Diagnostic, Time};
use crate::time::{Timestamp, Uptime};

/// Dropped log lines are reported for this long after the last one.
const RECENT_DROP: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Tracker {
    since: HashMap<String, Timestamp>,
    /// The conditions that were last read from the store. While it cannot be read, they are taken to last.
    of_store: Vec<Condition>,
    dropped_lines: u64,
    dropped_at: Option<Uptime>,
}

impl Tracker {
    /// Lists the conditions, most severe first. `of_store` is `None` if the store cannot be read.
    pub fn list(
        &mut self,
        of_relay: Vec<Condition>,
        of_store: Option<Vec<Condition>>,
        now: Timestamp,
    ) -> Vec<Diagnostic> {
        if let Some(conditions) = of_store {
            self.of_store = conditions;
        }
        let earlier = std::mem::take(&mut self.since);
        let mut list = Vec::new();
        for Condition { diagnostic, since } in
            of_relay.into_iter().chain(self.of_store.iter().cloned())
        {
            let since = earlier
                .get(&diagnostic.key)
                .copied()
                .or(since)
                .unwrap_or(now)
                .min(now);
            self.since.insert(diagnostic.key.clone(), since);
            list.push(Diagnostic {
                since: Time(since),
                ..diagnostic
            });
        }
        list.sort_by_key(|diagnostic| diagnostic.severity);
        list
    }

    /// Returns the total of dropped log lines if it has grown recently.
    pub fn recently_dropped(&mut self, total: u64, now: Uptime) -> Option<u64> {
        if std::mem::replace(&mut self.dropped_lines, total) != total {
            self.dropped_at = Some(now);
        }
        self.dropped_at
            .filter(|&at| now.since(at) < RECENT_DROP)
            .map(|_| total)
    }
}
