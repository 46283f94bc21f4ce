//! SQLite's index of webhook ids.
//!
//! In an ordinary index, each random id would change a page of its own, and that page would cost more to write than the
//! event. So the newest ids are kept in memory, as hashes. When a generation of them is full, a sweep adds it to the table
//! `keys` in order of hash, a slice at a time, and each page that is written takes many. The same sweep deletes the keys of
//! the events that retention has removed.
//!
//! Nothing in memory can be lost, because the ids that are not in `keys` yet are read from the end of `events` at startup.
//! A hash only suggests an event, whose real id is then compared, so neither a collision nor a stale entry does harm.

use std::ops::RangeInclusive;
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use hashbrown::HashTable;
use parking_lot::Mutex;
use siphasher::sip::SipHasher13;

use super::connection::{PairStatement, SqliteConnection};
use super::key_filter::{self, KeyFilter};
use crate::model::EventId;
use crate::store::error::{Error, Result};
use crate::store::sql::{Row, params};

/// A generation is small in debug builds, so that the tests cross from one to the next.
const GENERATION: usize = if cfg!(debug_assertions) {
    1 << 7
} else {
    100_000
};
const SLICE: usize = if cfg!(debug_assertions) {
    1 << 4
} else {
    1 << 8
};
/// A sweep indexes this many keys for each new event, so it ends long before the next generation is full.
const SWEEP_PACE: usize = 4;
/// The first sweep builds the filter. It is rebuilt after this many sweeps, because a Bloom filter cannot remove a deleted key.
const SWEEPS_PER_FILTER: usize = 16;
/// After an upgrade or a restore, this many ids are sorted and indexed at once.
const CAUGHT_UP_AT_ONCE: usize = GENERATION * 8;

static FIND_HASHES: LazyLock<PairStatement> = LazyLock::new(|| {
    PairStatement::new("SELECT column1, event FROM (VALUES) CROSS JOIN keys ON hash = column2")
});
static INSERT_KEYS: LazyLock<PairStatement> = LazyLock::new(|| {
    PairStatement::new(
        "INSERT OR IGNORE INTO keys (hash, event) SELECT column1, column2 FROM (VALUES)
         WHERE column2 > (SELECT deleted_through FROM key_index) OR EXISTS (SELECT 1 FROM events WHERE id = column2)",
    )
});

type Entry = (i64, EventId);

/// The keys that may not be in the table yet. A clone keeps a generation even after its sweep has ended, so a reader that
/// takes one before its snapshot begins finds every key in one place or the other.
#[derive(Clone, Default)]
pub struct RecentKeys {
    /// It has a secret key, so that no sender can choose ids that collide.
    hasher: SipHasher13,
    newest: Arc<Mutex<HashTable<Entry>>>,
    /// It is sorted.
    being_swept: Arc<Vec<Entry>>,
}

fn remember(table: &mut HashTable<Entry>, entry: Entry) {
    let hash_of = |&(hash, _): &Entry| hash.cast_unsigned();
    table.insert_unique(hash_of(&entry), entry, hash_of);
}

/// The end of a sorted list, from the first entry with at least this hash.
fn starting_at(sorted: &[Entry], hash: i64) -> &[Entry] {
    &sorted[sorted.partition_point(|&(other, _)| other < hash)..]
}

impl RecentKeys {
    fn hash(&self, id: &str) -> i64 {
        self.hasher.hash(id.as_bytes()).cast_signed()
    }

    /// Finds the events that may have these webhook ids, by their hashes, both in memory and in `keys`. Each event comes
    /// with the index of the webhook id that it matches.
    pub fn candidates<'a>(
        &self,
        connection: &SqliteConnection,
        filter: &KeyFilter,
        ids: impl Iterator<Item = &'a str>,
    ) -> Result<Vec<(usize, EventId)>> {
        let hashes: Vec<_> = ids.map(|id| self.hash(id)).collect();
        let mut candidates = Vec::new();
        let newest = self.newest.lock();
        for (at, &hash) in hashes.iter().enumerate() {
            let has_hash = |entry: &&Entry| entry.0 == hash;
            let being_swept = starting_at(&self.being_swept, hash).iter();
            let entries = newest
                .iter_hash(hash.cast_unsigned())
                .filter(has_hash)
                .chain(being_swept.take_while(has_hash));
            candidates.extend(entries.map(|&(_, event)| (at, event)));
        }
        drop(newest);
        let wanted = hashes
            .iter()
            .enumerate()
            .filter(|&(_, &hash)| filter.may_have(hash));
        connection.query_pairs(
            &FIND_HASHES,
            wanted.map(|(at, &hash)| params![at, hash]),
            &mut |mut row| {
                candidates.push((row.take()?, row.take()?));
                Ok(())
            },
        )?;
        Ok(candidates)
    }

    pub fn find(&self, connection: &SqliteConnection, ids: &[String]) -> Result<Vec<EventId>> {
        let candidates = self.candidates(
            connection,
            &KeyFilter::default(),
            ids.iter().map(String::as_str),
        )?;
        let found = connection.query_each(
            "SELECT id FROM events WHERE id = ? AND webhook_id = ?",
            candidates
                .iter()
                .map(|&(at, event)| params![event, &ids[at]]),
            |row| row.take(),
        )?;
        Ok(found.into_iter().map(|(_, event)| event).collect())
    }
}

