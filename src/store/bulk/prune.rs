//! Finds and removes expired rows, one batch for each call. `maintenance` decides when, and how fast.

use futures_util::FutureExt;

use crate::model::{AgentId, EventId};
use crate::store::backend::Backend;
use crate::store::error::Result;
use crate::store::lease::Lease;
use crate::store::query::events::count_within;
use crate::store::query::retention::{self, EventAge, SMALL_ROWS_BATCH};
use crate::store::sql::Sql;
use crate::store::write::prune::{self, CallsToPrune, TimelinesToPrune};
use crate::time::Timestamp;

const BATCH_BYTES: usize = 8 << 20;

#[derive(Debug, Default)]
pub struct Pruned<Id> {
    pub removed: usize,
    /// How many old events were left, because they have a delivery that is unfinished or has finished recently.
    pub kept: usize,
    /// Where the next batch starts, or `None` if the pass is finished.
    pub resume_after: Option<Id>,
    /// The id of the newest event, from which the caller can tell how fast events are arriving.
    pub newest_event: EventId,
}

pub async fn prune_events(
    backend: &Backend,
    lease: &Lease,
    after: EventId,
    cutoff: Timestamp,
) -> Result<Pruned<EventId>> {
    let read = backend.read((after, cutoff), |sql, &(after, cutoff)| {
        async move {
            let batch = retention::events_after(sql, after, cutoff).await?;
            Ok((
                batch,
                retention::newest_received_at(sql)
                    .await?
                    .unwrap_or_default(),
            ))
        }
        .boxed()
    });
    let (mut batch, (newest_event, newest_at)) = read.await?;
    let expired_size = |event: &EventAge| if event.expired { event.size } else { 0 };
    batch.truncate(count_within(BATCH_BYTES, batch.iter().map(expired_size)));
    // Events are stored in order of age, so the pass ends at the first batch with no old event. An event
    // that is dated after the present, or after the newest event, was stored under a wrong clock, and says
    // nothing about the age of those that follow it.
    let latest_plausible = newest_at.min(backend.clock.timestamp());
    let goes_on = batch
        .iter()
        .any(|it| it.received_at <= cutoff || it.received_at > latest_plausible);
    let resume_after = batch.last().filter(|_| goes_on).map(|last| last.id);
    let expired = Vec::from_iter(batch.iter().filter(|it| it.expired).map(|it| it.id));
    let mut removed = 0;
    if !expired.is_empty() {
        let write = backend.write(
            (lease.clone(), expired, cutoff),
            |txn, (lease, ids, cutoff)| prune::prune_events(txn, lease, ids, *cutoff).boxed(),
        );
        removed = write.await?;
    }
    let is_kept = |it: &&EventAge| it.received_at <= cutoff && !it.expired;
    Ok(Pruned {
        removed,
        kept: batch.iter().filter(is_kept).count(),
        resume_after,
        newest_event,
    })
}

pub async fn prune_timelines(
    backend: &Backend,
    lease: &Lease,
    after: AgentId,
    cutoff: Timestamp,
) -> Result<Pruned<AgentId>> {
    let read = backend.read((after, cutoff), |sql, &(after, cutoff)| {
        find_timelines(sql, after, cutoff).boxed()
    });
    let (plan, last) = read.await?;
    let mut pruned = Pruned {
        resume_after: last,
        ..Pruned::default()
    };
    if !plan.agents.is_empty() {
        let write = backend.write((lease.clone(), plan), |txn, (lease, plan)| {
            prune::prune_timelines(txn, lease, plan).boxed()
        });
        let written = write.await?;
        pruned.removed = written.rows;
        if written.unfinished {
            pruned.resume_after = Some(after);
        }
    }
    Ok(pruned)
}

/// Also returns the last agent that it looked at.
async fn find_timelines(
    sql: &mut Sql,
    after: AgentId,
    cutoff: Timestamp,
) -> Result<(TimelinesToPrune, Option<AgentId>)> {
    let mut page = retention::agents_after(sql, after).await?;
    let mut agents = Vec::from_iter(page.iter().map(|agent| agent.row.id));
    let last = agents.last().copied();
    page.retain(|agent| agent.seen_at < cutoff);
    let idle = retention::without_events(sql, page).await?;
    let gaps = retention::expired_gaps(sql, &agents, &[], cutoff).await?;
    if gaps.len() < SMALL_ROWS_BATCH {
        agents.retain(|&id| {
            gaps.iter().any(|gap| gap.agent == id) || idle.iter().any(|it| it.row.id == id)
        });
    }
    Ok((
        TimelinesToPrune {
            agents,
            idle,
            cutoff,
        },
        last,
    ))
}

/// Removes all the matching calls, and returns how many there were.
pub async fn prune_calls(backend: &Backend, lease: &Lease, calls: CallsToPrune) -> Result<usize> {
    let mut removed = 0;
    loop {
        let write = backend.write((lease.clone(), calls.clone()), |txn, (lease, calls)| {
            prune::prune_calls(txn, lease, calls).boxed()
        });
        let batch = write.await?;
        removed += batch;
        if batch < SMALL_ROWS_BATCH {
            return Ok(removed);
        }
    }
}
