//! Removes the content of events for good.
//!
//! An erased event keeps its row and its dedupe keys, so a repeat of it is still dropped. Its open deliveries are
//! canceled in the same transaction, and no action makes them pending again. A tool call first tells its agent so.

use crate::model::{EventId, GiveUp, State};
use crate::route::Router;
use crate::store::admin::actions::steps::{self, Step, StepKind};
use crate::store::admin::rejections::keep;
use crate::store::error::Result;
use crate::store::rules::delivery::DeliveryRow;
use crate::store::sql::{Value, id_list, params, placeholder_list};
use crate::store::tables::events::{self, EventRecord, History};
use crate::store::transaction::{Barrier, Txn};

/// The other events of a batch are sought among this many before the erased ones, and as many after.
const BATCH_SPAN: i64 = 20_000;

pub struct Counts {
    pub events: usize,
    pub deliveries: usize,
}

fn open_deliveries(event: &EventRecord) -> impl Iterator<Item = &DeliveryRow> {
    let rows = event.deliveries.iter().map(|delivery| &delivery.row);
    rows.filter(|row| matches!(row.state.group(), State::Pending | State::Dead))
}

pub fn count(events: &[EventRecord]) -> Counts {
    Counts {
        events: events.len(),
        deliveries: events.iter().flat_map(open_deliveries).count(),
    }
}

/// An event's stored duplicates have nearly the same content, so they are erased with it, and are not counted.
pub async fn erase(txn: &mut Txn<'_>, selected: &[EventId], router: &Router) -> Result<Counts> {
    let mut unlocked = events::records(txn.sql(), selected, History::None).await?;
    let mut duplicates = events::duplicates_of(txn.sql(), &unlocked).await?;
    duplicates.retain(|id| !selected.contains(id));
    unlocked.extend(events::records(txn.sql(), &duplicates, History::None).await?);
    let ids = &[selected, &duplicates].concat();
    txn.lock_queues(
        unlocked
            .iter()
            .flat_map(open_deliveries)
            .filter_map(DeliveryRow::queue),
    )?;
    txn.db.lock_events(ids)?;
    let unerased = unlocked.iter().filter(|event| event.erased_at.is_none());
    overwrite_answers(txn, &unerased.map(|event| event.id).collect::<Vec<_>>())?;
    let mut events = events::records(txn.sql(), ids, History::None).await?;
    events.retain(|event| event.erased_at.is_none());
    let mut steps = Vec::new();
    for event in &events {
        steps.extend(open_deliveries(event).map(|row| Step {
            event: event.summary(),
            id: row.id.clone(),
            planned_from: Some(row.clone()),
            kind: StepKind::cancel(row, router.runs_tools(&row.id.target), GiveUp::Erased),
        }));
    }
    steps::apply_steps(txn, &steps, Barrier::Keep).await?;

    let ids: Vec<_> = events.iter().map(|event| event.id).collect();
    let list = id_list(ids.iter().copied());
    erase_kept_requests(txn, &list).await?;
    txn.db.erase_bodies(&ids)?;
    if let Some(condition) = shares_an_answer_with(&ids) {
        let statement = format!("UPDATE attempts SET answer = NULL WHERE {condition}");
        txn.db.execute(&statement, &[])?;
    }
    txn.erase_answers(&ids)?;
    let statement =
        format!("UPDATE events SET erased_at = $1, encoding = NULL WHERE id IN ({list})");
    txn.db.execute(&statement, &params![txn.now])?;
    events.retain(|event| selected.contains(&event.id));
    Ok(count(&events))
}

/// A sender that retried after a refusal has left the same body among the kept requests.
async fn erase_kept_requests(txn: &mut Txn<'_>, list: &str) -> Result<()> {
    let statement = format!(
        "SELECT id FROM events WHERE id IN ({list}) AND size IN (SELECT length(body) FROM rejections)"
    );
    let same_size = txn.sql().column(&statement, &[]).await?;
    let contents = events::contents(txn.sql(), &same_size).await?;
    let bodies: Vec<_> = contents
        .values()
        .map(|(_, body)| Value::Blob(body))
        .collect();
    let condition = format!("body IN ({})", placeholder_list(1, bodies.len()));
    if !bodies.is_empty() {
        keep::delete_where(txn, &condition, &bodies).await?;
    }
    Ok(())
}

/// When a row changes its size, SQLite may move its neighbours and leave old copies of them in the page. So the
/// answers of these events are overwritten before any row changes its size. A tool result's body is left out, because
/// overwriting it could add many megabytes to the log.
fn overwrite_answers(txn: &mut Txn, events: &[EventId]) -> Result<()> {
    let Some(answers) = shares_an_answer_with(events) else {
        return Ok(());
    };
    txn.db.overwrite_column("attempts", "answer", &answers)?;
    let condition = format!("event IN ({})", id_list(events.iter().copied()));
    for (table, column) in [
        ("outcomes", "first_answer"),
        ("attempts", "error"),
        ("tool_results", "summary"),
        ("tool_results", "note"),
    ] {
        txn.db.overwrite_column(table, column, &condition)?;
    }
    Ok(())
}

/// Returns a condition on `attempts` that selects the answers to these events and every copy of those answers, or `None`
/// if there are no events. The answer to a batch that failed is stored with each of its events, and can quote any of them.
fn shares_an_answer_with(events: &[EventId]) -> Option<String> {
    let from = events.iter().min()?.0.saturating_sub(BATCH_SPAN);
    let through = events.iter().max()?.0.saturating_add(BATCH_SPAN);
    let list = id_list(events.iter().copied());
    Some(format!(
        "event >= {from} AND event <= {through} AND (target, at, answer) IN (
             SELECT target, at, answer FROM attempts WHERE answer IS NOT NULL AND event IN ({list}))"
    ))
}
