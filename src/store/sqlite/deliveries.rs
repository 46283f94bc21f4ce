//! SQLite's statements for deliveries and their attempts.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use super::connection::{bind, ready};
use super::driver::SqliteDriver;
use crate::model::{Completion, EventId};
use crate::store::driver::{DeliveryDriver, LockedDelivery, TransactionDriver};
use crate::store::error::Result;
use crate::store::rows::{self, DELIVERY_COLUMNS};
use crate::store::rules::delivery::{AttemptRow, DeliveryId, DeliveryRow};
use crate::store::sql::{Reply, params};
use crate::time::Timestamp;

pub static FIND_DELIVERY: LazyLock<String> = LazyLock::new(|| {
    format!("SELECT {DELIVERY_COLUMNS} FROM deliveries WHERE event = ? AND target = ?")
});
static INSERT_DELIVERY: LazyLock<String> = LazyLock::new(|| {
    format!(
        "INSERT INTO deliveries ({DELIVERY_COLUMNS}) VALUES ({})",
        ["?"; rows::DELIVERY_COLUMN_COUNT].join(", ")
    )
});

impl SqliteDriver {
    fn update_first_successes(
        &mut self,
        target: &str,
        successes: &[Completion],
        now: Timestamp,
    ) -> Result<Vec<bool>> {
        let mut statement = self.connection.inner.prepare_cached(
            "UPDATE deliveries SET state = 'delivered', attempts = 1, due_at = NULL, scheduled_at = NULL, finished_at = ?,
                 first_at = ?, first_duration_ms = ?, first_status = ?, first_answer = ?
             WHERE event = ? AND target = ? AND size = ? AND state = 'pending' AND attempts = 0 AND generation = 0
               AND order_key IS NULL AND stage = 0 AND gave_up IS NULL AND leased_at IS NULL",
        )?;
        let record = |&Completion {
                          event,
                          size,
                          ref attempt,
                          ..
                      }: &Completion| {
            let values = params![
                now,
                attempt.at,
                attempt.duration,
                attempt.status,
                attempt.answer.as_ref(),
                event,
                target,
                size
            ];
            bind(&mut statement, values)?;
            Ok(statement.raw_execute()? == 1)
        };
        successes.iter().map(record).collect()
    }
}

impl DeliveryDriver for SqliteDriver {
    fn record_first_successes<'a>(
        &'a mut self,
        target: &'a str,
        successes: &'a [Completion],
        now: Timestamp,
    ) -> Reply<'a, Vec<bool>> {
        ready(self.update_first_successes(target, successes, now))
    }

    fn lock_events(&mut self, _: &[EventId]) -> Result<()> {
        Ok(())
    }

    /// A row that keeps its size is overwritten where it lies. One that shrank would make SQLite move its
    /// neighbours, and leave copies of them that a later erase could not reach.
    fn erase_bodies(&mut self, events: &[EventId]) -> Result<()> {
        self.connection.execute_each(
            "UPDATE bodies SET body = zeroblob(length(body)), headers = format('%*s', octet_length(headers), '')
             WHERE event = ?",
            events.iter().map(|&event| params![event]),
        )
    }

    fn overwrite_column(&mut self, table: &str, column: &str, condition: &str) -> Result<()> {
        let statement = format!(
            "UPDATE {table} SET {column} = format('%*s', octet_length({column}), '')
             WHERE {column} IS NOT NULL AND {condition}"
        );
        self.execute(&statement, &[])
    }

    fn lock_deliveries<'a>(
        &'a mut self,
        ids: &'a BTreeSet<DeliveryId>,
    ) -> Reply<'a, Vec<LockedDelivery>> {
        let wanted = ids.iter().map(|id| params![id.event, &id.target]);
        let found = self
            .connection
            .query_each(&FIND_DELIVERY, wanted, rows::read_delivery);
        let locked = |(_, row)| LockedDelivery {
            row,
            received_at: None,
        };
        ready(found.map(|found| found.into_iter().map(locked).collect()))
    }

    fn insert_deliveries(&mut self, rows: &[DeliveryRow]) -> Result<()> {
        self.connection
            .execute_each(&INSERT_DELIVERY, rows.iter().map(rows::delivery_values))
    }

    fn update_deliveries(&mut self, rows: &[DeliveryRow]) -> Result<()> {
        self.connection.execute_each(
            "UPDATE deliveries SET state = ?3, routing = ?6, generation = ?7, attempts = ?8, due_at = ?9,
                 scheduled_at = ?10, failures = ?11, failing_since = ?12, retry_at = ?13, not_before = ?14,
                 delayed_at = ?15, early_retry = ?16, was_unavailable = ?17, new_id = ?18, order_rule = ?19,
                 order_key = ?20, sequence = ?21, finished_at = ?22, first_at = ?23, first_duration_ms = ?24,
                 first_status = ?25, first_answer = ?26, stage = ?27, gave_up = ?28, replayed_at = ?29,
                 leased_at = ?30, leased_until = ?31, died_at = ?32
             WHERE event = ?1 AND target = ?2",
            rows.iter().map(rows::delivery_values),
        )
    }

    fn insert_attempts(&mut self, rows: &[AttemptRow]) -> Result<()> {
        self.connection.execute_each(
            "INSERT INTO attempts (event, target, number, at, duration_ms, status, error, answer)
             VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
            rows.iter().map(rows::attempt_values),
        )?;
        self.connection.execute_each(
            "DELETE FROM attempts WHERE event = ? AND target = ? AND number > 1 AND number <= ?",
            rows.iter().filter_map(rows::expired_attempt_values),
        )
    }
}
