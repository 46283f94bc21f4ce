//! Turn-taking for ordered targets, kept in the database so that it survives a restart and costs no memory.
//!
//! Of one agent's pending deliveries to one target, only the lowest in sequence has a `due_at`: now, or the
//! end of its wait if there is a hole before it. Whatever can change which that is calls [`advance`].

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Result;
use super::sql::params;
use super::writer::Txn;
use crate::clock::Millis;

/// Makes sure that each agent has a turn at its target, and returns the agents.
pub fn join<'a>(txn: &mut Txn, turns: impl Iterator<Item = (i64, &'a str)>) -> Result<Vec<i64>> {
    let turns = BTreeSet::from_iter(turns);
    txn.sql.execute_each(
        "INSERT INTO turns (agent, target) VALUES (?1, ?2) ON CONFLICT DO NOTHING",
        turns.iter().map(|&(agent, target)| params![agent, target]),
    )?;
    Ok(turns.into_iter().map(|(agent, _)| agent).collect())
}

struct Lowest {
    event: i64,
    due_at: Option<Millis>,
    failures: i64,
    order_wait: Millis,
    /// When the nearest hole before it showed. Those further back showed no later.
    hole_opened_at: Option<Millis>,
}

pub fn advance(txn: &mut Txn, agents: impl IntoIterator<Item = i64>) -> Result<()> {
    let turns: Vec<(_, (i64, Arc<str>, Option<i64>))> = txn.sql.all_each(
        "SELECT agent, target, head FROM turns WHERE agent = ?1",
        BTreeSet::from_iter(agents).into_iter().map(|agent| params![agent]),
        |row| Ok((row.take()?, row.take()?, row.take()?)),
    )?;
    let lowest = txn.sql.one_each(
        "SELECT event, due_at, failures, order_wait,
                (SELECT opened_at FROM gaps WHERE gaps.agent = ?1 AND low < sequence ORDER BY low DESC LIMIT 1)
         FROM deliveries WHERE agent = ?1 AND target = ?2 ORDER BY sequence, event LIMIT 1",
        turns.iter().map(|(_, (agent, target, _))| params![*agent, target]),
        |row| {
            Ok(Lowest {
                event: row.take()?,
                due_at: row.take()?,
                failures: row.take()?,
                order_wait: row.take()?,
                hole_opened_at: row.take()?,
            })
        },
    )?;
    let (mut displaced, mut opened, mut heads) = (Vec::new(), Vec::new(), Vec::new());
    for ((_, (agent, target, head)), lowest) in turns.iter().zip(lowest) {
        let Some(lowest) = lowest else { continue };
        if *head != Some(lowest.event) {
            displaced.extend(head.map(|head| params![head, target]));
            heads.push(params![*agent, target, lowest.event]);
        }
        let waits_until = lowest.hole_opened_at.map(|at| at.saturating_add(lowest.order_wait));
        let due_at = waits_until.filter(|&until| until > txn.now).unwrap_or(0);
        let backing_off = lowest.due_at.is_some() && lowest.failures > 0;
        if lowest.due_at != Some(due_at) && !backing_off {
            opened.push(params![lowest.event, target, due_at]);
            txn.outbox.to(target).wake = true;
        }
    }
    txn.sql.execute_each(
        "UPDATE deliveries SET due_at = NULL, delayed_at = NULL WHERE event = ?1 AND target = ?2 AND agent IS NOT NULL",
        displaced,
    )?;
    txn.sql.execute_each(
        "UPDATE deliveries SET due_at = ?3, not_before = ?3 WHERE event = ?1 AND target = ?2",
        opened,
    )?;
    txn.sql.execute_each("UPDATE turns SET head = ?3 WHERE agent = ?1 AND target = ?2", heads)?;
    Ok(())
}
