//! SQLite's statements for inserting events, their dedupe keys and their agents' timelines.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use super::connection::ready;
use super::driver::SqliteDriver;
use super::key_index;
use crate::model::{AgentId, EventId};
use crate::store::driver::{AgentName, InsertContext, InsertDriver, InsertLookup};
use crate::store::error::Result;
use crate::store::rules::dedupe::{DedupeIndex, Key, Original};
use crate::store::rules::gaps::{AgentRow, Timeline};
use crate::store::sql::{DbFuture, params};
use crate::store::tables::rows::{self, AGENT_COLUMNS, EventRow};
use crate::time::Timestamp;

static FIND_AGENT: LazyLock<String> =
    LazyLock::new(|| format!("SELECT {AGENT_COLUMNS} FROM agents WHERE name = ? AND source = ?"));

/// Each pair of queries is for one table that stores keys as text. The first tells whether the table has any rows, and the
/// second finds a key's event. These tables stay empty for most senders, so the second query is usually skipped.
const FIND_IN_KEY_TABLES: [(&str, &str); 2] = [
    (
        "SELECT 1 FROM other_keys LIMIT 1",
        "SELECT id, received_at, moved_id FROM other_keys CROSS JOIN events ON id = event
         WHERE key = ? AND other_keys.source = ? AND other_keys.verified = ?",
    ),
    (
        "SELECT 1 FROM evicted_keys LIMIT 1",
        "SELECT event, received_at, NULL FROM evicted_keys WHERE key = ? AND source = ? AND verified = ?",
    ),
];

/// Hands out ids from a row of `counters`, so that none is used twice even after retention has emptied
/// the table.
struct IdAllocator(&'static str);

const EVENT_IDS: IdAllocator = IdAllocator("last_event");
const AGENT_IDS: IdAllocator = IdAllocator("last_agent");

impl IdAllocator {
    fn next(&self, driver: &SqliteDriver) -> Result<i64> {
        let statement = "SELECT value FROM counters WHERE counter = ? AND name = ''";
        let last = driver
            .connection
            .query_one(statement, params![self.0], |row| row.take::<i64>())?;
        Ok(last.unwrap_or(0) + 1)
    }

    fn mark_used(&self, driver: &SqliteDriver, through: Option<i64>) -> Result<()> {
        driver.connection.execute_each(
            "INSERT INTO counters (counter, name, value) VALUES (?, '', ?)
             ON CONFLICT (counter, name) DO UPDATE SET value = excluded.value",
            through.map(|last| params![self.0, last]),
        )
    }
}

impl SqliteDriver {
    fn find_agent(&self, name: &AgentName) -> Result<Option<AgentRow>> {
        let values = params![name.name, name.source];
        self.connection
            .query_one(&FIND_AGENT, values, rows::read_agent)
    }

    fn load_agent(&mut self, name: &AgentName, now: Timestamp) -> Result<AgentRow> {
        if let Some(cached) = self.cache.agent(name) {
            debug_assert_eq!(self.find_agent(name)?.as_ref(), Some(cached));
            return Ok(cached.clone());
        }
        let agent = match self.find_agent(name)? {
            Some(agent) => agent,
            None => self.create_agent(name, now)?,
        };
        self.cache.add_agent(name, agent.clone());
        Ok(agent)
    }

    fn create_agent(&self, name: &AgentName, now: Timestamp) -> Result<AgentRow> {
        let id = AgentId(AGENT_IDS.next(self)?);
        AGENT_IDS.mark_used(self, Some(id.0))?;
        self.connection.execute_each(
            "INSERT INTO agents (id, name, source, highest, first_event, last_event, seen_at)
             VALUES (?, ?, ?, 0, 0, 0, ?)",
            [params![id, name.name, name.source, now]],
        )?;
        Ok(AgentRow {
            id,
            source: name.source.into(),
            ..AgentRow::default()
        })
    }

    /// Returns each original with the index of its key. An event whose own webhook id is the key comes first.
    fn find_originals(&self, keys: &[Key]) -> Result<Vec<(usize, Original)>> {
        let ids = keys.iter().map(|key| key.key);
        let candidates = self
            .keys
            .recent
            .candidates(&self.connection, &self.keys.filter, ids)?;
        let confirmed = self.connection.query_each(
            "SELECT id, received_at, moved_id FROM events WHERE id = ? AND webhook_id = ? AND source || coalesce('/' || tenant, '') = ? AND verified = ?",
            candidates.iter().map(|&(at, event)| params![event, keys[at].key, keys[at].source, keys[at].verified]),
            rows::read_original,
        )?;
        let confirmed = confirmed.into_iter();
        let mut originals: Vec<_> = confirmed
            .map(|(at, original)| (candidates[at].0, original))
            .collect();
        for (has_rows, find) in FIND_IN_KEY_TABLES {
            if self
                .connection
                .query_one(has_rows, [], |_| Ok(()))?
                .is_some()
            {
                let values = keys
                    .iter()
                    .map(|key| params![key.key, key.source, key.verified]);
                originals.extend(
                    self.connection
                        .query_each(find, values, rows::read_original)?,
                );
            }
        }
        Ok(originals)
    }

    fn load_context(&mut self, lookup: &InsertLookup, now: Timestamp) -> Result<InsertContext> {
        let agents = lookup.agents.iter().map(|name| self.load_agent(name, now));
        let agents = agents.collect::<Result<Vec<_>>>()?;
        let mut earlier = lookup.sequences.clone();
        earlier.retain(|&(agent, sequence)| sequence <= agents[agent].highest);
        let gaps = self.connection.query_each(
            "SELECT * FROM (SELECT agent, low, high, opened_at FROM gaps WHERE agent = ?1 AND low <= ?2
                            ORDER BY low DESC LIMIT 1) WHERE high >= ?2",
            earlier.iter().map(|&(agent, sequence)| params![agents[agent].id, sequence]),
            rows::read_gap,
        )?;
        let queues = self.connection.query_each(
            "SELECT order_key, target FROM order_heads WHERE order_key = ?",
            gaps.iter()
                .map(|(_, gap)| gap.agent)
                .collect::<BTreeSet<_>>()
                .into_iter()
                .map(|agent| params![agent]),
            rows::read_agent_queue,
        )?;
        let originals = self.find_originals(&lookup.keys)?;
        Ok(InsertContext {
            agents,
            gaps: gaps
                .into_iter()
                .map(|(at, gap)| (earlier[at].0, gap))
                .collect(),
            queues: queues.into_iter().map(|(_, queue)| queue).collect(),
            originals,
            ids: (EVENT_IDS.next(self)?..)
                .take(lookup.event_count)
                .map(EventId)
                .collect(),
        })
    }
}

