//! Lists and looks up events, gaps and the audit log, and converts the store's records into their views.

use std::time::Duration;

use crate::model::{DeliveryState, EventId, State, StoredEvent};
use crate::ops::error::{Error, Result};
use crate::ops::handle::Ops;
use crate::ops::paging::{page_size, parse_cursor};
use crate::ops::requests::{EventQuery, PageQuery};
use crate::ops::views::{Attempt, AuditEntry, Delivery, Event, Gap, Page};
use crate::store::{DeliveryRecord, EventRecord};
use crate::time::{Timestamp, millis};

/// How long Omnara keeps retrying a webhook.
const OMNARA_RETRY_WINDOW: Duration = Duration::from_secs(600);
/// A search of bodies returns what it has found after this long, so that its client can show progress.
const SEARCH_TIME: Duration = Duration::from_secs(1);

impl Ops {
    pub async fn events(&self, query: &EventQuery) -> Result<Page<Event>> {
        let first =
            parse_cursor(&query.after)?.map_or(EventId::FIRST, |[after]| EventId(after).next());
        let last = parse_cursor(&query.cursor)?
            .map_or(EventId::LAST, |[before]| EventId(before).previous());
        let filter = self
            .known_filter(query.filter(self.clock.timestamp())?)
            .await?;
        // Clients have always got a full page for the other filters, however long that takes.
        let time = if filter.content.is_empty() {
            Duration::MAX
        } else {
            SEARCH_TIME
        };
        let limit = page_size(query.limit)?;
        let content = filter.content.clone();
        let (events, rest) = self
            .store
            .admin
            .events(filter, first..=last, limit, time)
            .await?;
        let ran_out_of_time = events.len() < limit;
        Ok(Page {
            data: events.into_iter().map(event_view).collect(),
            where_error: content.failure(),
            next_cursor: rest.as_ref().map(|rest| rest.end().next().to_string()),
            unsearched: rest
                .filter(|_| ran_out_of_time)
                .map(|rest| rest.end().0 - rest.start().0 + 1),
        })
    }

    pub async fn event(&self, id: &str) -> Result<Event> {
        let record = self.record(id).await?;
        let steps = self.call_steps(&record).await?;
        let mut event = event_view(record);
        for (delivery, steps) in event.deliveries.iter_mut().zip(steps) {
            delivery.steps = steps;
        }
        Ok(event)
    }

    pub async fn stored_event(&self, id: &str) -> Result<StoredEvent> {
        let stored = self
            .store
            .admin
            .stored_event(self.record(id).await?.id)
            .await?;
        // This is checked after the read, so that an erase that comes between is noticed too.
        refuse_erased(&self.record(id).await?)?;
        stored.ok_or_else(|| no_such_event(id))
    }

    pub(super) async fn record(&self, id: &str) -> Result<EventRecord> {
        self.store
            .admin
            .event(id.trim().into())
            .await?
            .ok_or_else(|| no_such_event(id))
    }

    pub async fn audit(&self, query: &PageQuery) -> Result<Page<AuditEntry>> {
        let before = parse_cursor(&query.cursor)?.map_or(i64::MAX, |[before]| before);
        let limit = page_size(query.limit)?;
        let mut entries = self.store.admin.audit(before, limit + 1).await?;
        let has_more = entries.len() > limit;
        entries.truncate(limit);
        let next_cursor = entries
            .last()
            .filter(|_| has_more)
            .map(|(id, _)| id.to_string());
        let data = entries.into_iter().map(|(number, it)| AuditEntry {
            number,
            at: it.at.to_string(),
            actor: it.actor,
            action: it.action,
            filter: serde_json::from_str(&it.filter).unwrap_or_default(),
            count: it.count,
            canceled: it.canceled,
            error: it.error,
        });
        Ok(Page::new(data.collect(), next_cursor))
    }

