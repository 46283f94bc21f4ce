//! Takes events in. An event, its dedupe keys and its deliveries are one transaction, so two copies
//! cannot race and a failed write leaves no mark.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::enqueue::{self, Entry};
use super::era::era;
use super::sql::{Row, Sql, params};
use super::tally::{self, Numbers};
use super::timeline::Agents;
use super::writer::Txn;
use super::{Error, Result, Store, order};
use crate::clock::Millis;
use crate::event::{Arrival, Delivery, Event, Stored, event_id};

#[derive(Clone, Debug)]
pub struct Accepted {
    /// For a duplicate, the original's.
    pub id: String,
    pub duplicate: bool,
    pub(super) number: i64,
    received_at: Millis,
}

impl Store {
    /// Returns once all are durable, duplicates too. On an error none was acknowledged.
    pub async fn accept(&self, arrivals: Vec<Arrival>) -> Result<Vec<Accepted>> {
        self.0.writer.accept(arrivals).await
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Key<'a> {
    WebhookId(&'a str),
    Position(i64, i64, &'a str),
    Named(&'a str),
}

/// The events that hold the keys which this batch mentions. Keys are scoped to a source, and an
/// unverified event's are apart from the rest.
#[derive(Default)]
struct Holders<'a>(HashMap<(&'a str, bool, Key<'a>), Accepted>);

impl<'a> Holders<'a> {
    fn load(sql: &mut Sql, arrivals: &[&'a Arrival]) -> Result<Self> {
        let mut holders = Self(HashMap::with_capacity(arrivals.len() * 2));
        let by_id = sql.all_each(
            "SELECT id, received_at, moved_id FROM events WHERE webhook_id = ?1 AND source = ?2 AND verified = ?3
             UNION ALL
             SELECT id, received_at, moved_id FROM keys JOIN events ON id = event
             WHERE key = ?1 AND keys.source = ?2 AND keys.verified = ?3",
            arrivals.iter().map(|Arrival { event, .. }| params![&event.webhook_id, &event.source, event.verified]),
            original,
        )?;
        for (at, holder) in by_id {
            holders.set(&arrivals[at].event, Key::WebhookId(&arrivals[at].event.webhook_id), &holder);
        }
        let named = Vec::from_iter(arrivals.iter().flat_map(|Arrival { event, keys, .. }| {
            [&keys.unique, &keys.superseded_by].into_iter().flatten().map(move |key| (event, key))
        }));
        let by_name = sql.all_each(
            "SELECT id, received_at, moved_id FROM keys JOIN events ON id = event
             WHERE key = ?1 AND keys.source = ?2 AND keys.verified = ?3",
            named.iter().map(|&(event, key)| params![key, &event.source, event.verified]),
            original,
        )?;
        for (at, holder) in by_name {
            holders.set(named[at].0, Key::Named(named[at].1), &holder);
        }
        Ok(holders)
    }

    fn get(&self, event: &'a Event, key: Option<Key<'a>>) -> Option<Accepted> {
        self.0.get(&(&*event.source, event.verified, key?)).cloned()
    }

    fn set(&mut self, event: &'a Event, key: Key<'a>, holder: &Accepted) {
        let holder = || Accepted { duplicate: true, ..holder.clone() };
        self.0.entry((&event.source, event.verified, key)).or_insert_with(holder);
    }
}

fn original(row: &mut Row) -> Result<Accepted> {
    let (number, received_at, moved_id) = (row.take()?, row.take()?, row.take::<Option<String>>()?);
    let id = moved_id.unwrap_or_else(|| event_id(number, received_at));
    Ok(Accepted { id, duplicate: true, number, received_at })
}

/// One batch, as it is sorted into new events and duplicates.
struct Sorting<'a> {
    holders: Holders<'a>,
    agents: Agents<'a>,
    numbers: Numbers,
    /// Each new event, with its agent's number.
    fresh: Vec<(&'a Arrival, Arc<Stored>, Option<i64>)>,
    /// Rows for `keys`. A webhook id holds no line feed and a named key always does, so they cannot meet.
    keys: Vec<(&'a Event, &'a str, i64)>,
    copies: BTreeMap<i64, i64>,
    /// Agents with a gap that has shrunk, so that an ordered target may have less to wait for.
    filled: Vec<i64>,
}

pub fn accept(txn: &mut Txn, arrivals: &[&Arrival]) -> Result<Vec<Accepted>> {
    let names =
        arrivals.iter().filter_map(|Arrival { event, .. }| Some((&event.source, event.agent.as_deref()?)));
    let mut sorting = Sorting {
        holders: Holders::load(&mut txn.sql, arrivals)?,
        agents: Agents::load(&mut txn.sql, names)?,
        numbers: Numbers::for_events(),
        fresh: Vec::with_capacity(arrivals.len()),
        keys: Vec::new(),
        copies: BTreeMap::new(),
        filled: Vec::new(),
    };
    let mut accepted = Vec::with_capacity(arrivals.len());
    for arrival in arrivals {
        accepted.push(match sorting.original_of(&mut txn.sql, arrival)? {
            Some(original) => sorting.count_copy(txn, arrival, original),
            None => sorting.add(txn, arrival)?,
        });
    }
    sorting.save(txn)?;
    Ok(accepted)
}

impl<'a> Sorting<'a> {
    fn original_of(&mut self, sql: &mut Sql, arrival: &'a Arrival) -> Result<Option<Accepted>> {
        let Arrival { event, keys, .. } = arrival;
        let known = self.holders.get(event, Some(Key::WebhookId(&event.webhook_id)));
        let known = known.or_else(|| self.holders.get(event, keys.unique.as_deref().map(Key::Named)));
        let (None, Some(name), Some(sequence)) = (&known, &event.agent, event.sequence) else {
            return Ok(known);
        };
        let agent = self.agents.get(&event.source, name)?;
        if agent.lacks(sql, sequence)? {
            return Ok(None);
        }
        if let Some(known) =
            self.holders.get(event, Some(Key::Position(agent.id, sequence, &event.event_type)))
        {
            return Ok(Some(known));
        }
        let Some(number) = agent.event_at(sql, sequence, &event.event_type)? else { return Ok(None) };
        let found = sql.one(
            "SELECT id, received_at, moved_id FROM events WHERE id = ?1",
            &params![number],
            original,
        )?;
        found.ok_or_else(|| Error::unexpected("index entry")).map(Some)
    }

    fn count_copy(
        &mut self,
        txn: &mut Txn,
        Arrival { event, .. }: &'a Arrival,
        original: Accepted,
    ) -> Accepted {
        // Omnara may send this id again with other bytes, and it must still be known.
        let id = Key::WebhookId(&event.webhook_id);
        if self.holders.get(event, Some(id)).is_none() {
            self.holders.set(event, id, &original);
            self.keys.push((event, &event.webhook_id, original.number));
        }
        *self.copies.entry(original.number).or_default() += 1;
        txn.tallies.add(tally::DUPLICATES, &event.source, 1);
        original
    }

    fn add(&mut self, txn: &mut Txn, arrival: &'a Arrival) -> Result<Accepted> {
        let (Arrival { event, keys, .. }, number) = (arrival, self.numbers.next(&mut txn.sql)?);
        let accepted =
            Accepted { id: event_id(number, txn.now), duplicate: false, number, received_at: txn.now };
        self.holders.set(event, Key::WebhookId(&event.webhook_id), &accepted);
        for key in [&keys.unique, &keys.also].into_iter().flatten() {
            self.holders.set(event, Key::Named(key), &accepted);
            self.keys.push((event, key, number));
        }
        let mut agent = event.agent.as_ref().map(|name| self.agents.get(&event.source, name)).transpose()?;
        if let Some(agent) = &mut agent {
            agent.has_event(number);
            if let Some(sequence) = event.sequence {
                self.holders.set(event, Key::Position(agent.id, sequence, &event.event_type), &accepted);
                self.filled.extend(agent.reached(txn, sequence, sequence)?.then_some(agent.id));
            }
        }
        let successor = self.holders.get(event, keys.superseded_by.as_deref().map(Key::Named));
        let stored = Stored {
            number,
            id: accepted.id.clone(),
            received_at: txn.now,
            superseded_at: successor.map(|successor| successor.received_at),
            event: event.clone(),
        };
        self.fresh.push((arrival, Arc::new(stored), agent.map(|agent| agent.id)));
        txn.tallies.add(tally::ACCEPTED, &event.source, 1);
        txn.tallies.add(tally::STORED, &event.source, 1);
        if event.backfilled {
            txn.tallies.add(tally::BACKFILLED, &event.source, 1);
        }
        if arrival.destinations.is_empty() {
            txn.tallies.add(tally::UNROUTED, &event.source, 1);
        }
        Ok(accepted)
    }

    fn save(self, txn: &mut Txn) -> Result<()> {
        self.save_events(&mut txn.sql)?;
        self.numbers.save(&mut txn.sql)?;
        self.agents.save(txn)?;

        let mut entries = Vec::with_capacity(self.fresh.len());
        for (arrival, stored, agent) in &self.fresh {
            for destination in &arrival.destinations {
                let (size, urgent, position) =
                    (stored.event.body.len(), stored.event.urgent, stored.event.sequence);
                let entry =
                    Entry { event: stored.number, destination, size, urgent, position: agent.zip(position) };
                if entry.is_due() {
                    txn.outbox.to(&destination.target).offers.push(Delivery::fresh(stored.clone()));
                }
                entries.push(entry);
            }
        }
        let ordered = enqueue::enqueue(txn, &entries, 0)?;
        order::advance(txn, ordered.into_iter().chain(self.filled))
    }

    fn save_events(&self, sql: &mut Sql) -> Result<()> {
        sql.execute_each(
            "INSERT INTO events (id, era, source, source_kind, webhook_id, type, agent, sequence, received_at, size,
                                 verified, backfilled, urgent, unrouted, superseded_at, duplicates)
             VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13, ?14, ?15, 0)",
            self.fresh.iter().map(|(Arrival { event, destinations, .. }, stored, agent)| {
                params![
                    stored.number,
                    era(stored.number),
                    &event.source,
                    &event.source_kind,
                    &event.webhook_id,
                    &event.event_type,
                    *agent,
                    event.sequence,
                    stored.received_at,
                    event.body.len(),
                    event.verified,
                    event.backfilled,
                    event.urgent,
                    destinations.is_empty(),
                    stored.superseded_at,
                ]
            }),
        )?;
        sql.execute_each(
            "INSERT INTO bodies (event, headers, body) VALUES (?1, ?2, ?3)",
            self.fresh.iter().map(|(_, it, _)| params![it.number, &it.event.headers, &it.event.body]),
        )?;
        sql.execute_each(
            INSERT_KEY,
            self.keys.iter().map(|&(event, key, number)| params![key, &event.source, event.verified, number]),
        )?;
        sql.execute_each(
            INSERT_READY_CALL,
            self.fresh.iter().filter_map(|(arrival, stored, _)| {
                Some(params![&stored.event.source, arrival.keys.ready_call.as_ref()?, stored.received_at])
            }),
        )?;
        sql.execute_each(
            "UPDATE events SET duplicates = duplicates + ?2 WHERE id = ?1",
            self.copies.iter().map(|(&number, &copies)| params![number, copies]),
        )?;
        Ok(())
    }
}

pub const INSERT_KEY: &str =
    "INSERT INTO keys (key, source, verified, event) VALUES (?1, ?2, ?3, ?4) ON CONFLICT DO NOTHING";
pub const INSERT_READY_CALL: &str =
    "INSERT INTO ready_calls (source, id, seen_at) VALUES (?1, ?2, ?3) ON CONFLICT DO NOTHING";
