//! Reads the leases of a pull target, and records how each one ends. Any replica can do so, without the lane's lease.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures_util::FutureExt;

use super::handle::Outbox;
use super::lanes;
use crate::model::{Attempt, Completion, EventId, LeaseAction, Receipt, RetryState, Transition};
use crate::store::error::Result;
use crate::store::metadata::{self, set_metadata};
use crate::store::rules::delivery::{DeliveryId, DeliveryRow};
use crate::store::sql::{Sql, params};
use crate::store::tables::deliveries::{self, Table};
use crate::store::tables::events;
use crate::store::transaction::{Change, Txn};
use crate::time::Timestamp;

pub struct LeaseUpdate {
    pub target: Arc<str>,
    pub receipts: BTreeSet<Receipt>,
    pub action: LeaseAction,
    pub is_ordered: bool,
    /// The target's retry policy.
    pub on_failure: Box<dyn Fn(&FailedLease) -> Transition + Send + Sync>,
}

pub struct FailedLease<'a> {
    pub event: EventId,
    pub backoff: &'a RetryState,
    pub attempt: &'a Attempt,
    pub now: Timestamp,
    pub lane_time: Timestamp,
}

#[derive(Debug, Default)]
pub struct UpdatedLeases {
    pub applied: usize,
    /// The attempt that each lease was, unless the leases were extended or released.
    pub completions: Vec<Completion>,
}

/// The metadata key that holds a pull target's last failure, as its time and its error with a space between.
pub fn last_error_key(target: &str) -> String {
    format!("pull {target} error")
}

pub async fn update(txn: &mut Txn<'_>, update: &LeaseUpdate) -> Result<UpdatedLeases> {
    let (target, now) = (&update.target, txn.now);
    let mut lane_time = now;
    if let LeaseAction::Nack { .. } | LeaseAction::Expire = update.action {
        lane_time = lanes::one(txn.sql(), target).await?.state.lane_time(now);
    }
    let id_of = |receipt: &Receipt| DeliveryId {
        event: receipt.event,
        target: target.clone(),
    };
    let ids: BTreeSet<_> = update.receipts.iter().map(id_of).collect();

    let locked = match update.is_ordered {
        true => txn.lock_with_queues(&ids).await?,
        false => txn.db.lock_deliveries(&ids).await?,
    };
    let unknown = locked.iter().filter(|locked| locked.received_at.is_none());
    let unknown: Vec<_> = unknown.map(|locked| locked.row.id.event).collect();
    let mut received_at = events::times_of_receipt(txn.sql(), &unknown).await?;
    received_at.extend(
        locked
            .iter()
            .filter_map(|locked| Some((locked.row.id.event, locked.received_at?))),
    );
    let mut changes: Vec<_> = locked
        .into_iter()
        .map(|locked| Change::new(locked.row))
        .collect();
    let mut rows: BTreeMap<_, _> = changes
        .iter_mut()
        .map(|change| (change.before.id.event, &mut change.after))
        .collect();

    let mut updated = UpdatedLeases::default();
    let mut attempts = Vec::new();
    for receipt in &update.receipts {
        let row = rows.get_mut(&receipt.event);
        let Some(row) = row.filter(|row| row.takes_lease_action(receipt, &update.action, now))
        else {
            continue;
        };
        updated.applied += 1;
        match update.action {
            LeaseAction::Extend(duration) => row.extend_lease(duration, now),
            LeaseAction::Release => row.end_lease(),
            _ => {
                let completion = Completion {
                    received_at: received_at.get(&receipt.event).copied(),
                    ..end_of_lease(row, receipt, update, now, lane_time)
                };
                attempts.extend(row.complete(&completion, now));
                updated.completions.push(completion);
            }
        }
        txn.notify_due(row);
    }
    let erased = txn.record_attempts(changes, &attempts).await?;
    let kept = attempts.iter().filter(|_| erased.is_empty());
    if let Some(error) = kept.rev().find_map(|row| row.attempt.error.as_ref()) {
        set_metadata(
            txn,
            &last_error_key(target),
            &format!("{} {error}", now.as_millis()),
        )?;
    }
    Ok(updated)
}

fn end_of_lease(
    row: &DeliveryRow,
    receipt: &Receipt,
    update: &LeaseUpdate,
    now: Timestamp,
    lane_time: Timestamp,
) -> Completion {
    let ended_at = row.state.lease().map_or(now, |lease| lease.until.min(now));
    let mut attempt = Attempt {
        at: receipt.taken_at,
        duration: ended_at.since(receipt.taken_at),
        ..Attempt::default()
    };
    match &update.action {
        LeaseAction::Ack { by } => attempt.answer = Some(format!("acknowledged by {by}")),
        LeaseAction::Nack { error, .. } => {
            attempt.error = Some(error.clone());
            attempt.is_shared = update.receipts.len() > 1;
        }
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
        labels: None,
        generation: row.generation,
        order_key: row.order_key,
        attempt_number: receipt.attempt,
        attempt,
        transition,
        completed_at: now,
    }
}

pub async fn expired(
    sql: &mut Sql,
    target: &str,
    now: Timestamp,
    limit: usize,
) -> Result<Vec<Receipt>> {
    let statement = format!(
        "SELECT {} FROM queue WHERE target = $1 AND state = 'leased' AND due_at <= $2 ORDER BY due_at LIMIT $3",
        Table::Queue.columns()
    );
    let rows = sql
        .all(&statement, &params![target, now, limit], deliveries::read)
        .await?;
    Ok(rows.iter().filter_map(DeliveryRow::receipt).collect())
}

pub async fn count(sql: &mut Sql, target: &str, now: Timestamp) -> Result<i64> {
    let statement =
        "SELECT count(*) FROM queue WHERE target = $1 AND state = 'leased' AND due_at > $2";
    Ok(sql
        .value(statement, &params![target, now])
        .await?
        .unwrap_or_default())
}

impl Outbox {
    /// Acknowledges, fails, extends or expires leases. A receipt that names no current lease is ignored.
    pub async fn update_worker_leases(&self, request: LeaseUpdate) -> Result<UpdatedLeases> {
        let write = self
            .backend
            .write(request, |txn, request| update(txn, request).boxed());
        write.await
    }

    /// The leases whose time has passed, and whose end has yet to be recorded.
    pub async fn expired_worker_leases(
        &self,
        target: Arc<str>,
        limit: usize,
    ) -> Result<Vec<Receipt>> {
        let args = (target, self.backend.clock.timestamp(), limit);
        let read = self.backend.read(args, |sql, (target, now, limit)| {
            expired(sql, target, *now, *limit).boxed()
        });
        read.await
    }

    /// How many deliveries workers hold now.
    pub async fn count_worker_leases(&self, target: Arc<str>) -> Result<i64> {
        let args = (target, self.backend.clock.timestamp());
        let read = self
            .backend
            .read(args, |sql, (target, now)| count(sql, target, *now).boxed());
        read.await
    }

    /// When a lease last ended in failure, and its error.
    pub async fn last_worker_error(&self, target: &str) -> Result<Option<(Timestamp, String)>> {
        let stored = self
            .backend
            .read(last_error_key(target), |sql, name: &String| {
                metadata::get(sql, name).boxed()
            })
            .await?;
        Ok(stored.and_then(|stored| {
            let (at, error) = stored.split_once(' ')?;
            Some((Timestamp::from_millis(at.parse().ok()?), error.into()))
        }))
    }
}
