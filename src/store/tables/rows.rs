//! The columns of the tables other than `queue` and `outcomes`, for the statements that read or write whole rows.

use std::sync::Arc;

use crate::model::{AgentId, Attempt, Event, EventId, OrderKey, StoredEvent, Tenant};
use crate::store::cipher::Keyring;
use crate::store::codec::{ATTEMPTS, CONTENTS, Encoded};
use crate::store::error::Result;
use crate::store::rules::dedupe::{Key, Original};
use crate::store::rules::delivery::{AttemptRow, DeliveryId, QueueId};
use crate::store::rules::gaps::{AgentRow, GapRow, Timeline};
use crate::store::rules::order::{OrderHead, Queue};
use crate::store::sql::{Insert, Row, Value, named, params};
use crate::time::Timestamp;

/// Events are indexed by agent within buckets of 4,096 ids. An index led by the agent would dirty one page
/// for each event in a commit. Led by the bucket, all new entries fall into the same few pages.
pub const ID_BUCKET_BITS: u32 = 12;

pub fn id_bucket(event: EventId) -> i64 {
    event.0 >> ID_BUCKET_BITS
}

/// A new row of `events`, with its body.
pub struct EventRow {
    pub stored: Arc<StoredEvent>,
    /// These two are as they are stored, once [`Self::encrypt`] has been called. Headers that need no change are not copied.
    pub body: Encoded,
    pub encrypted_headers: Option<String>,
    pub agent: Option<AgentId>,
    pub unrouted: bool,
    pub duplicates: i64,
    /// The public id of the original, if this is a duplicate whose body differs.
    pub duplicate_of: Option<String>,
    /// Set if the event came from another store, whose public id it keeps.
    pub imported: bool,
    pub ready_call: Option<String>,
}

impl EventRow {
    pub fn encrypt(&mut self, keyring: &Keyring) -> Result<()> {
        let codec = CONTENTS.row(keyring, &params![self.stored.id]);
        self.body = codec.encrypt("body", self.body.clone())?;
        self.encrypted_headers = Some(
            codec
                .encrypt_text("headers", &self.stored.event.headers)?
                .into(),
        );
        Ok(())
    }
}

pub fn insert_events<'a>(rows: impl IntoIterator<Item = &'a EventRow>) -> Insert<'a> {
    let values = |row: &'a EventRow| {
        let (stored, event) = (&row.stored, &row.stored.event);
        // No field is left out of this pattern, so a new one does not compile until it is stored.
        let Event {
            source,
            source_kind,
            tenant,
            webhook_id,
            event_type,
            element_types,
            agent: _,
            sequence,
            verified,
            backfilled,
            urgent,
            headers: _,
            body,
        } = &**event;
        named! {
            id: stored.id,
            id_bucket: id_bucket(stored.id),
            source: source,
            source_kind: source_kind,
            tenant: tenant.as_ref().map(Tenant::name),
            webhook_id: webhook_id,
            type: event_type,
            element_types: element_types.0.as_ref(),
            agent: row.agent,
            sequence: *sequence,
            received_at: stored.received_at,
            size: body.len(),
            verified: *verified,
            backfilled: *backfilled,
            urgent: *urgent,
            unrouted: row.unrouted,
            duplicates: row.duplicates,
            duplicate_of: row.duplicate_of.as_ref(),
            superseded_at: stored.superseded_at,
            series_began_at: stored.series_began_at,
            // An imported event keeps the public id that it had in the other store.
            moved_id: row.imported.then_some(&stored.public_id),
        }
    };
    Insert::new("events", rows.into_iter().map(values))
}

pub fn insert_contents(rows: &[EventRow]) -> Insert<'_> {
    let values = rows.iter().map(|row| {
        named! {
            event: row.stored.id,
            headers: row.encrypted_headers.as_ref().unwrap_or(&row.stored.event.headers),
            body: &row.body.bytes,
            encoding: row.body.stored_encoding(),
        }
    });
    Insert::new("contents", values)
}

/// The rows are sorted, so that concurrent transactions cannot deadlock.
pub fn insert_ready_calls(rows: &[EventRow]) -> Insert<'_> {
    let calls = rows.iter().filter_map(|row| {
        Some((
            &row.stored.event.source,
            row.ready_call.as_ref()?,
            row.stored.received_at,
        ))
    });
    let mut calls: Vec<_> = calls.collect();
    calls.sort();
    let values = calls
        .into_iter()
        .map(|(source, id, at)| named! { source: source, id: id, seen_at: at });
    Insert::new("ready_calls", values).on_conflict("ON CONFLICT DO NOTHING")
}

pub fn insert_keys<'a: 'b, 'b>(
    keys: impl IntoIterator<Item = (&'b Key<'a>, &'b EventId)>,
) -> Insert<'a> {
    let values = |(key, &event): (&Key<'a>, &EventId)| named! { key: key.key, source: key.source, verified: key.verified, event: event };
    Insert::new("other_keys", keys.into_iter().map(values))
}

/// Makes [`insert_keys`] take each key from the event that has it.
pub const MOVE_KEY: &str =
    "ON CONFLICT (key, source, verified) DO UPDATE SET event = excluded.event";

