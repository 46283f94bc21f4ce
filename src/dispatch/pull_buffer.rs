//! The deliveries of a pull target that have been read and prepared, and that have yet to be leased.
//!
//! The store checks each delivery again when it leases it, so a copy that is out of date is never given to a worker.

use std::collections::{HashSet, VecDeque};
use std::time::Duration;

use crate::model::{Completion, EventId, LeaseCandidate};
use crate::store::Limit;
use crate::target::PulledRequest;
use crate::telemetry::AttemptSpan;
use crate::time::Uptime;

/// The last delivery of a batch may exceed this.
const BATCH_BYTES: usize = 8 << 20;
/// A delivery is kept only for this long, so that its signature and its place in the queue stay current.
pub const READ_AHEAD_LASTS: Duration = Duration::from_millis(250);
/// Several small batches are read at once, because each read has a fixed cost.
const BATCHES_PER_READ: usize = 3;
/// A read takes a little longer than a fast worker needs for one batch, so it starts while this many are left.
const BATCHES_LEFT: usize = 2;
/// Reading ahead pays only if workers come back for the batches before they are too old.
const BUSY_INTERVAL: Duration = Duration::from_millis(50);

/// A delivery that is ready to be leased. Its event is not kept, so the buffer holds each body only once.
pub struct Prepared {
    pub candidate: LeaseCandidate,
    pub request: PulledRequest,
    pub span: Option<AttemptSpan>,
}

#[derive(Default)]
pub struct Batch {
    pub prepared: Vec<Prepared>,
    /// The results of deliveries that can never be sent.
    pub unsendable: Vec<Completion>,
}

#[derive(Default)]
pub struct PullBuffer {
    /// Each is kept with the time at which it was read.
    prepared: VecDeque<(Prepared, Uptime)>,
    unsendable: Vec<(Completion, Uptime)>,
    /// The batch that was taken last. The store shows it as due until its leases are committed.
    leasing: Vec<EventId>,
    last_full_batch_at: Option<Uptime>,
    /// Whether the last two batches were full, and close together.
    pub is_busy: bool,
}

impl PullBuffer {
    pub fn add(&mut self, batch: Batch, read_at: Uptime) {
        self.prepared
            .extend(batch.prepared.into_iter().map(|it| (it, read_at)));
        self.unsendable
            .extend(batch.unsendable.into_iter().map(|it| (it, read_at)));
    }

    pub fn drop_stale(&mut self, now: Uptime) {
        let is_current = |read_at: Uptime| now < read_at + READ_AHEAD_LASTS;
        self.prepared.retain(|&(_, at)| is_current(at));
        self.unsendable.retain(|&(_, at)| is_current(at));
    }

    /// The deliveries that a read must skip.
    pub fn held(&self) -> HashSet<EventId> {
        let prepared = self.prepared.iter().map(|(it, _)| it.candidate.event);
        let unsendable = self.unsendable.iter().map(|(it, _)| it.event);
        prepared
            .chain(unsendable)
            .chain(self.leasing.iter().copied())
            .collect()
    }

    fn sizes(&self) -> impl Iterator<Item = usize> {
        self.prepared.iter().map(|(it, _)| it.request.json_bytes())
    }

    /// What must be read for the buffer to hold `count` deliveries, or as many bytes as a batch can have.
    pub fn shortfall(&self, count: usize) -> Option<Limit> {
        let limit = Limit {
            count: count.saturating_sub(self.prepared.len()),
            bytes: BATCH_BYTES.saturating_sub(self.sizes().sum()),
        };
        (limit.count > 0 && limit.bytes > 0).then_some(limit)
    }

    /// What to read ahead for workers that take batches of `max`. It is nothing until the buffer runs low.
    pub fn read_ahead_limit(&self, max: usize) -> Option<Limit> {
        self.shortfall(self.prepared.len() + BATCHES_PER_READ * max)
            .filter(|_| self.prepared.len() <= BATCHES_LEFT * max)
    }

    /// Returns `None` if the buffer is empty.
    pub fn take(&mut self, max: usize) -> Option<Batch> {
        let mut bytes = 0;
        let fits = |size: &usize| {
            let had_room = bytes < BATCH_BYTES;
            bytes += size;
            had_room
        };
        let count = self.sizes().take(max).take_while(fits).count();
        let batch = Batch {
            prepared: self.prepared.drain(..count).map(|(it, _)| it).collect(),
            unsendable: self.unsendable.drain(..).map(|(it, _)| it).collect(),
        };
        self.leasing = batch.prepared.iter().map(|it| it.candidate.event).collect();
        (count > 0 || !batch.unsendable.is_empty()).then_some(batch)
    }

