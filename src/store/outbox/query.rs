//! What a read of a target's queue asks for, and what it finds of each delivery.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use crate::model::EventId;
use crate::time::Timestamp;

#[derive(Clone, Copy)]
pub struct Candidate {
    pub event: EventId,
    pub(super) size: usize,
}

/// What to read of a target's queue.
#[derive(Clone, Copy)]
pub struct DueQuery<'a> {
    pub target: &'a str,
    /// How many each of urgent deliveries, new ones and retries to read.
    pub count: usize,
    /// These are left out.
    pub in_lane: &'a HashSet<EventId>,
    pub is_postgres: bool,
    /// The keys that had the last turn, among the urgent deliveries and among the others.
    pub last_keys: &'a [Arc<str>; 2],
    /// An urgent delivery may have become due, anywhere in the queue.
    pub expects_urgent: bool,
    /// The duration of the leases, if this is a claim for an ordered target.
    pub ordered_lease: Option<Duration>,
    pub now: Timestamp,
}

impl DueQuery<'_> {
    /// How many rows to read, so that `count` remain without the lane's.
    pub(super) fn rows(&self) -> usize {
        match self.count {
            0 => 0,
            count => count + self.in_lane.len(),
        }
    }

    /// The ids for a `NOT IN`. They start with one that no event has, so that the list is never empty.
    pub(super) fn lane_or_none(&self) -> impl Iterator<Item = EventId> {
        [EventId::default()]
            .into_iter()
            .chain(self.in_lane.iter().copied())
    }
}
