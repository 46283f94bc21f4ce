//! The state of the whole store, read from counters and from the ends of indexes. Nothing scans a table.

use std::collections::BTreeMap;

use futures_util::FutureExt;

use super::handle::Admin;
use super::rejections::kept::{self, StoredRun};
use crate::model::{EventId, State};
use crate::store::agents::tool_calls::{self, CallCounts};
use crate::store::error::Result;
use crate::store::outbox::lanes::{self, LaneRow};
use crate::store::removal::evict::{self, Eviction};
use crate::store::rules::counters;
use crate::store::sql::{Row, Sql, params};
use crate::store::tables::deliveries::PENDING;
use crate::store::tables::details::{Details, detail};
use crate::store::tables::events::{self, EventRecord, History};
use crate::time::Timestamp;

const BLOCKERS_SHOWN: usize = 10;
/// How long the target has kept deliveries waiting is read from this many of those that it is sent first.
const DUE_SAMPLED: usize = 20;
/// Failing deliveries are sought among this many of the deliveries that are due soonest, and as many of those that
/// are due latest, because deliveries that wait at gaps can fill either end.
const FAILING_SOUGHT_IN: usize = 200;

#[derive(Debug, Default)]
pub struct Overview {
    pub last_eviction: Option<Eviction>,
    pub sources: BTreeMap<String, SourceCounts>,
    pub targets: BTreeMap<String, TargetCounts>,
    pub refusals: Vec<StoredRun>,
}

#[derive(Debug, Default)]
pub struct SourceCounts {
    pub accepted: i64,
    pub duplicates: i64,
    pub backfilled: i64,
    pub stored: i64,
    pub unrouted: i64,
    pub kept_duplicates: i64,
    pub replied: i64,
    pub unreplied: i64,
    pub gaps: i64,
    pub missing: i64,
    /// The refused requests that are kept.
    pub rejected: i64,
}

#[derive(Debug, Default)]
pub struct TargetCounts {
    pub pending: i64,
    pub delivered: i64,
    pub dead: i64,
    pub canceled: i64,
    /// Every delivery that has ever succeeded. Unlike `delivered`, retention does not lower it.
    pub delivered_total: i64,
    pub held_bytes: i64,
    pub oldest_pending_at: Option<Timestamp>,
    pub calls: CallCounts,
    pub lane: LaneRow,
    /// Events that are failing for this target, and so block later events with the same order key.
    pub blockers: Vec<EventRecord>,
    /// Since when a delivery that could be sent has been waiting. A replay starts the wait again.
    pub due_since: Option<Timestamp>,
    /// Whether a delivery that was replayed is among those that are sent first.
    pub is_replaying: bool,
    /// A recent event whose delivery is pending, and has failed since it was last replayed.
    pub retrying: Option<EventRecord>,
    pub newest_dead: Option<EventRecord>,
}

pub struct Counter {
    pub counter: String,
    pub name: String,
    pub value: i64,
}

/// PostgreSQL keeps each counter in several rows, so they are summed.
pub async fn all_counters(sql: &mut Sql) -> Result<Vec<Counter>> {
    let statement = "SELECT counter, name, CAST(sum(value) AS BIGINT) FROM counters WHERE name <> '' GROUP BY counter, name";
    let read = |row: &mut Row| {
        Ok(Counter {
            counter: row.take()?,
            name: row.take()?,
            value: row.take()?,
        })
    };
    sql.all(statement, &[], read).await
}

pub async fn overview(sql: &mut Sql, now: Timestamp) -> Result<Overview> {
    let mut overview = Overview {
        last_eviction: evict::last_eviction(sql).await?,
        refusals: kept::runs(sql).await?,
        ..Overview::default()
    };
    for Counter {
        counter,
        name,
        value,
    } in all_counters(sql).await?
    {
        if let Some(field) = overview.field(&counter, name) {
            *field = value;
        }
    }
    for (target, lane) in lanes::all(sql).await? {
        overview.targets.entry(target).or_default().lane = lane;
    }
    for (target, counts) in &mut overview.targets {
        if counts.pending > 0 {
            let statement = format!(
                "SELECT received_at FROM events WHERE id = (SELECT event {PENDING} ORDER BY event LIMIT 1)"
            );
            counts.oldest_pending_at = sql.value(&statement, &params![target]).await?;
            add_due(sql, target, now, counts).await?;
            add_failing(sql, target, counts).await?;
            counts.calls = tool_calls::count_waiting(sql, target).await?;
        }
        if counts.dead > 0 {
            let statement = "SELECT event FROM outcomes WHERE state <> 'delivered' AND state = 'dead' AND target = $1
                             ORDER BY event DESC LIMIT 1";
            let newest = sql.column(statement, &params![target]).await?;
            counts.newest_dead = events::records(sql, &newest, History::Latest).await?.pop();
        }
    }
    Ok(overview)
}

