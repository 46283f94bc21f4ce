//! Erases all the events that match a filter, oldest first, and then clears their old bytes from SQLite's files.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;

use super::content;
use crate::model::{EventId, count_within};
use crate::route::Router;
use crate::store::admin::handle::Admin;
use crate::store::admin::search::by_columns::{Direction, EventFilter};
use crate::store::admin::search::by_content::search;
use crate::store::backend::Backend;
use crate::store::error::Result;
use crate::store::sqlite::Scrub;
use crate::store::tables::events::{self, BULK_BYTES, History};

const BATCH: usize = 200;
/// How long another reader may keep the write-ahead log from being emptied.
const LOG_WAIT: Duration = Duration::from_secs(5);
const LOG_POLL: Duration = Duration::from_millis(25);

pub struct EraseRequest {
    pub filter: EventFilter,
    pub router: Router,
    pub within: RangeInclusive<EventId>,
    pub limit: usize,
    pub dry_run: bool,
}

#[derive(Debug, Default)]
pub struct Erased {
    pub events: usize,
    /// The pending and dead deliveries that were canceled.
    pub deliveries: usize,
    pub span: Option<RangeInclusive<EventId>>,
    pub rest: Option<RangeInclusive<EventId>>,
}

pub async fn erase(backend: &Backend, request: EraseRequest) -> Result<Erased> {
    let filter = Arc::new(EventFilter {
        skip_erased: true,
        ..request.filter
    });
    let mut result = Erased {
        rest: Some(request.within),
        ..Erased::default()
    };
    while let Some(within) = result
        .rest
        .clone()
        .filter(|_| result.events < request.limit)
    {
        let limit = BATCH.min(request.limit - result.events);
        let mut found = search(backend, &filter, within, Direction::OldestFirst, limit).await?;
        let read = backend.read_in_background(found.events.clone(), |sql, ids| {
            events::records(sql, ids, History::None).boxed()
        });
        let mut records = read.await?;
        records.truncate(count_within(
            BULK_BYTES,
            records.iter().map(|event| event.size),
        ));
        if let Some(last) = records.last() {
            found.truncate(
                found.events.partition_point(|&id| id <= last.id),
                Direction::OldestFirst,
            );
            let first = result
                .span
                .as_ref()
                .map_or(records[0].id, |span| *span.start());
            result.span = Some(first..=last.id);
            let counts = if request.dry_run {
                content::count(&records)
            } else {
                backend
                    .write(
                        (found.events, request.router.clone()),
                        |txn, (ids, router)| content::erase(txn, ids, router).boxed(),
                    )
                    .await?
            };
            result.events += counts.events;
            result.deliveries += counts.deliveries;
        }
        result.rest = found.rest;
    }
    Ok(result)
}

/// Whether the erased bytes are still in the store's files.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scrubbed {
    Gone,
    /// Another reader keeps them in the write-ahead log for now.
    HeldByReader,
    /// Litestream never lets the log be emptied, and has a copy of its own.
    HeldByLitestream,
}

pub async fn scrub(backend: &Backend) -> Result<Scrubbed> {
    let Some(database) = backend.sqlite() else {
        return Ok(Scrubbed::Gone);
    };
    let mut step = Scrub::Rebuild;
    let mut deadline = backend.clock.uptime() + LOG_WAIT;
    while let Some(next) = database.scrub(step).await? {
        step = next;
        if step != Scrub::EmptyLog {
            deadline = backend.clock.uptime() + LOG_WAIT;
        } else if database.has_litestream() {
            break;
        } else if backend.clock.uptime() >= deadline {
            return Ok(Scrubbed::HeldByReader);
        }
        backend.clock.sleep(LOG_POLL).await;
    }
    Ok(if database.has_litestream() {
        Scrubbed::HeldByLitestream
    } else {
        Scrubbed::Gone
    })
}

impl Admin {
    /// Removes the content of the matching events, and cancels their open deliveries.
    pub async fn erase(&self, request: EraseRequest) -> Result<Erased> {
        erase(&self.backend, request).await
    }

    /// Clears what was erased out of SQLite's files.
    pub async fn scrub(&self) -> Result<Scrubbed> {
        scrub(&self.backend).await
    }
}
