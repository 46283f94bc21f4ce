//! Gives the deliveries of a pull target to workers, and records how each lease ends.
//!
//! Any replica can make these writes, so none of them needs the lane's lease. Deliveries are read first, and
//! are leased only if they have not changed since. `SKIP LOCKED` cannot be used in place of that, because a
//! delivery's order queue must be locked before the delivery is.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::backfill::set_metadata;
use super::transaction::{Change, QueueHold, Txn};
use super::{erase, first_leases};
use crate::model::{
    Attempt, Backoff, Completion, EventId, LeaseAction, LeaseCandidate, OrderKey, Receipt,
    Transition,
};
use crate::store::error::Result;
use crate::store::query::{lanes, worker_leases};
use crate::store::rules::delivery::{AttemptRow, DeliveryId, DeliveryRow, QueueId};
use crate::time::Timestamp;

pub struct LeaseRequest {
    pub target: Arc<str>,
    pub deliveries: Vec<LeaseCandidate>,
    /// The results of deliveries that were due too, but that can never be sent.
    pub unsendable: Vec<Completion>,
    pub duration: Duration,
}

pub struct LeaseUpdate {
    pub target: Arc<str>,
    pub receipts: BTreeSet<Receipt>,
    pub action: LeaseAction,
    /// The target's retry policy.
    pub on_failure: Box<dyn Fn(&FailedLease) -> Transition + Send + Sync>,
}

pub struct FailedLease<'a> {
    pub event: EventId,
    pub backoff: &'a Backoff,
    pub attempt: &'a Attempt,
    pub now: Timestamp,
    pub lane_time: Timestamp,
}

#[derive(Debug, Default)]
pub struct UpdatedLeases {
    pub applied: usize,
    /// The attempt that each lease was, unless the leases were extended.
    pub completions: Vec<Completion>,
}

/// The metadata key that holds a pull target's last failure, as its time and its error with a space between.
pub fn last_error_key(target: &str) -> String {
    format!("pull {target} error")
}

async fn lock(
    txn: &mut Txn<'_>,
    target: &Arc<str>,
    deliveries: impl Iterator<Item = (EventId, Option<OrderKey>)>,
) -> Result<BTreeMap<EventId, Change>> {
    let mut ids = BTreeSet::new();
    let mut queues = Vec::new();
    for (event, key) in deliveries {
        ids.insert(DeliveryId {
            event,
            target: target.clone(),
        });
        queues.extend(key.map(|key| QueueId {
            key,
            target: target.clone(),
        }));
    }
    txn.lock_queues(queues)?;
    let locked = txn.db.lock_deliveries(&ids).await?.into_iter();
    Ok(locked
        .map(|it| (it.row.id.event, Change::new(it.row)))
        .collect())
}

async fn save(
    txn: &mut Txn<'_>,
    target: &str,
    rows: BTreeMap<EventId, Change>,
    attempts: &[AttemptRow],
) -> Result<()> {
    let changes = Vec::from_iter(rows.into_values());
    let erased = erase::erased_meanwhile(txn, &changes).await?;
    txn.update_deliveries(changes)?;
    if txn.db.keeps_history() {
        txn.db.insert_attempts(attempts)?;
    }
    erase::erase_answers(txn, &erased)?;
    txn.advance_queues(QueueHold::Keep).await?;
    let kept = attempts
        .iter()
        .filter(|row| !erased.contains(&row.delivery.event));
    match kept.rev().find_map(|row| row.attempt.error.as_ref()) {
        Some(error) => set_metadata(
            txn,
            &last_error_key(target),
            &format!("{} {error}", txn.now.as_millis()),
        ),
        None => Ok(()),
    }
}

