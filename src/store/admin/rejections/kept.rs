//! Reads the refused requests that are kept, and the runs of refusals.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::sync::Arc;

use futures_util::FutureExt;

use crate::model::{KeptRejection, RefusalRun, Rejection, RejectionId, count_within};
use crate::store::admin::handle::Admin;
use crate::store::error::Result;
use crate::store::rules::counters::REJECTED_BYTES;
use crate::store::sql::{Row, Sql, id_list, params};
use crate::store::tables::events::BULK_BYTES;
use crate::time::Timestamp;

const COLUMNS: &str = "id, at, source, path, address, webhook_id, code, hint";
const KEPT_AT_ONCE: usize = 200;

/// The number of requests that the source in `$1` has ever acknowledged.
pub const ACCEPTED_BY_SOURCE: &str = "SELECT CAST(coalesce(sum(value), 0) AS BIGINT) FROM counters
    WHERE counter IN ('accepted', 'duplicates') AND name = $1";

/// A run of refusals, with the number of requests that its source had acknowledged at its last refusal.
#[derive(Debug)]
pub struct StoredRun {
    pub run: RefusalRun,
    pub accepted_before: i64,
}

fn read(row: &mut Row) -> Result<Rejection> {
    Ok(Rejection {
        id: row.take()?,
        at: row.take()?,
        source: row.take()?,
        path: row.take()?,
        from: row.take()?,
        webhook_id: row.take()?,
        code: row.take()?,
        hint: row.take()?,
    })
}

pub async fn list(sql: &mut Sql, before: RejectionId, limit: usize) -> Result<Vec<Rejection>> {
    let statement =
        format!("SELECT {COLUMNS} FROM rejections WHERE id < $1 ORDER BY id DESC LIMIT $2");
    sql.all(&statement, &params![before, limit], read).await
}

/// The first requests in a range, oldest first and bounded in bytes.
pub async fn kept(
    sql: &mut Sql,
    source: Option<&str>,
    within: &RangeInclusive<RejectionId>,
) -> Result<Vec<KeptRejection>> {
    // The concatenation keeps the planner to the primary key, which is in the order that is wanted.
    let statement =
        "SELECT id, size FROM rejections WHERE id >= $1 AND id <= $2 AND $3 IN ('', source || '')
                     ORDER BY id LIMIT $4";
    let params = params![
        *within.start(),
        *within.end(),
        source.unwrap_or_default(),
        KEPT_AT_ONCE
    ];
    let read_size = |row: &mut Row| Ok((row.take::<RejectionId>()?, row.take::<usize>()?));
    let sized = sql.all(statement, &params, read_size).await?;
    let count = count_within(BULK_BYTES, sized.iter().map(|&(_, size)| size));
    let list = id_list(sized.into_iter().take(count).map(|(id, _)| id));
    let statement = format!(
        "SELECT {COLUMNS}, signed, head, body FROM rejections WHERE id IN ({list}) ORDER BY id"
    );
    let read_kept = |row: &mut Row| {
        Ok(KeptRejection {
            rejection: read(row)?,
            signed: row.take()?,
            head: row.take()?,
            body: row.take()?,
        })
    };
    sql.all(&statement, &[], read_kept).await
}

pub async fn kept_bytes(sql: &mut Sql, source: &str) -> Result<usize> {
    let statement =
        "SELECT CAST(sum(value) AS BIGINT) FROM counters WHERE counter = $1 AND name = $2";
    let bytes = sql
        .value(statement, &params![REJECTED_BYTES, source])
        .await?;
    Ok(bytes.unwrap_or(0))
}

/// The sources that hold more than their share, or that hold a request from before the cutoff.
pub async fn sources_to_trim(
    sql: &mut Sql,
    share: usize,
    cutoff: Timestamp,
) -> Result<BTreeSet<Arc<str>>> {
    let statement = "
        SELECT name FROM counters WHERE counter = $1 GROUP BY name HAVING CAST(sum(value) AS BIGINT) > $2
        UNION ALL SELECT source FROM (SELECT source FROM rejections WHERE id < $3 ORDER BY id LIMIT 1) oldest";
    let params = params![REJECTED_BYTES, share, RejectionId::first_at(cutoff)];
    Ok(sql.column(statement, &params).await?.into_iter().collect())
}

pub async fn runs(sql: &mut Sql) -> Result<Vec<StoredRun>> {
    let statement = "SELECT source, code, requests, dropped, first_at, last_at, path, hint, accepted FROM refusal_runs";
    let read = |row: &mut Row| {
        Ok(StoredRun {
            run: RefusalRun {
                source: row.take()?,
                code: row.take()?,
                requests: row.take()?,
                dropped: row.take()?,
                first_at: row.take()?,
                last_at: row.take()?,
                path: row.take()?,
                hint: row.take()?,
            },
            accepted_before: row.take()?,
        })
    };
    sql.all(statement, &[], read).await
}

impl Admin {
    /// Lists the kept requests before this id, newest first.
    pub async fn rejections(&self, before: RejectionId, limit: usize) -> Result<Vec<Rejection>> {
        let read = self
            .backend
            .read_in_background((before, limit), |sql, &(before, limit)| {
                list(sql, before, limit).boxed()
            });
        read.await
    }

    /// Loads the first batch of the kept requests in a range, oldest first.
    pub async fn kept_rejections(
        &self,
        source: Option<String>,
        within: RangeInclusive<RejectionId>,
    ) -> Result<Vec<KeptRejection>> {
        let read = self
            .backend
            .read_in_background((source, within), |sql, (source, within)| {
                kept(sql, source.as_deref(), within).boxed()
            });
        read.await
    }
}
