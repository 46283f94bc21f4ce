//! The writes that a lane makes: recording its attempts, and adjusting the schedule of its backlog.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;

use super::handle::Outbox;
use super::lanes::{self, LaneLoad, SavedLane};
use crate::model::{Completion, GiveUp, Order};
use crate::store::codec::LANES;
use crate::store::error::Result;
use crate::store::lease::{LaneLease, ReplicaLease};
use crate::store::rules::delivery::{DeliveryId, DeliveryRow, EventSummary, QueueId};
use crate::store::sql::params;
use crate::store::tables::deliveries::encode_order_rule;
use crate::store::transaction::{Barrier, Change, ERASED_ERROR, Txn};
use crate::time::Timestamp;

#[derive(Debug, Default)]
pub struct CompletionBatch {
    /// In the order in which the attempts ended.
    pub completions: Vec<Completion>,
    /// The lane's state, if it has changed.
    pub state: Option<SavedLane>,
}

pub async fn apply_completions(
    txn: &mut Txn<'_>,
    lane: &LaneLease,
    batch: &CompletionBatch,
) -> Result<()> {
    txn.db.check_lease(&lane.lease)?;
    let completions = &batch.completions;
    let id_of = |completion: &Completion| DeliveryId {
        event: completion.event,
        target: lane.target.clone(),
    };
    let queue_of = |completion: &Completion| {
        completion.order_key.map(|key| QueueId {
            key,
            target: lane.target.clone(),
        })
    };
    txn.lock_queues(completions.iter().filter_map(queue_of))?;
    let ids: BTreeSet<_> = completions.iter().map(id_of).collect();
    let mut locked = txn.db.lock_deliveries(&ids).await?;
    locked.sort_unstable_by_key(|locked| locked.row.id.event);
    let (mut changes, received_at): (Vec<_>, Vec<_>) = locked
        .into_iter()
        .map(|locked| (Change::new(locked.row), locked.received_at))
        .unzip();
    let mut attempts = Vec::new();
    for completion in completions {
        // A standby that is promoted while it lags reuses the ids of the events that it never received.
        if let Ok(at) =
            changes.binary_search_by_key(&completion.event, |change| change.before.id.event)
            && received_at[at]
                .zip(completion.received_at)
                .is_none_or(|(stored, sent)| stored == sent)
        {
            attempts.extend(changes[at].after.complete(completion, txn.now));
            txn.tally.add_labels(completion);
        }
    }
    let erased = txn.record_attempts(changes, &attempts).await?;
    let Some(state) = &batch.state else {
        return Ok(());
    };
    let is_erased = |error: &String| {
        completions.iter().any(|completion| {
            erased.contains(&completion.event) && completion.attempt.error.as_ref() == Some(error)
        })
    };
    let last_error = state.last_error.as_ref().map(|error| {
        if !state.holding && is_erased(error) {
            ERASED_ERROR
        } else {
            error
        }
    });
    save_state(txn, &lane.target, state, last_error)
}

/// The lane remembers its last error, so that is written only when it is new. It would otherwise undo an erase.
fn save_state(
    txn: &mut Txn,
    target: &Arc<str>,
    state: &SavedLane,
    last_error: Option<&str>,
) -> Result<()> {
    let last_error = LANES
        .row(&txn.keyring, &params![target])
        .encrypt_optional("last_error", last_error)?;
    // Workers get nothing while the backlog is being put in order, so they must look again.
    txn.notifications.wake_workers(target);
    let (gap_wait, order_expression) = encode_order_rule(state.order_rule);
    txn.db.execute(
        "INSERT INTO lanes (target, holding, retry_after_until, last_error, last_error_at, suspended_ms,
                            suspended_since, gap_wait_ms, order_expression, settled_revision, needs_reorder, failure_run)
         VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12)
         ON CONFLICT (target) DO UPDATE SET holding = $2, retry_after_until = $3,
             last_error = CASE WHEN lanes.last_error_at = $5 AND lanes.failure_run >= $12 THEN lanes.last_error ELSE $4 END,
             last_error_at = $5, suspended_ms = $6, suspended_since = $7, gap_wait_ms = $8, order_expression = $9,
             settled_revision = $10, needs_reorder = $11, failure_run = $12",
        &params![
            target,
            state.holding,
            state.retry_after_until,
            last_error.as_deref(),
            state.last_error_at,
            state.suspended_ms,
            state.suspended_since,
            gap_wait,
            order_expression,
            state.settled_revision,
            state.needs_reorder,
            state.failure_run,
        ],
    )
}

