//! Erases the content of events.

use super::scope::{Scope, format_range};
use crate::ingest::RefusedSearch;
use crate::ops::access::Caller;
use crate::ops::audit_log::{Counts, Intent};
use crate::ops::error::{Error, Result};
use crate::ops::handle::Ops;
use crate::ops::requests::Selection;
use crate::ops::views::Matched;
use crate::payload::SearchText;
use crate::store::{EraseRequest, EventFilter, Scrubbed};

const WITHHELD: &str = "(withheld)";
const LOG_IS_HELD: &str = "the events are erased, but their old bytes are still in the write-ahead log, because another \
                           program is reading the database: close it, and the relay then empties the log";

impl Ops {
    pub(super) async fn erase(
        &self,
        caller: &Caller,
        selection: &Selection,
        scope: Scope,
    ) -> Result<Matched> {
        if selection.is_unrestricted() && !selection.dry_run {
            return Err(Error::invalid(
                "erasing cannot be undone, so it needs ids, a filter, or the `preview` of a dry run",
            ));
        }
        let request = EraseRequest {
            filter: scope.filter,
            router: self.ingest.settings().router.clone(),
            within: scope.within,
            limit: scope.limit,
            dry_run: selection.dry_run,
        };
        let refused = refused_search(selection, &request.filter);
        let Selection {
            dry_run,
            more_follows,
            ..
        } = *selection;
        let content = request.filter.content.clone();
        let store = self.store.clone();
        let ingest = self.ingest.clone();
        let erase = async move {
            let erased = store.admin.erase(request).await?;
            let is_last = !dry_run && (!more_follows || erased.rest.is_none());
            let refused_requests = match refused.filter(|_| dry_run || is_last) {
                Some(search) => {
                    Some(ingest.erase_refused(search, dry_run).await?).filter(|&count| count > 0)
                }
                None => None,
            };
            let scrubbed = if is_last {
                store.admin.scrub().await?
            } else {
                Scrubbed::Gone
            };
            Ok(Matched {
                matched: erased.events,
                deliveries: erased.deliveries,
                events: erased.span,
                next_cursor: erased.rest.as_ref().map(format_range),
                refused_requests,
                where_error: content.failure(),
                in_litestream: scrubbed == Scrubbed::HeldByLitestream,
                warning: (scrubbed == Scrubbed::HeldByReader).then(|| LOG_IS_HELD.into()),
                ..Matched::default()
            })
        };
        // The text that selects the events is often the very text that must go.
        let recorded = Selection {
            contains: selection.contains.as_ref().map(|_| WITHHELD.into()),
            expression: selection.expression.as_ref().map(|_| WITHHELD.into()),
            ..selection.clone()
        };
        let intent = Intent::new(&caller.name, "erase", recorded);
        self.audit_log
            .run(intent, erase, |erased| Counts::of(erased.matched))
            .await
    }
}

/// A refused request has only a source, a time and a body, so no other filter can select one.
fn refused_search(selection: &Selection, filter: &EventFilter) -> Option<RefusedSearch> {
    let others = Selection {
        contains: None,
        source: None,
        since: None,
        until: None,
        cursor: None,
        preview: None,
        ..selection.clone()
    };
    let text = selection
        .contains
        .as_deref()
        .filter(|_| others.is_unrestricted())?;
    Some(RefusedSearch {
        text: SearchText::new(text),
        source: filter.source.clone(),
        since: filter.since,
        until: filter.until,
    })
}
