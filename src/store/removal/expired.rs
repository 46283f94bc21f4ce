//! Finds the rows that are old enough to be removed.

use std::collections::HashSet;
use std::sync::Arc;

use crate::model::{AgentId, EventId};
use crate::store::agents::id_buckets::IdBuckets;
use crate::store::error::Result;
use crate::store::rules::gaps::{AgentRow, GapRow};
use crate::store::sql::{Row, Sql, id_list, params};
use crate::store::tables::rows::{self, AGENT_COLUMNS, GAP_COLUMNS};
use crate::time::Timestamp;

/// How many events or agents one transaction removes.
pub const BATCH: usize = 256;
/// How many gaps or remembered tool calls one transaction removes.
pub const SMALL_ROWS_BATCH: usize = 2000;

pub struct EventAge {
    pub id: EventId,
    pub source: Arc<str>,
    pub size: usize,
    pub unrouted: bool,
    pub is_duplicate: bool,
    pub received_at: Timestamp,
    /// The event was received by the cutoff, and all its deliveries were delivered or canceled by then.
    pub expired: bool,
}

const EVENT_AGES: &str = "
    SELECT id, source, size, unrouted, duplicate_of IS NOT NULL, received_at,
           coalesce((SELECT 1 FROM queue_by_event WHERE event = id LIMIT 1),
                    (SELECT 1 FROM outcomes WHERE event = id AND (state = 'dead' OR finished_at > $1) LIMIT 1))
    FROM events";

fn read_age(row: &mut Row, cutoff: Timestamp) -> Result<EventAge> {
    let mut age = EventAge {
        id: row.take()?,
        source: row.take()?,
        size: row.take()?,
        unrouted: row.take()?,
        is_duplicate: row.take()?,
        received_at: row.take()?,
        expired: row.take::<Option<i64>>()?.is_none(),
    };
    age.expired &= age.received_at <= cutoff;
    Ok(age)
}

pub async fn events_after(
    sql: &mut Sql,
    after: EventId,
    cutoff: Timestamp,
) -> Result<Vec<EventAge>> {
    let statement = format!("{EVENT_AGES} WHERE id > $2 ORDER BY id LIMIT $3");
    sql.all(&statement, &params![cutoff, after, BATCH], |row| {
        read_age(row, cutoff)
    })
    .await
}

pub async fn events_among(
    sql: &mut Sql,
    ids: &[EventId],
    cutoff: Timestamp,
) -> Result<Vec<EventAge>> {
    let statement = format!(
        "{EVENT_AGES} WHERE id IN ({})",
        id_list(ids.iter().copied())
    );
    sql.all(&statement, &params![cutoff], |row| read_age(row, cutoff))
        .await
}

pub async fn newest_received_at(sql: &mut Sql) -> Result<Option<(EventId, Timestamp)>> {
    let statement = "SELECT id, received_at FROM events ORDER BY id DESC LIMIT 1";
    sql.one(statement, &[], |row| Ok((row.take()?, row.take()?)))
        .await
}

#[derive(Clone, PartialEq)]
pub struct AgentAge {
    pub row: AgentRow,
    /// When the relay last heard of the agent.
    pub seen_at: Timestamp,
    /// The time of the agent's latest event by the sender's own clock, if backfill has read it.
    pub active_at: Option<Timestamp>,
}

fn read_agent_age(row: &mut Row) -> Result<AgentAge> {
    Ok(AgentAge {
        row: rows::read_agent(row)?,
        seen_at: row.take()?,
        active_at: row
            .take::<Option<String>>()?
            .and_then(|at| Timestamp::parse_rfc3339(&at)),
    })
}

pub async fn agents_after(sql: &mut Sql, after: AgentId) -> Result<Vec<AgentAge>> {
    let statement = format!(
        "SELECT {AGENT_COLUMNS}, seen_at, swept_activity FROM agents WHERE id > $1 ORDER BY id LIMIT $2"
    );
    sql.all(&statement, &params![after, BATCH], read_agent_age)
        .await
}

pub async fn agents_among(sql: &mut Sql, ids: &[AgentId]) -> Result<Vec<AgentAge>> {
    let statement = format!(
        "SELECT {AGENT_COLUMNS}, seen_at, swept_activity FROM agents WHERE id IN ({})",
        id_list(ids.iter().copied())
    );
    sql.all(&statement, &[], read_agent_age).await
}

/// Those of the agents that no stored event refers to.
pub async fn without_events(sql: &mut Sql, mut agents: Vec<AgentAge>) -> Result<Vec<AgentAge>> {
    let first = agents
        .iter()
        .map(|agent| agent.row.first_event)
        .min()
        .unwrap_or_default();
    let last = agents
        .iter()
        .map(|agent| agent.row.last_event)
        .max()
        .unwrap_or_default();
    let mut buckets = IdBuckets::between(first, last);
    while !agents.is_empty()
        && let Some(run) = buckets.older(sql, 32).await?
    {
        let statement = format!(
            "SELECT DISTINCT agent FROM events WHERE id_bucket IN ({}) AND agent IN ({})",
            id_list(run),
            id_list(agents.iter().map(|agent| agent.row.id))
        );
        let in_use: HashSet<AgentId> = sql.column(&statement, &[]).await?.into_iter().collect();
        agents.retain(|agent| !in_use.contains(&agent.row.id));
    }
    Ok(agents)
}

/// The gaps of `agents` that opened before the cutoff, and all the gaps of those that are `leaving`. A gap
/// that starts at 1 stays as long as its agent does, so that backfill can still read the agent's history.
pub async fn expired_gaps(
    sql: &mut Sql,
    agents: &[AgentId],
    leaving: &[AgentId],
    cutoff: Timestamp,
) -> Result<Vec<GapRow>> {
    let statement = format!(
        "SELECT {GAP_COLUMNS} FROM gaps
         WHERE agent IN ({}) AND CASE WHEN agent IN ({}) THEN true ELSE low > 1 AND opened_at < $1 END LIMIT $2",
        id_list(agents.iter().copied()),
        id_list(leaving.iter().copied())
    );
    sql.all(
        &statement,
        &params![cutoff, SMALL_ROWS_BATCH],
        rows::read_gap,
    )
    .await
}

pub async fn sources_with_calls_before(sql: &mut Sql, cutoff: Timestamp) -> Result<Vec<Arc<str>>> {
    sql.column(
        "SELECT DISTINCT source FROM ready_calls WHERE seen_at < $1",
        &params![cutoff],
    )
    .await
}
