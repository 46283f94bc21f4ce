//! Stores a batch of new events.
//!
//! An event, its dedupe keys and its deliveries are written in one transaction. Two copies of an event
//! therefore cannot both be stored, and a write that fails leaves no key that would reject the retry.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::replies;
use crate::model::{
    Delivery, DeliveryState, Destination, Event, EventId, NewEvent, Sameness, StoredEvent,
    encoded_body, request_line,
};
use crate::store::agents::{missed_calls, timelines};
use crate::store::codec::Encoded;
use crate::store::driver::{AgentName, Growth, InsertLookup};
use crate::store::error::{Error, Result};
use crate::store::insert_queue::Inserted;
use crate::store::rules::counters;
use crate::store::rules::dedupe::{self, DedupeIndex, Key, Original, Position};
use crate::store::rules::delivery::{AttemptRow, DeliveryRow, EventSummary, QueueId};
use crate::store::rules::gaps::Timeline;
use crate::store::tables::events;
use crate::store::tables::rows::EventRow;
use crate::store::transaction::{Barrier, Txn};

/// Returns one result for each event, in the same order.
pub async fn insert(txn: &mut Txn<'_>, events: &[&NewEvent]) -> Result<Vec<Inserted>> {
    if events.is_empty() {
        return Ok(Vec::new());
    }
    let mut renamed = Vec::new();
    let (mut batch, events, mut results) = judge(txn, events, &mut renamed).await?;
    let live = std::mem::take(&mut batch.live);
    batch.save(txn, Barrier::Keep).await?;
    replies::lease_all(txn, live, &mut results).await?;
    missed_calls::on_inserted(txn, &events, &results)?;
    keep_differing_duplicates(txn, &events, &results).await?;
    Ok(results)
}

/// Which of the events [`insert`] would accept.
pub async fn find_new(txn: &mut Txn<'_>, events: &[&NewEvent]) -> Result<Vec<bool>> {
    let mut discarded = Txn::new(txn.db, txn.now);
    let (_, _, results) = judge(&mut discarded, events, &mut Vec::new()).await?;
    Ok(results.iter().map(|result| !result.duplicate).collect())
}

/// Tells the new events from the duplicates, and gathers the rows to write. It returns the events as they are to be stored,
/// because one that reuses an id gets another. `renamed` owns those.
async fn judge<'a>(
    txn: &mut Txn<'_>,
    received: &[&'a NewEvent],
    renamed: &'a mut Vec<(usize, NewEvent)>,
) -> Result<(InsertBatch<'a>, Vec<&'a NewEvent>, Vec<Inserted>)> {
    let mut batch = InsertBatch::load(txn, received).await?;
    *renamed = batch.rename_reused_ids(txn, received).await?;
    let mut events = received.to_vec();
    if !renamed.is_empty() {
        for (at, event) in renamed {
            events[*at] = event;
        }
        let reloaded = InsertBatch::load(txn, &events).await?;
        reloaded.check_no_new_originals(&batch, received)?;
        batch = reloaded;
    }
    let results = events
        .iter()
        .map(|event| batch.add(txn, event))
        .collect::<Result<_>>()?;
    Ok((batch, events, results))
}

/// Stores the duplicates whose bodies differ from their originals', in case one is really a new event.
async fn keep_differing_duplicates(
    txn: &mut Txn<'_>,
    events: &[&NewEvent],
    results: &[Inserted],
) -> Result<()> {
    // Backfill's copy is the relay's own rendering of an event, which stays in Omnara's API.
    let is_candidate =
        |(new, result): &(&&NewEvent, &Inserted)| result.duplicate && !new.event.backfilled;
    let duplicates: Vec<_> = events.iter().zip(results).filter(is_candidate).collect();
    let bodies: Vec<_> = duplicates
        .iter()
        .map(|(new, original)| (original.id, &*new.event))
        .collect();
    let same = events::have_bodies(txn.sql(), &bodies).await?;
    let differing = duplicates.iter().zip(same).filter(|(_, same)| !same);
    let (copies, originals): (Vec<_>, Vec<_>) = differing
        .map(|((new, original), _)| {
            (
                dedupe::to_keep(new, &original.public_id),
                &original.public_id,
            )
        })
        .unzip();
    if copies.is_empty() {
        return Ok(());
    }
    let mut batch = InsertBatch::load(txn, &copies.iter().collect::<Vec<_>>()).await?;
    for (copy, original) in copies.iter().zip(originals) {
        if batch.index.original_by_key(copy, txn.now).is_none() {
            let timeline = batch.timeline_index(&copy.event);
            batch.add_original(txn, copy, timeline)?.duplicate_of = Some(original.clone());
        }
    }
    batch.save(txn, Barrier::Keep).await
}

