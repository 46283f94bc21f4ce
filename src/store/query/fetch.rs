//! Finds the deliveries that a lane should send next.
//!
//! A fetch writes nothing. Only one lane serves a target at a time, and that lane knows what it is already
//! sending. After a crash, whatever was in flight is therefore simply still pending.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use super::events::{STORED_COLUMNS, read_stored};
use super::lanes::{self, LaneRow};
use crate::model::{Attempt, Completion, Delivery, EventId, GiveUp, State, Transition};
use crate::store::error::{Error, Result};
use crate::store::rows::{DELIVERY_COLUMNS, read_delivery};
use crate::store::rules::delivery::{AWAITING_RESULT, DUE_NOW, DUE_URGENTLY};
use crate::store::sql::{Row, Sql, id_list, params};
use crate::time::Timestamp;

/// A schedule that was made less than this far in the future is explained by the replicas' clocks differing.
pub const CLOCK_TOLERANCE: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
pub struct FetchRequest {
    pub mode: FetchMode,
    /// The deliveries that the lane has already. The fetch skips them.
    pub held: HashSet<EventId>,
    /// The revision of the lane's row that the lane saw last.
    pub revision: i64,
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

/// The last delivery that is taken may exceed `bytes`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Limit {
    pub count: usize,
    pub bytes: usize,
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
    pub next_due: Option<Timestamp>,
    /// The next delivery was scheduled at a future time, so the clock has been set back since.
    pub clock_was_set_back: bool,
    /// Those of the held deliveries that have been canceled, if the revision has changed.
    pub canceled: Vec<EventId>,
}

#[derive(Clone, Copy)]
struct Candidate {
    event: EventId,
    size: usize,
    due_at: Timestamp,
    scheduled_at: Option<Timestamp>,
}

fn read_candidate(row: &mut Row) -> Result<Candidate> {
    Ok(Candidate {
        event: row.take()?,
        size: row.take()?,
        due_at: row.take()?,
        scheduled_at: row.take()?,
    })
}

struct Fetch<'a> {
    sql: &'a mut Sql,
    target: &'a str,
    held: &'a HashSet<EventId>,
    now: Timestamp,
}

pub async fn fetch_due(
    sql: &mut Sql,
    target: &str,
    request: &FetchRequest,
    now: Timestamp,
) -> Result<Fetched> {
    let mut fetched = Fetched {
        lane: lanes::one(sql, target).await?,
        ..Fetched::default()
    };
    if fetched.lane.control.revision != request.revision {
        let held = Vec::from_iter(request.held.iter().copied());
        fetched.canceled = in_state(sql, target, &held, State::Canceled).await?;
    }
    if fetched.lane.control.paused {
        return Ok(fetched);
    }
    let mut fetch = Fetch {
        sql,
        target,
        held: &request.held,
        now,
    };
    let wanted = match request.mode {
        FetchMode::Due { urgent, other } => urgent.count.max(other.count) + request.held.len() + 1,
        _ => 0,
    };
    let (due, future): (Vec<_>, Vec<_>) = fetch
        .candidates(wanted)
        .await?
        .into_iter()
        .partition(|it| it.due_at <= now);
    fetched.next_due = future.first().map(|it| it.due_at);
    fetched.clock_was_set_back = future
        .iter()
        .any(|it| it.scheduled_at > Some(now + CLOCK_TOLERANCE));
    let chosen = match request.mode {
        FetchMode::Control => Vec::new(),
        FetchMode::Due { urgent, other } => {
            choose(due, &request.held, [urgent, other], &mut fetched)
        }
        FetchMode::Peek => {
            fetched.more = fetch.probe(Probe::First).await?.is_some();
            Vec::new()
        }
        FetchMode::Probe(probe) => Vec::from_iter(fetch.probe(probe).await?),
    };
    match fetch.load(&chosen).await {
        Err(Error::Damaged(_)) => fetch.load_each(&chosen, &mut fetched).await?,
        loaded => fetched.deliveries = loaded?,
    }
    Ok(fetched)
}

/// Those of these deliveries that are in `state`.
pub async fn in_state(
    sql: &mut Sql,
    target: &str,
    events: &[EventId],
    state: State,
) -> Result<Vec<EventId>> {
    let statement = format!(
        "SELECT event, state FROM deliveries WHERE target = $1 AND event IN ({})",
        id_list(events.iter().copied())
    );
    let read = |row: &mut Row| Ok((row.take::<EventId>()?, row.take::<State>()?));
    let found = sql.all(&statement, &params![target], read).await?;
    Ok(found
        .into_iter()
        .filter(|it| it.1 == state)
        .map(|it| it.0)
        .collect())
}

fn choose(
    mut due: Vec<Candidate>,
    held: &HashSet<EventId>,
    [urgent_limit, limit]: [Limit; 2],
    fetched: &mut Fetched,
) -> Vec<EventId> {
    due.retain(|it| !held.contains(&it.event));
    due.sort_by_key(|it| (it.due_at, it.event));
    let (urgent, others) = due.split_at(due.partition_point(|it| it.due_at == DUE_URGENTLY));
    let (new, retries) = others.split_at(others.partition_point(|it| it.due_at == DUE_NOW));
    let pairs = (0..new.len().max(retries.len())).flat_map(|at| [new.get(at), retries.get(at)]);
    let others = Vec::from_iter(pairs.flatten().copied());

    let mut chosen = Vec::new();
    let mut take = |candidates: &[Candidate], limit: Limit| {
        let sizes = candidates.iter().take(limit.count).map(|it| it.size);
        let count = super::events::count_within(limit.bytes, sizes);
        chosen.extend(candidates[..count].iter().map(|it| it.event));
        count < candidates.len()
    };
    fetched.more_urgent = take(urgent, urgent_limit);
    fetched.more = take(&others, limit);
    chosen
}

