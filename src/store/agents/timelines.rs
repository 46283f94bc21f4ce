//! Reads what is known of agents' timelines: their gaps, their stored events, and backfill's progress.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;

use futures_util::FutureExt;

use super::handle::Agents;
use super::id_buckets::IdBuckets;
use crate::model::AgentId;
use crate::store::error::Result;
use crate::store::rules::dedupe::{Original, Position};
use crate::store::rules::gaps::{AgentRow, GapRow};
use crate::store::sql::{Row, Sql, Value, id_list, params, placeholder_list};
use crate::store::tables::rows::{self, GAP_COLUMNS};
use crate::time::Timestamp;

/// A gap, as the API lists it.
#[derive(Debug)]
pub struct Gap {
    pub source: String,
    pub agent: String,
    pub low: i64,
    pub high: i64,
    pub opened_at: Timestamp,
    /// The gap's sort key, from which the next page starts.
    pub cursor: [i64; 3],
}

/// How much of one agent's timeline has arrived, for backfill.
#[derive(Clone, Debug, Default)]
pub struct Progress {
    pub highest: i64,
    /// Inclusive ranges in ascending order, including the one before the first event that was seen.
    pub gaps: Vec<(i64, i64)>,
    pub swept: Swept,
}

/// How far backfill has read one agent's timeline.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Swept {
    pub through: i64,
    /// The agent's last activity, if the sweep read to the end of its timeline.
    pub activity: Option<String>,
    /// Identifies the settings that decided which events the sweep skipped.
    pub scope: Option<String>,
}

impl Progress {
    /// The first sequence after this one that has not arrived.
    pub fn next_missing(&self, after: i64) -> i64 {
        let gap = self
            .gaps
            .get(self.gaps.partition_point(|&(_, high)| high <= after));
        gap.map_or(self.highest + 1, |&(low, _)| low).max(after + 1)
    }
}

/// The columns that [`read_progress`] reads from `agents`.
pub const PROGRESS_COLUMNS: &str = "highest, swept_through, swept_activity, swept_scope";

pub fn read_progress(row: &mut Row) -> Result<Progress> {
    Ok(Progress {
        highest: row.take()?,
        gaps: Vec::new(),
        swept: Swept {
            through: row.take()?,
            activity: row.take()?,
            scope: row.take()?,
        },
    })
}

/// Returns one for each name, in the same order. An unknown agent has the default.
pub async fn progress(sql: &mut Sql, source: &str, names: &[String]) -> Result<Vec<Progress>> {
    let statement = format!(
        "SELECT id, name, {PROGRESS_COLUMNS} FROM agents WHERE source = $1 AND name IN ({})",
        placeholder_list(2, names.len())
    );
    let mut params = vec![Value::Text(source)];
    params.extend(names.iter().map(|name| Value::Text(name)));
    let read = |row: &mut Row| {
        Ok((
            row.take::<AgentId>()?,
            row.take::<String>()?,
            read_progress(row)?,
        ))
    };
    let known = sql.all(&statement, &params, read).await?;
    let ids: Vec<_> = known.iter().map(|(id, ..)| *id).collect();
    let mut gaps = gaps_of(sql, &ids).await?;
    let mut by_name = HashMap::new();
    for (id, name, mut progress) in known {
        let gaps = gaps.remove(&id).unwrap_or_default();
        progress.gaps = gaps.iter().map(|gap| (gap.low, gap.high)).collect();
        by_name.insert(name, progress);
    }
    Ok(names
        .iter()
        .map(|name| by_name.get(name).cloned().unwrap_or_default())
        .collect())
}

/// All the gaps of each of these agents, in ascending order.
pub async fn gaps_of(sql: &mut Sql, agents: &[AgentId]) -> Result<HashMap<AgentId, Vec<GapRow>>> {
    let statement = format!(
        "SELECT {GAP_COLUMNS} FROM gaps WHERE agent IN ({}) ORDER BY agent, low",
        id_list(agents.iter().copied())
    );
    let mut by_agent = HashMap::<_, Vec<_>>::new();
    for gap in sql.all(&statement, &[], rows::read_gap).await? {
        by_agent.entry(gap.agent).or_default().push(gap);
    }
    Ok(by_agent)
}

