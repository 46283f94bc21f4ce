//! Reads the start of a target's queue, for a lane's fetch or a worker's claim.
//!
//! The deliveries that are ready take turns by their fairness keys. The index has them in order of key, so the next keys are found
//! by a seek for each, and nothing is kept for a key anywhere else. A backlog with one key is read as a single range.

use std::collections::HashSet;
use std::time::Duration;

use super::cursor::{Backlog, Cursor, Position};
use super::lanes::LaneRow;
use crate::model::{EventId, count_within};
use crate::store::error::Result;
use crate::store::sql::{Row, Sql, id_list, params};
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
    size: usize,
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

/// `$4` and `$5` are the cursor, or 0 and the empty key for a read from the start. Only the latter looks at leases. One that has
/// run out makes its delivery due, even if its target is not a pull target.
const DUE: &str = "
    SELECT * FROM (SELECT state, due_at, event, size, fair_key, NULL FROM queue
        WHERE target = $1 AND state = 'urgent' ORDER BY due_at, fair_key, event LIMIT (SELECT $3)) urgent
    UNION ALL SELECT * FROM (SELECT state, due_at, event, size, fair_key, NULL FROM queue
        WHERE target = $1 AND state = 'ready' AND due_at IS NULL AND (fair_key, event) >= ($5, $4) ORDER BY due_at, fair_key, event LIMIT (SELECT $3)) ready
    UNION ALL SELECT * FROM (SELECT state, due_at, event, size, fair_key, NULL FROM queue
        WHERE target = $1 AND state = 'backing_off' AND due_at <= $2 ORDER BY due_at, fair_key, event LIMIT (SELECT $3)) retries
    UNION ALL SELECT * FROM (SELECT state, due_at, event, size, fair_key, NULL FROM queue
        WHERE $4 = 0 AND target = $1 AND state = 'leased' AND due_at <= $2 ORDER BY due_at, fair_key, event LIMIT (SELECT $3)) expired
    UNION ALL SELECT * FROM (SELECT state, due_at, event, size, fair_key, details FROM queue
        WHERE target = $1 AND state = 'backing_off' AND due_at > $2 ORDER BY due_at LIMIT 1) later
    UNION ALL SELECT * FROM (SELECT state, due_at, event, size, fair_key, details FROM queue
        WHERE $4 = 0 AND target = $1 AND state = 'leased' AND due_at > $2 ORDER BY due_at LIMIT 1) held";

/// What to read of a target's queue.
#[derive(Clone, Copy)]
pub struct DueQuery<'a> {
    pub target: &'a str,
    /// How many each of urgent deliveries, new ones and retries to read.
    pub count: usize,
    /// These are left out.
    pub in_lane: &'a HashSet<EventId>,
    pub cursor: &'a Cursor,
    pub now: Timestamp,
}

/// The deliveries of one state that were read, in groups that each have one key.
#[derive(Default)]
struct ByKey(Vec<(String, Vec<Candidate>)>);

impl ByKey {
    fn push(&mut self, key: &str, candidate: Candidate) {
        match self.0.iter_mut().rfind(|(other, _)| other == key) {
            Some((_, group)) => group.push(candidate),
            None => self.0.push((key.into(), vec![candidate])),
        }
    }

    fn len(&self) -> usize {
        self.0.iter().map(|(_, group)| group.len()).sum()
    }

    /// The first delivery of each key, then the second of each, and so on. The keys after `last_key` go first.
    fn in_turns(mut self, last_key: &str, in_lane: &HashSet<EventId>) -> Vec<Candidate> {
        self.0
            .sort_by(|(a, _), (b, _)| (**a <= *last_key, a).cmp(&(**b <= *last_key, b)));
        let mut turns = Vec::new();
        for (_, mut group) in self.0 {
            group.sort_by_key(|candidate| candidate.event);
            turns.extend(
                group
                    .into_iter()
                    .filter(|candidate| !in_lane.contains(&candidate.event))
                    .enumerate(),
            );
        }
        turns.sort_by_key(|&(turn, _)| turn);
        turns.into_iter().map(|(_, candidate)| candidate).collect()
    }
}

/// A cursor is used only while it finds enough, and never under an order rule, which makes old deliveries ready all the time.
pub async fn due(sql: &mut Sql, lane: &LaneRow, query: DueQuery<'_>) -> Result<Due> {
    if let Some(start) = query
        .cursor
        .start
        .as_ref()
        .filter(|_| lane.state.order_rule.is_none())
    {
        let due = read_due(sql, query, Some(start)).await?;
        if due.position.backlog.is_some() {
            return Ok(due);
        }
    }
    read_due(sql, query, None).await
}

