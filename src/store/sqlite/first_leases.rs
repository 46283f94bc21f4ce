//! SQLite's statements for the shortcuts in `write::first_leases`.

use std::sync::LazyLock;

use super::connection::{bind, ready, run_now};
use super::driver::SqliteDriver;
use crate::model::{Attempt, EventId, WorkerLease};
use crate::store::driver::FirstLeaseDriver;
use crate::store::error::Result;
use crate::store::query::lanes;
use crate::store::rows::{self, Acknowledged, UNTRIED};
use crate::store::sql::{Reply, params};
use crate::time::Timestamp;

static LEASE: LazyLock<String> = LazyLock::new(|| {
    format!(
        "UPDATE deliveries SET leased_at = ?3, leased_until = ?4, scheduled_at = ?3, due_at = ?4
         WHERE event = ?1 AND target = ?2 AND due_at <= 0 AND leased_at IS NULL AND {UNTRIED}"
    )
});

/// A query and an update together are faster than an update with `RETURNING`, which makes a table for each row.
static FIND_LEASED: LazyLock<String> = LazyLock::new(|| {
    format!(
        "SELECT event, size, (SELECT received_at FROM events WHERE id = event) FROM deliveries
         WHERE event = ? AND target = ? AND leased_at = ? AND leased_until > ? AND due_at > 0 AND {UNTRIED}"
    )
});

impl SqliteDriver {
    fn lease_each(
        &mut self,
        target: &str,
        events: &[EventId],
        lease: WorkerLease,
    ) -> Result<Vec<EventId>> {
        if run_now(lanes::one(&mut self.connection, target))?
            .control
            .paused
        {
            return Ok(Vec::new());
        }
        let mut statement = self.connection.inner.prepare_cached(&LEASE)?;
        let mut leased = Vec::with_capacity(events.len());
        for &event in events {
            bind(
                &mut statement,
                params![event, target, lease.taken_at, lease.until],
            )?;
            if statement.raw_execute()? == 1 {
                leased.push(event);
            }
        }
        Ok(leased)
    }

    fn ack_each(
        &mut self,
        target: &str,
        events: &[EventId],
        attempt: &Attempt,
        now: Timestamp,
    ) -> Result<Vec<Acknowledged>> {
        let wanted = events
            .iter()
            .map(|&event| params![event, target, attempt.at, now]);
        let found = self
            .connection
            .query_each(&FIND_LEASED, wanted, rows::read_acknowledged)?;
        let found = Vec::from_iter(found.into_iter().map(|(_, it)| it));
        self.connection.execute_each(
            "UPDATE deliveries SET state = 'delivered', attempts = 1, due_at = NULL, scheduled_at = NULL, finished_at = ?,
                 first_at = ?, first_duration_ms = ?, first_answer = ?, leased_at = NULL, leased_until = NULL
             WHERE event = ? AND target = ?",
            found.iter().map(|it| params![now, attempt.at, attempt.duration, attempt.answer.as_ref(), it.event, target]),
        )?;
        Ok(found)
    }
}

impl FirstLeaseDriver for SqliteDriver {
    fn take_first_leases<'a>(
        &'a mut self,
        target: &'a str,
        events: &'a [EventId],
        lease: WorkerLease,
    ) -> Reply<'a, Vec<EventId>> {
        ready(self.lease_each(target, events, lease))
    }

    fn ack_first_leases<'a>(
        &'a mut self,
        target: &'a str,
        events: &'a [EventId],
        attempt: &'a Attempt,
        now: Timestamp,
    ) -> Reply<'a, Vec<Acknowledged>> {
        ready(self.ack_each(target, events, attempt, now))
    }
}
