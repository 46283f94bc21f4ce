//! Records the start and the end of each request that runs a tool.
//!
//! None of these writes needs the lane's lease, so a replica stores its answers even after its lane has moved to another.
//! Each can be repeated, because a commit that is reported as failed may have succeeded.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures_util::FutureExt;

use super::handle::Agents;
use super::tool_calls::{self, lock};
use super::tool_results::{self, Answer};
use super::{missed_calls, tool_posts};
use crate::model::{Attempt, EventId, GiveUp, Miss, Posted, Run, RunEnd, RunId};
use crate::store::error::Result;
use crate::store::rules::delivery::{AttemptRow, DeliveryId};
use crate::store::rules::tool_call::StartedRun;
use crate::store::sql::{Row, Sql, params};
use crate::store::tables::deliveries::{self, PENDING, Table};
use crate::store::tables::details::detail;
use crate::store::transaction::{Change, Txn};
use crate::time::Timestamp;

const FAILED_AT_ONCE: usize = 500;
const RUN_ELSEWHERE: &str = "another delivery of this call has run it, so the app was not called";

#[derive(Clone)]
pub struct NewRun {
    pub delivery: DeliveryId,
    pub id: RunId,
    /// Omnara's id for the call.
    pub call: String,
    /// How many requests of this call may run the tool.
    pub allowed_runs: i64,
}

/// A [`RunEnd`] whose result is encoded.
enum End {
    Answered(Answer),
    /// The answer did not fit into the store, so it was posted to Omnara straight from memory.
    Posted {
        summary: String,
        posted: Posted,
    },
    Accepted,
    NotRun,
    NoResult(GiveUp),
}

async fn save(
    txn: &mut Txn<'_>,
    change: Option<Change>,
    attempt: Option<AttemptRow>,
) -> Result<()> {
    if let Some(Change { after, .. }) = change
        .as_ref()
        .filter(|change| change.before.state != change.after.state)
    {
        txn.notify_due(after);
    }
    txn.record_attempts(change.into_iter().collect(), attempt.as_slice())
        .await
        .map(drop)
}

/// A call can have two deliveries, as after `replay --to` or through two sources. Only the first to start may run it.
async fn start(txn: &mut Txn<'_>, new: &NewRun) -> Result<Option<StartedRun>> {
    let NewRun { delivery, call, .. } = new;
    let mut change = lock(txn, delivery).await?;
    let (mut started, mut attempt) = (None, None);
    if let Some(Change { before, after }) = &mut change {
        let statement = "SELECT event, target FROM tool_results WHERE call = $1";
        let read = |row: &mut Row| {
            Ok(DeliveryId {
                event: row.take()?,
                target: row.take()?,
            })
        };
        let owner = txn.sql().one(statement, &params![call], read).await?;
        if owner.is_none_or(|owner| owner == *delivery) {
            started = after.start_run(new.id, new.allowed_runs, txn.now);
        } else if after.skip(txn.now) {
            attempt = after.add_attempt(
                before.attempts + 1,
                Attempt::skipped(txn.now, RUN_ELSEWHERE),
            );
        }
    }
    if started.is_some() {
        txn.db.execute(
            "INSERT INTO tool_results (event, target, call) VALUES ($1, $2, $3) ON CONFLICT (event, target) DO UPDATE SET call = $3",
            &params![delivery.event, &delivery.target, call],
        )?;
        missed_calls::remove(txn, delivery.event)?;
    }
    save(txn, change, attempt).await?;
    Ok(started)
}

