//! Loads events by id: as records for people to read, or whole, with their bodies.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use bytes::Bytes;
use sha2::{Digest, Sha256};

use super::deliveries::{self, Table};
use super::rows::{self, ATTEMPT_COLUMNS};
use crate::model::{
    AgentId, ElementTypes, Event, EventId, StoredEvent, Tenant, count_within, request_line,
};
use crate::store::codec::CONTENTS;
use crate::store::error::Result;
use crate::store::rules::delivery::{AttemptRow, DeliveryId, DeliveryRow, EventSummary, QueueId};
use crate::store::sql::{Row, Sql, Value, id_list, params, placeholder_list};
use crate::time::Timestamp;

/// A bulk read takes no further body once it has this many bytes.
pub const BULK_BYTES: usize = 4 << 20;

/// An event without its body.
#[derive(Debug)]
pub struct EventRecord {
    pub id: EventId,
    pub public_id: String,
    pub received_at: Timestamp,
    pub source: Arc<str>,
    pub tenant: Option<String>,
    pub webhook_id: String,
    pub event_type: String,
    pub element_types: ElementTypes,
    pub agent: Option<String>,
    pub sequence: Option<i64>,
    pub size: usize,
    pub verified: bool,
    pub backfilled: bool,
    pub recovered: bool,
    pub duplicates: i64,
    pub duplicate_of: Option<String>,
    pub erased_at: Option<Timestamp>,
    /// Sorted by target.
    pub deliveries: Vec<DeliveryRecord>,
    agent_id: Option<AgentId>,
    urgent: bool,
}

#[derive(Debug)]
pub struct DeliveryRecord {
    pub row: DeliveryRow,
    /// Oldest first.
    pub attempts: Vec<AttemptRow>,
}

/// Which attempts to load with each delivery.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum History {
    None,
    Latest,
    All,
}

impl EventRecord {
    pub(in crate::store) fn summary(&self) -> EventSummary {
        EventSummary {
            id: self.id,
            size: self.size,
            urgent: self.urgent,
            agent: self.agent_id,
            sequence: self.sequence,
        }
    }

    pub fn delivery_to(&self, target: &str) -> Option<&DeliveryRecord> {
        self.deliveries
            .iter()
            .find(|delivery| *delivery.row.id.target == *target)
    }
}

/// The end of a condition that selects these distinct ids. They are often consecutive, and a list takes as long to plan as to read.
pub fn among(ids: &[EventId]) -> String {
    match ids.iter().min().zip(ids.iter().max()) {
        Some((first, last)) if last.0.abs_diff(first.0) + 1 == ids.len() as u64 => {
            format!("BETWEEN {first} AND {last}")
        }
        _ => format!("IN ({})", id_list(ids.iter().copied())),
    }
}

/// Returns those of the events that exist, in the order given.
pub async fn records(sql: &mut Sql, ids: &[EventId], history: History) -> Result<Vec<EventRecord>> {
    if ids.is_empty() {
        return Ok(Vec::new());
    }
    let list = id_list(ids.iter().copied());
    let statement = format!(
        "SELECT id, received_at, moved_id, source, tenant, webhook_id, type, element_types,
                (SELECT name FROM agents WHERE agents.id = agent), sequence, size, verified, backfilled, coalesce(recovered, 0), duplicates, duplicate_of, erased_at, agent, urgent
         FROM events WHERE id IN ({list})"
    );
    let found = sql.all(&statement, &[], read_record).await?;
    let mut events: HashMap<_, _> = found.into_iter().map(|event| (event.id, event)).collect();
    for delivery in deliveries(sql, &list, history).await? {
        if let Some(event) = events.get_mut(&delivery.row.id.event) {
            event.deliveries.push(delivery);
        }
    }
    Ok(ids.iter().filter_map(|id| events.remove(id)).collect())
}

fn read_record(row: &mut Row) -> Result<EventRecord> {
    let original = rows::read_original(row)?;
    Ok(EventRecord {
        id: original.id,
        public_id: original.public_id(),
        received_at: original.received_at,
        source: row.take()?,
        tenant: row.take()?,
        webhook_id: row.take()?,
        event_type: row.take()?,
        element_types: ElementTypes(row.take()?),
        agent: row.take()?,
        sequence: row.take()?,
        size: row.take()?,
        verified: row.take()?,
        backfilled: row.take()?,
        recovered: row.take()?,
        duplicates: row.take()?,
        duplicate_of: row.take()?,
        erased_at: row.take()?,
        agent_id: row.take()?,
        urgent: row.take()?,
        deliveries: Vec::new(),
    })
}

