//! The audit log: who did what, and when.

use futures_util::FutureExt;

use super::handle::Admin;
use crate::store::error::Result;
use crate::store::metadata::{self, IMPORTED_BATCH, set_metadata};
use crate::store::sql::{Row, Sql, params};
use crate::store::transaction::Txn;
use crate::time::Timestamp;

const MAX_ENTRIES: u64 = 10_000;
const FEWEST_ENTRIES: u64 = 50;
/// Under `max_size`, each action may have one entry for this many bytes of it.
const STORE_BYTES_PER_ENTRY: u64 = 64 << 10;

/// The limit is for each action, so that a read token's downloads cannot push out the record of an erase.
pub fn entries_kept(max_size: Option<u64>) -> usize {
    let affordable = max_size.unwrap_or(u64::MAX) / STORE_BYTES_PER_ENTRY;
    affordable.clamp(FEWEST_ENTRIES, MAX_ENTRIES) as usize
}

/// It reserves no space, because a full store must still record the cancel that empties it.
pub fn append(txn: &mut Txn, entry: &AuditEntry, kept: usize) -> Result<()> {
    insert(txn, entry)?;
    txn.db.execute(
        "DELETE FROM audit WHERE action = $1
         AND id <= (SELECT id FROM audit WHERE action = $1 ORDER BY id DESC LIMIT 1 OFFSET $2)",
        &params![&entry.action, kept],
    )
}

fn insert(txn: &mut Txn, entry: &AuditEntry) -> Result<()> {
    txn.db.execute(
        "INSERT INTO audit (at, actor, action, filter, count, canceled, error) VALUES ($1, $2, $3, $4, $5, $6, $7)",
        &params![entry.at, &entry.actor, &entry.action, &entry.filter, entry.count, entry.canceled, entry.error.as_ref()],
    )
}

/// Adds another store's entries, unless an earlier run has added the same ones.
pub async fn import(txn: &mut Txn<'_>, entries: &[(i64, AuditEntry)]) -> Result<()> {
    let Some((first_id, first)) = entries.first() else {
        return Ok(());
    };
    let marker = format!("{IMPORTED_BATCH}audit from {first_id} at {}", first.at);
    let imported = metadata::get_number(txn.sql(), &marker).await?.unwrap_or(0);
    for (id, entry) in entries.iter().filter(|(id, _)| *id > imported) {
        insert(txn, entry)?;
        set_metadata(txn, &marker, &id.to_string())?;
    }
    Ok(())
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct AuditEntry {
    pub at: Timestamp,
    pub actor: String,
    pub action: String,
    /// A JSON object that says what the action applied to.
    pub filter: String,
    pub count: Option<usize>,
    /// The dead deliveries that a replay canceled.
    pub canceled: Option<usize>,
    /// Set if the action failed, in which case it may have done part of its work.
    pub error: Option<String>,
}

const COLUMNS: &str = "id, at, actor, action, filter, count, canceled, error";

fn read(row: &mut Row) -> Result<(i64, AuditEntry)> {
    let id = row.take()?;
    let entry = AuditEntry {
        at: row.take()?,
        actor: row.take()?,
        action: row.take()?,
        filter: row.take()?,
        count: row.take()?,
        canceled: row.take()?,
        error: row.take()?,
    };
    Ok((id, entry))
}

pub async fn newest_before(
    sql: &mut Sql,
    before: i64,
    limit: usize,
) -> Result<Vec<(i64, AuditEntry)>> {
    let statement = format!("SELECT {COLUMNS} FROM audit WHERE id < $1 ORDER BY id DESC LIMIT $2");
    sql.all(&statement, &params![before, limit], read).await
}

pub async fn oldest_after(
    sql: &mut Sql,
    after: i64,
    limit: usize,
) -> Result<Vec<(i64, AuditEntry)>> {
    let statement = format!("SELECT {COLUMNS} FROM audit WHERE id > $1 ORDER BY id LIMIT $2");
    sql.all(&statement, &params![after, limit], read).await
}

impl Admin {
    pub async fn append_to_audit(&self, entry: AuditEntry) -> Result<()> {
        let kept = entries_kept(self.backend.health.get().usage.max_bytes);
        let write = self.backend.write((entry, kept), |txn, (entry, kept)| {
            async move { append(txn, entry, *kept) }.boxed()
        });
        write.await
    }

    /// Lists the entries before this id, newest first, each with its id.
    pub async fn audit(&self, before: i64, limit: usize) -> Result<Vec<(i64, AuditEntry)>> {
        let read = self
            .backend
            .read_in_background((before, limit), |sql, &(before, limit)| {
                newest_before(sql, before, limit).boxed()
            });
        read.await
    }
}