async fn read_due(
    sql: &mut Sql,
    query: DueQuery<'_>,
    start: Option<&(String, EventId)>,
) -> Result<Due> {
    let DueQuery {
        target,
        in_lane,
        now,
        ..
    } = query;
    let count = if query.count == 0 {
        0
    } else {
        query.count + in_lane.len()
    };
    let mut due = Due::default();
    let (mut urgent, mut new, mut retries) = (ByKey::default(), ByKey::default(), Vec::new());
    let mut on_row = |mut row: Row| {
        let (state, due_at): (&str, Option<Timestamp>) = (row.take()?, row.take()?);
        let (candidate, key) = (
            Candidate {
                event: row.take()?,
                size: row.take()?,
            },
            row.take()?,
        );
        match due_at {
            Some(at) if at > now => {
                due.next_due = Some(due.next_due.map_or(at, |other| other.min(at)));
                due.clock_was_set_back |=
                    row.take::<Details>()?.scheduled_at > Some(now + CLOCK_TOLERANCE);
            }
            Some(at) => {
                due.has_expired_leases |= state == "leased";
                retries.push((at, candidate));
            }
            None if state == "urgent" => urgent.push(key, candidate),
            None => new.push(key, candidate),
        }
        Ok(())
    };
    let (key, event) = start.map_or(("", EventId::default()), |(key, event)| (key, *event));
    sql.query_recurring(DUE, &params![target, now, count, event, key], &mut on_row)
        .await?;

    let [last_urgent, last_new] = &query.cursor.last_keys;
    if count > 0 && urgent.len() == count && has_other_keys(sql, target, "urgent", &urgent).await? {
        (urgent, due.has_more_urgent) =
            (next_turns(sql, query, "urgent", last_urgent).await?, true);
    }
    if count > 0 && new.len() == count {
        if has_other_keys(sql, target, "ready", &new).await? {
            (new, due.has_more) = (next_turns(sql, query, "ready", last_new).await?, true);
        } else if let Some((key, group)) = new.0.first() {
            let first = group
                .iter()
                .map(|candidate| candidate.event)
                .min()
                .unwrap_or_default();
            due.position.backlog = Some(Backlog {
                start: (key.clone(), first),
                was_read_from_start: start.is_none(),
            });
        }
    }
    due.urgent = urgent.in_turns(last_urgent, in_lane);
    let new = new.in_turns(last_new, in_lane);
    retries.retain(|(_, candidate)| !in_lane.contains(&candidate.event));
    retries.sort_by_key(|&(at, candidate)| (at, candidate.event));
    let pair = |at: usize| [new.get(at), retries.get(at).map(|(_, retry)| retry)];
    due.other = (0..new.len().max(retries.len()))
        .flat_map(pair)
        .flatten()
        .copied()
        .collect();
    Ok(due)
}

/// The start of a query of the deliveries in this state, which goes on with a condition on the key.
fn in_state(state: &str) -> String {
    format!("FROM queue WHERE target = $1 AND state = '{state}' AND due_at IS NULL AND fair_key")
}

async fn has_other_keys(sql: &mut Sql, target: &str, state: &str, read: &ByKey) -> Result<bool> {
    let [(key, _)] = &read.0[..] else {
        return Ok(true);
    };
    let from = in_state(state);
    let statement = format!(
        "SELECT coalesce((SELECT event {from} > $2 ORDER BY due_at, fair_key LIMIT 1), (SELECT event {from} < $2 ORDER BY due_at, fair_key LIMIT 1))"
    );
    Ok(sql
        .value::<Option<EventId>>(&statement, &params![target, key])
        .await?
        .flatten()
        .is_some())
}

/// Reads an equal share from each of the next keys. It passes the keys whose deliveries the lane has already.
async fn next_turns(
    sql: &mut Sql,
    query: DueQuery<'_>,
    state: &str,
    last_key: &str,
) -> Result<ByKey> {
    let from = in_state(state);
    let not_in_lane = format!(
        "event NOT IN ({})",
        id_list(query.in_lane.iter().copied().chain([EventId::default()]))
    );
    let next = |condition: &str| {
        format!(
            "(SELECT fair_key {from} {condition} AND {not_in_lane} ORDER BY due_at, fair_key LIMIT 1)"
        )
    };
    // After the highest key comes the lowest, and the walk ends where it began.
    let walk = |first: &str, bound: &str| {
        format!(
            "WITH RECURSIVE turns (name) AS (SELECT {} UNION ALL SELECT {} FROM turns WHERE name IS NOT NULL)
             SELECT name FROM turns WHERE name IS NOT NULL LIMIT $3",
            next(first),
            next(&format!("> name {bound}"))
        )
    };
    let mut keys: Vec<String> = sql
        .column(
            &walk("> $2", ""),
            &params![query.target, last_key, query.count],
        )
        .await?;
    let rest = query.count - keys.len();
    if rest > 0 {
        keys.extend(
            sql.column::<String>(
                &walk("<= $2", "AND fair_key <= $2"),
                &params![query.target, last_key, rest],
            )
            .await?,
        );
    }
    let mut read = ByKey::default();
    if keys.is_empty() {
        return Ok(read);
    }
    let share = format!(
        "{from} = turns.column1 AND {not_in_lane} ORDER BY due_at, fair_key, event LIMIT $2"
    );
    let names: Vec<_> = (0..keys.len())
        .map(|at| format!("(CAST(${} AS TEXT))", at + 3))
        .collect();
    let statement = format!(
        "SELECT q.event, q.size, q.fair_key FROM (VALUES {}) turns CROSS JOIN {}",
        names.join(", "),
        match query.cursor.is_postgres {
            true => format!("LATERAL (SELECT event, size, fair_key {share}) q"),
            false => format!("queue q WHERE q.target = $1 AND q.event IN (SELECT event {share})"),
        }
    );
    let mut values = params![query.target, query.count.div_ceil(keys.len())].to_vec();
    values.extend(keys.iter().flat_map(|key| params![key]));
    let push = |row: &mut Row| {
        let candidate = Candidate {
            event: row.take()?,
            size: row.take()?,
        };
        read.push(row.take()?, candidate);
        Ok(())
    };
    sql.all(&statement, &values, push).await?;
    Ok(read)
}
