//! A strict stand-in for AO, written from AO's page on webhooks. It shares no code with the relay.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use hmac::{Hmac, KeyInit, Mac};
use http::Request;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{Received, Receiver, Relay, Reply, Setup};

/// AO's published vector.
pub const AO_SECRET: &str = "whsec_test_c2luZ2xlZXZlbnRzZWNyZXQ";
pub const VECTOR_TIME: i64 = 1_747_922_580;
pub const VECTOR_BODY: &str = r#"{"schema":"ao.webhook.v1","records":[{"type":"event","source_event_id":"evt-2026-0001","kind":"deploy.completed","opened_at":"2026-05-22T14:03:00Z"}]}"#;
pub const VECTOR_SIGNATURE: &str =
    "sha256=10df80c8550f1d7b5564aa75e85296595630dc341c6ffa00b1bd5653ba51aef7";

pub const PATH: &str = "/integrations/webhooks/wh_test";
pub const MIB: usize = 1 << 20;

/// A status, a code and a message.
pub type Refusal = (u16, &'static str, String);
type RefusalRule = Box<dyn FnMut(&[Value]) -> Option<Refusal> + Send>;

pub fn hmac(secret: &str, prefix: &str, body: &[u8]) -> Vec<u8> {
    let mac = Hmac::<sha2::Sha256>::new_from_slice(secret.as_bytes()).unwrap();
    mac.chain_update(prefix)
        .chain_update(body)
        .finalize()
        .into_bytes()
        .to_vec()
}

pub fn signature(secret: &str, timestamp: i64, body: &[u8]) -> String {
    format!(
        "sha256={}",
        hex::encode(hmac(secret, &format!("{timestamp}."), body))
    )
}

pub fn envelope(records: &[Value]) -> String {
    json!({ "schema": "ao.webhook.v1", "records": records }).to_string()
}

pub fn record(id: &str) -> Value {
    json!({ "type": "event", "source_event_id": id, "kind": "acme:deploy", "opened_at": "2026-03-01T08:00:00Z" })
}

/// As a script written for AO would send it, to the source `deploys`.
pub fn request(body: &str, timestamp: i64) -> Request<Bytes> {
    Request::post("/webhooks/deploys")
        .header("content-type", "application/json")
        .header("x-ao-timestamp", timestamp)
        .header(
            "x-ao-signature-256",
            signature(AO_SECRET, timestamp, body.as_bytes()),
        )
        .body(body.to_owned().into())
        .unwrap()
}

pub async fn post(relay: &Relay, body: &str) -> super::http::HttpResponse {
    super::http::send(relay.ingest, request(body, relay.now())).await
}

/// One source, `deploys`, of kind `ao`.
pub fn with_source(setup: Setup) -> Setup {
    setup.without("sources.omnara").with(&format!(
        "sources.deploys = {{ kind = 'ao', secrets = ['{AO_SECRET}'] }}"
    ))
}

struct State {
    events: BTreeMap<String, Value>,
    refusal_rule: RefusalRule,
    clock: hookhold::Clock,
}

pub struct Ao {
    pub receiver: Receiver,
    kept: Arc<Mutex<State>>,
}

impl Ao {
    pub fn start() -> Self {
        Self::start_on(&hookhold::Clock::default())
    }

    pub fn start_on(clock: &hookhold::Clock) -> Self {
        let kept = State {
            events: BTreeMap::new(),
            refusal_rule: Box::new(|_| None),
            clock: clock.clone(),
        };
        let ao = Self {
            receiver: Receiver::start(),
            kept: Arc::new(Mutex::new(kept)),
        };
        let kept = ao.kept.clone();
        ao.receiver
            .reply(move |request| match kept.lock().ingest(request) {
                Ok(count) => Reply::from(200).body(json!({ "accepted": count })),
                Err((status, code, message)) => Reply::from(status)
                    .body(json!({ "error": { "code": code, "message": message } })),
            });
        ao
    }

    /// An Omnara source, and this as the target `ao`.
    pub fn setup(&self) -> Setup {
        let url = format!("http://{}{PATH}", self.receiver.address);
        Setup::without_targets().with(&format!(
            "targets.ao = {{ kind = 'ao', url = '{url}', secrets = ['{AO_SECRET}'] }}"
        ))
    }

    /// Also refuses a valid request whenever `refusal_rule` returns a refusal.
    pub fn object(&self, refusal_rule: impl FnMut(&[Value]) -> Option<Refusal> + Send + 'static) {
        self.kept.lock().refusal_rule = Box::new(refusal_rule);
    }

    /// The version that it keeps of each event, by `source_event_id`.
    pub fn events(&self) -> BTreeMap<String, Value> {
        self.kept.lock().events.clone()
    }

    pub fn assert_refused_nothing(&self) {
        if let Some(request) = self
            .receiver
            .requests()
            .iter()
            .find(|request| request.status != 200)
        {
            panic!(
                "answered {}: {:?}",
                request.status,
                read(&request.body).map(|records| records.len())
            );
        }
    }
}

impl State {
    fn ingest(&mut self, request: &Received) -> Result<usize, Refusal> {
        let need = |holds: bool, status, code| {
            holds
                .then_some(())
                .ok_or((status, code, "refused".to_owned()))
        };
        need(request.uri == PATH, 404, "not_found")?;
        need(request.body.len() <= MIB, 413, "payload_too_large")?;
        let timestamp = request
            .header("x-ao-timestamp")
            .and_then(|text| text.parse::<i64>().ok());
        let signature_header = request.header("x-ao-signature-256");
        need(
            timestamp.is_some() && signature_header.is_some(),
            401,
            "missing_signature",
        )?;
        need(
            (timestamp.unwrap() - self.clock.now() / 1000).abs() <= 300,
            401,
            "expired_timestamp",
        )?;
        need(
            signature_header.unwrap() == signature(AO_SECRET, timestamp.unwrap(), &request.body),
            401,
            "bad_signature",
        )?;
        need(
            request.header("content-type") == Some("application/json"),
            400,
            "invalid_schema",
        )?;
        let records = read(&request.body)?;
        (self.refusal_rule)(&records).map_or(Ok(()), Err)?;
        let observed =
            |record: &Value| time(record.get("observed_at").unwrap_or(&record["opened_at"]));
        for record in &records {
            let id = record["source_event_id"].as_str().unwrap();
            // The page does not say who wins a tie, so a sender cannot count on an update that ties.
            if self
                .events
                .get(id)
                .is_none_or(|kept| observed(kept) < observed(record))
            {
                self.events.insert(id.to_owned(), record.clone());
            }
        }
        Ok(records.len())
    }
}

/// The records of a body, if it follows all of AO's rules.
pub fn read(body: &[u8]) -> Result<Vec<Value>, Refusal> {
    let invalid = |message: String| (400, "invalid_schema", message);
    let body: Value = serde_json::from_slice(body).map_err(|error| invalid(error.to_string()))?;
    let records = body["records"]
        .as_array()
        .filter(|records| (1..=500).contains(&records.len()));
    let records = records
        .filter(|_| body["schema"] == "ao.webhook.v1" && body.as_object().unwrap().len() == 2)
        .ok_or(invalid("bad envelope".into()))?;
    for record in records {
        if record["type"]
            .as_str()
            .is_some_and(|name| name == "telemetry" || name.starts_with("graph."))
        {
            return Err((422, "unsupported_type", "reserved".into()));
        }
        let required = ["type", "source_event_id", "kind", "opened_at"];
        if let Some(name) = required.iter().find(|name| record.get(name).is_none()) {
            return Err(invalid(format!("no {name}")));
        }
        if let Some((name, value)) = record
            .as_object()
            .unwrap()
            .iter()
            .find(|(name, value)| !is_valid_field(name, value))
        {
            return Err(invalid(format!("bad {name}: {value:.200}")));
        }
    }
    Ok(records.clone())
}

fn is_valid_field(name: &str, value: &Value) -> bool {
    let strings = |value: &Value| {
        value
            .as_object()
            .is_some_and(|all| all.values().all(Value::is_string))
    };
    let entity = |entity: &Value| {
        entity["kind"].is_string()
            && strings(&entity["identity_tags"])
            && entity.as_object().unwrap().len() == 2
    };
    match name {
        "type" => value == "event",
        "source_event_id" => value.as_str().is_some_and(|id| !id.is_empty()),
        "kind" => value.as_str().is_some_and(is_kind),
        "opened_at" | "closed_at" | "observed_at" => time(value).is_some(),
        "title" => value.is_string(),
        "affected_entities" => value.as_array().is_some_and(|all| all.iter().all(entity)),
        "tags" => strings(value),
        "payload" => value.is_object(),
        _ => false,
    }
}

fn is_kind(kind: &str) -> bool {
    let word = |word: &str| {
        word.bytes()
            .next()
            .is_some_and(|first| first.is_ascii_lowercase())
            && word
                .bytes()
                .all(|b| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'_' || b == b'-')
    };
    matches!(kind.split([':', '.']).collect::<Vec<_>>()[..], [space, name] if word(space) && word(name) && name.len() > 1)
}

pub fn time(value: &Value) -> Option<Timestamp> {
    let text = value
        .as_str()
        .filter(|text| text.is_ascii() && text.len() >= 20)?;
    let marks = [(4, b'-'), (7, b'-'), (10, b'T'), (13, b':'), (16, b':')];
    let zone = text[19..].trim_start_matches(|c: char| c == '.' || c.is_ascii_digit());
    let offset =
        zone.len() == 6 && zone.starts_with(['+', '-']) && &zone[3..4] == ":" && &zone[1..3] < "24";
    (marks.iter().all(|&(at, mark)| text.as_bytes()[at] == mark) && (zone == "Z" || offset))
        .then(|| text.parse().ok())?
}
