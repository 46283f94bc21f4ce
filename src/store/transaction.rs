//! A write transaction, and the bookkeeping that every change to a delivery needs.
//!
//! Operations change deliveries only through the methods here, which keep the counters and the order queues
//! in step with the rows.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::cipher::Keyring;
use super::driver::{Driver, LockedDelivery};
use super::error::Result;
use super::notifier::{PendingNotifications, results_subject};
use super::rules::counters::Counters;
use super::rules::delivery::{AttemptRow, DeliveryId, DeliveryRow, QueueId};
use super::rules::gaps::Timeline;
use super::rules::order::{self, BulkId, LONGEST_BARRIER};
use super::sql::{DbFuture, Insert, Sql, id_list, params};
use super::tables::deliveries::{EncodedDelivery, Table};
use super::tables::{events, rows};
use super::tally::Tally;
use crate::model::{Delivery, DeliveryState, EventId, GiveUp, State, StoredEvent};
use crate::time::Timestamp;

/// The name of a random value in the metadata, which is there while SQLite's files may still hold erased content.
pub const SCRUB_DUE: &str = "scrub due";
pub const ERASED_ERROR: &str = "it failed, and its details were erased";

/// A write operation that takes arguments of type `A`.
pub type WriteFn<A, T> = for<'a, 'b> fn(&'a mut Txn<'b>, &'a A) -> DbFuture<'a, T>;

pub struct Txn<'a> {
    pub db: &'a mut (dyn Driver + 'static),
    pub keyring: Keyring,
    pub now: Timestamp,
    pub counters: Counters,
    pub tally: Tally,
    pub notifications: PendingNotifications,
    /// The order queues that are locked, each with the highest sequence that was delivered from it.
    queues: BTreeMap<QueueId, i64>,
    /// The events that this transaction has added to a queue. If one becomes its head, the lane is given it.
    pub queued_events: BTreeMap<EventId, Arc<StoredEvent>>,
}

/// What [`Txn::advance_queues`] does with each queue's barrier. See [`LONGEST_HOLD`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Barrier {
    Keep,
    Start(BulkId),
    Release(BulkId),
}

/// A delivery's row before and after a transition.
pub struct Change {
    pub before: DeliveryRow,
    pub after: DeliveryRow,
}

impl Change {
    pub fn new(row: DeliveryRow) -> Self {
        Self {
            before: row.clone(),
            after: row,
        }
    }
}