async fn deliveries(sql: &mut Sql, list: &str, history: History) -> Result<Vec<DeliveryRecord>> {
    // One statement reads both tables, so that it cannot miss a delivery that is moving between them.
    let select = |table: Table| {
        format!(
            "SELECT {} FROM {} WHERE event IN ({list})",
            table.columns(),
            table.by_event()
        )
    };
    let statement = Table::ALL.map(select).join(" UNION ALL ");
    let mut rows = sql.all(&statement, &[], deliveries::read).await?;
    rows.sort_by(|a, b| a.id.cmp(&b.id));
    let only_latest = match history {
        History::Latest => {
            "AND number = coalesce((SELECT attempts FROM queue d WHERE d.event = a.event AND d.target = a.target),
                                   (SELECT attempts FROM outcomes d WHERE d.event = a.event AND d.target = a.target))"
        }
        History::All | History::None => "",
    };
    let mut attempts = HashMap::<_, Vec<_>>::new();
    if history != History::None {
        let statement = format!(
            "SELECT {ATTEMPT_COLUMNS} FROM attempts a WHERE event IN ({list}) {only_latest} ORDER BY number"
        );
        for attempt in sql.all(&statement, &[], rows::read_attempt).await? {
            attempts
                .entry(attempt.delivery.clone())
                .or_default()
                .push(attempt);
        }
    }
    let with_attempts = |row: DeliveryRow| {
        let wanted = history == History::All || (history == History::Latest && row.attempts == 1);
        let first = wanted.then(|| row.first_attempt_row()).flatten();
        let later = attempts.remove(&row.id).unwrap_or_default();
        DeliveryRecord {
            attempts: first.into_iter().chain(later).collect(),
            row,
        }
    };
    Ok(rows.into_iter().map(with_attempts).collect())
}

/// The order queues that these deliveries are in.
pub async fn queues_of(sql: &mut Sql, ids: &BTreeSet<DeliveryId>) -> Result<Vec<QueueId>> {
    let list = id_list(ids.iter().map(|id| id.event));
    let statement = format!(
        "SELECT {} FROM queue_by_event WHERE event IN ({list})",
        Table::Queue.columns()
    );
    let rows = sql.all(&statement, &[], deliveries::read).await?;
    Ok(rows
        .iter()
        .filter(|row| ids.contains(&row.id))
        .filter_map(DeliveryRow::queue)
        .collect())
}

pub async fn times_of_receipt(
    sql: &mut Sql,
    ids: &[EventId],
) -> Result<HashMap<EventId, Timestamp>> {
    if ids.is_empty() {
        return Ok(HashMap::new());
    }
    let statement = format!("SELECT id, received_at FROM events WHERE id {}", among(ids));
    let times = sql
        .all(&statement, &[], |row| Ok((row.take()?, row.take()?)))
        .await?;
    Ok(times.into_iter().collect())
}

/// The columns that [`read_stored`] reads, from `events e` and `contents c`.
const STORED_COLUMNS: &str = "e.id, e.received_at, e.moved_id, e.source, e.tenant, e.superseded_at, e.series_began_at, e.source_kind,
    e.webhook_id, e.type, e.element_types, (SELECT name FROM agents WHERE agents.id = e.agent), e.sequence, e.verified,
    e.backfilled, e.urgent, c.headers, c.encoding, c.body";

fn read_stored(row: &mut Row) -> Result<StoredEvent> {
    let original = rows::read_original(row)?;
    let codec = CONTENTS.row(row.keyring, &params![original.id]);
    let (source, tenant): (Arc<str>, Option<&str>) = (row.take()?, row.take()?);
    Ok(StoredEvent {
        id: original.id,
        public_id: original.public_id(),
        received_at: original.received_at,
        superseded_at: row.take()?,
        series_began_at: row.take()?,
        event: Arc::new(Event {
            tenant: tenant.map(|name| Tenant::new(&source, name)),
            source,
            source_kind: row.take()?,
            webhook_id: row.take()?,
            event_type: row.take()?,
            element_types: ElementTypes(row.take()?),
            agent: row.take()?,
            sequence: row.take()?,
            verified: row.take()?,
            backfilled: row.take()?,
            urgent: row.take()?,
            headers: codec.take_text("headers", row)?.unwrap_or_default(),
            body: codec.take_blob("body", row)?.unwrap_or_default(),
        }),
    })
}

/// Loads whole events. The caller bounds their size, with [`count_within`].
pub async fn stored(sql: &mut Sql, ids: &[EventId]) -> Result<HashMap<EventId, StoredEvent>> {
    if ids.is_empty() {
        return Ok(HashMap::new());
    }
    let statement = format!(
        "SELECT {STORED_COLUMNS} FROM events e JOIN contents c ON c.event = e.id WHERE e.id {among} AND c.event {among}",
        among = among(ids)
    );
    let found = sql.all(&statement, &[], read_stored).await?;
    Ok(found.into_iter().map(|event| (event.id, event)).collect())
}

/// The stored headers and the body of each event. The caller bounds their size, with [`count_within`].
pub async fn contents(sql: &mut Sql, ids: &[EventId]) -> Result<HashMap<EventId, (String, Bytes)>> {
    let statement = format!(
        "SELECT event, headers, encoding, body FROM contents WHERE event {}",
        among(ids)
    );
    let read = |row: &mut Row| {
        let id: EventId = row.take()?;
        let codec = CONTENTS.row(row.keyring, &params![id]);
        let headers = codec.take_text("headers", row)?.unwrap_or_default();
        Ok((
            id,
            (headers, codec.take_blob("body", row)?.unwrap_or_default()),
        ))
    };
    Ok(sql.all(&statement, &[], read).await?.into_iter().collect())
}

