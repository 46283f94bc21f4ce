//! Finds the events that match a filter, a window of event numbers at a time, so that no read is long.

use std::fmt::Write;
use std::ops::RangeInclusive;

use super::Result;
use super::sql::{Param, Sql, Value, params};
use super::timeline::era;
use crate::clock::Millis;
use crate::event::{State, event_id, event_number, usable_webhook_id};

const WINDOW: i64 = 1 << 15;

#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// Event ids or webhook ids.
    pub ids: Option<Vec<String>>,
    pub source: Option<String>,
    pub event_type: Option<String>,
    pub agent: Option<String>,
    /// With `state`, both must hold of one delivery.
    pub target: Option<String>,
    pub state: Option<StateFilter>,
    pub since: Option<Millis>,
    pub until: Option<Millis>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StateFilter {
    Delivery(State),
    Unrouted,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    NewestFirst,
    OldestFirst,
}

/// Matches, and the numbers that are left to search.
pub struct Found {
    pub events: Vec<i64>,
    pub rest: Option<RangeInclusive<i64>>,
}

pub fn search(
    sql: &mut Sql,
    filter: &Filter,
    within: &RangeInclusive<i64>,
    direction: Direction,
    limit: usize,
) -> Result<Found> {
    let (mut low, mut high) = (*within.start(), *within.end());
    let named = filter.ids.as_ref().map(|ids| resolve_all(sql, ids)).transpose()?;
    let named = named.map(|all| Vec::from_iter(all.into_iter().filter(|number| within.contains(number))));
    let bounds = match &named {
        Some(named) => named.first().copied().zip(named.last().copied()),
        None => {
            let first =
                sql.value("SELECT id FROM events WHERE id >= ?1 ORDER BY id LIMIT 1", &params![low])?;
            first.zip(
                sql.value("SELECT id FROM events WHERE id <= ?1 ORDER BY id DESC LIMIT 1", &params![high])?,
            )
        }
    };
    let Some(bounds) = bounds.filter(|(first, last)| first <= last) else {
        return Ok(Found { events: vec![], rest: None });
    };
    (low, high) = bounds;
    let (window, order) = match direction {
        Direction::NewestFirst => (low.max(high - WINDOW + 1)..=high, "DESC"),
        Direction::OldestFirst => (low..=high.min(low + WINDOW - 1), "ASC"),
    };

    let mut query = Query::default();
    query.push("SELECT e.id FROM events e WHERE e.id >= ?", *window.start());
    query.push(" AND e.id <= ?", *window.end());
    if let Some(named) = named {
        query.one_of("e.id", named.into_iter().filter(|number| window.contains(number)));
    }
    query.narrow(filter, &window);
    query.push(&format!(" ORDER BY e.id {order} LIMIT ?"), limit);
    let events = sql.all(&query.text, &query.params, |row| row.take::<i64>())?;

    let stopped_at = events.last().copied().filter(|_| events.len() == limit);
    let rest = match direction {
        Direction::NewestFirst => low..=stopped_at.unwrap_or(*window.start()) - 1,
        Direction::OldestFirst => stopped_at.unwrap_or(*window.end()) + 1..=high,
    };
    Ok(Found { events, rest: (!rest.is_empty()).then_some(rest) })
}

#[derive(Default)]
struct Query<'a> {
    text: String,
    params: Vec<Value<'a>>,
}

impl<'a> Query<'a> {
    /// Adds SQL that ends in `?`, and that parameter's value.
    fn push(&mut self, sql: &str, value: impl Param<'a>) {
        self.params.push(value.value());
        let _ = write!(self.text, "{sql}{}", self.params.len());
    }

    fn push_some(&mut self, sql: &str, value: Option<impl Param<'a>>) {
        if let Some(value) = value {
            self.push(sql, value);
        }
    }

    fn one_of(&mut self, column: &str, numbers: impl Iterator<Item = i64>) {
        let list = Vec::from_iter(numbers.map(|number| number.to_string())).join(",");
        let _ = write!(self.text, " AND {column} IN ({list})");
    }

    fn narrow(&mut self, filter: &'a Filter, window: &RangeInclusive<i64>) {
        self.push_some(" AND e.source = ?", filter.source.as_ref());
        self.push_some(" AND e.type = ?", filter.event_type.as_ref());
        self.push_some(" AND e.received_at >= ?", filter.since);
        self.push_some(" AND e.received_at <= ?", filter.until);
        if let Some(agent) = &filter.agent {
            self.one_of("e.era", era(*window.start())..=era(*window.end()));
            self.push(" AND e.agent IN (SELECT id FROM agents WHERE name = ?", agent);
            self.text.push(')');
        }
        let state = match filter.state {
            Some(StateFilter::Delivery(state)) => Some(state),
            Some(StateFilter::Unrouted) => return self.text.push_str(" AND e.unrouted = 1"),
            None if filter.target.is_some() => None,
            None => return,
        };
        self.text.push_str(" AND e.id IN (SELECT event FROM deliveries WHERE event >= ?1 AND event <= ?2");
        self.push_some(" AND state = ?", state);
        self.push_some(" AND target = ?", filter.target.as_ref());
        if let Some(state) = state.filter(|&state| state != State::Delivered) {
            // These two change no result. They let the search use the index of undelivered deliveries.
            self.push(
                " AND state <> 'delivered' AND target IN (SELECT name FROM tallies WHERE counter = ?",
                state,
            );
            self.text.push(')');
        }
        self.text.push(')');
    }
}

/// The numbers of the events with these ids or webhook ids, in order.
pub fn resolve_all(sql: &mut Sql, ids: &[String]) -> Result<Vec<i64>> {
    let keys = Vec::from_iter(ids.iter().map(|id| usable_webhook_id(id.as_bytes())));
    let by_key = sql.all_each(
        "SELECT id FROM events WHERE webhook_id = ?1 UNION ALL SELECT id FROM events WHERE moved_id = ?1
         UNION ALL SELECT event FROM keys WHERE key = ?1",
        keys.iter().map(|key| params![key]),
        |row| row.take::<i64>(),
    )?;
    let by_number = sql.all_each(
        "SELECT id, received_at FROM events WHERE id = ?1",
        ids.iter().map(|id| params![event_number(id).unwrap_or(0)]),
        |row| Ok((row.take()?, row.take()?)),
    )?;
    let own = by_number.into_iter().filter(|&(at, (number, time))| ids[at] == event_id(number, time));
    let mut numbers =
        Vec::from_iter(own.map(|(_, (number, _))| number).chain(by_key.into_iter().map(|it| it.1)));
    numbers.sort_unstable();
    numbers.dedup();
    Ok(numbers)
}
