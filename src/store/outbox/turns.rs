//! Lets the deliveries that are ready take turns by their fairness keys.
//!
//! The index has them in order of key, so the next keys are found by a seek for each, and nothing is stored for a key anywhere
//! else. A backlog with one key is read as a single range.

use std::collections::HashSet;

use super::query::{Candidate, DueQuery};
use crate::model::EventId;
use crate::store::error::Result;
use crate::store::sql::{Row, Sql, id_list, params};

/// The stored states of a delivery that is ready. Each has turns of its own.
pub const READY_STATES: [&str; 2] = ["urgent", "ready"];
pub const URGENT: usize = 0;

/// The deliveries of one state that were read, in groups that each have one key.
#[derive(Default)]
pub struct Ready {
    groups: Vec<(String, Vec<Candidate>)>,
    /// The queue may have more in this state.
    pub has_more: bool,
}

impl Ready {
    pub fn push(&mut self, key: &str, candidate: Candidate) {
        match self.groups.iter_mut().rfind(|(other, _)| other == key) {
            Some((_, group)) => group.push(candidate),
            None => self.groups.push((key.into(), vec![candidate])),
        }
    }

    pub fn len(&self) -> usize {
        self.groups.iter().map(|(_, group)| group.len()).sum()
    }

    pub fn largest_share(&self) -> usize {
        let sizes = self.groups.iter().map(|(_, group)| group.len());
        sizes.max().unwrap_or(0)
    }

    /// The first delivery of each key, then the second of each, and so on. The keys after `last_key` go first.
    pub fn in_turns(mut self, last_key: &str, in_lane: &HashSet<EventId>) -> Vec<Candidate> {
        self.groups
            .sort_by(|(a, _), (b, _)| (**a <= *last_key, a).cmp(&(**b <= *last_key, b)));
        let mut turns = Vec::new();
        for (_, mut group) in self.groups {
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

/// The start of a query of the deliveries in this state, which goes on with a condition on the key.
fn in_state(state: &str) -> String {
    format!("FROM queue WHERE target = $1 AND state = '{state}' AND due_at IS NULL AND fair_key")
}

pub async fn has_other_keys(
    sql: &mut Sql,
    target: &str,
    state: &str,
    read: &Ready,
) -> Result<bool> {
    let [(key, _)] = &read.groups[..] else {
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
pub async fn next_turns(
    sql: &mut Sql,
    query: DueQuery<'_>,
    state: &str,
    last_key: &str,
) -> Result<Ready> {
    let from = in_state(state);
    let not_in_lane = format!("event NOT IN ({})", id_list(query.lane_or_none()));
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
    let mut read = Ready::default();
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
        match query.is_postgres {
            true => format!("LATERAL (SELECT event, size, fair_key {share}) q"),
            false => format!("queue q WHERE q.target = $1 AND q.event IN (SELECT event {share})"),
        }
    );
    let each = query.count.div_ceil(keys.len());
    let mut values = params![query.target, each].to_vec();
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
    read.has_more = keys.len() == query.count || read.largest_share() == each;
    Ok(read)
}
