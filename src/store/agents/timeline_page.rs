//! Reads one page of an agent's timeline, for the dashboard.

use futures_util::FutureExt;

use super::handle::Agents;
use super::id_buckets::IdBuckets;
use crate::model::{AgentId, EventId, TIMELINE_TYPES, TOOL_CALL_UPDATE};
use crate::store::error::Result;
use crate::store::rules::gaps::{AgentRow, GapRow};
use crate::store::sql::{Row, Sql, Value, id_list, params, placeholder_list};
use crate::store::tables::events::{self, EventRecord, History};
use crate::store::tables::rows::{self, AGENT_COLUMNS, GAP_COLUMNS, id_bucket};

const BUCKETS_AT_ONCE: usize = 128;
/// Tool-call updates have no sequence, so a page takes those that arrived around its oldest and its newest event.
const UPDATES_BEFORE: usize = 200;
const UPDATES_AFTER: usize = 1000;
const MAX_GAPS: usize = 1000;
const KEYS_AT_ONCE: usize = 500;

/// Locates a page by a sequence that is next to it, but not on it.
#[derive(Clone, Copy)]
pub enum Side {
    Before(i64),
    After(i64),
}

pub struct TimelineQuery {
    pub agent: String,
    /// If this is `None`, the source that heard from the agent last is used.
    pub source: Option<String>,
    pub side: Side,
    pub limit: usize,
}

#[derive(Default)]
pub struct TimelinePage {
    pub source: String,
    /// The other sources that have heard from an agent with this id.
    pub other_sources: Vec<String>,
    /// The highest sequence that has arrived.
    pub highest: i64,
    /// In order of sequence.
    pub events: Vec<EventRecord>,
    /// There are more events in the direction that the page was read in.
    pub more: bool,
    /// The gaps between `events`, and the one that starts directly after the last of them, in order.
    pub gaps: Vec<GapRow>,
    /// Verified tool-call updates, in order of receipt.
    pub updates: Vec<EventId>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Entry {
    sequence: i64,
    event: EventId,
}

pub async fn timeline_page(sql: &mut Sql, query: &TimelineQuery) -> Result<Option<TimelinePage>> {
    let statement =
        format!("SELECT {AGENT_COLUMNS} FROM agents WHERE name = $1 ORDER BY last_event DESC");
    let known = sql
        .all(&statement, &params![&query.agent], rows::read_agent)
        .await?;
    let is_wanted = |agent: &&AgentRow| {
        query
            .source
            .as_ref()
            .is_none_or(|source| **source == *agent.source)
    };
    let Some(agent) = known.iter().find(is_wanted) else {
        return Ok(None);
    };
    let buckets = IdBuckets::between(agent.first_event, agent.last_event)
        .all(sql)
        .await?;

    // Events of different types can share a sequence, and a page never ends between two such events.
    let mut entries = nearest(
        sql,
        &buckets,
        agent.id,
        query.side,
        query.limit + TIMELINE_TYPES.len(),
    )
    .await?;
    let edge = entries
        .get(query.limit.saturating_sub(1))
        .map(|entry| entry.sequence);
    let beyond = entries
        .iter()
        .skip(query.limit)
        .position(|entry| Some(entry.sequence) != edge);
    entries.truncate(beyond.map_or(usize::MAX, |at| query.limit + at));
    entries.sort_unstable();

    let ids: Vec<_> = entries.iter().map(|entry| entry.event).collect();
    let oldest = ids.iter().copied().min().unwrap_or(EventId::LAST);
    let mut updates = updates_around(sql, &buckets, agent.id, oldest).await?;
    if let Some(&newest) = ids.iter().max().filter(|_| updates.len() >= UPDATES_AFTER) {
        updates.extend(updates_around(sql, &buckets, agent.id, newest).await?);
        updates.sort_unstable();
        updates.dedup();
    }
    let others = known.iter().filter(|other| other.id != agent.id);
    let [first, last] =
        [entries.first(), entries.last()].map(|end| end.map_or(-1, |entry| entry.sequence));
    let statement = format!(
        "SELECT {GAP_COLUMNS} FROM gaps WHERE agent = $1 AND low > $2 AND low <= $3 ORDER BY low LIMIT $4"
    );
    Ok(Some(TimelinePage {
        source: agent.source.to_string(),
        highest: agent.highest,
        events: events::records(sql, &ids, History::None).await?,
        more: beyond.is_some(),
        gaps: sql
            .all(
                &statement,
                &params![agent.id, first, last + 1, MAX_GAPS],
                rows::read_gap,
            )
            .await?,
        updates,
        other_sources: others.map(|other| other.source.to_string()).collect(),
    }))
}

/// The source's verified events that hold these dedupe keys.
pub async fn with_keys(sql: &mut Sql, source: &str, keys: &[String]) -> Result<Vec<EventId>> {
    let mut events = Vec::new();
    for keys in keys.chunks(KEYS_AT_ONCE) {
        let statement = format!(
            "SELECT event FROM other_keys WHERE source = $1 AND verified = 1 AND key IN ({})",
            placeholder_list(2, keys.len())
        );
        let mut params = vec![Value::Text(source)];
        params.extend(keys.iter().map(|key| Value::Text(key)));
        events.extend(sql.column::<EventId>(&statement, &params).await?);
    }
    Ok(events)
}

/// The entries closest to `side`, nearest first. Every bucket is searched, since a late event can be in any.
async fn nearest(
    sql: &mut Sql,
    buckets: &[i64],
    agent: AgentId,
    side: Side,
    limit: usize,
) -> Result<Vec<Entry>> {
    let (condition, from, sign) = match side {
        Side::Before(sequence) => ("sequence < $2 ORDER BY sequence DESC", sequence, -1),
        Side::After(sequence) => ("sequence > $2 ORDER BY sequence", sequence, 1),
    };
    let read = |row: &mut Row| {
        Ok(Entry {
            sequence: row.take()?,
            event: row.take()?,
        })
    };
    let mut nearest = Vec::new();
    for buckets in buckets.chunks(BUCKETS_AT_ONCE) {
        // One subquery for each bucket lets each stop after `limit` index entries.
        let subquery = |bucket: &i64| {
            format!(
                "SELECT * FROM (SELECT sequence, id FROM events
                                WHERE id_bucket = {bucket} AND agent = $1 AND {condition} LIMIT $3) bucket"
            )
        };
        let statement = buckets
            .iter()
            .map(subquery)
            .collect::<Vec<_>>()
            .join(" UNION ALL ");
        nearest.extend(
            sql.all(&statement, &params![agent, from, limit], read)
                .await?,
        );
        nearest.sort_unstable_by_key(|entry| sign * entry.sequence);
        nearest.truncate(limit);
    }
    Ok(nearest)
}

