//! Starts and stops lanes as targets are added to the config and removed from it.

use std::collections::HashMap;
use std::sync::Arc;

use tokio::sync::watch;
use tokio::task::{JoinError, JoinSet};
use tokio_util::sync::CancellationToken;

use super::driver;
use super::pull::PullQueue;
use super::settings::{LaneSettings, Settings};
use super::{expiry, tool_results};
use crate::store::{LaneLease, Store};
use crate::time::Clock;

struct Running {
    settings: watch::Sender<Arc<LaneSettings>>,
    stop: CancellationToken,
}

/// Keeps a lane running for each target in `settings`. After `stop`, it returns once every lane has recorded
/// the requests that it had in flight. If a lane panics, so does this.
pub async fn run(
    store: Store,
    clock: Clock,
    mut settings: watch::Receiver<Settings>,
    stop: CancellationToken,
) {
    let mut running = HashMap::<Arc<str>, Running>::new();
    let mut lanes = JoinSet::new();
    while !(stop.is_cancelled() && lanes.is_empty()) {
        let wanted = settings.borrow_and_update().clone();
        for (name, lane) in &running {
            match wanted.get(name) {
                Some(new) => {
                    _ = lane.settings.send_if_modified(|old| {
                        !Arc::ptr_eq(&std::mem::replace(old, new.clone()), new)
                    })
                }
                None => lane.stop.cancel(),
            }
        }
        // A target that was removed and then added again gets a new lane only once its old one has ended.
        for (name, new) in wanted.into_iter().filter(|_| !stop.is_cancelled()) {
            running.entry(name.clone()).or_insert_with(|| {
                let lane = Running {
                    settings: watch::Sender::new(new),
                    stop: stop.child_token(),
                };
                lanes.spawn(run_while_leased(
                    name,
                    store.clone(),
                    clock.clone(),
                    lane.settings.subscribe(),
                    lane.stop.clone(),
                ));
                lane
            });
        }
        tokio::select! {
            Some(ended) = lanes.join_next() => drop(running.remove(&resume_panic(ended).unwrap_or_default())),
            Ok(()) = settings.changed() => {}
            () = stop.cancelled(), if lanes.is_empty() => {}
        }
    }
}

/// Returns the target's name.
async fn run_while_leased(
    target: Arc<str>,
    store: Store,
    clock: Clock,
    settings: watch::Receiver<Arc<LaneSettings>>,
    stop: CancellationToken,
) -> Arc<str> {
    let drive = |lease, finish| {
        let lease = LaneLease {
            target: target.clone(),
            lease,
        };
        let lane = driver::run(
            lease.clone(),
            store.clone(),
            clock.clone(),
            settings.clone(),
            finish,
        );
        let beside = run_beside_lane(lease, &store, &clock, settings.clone());
        // Both futures are large, and the callers would each hold a copy on the stack.
        let lane = Box::pin(lane);
        let beside = Box::pin(beside);
        async {
            tokio::select! {
                () = lane => {}
                () = beside => {}
            }
        }
    };
    store
        .while_leased(&format!("lane {target}"), &stop, drive)
        .await;
    target
}

/// Runs a target's other work, and starts it again whenever the settings change. It is safe to interrupt at
/// any point, and never returns.
async fn run_beside_lane(
    lane: LaneLease,
    store: &Store,
    clock: &Clock,
    mut settings: watch::Receiver<Arc<LaneSettings>>,
) {
    loop {
        let current = settings.borrow_and_update().clone();
        let posting = async {
            if let Some(omnara) = &current.omnara {
                tool_results::run(&lane, omnara, store, clock).await;
            }
        };
        let expiring_leases = async {
            if current.target.is_pulled() {
                PullQueue::new(current.clone())
                    .keep_expiring(store, clock)
                    .await;
            }
        };
        let expiring = expiry::run(&lane, &current.retry, store, clock);
        let work = async {
            tokio::join!(
                posting,
                expiring,
                expiring_leases,
                std::future::pending::<()>()
            )
        };
        tokio::select! {
            _ = work => {}
            Ok(()) = settings.changed() => {}
        }
    }
}

/// Returns a task's result, or `None` if the task was aborted. If the task panicked, so does this.
fn resume_panic<T>(joined: Result<T, JoinError>) -> Option<T> {
    joined
        .map_err(|error| error.try_into_panic().map(std::panic::resume_unwind))
        .ok()
}
