//! PostgreSQL's statements for deliveries and their attempts.
//!
//! Rows are always found by their primary key, with no condition on their state. A partial index is then
//! never a candidate, so stale statistics cannot make the planner read a target's whole backlog.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use futures_util::FutureExt;

use super::session::Session;
use super::statement::{Statement, read_all};
use crate::model::{Completion, EventId, State};
use crate::store::driver::{DeliveryDriver, LockedDelivery, TransactionDriver};
use crate::store::error::Result;
use crate::store::rows::{self, DELIVERY_COLUMNS};
use crate::store::rules::delivery::{AttemptRow, DeliveryId, DeliveryRow};
use crate::store::sql::{Reply, id_list, params};
use crate::time::Timestamp;

/// One array for each of [`DELIVERY_COLUMNS`].
const ARRAYS: &str = "unnest($1::bigint[], $2::text[], $3::text[], $4::bigint[], $5::bigint[], $6::bigint[],
    $7::bigint[], $8::bigint[], $9::bigint[], $10::bigint[], $11::bigint[], $12::bigint[], $13::bigint[],
    $14::bigint[], $15::bigint[], $16::bigint[], $17::bigint[], $18::text[], $19::bigint[], $20::bigint[],
    $21::bigint[], $22::bigint[], $23::bigint[], $24::bigint[], $25::bigint[], $26::text[],
    $27::bigint[], $28::bigint[], $29::bigint[], $30::bigint[], $31::bigint[], $32::bigint[])";

static INSERT: LazyLock<String> =
    LazyLock::new(|| format!("INSERT INTO deliveries ({DELIVERY_COLUMNS}) SELECT * FROM {ARRAYS}"));

/// For rows as `DeliveryRow::new` makes them. The server's time to plan and start a statement grows with its arrays.
const INSERT_NEW: &str = "
    INSERT INTO deliveries (event, target, size, urgent, due_at, order_rule, order_key, sequence, state, generation)
    SELECT *, 'pending', 0 FROM unnest($1::bigint[], $2::text[], $3::bigint[], $4::bigint[], $5::bigint[],
                                       $6::bigint[], $7::bigint[], $8::bigint[])";

/// `$1` is sorted, so `width_bucket` finds an event's place in the arrays. For a join with them, the planner may
/// scan the table, or search the index for every pair of events. The time of receipt is compared because a
/// failover can give an event's id to another event.
const FIRST_SUCCESSES: &str = "
    UPDATE deliveries SET state = 'delivered', attempts = 1, due_at = NULL, scheduled_at = NULL, finished_at = $8,
        (first_at, first_duration_ms, first_status, first_answer) = (
            SELECT ($3::bigint[])[nth], ($4::bigint[])[nth], ($5::bigint[])[nth], ($6::text[])[nth]
            FROM width_bucket(event, $1::bigint[]) nth)
    WHERE event = ANY($1::bigint[]) AND target = $7 AND coalesce(due_at, 1) <= 0 AND attempts = 0
      AND generation = 0 AND order_key IS NULL AND stage = 0 AND gave_up IS NULL AND leased_at IS NULL
      AND ($2::bigint[])[width_bucket(event, $1::bigint[])] = (SELECT received_at FROM events WHERE id = event)
    RETURNING event";

/// Every row exists, so this only updates. A conflict is always found through the primary key, whereas for a join
/// the planner scans the table until it has tens of thousands of rows.
static UPDATE: LazyLock<String> = LazyLock::new(|| {
    format!(
        "{} ON CONFLICT (event, target) DO UPDATE
         SET state = excluded.state, routing = excluded.routing, generation = excluded.generation,
             attempts = excluded.attempts, due_at = excluded.due_at, scheduled_at = excluded.scheduled_at,
             failures = excluded.failures, failing_since = excluded.failing_since, retry_at = excluded.retry_at,
             not_before = excluded.not_before, delayed_at = excluded.delayed_at, early_retry = excluded.early_retry,
             was_unavailable = excluded.was_unavailable, new_id = excluded.new_id, order_rule = excluded.order_rule,
             order_key = excluded.order_key, sequence = excluded.sequence, finished_at = excluded.finished_at,
             first_at = excluded.first_at, first_duration_ms = excluded.first_duration_ms,
             first_status = excluded.first_status, first_answer = excluded.first_answer,
             stage = excluded.stage, gave_up = excluded.gave_up, replayed_at = excluded.replayed_at,
             leased_at = excluded.leased_at, leased_until = excluded.leased_until, died_at = excluded.died_at",
        *INSERT
    )
});

