//! Body decoding. The input is a line with the content type, a line with the content encoding, and the body.

use std::io::Write;

use bytes::Bytes;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue};
use serde_json::Value;

use super::sources::SOURCES;
use crate::json;
use crate::payload::{Body, Document, SearchText};
use crate::source::{Authentication, Parsed, Request};

pub fn check(input: &[u8]) {
    let mut parts = input.splitn(3, |&byte| byte == b'\n');
    let mut headers = HeaderMap::new();
    for name in [CONTENT_TYPE, CONTENT_ENCODING] {
        let line = parts.next().filter(|line| !line.is_empty());
        let value = line.and_then(|line| HeaderValue::from_bytes(line).ok());
        headers.extend(value.map(|value| (name, value)));
    }
    let header = |name| headers.get(name).and_then(|value| value.to_str().ok());
    let body = Body {
        bytes: parts.next().unwrap_or_default(),
        content_type: header(CONTENT_TYPE),
        content_encoding: header(CONTENT_ENCODING),
    };

    let decoded = body.decode();
    match &decoded {
        Ok(document) => its_strings_can_be_searched_for(body, document),
        Err(error) => assert!(!error.to_string().contains(char::is_control), "{error:?}"),
    }
    if body.content_encoding.is_none() {
        compression_changes_nothing(body, decoded);
    }
    json_is_read_unchanged(body.bytes);
    a_form_keeps_every_value(body.bytes);
    an_event_can_be_stored_and_forwarded(&headers, body.bytes);
}

fn strings(value: &Value) -> Vec<&str> {
    match value {
        Value::String(text) => vec![text],
        Value::Array(values) => values.iter().flat_map(strings).collect(),
        Value::Object(fields) => fields.values().flat_map(strings).collect(),
        _ => Vec::new(),
    }
}

fn its_strings_can_be_searched_for(body: Body, document: &Document) {
    assert!(!document.is_form || json::validate(&document.text).is_ok());
    let value = serde_json::from_str(&document.text).unwrap_or_default();
    for text in strings(&value).into_iter().take(2) {
        assert!(SearchText::new(text).is_in(body), "{text:?} is not found");
    }
}

fn compression_changes_nothing(body: Body, plain: Result<Document, crate::payload::Error>) {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::none());
    encoder.write_all(body.bytes).unwrap();
    let compressed = Body {
        bytes: &encoder.finish().unwrap(),
        content_encoding: Some("gzip"),
        ..body
    };
    assert_eq!(
        compressed.decode().map(|document| document.text),
        plain.map(|document| document.text)
    );
}

fn json_is_read_unchanged(bytes: &[u8]) {
    let text = json::text(bytes);
    if json::validate(&text).is_err() || !text.trim_start().starts_with(['{', '[']) {
        return;
    }
    let marked = format!("\u{feff}{text}");
    let utf16: Vec<u8> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [text.as_bytes(), &utf16] {
        let body = Body {
            bytes,
            content_type: Some("application/x-www-form-urlencoded"),
            content_encoding: None,
        };
        assert_eq!(body.decode().unwrap().text, text);
    }
}

/// The names may nest and collide in any way, and no value may be lost.
fn a_form_keeps_every_value(bytes: &[u8]) {
    let fields: Vec<_> = url::form_urlencoded::parse(bytes).collect();
    // serde_json, which this check uses to read the result, reserves some names for itself.
    if fields.iter().any(|(name, _)| name.contains("$serde_json")) {
        return;
    }
    let mut form = url::form_urlencoded::Serializer::new(String::new());
    let encoded = form.extend_pairs(&fields).finish();
    let body = Body {
        bytes: encoded.as_bytes(),
        content_type: Some("application/x-www-form-urlencoded"),
        content_encoding: None,
    };
    let object = match body.decode() {
        Ok(document) => document
            .outer_form
            .unwrap_or_else(|| serde_json::from_str(&document.text).unwrap()),
        Err(error) => {
            return assert!(
                matches!(error, crate::payload::Error::InvalidPayloadField(_)),
                "{error}"
            );
        }
    };
    let mut expected: Vec<_> = fields.iter().map(|(_, value)| &**value).collect();
    let mut found = strings(&object);
    expected.sort_unstable();
    found.sort_unstable();
    assert_eq!(found, expected);
}

/// PostgreSQL cannot store a NUL in text, and a webhook id is sent in a header.
fn an_event_can_be_stored_and_forwarded(headers: &HeaderMap, bytes: &[u8]) {
    let bytes = Bytes::copy_from_slice(bytes);
    let request = Request::new(headers, None, &bytes);
    for source in SOURCES.iter() {
        let Ok(Parsed::Events { events, .. }) = source.parse(&request, &Authentication::Trusted)
        else {
            continue;
        };
        for new in events {
            let event = &new.event;
            assert!(HeaderValue::from_str(&event.webhook_id).is_ok());
            assert!(!event.webhook_id.is_empty() && !event.event_type.contains('\0'));
        }
    }
}
