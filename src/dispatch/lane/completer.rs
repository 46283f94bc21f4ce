//! Batches the results of attempts into writes to the store.
//!
//! One write is outstanding at a time, and one that fails is repeated until it succeeds. The number of
//! unrecorded results is bounded, because a crash makes the target get each of those requests again.

use std::sync::Arc;
use std::time::Duration;

use super::protocol::Flush;
use crate::model::{Completion, EventId, Transition};
use crate::store::{CompletionBatch, LaneTask, SavedLane};
use crate::time::{Timestamp, Uptime};

/// How many results may be unrecorded, in addition to the requests in flight.
const MAX_UNRECORDED: usize = 160;
/// If more than [`MAX_UNRECORDED`] deliveries arrive during one write, as they can on a slow disk, the limit
/// becomes twice the number that arrived, up to this. The lane could not keep up otherwise.
const MAX_UNRECORDED_WHILE_SLOW: usize = 2000;
/// While the store is failing, delivering matters more than how much a crash would repeat.
const MAX_UNRECORDED_WHILE_FAILING: usize = 10_000;
/// A write waits up to this long after the previous one, until enough results have gathered. Each commit takes a turn at
/// the disk, which an ack may have to wait for.
const GATHER_FOR: Duration = Duration::from_millis(25);
const FEWEST_GATHERED: usize = 64;
const MOST_GATHERED: usize = 128;
const LARGEST_BATCH: usize = 1000;
const RETRY_AFTER_ERROR: Duration = Duration::from_millis(250);

enum Write {
    Idle,
    Running(Flush),
    Failed { flush: Flush, retry_at: Uptime },
}

pub enum FlushDecision {
    Nothing,
    WaitUntil(Uptime),
    Flush(Flush),
}

pub struct Completer {
    waiting: Vec<Completion>,
    /// Whether something waits for a result in `waiting`: the next delivery of its order key, or an agent.
    is_awaited: bool,
    /// At most one task of each kind, indexed by [`priority`].
    tasks: [Option<LaneTask>; 4],
    write: Write,
    written_at: Uptime,
    store_failing: bool,
    /// How many deliveries have arrived since the running write began, and how many arrived during the last one.
    arrived: usize,
    arrived_during_last_write: usize,
    /// How many results make a write start early.
    enough: usize,
    /// Whether a delivery may be backing off that a success should retry early. After a restart, one may be.
    has_delayed: bool,
}

/// An early retry compares the times of failures, so the schedule is corrected before it.
fn priority(task: &LaneTask) -> usize {
    match task {
        LaneTask::Reorder { .. } => 0,
        LaneTask::Reschedule { .. } => 1,
        LaneTask::RetryEarly { .. } => 2,
        LaneTask::Sample { .. } => 3,
    }
}

impl Default for Completer {
    fn default() -> Self {
        Self {
            waiting: Vec::new(),
            is_awaited: false,
            tasks: [None; 4],
            write: Write::Idle,
            written_at: Uptime::default(),
            store_failing: false,
            arrived: 0,
            arrived_during_last_write: 0,
            enough: FEWEST_GATHERED,
            has_delayed: true,
        }
    }
}

impl Completer {
    fn outstanding(&self) -> Option<&Flush> {
        match &self.write {
            Write::Idle => None,
            Write::Running(flush) | Write::Failed { flush, .. } => Some(flush),
        }
    }

    fn all_tasks(&self) -> impl Iterator<Item = &LaneTask> {
        self.tasks
            .iter()
            .flatten()
            .chain(self.outstanding().and_then(|flush| flush.task.as_ref()))
    }

    /// Whether another request, of up to `batch` deliveries, may be sent before more results are recorded.
    pub fn has_capacity(&self, batch: usize) -> bool {
        let unrecorded = self.waiting.len()
            + self
                .outstanding()
                .map_or(0, |flush| flush.batch.completions.len());
        let allowed = match self.arrived_during_last_write {
            _ if self.store_failing => MAX_UNRECORDED_WHILE_FAILING,
            ..=MAX_UNRECORDED => MAX_UNRECORDED,
            arrived => MAX_UNRECORDED_WHILE_SLOW.min(arrived * 2),
        };
        unrecorded < allowed.max(batch * 4)
    }

    pub fn on_arrived(&mut self, deliveries: usize) {
        self.arrived += deliveries;
    }

    pub fn is_store_failing(&self) -> bool {
        self.store_failing
    }

    pub fn is_flushed(&self) -> bool {
        self.waiting.is_empty() && self.outstanding().is_none() && self.all_tasks().next().is_none()
    }

    pub fn is_reordering(&self) -> bool {
        self.all_tasks()
            .any(|task| matches!(task, LaneTask::Reorder { .. }))
    }

    pub fn is_rescheduling(&self) -> bool {
        self.all_tasks()
            .any(|task| matches!(task, LaneTask::Reschedule { .. }))
    }

    pub fn push(&mut self, completion: Completion) {
        self.has_delayed |= matches!(completion.transition, Transition::Retry(backoff) if backoff.delayed_at.is_some());
        self.is_awaited |= completion.order_key.is_some()
            || matches!(completion.transition, Transition::ReportFailure(_));
        self.waiting.push(completion);
    }