static LOCK: LazyLock<String> = LazyLock::new(|| {
    format!(
        "SELECT locked.*, (SELECT received_at FROM events WHERE id = locked.event)
         FROM unnest((SELECT $1::bigint[]), $2::text[]) wanted(event_id, target_name),
         LATERAL (SELECT {DELIVERY_COLUMNS} FROM deliveries
                  WHERE event = event_id AND target = target_name FOR NO KEY UPDATE) locked"
    )
});

impl DeliveryDriver for Session {
    fn record_first_successes<'a>(
        &'a mut self,
        target: &'a str,
        successes: &'a [Completion],
        now: Timestamp,
    ) -> Reply<'a, Vec<bool>> {
        async move {
            let mut sorted = Vec::from_iter(successes);
            sorted.sort_by_key(|it| it.event);
            let rows = sorted.into_iter().map(|it| {
                let attempt = &it.attempt;
                params![
                    it.event,
                    it.received_at,
                    attempt.at,
                    attempt.duration,
                    attempt.status,
                    attempt.answer.as_ref()
                ]
            });
            let statement = Statement::for_rows(FIRST_SUCCESSES, rows)?
                .map(|it| it.bind(&params![target, now]));
            let [updated] = self.read([statement.transpose()?]).await?;
            let mut updated = BTreeSet::<EventId>::from_iter(read_all(&updated, |row| row.take())?);
            Ok(successes
                .iter()
                .map(|it| updated.remove(&it.event))
                .collect())
        }
        .boxed()
    }

    fn lock_events(&mut self, events: &[EventId]) -> Result<()> {
        let statements = [
            "SELECT FROM events WHERE id = ANY($1::bigint[]) ORDER BY id FOR UPDATE",
            r#"SELECT FROM deliveries WHERE event = ANY($1::bigint[]) ORDER BY event, target COLLATE "C" FOR UPDATE"#,
        ];
        let ids = || events.iter().map(|&event| params![event]);
        statements
            .into_iter()
            .try_for_each(|statement| self.queue_rows(statement, ids()))
    }

    fn erase_bodies(&mut self, events: &[EventId]) -> Result<()> {
        let list = id_list(events.iter().copied());
        self.execute(
            &format!("UPDATE bodies SET body = '', headers = '' WHERE event IN ({list})"),
            &[],
        )
    }

    fn overwrite_column(&mut self, _: &str, _: &str, _: &str) -> Result<()> {
        Ok(())
    }

    fn lock_deliveries<'a>(
        &'a mut self,
        ids: &'a BTreeSet<DeliveryId>,
    ) -> Reply<'a, Vec<LockedDelivery>> {
        async move {
            let statement =
                Statement::for_rows(&LOCK, ids.iter().map(|id| params![id.event, &id.target]))?;
            let [locked] = self.read([statement]).await?;
            read_all(&locked, |row| {
                Ok(LockedDelivery {
                    row: rows::read_delivery(row)?,
                    received_at: row.take()?,
                })
            })
        }
        .boxed()
    }

    fn insert_deliveries(&mut self, rows: &[DeliveryRow]) -> Result<()> {
        let is_new = |row: &&DeliveryRow| {
            row.state == State::Pending
                && row.replayed_at.is_none()
                && row.generation == 0
                && row.attempts == 0
        };
        let new = rows.iter().filter(is_new).map(|row| {
            params![
                row.id.event,
                &row.id.target,
                row.size,
                row.urgent,
                row.due_at,
                row.order_rule,
                row.order_key,
                row.sequence
            ]
        });
        self.queue_rows(INSERT_NEW, new)?;
        self.queue_rows(
            &INSERT,
            rows.iter()
                .filter(|row| !is_new(row))
                .map(rows::delivery_values),
        )
    }

    fn update_deliveries(&mut self, rows: &[DeliveryRow]) -> Result<()> {
        self.queue_rows(&UPDATE, rows.iter().map(rows::delivery_values))
    }

    fn insert_attempts(&mut self, rows: &[AttemptRow]) -> Result<()> {
        self.queue_rows(
            "INSERT INTO attempts (event, target, number, at, duration_ms, status, error, answer)
             SELECT * FROM unnest($1::bigint[], $2::text[], $3::bigint[], $4::bigint[], $5::bigint[],
                                  $6::bigint[], $7::text[], $8::text[])
             ON CONFLICT DO NOTHING",
            rows.iter().map(rows::attempt_values),
        )?;
        self.queue_rows(
            "DELETE FROM attempts USING unnest($1::bigint[], $2::text[], $3::bigint[]) expired(event, target, through)
             WHERE attempts.event = expired.event AND attempts.target = expired.target
               AND number > 1 AND number <= through",
            rows.iter().filter_map(rows::expired_attempt_values),
        )
    }
}