/// The gaps of these sources whose cursors are before `before`, newest first.
pub async fn list_gaps(
    sql: &mut Sql,
    sources: &[Arc<str>],
    before: [i64; 3],
    limit: usize,
) -> Result<Vec<Gap>> {
    let statement = "
        SELECT agent, low, high, opened_at, source, (SELECT name FROM agents WHERE id = agent) FROM gaps
        WHERE source = $1 AND low > 1 AND (opened_at, agent, low) < ($2, $3, $4)
        ORDER BY opened_at DESC, agent DESC, low DESC LIMIT $5";
    let read = |row: &mut Row| {
        let gap = rows::read_gap(row)?;
        Ok(Gap {
            source: row.take()?,
            agent: row.take()?,
            low: gap.low,
            high: gap.high,
            opened_at: gap.opened_at,
            cursor: [gap.opened_at.as_millis(), gap.agent.0, gap.low],
        })
    };
    let [opened_at, agent, low] = before;
    let mut gaps = Vec::new();
    for source in sources {
        gaps.extend(
            sql.all(
                statement,
                &params![source, opened_at, agent, low, limit],
                read,
            )
            .await?,
        );
    }
    gaps.sort_by_key(|gap| Reverse(gap.cursor));
    gaps.truncate(limit);
    Ok(gaps)
}

/// The stored events at these positions, each with the index of its position. The newest buckets are
/// searched first, because a duplicate seldom arrives long after its original.
pub async fn events_at(
    sql: &mut Sql,
    wanted: &[(&AgentRow, Position<'_>)],
) -> Result<Vec<(usize, Original)>> {
    let first = wanted.iter().map(|(agent, _)| agent.first_event).min();
    let last = wanted.iter().map(|(agent, _)| agent.last_event).max();
    let mut originals = Vec::new();
    let Some((first, last)) = first.zip(last) else {
        return Ok(originals);
    };
    let mut open: Vec<_> = wanted
        .iter()
        .map(|(_, position)| *position)
        .enumerate()
        .collect();
    let mut buckets = IdBuckets::between(first, last);
    let mut step = 2;
    while !open.is_empty()
        && let Some(run) = buckets.older(sql, step).await?
    {
        let statement = format!(
            "SELECT agent, sequence, type, id, received_at, moved_id FROM events
             WHERE id_bucket IN ({}) AND agent IN ({}) AND sequence IN ({})",
            id_list(run),
            id_list(open.iter().map(|(_, position)| position.agent)),
            id_list(open.iter().map(|(_, position)| position.sequence)),
        );
        let mut on_row = |mut row: Row| {
            let agent = row.take()?;
            let sequence = row.take()?;
            let event_type: String = row.take()?;
            let original = rows::read_original(&mut row)?;
            let found = Position {
                agent,
                sequence,
                event_type: &event_type,
            };
            let matched = open.extract_if(.., |(_, position)| *position == found);
            originals.extend(matched.map(|(index, _)| (index, original.clone())));
            Ok(())
        };
        sql.query(&statement, &[], &mut on_row).await?;
        step = 256;
    }
    Ok(originals)
}

impl Agents {
    /// Lists the gaps of these sources, newest first, starting after the gap with the cursor `before`.
    pub async fn gaps(
        &self,
        sources: Vec<Arc<str>>,
        before: Option<[i64; 3]>,
        limit: usize,
    ) -> Result<Vec<Gap>> {
        let args = (sources, before.unwrap_or([i64::MAX; 3]), limit);
        let read = self
            .backend
            .read_in_background(args, |sql, (sources, before, limit)| {
                list_gaps(sql, sources, *before, *limit).boxed()
            });
        read.await
    }

    /// Returns one for each agent, in the same order.
    pub async fn progress(&self, source: Arc<str>, agents: Vec<String>) -> Result<Vec<Progress>> {
        let read = self
            .backend
            .read_in_background((source, agents), |sql, (source, agents)| {
                progress(sql, source, agents).boxed()
            });
        read.await
    }
}
