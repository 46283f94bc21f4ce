//! Formats text for logs, terminals and pages.
//!
//! Senders and targets control much of the text that the relay stores and shows. It is sanitized here, so
//! that it cannot forge a log line or control a terminal.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::error::Error;

/// Whether this is a control character, a line separator or a bidirectional override. A terminal or a browser
/// acts on these instead of displaying them.
pub fn is_unprintable(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Sanitizes `text` into one printable line of at most `max_chars` characters. Truncated text ends in an
/// ellipsis.
pub fn line(text: &str, max_chars: usize) -> String {
    let sanitize = |c: char| match c {
        '\n' | '\r' | '\t' => ' ',
        c if is_unprintable(c) => char::REPLACEMENT_CHARACTER,
        c => c,
    };
    let mut chars = text.chars();
    let mut line = String::with_capacity(text.len().min(max_chars));
    line.extend(chars.by_ref().take(max_chars).map(sanitize));
    if chars.next().is_some() {
        line.pop();
        line.push('…');
    }
    line
}

/// As [`line`], but it keeps line breaks, removes the codes that colour text in a terminal, and is [`abridged`].
pub fn lines(text: &str, max_chars: usize) -> String {
    let plain = console::strip_ansi_codes(text);
    let lines: Vec<_> = abridged(&plain, max_chars)
        .lines()
        .map(|row| line(row, usize::MAX))
        .collect();
    lines.join("\n")
}

/// Shortens text to `max_chars` characters by leaving out its middle, because a traceback or a log has its error at the end.
pub fn abridged(text: &str, max_chars: usize) -> Cow<'_, str> {
    if text.chars().nth(max_chars).is_none() {
        return text.into();
    }
    let half = max_chars.saturating_sub(1) / 2;
    let start_ends = text.char_indices().nth(half).map_or(0, |(at, _)| at);
    let end_starts = text
        .char_indices()
        .rev()
        .take(half)
        .last()
        .map_or(text.len(), |(at, _)| at);
    [&text[..start_ends], "…", &text[end_starts..]]
        .concat()
        .into()
}

/// Joins an error and its chain of sources into one message, because a library's most useful detail is often
/// in the innermost source.
pub fn causes(error: &dyn Error) -> String {
    let mut message = error.to_string();
    for cause in std::iter::successors(error.source(), |&cause| cause.source()) {
        let cause = cause.to_string();
        if !message.contains(&cause) {
            message = format!("{message}: {cause}");
        }
    }
    message
}

/// The bytes as text, with these secrets hidden. A short value such as `1` or `prod` stays, since hiding it would
/// garble ordinary words.
pub fn redact(bytes: &[u8], secrets: &[impl AsRef<str>]) -> String {
    const SHORTEST_SECRET: usize = 5;
    let secrets = secrets.iter().map(AsRef::as_ref);
    let secrets = secrets.filter(|secret| secret.len() >= SHORTEST_SECRET && !bytes.is_empty());
    secrets.fold(
        String::from_utf8_lossy(bytes).into_owned(),
        |text, secret| text.replace(secret, "[hidden]"),
    )
}

/// Gives each header once. The values of a repeated one are joined with commas, as HTTP allows.
pub fn join_headers<'a, V: Into<Cow<'a, str>>>(
    headers: impl IntoIterator<Item = (&'a str, V)>,
) -> BTreeMap<&'a str, Cow<'a, str>> {
    let mut joined = BTreeMap::<_, Cow<str>>::new();
    for (name, value) in headers {
        match joined.entry(name) {
            Entry::Vacant(entry) => _ = entry.insert(value.into()),
            Entry::Occupied(entry) => entry.into_mut().to_mut().extend([", ", &value.into()]),
        }
    }
    joined
}

/// Formats a count with its noun, such as `1 event` or `2 events`.
pub fn counted(count: impl ToString, noun: &str) -> String {
    let count = count.to_string();
    format!("{count} {noun}{}", if count == "1" { "" } else { "s" })
}

/// Reads hexadecimal digits. Unlike `from_str_radix`, it takes no sign.
pub fn parse_hex(digits: &str) -> Option<i64> {
    let is_unsigned = !digits.starts_with(['+', '-']);
    i64::from_str_radix(digits, 16).ok().filter(|_| is_unsigned)
}

/// Displays each of these enums as the name that its variants have in JSON.
macro_rules! display_as_serialized {
    ($($name:ident),*) => {$(
        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                serde::Serialize::serialize(self, f)
            }
        }
    )*};
}
pub(crate) use display_as_serialized;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn abridged_text_keeps_both_ends() {
        assert_eq!(
            [9, 8, 5, 0].map(|most| abridged("äbcdefghï", most)),
            ["äbcdefghï", "äbc…ghï", "äb…hï", "…"]
        );
    }
}
