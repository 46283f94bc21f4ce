//! Validates the `limit` and `cursor` parameters that every list takes.

use super::error::{Error, Result};

pub fn page_size(limit: Option<usize>) -> Result<usize> {
    match limit {
        Some(0) => Err(Error::invalid("limit must be at least 1")),
        limit => Ok(limit.unwrap_or(50).min(1000)),
    }
}

/// Parses a cursor, which is `N` non-negative integers joined by dots.
pub fn parse_cursor<const N: usize>(text: &Option<String>) -> Result<Option<[i64; N]>> {
    let numbers = |text: &str| {
        text.split('.')
            .map(|part| part.parse().ok().filter(|&number| number >= 0))
            .collect::<Option<Vec<_>>>()?
            .try_into()
            .ok()
    };
    Some(text.as_deref().unwrap_or_default().trim())
        .filter(|text| !text.is_empty())
        .map(|text| {
            numbers(text).ok_or_else(|| Error::invalid("the cursor is not valid for this list: use the `next_cursor` of an earlier page"))
        })
        .transpose()
}