    /// If some of the batch had been canceled, or leased through another replica, the rest probably has been too.
    pub fn on_leased(&mut self, count: usize, max: usize, now: Uptime) {
        if count < self.leasing.len() {
            self.prepared.clear();
        }
        self.forget_last_batch();
        let previous =
            std::mem::replace(&mut self.last_full_batch_at, (count == max).then_some(now));
        self.is_busy = count == max && previous.is_some_and(|at| now < at + BUSY_INTERVAL);
    }

    /// Lets a read find the last batch again, in case its request was abandoned before it was leased.
    pub fn forget_last_batch(&mut self) {
        self.leasing.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Attempt, Delivery, StoredEvent, Transition};

    fn delivery(id: i64) -> Delivery {
        let stored = StoredEvent {
            id: EventId(id),
            ..StoredEvent::default()
        };
        Delivery::new(stored.into())
    }

    fn buffer_of(count: i64, request_bytes: usize) -> PullBuffer {
        let prepare = |id| Prepared {
            candidate: (&delivery(id)).into(),
            request: PulledRequest::with_json_bytes(request_bytes),
            span: None,
        };
        let mut buffer = PullBuffer::default();
        let prepared = (1..=count).map(prepare).collect();
        buffer.add(
            Batch {
                prepared,
                unsendable: Vec::new(),
            },
            Uptime::default(),
        );
        buffer
    }

    fn lease(buffer: &mut PullBuffer, max: usize, at: Duration) {
        let count = buffer.take(max).unwrap().prepared.len();
        buffer.on_leased(count, max, Uptime::default() + at);
    }

    #[test]
    fn it_reads_ahead_once_only_two_batches_are_left() {
        let mut buffer = buffer_of(40, 1);
        for expected in [None, Some(30)] {
            lease(&mut buffer, 10, Duration::ZERO);
            assert_eq!(buffer.read_ahead_limit(10).map(|it| it.count), expected);
        }
    }

    #[test]
    fn workers_are_busy_while_they_take_full_batches_in_quick_succession() {
        let mut buffer = buffer_of(45, 1);
        let soon = Duration::ZERO;
        for (at, is_busy) in [
            (soon, false),
            (soon, true),
            (BUSY_INTERVAL, false),
            (BUSY_INTERVAL, true),
            (BUSY_INTERVAL, false),
        ] {
            lease(&mut buffer, 10, at);
            assert_eq!(buffer.is_busy, is_busy);
        }
    }

    #[test]
    fn the_buffer_and_each_batch_are_bounded_in_bytes() {
        let mut buffer = buffer_of(4, 3 << 20);
        assert_eq!(buffer.shortfall(10), None);
        assert_eq!(buffer.take(10).unwrap().prepared.len(), 3);
        assert_eq!(
            buffer.shortfall(10),
            Some(Limit {
                count: 9,
                bytes: 5 << 20
            })
        );
    }

    #[test]
    fn a_read_skips_a_batch_until_it_is_leased_and_a_lost_lease_empties_the_buffer() {
        let mut buffer = buffer_of(5, 1);
        buffer.take(2);
        assert_eq!(buffer.held().len(), 5);
        buffer.on_leased(2, 2, Uptime::default());
        assert_eq!(buffer.held(), [3, 4, 5].map(EventId).into());
        buffer.take(2);
        buffer.on_leased(1, 2, Uptime::default());
        assert!(buffer.held().is_empty());
    }

    #[test]
    fn a_delivery_that_has_waited_too_long_is_dropped() {
        let mut buffer = buffer_of(1, 1);
        let result = Completion::new(
            &delivery(2),
            Attempt::default(),
            Transition::Unchanged,
            Default::default(),
        );
        buffer.unsendable.push((result, Uptime::default()));
        buffer.drop_stale(Uptime::default() + READ_AHEAD_LASTS / 2);
        assert_eq!(buffer.held().len(), 2);
        buffer.drop_stale(Uptime::default() + READ_AHEAD_LASTS);
        assert!(buffer.take(1).is_none());
    }
}
