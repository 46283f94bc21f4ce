//! Dismisses gaps whose events will never arrive.

use crate::ops::access::Caller;
use crate::ops::audit_log::{Counts, Intent};
use crate::ops::error::Result;
use crate::ops::handle::Ops;
use crate::ops::paging::parse_cursor;
use crate::ops::queries::events::is_gap_lost;
use crate::time::Timestamp;

impl Ops {
    /// Takes the `key` of each gap, and returns how many it dismissed. A gap that may still be filled stays.
    pub async fn dismiss_gaps(&self, caller: &Caller, keys: &[&str]) -> Result<usize> {
        let now = self.clock.timestamp();
        let mut gaps = Vec::new();
        for &key in keys {
            gaps.extend(parse_cursor(&Some(key.into()))?);
        }
        gaps.retain(|&[opened_at, _, _]| is_gap_lost(Timestamp::from_millis(opened_at), now));
        let store = self.store.clone();
        let dismiss = async move { Ok(store.agents.dismiss_gaps(gaps).await?) };
        self.audit_log
            .run(
                Intent::new(&caller.name, "dismiss_gaps", ()),
                dismiss,
                |&count| Counts::of(count),
            )
            .await
    }
}
