//! Validates an `http` target's `batch` table.

use super::file;
use crate::error::Error;
use crate::settings::reader::{Reader, duration};
use crate::targets::BatchLimit;

/// A lane keeps no more than this in memory, so a batch cannot be larger.
const MAX_EVENTS: usize = 1000;
const MAX_BYTES: u64 = 4 << 20;

pub fn limit(reader: &Reader, table: &file::Batch) -> Result<BatchLimit, Error> {
    if let Some(zero) = table.max_events.filter(|it| **it == 0) {
        return Err(reader.error_at(&zero, "max_events must be at least 1"));
    }
    if let Some(zero) = table.max_bytes.filter(|it| it.0 == 0) {
        return Err(reader.error_at(&zero, "max_bytes must be more than zero"));
    }
    let count = table.max_events.map_or(500, |it| *it);
    let bytes = table.max_bytes.map_or(1 << 20, |it| it.0);
    if count > MAX_EVENTS || bytes > MAX_BYTES {
        reader.note(
            "A batch has at most 1,000 events and 4 MiB, even where `batch` allows more.".into(),
        );
    }
    Ok(BatchLimit {
        count: count.min(MAX_EVENTS),
        bytes: bytes.min(MAX_BYTES) as usize,
        max_wait: Some(duration(&table.max_wait, 1)),
    })
}
