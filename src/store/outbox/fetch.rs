//! Finds the deliveries that a lane should send next.
//!
//! A fetch writes nothing. Only one lane serves a target at a time, and that lane knows what it is already
//! sending. After a crash, whatever was in flight is therefore simply still pending.

use std::collections::HashSet;
use std::sync::Arc;

use futures_util::FutureExt;

use super::cursor::{Cursor, Position};
use super::due::{Limit, due, first_within};
use super::handle::Outbox;
use super::lanes::{self, LaneRow};
use super::load::{Chosen, Holder, read_chosen};
use super::query::DueQuery;
use crate::model::{Completion, Delivery, EventId, State};
use crate::store::error::Result;
use crate::store::sql::{Row, Sql, id_list, params};
use crate::store::tables::deliveries::PENDING;
use crate::store::tables::details::detail;
use crate::time::Timestamp;

#[derive(Clone, Debug)]
pub struct FetchRequest {
    pub mode: FetchMode,
    /// The deliveries that the lane has already. The fetch skips them.
    pub in_lane: HashSet<EventId>,
    /// The revision of the lane's row that the lane saw last.
    pub revision: i64,
    /// An urgent delivery may have become due, anywhere in the queue.
    pub expects_urgent: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FetchMode {
    /// No deliveries, only the lane's row.
    Control,
    /// The deliveries that are due. Retries alternate with new deliveries, so neither starves the other.
    Due { urgent: Limit, other: Limit },
    /// Whether there is a delivery to probe the target with. No body is read.
    Peek,
    /// One delivery to probe the target with, even if it is still backing off.
    Probe(Probe),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Probe {
    /// The delivery that is due first.
    First,
    /// The next delivery after this event, wrapping around at the end.
    After(EventId),
    /// The newest delivery that has never been tried. If there is none, as `After`.
    Untried(EventId),
}

#[derive(Debug, Default)]
pub struct Fetched {
    pub lane: LaneRow,
    pub deliveries: Vec<Delivery>,
    /// Deliveries whose events cannot be read from a damaged database. The lane records them as dead.
    pub unreadable: Vec<Completion>,
    /// The store has deliveries for this mode that were not returned.
    pub more: bool,
    pub more_urgent: bool,
    /// Some were left in the store because the memory budget is used up.
    pub lacks_memory: bool,
    pub next_due: Option<Timestamp>,
    /// The next delivery was scheduled at a future time, so the clock has been set back since.
    pub clock_was_set_back: bool,
    /// Those of the lane's deliveries that have been canceled, if the revision has changed.
    pub canceled: Vec<EventId>,
}

async fn choose(
    sql: &mut Sql,
    target: &str,
    request: &FetchRequest,
    cursor: &Cursor,
    now: Timestamp,
) -> Result<(Fetched, Vec<Chosen>, Position)> {
    let mut fetched = Fetched {
        lane: lanes::one(sql, target).await?,
        ..Fetched::default()
    };
    let in_lane = &request.in_lane;
    if fetched.lane.control.revision != request.revision {
        fetched.canceled =
            finished_as(sql, target, in_lane.iter().copied(), State::Canceled).await?;
    }
    if fetched.lane.control.paused {
        return Ok((fetched, Vec::new(), Position::default()));
    }
    let count = match request.mode {
        FetchMode::Due { urgent, other } => urgent.count.max(other.count) + 1,
        _ => 0,
    };
    let due = due(
        sql,
        DueQuery {
            target,
            count,
            in_lane,
            is_postgres: cursor.is_postgres,
            last_keys: &cursor.last_keys,
            expects_urgent: request.expects_urgent,
            ordered_lease: None,
            now,
        },
        cursor.backlog.clone(),
    )
    .await?;
    fetched.next_due = due.next_due;
    fetched.clock_was_set_back = due.clock_was_set_back;
    let chosen = match request.mode {
        FetchMode::Control => Vec::new(),
        FetchMode::Due { urgent, other } => {
            let (urgent, other) = (
                first_within(&due.urgent, urgent),
                first_within(&due.other, other),
            );
            fetched.more_urgent = urgent.len() < due.urgent.len() || due.has_more_urgent;
            fetched.more = other.len() < due.other.len() || due.has_more;
            urgent
                .iter()
                .chain(other)
                .map(|candidate| candidate.event)
                .collect()
        }
        FetchMode::Peek => {
            fetched.more = find_probe(sql, target, Probe::First, in_lane, now)
                .await?
                .is_some();
            Vec::new()
        }
        FetchMode::Probe(probe) => find_probe(sql, target, probe, in_lane, now)
            .await?
            .into_iter()
            .collect(),
    };
    let chosen = read_chosen(sql, target, &chosen).await?;
    Ok((fetched, chosen, due.position))
}

/// Those of these deliveries that have finished in `state`.
pub async fn finished_as(
    sql: &mut Sql,
    target: &str,
    events: impl Iterator<Item = EventId>,
    state: State,
) -> Result<Vec<EventId>> {
    let statement = format!(
        "SELECT event, state FROM outcomes WHERE target = $1 AND event IN ({})",
        id_list(events)
    );
    let read = |row: &mut Row| Ok((row.take::<EventId>()?, row.take::<State>()?));
    let found = sql.all(&statement, &params![target], read).await?;
    Ok(found
        .into_iter()
        .filter_map(|(event, found)| (found == state).then_some(event))
        .collect())
}

/// A probe may cut a backoff short, but not a `Retry-After`, a wait for an earlier event, or the wait of a tool that may have run.
fn may_probe() -> String {
    format!(
        "coalesce({not_before}, 0) <= $2 AND state <> 'awaiting_post'
         AND CASE WHEN due_at IS NULL THEN state IN ('urgent', 'ready') ELSE due_at <= $2 OR due_at <= {retry_at} AND NOT {may_have_run} END",
        not_before = detail!(not_before),
        retry_at = detail!(retry_at),
        may_have_run = detail!(has runs)
    )
}

async fn find_probe(
    sql: &mut Sql,
    target: &str,
    probe: Probe,
    in_lane: &HashSet<EventId>,
    now: Timestamp,
) -> Result<Option<EventId>> {
    let may_probe = may_probe();
    let in_state = |state, order| {
        format!(
            "FROM queue WHERE target = $1 AND state = '{state}' AND {may_probe} ORDER BY due_at {order}, fair_key {order}, event {order}"
        )
    };
    let after =
        |event: EventId| format!("{PENDING} AND event > {event} AND {may_probe} ORDER BY event");
    let start = EventId::FIRST.previous();
    let searches = match probe {
        Probe::First => ["urgent", "ready", "backing_off", "leased"]
            .map(|state| in_state(state, "ASC"))
            .into(),
        Probe::After(event) => vec![after(event), after(start)],
        Probe::Untried(event) => vec![
            in_state("urgent", "DESC"),
            in_state("ready", "DESC"),
            after(event),
            after(start),
        ],
    };
    for search in searches {
        let found = sql
            .column(
                &format!("SELECT event {search} LIMIT $3"),
                &params![target, now, in_lane.len() + 1],
            )
            .await?;
        if let Some(event) = found.into_iter().find(|event| !in_lane.contains(event)) {
            return Ok(Some(event));
        }
    }
    Ok(None)
}

impl Outbox {
    /// Reads a lane's row and the deliveries that it should send next, as far as the memory budget allows.
    pub async fn fetch_due(
        &self,
        target: Arc<str>,
        request: FetchRequest,
        holder: &Holder,
    ) -> Result<Fetched> {
        let args = (
            target.clone(),
            request,
            self.cursor(&target),
            self.backend.clock.timestamp(),
        );
        let fetch = self
            .backend
            .read(args, |sql, (target, request, cursor, now)| {
                choose(sql, target, request, cursor, *now).boxed()
            });
        let (mut fetched, chosen, mut position) = fetch.await?;
        let loaded = self.load_chosen(&chosen, holder).await?;
        let (taken, left) = chosen.split_at(loaded.count);
        position.after(taken.iter().map(|chosen| &chosen.row));
        self.move_cursor(target, position);
        fetched.lacks_memory = !left.is_empty();
        fetched.more |= fetched.lacks_memory;
        fetched.more_urgent |= left.iter().any(|chosen| chosen.row.urgent);
        (fetched.deliveries, fetched.unreadable) = (loaded.deliveries, loaded.unreadable);
        Ok(fetched)
    }
}
