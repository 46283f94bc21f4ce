//! Turns an event into an `ao.webhook.v1` record, so that AO can show events from any source.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use crate::json;
use crate::model::{Delivery, StoredEvent, TOOL_CALL_UPDATE, ao, derived_webhook_id};
use crate::payload;
use crate::text;
use crate::time::Timestamp;

const LONGEST_TITLE: usize = 120;
const LONGEST_TAG: usize = 256;
/// How much of an oversized payload is kept. JSON escaping can make that six times as long.
const EXCERPT_BYTES: usize = 64 << 10;
const TAGGED: [&str; 10] = [
    "id",
    "org_id",
    "project_id",
    "agent_id",
    "agent_profile_id",
    "parent_agent_id",
    "root_agent_id",
    "turn_id",
    "tool_call_id",
    "state",
];

/// The states that a tool call passes through before `completed`, in order.
const OPEN_STATES: [&str; 5] = [
    "awaiting_authorization",
    "awaiting_permission",
    "ready",
    "running",
    "waiting",
];

#[derive(Serialize)]
struct Record<'a> {
    r#type: &'static str,
    source_event_id: String,
    kind: String,
    opened_at: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    closed_at: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    observed_at: Option<String>,
    title: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    affected_entities: Vec<Value>,
    tags: BTreeMap<&'static str, String>,
    payload: Option<Cow<'a, RawValue>>,
}

/// With `scope_ids`, a record from an `ao` source gets its source's name in front of its id.
pub fn record(delivery: &Delivery, scope_ids: bool) -> Result<String, payload::Error> {
    let stored = &*delivery.stored;
    let event = &stored.event;
    let body = event.encoded_body().decode()?.text;
    if let Some(record) = ao::unwrapped(&body).filter(|_| *event.source_kind == *ao::KIND) {
        let rescoped = (scope_ids || !event.verified).then(|| with_scoped_id(stored, record));
        return Ok(rescoped.flatten().unwrap_or_else(|| record.to_owned()));
    }
    let [created_at, data] = json::fields(&body, ["created_at", "data"]).unwrap_or_default();
    let data = data.filter(|data| data.get().starts_with('{'));
    let whole = serde_json::from_str::<&RawValue>(&body)
        .ok()
        .filter(|whole| whole.get().starts_with('{'));
    let payload = data
        .or(whole)
        .map(Cow::Borrowed)
        .or_else(|| to_raw_value(&json!({ "body": body })).ok().map(Cow::Owned));

    let mut record = Record {
        r#type: "event",
        // A webhook id is unique only within its source, and only among verified events.
        source_event_id: delivery
            .new_id
            .clone()
            .unwrap_or_else(|| scoped(stored, &event.webhook_id)),
        kind: format!("{}:{}", event.source_kind, kind_name(&event.event_type)),
        opened_at: time(created_at).unwrap_or_else(|| stored.received_at.to_string()),
        closed_at: None,
        observed_at: None,
        title: event.event_type.clone(),
        affected_entities: Vec::new(),
        tags: BTreeMap::from([
            ("source", event.source.to_string()),
            ("webhook_id", event.webhook_id.clone()),
        ]),
        payload,
    };
    if let Some(data) = data {
        record.read(stored, data.get());
    }
    if !event.verified {
        record.tags.insert("unverified", "true".into());
    }
    record.title = text::line(
        if record.title.trim().is_empty() {
            &record.kind
        } else {
            &record.title
        },
        LONGEST_TITLE,
    );
    Ok(record.into_json_within_limit())
}

