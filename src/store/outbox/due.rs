//! Reads the start of a target's queue, for a lane's fetch or a worker's claim.

use super::backlog::BacklogReader;
use super::cursor::Position;
use super::query::{Candidate, DueQuery};
use super::scan::{Found, Scan, scan};
use super::turns::{READY_STATES, has_other_keys, next_turns};
use crate::model::{EventId, count_within};
use crate::store::error::Result;
use crate::store::sql::Sql;
use crate::time::Timestamp;

/// The last delivery that is taken may exceed `bytes`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Limit {
    pub count: usize,
    pub bytes: usize,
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

pub async fn due(
    sql: &mut Sql,
    query: DueQuery<'_>,
    mut backlog: Option<BacklogReader>,
) -> Result<Due> {
    let found = match &mut backlog {
        Some(backlog) if query.count > 0 => backlog.read(sql, query).await?,
        _ => None,
    };
    let found = match found {
        Some(found) => found,
        None => read_from_start(sql, query).await?,
    };
    let mut position = Position::default();
    position.backlog = match query.is_postgres && found.is_backlog() {
        true => backlog.or_else(|| Some(BacklogReader::new(query.now))),
        false => backlog.filter(|_| query.count == 0),
    };

    let ([urgent, new], mut retries) = (found.ready, found.retries);
    let (has_more_urgent, has_more) = (urgent.has_more, new.has_more);
    let [last_urgent, last_new] = query.last_keys;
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
            *ready = next_turns(sql, query, READY_STATES[at], &query.last_keys[at]).await?;
        }
        ready.has_more = true;
    }
    Ok(found)
}