/// Returns a receipt for each delivery that was still free. There is none if the target has been paused since.
pub async fn lease(txn: &mut Txn<'_>, request: &LeaseRequest) -> Result<Vec<Receipt>> {
    let is_untried =
        |it: &LeaseCandidate| it.attempts == 0 && it.generation == 0 && it.order_key.is_none();
    // The shortcut locks rows by itself, so mixing it with the rules would break the order of locks.
    if request.unsendable.is_empty() && request.deliveries.iter().all(is_untried) {
        let receipts =
            first_leases::lease(txn, &request.target, &request.deliveries, request.duration)
                .await?;
        if !receipts.is_empty() {
            return Ok(receipts);
        }
    }
    if lanes::one(txn.sql(), &request.target).await?.control.paused {
        return Ok(Vec::new());
    }
    let wanted = request.deliveries.iter().map(|it| (it.event, it.order_key));
    let unsendable = request.unsendable.iter().map(|it| (it.event, it.order_key));
    let mut rows = lock(txn, &request.target, wanted.chain(unsendable)).await?;
    let mut receipts = Vec::new();
    for delivery in &request.deliveries {
        if let Some(change) = rows.get_mut(&delivery.event) {
            receipts.extend(change.after.take_lease(delivery, request.duration, txn.now));
        }
    }
    let mut attempts = Vec::new();
    for completion in &request.unsendable {
        if let Some(change) = rows
            .get_mut(&completion.event)
            .filter(|it| it.after.lease.is_none())
        {
            attempts.extend(change.after.complete(completion, txn.now));
        }
    }
    save(txn, &request.target, rows, &attempts).await?;
    Ok(receipts)
}

pub async fn update(txn: &mut Txn<'_>, update: &LeaseUpdate) -> Result<UpdatedLeases> {
    let now = txn.now;
    let mut updated = UpdatedLeases::default();
    if let LeaseAction::Ack { by } = &update.action {
        let answer = acknowledged_by(by);
        updated.completions =
            first_leases::ack(txn, &update.target, update.receipts.iter(), &answer).await?;
        updated.applied = updated.completions.len();
        if updated.applied == update.receipts.len() {
            return Ok(updated);
        }
    }
    let events = update.receipts.iter().map(|receipt| receipt.event);
    let details = worker_leases::details(txn.sql(), &update.target, events).await?;
    let received_at = BTreeMap::from_iter(details.iter().map(|it| (it.event, it.received_at)));
    let mut lane_time = now;
    if matches!(
        update.action,
        LeaseAction::Nack { .. } | LeaseAction::Expire
    ) {
        lane_time = lanes::one(txn.sql(), &update.target)
            .await?
            .state
            .lane_time(now);
    }
    let keys = details.iter().map(|it| (it.event, it.order_key));
    let mut rows = lock(txn, &update.target, keys).await?;

    let mut attempts = Vec::new();
    for receipt in &update.receipts {
        let row = rows.get_mut(&receipt.event).map(|change| &mut change.after);
        let Some(row) = row.filter(|row| row.takes_lease_action(receipt, &update.action, now))
        else {
            continue;
        };
        updated.applied += 1;
        if let LeaseAction::Extend(duration) = update.action {
            row.extend_lease(duration, now);
            continue;
        }
        let completion = Completion {
            received_at: received_at.get(&receipt.event).copied(),
            ..end_of_lease(row, receipt, update, now, lane_time)
        };
        attempts.extend(row.complete(&completion, now));
        updated.completions.push(completion);
    }
    save(txn, &update.target, rows, &attempts).await?;
    Ok(updated)
}

fn acknowledged_by(token: &str) -> String {
    format!("acknowledged by {token}")
}

fn end_of_lease(
    row: &DeliveryRow,
    receipt: &Receipt,
    update: &LeaseUpdate,
    now: Timestamp,
    lane_time: Timestamp,
) -> Completion {
    let ended_at = row.lease.map_or(now, |lease| lease.until.min(now));
    let mut attempt = Attempt {
        at: receipt.taken_at,
        duration: ended_at.since(receipt.taken_at),
        ..Attempt::default()
    };
    match &update.action {
        LeaseAction::Ack { by } => attempt.answer = Some(acknowledged_by(by)),
        LeaseAction::Nack { error, .. } => attempt.error = Some(error.clone()),
        _ => attempt.error = Some("the lease expired before the worker answered".into()),
    }
    let transition = match attempt.error {
        None => Transition::Delivered,
        Some(_) => (update.on_failure)(&FailedLease {
            event: receipt.event,
            backoff: &row.backoff,
            attempt: &attempt,
            now,
            lane_time,
        }),
    };
    Completion {
        event: receipt.event,
        received_at: None,
        size: None,
        generation: row.generation,
        order_key: row.order_key,
        attempt_number: receipt.attempt,
        attempt,
        transition,
        call: None,
        completed_at: now,
    }
}
