//! Copies everything in one store into another. It only reads the first, and is safe to run again.

use std::fs::File;

use futures_util::FutureExt;

use super::export::{self, ExportedCall};
use super::import;
use crate::model::{AgentId, EventId};
use crate::store::admin::actions::apply::lift_barriers;
use crate::store::admin::audit;
use crate::store::admin::handle::Admin;
use crate::store::agents::backfill::remember_call;
use crate::store::backend::Backend;
use crate::store::error::Result;
use crate::store::rules::order::BulkId;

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
    let mut bulk_id = None;
    loop {
        let events = from
            .read(after, |sql, &after| {
                export::events_after(sql, after).boxed()
            })
            .await?;
        let Some(last) = events.last() else { break };
        after = last.record.id;
        done.events += events.len();
        // A second run starts at the same event, and so lifts the barriers that an interrupted one left.
        let bulk_id =
            *bulk_id.get_or_insert_with(|| BulkId::described_by(&events[0].record.public_id));
        done.known += to
            .write((events, bulk_id), |txn, (events, bulk_id)| {
                import::import_events(txn, events, *bulk_id).boxed()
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
    if let Some(bulk_id) = bulk_id {
        lift_barriers(to, bulk_id).await?;
    }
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
            audit::oldest_after(sql, after, AUDIT_ENTRIES_AT_ONCE).boxed()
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

impl Admin {
    /// Makes a verified copy of the store as a SQLite database, and returns it with its length. The file
    /// has no name, so it is deleted when it is closed.
    pub async fn backup(&self) -> Result<(File, u64)> {
        self.backend.backup().await
    }

    /// Copies everything into another store, which may be in use. It is safe to run this again.
    pub async fn transfer(
        &self,
        to: &Self,
        progress: impl FnMut(Transferred),
    ) -> Result<Transferred> {
        transfer(&self.backend, &to.backend, progress).await
    }
}
