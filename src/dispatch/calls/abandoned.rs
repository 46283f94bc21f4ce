//! Ends the runs whose process has died, so that their agents hear back.
//!
//! On SQLite that is any run that this process does not have. On PostgreSQL a replica renews its runs, and one is abandoned
//! when it stays the same over several reads. Reads are counted, not time, so that neither a difference between clocks nor
//! an outage of the database ends a run whose answer is about to be stored.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::runs::{RENEW_EVERY, Runs};
use crate::model::RunId;
use crate::store::{self, DeliveryId};
use crate::time::Timestamp;

const READ_EVERY: Duration = Duration::from_secs(1);
const SILENT_READS: u64 = 4 * RENEW_EVERY.as_secs() / READ_EVERY.as_secs();

/// For each run and the time of its last renewal, how many reads in a row have found it so.
type Silences = BTreeMap<(RunId, Timestamp), u64>;

/// This never returns.
pub async fn run(target: &Arc<str>, runs: &Runs) {
    let health = runs
        .store
        .task_failures()
        .task(format!("end the abandoned tool calls of {target}"));
    let mut silences = Silences::new();
    loop {
        let checked = check(target, runs, &silences).await;
        health.record(&checked);
        silences = checked.unwrap_or_default();
        runs.clock.sleep(READ_EVERY).await;
    }
}

async fn check(target: &Arc<str>, runs: &Runs, earlier: &Silences) -> store::Result<Silences> {
    let agents = &runs.store.agents;
    let mut silences = Silences::new();
    for (event, run) in agents.started_runs(target.clone()).await? {
        if runs.is_in_progress(run.id) {
            continue;
        }
        let key = (run.id, run.heard_at);
        let reads = earlier.get(&key).map_or(1, |reads| reads + 1);
        if runs.is_shared && reads < SILENT_READS {
            silences.insert(key, reads);
        } else {
            agents
                .abandon_run(
                    DeliveryId {
                        event,
                        target: target.clone(),
                    },
                    run,
                )
                .await?;
        }
    }
    Ok(silences)
}
