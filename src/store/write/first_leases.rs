//! Shortcuts for the usual life of a pulled delivery: it has no order, is leased once, and is acknowledged.
//!
//! Each is one statement that does what the rules in `rules::worker_lease` would, without reading the rows. It
//! leaves every other delivery to those rules. `coalesce` keeps the planner away from the partial indexes.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::transaction::Txn;
use crate::model::{Attempt, Completion, EventId, Receipt, State, Transition};
use crate::store::error::Result;
use crate::store::sql::{Row, id_list, params};
use crate::time::Timestamp;

const UNTRIED: &str = "attempts = 0 AND generation = 0 AND coalesce(order_key, 0) = 0 AND stage = 0 AND gave_up IS NULL";

/// Leases those of the deliveries that are due and untried, and returns their events.
pub async fn lease(
    txn: &mut Txn<'_>,
    target: &str,
    events: &[EventId],
    until: Timestamp,
) -> Result<Vec<EventId>> {
    if events.is_empty() {
        return Ok(Vec::new());
    }
    let statement = format!(
        "UPDATE deliveries SET leased_at = $2, leased_until = $3, scheduled_at = $2, due_at = $3
         WHERE target = $1 AND event IN ({}) AND coalesce(due_at, 1) <= 0 AND leased_at IS NULL AND {UNTRIED} RETURNING event",
        id_list(events.iter().copied())
    );
    let now = txn.now;
    txn.sql()
        .column(&statement, &params![target, now, until])
        .await
}

/// Records the success of those of the leases that are a delivery's first attempt, and that have not expired.
pub async fn ack<'a>(
    txn: &mut Txn<'_>,
    target: &Arc<str>,
    receipts: impl Iterator<Item = &'a Receipt>,
    answer: &str,
) -> Result<Vec<Completion>> {
    let now = txn.now;
    let mut by_time = BTreeMap::<Timestamp, Vec<EventId>>::new();
    for receipt in receipts.filter(|it| it.attempt == 1) {
        by_time
            .entry(receipt.taken_at)
            .or_default()
            .push(receipt.event);
    }
    let mut completions = Vec::new();
    for (at, events) in by_time {
        let statement = format!(
            "UPDATE deliveries SET state = 'delivered', attempts = 1, due_at = NULL, scheduled_at = NULL, finished_at = $2,
                 first_at = $3, first_duration_ms = $4, first_answer = $5, leased_at = NULL, leased_until = NULL
             WHERE target = $1 AND event IN ({}) AND leased_at = $3 AND coalesce(leased_until, 0) > $2 AND coalesce(due_at, 0) > 0
               AND {UNTRIED}
             RETURNING event, size, (SELECT received_at FROM events WHERE id = event)",
            id_list(events)
        );
        let duration = now.since(at);
        let read = |row: &mut Row| Ok((row.take()?, row.take()?, row.take()?));
        let acknowledged = txn
            .sql()
            .all(
                &statement,
                &params![target, now, at, duration, answer],
                read,
            )
            .await?;
        for (event, size, received_at) in acknowledged {
            txn.counters
                .count_delivery(target, State::Pending, size, -1);
            txn.counters
                .count_delivery(target, State::Delivered, size, 1);
            completions.push(Completion {
                event,
                received_at,
                size: Some(size),
                generation: 0,
                order_key: None,
                attempt_number: 1,
                attempt: Attempt {
                    at,
                    duration,
                    ..Attempt::default()
                },
                transition: Transition::Delivered,
                call: None,
                completed_at: now,
            });
        }
    }
    Ok(completions)
}
