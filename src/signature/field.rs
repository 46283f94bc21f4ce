//! Finds and replaces a value inside a header, such as the `v1=` entries of `t=1700000000,v1=5257a8…`.

use std::ops::Range;

use http::{HeaderMap, HeaderName, HeaderValue};

/// The entries of a header that start with a prefix. Entries are separated by commas, semicolons and spaces.
/// The prefix itself may contain one of those, as `v1,` does in Standard Webhooks.
#[derive(Clone, Debug)]
pub struct Field {
    pub header: HeaderName,
    pub prefix: String,
}

fn is_separator(byte: &u8) -> bool {
    matches!(byte, b',' | b';' | b' ' | b'\t')
}

impl Field {
    pub fn new(header: &'static str, prefix: &str) -> Self {
        Self {
            header: HeaderName::from_static(header),
            prefix: prefix.into(),
        }
    }

    /// The value of each entry, without the prefix. A repeated header counts as one list.
    pub(super) fn values<'a>(&self, headers: &'a HeaderMap) -> impl Iterator<Item = &'a [u8]> {
        let lines = headers
            .get_all(&self.header)
            .into_iter()
            .map(HeaderValue::as_bytes);
        lines.flat_map(|line| self.ranges(line).map(|range| &line[range]))
    }

    fn ranges(&self, line: &[u8]) -> impl Iterator<Item = Range<usize>> {
        let end_of_entry = |start: usize| {
            line[start..]
                .iter()
                .position(is_separator)
                .map_or(line.len(), |length| start + length)
        };
        let mut next = 0;
        std::iter::from_fn(move || {
            while next < line.len() {
                let matches = line[next..].starts_with(self.prefix.as_bytes());
                let start = if matches {
                    next + self.prefix.len()
                } else {
                    next
                };
                let end = end_of_entry(start);
                next = end + 1;
                if matches && start < end {
                    return Some(start..end);
                }
            }
            None
        })
    }

    /// Replaces the entries that `is_old` selects with one entry for each of `values`, or appends the new
    /// entries if it selects none. The order, the separators and all other entries are kept, because the
    /// receiver's parser is known to accept only the layout that the sender used.
    pub(super) fn replace(
        &self,
        headers: &mut HeaderMap,
        is_old: impl Fn(&[u8]) -> bool,
        values: &[String],
        default_separator: &str,
    ) {
        let lines: Vec<_> = headers
            .get_all(&self.header)
            .iter()
            .map(HeaderValue::as_bytes)
            .collect();
        let line = lines.join(default_separator.as_bytes());
        let old: Vec<_> = self
            .ranges(&line)
            .filter(|range| is_old(&line[range.clone()]))
            .collect();
        let mut values = values.iter();
        let mut new = Vec::with_capacity(line.len() + 64);
        let mut copied = 0;
        for range in old {
            let before = &line[copied..range.start];
            match values.next() {
                Some(value) => new.extend([before, value.as_bytes()].concat()),
                None => {
                    let before = &before[..before.len() - self.prefix.len()];
                    let kept = before
                        .iter()
                        .rposition(|byte| !is_separator(byte))
                        .map_or(0, |last| last + 1);
                    new.extend(&before[..kept]);
                }
            }
            copied = range.end;
        }
        new.extend(&line[copied..]);
        for value in values {
            if !new.is_empty() {
                new.extend(default_separator.as_bytes());
            }
            new.extend(self.prefix.as_bytes());
            new.extend(value.as_bytes());
        }
        if let Ok(value) = HeaderValue::try_from(new) {
            headers.insert(&self.header, value);
        }
    }
}
