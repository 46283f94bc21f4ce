//! The events that one request of a bulk action reaches.

use std::ops::RangeInclusive;

use crate::model::{EventId, State};
use crate::ops::error::Result;
use crate::ops::handle::Ops;
use crate::ops::paging::parse_cursor;
use crate::ops::preview::Preview;
use crate::ops::requests::Selection;
use crate::store::{EventFilter, StateFilter};
use crate::time::Timestamp;

pub struct Scope {
    pub filter: EventFilter,
    pub within: RangeInclusive<EventId>,
    pub limit: usize,
    /// Deliveries that died after this time are left alone.
    pub died_by: Option<Timestamp>,
}

impl Ops {
    /// `now` is what the selection's durations count back from.
    pub(super) async fn scope(
        &self,
        selection: &Selection,
        preview: Option<&Preview>,
        now: Timestamp,
    ) -> Result<Scope> {
        let filter = self.known_filter(selection.checked_filter(now)?).await?;
        let cursor =
            parse_cursor(&selection.cursor)?.map(|[first, last]| EventId(first)..=EventId(last));
        let span = preview.map(|preview| preview.span.clone());
        let selects_dead = filter.state == Some(StateFilter::Delivery(State::Dead));
        Ok(Scope {
            within: cursor.or(span).unwrap_or(EventId::FIRST..=EventId::LAST),
            limit: selection.checked_limit()?,
            died_by: preview
                .filter(|_| selects_dead)
                .map(|preview| preview.died_by),
            filter,
        })
    }
}

/// Formats a range of events as the cursor of a bulk action.
pub fn format_range(range: &RangeInclusive<EventId>) -> String {
    format!("{}.{}", range.start(), range.end())
}
