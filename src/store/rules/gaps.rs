//! Tracks which sequences of an agent's timeline have arrived: all up to the highest, except its gaps.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::counters::{self, Counters};
use crate::model::{AgentId, EventId};
use crate::time::Timestamp;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct AgentRow {
    pub id: AgentId,
    pub source: Arc<str>,
    /// The highest sequence that has arrived.
    pub highest: i64,
    /// The agent's events have ids in this range. Both are 0 until it has an event.
    pub first_event: EventId,
    pub last_event: EventId,
}

/// The sequences from `low` to `high`, inclusive, have not arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GapRow {
    pub agent: AgentId,
    pub low: i64,
    pub high: i64,
    pub opened_at: Timestamp,
}

impl GapRow {
    /// Counts the gap as opened with a `sign` of 1, or as closed with -1. A gap that starts at 1 is not
    /// counted, because it may only mean that the agent is older than the relay.
    pub fn count(&self, source: &Arc<str>, sign: i64, counters: &mut Counters) {
        if self.low > 1 {
            // The length is capped, so that absurd sequences cannot overflow the sum.
            let missing = (self.high - self.low + 1).min(i32::MAX.into());
            counters.add(counters::GAPS, source, sign);
            counters.add(counters::MISSING, source, sign * missing);
        }
    }
}

/// One agent's timeline. It needs only the gaps that overlap the sequences that it is asked about.
#[derive(Debug, Default)]
pub struct Timeline {
    pub agent: AgentRow,
    /// The gaps as they are now, and as they were loaded, by their first sequence.
    gaps: BTreeMap<i64, GapRow>,
    loaded: BTreeMap<i64, GapRow>,
}

impl Timeline {
    pub fn new(agent: AgentRow) -> Self {
        Self {
            agent,
            ..Self::default()
        }
    }

    pub fn load_gap(&mut self, gap: GapRow) {
        self.gaps.insert(gap.low, gap);
        self.loaded.insert(gap.low, gap);
    }

    pub fn is_missing(&self, sequence: i64) -> bool {
        sequence > self.agent.highest || self.last_gap_in(sequence, sequence).is_some()
    }

    pub fn add_event(&mut self, event: EventId) {
        self.agent.last_event = event;
        if self.agent.first_event == EventId::default() {
            self.agent.first_event = event;
        }
    }

    /// Records that the sequences from `low` to `high` have arrived. What remains of a gap keeps the time
    /// at which the gap opened, so filling a part of it does not restart the wait for the rest.
    pub fn mark_received(&mut self, low: i64, high: i64, now: Timestamp) {
        while let Some(gap) = self.last_gap_in(low, high) {
            self.gaps.remove(&gap.low);
            self.open_gap(gap.low, low - 1, gap.opened_at);
            self.open_gap(high + 1, gap.high, gap.opened_at);
        }
        self.open_gap(self.agent.highest + 1, low - 1, now);
        self.agent.highest = self.agent.highest.max(high);
    }

    /// The stored gaps that must be deleted.
    pub fn closed_gaps(&self) -> impl Iterator<Item = &GapRow> {
        self.loaded
            .values()
            .filter(|gap| self.gaps.get(&gap.low) != Some(gap))
    }

    /// The gaps that must be inserted, after the closed ones are deleted.
    pub fn opened_gaps(&self) -> impl Iterator<Item = &GapRow> {
        self.gaps
            .values()
            .filter(|gap| self.loaded.get(&gap.low) != Some(gap))
    }

    fn last_gap_in(&self, low: i64, high: i64) -> Option<GapRow> {
        let (_, gap) = self.gaps.range(..=high).next_back()?;
        (gap.high >= low).then_some(*gap)
    }

    fn open_gap(&mut self, low: i64, high: i64, opened_at: Timestamp) {
        if low <= high {
            let agent = self.agent.id;
            self.gaps.insert(
                low,
                GapRow {
                    agent,
                    low,
                    high,
                    opened_at,
                },
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn the_gaps_are_exactly_the_sequences_that_have_not_arrived(
            ranges in prop::collection::vec((1..60i64, 0..4i64), 1..25),
        ) {
            let mut timeline = Timeline::default();
            let mut arrived = BTreeSet::new();
            for (low, extra) in ranges {
                timeline.mark_received(low, low + extra, Timestamp::EPOCH);
                arrived.extend(low..=low + extra);
            }
            let in_gaps: Vec<_> = timeline.opened_gaps().flat_map(|gap| gap.low..=gap.high).collect();
            let expected: Vec<_> = (1..timeline.agent.highest).filter(|sequence| !arrived.contains(sequence)).collect();
            prop_assert_eq!(in_gaps, expected);
            for sequence in 1..70 {
                prop_assert_eq!(timeline.is_missing(sequence), !arrived.contains(&sequence));
            }
        }
    }

    #[test]
    fn both_parts_of_a_split_gap_keep_the_time_at_which_it_opened() {
        let opened_at = Timestamp::from_millis(7);
        let gap = |low, high| GapRow {
            agent: AgentId::default(),
            low,
            high,
            opened_at,
        };
        let mut timeline = Timeline::new(AgentRow {
            highest: 10,
            ..AgentRow::default()
        });
        timeline.load_gap(gap(2, 9));
        timeline.mark_received(5, 5, Timestamp::from_millis(99));
        assert_eq!(
            timeline.closed_gaps().copied().collect::<Vec<_>>(),
            [gap(2, 9)]
        );
        assert_eq!(
            timeline.opened_gaps().copied().collect::<Vec<_>>(),
            [gap(2, 4), gap(6, 9)]
        );
    }
}
