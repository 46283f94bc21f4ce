//! Submits new events to the next commit, and tries again once a full store has made room for them.

use std::time::{Duration, Instant};

use super::handle::Outbox;
use crate::model::NewEvent;
use crate::store::error::{Error, Result};
use crate::store::insert_queue::{Inserted, NotInserted};
use crate::store::removal::evict::make_room;

/// A sender must have its answer within three seconds.
const LONGEST_WAIT: Duration = Duration::from_secs(2);
const RETRY_EVERY: Duration = Duration::from_millis(20);

impl Outbox {
    /// Stores all the events or none, and returns once they are durable. A duplicate is counted on its original.
    /// Concurrent calls share a commit. If the store is full, finished events make room.
    pub async fn insert(&self, mut events: Vec<NewEvent>) -> Result<Vec<Inserted>> {
        let backend = &self.backend;
        let mut first_refused = None;
        loop {
            let cause = match backend.insert(events).await {
                Err(NotInserted {
                    cause: cause @ (Error::OverMaxSize | Error::DiskFull),
                    events: returned,
                }) => {
                    events = returned;
                    cause
                }
                result => return result.map_err(|refused| refused.cause),
            };
            let has_removed = Box::pin(make_room(backend)).await.unwrap_or(false);
            let is_late = first_refused.get_or_insert_with(Instant::now).elapsed() > LONGEST_WAIT;
            if is_late || !has_removed && backend.health.is_refusing() {
                backend.health.on_refused();
                return Err(cause);
            }
            // Another request has made the room, or SQLite has yet to give it back to the disk.
            if !has_removed {
                tokio::time::sleep(RETRY_EVERY).await;
            }
        }
    }
}
