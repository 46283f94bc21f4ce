//! Formats an event body for display, as JSON, text or a hex dump.
//!
//! JSON is indented token by token and never parsed into values, so that numbers, escapes, key order and
//! repeated keys appear as they were sent.

use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use super::{format, prose};
use crate::json;

/// A larger body is not validated. It is treated as JSON if it starts like JSON.
const MAX_VALIDATED_BYTES: usize = 1 << 20;
/// Deeper levels get no more indentation, so that extreme nesting cannot inflate the page.
const MAX_INDENT_DEPTH: usize = 20;
const MAX_BINARY_BYTES: usize = 1024;

pub struct FormattedBody {
    pub format: &'static str,
    pub segments: Vec<Segment>,
    /// Whether the end of the body was omitted.
    pub truncated: bool,
}

/// A run of text with one CSS class.
pub struct Segment {
    pub class: Option<&'static str>,
    pub text: String,
    pub right_to_left: bool,
}

/// How the strings of a JSON body are shown.
#[derive(Clone, Copy)]
enum Strings {
    AsSent,
    /// Escapes are replaced by the characters that they stand for.
    Decoded,
}

impl Segment {
    fn plain(text: String) -> Self {
        Self {
            class: None,
            text,
            right_to_left: false,
        }
    }
}

impl FormattedBody {
    /// Produces at most about `max_len` bytes of text, however large the body is.
    pub fn new(body: &[u8], max_len: usize) -> Self {
        match str::from_utf8(body) {
            Ok(text) if is_json(text) => Self::json(text, max_len, Strings::AsSent),
            Ok(text) if !text.contains('\0') => {
                let shown = &text[..text.floor_char_boundary(max_len)];
                let segments = vec![Segment::plain(format::with_escapes(shown))];
                Self {
                    format: "text",
                    segments,
                    truncated: shown.len() < text.len(),
                }
            }
            _ => Self::binary(body),
        }
    }

    /// Formats JSON for reading, and not for checking what was sent.
    pub fn readable(json: &RawValue, max_len: usize) -> Self {
        Self::json(json.get(), max_len, Strings::Decoded)
    }

    /// Whether the body is too long to be shown unfolded among other things.
    pub fn is_long(&self) -> bool {
        let lines: usize = self
            .segments
            .iter()
            .map(|segment| segment.text.matches('\n').count())
            .sum();
        self.truncated || lines > prose::UNFOLDED_LINES
    }

    fn json(text: &str, max_len: usize, strings: Strings) -> Self {
        let mut body = Self {
            format: "JSON",
            segments: Vec::new(),
            truncated: false,
        };
        let mut rest = text.trim();
        let mut depth = 0_usize;
        let mut remaining = max_len;
        let new_line = |depth: usize| format!("\n{}", "  ".repeat(depth.min(MAX_INDENT_DEPTH)));
        while !rest.is_empty() && !body.truncated {
            let (token, after) = rest.split_at(token_length(rest));
            rest = after.trim_start();
            let segment = match token {
                "{" | "[" if rest.starts_with(['}', ']']) => {
                    let (close, after) = rest.split_at(1);
                    rest = after.trim_start();
                    Segment::plain(format!("{token}{close}"))
                }
                "{" | "[" => {
                    depth += 1;
                    Segment::plain(format!("{token}{}", new_line(depth)))
                }
                "}" | "]" => {
                    depth = depth.saturating_sub(1);
                    Segment::plain(new_line(depth) + token)
                }
                "," => Segment::plain(format!(",{}", new_line(depth))),
                ":" => Segment::plain(": ".into()),
                _ => {
                    let decoded = match strings {
                        Strings::AsSent => None,
                        Strings::Decoded => json::string(serde_json::from_str(token).ok())
                            .map(|text| format!("\"{text}\"")),
                    };
                    let token = decoded.as_deref().unwrap_or(token);
                    let class = token_class(token, rest.starts_with(':'));
                    let shown = &token[..token.floor_char_boundary(remaining)];
                    body.truncated = shown.len() < token.len();
                    Segment {
                        class: Some(class),
                        right_to_left: !shown.is_ascii() && prose::direction(shown) == Some("rtl"),
                        text: match strings {
                            Strings::AsSent => format::with_escapes(shown),
                            Strings::Decoded => prose::readable(shown),
                        },
                    }
                }
            };
            remaining = remaining.saturating_sub(segment.text.len());
            body.truncated |= remaining == 0 && !rest.is_empty();
            body.segments.push(segment);
        }
        body
    }

