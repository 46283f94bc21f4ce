//! Writes what backfill must remember between sweeps.

use std::sync::Arc;

use futures_util::FutureExt;

use super::handle::Agents;
use super::timelines::Swept;
use crate::store::driver::{AgentName, Growth, InsertLookup};
use crate::store::error::Result;
use crate::store::lease::ReplicaLease;
use crate::store::metadata::{self, HORIZON, set_metadata};
use crate::store::sql::{Value, params, placeholder_list};
use crate::store::transaction::Txn;
use crate::time::Timestamp;

/// Moves a source's [backfill horizon](metadata::backfill_horizon) forward to at least `to`.
pub fn advance_horizon(txn: &mut Txn, source: &str, to: Timestamp) -> Result<()> {
    txn.db.execute(
        "INSERT INTO metadata (name, value) VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET value = $2
         WHERE CAST(metadata.value AS BIGINT) < $3",
        &params![&format!("{HORIZON}{source}"), &to.as_millis().to_string(), to],
    )
}

/// Returns how many sweeps have been requested, including this one.
pub async fn request_sweep(txn: &mut Txn<'_>, name: &Arc<str>) -> Result<i64> {
    let requests = metadata::get_number(txn.sql(), name).await?.unwrap_or(0) + 1;
    set_metadata(txn, name, &requests.to_string())?;
    txn.notifications.to(name).refresh = true;
    Ok(requests)
}

/// Creates the agent if it is not known yet.
pub async fn save_swept(
    txn: &mut Txn<'_>,
    lease: &ReplicaLease,
    agent: AgentName<'_>,
    swept: &Swept,
) -> Result<()> {
    txn.db.check_lease(lease)?;
    let lookup = InsertLookup {
        agents: vec![agent],
        ..InsertLookup::default()
    };
    txn.db.prepare_insert(&lookup, txn.now).await?;
    txn.db.reserve(Growth {
        rows: 1,
        ..Growth::default()
    })?;
    update_swept(txn, agent, swept)
}

pub fn update_swept(txn: &mut Txn, agent: AgentName, swept: &Swept) -> Result<()> {
    txn.db.execute(
        "UPDATE agents SET swept_through = $3, swept_activity = $4, swept_scope = $5, seen_at = $6
         WHERE name = $1 AND source = $2",
        &params![
            agent.name,
            agent.source,
            swept.through,
            swept.activity.as_ref(),
            swept.scope.as_ref(),
            txn.now
        ],
    )
}

/// Records that these calls are still ready. Returns, for each, whether it has been forwarded.
pub async fn revisit_calls(txn: &mut Txn<'_>, source: &str, calls: &[String]) -> Result<Vec<bool>> {
    let statement = format!(
        "UPDATE ready_calls SET seen_at = $2 WHERE source = $1 AND id IN ({}) RETURNING id",
        placeholder_list(3, calls.len())
    );
    let mut params = params![source, txn.now].to_vec();
    params.extend(calls.iter().map(|call| Value::Text(call)));
    let known: Vec<String> = txn.sql().column(&statement, &params).await?;
    Ok(calls.iter().map(|call| known.contains(call)).collect())
}

pub fn remember_call(txn: &mut Txn, source: &str, call: &str) -> Result<()> {
    txn.db.execute(
        "INSERT INTO ready_calls (source, id, seen_at) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING",
        &params![source, call, txn.now],
    )
}

impl Agents {
    /// Retention may have removed every trace of the source's events up to this time, so backfill must not
    /// read them again. Read it after the progress or the calls that it is applied to.
    pub async fn backfill_horizon(&self, source: Arc<str>) -> Result<Option<Timestamp>> {
        self.backend
            .read(source, |sql, source| {
                metadata::backfill_horizon(sql, source).boxed()
            })
            .await
    }

    pub async fn save_swept(
        &self,
        lease: ReplicaLease,
        source: Arc<str>,
        agent: String,
        swept: Swept,
    ) -> Result<()> {
        let write = self.backend.write(
            (lease, source, agent, swept),
            |txn, (lease, source, name, swept)| {
                save_swept(txn, lease, AgentName { name, source }, swept).boxed()
            },
        );
        write.await
    }

    /// Records that these tool calls are still ready. Returns, for each, whether it has been forwarded.
    pub async fn revisit_calls(&self, source: Arc<str>, calls: Vec<String>) -> Result<Vec<bool>> {
        let write = self.backend.write((source, calls), |txn, (source, calls)| {
            revisit_calls(txn, source, calls).boxed()
        });
        write.await
    }

    /// Marks tool calls as forwarded, for those whose events were stored before backfill was set up.
    pub async fn remember_calls(&self, source: Arc<str>, calls: Vec<String>) -> Result<()> {
        if calls.is_empty() {
            return Ok(());
        }
        let write = self.backend.write((source, calls), |txn, (source, calls)| {
            async move {
                calls
                    .iter()
                    .try_for_each(|call| remember_call(txn, source, call))
            }
            .boxed()
        });
        write.await
    }

    /// Notifies the subscriber to this name, on whichever replica it runs. Returns the number of requests.
    pub async fn request_sweep(&self, name: Arc<str>) -> Result<i64> {
        self.backend
            .write(name, |txn, name| request_sweep(txn, name).boxed())
            .await
    }

    pub async fn sweep_requests(&self, name: Arc<str>) -> Result<i64> {
        let read = self
            .backend
            .read(name, |sql, name| metadata::get_number(sql, name).boxed());
        Ok(read.await?.unwrap_or(0))
    }
}
