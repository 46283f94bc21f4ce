//! Finds the highest event id that is safe to use as a cursor.
//!
//! Ids come from a sequence, so a transaction with lower ids can commit after one with higher ids. A reader
//! that had moved past them would never see them. Before it takes ids, each transaction therefore publishes
//! the sequence's current value as a shared advisory lock, which blocks no one and ends with the transaction.
//! The watermark is the lowest value that is published. The application's own transactions cannot hold it back.

use std::time::{Duration, Instant};

use super::pool::Pool;
use super::statement::{Statement, read_all};
use crate::model::EventId;
use crate::store::error::Result;

/// How long a reader waits for the transactions that were open when it started. After that it goes on with
/// a lower watermark, and so does not list the newest events yet.
const LONGEST_WAIT: Duration = Duration::from_millis(250);
const POLL_EVERY: Duration = Duration::from_millis(2);

/// The lock's key has space for only the low 31 bits of the sequence's value.
const KEY_MASK: i64 = (1 << 31) - 1;

const PUBLISHED: &str = "
    SELECT objid::bigint FROM pg_locks
    WHERE locktype = 'advisory' AND classid = 'event_ids'::regclass AND objsubid = 2
      AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";

pub async fn watermark(pool: &Pool) -> Result<EventId> {
    let started = Instant::now();
    let mut wanted = None;
    loop {
        let statements =
            ["SELECT last_value FROM event_ids", PUBLISHED].map(|text| Some(Statement::new(text)));
        let [last, published] = pool.begin_read().await?.read(statements).await?;
        let last: i64 = read_all(&last, |row| row.take())?.pop().unwrap_or(0);
        let behind = read_all(&published, |row| Ok((last - row.take::<i64>()?) & KEY_MASK))?;
        // A value that was published after `last` was read wraps around to a very large distance.
        let watermark = last
            - behind
                .into_iter()
                .filter(|&distance| distance < KEY_MASK / 2)
                .max()
                .unwrap_or(0);
        if watermark >= *wanted.get_or_insert(last) || started.elapsed() > LONGEST_WAIT {
            return Ok(EventId(watermark));
        }
        tokio::time::sleep(POLL_EVERY).await;
    }
}
