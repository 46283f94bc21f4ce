//! Keeps the replicas' configs alike: a reload reaches all of them, and each one notices if another differs.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::diagnostics::Difference;
use super::error::Result;
use super::handle::Ops;
use super::views::Reloaded;
use crate::text::counted;

/// The name under which the store counts reloads.
const RELOADS: &str = "reloads";
const CHECK_EVERY: Duration = Duration::from_millis(500);
const CONFIRMED_WITHIN: Duration = Duration::from_secs(3);
const POLL_CONFIRMATIONS: Duration = Duration::from_millis(50);

#[derive(Deserialize, Serialize)]
struct Report {
    followed_reload: u64,
    has_failed: bool,
    fingerprints: BTreeMap<String, String>,
}

impl Ops {
    /// It never returns.
    pub async fn follow_replicas(&self) {
        if !self.store.is_shared() {
            return std::future::pending().await;
        }
        let health = self
            .store
            .task_failures()
            .task("compare its config with the other replicas");
        loop {
            health.record(&self.follow_once().await.map_err(|error| error.message()));
            tokio::time::sleep(CHECK_EVERY).await;
        }
    }

    async fn follow_once(&self) -> Result<()> {
        let latest = self.reload_count().await?;
        let followed = self.config_state.lock().followed_reload;
        if followed.is_some_and(|followed| followed < latest) {
            // A failure is logged, and shows in this replica's diagnostics and in its report.
            let _ = self.reload_this_replica().await;
        }
        self.publish_report(latest);
        self.compare(&self.reports().await?);
        Ok(())
    }

    /// Makes the other replicas read their configs again, and adds to `reloaded` how that went.
    pub(super) async fn reload_other_replicas(&self, reloaded: &mut Reloaded) -> Result<()> {
        let number = self.reload_count().await? + 1;
        self.publish_report(number);
        self.store
            .set_metadata(RELOADS.into(), number.to_string())
            .await?;
        let deadline = self.clock.uptime() + CONFIRMED_WITHIN;
        let mut reports = self.reports().await?;
        while reports.iter().any(|report| report.followed_reload < number)
            && self.clock.uptime() < deadline
        {
            tokio::time::sleep(POLL_CONFIRMATIONS).await;
            reports = self.reports().await?;
        }
        let done = reports
            .iter()
            .filter(|report| report.followed_reload >= number && !report.has_failed)
            .count();
        reloaded.other_replicas = Some(done);
        if done < reports.len() {
            reloaded.warnings.push(format!(
                "{} did not reload: see the log there",
                counted(reports.len() - done, "other replica")
            ));
        }
        let earlier = self.config_state.lock().difference.clone();
        match (
            self.compare(&reports),
            earlier.filter(|earlier| earlier.has_lasted(self.clock.timestamp())),
        ) {
            (Some(difference), _) => {
                reloaded
                    .warnings
                    .push(format!("{}. {}", difference.summary(), difference.remedy()))
            }
            (None, Some(ended)) => reloaded.warnings.push(format!(
                "the replicas' configs are the same again. {}",
                ended.how_to_route()
            )),
            (None, None) => {}
        }
        Ok(())
    }

    async fn reload_count(&self) -> Result<u64> {
        let count = self.store.metadata(RELOADS.into()).await?;
        Ok(count.and_then(|count| count.parse().ok()).unwrap_or(0))
    }

    fn publish_report(&self, followed: u64) {
        let mut state = self.config_state.lock();
        state.followed_reload = state.followed_reload.max(Some(followed));
        let report = Report {
            followed_reload: state.followed_reload.unwrap_or(followed),
            has_failed: state.failure.is_some(),
            fingerprints: self.settings.load().fingerprints.clone(),
        };
        self.store
            .set_replica_report(serde_json::to_string(&report).unwrap_or_default());
    }

    async fn reports(&self) -> Result<Vec<Report>> {
        let reports = self.store.replica_reports().await?;
        Ok(reports
            .iter()
            .filter_map(|report| serde_json::from_str(report).ok())
            .collect())
    }

    /// Records and returns how the other replicas' configs differ from this one's.
    fn compare(&self, reports: &[Report]) -> Option<Difference> {
        let own = &self.settings.load().fingerprints;
        let mut keys = BTreeSet::new();
        for other in reports.iter().map(|report| &report.fingerprints) {
            keys.extend(
                own.keys()
                    .chain(other.keys())
                    .filter(|&key| own.get(key) != other.get(key))
                    .cloned(),
            );
        }
        let mut state = self.config_state.lock();
        let since = state
            .difference
            .as_ref()
            .map_or(self.clock.timestamp(), |earlier| earlier.since);
        state.difference = (!keys.is_empty()).then(|| Difference {
            keys: keys.into_iter().collect(),
            since,
        });
        state.difference.clone()
    }
}
