//! The writes that an operator asks for: pause, resume, cancel and replay.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use futures_util::FutureExt;

use crate::model::{Attempt, Destination, EventId, GiveUp, Order, State, random_id};
use crate::store::admin::handle::Admin;
use crate::store::driver::Growth;
use crate::store::error::Result;
use crate::store::rules::delivery::{
    AttemptRow, DeliveryId, DeliveryRow, EventSummary, QueueId, Routing,
};
use crate::store::rules::order::BulkId;
use crate::store::sql::{Row, id_list, params};
use crate::store::tables::events::{self, History};
use crate::store::transaction::{Barrier, Change, Txn};
use crate::time::Timestamp;

const EXCLUDED: &str = "canceled by a replay, because the target's filters exclude this event; \
                        `replay --to` sends it regardless";

pub fn set_paused(txn: &mut Txn, target: &Arc<str>, paused: bool) -> Result<()> {
    let signals = txn.notifications.to(target);
    signals.pause = paused;
    signals.refresh = true;
    // The lane stops its own clock when it sees the pause, but it may be shut down before it does.
    txn.db.execute(
        "INSERT INTO lanes (target, paused, suspended_since) VALUES ($1, $2, $3)
         ON CONFLICT (target) DO UPDATE SET paused = $2, suspended_since = coalesce(lanes.suspended_since, $3)",
        &params![target, paused, paused.then_some(txn.now)],
    )?;
    if paused {
        Ok(())
    } else {
        request_retry(txn, target)
    }
}

fn request_retry(txn: &mut Txn, target: &str) -> Result<()> {
    txn.db.execute(
        "UPDATE lanes SET retry_requests = retry_requests + 1, retry_after_until = NULL WHERE target = $1",
        &params![target],
    )
}

/// One planned change to one delivery.
pub struct Step {
    pub event: EventSummary,
    pub id: DeliveryId,
    /// The delivery as it was when the step was planned, or `None` if it does not exist. The step is
    /// skipped if the delivery has changed state since.
    pub planned_from: Option<DeliveryRow>,
    pub kind: StepKind,
}

pub enum StepKind {
    Cancel,
    /// Cancels a pending tool call, whose agent must first be told.
    FailCall(GiveUp),
    /// A replay found a tool call that Omnara has completed.
    LeaveCall,
    UndoCancel {
        order: Option<Order>,
    },
    /// The destination has a filter error if the target's filter fails on the event.
    Replay {
        destination: Destination,
        routing: Routing,
        new_id: bool,
    },
    /// A replay found that the target's filters do not take the event.
    Exclude,
}

impl StepKind {
    /// The step that cancels this delivery. `cause` is what the agent is told, if its target runs tools.
    pub fn cancel(row: &DeliveryRow, runs_tools: bool, cause: GiveUp) -> Self {
        match runs_tools && row.state.is_pending() {
            true => Self::FailCall(cause),
            false => Self::Cancel,
        }
    }
}

impl Step {
    /// Whether the step would change the delivery as it was when the step was planned.
    pub fn would_apply(&self) -> bool {
        self.apply(self.planned_from.as_ref(), Timestamp::EPOCH)
            .is_some()
    }

    /// Whether the step makes the delivery pending.
    pub fn replays(&self) -> bool {
        matches!(&self.kind, StepKind::Replay { destination, .. } if destination.filter_error.is_none())
    }

    /// Whether the step is a replay that the target's filters have prevented.
    pub fn is_filtered_out(&self) -> bool {
        matches!(self.kind, StepKind::Replay { .. } | StepKind::Exclude) && !self.replays()
    }

    /// Whether the step cancels a dead delivery because the target's filters exclude its event.
    pub fn cancels_excluded(&self) -> bool {
        matches!(self.kind, StepKind::Exclude) && self.would_apply()
    }

    /// Whether the step sends an event to a target that has received it.
    pub fn resends(&self) -> bool {
        self.replays()
            && self
                .planned_from
                .as_ref()
                .is_some_and(|row| row.state.group() == State::Delivered)
    }

    /// Returns the delivery's new row, with the attempt that explains it if it needs one. Returns `None`
    /// if the step does not apply.
    fn apply(
        &self,
        current: Option<&DeliveryRow>,
        now: Timestamp,
    ) -> Option<(DeliveryRow, Option<AttemptRow>)> {
        if current.map(|row| row.state.group())
            != self.planned_from.as_ref().map(|row| row.state.group())
        {
            return None;
        }
        match &self.kind {
            StepKind::Cancel => {
                let mut row = current?.clone();
                row.cancel(now).then_some((row, None))
            }
            StepKind::FailCall(cause) => {
                let mut row = current?.clone();
                row.fail_call(*cause, now).then_some((row, None))
            }
            StepKind::LeaveCall => None,
            StepKind::UndoCancel { order } => {
                let mut row = current?.clone();
                row.undo_cancel(&self.event, *order, now)
                    .then_some((row, None))
            }
            // A delivery that never passed the filter was never wanted, so it leaves the dead letters.
            StepKind::Exclude => {
                let mut row = current
                    .filter(|row| row.routing == Routing::FilterFailed)?
                    .clone();
                row.cancel(now).then_some(())?;
                row.attempts += 1;
                let attempt = row.attempt_row(Attempt::failed(now, EXCLUDED));
                Some((row, Some(attempt)))
            }
            StepKind::Replay {
                destination,
                routing,
                new_id,
            } => {
                let created = || DeliveryRow {
                    generation: 1,
                    ..DeliveryRow::new(&self.event, destination)
                };
                let mut row = current.cloned().unwrap_or_else(created);
                if let Some(error) = &destination.filter_error {
                    // A delivery that once passed the filter keeps its state, and its place in history.
                    if current.is_some_and(|row| row.routing != Routing::FilterFailed) {
                        return None;
                    }
                    let attempt = row.fail_filter(error, destination.answers_call, now);
                    return Some((row, Some(attempt)));
                }
                let first_attempt = row.replay(&self.event, destination.order, now);
                row.routing = *routing;
                if *new_id {
                    row.set_new_id(random_id("msg"));
                }
                Some((row, first_attempt))
            }
        }
    }