    /// Replaces any earlier task of the same kind.
    pub fn schedule(&mut self, task: LaneTask) {
        self.tasks[priority(&task)] = Some(task);
    }

    pub fn on_success(&mut self, now: Timestamp) {
        if std::mem::take(&mut self.has_delayed) {
            self.schedule(LaneTask::RetryEarly { recovered_at: now });
        }
    }

    pub fn on_clock_set_back(&mut self, step: Duration) {
        self.schedule(LaneTask::Reschedule {
            step,
            from: EventId::FIRST,
        });
        self.has_delayed = true;
    }

    /// Starts the next write, if it is time for one. `changed_state` is asked only when a write can start.
    pub fn poll(
        &mut self,
        now: Uptime,
        at_once: bool,
        changed_state: impl FnOnce() -> Option<SavedLane>,
    ) -> FlushDecision {
        let flush = match &self.write {
            Write::Running(_) => return FlushDecision::Nothing,
            Write::Failed { retry_at, .. } if *retry_at > now => {
                return FlushDecision::WaitUntil(*retry_at);
            }
            Write::Failed { flush, .. } => flush.clone(),
            Write::Idle => {
                let state = changed_state();
                let is_urgent = state.is_some() || self.tasks.iter().any(Option::is_some);
                if !is_urgent && self.waiting.is_empty() {
                    return FlushDecision::Nothing;
                }
                let gathering =
                    !(is_urgent || at_once || self.is_awaited) && self.waiting.len() < self.enough;
                if gathering && now < self.written_at + GATHER_FOR {
                    return FlushDecision::WaitUntil(self.written_at + GATHER_FOR);
                }
                self.take_flush(state)
            }
        };
        self.written_at = now;
        self.arrived = 0;
        self.write = Write::Running(flush.clone());
        FlushDecision::Flush(flush)
    }

    fn take_flush(&mut self, state: Option<SavedLane>) -> Flush {
        let completions = self
            .waiting
            .drain(..self.waiting.len().min(LARGEST_BATCH))
            .collect();
        self.is_awaited &= !self.waiting.is_empty();
        // A task must see the results of all the attempts that ended before it was scheduled.
        let task = self
            .waiting
            .is_empty()
            .then(|| self.tasks.iter_mut().find_map(Option::take));
        Flush {
            batch: Arc::new(CompletionBatch { completions, state }),
            task: task.flatten(),
        }
    }

    /// Returns the flush that has been written. `rest` is what is left of its task.
    pub fn on_written(&mut self, rest: Option<LaneTask>) -> Option<Flush> {
        self.store_failing = false;
        self.arrived_during_last_write = self.arrived;
        // Sending must not stop during the next write, so room is left for twice the results that came during this one.
        let room = MAX_UNRECORDED.saturating_sub(self.waiting.len() * 2);
        self.enough = room.clamp(FEWEST_GATHERED, MOST_GATHERED);
        if let Some(rest) = rest {
            self.tasks[priority(&rest)].get_or_insert(rest);
        }
        let written = self.outstanding().cloned();
        self.write = Write::Idle;
        written
    }

    pub fn on_error(&mut self, now: Uptime) {
        self.store_failing = true;
        if let Some(flush) = self.outstanding().cloned() {
            self.write = Write::Failed {
                flush,
                retry_at: now + RETRY_AFTER_ERROR,
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Attempt, Delivery, StoredEvent};

    fn result() -> Completion {
        let delivery = Delivery::new(Arc::new(StoredEvent::default()));
        Completion::new(
            &delivery,
            Attempt::default(),
            Transition::Delivered,
            Timestamp::EPOCH,
        )
    }

    fn writing() -> Completer {
        let mut completer = Completer::default();
        completer.push(result());
        completer.poll(Uptime::default(), true, || None);
        completer
    }

    /// How many results start the next write early, after a write during which this many came.
    fn gathered_after(results: usize) -> usize {
        let mut completer = writing();
        (0..results).for_each(|_| completer.push(result()));
        completer.on_written(None);
        loop {
            match completer.poll(Uptime::default(), false, || None) {
                FlushDecision::Flush(flush) => return flush.batch.completions.len(),
                _ => completer.push(result()),
            }
        }
    }

    #[test]
    fn a_write_gathers_more_results_if_few_come_while_it_runs() {
        assert_eq!([0, 30, 60, 100].map(gathered_after), [128, 100, 64, 100]);
    }

    /// How many results may be unrecorded after a write during which this many deliveries arrived.
    fn capacity_after(arrived: usize) -> usize {
        let mut completer = writing();
        completer.on_arrived(arrived);
        completer.on_written(None);
        while completer.has_capacity(1) {
            completer.push(result());
        }
        completer.waiting.len()
    }

    #[test]
    fn more_results_may_be_unrecorded_only_if_a_write_is_slower_than_the_arrivals() {
        assert_eq!(
            [0, 160, 300, 5000].map(capacity_after),
            [160, 160, 600, 2000]
        );
    }
}
