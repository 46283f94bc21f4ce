//! Builds the responses that senders get. They never reveal why verification failed or why the relay is not ready.

use bytes::Bytes;
use http::header::{
    ALLOW, CONTENT_SECURITY_POLICY, CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE,
    X_CONTENT_TYPE_OPTIONS,
};
use http::{HeaderName, HeaderValue, Response, StatusCode};
use serde_json::json;

use crate::model;
use crate::source::{Ack, Code, Protocol, Refusal};
use crate::store::Inserted;

pub type IngestResponse = Response<Bytes>;

fn json(status: StatusCode, body: String) -> IngestResponse {
    let mut response = Response::new(Bytes::from(body));
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}

pub fn accepted(ack: Ack, events: &[Inserted]) -> IngestResponse {
    let body = match (ack, events) {
        (Ack::Fixed(response), _) => return *response,
        // Formatting the JSON directly is safe, because an event id contains nothing that needs escaping.
        (
            Ack::EventId,
            [
                Inserted {
                    public_id,
                    duplicate,
                    ..
                },
            ],
        ) => {
            let duplicate = if *duplicate { "true" } else { "false" };
            [r#"{"id":""#, public_id, r#"","duplicate":"#, duplicate, "}"].concat()
        }
        _ => json!({ "accepted": events.len() }).to_string(),
    };
    json(StatusCode::OK, body)
}

/// Whatever the app wrote, a browser must not run it under the relay's name.
pub fn from_target(reply: model::Reply) -> IngestResponse {
    let mut response = Response::new(reply.body);
    *response.status_mut() = StatusCode::from_u16(reply.status).unwrap_or_default();
    let header = |line: &str| {
        let (name, value) = line.split_once(':')?;
        Some((
            name.parse::<HeaderName>().ok()?,
            value.parse::<HeaderValue>().ok()?,
        ))
    };
    let headers = response.headers_mut();
    headers.extend(reply.headers.lines().filter_map(header));
    headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    headers.insert(CONTENT_SECURITY_POLICY, HeaderValue::from_static("sandbox"));
    response
}

pub fn no_reply() -> IngestResponse {
    let error = json!({ "error": { "code": "no_reply", "message": "the app gave no usable answer in time" } });
    json(StatusCode::BAD_GATEWAY, error.to_string())
}

/// Amazon SNS, like any client that follows RFC 7235, sends Basic credentials only once it has been asked for them.
pub fn ask_for_credentials(response: &mut IngestResponse) {
    response.headers_mut().insert(
        WWW_AUTHENTICATE,
        HeaderValue::from_static(r#"Basic realm="hookhold""#),
    );
}

/// This response is public, so it does not include the reason for being unready.
pub fn probe(good: bool) -> IngestResponse {
    if good {
        json(StatusCode::OK, json!({ "status": "ok" }).to_string())
    } else {
        refused(
            Protocol::Plain,
            &Refusal::with_detail(Code::Unavailable, "not ready; `hookhold status` says why"),
        )
    }
}

pub fn refused(protocol: Protocol, refusal: &Refusal) -> IngestResponse {
    let code = match (protocol, refusal.code) {
        // Senders that were written for AO retry only after a 500.
        (Protocol::Ao, Code::Unavailable | Code::RequestTimeout) => Code::InternalError,
        (_, code) => code,
    };
    let message = refusal.detail.as_deref().unwrap_or(code.default_message());
    let mut response = json(
        code.status(),
        json!({ "error": { "code": code.name(), "message": message } }).to_string(),
    );
    match refusal.code {
        Code::Unavailable => response
            .headers_mut()
            .insert(RETRY_AFTER, HeaderValue::from_static("2")),
        Code::MethodNotAllowed => response
            .headers_mut()
            .insert(ALLOW, HeaderValue::from_static("POST")),
        _ => None,
    };
    response
}