async fn end(
    txn: &mut Txn<'_>,
    id: &DeliveryId,
    run: StartedRun,
    attempt: Option<&Attempt>,
    end: &End,
) -> Result<()> {
    let mut change = lock(txn, id).await?;
    let mut attempt_row = None;
    if let Some(Change { before, after }) = &mut change {
        attempt_row =
            attempt.and_then(|attempt| after.add_attempt(run.attempt_number, attempt.clone()));
        match end {
            End::Answered(_) | End::Posted { .. } if !after.takes_result() => {}
            End::Answered(answer) => tool_results::store(txn, after, answer)?,
            End::Posted { summary, posted } => {
                tool_results::save(txn, after, summary, None)?;
                tool_posts::apply_post(txn, after, None, posted)?;
            }
            End::Accepted => after.accept(run.id, txn.now),
            End::NotRun => after.undo_run(run.id),
            End::NoResult(cause) => after.end_run_without_result(run.id, *cause, txn.now),
        }
        if before.runs > 0 && after.runs == 0 {
            let statement = "UPDATE tool_results SET call = NULL WHERE event = $1 AND target = $2";
            txn.db.execute(statement, &params![id.event, &id.target])?;
        }
    }
    save(txn, change, attempt_row).await
}

async fn renew(txn: &mut Txn<'_>, id: &DeliveryId, run: RunId) -> Result<()> {
    let mut change = lock(txn, id).await?;
    if let Some(change) = &mut change {
        change.after.renew_run(run, txn.now);
    }
    save(txn, change, None).await
}

async fn abandon(txn: &mut Txn<'_>, id: &DeliveryId, run: Run) -> Result<()> {
    let mut change = lock(txn, id)
        .await?
        .filter(|change| change.before.state.run() == Some(run));
    let mut attempt_row = None;
    if let Some(Change { before, after }) = &mut change {
        let attempt = Attempt::failed(
            run.heard_at,
            "the relay stopped before it had stored the tool's answer",
        );
        attempt_row = after.add_attempt(before.attempts + 1, attempt);
        after.end_run_without_result(run.id, GiveUp::Interrupted, txn.now);
    }
    save(txn, change, attempt_row).await
}

async fn skip(
    txn: &mut Txn<'_>,
    id: &DeliveryId,
    attempt: &Attempt,
    missed_tool: Option<&str>,
) -> Result<()> {
    let mut change = lock(txn, id).await?;
    let mut attempt_row = None;
    if let Some(Change { before, after }) = &mut change
        && after.skip(txn.now)
    {
        attempt_row = after.add_attempt(before.attempts + 1, attempt.clone());
        if let Some(tool) = missed_tool.filter(|_| after.runs == 0) {
            missed_calls::add(txn, id.event, tool, Miss::CompletedEarly, None)?;
        }
    }
    save(txn, change, attempt_row).await
}

async fn started(sql: &mut Sql, target: &str) -> Result<Vec<(EventId, Run)>> {
    let statement = format!(
        "SELECT {} FROM queue WHERE target = $1 AND state = 'started'",
        Table::Queue.columns()
    );
    let rows = sql
        .all(&statement, &params![target], deliveries::read)
        .await?;
    Ok(rows
        .iter()
        .filter_map(|row| Some((row.id.event, row.state.run()?)))
        .collect())
}

/// Which calls of a target that no longer runs tools are to fail.
#[derive(Clone, Copy)]
pub struct Unserved {
    pub includes_unsent: bool,
    /// An accepted call fails if nothing has been heard of it after this time.
    pub silent_since: Timestamp,
}

/// Returns whether the target still has calls that are owed a result.
async fn fail_unserved(txn: &mut Txn<'_>, target: &Arc<str>, which: Unserved) -> Result<bool> {
    let silent = format!(
        "SELECT event FROM queue WHERE target = $1 AND state = 'awaiting_result' AND {} <= $3 LIMIT $2",
        detail!(heard_at)
    );
    let mut events = txn
        .sql()
        .column(
            &silent,
            &params![target, FAILED_AT_ONCE, which.silent_since],
        )
        .await?;
    if which.includes_unsent {
        let unsent = format!(
            "SELECT event {PENDING} AND {} AND state IN ('urgent', 'backing_off', 'blocked') LIMIT $2",
            detail!(has urgent)
        );
        events.extend(
            txn.sql()
                .column::<EventId>(&unsent, &params![target, FAILED_AT_ONCE])
                .await?,
        );
    }
    let ids: BTreeSet<_> = events
        .into_iter()
        .map(|event| DeliveryId {
            event,
            target: target.clone(),
        })
        .collect();
    let locked = txn.lock_with_queues(&ids).await?;
    let mut changes: Vec<_> = locked
        .into_iter()
        .map(|locked| Change::new(locked.row))
        .collect();
    changes.retain_mut(|Change { before, after }| {
        before.state.run().is_none() && after.fail_call(GiveUp::Unserved, txn.now)
    });
    txn.record_attempts(changes, &[]).await?;
    let left = tool_calls::count_waiting(txn.sql(), target).await?;
    Ok(left.started + left.accepted + left.unposted > 0)
}

