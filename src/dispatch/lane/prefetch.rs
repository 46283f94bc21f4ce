//! The deliveries that a lane has in memory, from when they are read until their results are recorded.
//!
//! The store still shows all of them as pending, so this is what keeps one from being sent twice at once.
//! Its size is bounded, whatever the size of the backlog.

use std::collections::{HashSet, VecDeque};

use hashbrown::HashMap;

use crate::model::{Delivery, EventId, OrderKey};
use crate::store::Limit;
use crate::targets::{BatchLimit, Connection};
use crate::time::Timestamp;

/// Each of the two queues takes no further delivery once it has this many bytes.
const MAX_READY_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    /// Waiting to be sent.
    Ready,
    Sending,
    /// An attempt has yet to be recorded.
    Completing,
    /// Finished with. It is kept until the running fetch ends, because that may have read it as pending.
    Completed,
}

struct Entry {
    stage: Phase,
    order_key: Option<OrderKey>,
    /// How many of its attempts have yet to be recorded. A delivery that is resent at once can have several.
    unrecorded: usize,
    /// The store's row has changed, so this copy must not be sent again.
    invalidated: bool,
    canceled: bool,
    /// The store may have work that fetches skipped because of this entry.
    refetch: bool,
}

#[derive(Default)]
struct Queue {
    deliveries: VecDeque<Delivery>,
    bytes: usize,
}

impl Queue {
    fn pop(&mut self) -> Option<Delivery> {
        self.deliveries
            .pop_front()
            .inspect(|delivery| self.bytes -= delivery.bytes())
    }

    /// How much a fetch may add. It is nothing until the queue is below `read_ahead`.
    fn fetch_limit(&self, read_ahead: usize) -> Limit {
        let bytes = MAX_READY_BYTES.saturating_sub(self.bytes);
        let has_space = self.deliveries.len() < read_ahead && bytes > 0;
        Limit {
            count: if has_space { read_ahead } else { 0 },
            bytes,
        }
    }
}

/// The deliveries for one request.
pub struct Group {
    pub deliveries: Vec<Delivery>,
    pub connection: Connection,
}

#[derive(Default)]
pub struct PrefetchBuffer {
    /// Groups to be resent as they are, ahead of both queues.
    resends: VecDeque<Group>,
    urgent: Queue,
    other: Queue,
    entries: HashMap<EventId, Entry>,
    /// The entry that has each order key. No other delivery with that key is taken meanwhile.
    keys: HashMap<OrderKey, EventId>,
    completed: Vec<EventId>,
    /// How many entries were canceled while they had a request that is not recorded yet.
    canceled_unrecorded: usize,
}

impl PrefetchBuffer {
    pub fn events(&self) -> HashSet<EventId> {
        self.entries.keys().copied().collect()
    }

    pub fn holds(&self, event: EventId) -> bool {
        self.entries.contains_key(&event)
    }

    pub fn has_ready(&self) -> bool {
        self.resends.len() + self.urgent.deliveries.len() + self.other.deliveries.len() > 0
    }

    /// The limits for urgent deliveries, and for the others.
    pub fn fetch_limits(&self, read_ahead: usize) -> [Limit; 2] {
        [&self.urgent, &self.other].map(|queue| queue.fetch_limit(read_ahead))
    }

    /// Whether the delivery fits, in addition to `waiting` others of `waiting_bytes` that are not added yet.
    pub fn has_space(
        &self,
        delivery: &Delivery,
        capacity: usize,
        waiting: usize,
        waiting_bytes: usize,
    ) -> bool {
        let queue = if delivery.stored.event.urgent {
            &self.urgent
        } else {
            &self.other
        };
        queue.deliveries.len() + waiting < capacity
            && queue.bytes + waiting_bytes + delivery.bytes() <= MAX_READY_BYTES
    }

    /// Adds a delivery that is due, unless it or its order key is in use. The release of the entry that
    /// uses the key causes another fetch.
    pub fn push(&mut self, delivery: Delivery) {
        let event = delivery.stored.id;
        if let Some(&other) = delivery
            .order_key
            .and_then(|key| self.keys.get(&key))
            .filter(|&&other| other != event)
        {
            // The store offers one delivery for each key, so the other one has been overtaken.
            self.invalidate(&[other]);
        }
        if self.reserve(event, delivery.order_key, Phase::Ready) {
            let queue = if delivery.stored.event.urgent {
                &mut self.urgent
            } else {
                &mut self.other
            };
            queue.bytes += delivery.bytes();
            queue.deliveries.push_back(delivery);
        }
    }

    /// Tracks a delivery that has a result without having been sent. Returns whether it was free to track.
    pub fn reserve_unsendable(&mut self, event: EventId) -> bool {
        self.reserve(event, None, Phase::Sending)
    }

    fn reserve(&mut self, event: EventId, order_key: Option<OrderKey>, stage: Phase) -> bool {
        let free = !self.holds(event) && order_key.is_none_or(|key| !self.keys.contains_key(&key));
        if free {
            self.keys.extend(order_key.map(|key| (key, event)));
            self.entries.insert(
                event,
                Entry {
                    stage,
                    order_key,
                    unrecorded: 0,
                    invalidated: false,
                    canceled: false,
                    refetch: false,
                },
            );
        }
        free
    }

    /// Whether the next request would be as full as it can be.
    pub fn fills(&self, limit: BatchLimit) -> bool {
        !self.resends.is_empty()
            || self.urgent.deliveries.len() + self.other.deliveries.len() >= limit.count
            || self.urgent.bytes + self.other.bytes >= limit.bytes
    }

