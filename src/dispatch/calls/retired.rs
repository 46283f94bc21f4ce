//! Tells the agents of a target that no longer runs tools, because it was removed, renamed or given another kind.
//!
//! Its running tools may still answer, also those that were accepted, and its results are still posted. Its other calls fail.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::watch;

use super::answers::{answer_agents, lane_lease};
use super::runs::Runs;
use crate::dispatch::settings::{LaneSettings, Settings};
use crate::store::{Unserved, results_subject};

const CHECK_EVERY: Duration = Duration::from_secs(1);
/// A target that this replica has never had may be a new one, whose replicas are restarting.
const CHECKS_OF_UNKNOWN_TARGET: usize = 30;

/// This never returns.
pub async fn run(runs: Runs, mut settings: watch::Receiver<Settings>) {
    // The latest settings of each tools target that this process has had.
    let mut known = Settings::new();
    loop {
        let current = settings.borrow_and_update().clone();
        let tools = current
            .iter()
            .filter(|(_, lane)| lane.target.tools().is_some());
        known.extend(tools.map(|(name, lane)| (name.clone(), lane.clone())));
        let work = async {
            if !known.is_empty() {
                let retired = retired_targets(&runs, &current, &known).await;
                join_all(
                    retired
                        .iter()
                        .map(|(name, lane)| retire(name, lane, &runs, &current, &known)),
                )
                .await;
            }
            std::future::pending().await
        };
        tokio::select! {
            biased;
            Ok(()) = settings.changed() => {}
            () = work => {}
        }
    }
}

/// A target that was removed before this process began has no settings left. Those of another will do, if there is only
/// one project.
async fn retired_targets(runs: &Runs, current: &Settings, known: &Settings) -> Settings {
    let health = runs
        .store
        .task_failures()
        .task("look for the tool calls of removed targets");
    let stored = loop {
        let read = runs.store.agents.tools_targets().await;
        health.record(&read);
        match read {
            Ok(stored) => break stored,
            Err(_) => runs.clock.sleep(CHECK_EVERY).await,
        }
    };
    let projects: BTreeMap<_, _> = known
        .values()
        .filter_map(|lane| Some((lane.target.tools()?.project_id(), lane)))
        .collect();
    let mut retired = known.clone();
    if let (1, Some(&only)) = (projects.len(), projects.values().next()) {
        for name in stored {
            retired.entry(name).or_insert_with(|| only.clone());
        }
    }
    retired.retain(|name, _| {
        current
            .get(name)
            .is_none_or(|lane| lane.target.tools().is_none())
    });
    retired
}

async fn retire(
    target: &Arc<str>,
    settings: &LaneSettings,
    runs: &Runs,
    current: &Settings,
    known: &Settings,
) {
    let Runs { store, clock, .. } = runs;
    // A target of another kind sends the calls that are waiting, as it would any event.
    let is_removed = !current.contains_key(target);
    let checks = if runs.is_shared && !known.contains_key(target) {
        CHECKS_OF_UNKNOWN_TARGET
    } else {
        1
    };
    let mut unserved_checks = 0;
    while is_removed && unserved_checks < checks {
        clock.sleep(CHECK_EVERY).await;
        let is_served = store.is_leased(lane_lease(target)).await.unwrap_or(true);
        unserved_checks = if is_served { 0 } else { unserved_checks + 1 };
    }
    let health = store
        .task_failures()
        .task(format!("fail the tool calls of {target}"));
    let fail_calls = async || {
        let max_age = settings.retry.max_age.unwrap_or_default();
        let which = Unserved {
            includes_unsent: is_removed,
            silent_since: clock.timestamp() - max_age,
        };
        let has_more = store
            .agents
            .fail_unserved_calls(target.clone(), which)
            .await;
        health.record(&has_more);
        has_more.unwrap_or(true)
    };
    let until_done = async {
        while fail_calls().await {
            clock.sleep(CHECK_EVERY).await;
        }
    };
    if fail_calls().await {
        tokio::select! {
            biased;
            () = until_done => {}
            () = answer_agents(target, settings, runs) => {}
        }
    }
    // If this fails, the next start only looks for the target's calls again.
    let _ = store.remove_metadata(results_subject(target)).await;
}