impl Agents {
    /// Returns once the start is durable, or `None` if the request must not be sent.
    pub async fn start_run(&self, new: NewRun) -> Result<Option<StartedRun>> {
        self.backend
            .write(new, |txn, new| start(txn, new).boxed())
            .await
    }

    /// Tells the other replicas that this one still waits for the run's answer.
    pub async fn renew_run(&self, id: DeliveryId, run: RunId) -> Result<()> {
        self.backend
            .write((id, run), |txn, (id, run)| renew(txn, id, *run).boxed())
            .await
    }

    /// `attempt` is left out if the lane will record it, together with the call's next retry.
    pub async fn end_run(
        &self,
        id: DeliveryId,
        run: StartedRun,
        attempt: Option<Attempt>,
        how: RunEnd,
    ) -> Result<()> {
        let how = match how {
            RunEnd::Answered(result) => End::Answered(self.encode_result(result).await?),
            RunEnd::Accepted => End::Accepted,
            RunEnd::NotRun => End::NotRun,
            RunEnd::NoResult(cause) => End::NoResult(cause),
        };
        self.write_end(id, run, attempt, how).await
    }

    /// Ends a run whose answer Omnara was given directly, because the store had no space for it.
    pub async fn end_posted_run(
        &self,
        id: DeliveryId,
        run: StartedRun,
        attempt: Option<Attempt>,
        summary: String,
        posted: Posted,
    ) -> Result<()> {
        self.write_end(id, run, attempt, End::Posted { summary, posted })
            .await
    }

    async fn write_end(
        &self,
        id: DeliveryId,
        run: StartedRun,
        attempt: Option<Attempt>,
        how: End,
    ) -> Result<()> {
        let write = self
            .backend
            .write((id, run, attempt, how), |txn, (id, run, attempt, how)| {
                end(txn, id, *run, attempt.as_ref(), how).boxed()
            });
        write.await
    }

    /// The target's runs that have not ended. There are at most `concurrency` for each process that has sent any.
    pub async fn started_runs(&self, target: Arc<str>) -> Result<Vec<(EventId, Run)>> {
        self.backend
            .read(target, |sql, target| started(sql, target).boxed())
            .await
    }

    /// Ends a run whose replica has gone, unless that has been heard from since `run` was read.
    pub async fn abandon_run(&self, id: DeliveryId, run: Run) -> Result<()> {
        self.backend
            .write((id, run), |txn, (id, run)| abandon(txn, id, *run).boxed())
            .await
    }

    /// Finishes a call without running it. `missed_tool` is set if the operator should be told.
    pub async fn skip_call(
        &self,
        id: DeliveryId,
        attempt: Attempt,
        missed_tool: Option<String>,
    ) -> Result<()> {
        let write = self
            .backend
            .write((id, attempt, missed_tool), |txn, (id, attempt, tool)| {
                skip(txn, id, attempt, tool.as_deref()).boxed()
            });
        write.await
    }

    /// Fails some of the calls of a target that no longer runs tools. Returns whether it still has any that are owed a result.
    pub async fn fail_unserved_calls(&self, target: Arc<str>, which: Unserved) -> Result<bool> {
        self.backend
            .write((target, which), |txn, (target, which)| {
                fail_unserved(txn, target, *which).boxed()
            })
            .await
    }
}