/// A change to when a pending delivery is sent.
#[derive(Clone, Copy)]
pub enum Adjustment {
    RetryEarly {
        recovered_at: Timestamp,
    },
    Reschedule {
        step: Duration,
    },
    Reorder {
        event: EventSummary,
        order: Option<Order>,
    },
    /// The delivery is dated in the future, so the clock has been set back. Its age counts from now.
    RestartAge,
    Sample,
    ExpireIfTooLate,
    /// It applies only if the delivery has not been replayed again since it was read.
    Expire {
        replayed_at: Option<Timestamp>,
        reports_failures: bool,
    },
}

impl Adjustment {
    fn apply(self, row: &mut DeliveryRow, now: Timestamp) {
        match self {
            Self::RetryEarly { recovered_at } => row.retry_early(recovered_at, now),
            Self::Reschedule { step } => row.reschedule(step, now),
            Self::Sample => row.retry_as_sample(now),
            Self::ExpireIfTooLate => row.expire_if_too_late(now),
            Self::RestartAge => row.replayed_at = Some(now),
            Self::Reorder { event, order } => row.set_order(&event, order),
            Self::Expire {
                replayed_at,
                reports_failures,
            } => {
                if row.state.awaits_target() && row.replayed_at == replayed_at {
                    row.give_up(GiveUp::MaxAge, reports_failures, now);
                }
            }
        }
    }
}

/// Applies each adjustment to its delivery. The rows that are given were read without a lock, and serve only
/// to tell which queues must be locked.
pub async fn adjust(
    txn: &mut Txn<'_>,
    lease: &ReplicaLease,
    planned: &[(DeliveryRow, Adjustment)],
) -> Result<()> {
    txn.db.check_lease(lease)?;
    let mut queues = Vec::new();
    let mut adjustments = BTreeMap::new();
    for (row, adjustment) in planned {
        let mut adjusted = row.clone();
        adjustment.apply(&mut adjusted, txn.now);
        queues.extend(row.queue().into_iter().chain(adjusted.queue()));
        adjustments.insert(row.id.clone(), adjustment);
    }
    txn.lock_queues(queues)?;
    let ids: BTreeSet<_> = adjustments.keys().cloned().collect();
    let mut changes = Vec::new();
    for locked in txn.db.lock_deliveries(&ids).await? {
        let mut change = Change::new(locked.row);
        if let Some(adjustment) = adjustments.get(&change.before.id) {
            adjustment.apply(&mut change.after, txn.now);
        }
        if change.after.gave_up != change.before.gave_up
            || change.after.replayed_at != change.before.replayed_at
        {
            txn.invalidate(&change.after.id);
        }
        if change.after.state != change.before.state {
            txn.notifications.wake_workers(&change.after.id.target);
        }
        changes.push(change);
    }
    txn.update_deliveries(changes)?;
    txn.advance_queues(Barrier::Keep).await
}

impl Outbox {
    pub async fn lane_load(&self, target: Arc<str>) -> Result<Option<LaneLoad>> {
        Ok(self
            .backend
            .read(target, |sql, target| lanes::one(sql, target).boxed())
            .await?
            .load)
    }

    pub async fn save_lane_load(&self, lane: LaneLease, load: LaneLoad) -> Result<()> {
        let write = self.backend.write((lane, load), |txn, (lane, load)| {
            let statement = "INSERT INTO lanes (target, concurrency, in_flight, sending) VALUES ($1, $2, $3, $4)
                             ON CONFLICT (target) DO UPDATE SET concurrency = $2, in_flight = $3, sending = $4";
            async move {
                txn.db.check_lease(&lane.lease)?;
                txn.db.execute(
                    statement,
                    &params![&lane.target, load.limit, load.in_flight, load.sending],
                )
            }
            .boxed()
        });
        write.await
    }

    /// Records attempts and their transitions. Writing the same batch again changes nothing.
    pub async fn complete(&self, lane: LaneLease, batch: Arc<CompletionBatch>) -> Result<()> {
        let write = self.backend.write((lane, batch), |txn, (lane, batch)| {
            apply_completions(txn, lane, batch).boxed()
        });
        write.await
    }
}
