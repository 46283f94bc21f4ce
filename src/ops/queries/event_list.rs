//! Reads a page of events for a person, in either direction and with a total, within a time limit.
//!
//! A filter that few events match may have to search the whole store. When the time is up, the page has what
//! was found so far, and says where to go on from.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::events::event_view;
use crate::model::EventId;
use crate::ops::error::Result;
use crate::ops::handle::Ops;
use crate::ops::paging::{page_size, parse_cursor};
use crate::ops::requests::EventQuery;
use crate::ops::views::{Event, Status};
use crate::store::{Direction, EventFilter, Found};

/// Where no counter gives the total, no more events than this are counted.
const MAX_COUNTED: usize = 10_000;

#[derive(Default)]
pub struct EventList {
    /// Newest first.
    pub events: Vec<Event>,
    /// The `after` of the page before this one.
    pub newer: Option<EventId>,
    /// The `cursor` of the page after this one.
    pub older: Option<EventId>,
    /// The time was up before the page was full.
    pub unfinished: bool,
    pub total: Total,
    pub where_error: Option<String>,
}

/// How many events match, on all pages together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Total {
    Exactly(usize),
    AtLeast(usize),
    #[default]
    Unknown,
}

impl Ops {
    /// With `after`, the page has the events that directly follow that one.
    pub async fn event_list(
        &self,
        query: &EventQuery,
        status: &Status,
        time_limit: Duration,
    ) -> Result<EventList> {
        let filter = Arc::new(
            self.known_filter(query.filter(self.clock.timestamp())?)
                .await?,
        );
        let size = page_size(query.limit)?;
        let deadline = Instant::now() + time_limit;
        let after = parse_cursor(&query.after)?.map(|[id]| EventId(id));
        let before = parse_cursor(&query.cursor)?.map(|[id]| EventId(id));

        let newer_page = match after {
            Some(after) => self.page_after(&filter, after, size, deadline).await?,
            None => None,
        };
        let mut list = match newer_page {
            Some(list) => list,
            None => self.page_before(&filter, before, size, deadline).await?,
        };
        list.total = if list.newer.is_none() && list.older.is_none() {
            Total::Exactly(list.events.len())
        } else if let Some(total) = total_from_counters(query, status) {
            Total::Exactly(total.try_into().unwrap_or(0))
        } else if list.unfinished {
            Total::Unknown
        } else {
            self.count(&filter, Instant::now() + time_limit / 4).await?
        };
        list.where_error = filter.content.failure();
        Ok(list)
    }

    async fn page_before(
        &self,
        filter: &Arc<EventFilter>,
        before: Option<EventId>,
        size: usize,
        deadline: Instant,
    ) -> Result<EventList> {
        let last = before.map_or(EventId::LAST, EventId::previous);
        let search = self.search_until(
            filter,
            EventId::FIRST..=last,
            Direction::NewestFirst,
            size + 1,
            deadline,
        );
        let Found {
            mut events, rest, ..
        } = search.await?;
        let is_full = events.len() > size;
        events.truncate(size);
        Ok(EventList {
            newer: before.map(|_| last),
            unfinished: !is_full && rest.is_some(),
            older: match is_full {
                true => events.last().copied(),
                false => rest.map(|rest| rest.end().next()),
            },
            events: self.views(events).await?,
            ..EventList::default()
        })
    }

    /// Returns `None` if no more than a page of events is newer, since the first page then shows them all.
    async fn page_after(
        &self,
        filter: &Arc<EventFilter>,
        after: EventId,
        size: usize,
        deadline: Instant,
    ) -> Result<Option<EventList>> {
        let search = self.search_until(
            filter,
            after.next()..=EventId::LAST,
            Direction::OldestFirst,
            size + 1,
            deadline,
        );
        let Found {
            mut events, rest, ..
        } = search.await?;
        let is_full = events.len() > size;
        events.truncate(size);
        events.reverse();
        let newer = match is_full {
            true => events.first().copied(),
            false => rest.map(|rest| rest.start().previous()),
        };
        if newer.is_none() {
            return Ok(None);
        }
        Ok(Some(EventList {
            newer,
            older: Some(after.next()),
            unfinished: !is_full,
            events: self.views(events).await?,
            ..EventList::default()
        }))
    }

    async fn count(&self, filter: &Arc<EventFilter>, deadline: Instant) -> Result<Total> {
        let all = EventId::FIRST..=EventId::LAST;
        let found = self
            .search_until(filter, all, Direction::NewestFirst, MAX_COUNTED, deadline)
            .await?;
        Ok(match (found.events.len(), found.rest) {
            (count, None) => Total::Exactly(count),
            (0, Some(_)) => Total::Unknown,
            (count, Some(_)) => Total::AtLeast(count),
        })
    }

    /// It searches at least one window, so that going on from `rest` always makes progress.
    async fn search_until(
        &self,
        filter: &Arc<EventFilter>,
        mut within: RangeInclusive<EventId>,
        direction: Direction,
        limit: usize,
        deadline: Instant,
    ) -> Result<Found> {
        let mut events = Vec::new();
        loop {
            let found = self
                .store
                .admin
                .search_window(filter.clone(), within, direction, limit - events.len())
                .await?;
            events.extend(found.events);
            match found.rest {
                Some(rest) if events.len() < limit && Instant::now() < deadline => within = rest,
                rest => return Ok(Found::new(events, rest)),
            }
        }
    }

    async fn views(&self, ids: Vec<EventId>) -> Result<Vec<Event>> {
        let records = self.store.admin.listed_events(ids).await?;
        Ok(records.into_iter().map(event_view).collect())
    }
}

/// The total, if the store keeps a counter for exactly these filters.
fn total_from_counters(query: &EventQuery, status: &Status) -> Option<i64> {
    let mut filters: BTreeMap<String, String> =
        serde_urlencoded::from_str(&serde_urlencoded::to_string(query).ok()?).ok()?;
    let [source, target, state, ..] =
        ["source", "target", "state", "limit", "cursor", "after"].map(|name| filters.remove(name));
    if !filters.is_empty() {
        return None;
    }
    let is_chosen =
        |chosen: &Option<String>, name: &String| chosen.as_ref().is_none_or(|it| it == name);
    let sources = status
        .sources
        .iter()
        .filter(|(name, _)| is_chosen(&source, name));
    match (&target, state.as_deref()) {
        (None, None) => return Some(sources.map(|(_, it)| it.stored).sum()),
        (None, Some("unrouted")) => return Some(sources.map(|(_, it)| it.unrouted).sum()),
        (None, Some("duplicate")) => {
            return Some(sources.map(|(_, source)| source.kept_duplicates).sum());
        }
        _ if source.is_some() => return None,
        _ => {}
    }
    let targets = status
        .targets
        .iter()
        .filter(|(name, _)| is_chosen(&target, name));
    let counts = targets.map(|(_, it)| match state.as_deref() {
        None => it.pending + it.delivered + it.dead + it.canceled,
        Some("pending") => it.pending,
        Some("delivered") => it.delivered,
        Some("dead") => it.dead,
        Some("canceled") => it.canceled,
        Some(_) => 0,
    });
    // The counts of two targets cannot be added, because one event may be in both.
    match Vec::from_iter(counts.filter(|&count| count > 0))[..] {
        [] => Some(0),
        [count] => Some(count),
        _ => None,
    }
}
