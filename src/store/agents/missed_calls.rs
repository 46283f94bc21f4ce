//! Remembers the ready calls for which no tool ran, so that a diagnostic can name their tools.

use futures_util::FutureExt;

use super::handle::Agents;
use crate::model::{EventId, Miss, NewEvent};
use crate::store::error::Result;
use crate::store::insert_queue::Inserted;
use crate::store::sql::{Row, Sql, params};
use crate::store::tables::rows;
use crate::store::transaction::Txn;
use crate::time::Timestamp;

/// Only this many of the newest are read, so that a status never scans a table.
const MAX_READ: usize = 100;

pub struct MissedCall {
    pub event: String,
    pub tool: String,
    pub missed_at: Timestamp,
}

pub fn add(
    txn: &mut Txn,
    event: EventId,
    tool: &str,
    cause: Miss,
    ended_by: Option<&String>,
) -> Result<()> {
    txn.db.execute(
        "INSERT INTO missed_calls (event, tool, cause, missed_at, ended_by) VALUES ($1, $2, $3, $4, $5)
         ON CONFLICT (event) DO UPDATE SET cause = $3, missed_at = $4, ended_by = $5",
        &params![event, tool, cause, txn.now, ended_by],
    )
}

pub fn remove(txn: &mut Txn, event: EventId) -> Result<()> {
    txn.db
        .execute("DELETE FROM missed_calls WHERE event = $1", &params![event])
}

/// A call is no longer unserved once it has been completed, because then another worker serves it.
pub fn on_inserted(txn: &mut Txn, events: &[&NewEvent], results: &[Inserted]) -> Result<()> {
    for (new, inserted) in events
        .iter()
        .zip(results)
        .filter(|(_, inserted)| !inserted.duplicate)
    {
        if let Some(tool) = &new.unserved_tool {
            add(
                txn,
                inserted.id,
                tool,
                Miss::Unserved,
                new.keys.superseded_by.as_ref(),
            )?;
        } else if let Some(key) = &new.keys.also {
            txn.db.execute(
                "DELETE FROM missed_calls WHERE ended_by = $1",
                &params![key],
            )?;
        }
    }
    Ok(())
}

/// The update that completes a call can arrive before the call does, so its key is looked for here too.
async fn newest(
    sql: &mut Sql,
    cause: Miss,
    [since, until]: [Timestamp; 2],
) -> Result<Vec<MissedCall>> {
    let statement = "
        SELECT id, received_at, moved_id, tool, missed_at FROM (
            SELECT * FROM missed_calls WHERE cause = $1 AND missed_at > $2 AND missed_at <= $3 ORDER BY missed_at DESC LIMIT $4
        ) missed JOIN events ON id = event
        WHERE NOT EXISTS (SELECT 1 FROM other_keys WHERE key = ended_by) ORDER BY id DESC";
    let read = |row: &mut Row| {
        Ok(MissedCall {
            event: rows::read_original(row)?.public_id(),
            tool: row.take()?,
            missed_at: row.take()?,
        })
    };
    sql.all(statement, &params![cause, since, until, MAX_READ], read)
        .await
}

impl Agents {
    /// The calls that were missed for this cause between two times, newest first.
    pub async fn missed_calls(
        &self,
        cause: Miss,
        between: [Timestamp; 2],
    ) -> Result<Vec<MissedCall>> {
        let read = self
            .backend
            .read((cause, between), |sql, &(cause, between)| {
                newest(sql, cause, between).boxed()
            });
        read.await
    }
}
