//! Lists refused requests.

use std::cmp::Reverse;

use crate::model::{self, RejectionId};
use crate::ops::error::Result;
use crate::ops::handle::Ops;
use crate::ops::paging::{page_size, parse_cursor};
use crate::ops::requests::PageQuery;
use crate::ops::views::{Page, Rejection, Time};
use crate::source::Code;

impl Ops {
    /// Lists the requests that any replica has kept, together with those that this one has refused lately.
    pub async fn rejections(&self, query: &PageQuery) -> Result<Page<Rejection>> {
        let before = parse_cursor(&query.cursor)?.map_or(RejectionId::LAST, |[id]| RejectionId(id));
        let limit = page_size(query.limit)?;
        let mut recent = self.ingest.recent_rejections();
        recent.retain(|rejection| rejection.id < before);
        // Requests are also refused because the store is away, and those must still be listed.
        let kept = match self.store.admin.rejections(before, limit + 1).await {
            Err(_) if !recent.is_empty() => Vec::new(),
            read => read?,
        };
        let kept = kept.into_iter().map(|rejection| (rejection, true));
        let mut all: Vec<_> = kept
            .chain(recent.into_iter().map(|rejection| (rejection, false)))
            .collect();
        all.sort_by_key(|(rejection, _)| Reverse(rejection.id));
        all.dedup_by_key(|(rejection, _)| rejection.id);
        let views = all
            .into_iter()
            .map(|(rejection, kept)| view(rejection, kept))
            .collect();
        Ok(Page::of(views, limit, |rejection| {
            rejection.number.to_string()
        }))
    }
}

fn view(rejection: model::Rejection, kept: bool) -> Rejection {
    let code = Code::named(&rejection.code).unwrap_or(Code::BadSignature);
    Rejection {
        number: rejection.id.0,
        at: Time(rejection.at),
        source: rejection.source.as_deref().map(Into::into),
        path: rejection.path,
        from: rejection.from,
        webhook_id: rejection.webhook_id,
        status: code.status().as_u16(),
        code,
        hint: rejection.hint,
        kept,
    }
}
