//! Notes what one transaction accepts and finishes, and appends that to `stats_journal`.
//!
//! The counts commit with the rows that they count, so a crash loses none. An append costs the commit one page, and makes no
//! replica wait for another. `admin::stats` later adds the journal to the lasting counts.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::driver::Driver;
use super::error::Result;
use super::rules::delivery::DeliveryRow;
use super::sql::{Row, Sql, id_list, params};
use super::tables::stats::{Counts, MINUTE, Series, Written, start_of};
use crate::model::{Completion, EventId, EventLabels, State, StoredEvent, Tenant};
use crate::time::Timestamp;

const LONGEST_TYPE: usize = 200;

#[derive(Default)]
pub struct Tally {
    events: Vec<Arc<StoredEvent>>,
    labelled: Vec<LabelledEvent>,
    moves: Vec<Move>,
}

/// An event from an earlier transaction, whose labels came with a completion and so need not be read from `events`.
struct LabelledEvent {
    id: EventId,
    received_at: Timestamp,
    labels: Arc<EventLabels>,
}

/// A delivery that was created, or that passed from one of the states that users see to another.
struct Move {
    event: EventId,
    target: Arc<str>,
    from: Option<State>,
    to: State,
    replayed_at: Option<Timestamp>,
    finished_at: Option<Timestamp>,
}

/// What the counts need of an event.
struct Subject<Name> {
    id: EventId,
    received_at: Timestamp,
    source: Name,
    event_type: Name,
    tenant: Name,
}

impl<Name: AsRef<str>> Subject<Name> {
    fn borrowed(&self) -> Subject<&str> {
        Subject {
            id: self.id,
            received_at: self.received_at,
            source: self.source.as_ref(),
            event_type: self.event_type.as_ref(),
            tenant: self.tenant.as_ref(),
        }
    }
}

impl<'a> Subject<&'a str> {
    fn of(stored: &'a StoredEvent) -> Self {
        let event = &stored.event;
        Self {
            id: stored.id,
            received_at: stored.received_at,
            source: &event.source,
            event_type: &event.event_type,
            tenant: event.tenant.as_ref().map_or("", Tenant::name),
        }
    }

    fn labelled(event: &'a LabelledEvent) -> Self {
        let labels = &event.labels;
        Self {
            id: event.id,
            received_at: event.received_at,
            source: &labels.source,
            event_type: &labels.event_type,
            tenant: labels.tenant.as_ref().map_or("", Tenant::name),
        }
    }

    fn series(&self, target: &'a str, at: Timestamp) -> Series<Label<'a>> {
        let event_type = &self.event_type[..self.event_type.floor_char_boundary(LONGEST_TYPE)];
        Series {
            start: start_of(MINUTE, at),
            source: Label::new(self.source),
            event_type: Label::new(event_type),
            tenant: Label::new(self.tenant),
            target: Label::new(target),
        }
    }
}

/// A name that is `None` if it is empty. An empty string points at no memory, which makes glibc's `memcmp` many times slower.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Label<'a>(Option<&'a str>);

impl<'a> Label<'a> {
    fn new(name: &'a str) -> Self {
        Self((!name.is_empty()).then_some(name))
    }
}

impl AsRef<str> for Label<'_> {
    fn as_ref(&self) -> &str {
        self.0.unwrap_or_default()
    }
}

impl Tally {
    pub fn add_event(&mut self, event: &Arc<StoredEvent>) {
        self.events.push(event.clone());
    }

    pub fn add_labels(&mut self, completion: &Completion) {
        if let Some((received_at, labels)) = completion.received_at.zip(completion.labels.clone()) {
            self.labelled.push(LabelledEvent {
                id: completion.event,
                received_at,
                labels,
            });
        }
    }

    /// `from` is `None` for a new delivery.
    pub fn add_move(&mut self, from: Option<State>, row: &DeliveryRow) {
        self.moves.push(Move {
            event: row.id.event,
            target: row.id.target.clone(),
            from,
            to: row.state.group(),
            replayed_at: row.replayed_at,
            finished_at: row.state.finished_at().or(row.state.died_at()),
        });
    }

    pub async fn save(&self, db: &mut (dyn Driver + 'static), now: Timestamp) -> Result<()> {
        let mut subjects: Vec<_> = self.events.iter().map(|event| Subject::of(event)).collect();
        let mut rows = BTreeMap::<_, Counts>::new();
        for event in &subjects {
            rows.entry(event.series("", event.received_at))
                .or_default()
                .accepted += 1;
        }
        subjects.extend(self.labelled.iter().map(Subject::labelled));
        subjects.sort_by_key(|event| event.id);
        let is_unknown =
            |id: &EventId| subjects.binary_search_by_key(id, |event| event.id).is_err();
        let unknown = self
            .moves
            .iter()
            .map(|change| change.event)
            .filter(is_unknown)
            .collect();
        let read = read_subjects(db, unknown).await?;
        subjects.extend(read.iter().map(Subject::borrowed));
        subjects.sort_by_key(|event| event.id);
        for change in &self.moves {
            if let Ok(at) = subjects.binary_search_by_key(&change.event, |event| event.id) {
                change.count(&subjects[at], now, &mut rows);
            }
        }
        db.insert(Written::new(&rows).insert(None))
    }
}

impl Move {
    /// A delivery that is imported may have finished long ago. It is counted at the times at which it began and ended.
    fn count<'a>(
        &'a self,
        event: &Subject<&'a str>,
        now: Timestamp,
        rows: &mut BTreeMap<Series<Label<'a>>, Counts>,
    ) {
        if self.from.is_none() {
            let counts = rows
                .entry(event.series(&self.target, event.received_at))
                .or_default();
            counts.accepted += 1;
            counts.backlog += 1;
        }
        let was_pending = self.from.is_none_or(|state| state == State::Pending);
        let is_pending = self.to == State::Pending;
        if was_pending && is_pending {
            return;
        }
        let at = self.finished_at.unwrap_or(now);
        let counts = rows.entry(event.series(&self.target, at)).or_default();
        counts.backlog += i64::from(is_pending) - i64::from(was_pending);
        match self.to {
            State::Delivered => {
                counts.delivered += 1;
                counts
                    .latencies
                    .record(at.since(self.replayed_at.unwrap_or(event.received_at)));
            }
            State::Dead if was_pending => counts.dead += 1,
            _ => {}
        }
    }
}

async fn read_subjects(sql: &mut Sql, ids: Vec<EventId>) -> Result<Vec<Subject<String>>> {
    let Some((&first, &last)) = ids.iter().min().zip(ids.iter().max()) else {
        return Ok(Vec::new());
    };
    let mut found = Vec::with_capacity(ids.len());
    let mut on_row = |mut row: Row| {
        found.push(Subject {
            id: row.take()?,
            received_at: row.take()?,
            source: row.take()?,
            event_type: row.take()?,
            tenant: row.take()?,
        });
        Ok(())
    };
    // The events of a batch of results are mostly neighbours, and a list of ids takes longer to plan than those take to read.
    if last.0.abs_diff(first.0) < 4 * ids.len() as u64 {
        let statement = "SELECT id, received_at, source, type, coalesce(tenant, '') FROM events WHERE id BETWEEN $1 AND $2";
        sql.query(statement, &params![first, last], &mut on_row)
            .await?;
    } else {
        let statement = format!(
            "SELECT id, received_at, source, type, coalesce(tenant, '') FROM events WHERE id IN ({})",
            id_list(ids.iter().copied())
        );
        sql.query(&statement, &[], &mut on_row).await?;
    }
    Ok(found)
}
