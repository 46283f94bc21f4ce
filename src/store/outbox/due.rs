//! Reads the start of a target's queue, for a lane's fetch or a worker's claim.

use std::collections::HashSet;
use std::time::Duration;

use super::backlog::BacklogReader;
use super::cursor::{Cursor, Position};
use super::turns::{READY_STATES, Ready, has_other_keys, next_turns};
use crate::model::{EventId, count_within};
use crate::store::error::Result;
use crate::store::sql::{Row, Sql, params};
use crate::store::tables::details::Details;
use crate::time::Timestamp;

/// A schedule that was made less than this far in the future is explained by the replicas' clocks differing.
pub const CLOCK_TOLERANCE: Duration = Duration::from_secs(1);

/// The last delivery that is taken may exceed `bytes`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Limit {
    pub count: usize,
    pub bytes: usize,
}

#[derive(Clone, Copy)]
pub struct Candidate {
    pub event: EventId,
    pub(super) size: usize,
}

#[derive(Default)]
pub struct Due {
    pub urgent: Vec<Candidate>,
    /// Retries alternate with new deliveries here.
    pub other: Vec<Candidate>,
    /// A key has more deliveries than its turn allowed.
    pub has_more: bool,
    pub has_more_urgent: bool,
    pub next_due: Option<Timestamp>,
    pub has_expired_leases: bool,
    pub position: Position,
    pub clock_was_set_back: bool,
}

/// Those at the start of the list that are within the limit.
pub fn first_within(candidates: &[Candidate], limit: Limit) -> &[Candidate] {
    let sizes = candidates
        .iter()
        .take(limit.count)
        .map(|candidate| candidate.size);
    &candidates[..count_within(limit.bytes, sizes)]
}

impl Due {
    pub fn first_within(&self, limit: Limit) -> Vec<EventId> {
        let all = [&self.urgent[..], &self.other].concat();
        first_within(&all, limit)
            .iter()
            .map(|candidate| candidate.event)
            .collect()
    }
}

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

/// What to read of a target's queue.
#[derive(Clone, Copy)]
pub struct DueQuery<'a> {
    pub target: &'a str,
    /// How many each of urgent deliveries, new ones and retries to read.
    pub count: usize,
    /// These are left out.
    pub in_lane: &'a HashSet<EventId>,
    pub cursor: &'a Cursor,
    /// See [`super::fetch::FetchRequest`].
    pub expects_urgent: bool,
    /// The duration of the leases, if this is a claim for an ordered target.
    pub ordered_lease: Option<Duration>,
    pub now: Timestamp,
}

impl DueQuery<'_> {
    /// How many rows to read, so that `count` remain without the lane's.
    pub(super) fn rows(&self) -> usize {
        match self.count {
            0 => 0,
            count => count + self.in_lane.len(),
        }
    }

    /// The ids for a `NOT IN`. They start with one that no event has, so that the list is never empty.
    pub(super) fn lane_or_none(&self) -> impl Iterator<Item = EventId> {
        [EventId::default()]
            .into_iter()
            .chain(self.in_lane.iter().copied())
    }
}

/// The deliveries that were read, which may include the lane's.
#[derive(Default)]
pub struct Found {
    /// Those in each of [`READY_STATES`].
    pub ready: [Ready; 2],
    pub retries: Vec<(Timestamp, Candidate)>,
    pub next_due: Option<Timestamp>,
    has_more_retries: bool,
    has_expired_leases: bool,
    clock_was_set_back: bool,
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

pub async fn due(sql: &mut Sql, query: DueQuery<'_>) -> Result<Due> {
    let mut backlog = query.cursor.backlog.clone();
    let found = match &mut backlog {
        Some(backlog) if query.count > 0 => backlog.read(sql, query).await?,
        _ => None,
    };
    let found = match found {
        Some(found) => found,
        None => read_from_start(sql, query).await?,
    };
    let mut position = Position::default();
    position.backlog = match query.cursor.is_postgres && found.is_backlog() {
        true => backlog.or_else(|| Some(BacklogReader::new(query.now))),
        false => backlog.filter(|_| query.count == 0),
    };

    let ([urgent, new], mut retries) = (found.ready, found.retries);
    let (has_more_urgent, has_more) = (urgent.has_more, new.has_more);
    let [last_urgent, last_new] = &query.cursor.last_keys;
    let new = new.in_turns(last_new, query.in_lane);
    retries.retain(|(_, candidate)| !query.in_lane.contains(&candidate.event));
    retries.sort_by_key(|&(at, candidate)| (at, candidate.event));
    let pair = |at: usize| [new.get(at), retries.get(at).map(|(_, retry)| retry)];
    let other = (0..new.len().max(retries.len())).flat_map(pair);
    Ok(Due {
        urgent: urgent.in_turns(last_urgent, query.in_lane),
        other: other.flatten().copied().collect(),
        has_more,
        has_more_urgent,
        next_due: found.next_due,
        has_expired_leases: found.has_expired_leases,
        position,
        clock_was_set_back: found.clock_was_set_back,
    })
}

async fn read_from_start(sql: &mut Sql, query: DueQuery<'_>) -> Result<Found> {
    let mut found = scan(sql, query, Scan::Everything).await?;
    for (at, ready) in found.ready.iter_mut().enumerate() {
        if query.count == 0 || ready.len() < query.rows() {
            continue;
        }
        if has_other_keys(sql, query.target, READY_STATES[at], ready).await? {
            *ready = next_turns(sql, query, READY_STATES[at], &query.cursor.last_keys[at]).await?;
        }
        ready.has_more = true;
    }
    Ok(found)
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
