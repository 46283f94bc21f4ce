//! PostgreSQL's statements for the shortcuts in `write::first_leases`.
//!
//! `coalesce` keeps the planner away from the partial indexes, so that rows are found by their primary key.

use std::sync::LazyLock;

use futures_util::FutureExt;

use super::session::Session;
use super::statement::{Rows, Statement, read_all};
use crate::model::{Attempt, EventId, WorkerLease};
use crate::store::driver::FirstLeaseDriver;
use crate::store::error::Result;
use crate::store::rows::{self, Acknowledged, UNTRIED};
use crate::store::sql::{Reply, Value, params};
use crate::time::Timestamp;

static LEASE: LazyLock<String> = LazyLock::new(|| {
    format!(
        "UPDATE deliveries SET leased_at = $3, leased_until = $4, scheduled_at = $3, due_at = $4
         WHERE event = ANY($1::bigint[]) AND target = $2 AND coalesce(due_at, 1) <= 0 AND leased_at IS NULL AND {UNTRIED}
           AND NOT EXISTS (SELECT FROM lanes WHERE target = $2 AND paused = 1)
         RETURNING event"
    )
});

static ACK: LazyLock<String> = LazyLock::new(|| {
    format!(
        "UPDATE deliveries SET state = 'delivered', attempts = 1, due_at = NULL, scheduled_at = NULL, finished_at = $3,
             first_at = $4, first_duration_ms = $5, first_answer = $6, leased_at = NULL, leased_until = NULL
         WHERE event = ANY($1::bigint[]) AND target = $2 AND leased_at = $4 AND coalesce(leased_until, 0) > $3
           AND coalesce(due_at, 0) > 0 AND {UNTRIED}
         RETURNING event, size, (SELECT received_at FROM events WHERE id = event)"
    )
});

impl Session {
    /// Runs a statement whose first parameter is the array of the events.
    async fn update_events(
        &mut self,
        text: &'static str,
        events: &[EventId],
        others: &[Value<'_>],
    ) -> Result<Rows> {
        let statement = Statement::for_rows(text, events.iter().map(|&event| params![event]))?;
        let [updated] = self
            .read([statement.map(|it| it.bind(others)).transpose()?])
            .await?;
        Ok(updated)
    }
}

impl FirstLeaseDriver for Session {
    fn take_first_leases<'a>(
        &'a mut self,
        target: &'a str,
        events: &'a [EventId],
        lease: WorkerLease,
    ) -> Reply<'a, Vec<EventId>> {
        async move {
            let others = params![target, lease.taken_at, lease.until];
            read_all(&self.update_events(&LEASE, events, &others).await?, |row| {
                row.take()
            })
        }
        .boxed()
    }

    fn ack_first_leases<'a>(
        &'a mut self,
        target: &'a str,
        events: &'a [EventId],
        attempt: &'a Attempt,
        now: Timestamp,
    ) -> Reply<'a, Vec<Acknowledged>> {
        async move {
            let others = params![
                target,
                now,
                attempt.at,
                attempt.duration,
                attempt.answer.as_ref()
            ];
            read_all(
                &self.update_events(&ACK, events, &others).await?,
                rows::read_acknowledged,
            )
        }
        .boxed()
    }
}