impl InsertDriver for SqliteDriver {
    fn prepare_insert<'a>(
        &'a mut self,
        lookup: &'a InsertLookup,
        now: Timestamp,
    ) -> DbFuture<'a, InsertContext> {
        ready(self.load_context(lookup, now))
    }

    fn insert_events(&mut self, events: &[EventRow], index: &DedupeIndex) -> Result<()> {
        let connection = &self.connection;
        connection.insert(&rows::insert_events(events))?;
        connection.insert(&rows::insert_contents(events))?;
        self.keys.add(
            events
                .iter()
                .map(|row| (row.stored.id, &*row.stored.event.webhook_id)),
        );
        let new_keys = index.unique_keys.iter().chain(&index.other_keys);
        connection.insert(&rows::insert_keys(new_keys).on_conflict("ON CONFLICT DO NOTHING"))?;
        connection.insert(&rows::insert_keys(&index.moved_keys).on_conflict(rows::MOVE_KEY))?;
        connection.insert(&rows::insert_ready_calls(events))?;
        connection.execute_each(
            "UPDATE events SET duplicates = duplicates + ?2 WHERE id = ?1",
            index
                .duplicates
                .iter()
                .map(|(&event, &count)| params![event, count]),
        )?;
        EVENT_IDS.mark_used(self, events.last().map(|row| row.stored.id.0))
    }

    fn on_events_deleted(&mut self, newest: EventId) -> Result<()> {
        key_index::mark_deleted(&self.connection, newest)
    }

    fn save_timelines(&mut self, timelines: &[Timeline], now: Timestamp) -> Result<()> {
        for timeline in timelines {
            self.cache.update_agent(&timeline.agent);
        }
        self.connection.execute_each(
            "UPDATE agents SET highest = ?2, first_event = ?3, last_event = ?4, seen_at = ?5 WHERE id = ?1",
            timelines.iter().map(|timeline| rows::agent_values(&timeline.agent, now)),
        )?;
        self.connection.execute_each(
            "DELETE FROM gaps WHERE agent = ? AND low = ?",
            timelines
                .iter()
                .flat_map(Timeline::closed_gaps)
                .map(|gap| params![gap.agent, gap.low]),
        )?;
        self.connection.execute_each(
            "INSERT INTO gaps (agent, low, high, opened_at, source) VALUES (?, ?, ?, ?, ?)",
            timelines.iter().flat_map(rows::opened_gap_values),
        )
    }

    fn try_lock_agents<'a>(&'a mut self, agents: &'a [AgentId]) -> DbFuture<'a, Vec<AgentId>> {
        ready(Ok(agents.to_vec()))
    }
}