    fn first_of_each_queue(&self) -> impl Iterator<Item = &Delivery> {
        [&self.urgent, &self.other]
            .into_iter()
            .filter_map(|queue| queue.deliveries.front())
    }

    /// When the deliveries that are next to be sent became due.
    pub fn due_since(&self) -> Option<Timestamp> {
        let due_at =
            |delivery: &Delivery| Some(delivery.queued_at()).max(delivery.backoff.retry_at);
        self.first_of_each_queue().filter_map(due_at).min()
    }

    /// Takes the deliveries for the next request.
    pub fn take_group(&mut self, limit: BatchLimit) -> Group {
        let group = self.resends.pop_front().unwrap_or_else(|| {
            let mut deliveries = Vec::with_capacity(1);
            // A request has a bracket or a comma on each side of each body.
            let mut bytes = 1;
            while deliveries.len() < limit.count {
                let Some(length) = self.first_of_each_queue().next().map(Delivery::bytes) else {
                    break;
                };
                bytes += length + 1;
                if bytes > limit.bytes && !deliveries.is_empty() {
                    break;
                }
                deliveries.extend(self.urgent.pop().or_else(|| self.other.pop()));
            }
            Group {
                deliveries,
                connection: Connection::Any,
            }
        });
        for delivery in &group.deliveries {
            self.update(delivery.stored.id, |entry| entry.stage = Phase::Sending);
        }
        group
    }

    /// Makes deliveries that were being sent ready again, ahead of all others.
    pub fn resend(&mut self, mut group: Group) {
        group.deliveries.retain(|delivery| {
            let event = delivery.stored.id;
            let valid = self
                .entries
                .get(&event)
                .is_some_and(|entry| !entry.invalidated);
            match valid {
                true => self.update(event, |entry| entry.stage = Phase::Ready),
                false => self.release(event, true),
            }
            valid
        });
        if !group.deliveries.is_empty() {
            self.resends.push_front(group);
        }
    }

    pub fn on_attempt_queued(&mut self, event: EventId) {
        self.update(event, |entry| entry.unrecorded += 1);
    }

    pub fn on_attempt_recorded(&mut self, event: EventId) {
        self.update(event, |entry| entry.unrecorded -= 1);
    }

    /// Stops sending a delivery. Its entry stays until all its attempts are recorded.
    pub fn release(&mut self, event: EventId, still_pending: bool) {
        self.update(event, |entry| {
            entry.stage = Phase::Completing;
            entry.refetch |= still_pending;
        });
    }

    fn update(&mut self, event: EventId, change: impl FnOnce(&mut Entry)) {
        let Some(entry) = self.entries.get_mut(&event) else {
            return;
        };
        change(entry);
        if entry.stage == Phase::Completing && entry.unrecorded == 0 {
            entry.stage = Phase::Completed;
            self.canceled_unrecorded -= usize::from(std::mem::take(&mut entry.canceled));
            self.completed.push(event);
        }
    }

    /// Forgets the completed entries, which is safe only while no fetch is running. Returns whether the store
    /// may now have work that earlier fetches skipped.
    pub fn remove_completed(&mut self) -> bool {
        let mut refetch = false;
        for entry in self
            .completed
            .drain(..)
            .filter_map(|event| self.entries.remove(&event))
        {
            refetch |= entry.refetch || entry.invalidated;
            if let Some(key) = entry.order_key {
                self.keys.remove(&key);
            }
        }
        refetch
    }

    /// Drops the unsent copies of these deliveries, and keeps those that are in flight from being resent.
    pub fn invalidate(&mut self, events: &[EventId]) {
        let mut any_ready = false;
        for event in events {
            if let Some(entry) = self.entries.get_mut(event) {
                entry.invalidated = true;
                any_ready |= entry.stage == Phase::Ready;
            }
        }
        if any_ready {
            self.discard_unsent_where(|entry| entry.invalidated);
        }
    }

    pub fn invalidate_all(&mut self) {
        self.entries
            .values_mut()
            .for_each(|entry| entry.invalidated = true);
        self.discard_unsent();
    }

    /// Leaves every delivery that has not been sent to a later fetch.
    pub fn discard_unsent(&mut self) {
        self.discard_unsent_where(|_| true);
    }

    fn discard_unsent_where(&mut self, condition: impl Fn(&Entry) -> bool) {
        let mut discarded = Vec::new();
        let mut keep = |delivery: &Delivery| {
            let discard = self.entries.get(&delivery.stored.id).is_none_or(&condition);
            discarded.extend(discard.then_some(delivery.stored.id));
            !discard
        };
        for queue in [&mut self.urgent, &mut self.other] {
            queue.deliveries.retain(&mut keep);
            queue.bytes = queue.deliveries.iter().map(Delivery::bytes).sum();
        }
        self.resends.retain_mut(|group| {
            group.deliveries.retain(&mut keep);
            !group.deliveries.is_empty()
        });
        for event in discarded {
            self.release(event, true);
        }
    }

    pub fn mark_canceled(&mut self, events: &[EventId]) {
        for event in events {
            if let Some(entry) = self
                .entries
                .get_mut(event)
                .filter(|entry| entry.stage != Phase::Completed && !entry.canceled)
            {
                entry.canceled = true;
                self.canceled_unrecorded += 1;
            }
        }
    }

    /// Whether a delivery that was canceled has a request whose result is not recorded yet.
    pub fn has_canceled_unrecorded(&self) -> bool {
        self.canceled_unrecorded > 0
    }
}
