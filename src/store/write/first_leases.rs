//! Shortcuts for the usual life of a pulled delivery: it has no order, is leased once, and is acknowledged.
//!
//! Each does what the rules in `rules::worker_lease` would, without reading whole rows, and leaves every other
//! delivery to those rules.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::transaction::Txn;
use crate::model::{
    Attempt, Completion, EventId, LeaseCandidate, Receipt, State, Transition, WorkerLease,
};
use crate::store::error::Result;
use crate::store::rows::Acknowledged;
use crate::time::Timestamp;

/// Leases those of the deliveries that are due and untried, and returns their receipts in the same order.
pub async fn lease(
    txn: &mut Txn<'_>,
    target: &str,
    deliveries: &[LeaseCandidate],
    duration: Duration,
) -> Result<Vec<Receipt>> {
    let taken_at = txn.now;
    let lease = WorkerLease {
        taken_at,
        until: taken_at + duration,
    };
    let mut events = Vec::from_iter(deliveries.iter().map(|it| it.event));
    let leased = BTreeSet::from_iter(txn.db.take_first_leases(target, &events, lease).await?);
    events.retain(|event| leased.contains(event));
    let receipt = |event| Receipt {
        event,
        attempt: 1,
        taken_at,
    };
    Ok(events.into_iter().map(receipt).collect())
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
        let attempt = Attempt {
            at,
            duration: now.since(at),
            answer: Some(answer.into()),
            ..Attempt::default()
        };
        let acknowledged = txn
            .db
            .ack_first_leases(target, &events, &attempt, now)
            .await?;
        for Acknowledged {
            event,
            size,
            received_at,
        } in acknowledged
        {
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
                attempt: attempt.clone(),
                transition: Transition::Delivered,
                call: None,
                completed_at: now,
            });
        }
    }
    Ok(completions)
}
