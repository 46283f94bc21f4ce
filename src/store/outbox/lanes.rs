//! Reads the `lanes` table, which holds the part of each lane's state that outlives its process.

use std::collections::BTreeMap;

use crate::model::{EventId, OrderRule};
use crate::store::codec::LANES;
use crate::store::error::Result;
use crate::store::rules::delivery::{DeliveryRow, QueueId};
use crate::store::rules::order::BulkId;
use crate::store::sql::{Row, Sql, params};
use crate::store::tables::deliveries::{
    self, PENDING, Table, decode_order_rule, encode_order_rule,
};
use crate::store::tables::details::detail;
use crate::store::tables::rows::read_agent_queue;
use crate::time::Timestamp;

#[derive(Clone, Debug, Default)]
pub struct LaneRow {
    pub control: LaneControl,
    pub state: SavedLane,
    pub load: Option<LaneLoad>,
}

/// What a lane reports for `status`, on whichever replica that is asked.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LaneLoad {
    pub limit: usize,
    pub in_flight: usize,
    /// The deliveries in those requests.
    pub sending: usize,
}

/// The columns that operators change, and that the lane only reads.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct LaneControl {
    pub paused: bool,
    /// Increases with each cancel or replay, so that a lane can tell that it missed a notification.
    pub revision: i64,
    /// Increases each time an operator asks for an attempt now, in spite of a `Retry-After`.
    pub retry_requests: i64,
}

/// The columns that the lane writes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SavedLane {
    pub holding: bool,
    /// The end of the target's `Retry-After`, while the lane is holding.
    pub retry_after_until: Option<Timestamp>,
    pub last_error: Option<String>,
    pub last_error_at: Option<Timestamp>,
    /// The number of attempts that have failed since the last success.
    pub failure_run: i64,
    /// The total time spent paused or holding, which does not count towards `give_up_after`. It also
    /// absorbs backward steps of the clock, so it can be negative.
    pub suspended_ms: i64,
    pub suspended_since: Option<Timestamp>,
    /// The rule that the whole backlog was last put in order by.
    pub order_rule: Option<OrderRule>,
    /// The rule has changed since, so the backlog may be under any mix of rules, even if the rule has changed back.
    pub needs_reorder: bool,
    /// For the cancels up to this revision, every request that was in flight has been recorded.
    pub settled_revision: i64,
}

impl SavedLane {
    pub fn is_ordered_by(&self, rule: Option<OrderRule>) -> bool {
        self.order_rule == rule && !self.needs_reorder
    }

    /// The time on the lane's clock, which stops while the lane is paused or holding.
    pub fn lane_time(&self, now: Timestamp) -> Timestamp {
        let wall = self.suspended_since.unwrap_or(now);
        Timestamp::from_millis(wall.as_millis() - self.suspended_ms)
    }
}

const COLUMNS: &str = "concurrency, in_flight, coalesce(sending, 0), paused, revision, retry_requests, holding, retry_after_until, last_error, \
    last_error_at, failure_run, suspended_ms, suspended_since, gap_wait_ms, order_expression, needs_reorder, settled_revision";

fn read(target: &str, row: &mut Row) -> Result<LaneRow> {
    Ok(LaneRow {
        load: row
            .take::<Option<_>>()?
            .zip(row.take::<Option<_>>()?)
            .zip(Some(row.take()?))
            .map(|((limit, in_flight), sending)| LaneLoad {
                limit,
                in_flight,
                sending,
            }),
        control: LaneControl {
            paused: row.take()?,
            revision: row.take()?,
            retry_requests: row.take()?,
        },
        state: SavedLane {
            holding: row.take()?,
            retry_after_until: row.take()?,
            last_error: LANES
                .row(row.keyring, &params![target])
                .take_text("last_error", row)?,
            last_error_at: row.take()?,
            failure_run: row.take()?,
            suspended_ms: row.take()?,
            suspended_since: row.take()?,
            order_rule: decode_order_rule(row.take()?, row.take()?),
            needs_reorder: row.take()?,
            settled_revision: row.take()?,
        },
    })
}

pub async fn one(sql: &mut Sql, target: &str) -> Result<LaneRow> {
    let statement = format!("SELECT {COLUMNS} FROM lanes WHERE target = $1");
    Ok(sql
        .one(&statement, &params![target], |row| read(target, row))
        .await?
        .unwrap_or_default())
}