/// Reads outwards from `event`, in runs of buckets that double, so that a busy agent needs only a few buckets.
async fn updates_around(
    sql: &mut Sql,
    buckets: &[i64],
    agent: AgentId,
    event: EventId,
) -> Result<Vec<EventId>> {
    let earlier = buckets
        .iter()
        .rev()
        .filter(|&&bucket| bucket <= id_bucket(event));
    let later = buckets.iter().filter(|&&bucket| bucket >= id_bucket(event));
    let sides = [
        (
            earlier.collect::<Vec<_>>(),
            "id + 0 < $3 ORDER BY id + 0 DESC",
            UPDATES_BEFORE,
        ),
        (
            later.collect::<Vec<_>>(),
            "id + 0 >= $3 ORDER BY id + 0",
            UPDATES_AFTER,
        ),
    ];
    let mut updates = Vec::new();
    for (buckets, condition, mut wanted) in sides {
        let mut searched = 0;
        while wanted > 0 && searched < buckets.len() {
            let end = buckets
                .len()
                .min(searched + BUCKETS_AT_ONCE.min(searched + 1));
            // The `+ 0` keeps the database from reading the whole table in order of id.
            let statement = format!(
                "SELECT id FROM events WHERE id_bucket IN ({}) AND agent = $1 AND sequence IS NULL
                 AND verified = 1 AND duplicate_of IS NULL AND type = $2 AND {condition} LIMIT $4",
                id_list(buckets[searched..end].iter().map(|&&bucket| bucket))
            );
            let params = params![agent, TOOL_CALL_UPDATE, event, wanted];
            let found = sql.column::<EventId>(&statement, &params).await?;
            wanted -= found.len();
            updates.extend(found);
            searched = end;
        }
    }
    updates.sort_unstable();
    Ok(updates)
}

impl Agents {
    pub async fn timeline_page(&self, query: TimelineQuery) -> Result<Option<TimelinePage>> {
        let read = self
            .backend
            .read_in_background(query, |sql, query| timeline_page(sql, query).boxed());
        read.await
    }

    /// The source's verified events that hold these dedupe keys.
    pub async fn events_with_keys(
        &self,
        source: String,
        keys: Vec<String>,
    ) -> Result<Vec<EventId>> {
        let read = self
            .backend
            .read_in_background((source, keys), |sql, (source, keys)| {
                with_keys(sql, source, keys).boxed()
            });
        read.await
    }
}
