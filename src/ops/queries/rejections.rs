//! Lists refused requests, and recovers those that today's settings accept.

use std::cmp::Reverse;

use crate::ingest::RecoverRequest;
use crate::model::{self, RejectionId};
use crate::ops::access::Caller;
use crate::ops::audit_log::{Counts, Intent};
use crate::ops::error::{Error, Result};
use crate::ops::handle::Ops;
use crate::ops::paging::{page_size, parse_cursor};
use crate::ops::requests::{PageQuery, Recover, parse_time, refuse_blank};
use crate::ops::views::{Page, Recovered, Rejection};
use crate::source::Code;
use crate::store::EventFilter;

impl Ops {
    /// Lists the requests that any replica has kept, together with those that this one has refused lately.
    pub async fn rejections(&self, query: &PageQuery) -> Result<Page<Rejection>> {
        let before = parse_cursor(&query.cursor)?.map_or(RejectionId::LAST, |[id]| RejectionId(id));
        let limit = page_size(query.limit)?;
        let mut recent = self.ingest.recent_rejections();
        recent.retain(|it| it.id < before);
        // Requests are also refused because the store is away, and those must still be listed.
        let kept = match self.store.admin.rejections(before, limit + 1).await {
            Err(_) if !recent.is_empty() => Vec::new(),
            read => read?,
        };
        let kept = kept.into_iter().map(|it| (it, true));
        let mut all = Vec::from_iter(kept.chain(recent.into_iter().map(|it| (it, false))));
        all.sort_by_key(|(it, _)| Reverse(it.id));
        all.dedup_by_key(|(it, _)| it.id);
        let has_more = all.len() > limit;
        all.truncate(limit);
        let next_cursor = all
            .last()
            .filter(|_| has_more)
            .map(|(last, _)| last.id.0.to_string());
        Ok(Page::new(
            all.into_iter().map(|(it, kept)| view(it, kept)).collect(),
            next_cursor,
        ))
    }

    pub async fn recover(&self, caller: &Caller, request: &Recover) -> Result<Recovered> {
        refuse_blank([&request.source, &request.since])?;
        let filter = EventFilter {
            source: request.source.clone(),
            ..EventFilter::default()
        };
        let since = request
            .since
            .as_ref()
            .map(|since| parse_time(since, self.clock.timestamp()));
        let recovery = RecoverRequest {
            source: self.known_filter(filter).await?.source,
            since: since.transpose().map_err(Error::invalid)?,
            until: request.until,
            dry_run: request.dry_run,
        };
        let ingest = self.ingest.clone();
        let recover = async move {
            let recovery = ingest.recover(recovery).await?;
            Ok(Recovered {
                recovered: recovery.new_events,
                duplicates: recovery.duplicates,
                still_refused: recovery.still_refused,
                types: recovery.types.into_iter().collect(),
                targets: recovery.targets.iter().map(|it| it.to_string()).collect(),
            })
        };
        let intent = Intent::new(&caller.name, "recover", request);
        self.audit_log
            .run(intent, recover, |result| Counts::of(result.recovered))
            .await
    }
}

fn view(it: model::Rejection, kept: bool) -> Rejection {
    Rejection {
        number: it.id.0,
        at: it.at.to_string(),
        source: it.source.as_deref().map(Into::into),
        path: it.path,
        from: it.from,
        webhook_id: it.webhook_id,
        status: Code::named(&it.code)
            .unwrap_or(Code::BadSignature)
            .status()
            .as_u16(),
        code: it.code,
        hint: it.hint,
        kept,
    }
}