    pub async fn gaps(&self, query: &PageQuery) -> Result<Page<Gap>> {
        let ingest = self.ingest.settings();
        let limit = page_size(query.limit)?;
        let sources = ingest
            .sources
            .iter()
            .filter(|source| source.sees_whole_timelines())
            .map(|source| source.name.clone());
        let gaps = self
            .store
            .agents
            .gaps(sources.collect(), parse_cursor(&query.cursor)?, limit + 1)
            .await?;
        let next_cursor = gaps
            .get(limit - 1)
            .filter(|_| gaps.len() > limit)
            .map(|last| last.cursor.map(|it| it.to_string()).join("."));
        Ok(Page {
            unsearched: None,
            where_error: None,
            data: gaps
                .into_iter()
                .take(limit)
                .map(|it| gap_view(it, self.clock.timestamp()))
                .collect(),
            next_cursor,
        })
    }
}

pub(super) fn refuse_erased(record: &EventRecord) -> Result<()> {
    record.erased_at.map_or(Ok(()), |at| {
        let message = format!(
            "the content of event {} was erased at {at}",
            record.public_id
        );
        Err(Error::new(http::StatusCode::GONE, "erased", message))
    })
}

pub(super) fn no_such_event(id: &str) -> Error {
    Error::not_found(format!(
        "no stored event has the id, webhook id or tool call id {id:?}: retention may have removed it"
    ))
}

/// Whether Omnara has stopped retrying the events of a gap, so that only backfill can recover them.
pub fn is_gap_lost(opened_at: Timestamp, now: Timestamp) -> bool {
    now.since(opened_at) > OMNARA_RETRY_WINDOW
}

fn gap_view(it: crate::store::Gap, now: Timestamp) -> Gap {
    let opened_at = it.opened_at;
    Gap {
        source: it.source,
        agent: it.agent,
        from: it.low,
        to: it.high,
        opened_at: opened_at.to_string(),
        age_seconds: now.since(opened_at).as_secs().cast_signed(),
        lost: is_gap_lost(opened_at, now),
        key: it.cursor.map(|it| it.to_string()).join("."),
    }
}

pub fn event_view(it: EventRecord) -> Event {
    let by_severity = [
        State::Dead,
        State::Pending,
        State::Canceled,
        State::Delivered,
    ];
    let state = by_severity.into_iter().find(|&state| {
        it.deliveries
            .iter()
            .any(|delivery| delivery.row.state.group() == state)
    });
    let without_deliveries = if it.duplicate_of.is_some() {
        "duplicate"
    } else {
        "unrouted"
    };
    Event {
        id: it.public_id,
        webhook_id: it.webhook_id,
        source: it.source.to_string(),
        event_type: it.event_type,
        received_at: it.received_at.to_string(),
        state: state.map_or(without_deliveries, State::name).into(),
        element_types: it.element_types.iter().map(Into::into).collect(),
        duplicate_of: it.duplicate_of,
        agent: it.agent,
        sequence: it.sequence,
        bytes: it.size as u64,
        verified: it.verified,
        backfilled: it.backfilled,
        duplicates: it.duplicates,
        erased_at: it.erased_at.map(|at| at.to_string()),
        deliveries: it.deliveries.into_iter().map(delivery_view).collect(),
        cursor: it.id.to_string(),
        headers: None,
    }
}

fn delivery_view(DeliveryRecord { row, attempts }: DeliveryRecord) -> Delivery {
    let attempts = attempts.into_iter().map(|it| Attempt {
        number: it.number,
        at: it.attempt.at.to_string(),
        duration_ms: millis(it.attempt.duration),
        status: it.attempt.status,
        error: it.attempt.error,
        answer: it.attempt.answer,
    });
    Delivery {
        target: row.id.target.to_string(),
        state: row.state.group().name().into(),
        attempt_count: row.attempts,
        next_attempt_at: row.state.next_attempt_at().map(|at| at.to_string()),
        blocked: row.state == DeliveryState::Blocked,
        replayed: row.generation > 0,
        new_id: row.new_id,
        finished_at: row.state.finished_at().map(|at| at.to_string()),
        attempts: attempts.collect(),
        gave_up: row
            .gave_up
            .filter(|_| row.state.group() != State::Canceled)
            .map(|cause| cause.reason().into()),
        steps: Vec::new(),
    }
}