impl Record<'_> {
    fn read(&mut self, stored: &StoredEvent, data: &str) {
        let event = &stored.event;
        let [created_at, name] = json::fields(data, ["created_at", "name"]).unwrap_or_default();
        if let Some(created_at) = time(created_at) {
            self.opened_at = created_at;
        }
        let found = TAGGED
            .into_iter()
            .zip(json::fields(data, TAGGED).unwrap_or([None; TAGGED.len()]));
        self.tags.extend(found.filter_map(|(tag, value)| {
            Some((tag, text::line(&json::string(value)?, LONGEST_TAG)))
        }));
        self.tags.extend(
            event
                .sequence
                .map(|sequence| ("sequence", sequence.to_string())),
        );
        if let Some(agent) = &event.agent {
            self.affected_entities
                .push(json!({ "kind": "agent", "identity_tags": { "agent_id": agent } }));
            self.title = format!("{} of agent {agent}", event.event_type.replace('_', " "));
        }
        let call = self
            .tags
            .get("tool_call_id")
            .filter(|call| event.event_type == TOOL_CALL_UPDATE && !call.is_empty());
        if let Some(call) = call.cloned() {
            let state = self.tags.get("state").cloned().unwrap_or_default();
            self.title = format!(
                "tool call {} is {}",
                json::string(name).as_deref().unwrap_or(&call),
                state.replace('_', " ")
            );
            self.source_event_id = if event.verified {
                call
            } else {
                scoped(stored, &call)
            };
            self.set_call_times(stored, &state);
        }
    }

    /// AO keeps the version with the latest `observed_at`, but a call's updates carry no time, and arrive in any
    /// order. Each known state is therefore dated by its place in the order, a millisecond apart.
    fn set_call_times(&mut self, stored: &StoredEvent, state: &str) {
        let opened_at = stored.series_began_at.unwrap_or(stored.received_at);
        let at_place = |place: usize| opened_at + Duration::from_millis(place as u64);
        let latest_open = stored.received_at.max(at_place(OPEN_STATES.len()));
        let place = OPEN_STATES.iter().position(|&known| known == state);
        let (observed_at, closed_at) = match place {
            _ if state == "completed" => (
                latest_open + Duration::from_millis(1),
                Some(stored.received_at),
            ),
            Some(place) => (at_place(place), stored.superseded_at),
            None if stored.superseded_at.is_some() => (opened_at, stored.superseded_at),
            None => (latest_open, None),
        };
        self.opened_at = opened_at.to_string();
        self.observed_at = Some(observed_at.to_string());
        self.closed_at = closed_at.map(|at| at.to_string());
    }

    fn into_json_within_limit(mut self) -> String {
        let payload = self.payload.as_ref().map_or("", |payload| payload.get());
        let whole = (payload.len() <= ao::MAX_RECORD_BYTES)
            .then(|| serde_json::to_string(&self).unwrap_or_default());
        if let Some(whole) = whole.filter(|whole| whole.len() <= ao::MAX_RECORD_BYTES) {
            return whole;
        }
        let excerpt = &payload[..payload.floor_char_boundary(EXCERPT_BYTES)];
        let cut = json!({ "truncated": true, "original_bytes": payload.len(), "excerpt": excerpt });
        self.payload = to_raw_value(&cut).ok().map(Cow::Owned);
        self.tags.insert("payload_truncated", "true".into());
        serde_json::to_string(&self).unwrap_or_default()
    }
}

fn with_scoped_id(stored: &StoredEvent, record: &str) -> Option<String> {
    let mut fields: BTreeMap<String, &RawValue> = serde_json::from_str(record).ok()?;
    let id = json::string(fields.get("source_event_id").copied())?;
    let id = to_raw_value(&scoped(stored, &id)).ok()?;
    fields.insert("source_event_id".into(), &id);
    serde_json::to_string(&fields).ok()
}

fn scoped(stored: &StoredEvent, id: &str) -> String {
    let scoped = format!("{}:{id}", stored.event.source);
    if stored.event.verified {
        scoped
    } else {
        format!("unverified:{}", derived_webhook_id(scoped.as_bytes()))
    }
}

/// Returns the time as it was written if AO accepts that form, and reformatted otherwise.
fn time(value: Option<&RawValue>) -> Option<String> {
    let text = json::string(value)?;
    let time = if ao::is_time(&text) && !text.contains(['t', 'z']) {
        text.into_owned()
    } else {
        Timestamp::parse_rfc3339(&text)?.to_string()
    };
    ao::is_time(&time).then_some(time)
}

fn kind_name(event_type: &str) -> String {
    let legal = |c: char| {
        Some(c.to_ascii_lowercase())
            .filter(|&c| ao::is_kind_character(c))
            .unwrap_or('_')
    };
    let name: String = event_type.chars().map(legal).collect();
    if name.len() >= 2 && name.starts_with(|c: char| c.is_ascii_lowercase()) {
        name
    } else {
        format!("event_{name}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_type_becomes_a_kind_that_ao_accepts() {
        for event_type in ["push", "Invoice.Paid", "orders/create", "7", "", "é"] {
            assert!(
                ao::is_kind(&format!("github:{}", kind_name(event_type))),
                "{event_type}"
            );
        }
    }
}
