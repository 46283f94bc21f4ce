//! Copies everything in one store into another. It only reads the first, and is safe to run again.

use futures_util::FutureExt;

use super::actions::release_queues;
use crate::model::{AgentId, EventId};
use crate::store::backend::Backend;
use crate::store::error::Result;
use crate::store::query;
use crate::store::query::export::{self, ExportedCall};
use crate::store::write::backfill::remember_call;
use crate::store::write::{audit, import};

const AUDIT_ENTRIES_AT_ONCE: usize = 500;

#[derive(Clone, Copy, Debug, Default)]
pub struct Transferred {
    pub events: usize,
    /// The events that the other store had already, from an earlier run or from their sender.
    pub known: usize,
}

pub async fn transfer(
    from: &Backend,
    to: &Backend,
    mut progress: impl FnMut(Transferred),
) -> Result<Transferred> {
    // Settings come first, so that the backlog of a paused target is not sent as it arrives.
    let settings = from
        .read((), |sql, ()| export::settings(sql).boxed())
        .await?;
    to.write(settings, |txn, settings| {
        import::import_settings(txn, settings).boxed()
    })
    .await?;
    transfer_calls(from, to).await?;
    transfer_audit(from, to).await?;

    let mut done = Transferred::default();
    let mut after = EventId::default();
    loop {
        let events = from
            .read(after, |sql, &after| {
                export::events_after(sql, after).boxed()
            })
            .await?;
        let Some(last) = events.last() else { break };
        after = last.record.id;
        done.events += events.len();
        done.known += to
            .write(events, |txn, events| {
                import::import_events(txn, events).boxed()
            })
            .await?;
        progress(done);
    }
    let mut after = AgentId::default();
    loop {
        let agents = from
            .read(after, |sql, &after| {
                export::agents_after(sql, after).boxed()
            })
            .await?;
        let Some(last) = agents.last() else { break };
        after = last.id;
        to.write(agents, |txn, agents| {
            import::import_agents(txn, agents).boxed()
        })
        .await?;
    }
    release_queues(to).await?;
    Ok(done)
}

async fn transfer_calls(from: &Backend, to: &Backend) -> Result<()> {
    let mut after = ExportedCall::default();
    loop {
        let calls = from
            .read(after, |sql, after| export::calls_after(sql, after).boxed())
            .await?;
        let Some(last) = calls.last() else {
            return Ok(());
        };
        after = last.clone();
        let write = to.write(calls, |txn, calls| {
            async move {
                calls
                    .iter()
                    .try_for_each(|call| remember_call(txn, &call.source, &call.id))
            }
            .boxed()
        });
        write.await?;
    }
}

async fn transfer_audit(from: &Backend, to: &Backend) -> Result<()> {
    let mut after = 0;
    loop {
        let read = from.read(after, |sql, &after| {
            query::audit::oldest_after(sql, after, AUDIT_ENTRIES_AT_ONCE).boxed()
        });
        let entries = read.await?;
        let Some(&(last, _)) = entries.last() else {
            return Ok(());
        };
        after = last;
        to.write(entries, |txn, entries| audit::import(txn, entries).boxed())
            .await?;
    }
}
