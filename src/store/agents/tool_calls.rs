//! Reads tool calls and their results.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;

use super::handle::Agents;
use crate::model::{EventId, ResultRecord};
use crate::store::codec::{Encoded, TOOL_RESULTS};
use crate::store::error::Result;
use crate::store::metadata;
use crate::store::notifier::RESULTS_PREFIX;
use crate::store::rules::delivery::DeliveryId;
use crate::store::sql::{Row, Sql, id_list, params};
use crate::store::tables::deliveries::id_values;
use crate::store::tables::details::detail;
use crate::store::tables::rows;
use crate::store::transaction::{Change, Txn};
use crate::time::Timestamp;

/// Counting stops here, so that a status never scans a large backlog.
const MAX_COUNTED: usize = 10_000;

/// The pending calls of a target that are past waiting to be sent.
#[derive(Debug, Default)]
pub struct CallCounts {
    pub started: i64,
    pub accepted: i64,
    pub unposted: i64,
}

/// The accepted calls from which nothing has been heard for too long.
pub struct Overdue {
    pub count: i64,
    pub longest_silent: String,
    pub heard_at: Timestamp,
}

/// The result that the app gave, until Omnara has it.
pub async fn body(sql: &mut Sql, id: &DeliveryId) -> Result<Option<Encoded>> {
    let statement = "SELECT encoding, body FROM tool_results WHERE event = $1 AND target = $2";
    let read = |row: &mut Row| {
        TOOL_RESULTS
            .row(row.keyring, &id_values(id))
            .take_compressed("body", row)
    };
    Ok(sql.one(statement, &id_values(id), read).await?.flatten())
}

pub async fn records(
    sql: &mut Sql,
    events: &[EventId],
) -> Result<HashMap<DeliveryId, ResultRecord>> {
    if events.is_empty() {
        return Ok(HashMap::new());
    }
    let statement = format!(
        "SELECT event, target, call, stored_at, summary, posted_at, note, failure FROM tool_results WHERE event IN ({})",
        id_list(events.iter().copied())
    );
    let read = |row: &mut Row| {
        let id = DeliveryId {
            event: row.take()?,
            target: row.take()?,
        };
        let codec = TOOL_RESULTS.row(row.keyring, &id_values(&id));
        let record = ResultRecord {
            call: row.take()?,
            stored_at: row.take()?,
            summary: codec.take_text("summary", row)?,
            posted_at: row.take()?,
            note: codec.take_text("note", row)?,
            failure: row.take()?,
        };
        Ok((id, record))
    };
    Ok(sql.all(&statement, &[], read).await?.into_iter().collect())
}

/// The total size of the unposted results of each of these events that has any.
pub async fn body_sizes(sql: &mut Sql, events: &[EventId]) -> Result<HashMap<EventId, usize>> {
    let statement = format!(
        "SELECT event, CAST(sum(length(body)) AS BIGINT) FROM tool_results
         WHERE event IN ({}) AND body IS NOT NULL GROUP BY event",
        id_list(events.iter().copied())
    );
    let sizes = sql.all(&statement, &[], |row| Ok((row.take()?, row.take()?)));
    Ok(sizes.await?.into_iter().collect())
}

pub async fn count_waiting(sql: &mut Sql, target: &str) -> Result<CallCounts> {
    let statement = "
        SELECT (SELECT count(*) FROM (SELECT 1 FROM queue WHERE target = $1 AND state = 'started' LIMIT $2) started),
               (SELECT count(*) FROM (SELECT 1 FROM queue WHERE target = $1 AND state = 'awaiting_result' LIMIT $2) accepted),
               (SELECT count(*) FROM (SELECT 1 FROM queue WHERE target = $1 AND state = 'awaiting_post' LIMIT $2) unposted)";
    let read = |row: &mut Row| {
        Ok(CallCounts {
            started: row.take()?,
            accepted: row.take()?,
            unposted: row.take()?,
        })
    };
    Ok(sql
        .one(statement, &params![target, MAX_COUNTED], read)
        .await?
        .unwrap_or_default())
}

async fn overdue(sql: &mut Sql, target: &str, silent_since: Timestamp) -> Result<Option<Overdue>> {
    let statement = format!(
        "SELECT id, received_at, moved_id, heard_at, count FROM (
             SELECT event, heard_at, count(*) OVER () AS count FROM (
                 SELECT event, {} AS heard_at FROM queue WHERE target = $1 AND state = 'awaiting_result' ORDER BY due_at, fair_key, event LIMIT $3
             ) accepted WHERE heard_at <= $2 ORDER BY heard_at LIMIT 1
         ) longest JOIN events ON id = event",
        detail!(heard_at)
    );
    let read = |row: &mut Row| {
        Ok(Overdue {
            longest_silent: rows::read_original(row)?.public_id(),
            heard_at: row.take()?,
            count: row.take()?,
        })
    };
    sql.one(
        &statement,
        &params![target, silent_since, MAX_COUNTED],
        read,
    )
    .await
}

/// Returns `None` if retention has removed the delivery.
pub async fn lock(txn: &mut Txn<'_>, id: &DeliveryId) -> Result<Option<Change>> {
    let mut locked = txn.lock_with_queues(&[id.clone()].into()).await?;
    Ok(locked.pop().map(|locked| Change::new(locked.row)))
}

/// The ids that deliveries to these targets would have, for the events that have this dedupe key.
pub async fn deliveries_by_key(
    sql: &mut Sql,
    key: &str,
    targets: &[Arc<str>],
) -> Result<BTreeSet<DeliveryId>> {
    let statement = "SELECT event FROM other_keys WHERE key = $1";
    let events: Vec<EventId> = sql.column(statement, &params![key]).await?;
    let ids = |&event| {
        targets.iter().map(move |target| DeliveryId {
            event,
            target: target.clone(),
        })
    };
    Ok(events.iter().flat_map(ids).collect())
}

impl Agents {
    /// The targets that run tools on any replica, and those that did and may still have calls.
    pub async fn tools_targets(&self) -> Result<Vec<Arc<str>>> {
        let names = self
            .backend
            .read((), |sql, ()| {
                metadata::with_prefix(sql, RESULTS_PREFIX).boxed()
            })
            .await?;
        Ok(names
            .iter()
            .filter_map(|(name, _)| name.strip_prefix(RESULTS_PREFIX))
            .map(Into::into)
            .collect())
    }

    pub async fn overdue_calls(
        &self,
        target: Arc<str>,
        silent_since: Timestamp,
    ) -> Result<Option<Overdue>> {
        let read = self
            .backend
            .read((target, silent_since), |sql, (target, since)| {
                overdue(sql, target, *since).boxed()
            });
        read.await
    }

    /// The app's result for a call, unless Omnara has taken it.
    pub async fn tool_result(&self, event: EventId, target: Arc<str>) -> Result<Option<Bytes>> {
        let id = DeliveryId { event, target };
        let encoded = self
            .backend
            .read(id, |sql, id| body(sql, id).boxed())
            .await?;
        self.backend
            .compute(|| encoded.map(Encoded::decompress).transpose())
            .await?
    }

    /// What is kept of the results of an event's calls, by target.
    pub async fn result_records(&self, event: EventId) -> Result<Vec<(Arc<str>, ResultRecord)>> {
        let read = self
            .backend
            .read_in_background([event], |sql, events| records(sql, events).boxed());
        Ok(read
            .await?
            .into_iter()
            .map(|(id, record)| (id.target, record))
            .collect())
    }
}