pub async fn erased_among(sql: &mut Sql, ids: &[EventId]) -> Result<Vec<EventId>> {
    if ids.is_empty() {
        return Ok(Vec::new());
    }
    let list = id_list(ids.iter().copied());
    let statement = format!("SELECT id FROM events WHERE id IN ({list}) AND erased_at IS NOT NULL");
    sql.column(&statement, &[]).await
}

/// The first events after `after`, as many as fit into `count` and `bytes`.
pub async fn next_ids(
    sql: &mut Sql,
    after: EventId,
    count: usize,
    bytes: usize,
) -> Result<Vec<EventId>> {
    let statement = "SELECT id, size FROM events WHERE id > $1 ORDER BY id LIMIT $2";
    let read = |row: &mut Row| Ok((row.take::<EventId>()?, row.take::<usize>()?));
    let found = sql.all(statement, &params![after, count], read).await?;
    let count = count_within(bytes, found.iter().map(|&(_, size)| size));
    Ok(found.into_iter().take(count).map(|(id, _)| id).collect())
}

/// Whether each stored event has the body, the method and the path of the event beside it. It reads only the bodies whose sizes match.
///
/// An erased event is taken to have had any body, so that a repeat of it is not stored again.
pub async fn have_bodies(sql: &mut Sql, wanted: &[(EventId, &Event)]) -> Result<Vec<bool>> {
    if wanted.is_empty() {
        return Ok(Vec::new());
    }
    let sizes: Vec<_> = wanted
        .iter()
        .map(|(id, event)| format!("({id}, {})", event.body.len()))
        .collect();
    let statement = format!(
        "SELECT id, (SELECT headers FROM contents WHERE event = id), (SELECT encoding FROM contents WHERE event = id),
                CASE WHEN erased_at IS NULL THEN (SELECT body FROM contents WHERE event = id) END FROM events
         WHERE id IN ({}) AND (erased_at IS NOT NULL OR (id, size) IN (VALUES {}))",
        id_list(wanted.iter().map(|&(id, _)| id)),
        sizes.join(", ")
    );
    let read = |row: &mut Row| {
        let id: EventId = row.take()?;
        let codec = CONTENTS.row(row.keyring, &params![id]);
        let line = request_line(&codec.take_text("headers", row)?.unwrap_or_default());
        Ok((id, codec.take_blob("body", row)?.map(|body| (line, body))))
    };
    let found = sql.all(&statement, &[], read).await?;
    let found: HashMap<_, _> = found.into_iter().collect();
    let others = wanted
        .iter()
        .map(|&(id, _)| id)
        .filter(|id| !found.contains_key(id));
    let digests = evicted_digests(sql, others.collect()).await?;
    let has_body = |(id, event): &(EventId, &Event)| match found.get(id) {
        Some(stored) => stored.as_ref().is_none_or(|(line, body)| {
            *body == event.body && *line == request_line(&event.headers)
        }),
        None => digests.get(id).is_some_and(|&digest| {
            digest == ERASED_DIGEST || digest == body_digest(&event.headers, &event.body)
        }),
    };
    Ok(wanted.iter().map(has_body).collect())
}

pub const ERASED_DIGEST: i64 = 0;

/// What `evicted_keys` keeps in place of a body.
pub fn body_digest(headers: &str, body: &[u8]) -> i64 {
    let digest = Sha256::new_with_prefix(request_line(headers).unwrap_or_default())
        .chain_update(body)
        .finalize();
    digest
        .first_chunk()
        .map_or(0, |&bytes| i64::from_be_bytes(bytes))
        & i64::MAX
}

async fn evicted_digests(sql: &mut Sql, ids: Vec<EventId>) -> Result<HashMap<EventId, i64>> {
    if ids.is_empty() {
        return Ok(HashMap::new());
    }
    let statement = format!(
        "SELECT event, digest FROM evicted_keys WHERE event IN ({}) AND digest IS NOT NULL",
        id_list(ids)
    );
    let found = sql
        .all(&statement, &[], |row| Ok((row.take()?, row.take()?)))
        .await?;
    Ok(found.into_iter().collect())
}

/// The stored duplicates of these events.
pub async fn duplicates_of(sql: &mut Sql, originals: &[EventRecord]) -> Result<Vec<EventId>> {
    let originals = originals.iter().filter(|event| event.duplicates > 0);
    let ids: Vec<_> = originals
        .map(|event| Value::Text(&event.public_id))
        .collect();
    if ids.is_empty() {
        return Ok(Vec::new());
    }
    let statement = format!(
        "SELECT id FROM events WHERE duplicate_of IN ({})",
        placeholder_list(1, ids.len())
    );
    sql.column(&statement, &ids).await
}