/// Reads the columns `id, received_at, moved_id` of an event.
pub fn read_original(row: &mut Row) -> Result<Original> {
    Ok(Original {
        id: row.take()?,
        received_at: row.take()?,
        moved_id: row.take()?,
    })
}

pub const AGENT_COLUMNS: &str = "agents.id, agents.source, highest, first_event, last_event";

pub fn read_agent(row: &mut Row) -> Result<AgentRow> {
    Ok(AgentRow {
        id: row.take()?,
        source: row.take()?,
        highest: row.take()?,
        first_event: row.take()?,
        last_event: row.take()?,
    })
}

pub fn agent_values(agent: &AgentRow, seen_at: Timestamp) -> [Value<'_>; 5] {
    params![
        agent.id,
        agent.highest,
        agent.first_event,
        agent.last_event,
        seen_at
    ]
}

pub const GAP_COLUMNS: &str = "agent, low, high, opened_at";

pub fn read_gap(row: &mut Row) -> Result<GapRow> {
    Ok(GapRow {
        agent: row.take()?,
        low: row.take()?,
        high: row.take()?,
        opened_at: row.take()?,
    })
}

/// For each gap that must be inserted, the values of [`GAP_COLUMNS`] and then the source.
pub fn opened_gap_values(timeline: &Timeline) -> impl Iterator<Item = [Value<'_>; 5]> {
    let source = &timeline.agent.source;
    timeline
        .opened_gaps()
        .map(move |gap| params![gap.agent, gap.low, gap.high, gap.opened_at, source])
}

/// The queues whose rows are kept, each with the value of its column `holds`.
pub fn used_queues(queues: &[Queue]) -> Vec<(&Queue, Option<String>)> {
    let barriers = |head: &OrderHead| {
        head.held_until()
            .and_then(|_| serde_json::to_string(&head.barriers).ok())
    };
    let used = queues.iter().filter(|queue| !queue.is_unused());
    used.map(|queue| (queue, barriers(&queue.head))).collect()
}

pub fn order_head_values<'a>((queue, barriers): &'a (&Queue, Option<String>)) -> [Value<'a>; 6] {
    let head = &queue.head;
    params![
        queue.id.key,
        &queue.id.target,
        head.event,
        head.passed,
        head.held_until(),
        barriers.as_ref()
    ]
}

/// Reads the columns `order_key, target` of an agent's queue.
pub fn read_agent_queue(row: &mut Row) -> Result<QueueId> {
    Ok(QueueId {
        key: OrderKey::Agent(row.take()?),
        target: row.take()?,
    })
}

/// Reads the columns `head, passed, holds`.
pub fn read_order_head(row: &mut Row) -> Result<OrderHead> {
    Ok(OrderHead {
        event: row.take()?,
        passed: row.take()?,
        barriers: row
            .take::<Option<String>>()?
            .and_then(|barriers| serde_json::from_str(&barriers).ok())
            .unwrap_or_default(),
    })
}

pub const ATTEMPT_COLUMNS: &str =
    "event, target, number, at, duration_ms, status, error, answer, is_shared";

/// A delivery keeps its first attempt and its latest ones, this many in all.
const ATTEMPTS_KEPT: i64 = 20;

pub fn insert_attempts(rows: &[AttemptRow]) -> Insert<'_> {
    let values = rows.iter().map(|row| {
        named! {
            event: row.delivery.event,
            target: &row.delivery.target,
            number: row.number,
            at: row.attempt.at,
            duration_ms: row.attempt.duration,
            status: row.attempt.status,
            error: row.attempt.error.as_ref(),
            answer: row.attempt.answer.as_ref(),
            is_shared: row.attempt.is_shared.then_some(true),
        }
    });
    Insert::new("attempts", values).on_conflict("ON CONFLICT DO NOTHING")
}

/// The delivery and the highest attempt number to delete, if this attempt pushes an older one out.
pub fn expired_attempt_values(row: &AttemptRow) -> Option<[Value<'_>; 3]> {
    let through = row.number - ATTEMPTS_KEPT + 1;
    (through > 1).then(|| params![row.delivery.event, &row.delivery.target, through])
}

pub fn encrypt_attempt(row: &AttemptRow, keyring: &Keyring) -> Result<AttemptRow> {
    let codec = ATTEMPTS.row(
        keyring,
        &params![row.delivery.event, &row.delivery.target, row.number],
    );
    let mut encrypted = row.clone();
    encrypted.attempt.error = codec
        .encrypt_optional("error", row.attempt.error.as_deref())?
        .map(Into::into);
    encrypted.attempt.answer = codec
        .encrypt_optional("answer", row.attempt.answer.as_deref())?
        .map(Into::into);
    Ok(encrypted)
}

pub fn read_attempt(row: &mut Row) -> Result<AttemptRow> {
    let delivery = DeliveryId {
        event: row.take()?,
        target: row.take()?,
    };
    let number = row.take()?;
    let codec = ATTEMPTS.row(
        row.keyring,
        &params![delivery.event, &delivery.target, number],
    );
    let attempt = Attempt {
        at: row.take()?,
        duration: row.take()?,
        status: row.take()?,
        error: codec.take_text("error", row)?,
        answer: codec.take_text("answer", row)?,
        is_shared: row.take::<Option<_>>()?.unwrap_or_default(),
    };
    Ok(AttemptRow {
        delivery,
        number,
        attempt,
    })
}
