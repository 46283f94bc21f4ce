//! Lists and finds events, with their deliveries.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;

use super::by_columns::{self, Direction, EventFilter, Found};
use super::by_content::search;
use crate::model::{EventId, StoredEvent};
use crate::omnara::webhook::{ready_key, series_key};
use crate::store::admin::handle::Admin;
use crate::store::error::Result;
use crate::store::tables::events::{self, EventRecord, History};

impl Admin {
    /// Finds matching events, until it has `limit` or has searched for `time`. It searches at least one window, so that going
    /// on from the rest always makes progress.
    ///
    /// No event can appear later with a lower id than one that has been found, so an id is a safe cursor.
    pub async fn page(
        &self,
        filter: &Arc<EventFilter>,
        within: RangeInclusive<EventId>,
        direction: Direction,
        limit: usize,
        time: Duration,
    ) -> Result<Found> {
        let deadline = self.backend.clock.uptime() + time;
        let last = self.backend.watermark().await?.min(*within.end());
        let mut found = Found::new(Vec::new(), Some(*within.start()..=last));
        while let Some(within) = found.rest.take_if(|_| found.events.len() <= limit) {
            let wanted = limit + 1 - found.events.len();
            let step = search(&self.backend, filter, within, direction, wanted).await?;
            found.events.extend(step.events);
            found.rest = step.rest;
            if self.backend.clock.uptime() >= deadline {
                break;
            }
        }
        found.truncate(limit, direction);
        Ok(found)
    }

    /// The events that have this webhook id, from any source, oldest first.
    pub async fn events_with_webhook_id(&self, id: String) -> Result<Vec<EventRecord>> {
        let resolve = self
            .backend
            .read_in_background([id], |sql, ids| by_columns::resolve_all(sql, ids).boxed());
        self.records(resolve.await?, History::None).await
    }

    /// Finds an event by its public id or a webhook id. If several have that webhook id, returns the newest.
    /// For the id of a tool call, it returns the update that made the call ready, or else its first update.
    pub async fn event(&self, id: String) -> Result<Option<EventRecord>> {
        let resolve = self.backend.read_in_background([id], |sql, ids @ [id]| {
            async move {
                let mut found = by_columns::resolve_all(sql, ids).await?.pop();
                for key in [ready_key(id), series_key(id)] {
                    if found.is_none() && !id.contains('\0') {
                        found = by_columns::with_key(sql, &key).await?;
                    }
                }
                Ok(found)
            }
            .boxed()
        });
        let found: Vec<_> = resolve.await?.into_iter().collect();
        Ok(self.records(found, History::All).await?.pop())
    }

    /// Those of these events that are still stored, without their attempts.
    pub async fn events_by_id(&self, ids: Vec<EventId>) -> Result<Vec<EventRecord>> {
        self.records(ids, History::None).await
    }

    pub(in crate::store::admin) async fn records(
        &self,
        ids: Vec<EventId>,
        history: History,
    ) -> Result<Vec<EventRecord>> {
        let read = self
            .backend
            .read_in_background((ids, history), |sql, (ids, history)| {
                events::records(sql, ids, *history).boxed()
            });
        read.await
    }

    pub async fn stored_event(&self, id: EventId) -> Result<Option<StoredEvent>> {
        let read = self
            .backend
            .read_in_background([id], |sql, ids| events::stored(sql, ids).boxed());
        Ok(read.await?.remove(&id))
    }

    /// Those of these events that are still stored, with the last attempt of each delivery.
    pub async fn listed_events(&self, ids: Vec<EventId>) -> Result<Vec<EventRecord>> {
        self.records(ids, History::Latest).await
    }
}