#[derive(Clone, Copy)]
pub struct Sweep {
    /// The newest event of the generation.
    through: EventId,
    next_hash: i64,
}

/// What a transaction has done for the index. It counts once the transaction has committed.
pub enum Step {
    Began(Sweep),
    Continued(Sweep),
    Ended,
}

/// The writer's part of the index.
#[derive(Default)]
pub struct KeyIndex {
    pub recent: RecentKeys,
    /// A copy of `recent`, for readers to clone.
    pub published: Arc<Mutex<RecentKeys>>,
    pub filter: KeyFilter,
    last_added: EventId,
    sweep: Option<Sweep>,
    ended_sweeps: usize,
    /// The number of events that have been added since the last step.
    added: usize,
}

impl KeyIndex {
    /// If the end of `events` is damaged, the index is incomplete. The store then takes no new event.
    pub fn open(connection: &SqliteConnection) -> Result<Self> {
        let mut index = Self::default();
        match index.load(connection) {
            Err(damage @ Error::Damaged(_)) => {
                // This fails if the damage was met outside a transaction.
                let _ = connection.run("ROLLBACK");
                connection.report_damage(&damage);
            }
            loaded => loaded?,
        }
        *index.published.lock() = index.recent.clone();
        Ok(index)
    }

    fn load(&mut self, connection: &SqliteConnection) -> Result<()> {
        let read = |row: &mut Row| Ok((row.take::<Bytes>()?, row.take::<EventId>()?));
        let stored =
            connection.query_one("SELECT secret, indexed_through FROM key_index", [], read)?;
        let stored = stored.and_then(|(secret, through)| Some((*secret.first_chunk()?, through)));
        let (secret, through) = stored.ok_or_else(|| Error::unexpected("index of webhook ids"))?;
        self.recent.hasher = SipHasher13::new_with_key(&secret);
        self.last_added = through;
        loop {
            let mut entries = Vec::new();
            let statement = "SELECT id, webhook_id FROM events WHERE id > $1 ORDER BY id LIMIT $2";
            connection.query_shared(
                statement,
                &params![self.last_added, CAUGHT_UP_AT_ONCE],
                &mut |mut row| {
                    let event = row.take()?;
                    entries.push((self.recent.hash(row.take()?), event));
                    Ok(())
                },
            )?;
            self.last_added = entries.last().map_or(self.last_added, |&(_, event)| event);
            if entries.len() < GENERATION * 2 {
                let mut newest = self.recent.newest.lock();
                for entry in entries {
                    remember(&mut newest, entry);
                }
                return Ok(());
            }
            entries.sort_unstable();
            connection.run("BEGIN IMMEDIATE")?;
            insert(connection, &entries)?;
            mark_indexed(connection, self.last_added)?;
            connection.run("COMMIT")?;
        }
    }

    /// The events must come in order of id.
    pub fn add<'a>(&mut self, events: impl Iterator<Item = (EventId, &'a str)>) {
        let mut newest = self.recent.newest.lock();
        for (event, webhook_id) in events {
            // An id is used again only if the transaction that used it was rolled back.
            if event <= self.last_added {
                newest.retain(|&mut (_, other)| other < event);
            }
            remember(&mut newest, (self.recent.hash(webhook_id), event));
            self.last_added = event;
            self.added += 1;
        }
    }

    /// The writer calls this before each commit. It writes only beside new events, so it needs no sync of its own, and
    /// it takes no space from a store that is too full for them.
    pub fn step(&mut self, connection: &SqliteConnection) -> Result<Option<Step>> {
        if self.added * SWEEP_PACE < SLICE {
            return Ok(None);
        }
        let count = std::mem::take(&mut self.added) * SWEEP_PACE;
        let Some(sweep) = self.sweep else {
            if self.recent.newest.lock().len() < GENERATION {
                return Ok(None);
            }
            let through = connection.query_one("SELECT max(id) FROM events", [], |row| {
                row.take::<Option<_>>()
            })?;
            return Ok(through.flatten().map(|through| {
                Step::Began(Sweep {
                    through,
                    next_hash: i64::MIN,
                })
            }));
        };
        let unswept = starting_at(&self.recent.being_swept, sweep.next_hash);
        let last_hash = unswept
            .get(count)
            .map_or(i64::MAX, |&(hash, _)| key_filter::end_of_word(hash));
        let slice = &unswept[..unswept.partition_point(|&(hash, _)| hash <= last_hash)];
        let hashes = sweep.next_hash..=last_hash;
        if self.ended_sweeps.is_multiple_of(SWEEPS_PER_FILTER) {
            self.filter.build(connection, &hashes)?;
        }
        for &(hash, _) in slice {
            self.filter.add(hash);
        }
        write_slice(connection, hashes, slice)?;
        Ok(Some(match last_hash.checked_add(1) {
            Some(next_hash) => Step::Continued(Sweep { next_hash, ..sweep }),
            None => mark_indexed(connection, sweep.through).map(|()| Step::Ended)?,
        }))
    }

    pub fn on_commit(&mut self, step: Step) {
        self.sweep = match step {
            Step::Began(sweep) => {
                let full = std::mem::take(&mut self.recent.newest);
                let mut generation: Vec<_> = full.lock().iter().copied().collect();
                generation.sort_unstable();
                self.recent.being_swept = generation.into();
                Some(sweep)
            }
            Step::Continued(sweep) => Some(sweep),
            Step::Ended => {
                self.ended_sweeps += 1;
                self.recent.being_swept = Arc::default();
                None
            }
        };
        *self.published.lock() = self.recent.clone();
        // The table that has just been freed has this size, so its memory is used again.
        let mut newest = self.recent.newest.lock();
        if newest.capacity() == 0 {
            *newest = HashTable::with_capacity(GENERATION);
        }
    }
}