/// The rows that a batch will write, and what is needed to tell its new events from its duplicates.
pub struct InsertBatch<'a> {
    pub index: DedupeIndex<'a>,
    pub events: Vec<EventRow>,
    pub deliveries: Vec<DeliveryRow>,
    pub attempts: Vec<AttemptRow>,
    /// Sorted, and in the same order as `timelines`.
    agents: Vec<AgentName<'a>>,
    timelines: Vec<Timeline>,
    /// The queues of agents with a gap that this batch fills. Their heads may have less to wait for.
    unblocked: Vec<QueueId>,
    ids: std::vec::IntoIter<EventId>,
    live: Vec<replies::Wanted>,
}

fn agent_name(event: &Event) -> Option<AgentName<'_>> {
    let name = event.agent.as_deref()?;
    Some(AgentName {
        name,
        source: &event.source,
    })
}

impl<'a> InsertBatch<'a> {
    pub async fn load(txn: &mut Txn<'_>, events: &[&'a NewEvent]) -> Result<Self> {
        let lookup = Self::lookup(events);
        let context = txn.db.prepare_insert(&lookup, txn.now).await?;
        let mut batch = Self {
            index: DedupeIndex::default(),
            events: Vec::with_capacity(events.len()),
            deliveries: Vec::with_capacity(events.len()),
            attempts: Vec::new(),
            agents: lookup.agents,
            timelines: context.agents.into_iter().map(Timeline::new).collect(),
            unblocked: context.queues,
            ids: context.ids.into_iter(),
            live: Vec::new(),
        };
        if batch.timelines.len() != batch.agents.len() {
            return Err(Error::unexpected("number of agents"));
        }
        for (agent, gap) in context.gaps {
            batch.timelines[agent].load_gap(gap);
        }
        batch.index.keys.reserve(events.len());
        batch.index.positions.reserve(lookup.sequences.len());
        for (key, original) in context.originals {
            batch.index.keys.entry(lookup.keys[key]).or_insert(original);
        }
        // The usual batch has only sequences that are new, and so needs no second lookup.
        let is_new =
            |&(agent, sequence): &(usize, i64)| batch.timelines[agent].is_missing(sequence);
        if !lookup.sequences.iter().all(is_new) {
            batch.load_positions(txn, events).await?;
        }
        Ok(batch)
    }

    fn lookup(events: &[&'a NewEvent]) -> InsertLookup<'a> {
        let agents: BTreeSet<_> = events
            .iter()
            .filter_map(|new| agent_name(&new.event))
            .collect();
        let agents: Vec<_> = agents.into_iter().collect();
        let sequence = |new: &&NewEvent| {
            let agent = agents.binary_search(&agent_name(&new.event)?).ok()?;
            Some((agent, new.event.sequence?))
        };
        let subject =
            |new: &&'a NewEvent| Some(Key::new(&new.event, &new.keys.latest.as_ref()?.subject));
        InsertLookup {
            subjects: events.iter().filter_map(subject).collect(),
            sequences: events.iter().filter_map(sequence).collect(),
            keys: events.iter().flat_map(|new| Key::to_look_up(new)).collect(),
            event_count: events.len(),
            agents,
        }
    }

    /// Fails with a conflict if another transaction has stored one of these events' webhook ids since the `earlier`
    /// lookup, which can happen on PostgreSQL. Bodies were compared only with the originals that `earlier` found, so a
    /// new original could make a distinct event count as a duplicate.
    fn check_no_new_originals(&self, earlier: &Self, events: &[&'a NewEvent]) -> Result<()> {
        for new in events {
            let key = Key::webhook_id(&new.event);
            let [before, now] = [earlier, self].map(|batch| Some(batch.index.keys.get(&key)?.id));
            if now.is_some() && now != before {
                return Err(Error::Conflict(
                    "another transaction stored the same webhook id".into(),
                ));
            }
        }
        Ok(())
    }

    fn timeline_index(&self, event: &Event) -> Option<usize> {
        self.agents.binary_search(&agent_name(event)?).ok()
    }

    /// Looks for originals by position, but only for sequences that have arrived before and whose events no
    /// key has identified.
    async fn load_positions(&mut self, txn: &mut Txn<'_>, events: &[&'a NewEvent]) -> Result<()> {
        let mut wanted = Vec::new();
        for new in events {
            let timeline = self
                .timeline_index(&new.event)
                .map(|at| &self.timelines[at]);
            if let Some((timeline, position)) = timeline.zip(Position::of(&new.event, timeline))
                && !timeline.is_missing(position.sequence)
                && self.index.original_by_key(new, txn.now).is_none()
            {
                wanted.push((&timeline.agent, position));
            }
        }
        for (at, original) in timelines::events_at(txn.sql(), &wanted).await? {
            self.index.positions.insert(wanted[at].1, original);
        }
        Ok(())
    }

    /// Finds the events that reuse a webhook id, but are not retries of the event that has it.
    /// Returns the index of each, with a copy that has an id of its own.
    async fn rename_reused_ids(
        &self,
        txn: &mut Txn<'_>,
        events: &[&NewEvent],
    ) -> Result<Vec<(usize, NewEvent)>> {
        let trusts_id = |new: &NewEvent| new.keys.sameness == Sameness::Id;
        if events.iter().all(|new| trusts_id(new)) {
            return Ok(Vec::new());
        }
        let mut distinct = Vec::new();
        let mut known = Vec::new();
        let mut first_in_batch = HashMap::new();
        for (at, &new) in events.iter().enumerate() {
            let key = Key::webhook_id(&new.event);
            let first = *first_in_batch.entry(key).or_insert(&new.event);
            if trusts_id(new) {
                continue;
            }
            if let Some(original) = self.index.keys.get(&key) {
                known.push((at, original.id));
                continue;
            }
            if !Arc::ptr_eq(first, &new.event)
                && (new.keys.sameness == Sameness::Body
                    && request_line(&first.headers) != request_line(&new.event.headers)
                    || first.body != new.event.body
                        && !dedupe::is_retry_of(new, first.encoded_body()))
            {
                distinct.push(at);
            }
        }
        let bodies: Vec<_> = known
            .iter()
            .map(|&(at, id)| (id, &*events[at].event))
            .collect();
        let same = events::have_bodies(txn.sql(), &bodies).await?;
        for ((at, id), _) in known.into_iter().zip(same).filter(|(_, same)| !same) {
            let original = match events[at].keys.sameness {
                Sameness::Body => None,
                _ => events::contents(txn.sql(), &[id]).await?.remove(&id),
            };
            if !original.is_some_and(|(headers, body)| {
                dedupe::is_retry_of(events[at], encoded_body(&headers, &body))
            }) {
                distinct.push(at);
            }
        }
        Ok(distinct
            .into_iter()
            .map(|at| (at, dedupe::with_own_id(events[at])))
            .collect())
    }

    /// Decides whether the event is a duplicate, and adds its rows to the batch if it is not.
    pub fn add(&mut self, txn: &mut Txn, new: &'a NewEvent) -> Result<Inserted> {
        let event = &new.event;
        let timeline = self.timeline_index(event);
        let position = Position::of(event, timeline.map(|at| &self.timelines[at]));
        if let Some(original) = self.index.record_duplicate(new, position, txn.now) {
            txn.counters.add(counters::DUPLICATES, &event.source, 1);
            return Ok(Inserted {
                id: original.id,
                public_id: original.public_id(),
                duplicate: true,
                live: None,
            });
        }
        let stored = &self.add_original(txn, new, timeline)?.stored;
        Ok(Inserted {
            id: stored.id,
            public_id: stored.public_id.clone(),
            duplicate: false,
            live: None,
        })
    }

    fn add_original(
        &mut self,
        txn: &mut Txn,
        new: &'a NewEvent,
        timeline_index: Option<usize>,
    ) -> Result<&mut EventRow> {
        let event = &new.event;
        let timeline = timeline_index.map(|at| &mut self.timelines[at]);
        let position = Position::of(event, timeline.as_deref());
        let id = self
            .ids
            .next()
            .ok_or_else(|| Error::unexpected("number of ids"))?;
        let original = Original {
            id,
            received_at: txn.now,
            moved_id: None,
        };
        self.index.record_original(new, position, &original);
        let agent = timeline.map(|timeline| {
            timeline.add_event(id);
            if let Some(sequence) = event.sequence {
                timeline.mark_received(sequence, sequence, txn.now);
            }
            timeline.agent.id
        });
        let row = EventRow {
            stored: Arc::new(StoredEvent {
                id,
                public_id: original.public_id(),
                received_at: txn.now,
                superseded_at: self.index.superseded_at(new),
                series_began_at: self.index.join_series(new, &original),
                event: event.clone(),
            }),
            body: Encoded::from_parts(&event.body, new.compressed_body.as_ref()),
            encrypted_headers: None,
            agent,
            unrouted: new.destinations.is_empty(),
            duplicates: 0,
            duplicate_of: None,
            imported: false,
            ready_call: new.keys.ready_call.clone(),
        };
        self.add_deliveries(txn, &row, &new.destinations);
        Ok(self.events.push_mut(row))
    }

    fn add_deliveries(&mut self, txn: &mut Txn, event: &EventRow, destinations: &[Destination]) {
        for destination in destinations {
            let mut row = DeliveryRow::new(&summary(event), destination);
            if let Some(error) = &destination.filter_error {
                self.attempts
                    .push(row.fail_filter(error, destination.answers_call, txn.now));
            }
            if let Some(live) = destination.live {
                self.live.push(replies::Wanted {
                    stored: event.stored.clone(),
                    target: destination.target.clone(),
                    lease: live.lease,
                });
            } else if row.state == DeliveryState::Ready {
                let delivery = Delivery {
                    order_rule: row.order_rule,
                    ..Delivery::new(event.stored.clone())
                };
                txn.notifications
                    .to(&destination.target)
                    .enqueued
                    .push(delivery);
            } else if row.order_key.is_some() {
                txn.queued_events
                    .insert(event.stored.id, event.stored.clone());
            }
            self.deliveries.push(row);
        }
    }

    pub async fn save(mut self, txn: &mut Txn<'_>, barrier: Barrier) -> Result<()> {
        if txn.keyring.current().is_some() {
            self.events
                .iter_mut()
                .try_for_each(|row| row.encrypt(&txn.keyring))?;
        }
        txn.db.reserve(Growth {
            body_bytes: self.events.iter().map(|row| row.body.bytes.len()).sum(),
            events: self.events.len(),
            rows: self.deliveries.len()
                + self.index.unique_keys.len()
                + self.index.other_keys.len()
                + self.index.moved_keys.len(),
        })?;
        for row in &self.events {
            let event = &row.stored.event;
            txn.counters.count_event(&event.source, event.body.len(), 1);
            let is_duplicate = row.duplicate_of.is_some();
            if row.unrouted {
                txn.counters.count_unrouted(&event.source, is_duplicate, 1);
            }
            if !is_duplicate {
                txn.counters.add(counters::ACCEPTED, &event.source, 1);
                txn.tally.add_event(&row.stored);
            }
            if event.backfilled {
                txn.counters.add(counters::BACKFILLED, &event.source, 1);
            }
        }
        txn.lock_queues(
            self.deliveries
                .iter()
                .filter_map(DeliveryRow::queue)
                .chain(self.unblocked),
        )?;
        txn.db.insert_events(&self.events, &self.index)?;
        txn.save_timelines(&self.timelines)?;
        txn.insert_deliveries(self.deliveries)?;
        txn.insert_attempts(&self.attempts)?;
        txn.advance_queues(barrier).await
    }
}

pub fn summary(row: &EventRow) -> EventSummary {
    EventSummary {
        id: row.stored.id,
        size: row.stored.event.body.len(),
        urgent: row.stored.event.urgent,
        agent: row.agent,
        sequence: row.stored.event.sequence,
    }
}
