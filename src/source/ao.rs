//! Validates an `ao.webhook.v1` envelope by the same rules as AO. Each record becomes one event.

use std::collections::BTreeMap;
use std::fmt::Display;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use super::refusal::{Code, Refusal};
use super::request::{EventMeta, Request};
use crate::json;
use crate::model::ao::{self, MAX_RECORDS, SCHEMA};
use crate::model::derived_webhook_id;
use crate::text;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
#[expect(dead_code, reason = "reading a field checks its type")]
struct Record<'a> {
    r#type: IgnoredAny,
    source_event_id: String,
    kind: String,
    opened_at: String,
    closed_at: Option<String>,
    observed_at: Option<String>,
    title: Option<String>,
    #[serde(borrow)]
    affected_entities: Option<Vec<&'a RawValue>>,
    tags: Option<BTreeMap<String, String>>,
    payload: Option<BTreeMap<String, IgnoredAny>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
#[expect(dead_code, reason = "reading a field checks its type")]
struct Entity {
    kind: String,
    identity_tags: BTreeMap<String, String>,
}

fn invalid(problem: impl Display) -> Refusal {
    Refusal::with_detail(Code::InvalidSchema, text::line(&problem.to_string(), 300))
}

pub fn parse(request: &Request) -> Result<Vec<EventMeta>, Refusal> {
    let document = request.document().map_err(invalid)?;
    if document.is_lossy {
        return Err(invalid("the body is not valid UTF-8"));
    }
    let [schema, records] =
        json::fields(&document.text, ["schema", "records"]).ok_or_else(|| {
            invalid(
                document
                    .syntax_error()
                    .as_deref()
                    .unwrap_or("the body is not a JSON object"),
            )
        })?;
    if json::string(schema).as_deref() != Some(SCHEMA) {
        return Err(invalid(format!("schema must be \"{SCHEMA}\"")));
    }
    let records = records.and_then(|list| serde_json::from_str::<Vec<&RawValue>>(list.get()).ok());
    let records = records
        .filter(|records| (1..=MAX_RECORDS).contains(&records.len()))
        .ok_or_else(|| {
            invalid(format!(
                "records must be a list of 1 to {MAX_RECORDS} records"
            ))
        })?;
    let each = records
        .iter()
        .enumerate()
        .map(|(at, record)| describe(at, record.get()));
    each.collect()
}

fn describe(at: usize, record: &str) -> Result<EventMeta, Refusal> {
    let record_type =
        json::fields(record, ["type"]).and_then(|[record_type]| json::string(record_type));
    let kind = match record_type.as_deref() {
        Some("event") => checked_kind(at, record)?,
        Some(reserved) if reserved == "telemetry" || reserved.starts_with("graph.") => {
            let problem =
                format!("records[{at}]: this type is reserved for a future version; use \"event\"");
            return Err(Refusal::with_detail(Code::UnsupportedType, problem));
        }
        _ => {
            return Err(invalid(format!(
                "records[{at}] must be an object whose type is \"event\""
            )));
        }
    };
    Ok(EventMeta {
        // A repeated `source_event_id` is an update, so only the whole record names a duplicate.
        webhook_id: Some(derived_webhook_id(record.as_bytes())),
        event_type: Some(kind),
        body: Some(ao::envelope([record]).into()),
        ..EventMeta::default()
    })
}

fn checked_kind(at: usize, record: &str) -> Result<String, Refusal> {
    let refuse = |problem: &str| invalid(format!("records[{at}]: {problem}"));
    let record: Record =
        serde_json::from_str(record).map_err(|error| refuse(&error.to_string()))?;
    if record.source_event_id.is_empty() {
        return Err(refuse("source_event_id is empty"));
    }
    if !ao::is_kind(&record.kind) {
        return Err(refuse(
            "kind must be a namespace, one \":\" or \".\", and a name of two characters or more, each \
                    starting with a lowercase letter and made of a-z, 0-9, \"_\" and \"-\"",
        ));
    }
    let times = [
        ("opened_at", Some(&record.opened_at)),
        ("closed_at", record.closed_at.as_ref()),
        ("observed_at", record.observed_at.as_ref()),
    ];
    if let Some((name, _)) = times
        .iter()
        .find(|(_, time)| time.is_some_and(|time| !ao::is_time(time)))
    {
        return Err(refuse(&format!(
            "{name} must be an RFC 3339 time, such as 2026-05-22T14:03:00Z"
        )));
    }
    for entity in record
        .affected_entities
        .iter()
        .flatten()
        .map(|entity| entity.get())
    {
        // serde would read a list as a struct.
        if !entity.starts_with('{') {
            return Err(refuse("each of affected_entities must be an object"));
        }
        serde_json::from_str::<Entity>(entity)
            .map_err(|error| refuse(&format!("affected_entities: {error}")))?;
    }
    Ok(record.kind)
}
