//! The rules of the `ao.webhook.v1` envelope, which the relay both reads and writes.

use crate::time::Timestamp;

/// The name of the source kind and of the target kind.
pub const KIND: &str = "ao";
pub const SCHEMA: &str = "ao.webhook.v1";
pub const MAX_BODY: usize = 1 << 20;
pub const MAX_RECORDS: usize = 500;

const OPENING: &str = r#"{"schema":"ao.webhook.v1","records":["#;
const CLOSING: &str = "]}";
/// The space that one request has for records and the commas between them.
pub const MAX_RECORD_BYTES: usize = MAX_BODY - OPENING.len() - CLOSING.len();

pub fn envelope<'a>(records: impl IntoIterator<Item = &'a str>) -> String {
    [
        OPENING,
        &records.into_iter().collect::<Vec<_>>().join(","),
        CLOSING,
    ]
    .concat()
}

/// Returns the records of an envelope that [`envelope`] made.
pub fn unwrapped(envelope: &str) -> Option<&str> {
    envelope.strip_prefix(OPENING)?.strip_suffix(CLOSING)
}

pub fn is_kind_character(c: char) -> bool {
    matches!(c, 'a'..='z' | '0'..='9' | '_' | '-')
}

pub fn is_kind(kind: &str) -> bool {
    let part = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_lowercase()) && part.chars().all(is_kind_character)
    };
    kind.split_once([':', '.'])
        .is_some_and(|(namespace, name)| part(namespace) && part(name) && name.len() >= 2)
}

/// Accepts only RFC 3339. The shape is checked here because jiff also parses ISO 8601's shorter forms.
pub fn is_time(text: &str) -> bool {
    let shape: String = text
        .chars()
        .map(|c| {
            if c.is_ascii_digit() {
                '0'
            } else {
                c.to_ascii_uppercase()
            }
        })
        .collect();
    let Some(rest) = shape.strip_prefix("0000-00-00T00:00:00") else {
        return false;
    };
    let zone = rest
        .strip_prefix(".0")
        .map_or(rest, |fraction| fraction.trim_start_matches('0'));
    let offset = matches!(zone, "+00:00" | "-00:00") && text.get(text.len() - 5..) < Some("24");
    (zone == "Z" || offset) && Timestamp::parse_rfc3339(text).is_some()
}
