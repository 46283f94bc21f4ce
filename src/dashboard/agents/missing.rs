//! Describes the sequences between two events of a timeline that have no stored event.

use crate::ops::queries::events::is_gap_lost;
use crate::store::GapRow;
use crate::time::Timestamp;

pub struct MissingRange {
    pub from: i64,
    pub to: i64,
    pub class: &'static str,
    pub reason: &'static str,
}

pub struct Gaps<'a> {
    /// In order of sequence.
    pub rows: &'a [GapRow],
    /// Whether the source subscribes to all the timeline types.
    pub are_tracked: bool,
    pub now: Timestamp,
}

impl Gaps<'_> {
    /// The ranges that follow `sequence`. `next` is the next sequence on the page.
    ///
    /// A range that is not a gap may have been removed by retention. It may also never have arrived, because a gap
    /// is forgotten when it expires, is dismissed, or is skipped by backfill. The store cannot tell which.
    pub fn after(&self, sequence: i64, next: Option<i64>) -> Vec<MissingRange> {
        let not_stored = |from, to| {
            (from <= to).then_some(MissingRange {
                from,
                to,
                class: "plain",
                reason: "not in the store",
            })
        };
        let end = next.unwrap_or(i64::MAX);
        let mut ranges = Vec::new();
        let mut from = sequence + 1;
        for gap in self
            .rows
            .iter()
            .filter(|gap| sequence < gap.low && gap.low < end)
        {
            ranges.extend(not_stored(from, gap.low - 1));
            ranges.push(self.describe(gap));
            from = gap.high + 1;
        }
        ranges.extend(next.and_then(|next| not_stored(from, next - 1)));
        ranges
    }

    fn describe(&self, gap: &GapRow) -> MissingRange {
        let (class, reason) = match (self.are_tracked, is_gap_lost(gap.opened_at, self.now)) {
            (false, _) => (
                "plain",
                "not received, possibly because the subscription omits some event types",
            ),
            (true, false) => ("warn", "missing, and Omnara may still be retrying"),
            (true, true) => (
                "bad",
                "lost: Omnara has stopped retrying, so only backfill can fill this",
            ),
        };
        MissingRange {
            from: gap.low,
            to: gap.high,
            class,
            reason,
        }
    }
}