/// A probe may cut a backoff short, but not a `Retry-After` or a wait for an earlier event.
const MAY_PROBE: &str = "not_before <= $2 AND (due_at <= $2 OR due_at <= retry_at)";

impl Fetch<'_> {
    /// Up to `count` each of urgent deliveries, new ones and retries, and the first that is not due yet.
    async fn candidates(&mut self, count: usize) -> Result<Vec<Candidate>> {
        let statement = "
            SELECT * FROM (SELECT event, size, due_at, 0 FROM deliveries
                           WHERE target = $1 AND due_at = -1 ORDER BY due_at, event LIMIT $3) urgent
            UNION ALL
            SELECT * FROM (SELECT event, size, due_at, 0 FROM deliveries
                           WHERE target = $1 AND due_at = 0 ORDER BY due_at, event LIMIT $3) untried
            UNION ALL
            SELECT * FROM (SELECT event, size, due_at, 0 FROM deliveries
                           WHERE target = $1 AND due_at > 0 AND due_at <= $2 ORDER BY due_at, event LIMIT $3) retries
            UNION ALL
            SELECT * FROM (SELECT event, size, due_at, scheduled_at FROM deliveries
                           WHERE target = $1 AND due_at > $2 AND due_at < $4 ORDER BY due_at LIMIT 1) later";
        let params = params![self.target, self.now, count, AWAITING_RESULT];
        self.sql.all(statement, &params, read_candidate).await
    }

    async fn probe(&mut self, probe: Probe) -> Result<Option<EventId>> {
        let after = "state <> 'delivered' AND state = 'pending' AND event > $4 ORDER BY event";
        let newest = "due_at = $4 ORDER BY event DESC";
        let [urgent, now] = [DUE_URGENTLY, DUE_NOW].map(Timestamp::as_millis);
        let searches = match probe {
            Probe::First => vec![("due_at >= $4 ORDER BY due_at, event", urgent)],
            Probe::After(event) => vec![(after, event.0), (after, 0)],
            Probe::Untried(event) => vec![
                (newest, urgent),
                (newest, now),
                (after, event.0),
                (after, 0),
            ],
        };
        for (search, from) in searches {
            let statement = format!(
                "SELECT event FROM deliveries WHERE target = $1 AND {MAY_PROBE} AND {search} LIMIT $3"
            );
            let params = params![self.target, self.now, self.held.len() + 1, from];
            let found = self.sql.column(&statement, &params).await?;
            if let Some(event) = found.into_iter().find(|event| !self.held.contains(event)) {
                return Ok(Some(event));
            }
        }
        Ok(None)
    }

    async fn load(&mut self, events: &[EventId]) -> Result<Vec<Delivery>> {
        if events.is_empty() {
            return Ok(Vec::new());
        }
        let statement = format!(
            "SELECT {STORED_COLUMNS}, d.*,
                    (SELECT passed FROM order_heads h WHERE h.order_key = d.order_key AND h.target = d.target)
             FROM (SELECT {DELIVERY_COLUMNS} FROM deliveries WHERE target = $1 AND event IN ({})) d
             JOIN events e ON e.id = d.event JOIN bodies b ON b.event = d.event",
            id_list(events.iter().copied())
        );
        let read = |row: &mut Row| {
            let stored = Arc::new(read_stored(row)?);
            let delivery = read_delivery(row)?;
            let passed: Option<i64> = row.take()?;
            Ok(Delivery {
                stored,
                generation: delivery.generation,
                attempts: delivery.attempts,
                backoff: delivery.backoff,
                new_id: delivery.new_id,
                order_rule: delivery.order_rule,
                order_key: delivery.order_key,
                late: passed > delivery.sequence,
                replayed_at: delivery.replayed_at,
                traceparent: None,
            })
        };
        let found = self
            .sql
            .all(&statement, &params![self.target], read)
            .await?;
        let mut found = HashMap::<_, _>::from_iter(found.into_iter().map(|it| (it.stored.id, it)));
        let missing = || Error::unexpected("delivery with no event");
        events
            .iter()
            .map(|id| found.remove(id).ok_or_else(missing))
            .collect()
    }

    /// Loads the deliveries one at a time, so that a damaged body does not block the deliveries after it.
    async fn load_each(&mut self, events: &[EventId], fetched: &mut Fetched) -> Result<()> {
        for &event in events {
            let cause = match self.load(&[event]).await {
                Err(cause @ Error::Damaged(_)) => cause,
                loaded => {
                    fetched.deliveries.extend(loaded?);
                    continue;
                }
            };
            let statement = format!(
                "SELECT {DELIVERY_COLUMNS} FROM deliveries WHERE event = $1 AND target = $2"
            );
            let row = self
                .sql
                .one(&statement, &params![event, self.target], read_delivery)
                .await?;
            fetched.unreadable.extend(row.map(|row| Completion {
                event,
                received_at: None,
                size: None,
                generation: row.generation,
                order_key: row.order_key,
                attempt_number: row.attempts + 1,
                attempt: Attempt::failed(self.now, &cause.to_string()),
                transition: Transition::Dead(GiveUp::Permanent),
                call: None,
                completed_at: self.now,
            }));
        }
        Ok(())
    }
}