pub async fn all(sql: &mut Sql) -> Result<BTreeMap<String, LaneRow>> {
    let statement = format!("SELECT target, {COLUMNS} FROM lanes");
    let read = |row: &mut Row| {
        let target: &str = row.take()?;
        Ok((target.into(), read(target, row)?))
    };
    let lanes = sql.all(&statement, &[], read).await?;
    Ok(lanes.into_iter().collect())
}

/// Pending deliveries in `from..=through` that were queued under another order rule than `rule`.
pub async fn misordered(
    sql: &mut Sql,
    target: &str,
    rule: Option<OrderRule>,
    [from, through]: [EventId; 2],
    limit: usize,
) -> Result<Vec<EventId>> {
    let statement = format!(
        "SELECT event {PENDING} AND event >= $2 AND event <= $3
         AND ({} IS DISTINCT FROM $4 OR {} IS DISTINCT FROM $5) ORDER BY event LIMIT $6",
        detail!(gap_wait_ms),
        detail!(order_expression)
    );
    let (gap_wait, expression) = encode_order_rule(rule);
    sql.column(
        &statement,
        &params![target, from, through, gap_wait, expression, limit],
    )
    .await
}

/// Pending deliveries from `from` on that were scheduled at what is now a future time.
pub async fn scheduled_in_future(
    sql: &mut Sql,
    target: &str,
    from: EventId,
    now: Timestamp,
    limit: usize,
) -> Result<Vec<EventId>> {
    let statement = format!(
        "SELECT event {PENDING} AND event >= $2 AND {} > $3 ORDER BY event LIMIT $4",
        detail!(scheduled_at)
    );
    sql.column(&statement, &params![target, from, now, limit])
        .await
}

/// Pending deliveries from `from` on, each with the time at which its event was received.
pub async fn pending_with_receipt(
    sql: &mut Sql,
    target: &str,
    from: EventId,
    limit: usize,
) -> Result<Vec<(DeliveryRow, Timestamp)>> {
    let statement = format!(
        "SELECT {}, (SELECT received_at FROM events WHERE id = event) {PENDING} AND event >= $2 ORDER BY event LIMIT $3",
        Table::Queue.columns()
    );
    let read = |row: &mut Row| Ok((deliveries::read(row)?, row.take()?));
    sql.all(&statement, &params![target, from, limit], read)
        .await
}

/// Deliveries that failed by `recovered_at`, and that can still be retried early.
pub async fn delayed(
    sql: &mut Sql,
    target: &str,
    recovered_at: Timestamp,
    limit: usize,
) -> Result<Vec<EventId>> {
    let statement = "SELECT event FROM queue WHERE target = $1 AND delayed_at <= $2 ORDER BY delayed_at LIMIT $3";
    sql.column(statement, &params![target, recovered_at, limit])
        .await
}

/// The delivery that has waited longest for its early retry, if at least `among` are pending.
pub async fn longest_delayed(
    sql: &mut Sql,
    target: &str,
    among: usize,
    now: Timestamp,
) -> Result<Option<EventId>> {
    let backlog = format!("SELECT event {PENDING} ORDER BY event LIMIT $2");
    if sql
        .column::<EventId>(&backlog, &params![target, among])
        .await?
        .len()
        < among
    {
        return Ok(None);
    }
    let statement = format!(
        "SELECT event, state = 'backing_off' AND due_at > $2 AND coalesce({}, 0) <= $2
         FROM queue WHERE target = $1 AND delayed_at <= $2 ORDER BY delayed_at LIMIT $3",
        detail!(not_before)
    );
    let read = |row: &mut Row| Ok((row.take::<EventId>()?, row.take::<bool>()?));
    let delayed = sql
        .all(&statement, &params![target, now, among], read)
        .await?;
    Ok(delayed
        .iter()
        .find(|&&(_, can_be_tried)| can_be_tried)
        .map(|&(event, _)| event))
}

/// Order queues that are waiting for this bulk replay or import to end.
pub async fn barred_queues(sql: &mut Sql, bulk_id: BulkId, limit: usize) -> Result<Vec<QueueId>> {
    let statement =
        "SELECT order_key, target FROM order_heads WHERE held_until IS NOT NULL AND holds LIKE $1
                     ORDER BY held_until LIMIT $2";
    let pattern = format!("%\"{}\"%", bulk_id.0);
    sql.all(statement, &params![&pattern, limit], read_agent_queue)
        .await
}
