//! Tells the dashboard when what it shows has changed, so that a page does not poll.

use std::time::Duration;

use tokio::time::Instant;

use super::message::{Message, Sink};
use crate::ops::error::Result;
use crate::ops::handle::Ops;

const SHORTEST_INTERVAL: Duration = Duration::from_millis(500);
/// Rejections and the work of other replicas make no commit here, so the status is also compared this often.
const COMPARE_INTERVAL: Duration = Duration::from_secs(1);
/// The charts, and times such as "5s ago", change even while nothing happens.
const LONGEST_INTERVAL: Duration = Duration::from_secs(30);

/// The first message is sent at once, because something may have changed before the client connected.
pub async fn run(ops: &Ops, sink: &Sink) -> Result<()> {
    let mut commits = ops.store.watch_commits();
    let mut previous = None;
    let mut sent_at = Instant::now();
    loop {
        let current = Some(snapshot(ops).await?);
        if current != previous || sent_at.elapsed() >= LONGEST_INTERVAL {
            sink.send(Message::Change).await;
            sent_at = Instant::now();
        }
        previous = current;
        tokio::time::sleep(SHORTEST_INTERVAL).await;
        let _ = tokio::time::timeout(COMPARE_INTERVAL, commits.changed()).await;
    }
}

/// The status and the latest rejection, without the values that change while nothing happens.
async fn snapshot(ops: &Ops) -> Result<String> {
    let mut status = ops.status().await?;
    for target in status.targets.values_mut() {
        target.oldest_pending_seconds = 0.0;
    }
    status.store.bytes = 0;
    status.store.wal_bytes = 0;
    status.store.disk_free_bytes = None;
    for diagnostic in &mut status.diagnostics {
        diagnostic.summary.clear();
        diagnostic.summary_for_log.clear();
    }
    let rejection = ops.ingest.last_rejection();
    Ok(format!("{status:?} {rejection:?}"))
}
