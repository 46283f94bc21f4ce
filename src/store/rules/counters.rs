//! Counters that are updated in the same transaction as the rows that they count, so that `status` and
//! `/metrics` never scan a table.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::model::State;

// Counters for each source. The first three only ever increase.
pub const ACCEPTED: &str = "accepted";
pub const DUPLICATES: &str = "duplicates";
pub const BACKFILLED: &str = "backfilled";
pub const STORED: &str = "stored";
pub const STORED_BYTES: &str = "stored_bytes";
pub const UNROUTED: &str = "unrouted";
/// The duplicates that are stored because their bodies differ, and that have not been replayed.
pub const KEPT_DUPLICATES: &str = "kept_duplicates";
/// The senders that waited for a live reply and got the target's answer, and those that did not.
pub const REPLIED: &str = "replied";
pub const UNREPLIED: &str = "unreplied";
pub const GAPS: &str = "gaps";
pub const MISSING: &str = "missing";
/// The refused requests that are kept.
pub const REJECTED: &str = "rejected";
pub const REJECTED_BYTES: &str = "rejected_bytes";

/// The events of which only the deduplication keys are left. It has no name.
pub const EVICTED: &str = "evicted";

// Counters for each target. There is also one for each delivery state, under the state's name.
/// Every delivery that has ever succeeded.
pub const DELIVERED_TOTAL: &str = "arrived";
/// The size of the bodies of pending and dead deliveries, which retention cannot remove.
pub const HELD_BYTES: &str = "held_bytes";

/// The changes that one transaction makes to the counters, by the name of their source or target.
#[derive(Debug, Default)]
pub struct Counters(BTreeMap<Arc<str>, Vec<(&'static str, i64)>>);

impl Counters {
    pub fn add(&mut self, counter: &'static str, name: &Arc<str>, change: i64) {
        let Some(changes) = self.0.get_mut(name) else {
            self.0.insert(name.clone(), vec![(counter, change)]);
            return;
        };
        match changes.iter_mut().find(|(other, _)| *other == counter) {
            Some((_, total)) => *total += change,
            None => changes.push((counter, change)),
        }
    }

    /// Counts an event into the store with a `sign` of 1, or out of it with -1.
    pub fn count_event(&mut self, source: &Arc<str>, bytes: usize, sign: i64) {
        self.add(STORED, source, sign);
        self.add(STORED_BYTES, source, sign * bytes as i64);
    }

    /// Counts an event in or out of those that have no delivery.
    pub fn count_unrouted(&mut self, source: &Arc<str>, is_duplicate: bool, sign: i64) {
        self.add(
            if is_duplicate {
                KEPT_DUPLICATES
            } else {
                UNROUTED
            },
            source,
            sign,
        );
    }

    /// Counts a refused request into the store with a `sign` of 1, or out of it with -1.
    pub fn count_rejection(&mut self, source: &Arc<str>, bytes: usize, sign: i64) {
        self.add(REJECTED, source, sign);
        self.add(REJECTED_BYTES, source, sign * bytes as i64);
    }

    /// Counts a delivery into a state with a `sign` of 1, or out of it with -1.
    pub fn count_delivery(&mut self, target: &Arc<str>, state: State, bytes: usize, sign: i64) {
        self.add(state.name(), target, sign);
        match state {
            State::Pending | State::Dead => self.add(HELD_BYTES, target, sign * bytes as i64),
            State::Delivered if sign > 0 => self.add(DELIVERED_TOTAL, target, 1),
            State::Delivered | State::Canceled => {}
        }
    }

    /// The changes that are not zero. They are sorted, so that all transactions lock rows in one order.
    pub fn changes(&self) -> impl Iterator<Item = (&'static str, &Arc<str>, i64)> {
        let all = self.0.iter().flat_map(|(name, changes)| {
            changes
                .iter()
                .map(move |&(counter, change)| (counter, name, change))
        });
        let mut changes: Vec<_> = all.filter(|&(.., change)| change != 0).collect();
        changes.sort_unstable();
        changes.into_iter()
    }
}