impl Overview {
    fn field(&mut self, counter: &str, name: String) -> Option<&mut i64> {
        let state = State::named(counter);
        if state.is_some() || [counters::DELIVERED_TOTAL, counters::HELD_BYTES].contains(&counter) {
            let target = self.targets.entry(name).or_default();
            return Some(match state {
                Some(State::Pending) => &mut target.pending,
                Some(State::Delivered) => &mut target.delivered,
                Some(State::Dead) => &mut target.dead,
                Some(State::Canceled) => &mut target.canceled,
                None if counter == counters::DELIVERED_TOTAL => &mut target.delivered_total,
                None => &mut target.held_bytes,
            });
        }
        let source = self.sources.entry(name).or_default();
        Some(match counter {
            counters::ACCEPTED => &mut source.accepted,
            counters::DUPLICATES => &mut source.duplicates,
            counters::BACKFILLED => &mut source.backfilled,
            counters::STORED => &mut source.stored,
            counters::UNROUTED => &mut source.unrouted,
            counters::KEPT_DUPLICATES => &mut source.kept_duplicates,
            counters::REPLIED => &mut source.replied,
            counters::UNREPLIED => &mut source.unreplied,
            counters::GAPS => &mut source.gaps,
            counters::MISSING => &mut source.missing,
            counters::REJECTED => &mut source.rejected,
            _ => return None,
        })
    }
}

async fn add_due(
    sql: &mut Sql,
    target: &str,
    now: Timestamp,
    counts: &mut TargetCounts,
) -> Result<()> {
    let read = |row: &mut Row| {
        let due_at: Option<Timestamp> = row.take()?;
        let Details { replayed_at, .. } = row.take()?;
        let waiting_since = due_at.max(replayed_at.or(row.take()?)).unwrap_or(now);
        Ok((waiting_since, replayed_at.is_some()))
    };
    let sending = counts.lane.load.map_or(0, |load| load.sending);
    let sampled = DUE_SAMPLED + sending;
    let class = |condition| {
        format!("queue WHERE target = $1 AND {condition} ORDER BY due_at, fair_key, event")
    };
    let mut classes = vec![
        class("state = 'urgent'"),
        class("state = 'ready'"),
        class("state = 'backing_off' AND due_at <= $3"),
    ];
    if sending > 0 {
        classes.push(format!(
            "(SELECT * {PENDING} ORDER BY event LIMIT {sampled}) oldest WHERE state = 'blocked'"
        ));
    }
    let mut due = Vec::new();
    for class in classes {
        let statement = format!(
            "SELECT due_at, details, (SELECT received_at FROM events WHERE id = event) FROM {class} LIMIT $2"
        );
        due.extend(
            sql.all(&statement, &params![target, sampled - due.len(), now], read)
                .await?,
        );
    }
    // A delivery in flight is still in the queue, but it is not waiting. Those are taken to be the oldest.
    due.sort_unstable();
    counts.due_since = due.get(sending).map(|&(since, _)| since);
    counts.is_replaying = due.iter().any(|&(_, was_replayed)| was_replayed);
    Ok(())
}

async fn add_failing(sql: &mut Sql, target: &str, counts: &mut TargetCounts) -> Result<()> {
    let sample = |(state, order)| {
        format!(
            "SELECT event, order_key FROM (SELECT event, order_key, details FROM queue
                                           WHERE target = $1 AND state = '{state}' ORDER BY due_at {order} LIMIT $2) sample
             WHERE {}",
            detail!(has failures)
        )
    };
    let samples = [
        ("backing_off", "ASC"),
        ("backing_off", "DESC"),
        ("leased", "ASC"),
    ]
    .map(sample);
    let statement = &(samples.join(" UNION ") + " ORDER BY event");
    let read = |row: &mut Row| Ok((row.take::<EventId>()?, row.take::<Option<i64>>()?));
    let failing = sql
        .all(statement, &params![target, FAILING_SOUGHT_IN], read)
        .await?;
    let ordered = failing.iter().filter(|(_, order_key)| order_key.is_some());
    let blockers: Vec<_> = ordered
        .map(|&(event, _)| event)
        .take(BLOCKERS_SHOWN)
        .collect();
    counts.blockers = events::records(sql, &blockers, History::Latest).await?;
    let newest: Vec<_> = failing
        .last()
        .map(|&(event, _)| event)
        .into_iter()
        .collect();
    counts.retrying = events::records(sql, &newest, History::Latest).await?.pop();
    Ok(())
}

impl Admin {
    /// How many of the deliveries that are dead now died at or after this time.
    pub async fn deaths_since(&self, since: Timestamp, target: Option<String>) -> Result<i64> {
        let read = self.backend.read_in_background((since, target.unwrap_or_default()), |sql, (since, target)| {
            let statement = "SELECT count(*) FROM outcomes WHERE state <> 'delivered' AND state = 'dead' AND finished_at >= $1 AND $2 IN ('', target)";
            async move { sql.value(statement, &params![*since, target]).await }.boxed()
        });
        Ok(read.await?.unwrap_or(0))
    }

    pub async fn overview(&self) -> Result<Overview> {
        self.backend
            .read(self.backend.clock.timestamp(), |sql, &now| {
                overview(sql, now).boxed()
            })
            .await
    }
}
