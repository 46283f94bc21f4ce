//! What a backend must implement: the locks, bulk lookups and bulk writes that the write operations use.
//!
//! SQLite runs each call at once, row by row, and needs no locks because it has one writer. PostgreSQL
//! sends one statement for a whole set of rows. A method that returns no [`DbFuture`] is only queued there, and
//! is sent in the same round trip as the next read or the commit.
//!
//! To avoid deadlocks, every operation takes its locks in this order, and sorts the rows within each step:
//! the lease, claims, agents, order heads, events, deliveries, lanes, counters.

use std::collections::BTreeSet;

use super::cipher::Keyring;
use super::error::Result;
use super::lease::ReplicaLease;
use super::rules::counters::Counters;
use super::rules::dedupe::{DedupeIndex, Key, Original};
use super::rules::delivery::{AttemptRow, DeliveryId, DeliveryRow, QueueId};
use super::rules::gaps::{AgentRow, GapRow, Timeline};
use super::rules::order::Queue;
use super::sql::{Connection, DbFuture, Insert, Value};
use super::tables::deliveries::Table;
use super::tables::rows::EventRow;
use crate::model::{AgentId, EventId};
use crate::time::Timestamp;

/// A connection that is inside a write transaction.
pub trait Driver:
    Connection + TransactionDriver + InsertDriver + DeliveryDriver + OrderDriver
{
}

impl<T: Connection + TransactionDriver + InsertDriver + DeliveryDriver + OrderDriver> Driver for T {}

pub trait TransactionDriver {
    fn keyring(&self) -> &Keyring;

    /// Runs a statement that is the same on both backends, and that returns nothing.
    fn execute(&mut self, statement: &str, params: &[Value]) -> Result<()>;

    fn insert(&mut self, rows: Insert) -> Result<()>;

    /// Makes the transaction fail with `Error::Fenced` if the lease has moved to another replica.
    /// Otherwise the lease cannot move until the transaction ends.
    fn check_lease(&mut self, lease: &ReplicaLease) -> Result<()>;

    /// Fails if the store has no space for this much more. Call it after the transaction's first read.
    fn reserve(&mut self, growth: Growth) -> Result<()>;

    /// Whether the store has space for the details of attempts. Their results are recorded regardless.
    fn keeps_history(&self) -> bool;

    /// Must be the transaction's last write.
    fn add_to_counters(&mut self, counters: &Counters) -> Result<()>;
}

/// What a write adds to the store.
#[derive(Clone, Copy, Debug, Default)]
pub struct Growth {
    pub body_bytes: usize,
    pub events: usize,
    /// Deliveries, dedupe keys and other small rows.
    pub rows: usize,
}

impl Growth {
    /// Estimates the growth in bytes, from what a backend takes for each event and each small row.
    pub fn bytes(self, per_event: u64, per_row: u64) -> u64 {
        let bodies = self.body_bytes as u64;
        bodies + bodies / 8 + self.events as u64 * per_event + self.rows as u64 * per_row
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct AgentName<'a> {
    pub name: &'a str,
    pub source: &'a str,
}

/// What must be known before a batch of events can be inserted.
#[derive(Default)]
pub struct InsertLookup<'a> {
    /// Sorted, and without repeats.
    pub agents: Vec<AgentName<'a>>,
    /// The batch's sequences, each with the index of its agent in `agents`.
    pub sequences: Vec<(usize, i64)>,
    pub keys: Vec<Key<'a>>,
    /// The `Latest::subject` keys of the batch. They are locked before the lookup, so that no other transaction can
    /// store a later event about one of them until this one ends.
    pub subjects: Vec<Key<'a>>,
    pub event_count: usize,
}

#[derive(Default)]
pub struct InsertContext {
    /// One for each agent in the lookup, in the same order.
    pub agents: Vec<AgentRow>,
    /// The gaps that contain one of the sequences, each with the index of its agent.
    pub gaps: Vec<(usize, GapRow)>,
    /// The order queues of the agents that have those gaps.
    pub queues: Vec<QueueId>,
    /// The keys that are stored already, each by its index in the lookup.
    pub originals: Vec<(usize, Original)>,
    /// Unused event ids in ascending order, one for each event.
    pub ids: Vec<EventId>,
}

pub trait InsertDriver {
    /// Locks the agents, creating those that are new, and then loads the context.
    fn prepare_insert<'a>(
        &'a mut self,
        lookup: &'a InsertLookup,
        now: Timestamp,
    ) -> DbFuture<'a, InsertContext>;

    /// Fails with `Error::Conflict` if a concurrent transaction stored one of the webhook ids or unique keys.
    fn insert_events(&mut self, events: &[EventRow], index: &DedupeIndex) -> Result<()>;

    /// Says that retention has deleted events, of which this is the newest.
    fn on_events_deleted(&mut self, newest: EventId) -> Result<()>;

    fn save_timelines(&mut self, timelines: &[Timeline], now: Timestamp) -> Result<()>;

    /// Locks those of the agents that no other transaction is using, and returns their ids.
    fn try_lock_agents<'a>(&'a mut self, agents: &'a [AgentId]) -> DbFuture<'a, Vec<AgentId>>;
}

pub struct LockedDelivery {
    pub row: DeliveryRow,
    /// The event's time of receipt, on a backend where a failover can give its id to another event.
    pub received_at: Option<Timestamp>,
}

pub trait DeliveryDriver {
    /// Makes the claims for one target take turns, so that two never choose the same deliveries.
    fn lock_claims(&mut self, target: &str) -> Result<()>;

    /// Locks the events and all their deliveries.
    fn lock_events(&mut self, events: &[EventId]) -> Result<()>;

    /// Locks and loads those of the deliveries that exist, and returns them in no particular order.
    fn lock_deliveries<'a>(
        &'a mut self,
        ids: &'a BTreeSet<DeliveryId>,
    ) -> DbFuture<'a, Vec<LockedDelivery>>;

    /// Offers the rows that have just been inserted, to a backend that can answer [`Self::lock_deliveries`] from memory.
    fn on_deliveries_inserted(&mut self, rows: Vec<DeliveryRow>);

    /// The rows must have been locked.
    fn delete_deliveries(&mut self, table: Table, ids: &[&DeliveryId]) -> Result<()>;

    /// Also deletes the older attempts that these push out of each delivery's history.
    fn insert_attempts(&mut self, rows: &[AttemptRow]) -> Result<()>;
}

pub trait OrderDriver {
    fn lock_queues(&mut self, queues: &BTreeSet<QueueId>) -> Result<()>;

    /// Returns one queue for each id, in the same order. It sees this transaction's earlier writes.
    fn load_queues<'a>(&'a mut self, queues: &'a BTreeSet<QueueId>) -> DbFuture<'a, Vec<Queue>>;

    /// Saves each queue's head, or deletes its row if the queue is unused.
    fn save_queues(&mut self, queues: &[Queue]) -> Result<()>;
}
