//! Reads the first deliveries in each state of a target's queue, with one statement.

use std::time::Duration;

use super::query::{Candidate, DueQuery};
use super::turns::Ready;
use crate::store::error::Result;
use crate::store::sql::{Row, Sql, params};
use crate::store::tables::details::Details;
use crate::time::Timestamp;

/// A schedule that was made less than this far in the future is explained by the replicas' clocks differing.
pub const CLOCK_TOLERANCE: Duration = Duration::from_secs(1);

/// `$4` to `$6` select the parts of a [`Scan`]. A lease that has run out makes its delivery due, even if its target is not a
/// pull target.
const DUE: &str = "
    SELECT * FROM (SELECT state, due_at, event, size, fair_key, NULL FROM queue
        WHERE target = $1 AND state = 'urgent' ORDER BY due_at, fair_key, event LIMIT (SELECT $4)) urgent
    UNION ALL SELECT * FROM (SELECT state, due_at, event, size, fair_key, NULL FROM queue
        WHERE target = $1 AND state = 'ready' AND due_at IS NULL ORDER BY due_at, fair_key, event LIMIT (SELECT $4)) ready
    UNION ALL SELECT * FROM (SELECT state, due_at, event, size, fair_key, NULL FROM queue
        WHERE target = $1 AND state = 'backing_off' AND due_at BETWEEN $5 AND $2 ORDER BY due_at, fair_key, event LIMIT (SELECT $3)) retries
    UNION ALL SELECT * FROM (SELECT state, due_at, event, size, fair_key, NULL FROM queue
        WHERE $6 = 1 AND target = $1 AND state = 'leased' AND due_at <= $2 ORDER BY due_at, fair_key, event LIMIT (SELECT $3)) expired
    UNION ALL SELECT * FROM (SELECT state, due_at, event, size, fair_key, details FROM queue
        WHERE $6 = 1 AND target = $1 AND state = 'backing_off' AND due_at > $2 ORDER BY due_at LIMIT 1) later
    UNION ALL SELECT * FROM (SELECT state, due_at, event, size, fair_key, details FROM queue
        WHERE $6 = 1 AND target = $1 AND state = 'leased' AND due_at > $2 ORDER BY due_at LIMIT 1) held";

/// The deliveries that were read, which may include the lane's.
#[derive(Default)]
pub struct Found {
    /// Those in each of [`READY_STATES`].
    pub ready: [Ready; 2],
    pub retries: Vec<(Timestamp, Candidate)>,
    pub next_due: Option<Timestamp>,
    has_more_retries: bool,
    pub has_expired_leases: bool,
    pub clock_was_set_back: bool,
}

impl Found {
    pub fn is_backlog(&self) -> bool {
        self.has_more_retries || self.ready.iter().any(|ready| ready.has_more)
    }
}

/// Which parts of the queue to read.
#[derive(Clone, Copy)]
pub(super) enum Scan {
    Everything,
    /// Only the retries and the leases.
    Timed,
    /// Only the retries that became due at this time or later.
    RetriesFrom(Timestamp),
}

pub(super) async fn scan(sql: &mut Sql, query: DueQuery<'_>, parts: Scan) -> Result<Found> {
    let (now, rows) = (query.now, query.rows());
    let mut found = Found::default();
    let mut on_row = |mut row: Row| {
        let (state, due_at): (&str, Option<Timestamp>) = (row.take()?, row.take()?);
        let (event, size, key) = (row.take()?, row.take()?, row.take()?);
        let candidate = Candidate { event, size };
        match due_at {
            Some(at) if at > now => {
                found.next_due = Some(found.next_due.map_or(at, |other| other.min(at)));
                found.clock_was_set_back |=
                    row.take::<Details>()?.scheduled_at > Some(now + CLOCK_TOLERANCE);
            }
            Some(at) => {
                found.has_expired_leases |= state == "leased";
                found.retries.push((at, candidate));
            }
            None => found.ready[usize::from(state != "urgent")].push(key, candidate),
        }
        Ok(())
    };
    let (ready_rows, retries_from, reads_leases) = match parts {
        Scan::Everything => (rows, Timestamp::EPOCH, true),
        Scan::Timed => (0, Timestamp::EPOCH, true),
        Scan::RetriesFrom(at) => (0, at, false),
    };
    let values = params![
        query.target,
        now,
        rows,
        ready_rows,
        retries_from,
        reads_leases
    ];
    sql.query_recurring(DUE, &values, &mut on_row).await?;
    found.has_more_retries = rows > 0 && found.retries.len() >= rows;
    Ok(found)
}