    fn binary(body: &[u8]) -> Self {
        let rows = body.chunks(16).take(MAX_BINARY_BYTES / 16).map(|row| {
            let hex = row
                .iter()
                .map(|byte| format!("{byte:02x}"))
                .collect::<Vec<_>>()
                .join(" ");
            let ascii = row.iter().map(|&byte| {
                if byte.is_ascii_graphic() {
                    char::from(byte)
                } else {
                    '.'
                }
            });
            Segment::plain(format!("{hex:47}  {}\n", ascii.collect::<String>()))
        });
        Self {
            format: "binary",
            segments: rows.collect(),
            truncated: body.len() > MAX_BINARY_BYTES,
        }
    }
}

/// A decoded string of several lines is shown as a block, so that its lines cannot pass for other fields.
fn token_class(token: &str, is_key: bool) -> &'static str {
    match (is_key, token.contains(['\n', '\r'])) {
        _ if !token.starts_with('"') => "literal",
        (true, true) => "key lines",
        (true, false) => "key",
        (false, true) => "string lines",
        (false, false) => "string",
    }
}

fn is_json(text: &str) -> bool {
    text.trim_start().starts_with(['{', '['])
        && (text.len() > MAX_VALIDATED_BYTES || serde_json::from_str::<IgnoredAny>(text).is_ok())
}

/// The length in bytes of the first token. Even in invalid JSON it is not zero, and ends on a character
/// boundary.
fn token_length(json: &str) -> usize {
    let is_punctuation = |c| matches!(c, '{' | '}' | '[' | ']' | ',' | ':');
    if json.starts_with(is_punctuation) {
        return 1;
    }
    let Some(inside) = json.strip_prefix('"') else {
        return json
            .find(is_punctuation)
            .map_or(json, |end| json[..end].trim_end())
            .len();
    };
    let mut escaped = false;
    let closing = inside.bytes().position(|byte| {
        let closes = byte == b'"' && !escaped;
        escaped = byte == b'\\' && !escaped;
        closes
    });
    closing.map_or(json.len(), |at| at + 2)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn text(body: &FormattedBody) -> String {
        body.segments.iter().map(|segment| &*segment.text).collect()
    }

    #[test]
    fn json_is_indented_and_otherwise_unchanged() {
        let sent = br#"{"z":1e999 , "a":[ ],"z":[0.10,"\\\",{\ud800"]}"#;
        let shown = "{\n  \"z\": 1e999,\n  \"a\": [],\n  \"z\": [\n    0.10,\n    \"\\\\\\\",{\\ud800\"\n  ]\n}";
        assert_eq!(text(&FormattedBody::new(sent, 1000)), shown);
    }

    #[test]
    fn a_decoded_string_of_several_lines_is_set_apart() {
        let input = serde_json::from_str(r#"{"a":"x\",\n  \"b\": \"y","c":"z"}"#).unwrap();
        let segments = FormattedBody::readable(input, 1000).segments;
        let classes: Vec<_> = segments
            .iter()
            .filter_map(|segment| segment.class)
            .collect();
        assert_eq!(classes, ["key", "string lines", "key", "string"]);
    }

    #[test]
    fn deep_nesting_is_truncated() {
        let body = FormattedBody::new(
            ("[".repeat(100_000) + &"]".repeat(100_000)).as_bytes(),
            1000,
        );
        assert!(body.format == "JSON" && body.truncated && text(&body).len() < 1100);
    }

    proptest! {
        /// A body that is too large to validate reaches the formatter even if it is not JSON.
        #[test]
        fn any_text_is_formatted_within_the_bound(sent in r#"[\[\]{},:"\\ é1\u{a0}]{0,200}"#, max_len in 0..300_usize) {
            prop_assert!(text(&FormattedBody::json(&sent, max_len, Strings::AsSent)).len() <= max_len + 2 * MAX_INDENT_DEPTH + 2);
        }
    }
}
