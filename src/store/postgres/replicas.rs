//! Reads the row that each replica renews twice a second while it runs.

use std::time::Duration;

use crate::store::error::Result;
use crate::store::sql::{Row, Sql};

pub const DEAD_AFTER: Duration = Duration::from_secs(2);

pub struct Replica {
    pub id: String,
    /// By the database's clock, in milliseconds.
    pub seen_at: i64,
    pub silent_for: Duration,
    pub report: Option<String>,
}

pub async fn all(sql: &mut Sql) -> Result<Vec<Replica>> {
    let statement = "
        SELECT id, CAST(extract(epoch FROM seen_at) * 1000 AS BIGINT),
               CAST(extract(epoch FROM clock_timestamp() - seen_at) * 1000 AS BIGINT), report
        FROM replicas";
    let read = |row: &mut Row| {
        Ok(Replica {
            id: row.take()?,
            seen_at: row.take()?,
            silent_for: row.take()?,
            report: row.take()?,
        })
    };
    sql.all(statement, &[], read).await
}