fn write_slice(
    connection: &SqliteConnection,
    hashes: RangeInclusive<i64>,
    entries: &[Entry],
) -> Result<()> {
    let deleted_through =
        connection.query_one("SELECT deleted_through FROM key_index", [], |row| {
            row.take()
        })?;
    let deleted_through: EventId = deleted_through.unwrap_or_default();
    connection.execute_each(
        "DELETE FROM keys WHERE hash BETWEEN ? AND ? AND event <= ? AND NOT EXISTS (SELECT 1 FROM events WHERE id = event)",
        (deleted_through >= EventId::FIRST).then_some(params![*hashes.start(), *hashes.end(), deleted_through]),
    )?;
    insert(connection, entries)
}

fn insert(connection: &SqliteConnection, entries: &[Entry]) -> Result<()> {
    let pairs = entries.iter().map(|&(hash, event)| params![hash, event]);
    connection.query_pairs(&INSERT_KEYS, pairs, &mut |_| Ok(()))
}

fn mark_indexed(connection: &SqliteConnection, through: EventId) -> Result<()> {
    connection.execute_each(
        "UPDATE key_index SET indexed_through = ?",
        [params![through]],
    )
}

pub fn mark_deleted(connection: &SqliteConnection, newest: EventId) -> Result<()> {
    connection.execute_each(
        "UPDATE key_index SET deleted_through = max(deleted_through, ?)",
        [params![newest]],
    )
}

#[cfg(test)]
mod tests {
    use super::super::upgrade::{CURRENT_FORMAT, upgrade_to};
    use super::*;

    #[test]
    fn a_sweep_deletes_only_the_keys_of_events_that_are_gone() {
        let mut connection = SqliteConnection::in_memory();
        upgrade_to(&mut connection.inner, CURRENT_FORMAT).unwrap();
        let mut index = KeyIndex::open(&connection).unwrap();
        let kept = GENERATION as i64 * 2;
        for id in 1..=kept * 10 {
            let insert = "INSERT INTO events (id, id_bucket, source, source_kind, webhook_id, type, received_at, size, verified,
                                              backfilled, urgent, unrouted, duplicates) VALUES (?1, 0, '', '', ?1, '', 0, 0, 0, 0, 0, 0, 0)";
            connection.execute_each(insert, [params![id]]).unwrap();
            index.add([(EventId(id), &*id.to_string())].into_iter());
            // The first event stays, as a dead letter would.
            if id > kept + 1 {
                connection
                    .execute_each("DELETE FROM events WHERE id = ?", [params![id - kept]])
                    .unwrap();
                mark_deleted(&connection, EventId(id - kept)).unwrap();
            }
            if let Some(step) = index.step(&connection).unwrap() {
                index.on_commit(step);
            }
            for stored in [1, (id - kept + 1).max(1), (id - kept / 2).max(1), id] {
                let wanted = [stored.to_string()];
                let found = index.recent.candidates(
                    &connection,
                    &index.filter,
                    wanted.iter().map(String::as_str),
                );
                assert!(
                    found.unwrap().contains(&(0, EventId(stored))),
                    "{stored} of {id}"
                );
            }
        }
        assert!(index.ended_sweeps > SWEEPS_PER_FILTER);
        let keys = connection
            .query_one("SELECT count(*) FROM keys", [], |row| row.take::<i64>())
            .unwrap();
        assert!((1..kept * 2).contains(&keys.unwrap()), "{keys:?}");
        assert_eq!(
            index
                .recent
                .find(&connection, &["1".into(), "2".into()])
                .unwrap(),
            [EventId(1)]
        );
    }
}