impl<'a> Txn<'a> {
    pub fn new(db: &'a mut (dyn Driver + 'static), now: Timestamp) -> Self {
        Self {
            keyring: db.keyring().clone(),
            db,
            now,
            counters: Counters::default(),
            tally: Tally::default(),
            notifications: PendingNotifications::default(),
            queues: BTreeMap::new(),
            queued_events: BTreeMap::new(),
        }
    }

    pub fn sql(&mut self) -> &mut Sql {
        self.db
    }

    /// Writes the counters, and returns the notifications to send once the transaction has committed.
    pub async fn finish(self) -> Result<PendingNotifications> {
        self.tally.save(self.db, self.now).await?;
        self.db.add_to_counters(&self.counters)?;
        Ok(self.notifications)
    }

    /// An operation locks all the queues that it expects to change before it locks any delivery.
    pub fn lock_queues(&mut self, queues: impl IntoIterator<Item = QueueId>) -> Result<()> {
        let new: BTreeSet<_> = queues
            .into_iter()
            .filter(|id| !self.queues.contains_key(id))
            .collect();
        if !new.is_empty() {
            self.db.lock_queues(&new)?;
            self.queues.extend(new.into_iter().map(|id| (id, 0)));
        }
        Ok(())
    }

    /// Locks and loads those of the deliveries that exist, for a caller that does not know their queues.
    pub async fn lock_with_queues(
        &mut self,
        ids: &BTreeSet<DeliveryId>,
    ) -> Result<Vec<LockedDelivery>> {
        let queues = events::queues_of(self.sql(), ids).await?;
        self.lock_queues(queues)?;
        self.db.lock_deliveries(ids).await
    }

    /// Records that a sequence was delivered from a queue that is locked.
    pub fn mark_delivered(&mut self, queue: &QueueId, sequence: i64) {
        if let Some(passed) = self.queues.get_mut(queue).filter(|_| queue.key.is_agent()) {
            *passed = sequence.max(*passed);
        }
    }

    pub fn insert_deliveries(&mut self, rows: Vec<DeliveryRow>) -> Result<()> {
        self.lock_queues(rows.iter().filter_map(DeliveryRow::queue))?;
        for row in &rows {
            self.counters
                .count_delivery(&row.id.target, row.state.group(), row.size, 1);
            self.tally.add_move(None, row);
            self.notify_unposted(row);
        }
        self.write_deliveries(rows.iter(), false)?;
        self.db.on_deliveries_inserted(rows);
        Ok(())
    }

    /// A delivery that finishes moves from `queue` to `outcomes`, and one that is replayed moves back.
    pub fn update_deliveries(&mut self, mut changes: Vec<Change>) -> Result<()> {
        changes.retain(|change| change.before != change.after);
        let queues = changes
            .iter()
            .flat_map(|change| [change.before.queue(), change.after.queue()]);
        self.lock_queues(queues.flatten())?;
        for Change { before, after } in &changes {
            let target = &after.id.target;
            self.notify_unposted(after);
            let (from, to) = (before.state.group(), after.state.group());
            if from != to {
                self.tally.add_move(Some(from), after);
                self.counters.count_delivery(target, from, before.size, -1);
                self.counters.count_delivery(target, to, after.size, 1);
            }
            if let (State::Delivered, Some(queue), Some(sequence)) =
                (to, before.queue(), before.sequence)
            {
                self.mark_delivered(&queue, sequence);
            }
        }
        let (moved, kept): (Vec<_>, Vec<_>) = changes
            .iter()
            .partition(|change| Table::of(&change.before) != Table::of(&change.after));
        for table in Table::ALL {
            let leaving = moved
                .iter()
                .filter(|change| Table::of(&change.before) == table);
            self.db.delete_deliveries(
                table,
                &leaving.map(|change| &change.before.id).collect::<Vec<_>>(),
            )?;
        }
        self.write_deliveries(moved.iter().map(|change| &change.after), false)?;
        self.write_deliveries(kept.iter().map(|change| &change.after), true)
    }

    /// Saves attempts with the changes that they made, and advances the queues. Returns the events that have been erased.
    ///
    /// Erasing an event cancels its deliveries, but an attempt that had begun can still bring an answer, which goes too.
    pub async fn record_attempts(
        &mut self,
        changes: Vec<Change>,
        attempts: &[AttemptRow],
    ) -> Result<Vec<EventId>> {
        let canceled = changes.iter().filter(|Change { before, .. }| {
            before.state.group() == State::Canceled || before.gave_up == Some(GiveUp::Erased)
        });
        let canceled: Vec<_> = canceled.map(|change| change.before.id.event).collect();
        let erased = events::erased_among(self.sql(), &canceled).await?;
        self.update_deliveries(changes)?;
        if self.db.keeps_history() {
            self.insert_attempts(attempts)?;
        }
        self.erase_answers(&erased)?;
        self.advance_queues(Barrier::Keep).await?;
        Ok(erased)
    }

    pub fn insert_attempts(&mut self, attempts: &[AttemptRow]) -> Result<()> {
        let encrypted = attempts
            .iter()
            .map(|row| rows::encrypt_attempt(row, &self.keyring));
        self.db
            .insert_attempts(&encrypted.collect::<Result<Vec<_>>>()?)
    }

    /// An error is erased too, because a worker's or a filter's can quote the event.
    pub fn erase_answers(&mut self, events: &[EventId]) -> Result<()> {
        if events.is_empty() {
            return Ok(());
        }
        let list = id_list(events.iter().copied());
        // What a target said of a batch is stored with each of its events, and can quote any of them.
        let shared = format!(
            "is_shared = 1 AND (target, at) IN (SELECT target, at FROM attempts WHERE is_shared = 1 AND event IN ({list}))"
        );
        for update in [
            format!(
                "attempts SET answer = NULL, error = CASE WHEN status IS NULL THEN $1 ELSE error END WHERE {shared}"
            ),
            format!(
                "attempts SET answer = NULL, error = CASE WHEN error IS NOT NULL THEN $1 END WHERE event IN ({list})"
            ),
        ] {
            self.db
                .execute(&format!("UPDATE {update}"), &params![ERASED_ERROR])?;
        }
        for statement in [
            "UPDATE outcomes SET first_answer = NULL WHERE first_answer IS NOT NULL AND",
            "UPDATE tool_results SET summary = NULL, note = NULL, body = NULL WHERE",
            "DELETE FROM replies WHERE",
        ] {
            self.db
                .execute(&format!("{statement} event IN ({list})"), &[])?;
        }
        self.require_scrub()
    }

    pub fn require_scrub(&mut self) -> Result<()> {
        let statement = "INSERT INTO metadata (name, value) VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET value = $2";
        self.db.execute(
            statement,
            &params![SCRUB_DUE, &fastrand::u64(..).to_string()],
        )
    }

    /// Writes each row to the table that its state belongs in. With `replace`, the rows are there already, and are locked.
    fn write_deliveries<'r>(
        &mut self,
        rows: impl Iterator<Item = &'r DeliveryRow> + Clone,
        replace: bool,
    ) -> Result<()> {
        for table in Table::ALL {
            let own = rows.clone().filter(|row| Table::of(row) == table);
            let own = own.map(|row| EncodedDelivery::new(row, &self.keyring));
            let own = own.collect::<Result<Vec<_>>>()?;
            if !own.is_empty() {
                let insert = Insert::new(table.name(), own.iter().map(EncodedDelivery::values));
                self.db
                    .insert(insert.on_conflict(if replace { table.replace() } else { "" }))?;
            }
        }
        Ok(())
    }

    pub fn save_timelines(&mut self, timelines: &[Timeline]) -> Result<()> {
        for timeline in timelines {
            let closed = timeline.closed_gaps().map(|gap| (gap, -1));
            for (gap, sign) in closed.chain(timeline.opened_gaps().map(|gap| (gap, 1))) {
                gap.count(&timeline.agent.source, sign, &mut self.counters);
            }
        }
        self.db.save_timelines(timelines, self.now)
    }

    /// Tells the lane not to send a copy of this delivery that it has read.
    pub fn invalidate(&mut self, id: &DeliveryId) {
        self.notifications.to(&id.target).invalidated.push(id.event);
    }

    /// Lets a lane on another replica find out about an invalidation whose notification was lost.
    pub fn raise_revision(&mut self, target: &str) -> Result<()> {
        self.db.execute(
            "INSERT INTO lanes (target, revision) VALUES ($1, 1)
             ON CONFLICT (target) DO UPDATE SET revision = lanes.revision + 1",
            &params![target],
        )
    }

    /// Tells the lane, and the workers that are waiting, that this row has a new due time.
    pub fn notify_due(&mut self, row: &DeliveryRow) {
        if let DeliveryState::Ready | DeliveryState::BackingOff { .. } = row.state {
            let signals = self.notifications.to(&row.id.target);
            signals.due = true;
            signals.urgent |= row.urgent && row.state == DeliveryState::Ready;
        }
    }

    fn notify_unposted(&mut self, row: &DeliveryRow) {
        if row.state == DeliveryState::AwaitingPost {
            self.notifications
                .to(&results_subject(&row.id.target).into())
                .refresh = true;
        }
    }

    fn notify_head(&mut self, row: &DeliveryRow, passed: i64) {
        let is_due = row.state == DeliveryState::Ready;
        let Some(stored) = self.queued_events.get(&row.id.event).filter(|_| is_due) else {
            return self.notify_due(row);
        };
        let delivery = Delivery {
            order_rule: row.order_rule,
            order_key: row.order_key,
            late: Some(passed) > row.sequence,
            ..Delivery::new(stored.clone())
        };
        self.notifications
            .to(&row.id.target)
            .enqueued
            .push(delivery);
    }

    /// Gives each locked queue its correct head. An operation that has locked a queue must call this after
    /// its last change to a delivery or a gap.
    pub async fn advance_queues(&mut self, barrier: Barrier) -> Result<()> {
        if self.queues.is_empty() {
            return Ok(());
        }
        let locked = std::mem::take(&mut self.queues);
        let ids: BTreeSet<_> = locked.keys().cloned().collect();
        let queues = self.db.load_queues(&ids).await?;
        let mut rows = Vec::new();
        let mut changed = Vec::new();
        for (mut queue, passed) in queues.into_iter().zip(locked.into_values()) {
            let before = queue.head.clone();
            queue.head.passed = passed.max(before.passed);
            let barriers = &mut queue.head.barriers;
            barriers.retain(|_, until| *until > self.now);
            match barrier {
                Barrier::Start(bulk_id) if queue.id.key.is_agent() => {
                    _ = barriers.insert(bulk_id, self.now + LONGEST_BARRIER)
                }
                Barrier::Release(bulk_id) => _ = barriers.remove(&bulk_id),
                _ => {}
            }
            let advanced = order::advance(&mut queue, self.now);
            if let Some(blocked) = advanced.blocked {
                self.invalidate(&blocked.id);
                rows.push(blocked);
            }
            if let Some(scheduled) = advanced.scheduled {
                self.notify_head(&scheduled, queue.head.passed);
                rows.push(scheduled);
            }
            if queue.head != before || queue.is_unused() {
                changed.push(queue);
            }
        }
        self.write_deliveries(rows.iter(), true)?;
        self.db.save_queues(&changed)
    }
}
