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
        let views = all
            .into_iter()
            .map(|(rejection, kept)| view(rejection, kept))
            .collect();
        Ok(Page::of(views, limit, |rejection| {
            rejection.number.to_string()
        }))
    }
}

fn view(it: model::Rejection, kept: bool) -> Rejection {
    let code = Code::named(&it.code).unwrap_or(Code::BadSignature);
    Rejection {
        number: it.id.0,
        at: Time(it.at),
        source: it.source.as_deref().map(Into::into),
        path: it.path,
        from: it.from,
        webhook_id: it.webhook_id,
        status: code.status().as_u16(),
        code,
        hint: it.hint,
        kept,
    }
}
