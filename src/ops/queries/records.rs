//! The reads behind the dashboard's transcripts and suggestions, which need more than the API's views have.

use std::collections::HashMap;

use crate::model::EventId;
use crate::ops::error::Result;
use crate::ops::handle::Ops;
use crate::store::{EventRecord, RecentAgent, StoredRequest, TimelinePage, TimelineQuery};

impl Ops {
    pub async fn timeline_page(&self, query: TimelineQuery) -> Result<Option<TimelinePage>> {
        Ok(self.store.agents.timeline_page(query).await?)
    }

    pub fn tracks_gaps(&self, source: &str) -> bool {
        self.ingest
            .settings()
            .sources
            .iter()
            .any(|known| *known.name == *source && known.sees_whole_timelines())
    }

    pub async fn recent_agents(&self, name: String, limit: usize) -> Result<Vec<RecentAgent>> {
        Ok(self.store.admin.recent_agents(name, limit).await?)
    }

    pub async fn recent_types(&self) -> Result<Vec<String>> {
        Ok(self.store.admin.recent_types().await?)
    }

    pub async fn events_with_keys(
        &self,
        source: String,
        keys: Vec<String>,
    ) -> Result<Vec<EventId>> {
        Ok(self.store.agents.events_with_keys(source, keys).await?)
    }

    pub async fn events_by_id(&self, ids: Vec<EventId>) -> Result<Vec<EventRecord>> {
        Ok(self.store.admin.events_by_id(ids).await?)
    }

    pub async fn events_with_webhook_id(&self, id: String) -> Result<Vec<EventRecord>> {
        Ok(self.store.admin.events_with_webhook_id(id).await?)
    }

    pub async fn requests(&self, ids: Vec<EventId>) -> Result<HashMap<EventId, StoredRequest>> {
        Ok(self.store.admin.requests(ids, usize::MAX).await?)
    }
}
