//! Reads the types and agents that have been seen lately, which the dashboard offers as choices.
//!
//! Neither has an index, because one would slow every insert. Each query looks at a fixed number of rows.

use std::collections::BTreeSet;

use futures_util::FutureExt;

use super::handle::Admin;
use super::overview;
use crate::model::State;
use crate::store::error::Result;
use crate::store::sql::{Row, Sql, params};
use crate::store::tables::deliveries::PENDING;
use crate::time::Timestamp;

const ROWS_SEARCHED: usize = 10_000;
const UNDELIVERED_SEARCHED: usize = 500;
const MAX_TYPES: usize = 200;

#[derive(Debug)]
pub struct RecentAgent {
    pub name: String,
    pub source: String,
    /// The highest sequence that has arrived, or 0 if no timeline event has.
    pub highest: i64,
    pub seen_at: Timestamp,
}

/// The types of the newest and the oldest events, and of each target's newest pending and dead ones, sorted.
pub async fn types(sql: &mut Sql) -> Result<Vec<String>> {
    let mut types = BTreeSet::new();
    for order in ["DESC", "ASC"] {
        let statement = format!(
            "SELECT DISTINCT type FROM (SELECT type FROM events ORDER BY id {order} LIMIT $1) sample LIMIT $2"
        );
        let params = params![ROWS_SEARCHED, MAX_TYPES];
        types.extend(sql.column::<String>(&statement, &params).await?);
    }
    for counter in overview::all_counters(sql).await? {
        let deliveries = match State::named(&counter.counter).filter(|_| counter.value > 0) {
            Some(State::Pending) => PENDING,
            Some(State::Dead) => {
                "FROM outcomes WHERE state <> 'delivered' AND state = 'dead' AND target = $1"
            }
            _ => continue,
        };
        let statement = format!(
            "SELECT DISTINCT (SELECT type FROM events WHERE id = event)
             FROM (SELECT event {deliveries} ORDER BY event DESC LIMIT $2) newest"
        );
        types.extend(
            sql.column::<String>(&statement, &params![&counter.name, UNDELIVERED_SEARCHED])
                .await?,
        );
    }
    Ok(types.into_iter().collect())
}

/// The agents whose names contain `text`, in any case, starting with the one that has the newest event.
///
/// It considers the agents that appeared last, and the agents of the newest events.
pub async fn agents(sql: &mut Sql, text: &str, limit: usize) -> Result<Vec<RecentAgent>> {
    let statement = "
        SELECT name, source, highest, seen_at FROM (
            SELECT * FROM (SELECT name, source, highest, seen_at, last_event FROM agents ORDER BY id DESC LIMIT $1) newest
            UNION ALL
            SELECT name, source, highest, seen_at, last_event FROM agents WHERE id IN (
                SELECT agent FROM (SELECT agent FROM events ORDER BY id DESC LIMIT $1) active
                WHERE agent <= (SELECT id FROM agents ORDER BY id DESC LIMIT 1 OFFSET $1))
        ) recent
        WHERE last_event > 0 AND lower(name) LIKE lower($2) ESCAPE '!' ORDER BY last_event DESC LIMIT $3";
    let literal = text
        .replace('!', "!!")
        .replace('%', "!%")
        .replace('_', "!_");
    // No stored name contains a NUL, and PostgreSQL refuses a query that does.
    let pattern = format!("%{}%", literal.replace('\0', "\u{fffd}"));
    let read = |row: &mut Row| {
        Ok(RecentAgent {
            name: row.take()?,
            source: row.take()?,
            highest: row.take()?,
            seen_at: row.take()?,
        })
    };
    sql.all(statement, &params![ROWS_SEARCHED, &pattern, limit], read)
        .await
}

impl Admin {
    /// The types of a sample of the stored events, which favours new, pending and dead ones.
    pub async fn recent_types(&self) -> Result<Vec<String>> {
        let read = self
            .backend
            .read_in_background((), |sql, ()| types(sql).boxed());
        read.await
    }

    /// The recent agents whose names contain `text`, starting with the one that has the newest event.
    pub async fn recent_agents(&self, text: String, limit: usize) -> Result<Vec<RecentAgent>> {
        let read = self
            .backend
            .read_in_background((text, limit), |sql, (text, limit)| {
                agents(sql, text, *limit).boxed()
            });
        read.await
    }
}