    /// The queues that the delivery is expected to leave and to join.
    fn queues(&self) -> impl Iterator<Item = QueueId> {
        let before = self.planned_from.as_ref();
        let after = self
            .apply(before, Timestamp::EPOCH)
            .and_then(|(row, _)| row.queue());
        before.and_then(DeliveryRow::queue).into_iter().chain(after)
    }
}

/// Returns, for each step, whether it was applied.
pub async fn apply_steps(txn: &mut Txn<'_>, steps: &[Step], barrier: Barrier) -> Result<Vec<bool>> {
    txn.lock_queues(steps.iter().flat_map(Step::queues).collect::<Vec<_>>())?;
    let mut creating: Vec<_> = steps
        .iter()
        .filter(|step| step.planned_from.is_none())
        .map(|step| step.id.event)
        .collect();
    creating.dedup();
    txn.db.lock_events(&creating)?;
    // Retention may have removed some of the events since the steps were planned.
    let stored = events::records(txn.sql(), &creating, History::None).await?;
    let stored: HashSet<EventId> = stored.iter().map(|event| event.id).collect();
    let ids: BTreeSet<_> = steps.iter().map(|step| step.id.clone()).collect();
    let locked = txn.db.lock_deliveries(&ids).await?;
    let mut rows: BTreeMap<_, _> = locked
        .into_iter()
        .map(|delivery| (delivery.row.id.clone(), delivery.row))
        .collect();
    let events: Vec<_> = steps.iter().map(|step| step.id.event).collect();
    let erased = events::erased_among(txn.sql(), &events).await?;

    let mut applied = Vec::with_capacity(steps.len());
    let mut created = Vec::new();
    let mut changes = Vec::new();
    let mut attempts = Vec::new();
    // For each target that is affected, whether anything was replayed to it.
    let mut targets = BTreeMap::<_, bool>::new();
    for step in steps {
        let before = rows.remove(&step.id);
        let exists = (before.is_some() || stored.contains(&step.id.event))
            && !erased.contains(&step.id.event);
        let result = step.apply(before.as_ref(), txn.now).filter(|_| exists);
        applied.push(result.is_some());
        let Some((after, attempt)) = result else {
            continue;
        };
        *targets.entry(&step.id.target).or_default() |= step.replays();
        if let (StepKind::Replay { new_id: true, .. }, Some(id)) = (&step.kind, &after.new_id) {
            add_key(txn, step.id.event, id)?;
        }
        txn.invalidate(&step.id);
        txn.notify_due(&after);
        attempts.extend(attempt);
        match before {
            Some(before) => changes.push(Change { before, after }),
            None => created.push(after),
        }
    }
    // Replaying dead deliveries is how a full store is emptied, so only what adds data needs space.
    let renamed = changes.iter().filter(|change| {
        change.after.new_id.is_some() && change.after.new_id != change.before.new_id
    });
    let revived = changes
        .iter()
        .filter(|change| change.before.state.group() == State::Delivered);
    let rows = created.len() + renamed.count().max(revived.count());
    if rows > 0 {
        txn.db.reserve(Growth {
            rows,
            ..Growth::default()
        })?;
    }
    mark_routed(
        txn,
        &created.iter().map(|row| row.id.event).collect::<Vec<_>>(),
    )
    .await?;
    txn.insert_deliveries(created)?;
    txn.update_deliveries(changes)?;
    if txn.db.keeps_history() {
        txn.insert_attempts(&attempts)?;
    }
    txn.advance_queues(barrier).await?;
    for (target, replayed) in targets {
        txn.raise_revision(target)?;
        if replayed {
            request_retry(txn, target)?;
        }
    }
    Ok(applied)
}

/// Lets the event be found by the id that a replay has given it.
fn add_key(txn: &mut Txn, event: EventId, key: &str) -> Result<()> {
    txn.db.execute(
        "INSERT INTO other_keys (key, source, verified, event) SELECT $1, source || coalesce('/' || tenant, ''), verified, id FROM events WHERE id = $2
         ON CONFLICT DO NOTHING",
        &params![key, event],
    )
}

/// Records that these events now have a delivery.
pub async fn mark_routed(txn: &mut Txn<'_>, events: &[EventId]) -> Result<()> {
    if events.is_empty() {
        return Ok(());
    }
    let statement = format!(
        "UPDATE events SET unrouted = 0 WHERE id IN ({}) AND unrouted = 1 RETURNING source, duplicate_of IS NOT NULL",
        id_list(events.iter().copied())
    );
    let read = |row: &mut Row| Ok((row.take()?, row.take()?));
    for (source, is_duplicate) in txn.sql().all(&statement, &[], read).await? {
        txn.counters.count_unrouted(&source, is_duplicate, -1);
    }
    Ok(())
}

/// Lets these queues send again, after the bulk replay or import that barred them has ended.
pub async fn lift_barriers(txn: &mut Txn<'_>, queues: &[QueueId], bulk_id: BulkId) -> Result<()> {
    txn.lock_queues(queues.to_vec())?;
    txn.advance_queues(Barrier::Release(bulk_id)).await
}

impl Admin {
    pub async fn set_paused(&self, target: Arc<str>, paused: bool) -> Result<()> {
        let write = self
            .backend
            .write((target, paused), |txn, (target, paused)| {
                async move { set_paused(txn, target, *paused) }.boxed()
            });
        write.await
    }
}
