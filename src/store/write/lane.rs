//! The writes that a lane makes: recording its attempts, and adjusting the schedule of its backlog.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::transaction::{Change, QueueHold, Txn};
use super::{erase, tool_results};
use crate::model::{CallProgress, Completion, GiveUp, Order, Stage, State};
use crate::store::error::Result;
use crate::store::lease::Lease;
use crate::store::query::lanes::LaneState;
use crate::store::rules::delivery::{DeliveryId, DeliveryRow, EventSummary, QueueId};
use crate::store::sql::params;
use crate::time::Timestamp;

/// Names the lane that makes a write, and proves that it may.
#[derive(Clone)]
pub struct LaneLease {
    pub target: Arc<str>,
    pub lease: Lease,
}

#[derive(Debug, Default)]
pub struct CompletionBatch {
    /// In the order in which the attempts ended.
    pub completions: Vec<Completion>,
    /// The lane's state, if it has changed.
    pub state: Option<LaneState>,
}

pub async fn apply_completions(
    txn: &mut Txn<'_>,
    lane: &LaneLease,
    batch: &CompletionBatch,
) -> Result<()> {
    txn.db.check_lease(&lane.lease)?;
    let completions = record_first_successes(txn, &lane.target, &batch.completions).await?;
    let id_of = |it: &Completion| DeliveryId {
        event: it.event,
        target: lane.target.clone(),
    };
    let queue_of = |it: &Completion| {
        it.order_key.map(|key| QueueId {
            key,
            target: lane.target.clone(),
        })
    };
    txn.lock_queues(completions.iter().copied().filter_map(queue_of))?;
    let ids = BTreeSet::from_iter(completions.iter().copied().map(id_of));
    let mut rows = BTreeMap::new();
    for locked in txn.db.lock_deliveries(&ids).await? {
        rows.insert(
            locked.row.id.event,
            (Change::new(locked.row), locked.received_at),
        );
    }
    let mut attempts = Vec::new();
    for completion in completions {
        // A standby that is promoted while it lags reuses the ids of the events that it never received.
        if let Some((change, received_at)) = rows.get_mut(&completion.event)
            && received_at
                .zip(completion.received_at)
                .is_none_or(|(stored, sent)| stored == sent)
        {
            let had_result = change.after.stage == Stage::Answered;
            attempts.extend(change.after.complete(completion, txn.now));
            if let Some(CallProgress::Answered(result)) = &completion.call
                && !had_result
                && change.after.stage == Stage::Answered
            {
                tool_results::save_answer(txn, &change.after.id, result)?;
            }
        }
    }
    let changes = Vec::from_iter(rows.into_values().map(|(change, _)| change));
    let erased = erase::erased_meanwhile(txn, &changes).await?;
    txn.update_deliveries(changes)?;
    if txn.db.keeps_history() {
        txn.db.insert_attempts(&attempts)?;
    }
    erase::erase_answers(txn, &erased)?;
    txn.advance_queues(QueueHold::Keep).await?;
    batch
        .state
        .as_ref()
        .map_or(Ok(()), |state| save_state(txn, &lane.target, state))
}

/// Returns the completions that are left for the general rules. The shortcut locks rows by itself, so it is not
/// mixed with those rules, which would break the order of locks.
async fn record_first_successes<'a>(
    txn: &mut Txn<'_>,
    target: &Arc<str>,
    completions: &'a [Completion],
) -> Result<Vec<&'a Completion>> {
    if !completions.iter().all(Completion::is_first_success) {
        return Ok(completions.iter().collect());
    }
    let recorded = txn
        .db
        .record_first_successes(target, completions, txn.now)
        .await?;
    let mut left = Vec::new();
    for (completion, was_recorded) in completions.iter().zip(recorded) {
        match completion.size.filter(|_| was_recorded) {
            Some(size) => {
                txn.counters
                    .count_delivery(target, State::Pending, size, -1);
                txn.counters
                    .count_delivery(target, State::Delivered, size, 1);
            }
            None => left.push(completion),
        }
    }
    Ok(left)
}

fn save_state(txn: &mut Txn, target: &str, state: &LaneState) -> Result<()> {
    txn.db.execute(
        "INSERT INTO lanes (target, holding, retry_after_until, last_error, last_error_at, suspended_ms,
                            suspended_since, order_rule, settled_revision, needs_reorder, failure_run)
         VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)
         ON CONFLICT (target) DO UPDATE SET holding = $2, retry_after_until = $3, last_error = $4,
             last_error_at = $5, suspended_ms = $6, suspended_since = $7, order_rule = $8, settled_revision = $9,
             needs_reorder = $10, failure_run = $11",
        &params![
            target,
            state.holding,
            state.retry_after_until,
            state.last_error.as_ref(),
            state.last_error_at,
            state.suspended_ms,
            state.suspended_since,
            state.order_rule,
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
            Self::RestartAge => row.replayed_at = Some(now),
            Self::Reorder { event, order } => row.set_order(&event, order),
            Self::Expire {
                replayed_at,
                reports_failures,
            } => {
                if row.awaits_target() && row.replayed_at == replayed_at {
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
    lease: &Lease,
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
    let ids = BTreeSet::from_iter(adjustments.keys().cloned());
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
        changes.push(change);
    }
    txn.update_deliveries(changes)?;
    txn.advance_queues(QueueHold::Keep).await
}
