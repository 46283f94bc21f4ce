//! Decides which replica sends alerts, and gives each check of the diagnostics to the channels.
//!
//! The replica that holds the lease sends. While the store is failing no lease can be held, so the last holder goes
//! on. The others cannot tell whether it has seen the failure, or is even running, so after a long wait each of them
//! reports the store's failure too.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::channel::Channel;
use super::records::Records;
use crate::ops::diagnostics::STORE_KEY;
use crate::ops::{Check, Ops};
use crate::store::Store;
use crate::time::Uptime;

const OTHERS_REPORT_AFTER: Duration = Duration::from_mins(5);
const STORE_TIMEOUT: Duration = Duration::from_secs(3);

/// Runs until `stop`. It takes no lease and reads nothing until an alert is configured.
pub async fn run(ops: Arc<Ops>, store: Store, stop: CancellationToken) {
    let mut checks = ops.checks.subscribe();
    let configured = checks.wait_for(|_| !ops.alert_destinations().is_empty());
    if stop.run_until_cancelled(configured).await.is_none() {
        return;
    }
    let holds_lease = AtomicBool::new(false);
    let hold = |_, finish: CancellationToken| {
        let held = LeaseFlag::new(&holds_lease);
        async move {
            let _held = held;
            finish.cancelled().await;
        }
    };
    let mut worker = Worker {
        ops: &ops,
        store: &store,
        records: Records::new(),
        channels: BTreeMap::new(),
        duty: Duty::default(),
    };
    let work = async {
        while checks.changed().await.is_ok() {
            let check = checks.borrow_and_update().clone();
            worker
                .on_check(&check, holds_lease.load(Ordering::Relaxed))
                .await;
        }
    };
    tokio::join!(
        store.while_leased("alerts", &stop, hold),
        stop.run_until_cancelled(work)
    );
    worker.records.publish(&[], ops.clock.uptime());
    let _ = timeout(STORE_TIMEOUT, worker.records.save(&store)).await;
}

/// Sets the flag until it is dropped, which is how a lost lease ends its work.
struct LeaseFlag<'a>(&'a AtomicBool);

impl<'a> LeaseFlag<'a> {
    fn new(flag: &'a AtomicBool) -> Self {
        flag.store(true, Ordering::Relaxed);
        Self(flag)
    }
}

impl Drop for LeaseFlag<'_> {
    fn drop(&mut self) {
        self.0.store(false, Ordering::Relaxed);
    }
}

struct Worker<'a> {
    ops: &'a Ops,
    store: &'a Store,
    records: Records,
    channels: BTreeMap<Arc<str>, Channel>,
    duty: Duty,
}

/// What this replica must report.
#[derive(Default)]
struct Duty {
    /// It sends every replica's conditions.
    is_reporter: bool,
    store_failing_since: Option<Uptime>,
}

impl Duty {
    fn update(&mut self, holds_lease: bool, store_is_failing: bool, now: Uptime) {
        self.store_failing_since =
            store_is_failing.then(|| self.store_failing_since.unwrap_or(now));
        self.is_reporter = holds_lease || self.is_reporter && store_is_failing;
    }

    /// Whether it sends the store's failure even if it is not the reporter.
    fn reports_store(&self, now: Uptime) -> bool {
        self.store_failing_since
            .is_some_and(|since| now.since(since) >= OTHERS_REPORT_AFTER)
    }
}

impl Worker<'_> {
    async fn on_check(&mut self, check: &Check, holds_lease: bool) {
        let ops = self.ops;
        let now = ops.clock.uptime();
        let store_failure = check
            .diagnostics
            .iter()
            .find(|diagnostic| diagnostic.key == STORE_KEY);
        // Leases still work in a store that is only at its max_size.
        let is_failing = store_failure.is_some()
            && !(check.store_is_readable && self.store.health().takes_small_writes());
        self.duty.update(holds_lease, is_failing, now);
        let is_reporter = self.duty.is_reporter;
        self.records
            .publish(if is_reporter { &[] } else { &check.diagnostics }, now);

        let destinations = ops.alert_destinations();
        let mut earlier = std::mem::take(&mut self.channels);
        let must_report = self.duty.reports_store(now);
        for destination in &destinations {
            let channel = earlier
                .remove(&destination.name)
                .filter(|_| is_reporter || must_report);
            if channel.is_none() {
                ops.alert_states.update(&destination.name, |status| {
                    status.firing = 0;
                    status.error = None;
                });
            }
            self.channels
                .insert(destination.name.clone(), channel.unwrap_or_default());
        }
        let current = if is_reporter {
            // Without the records, an alert that another replica has sent would be sent again.
            if !(check.store_is_readable && self.adopt_firing().await || is_failing) {
                return;
            }
            let others = self.records.of_other_replicas();
            check
                .diagnostics
                .iter()
                .cloned()
                .chain(others)
                .collect::<Vec<_>>()
        } else {
            store_failure
                .filter(|_| must_report)
                .cloned()
                .into_iter()
                .collect::<Vec<_>>()
        };

        let channels = self.channels.values_mut().zip(&destinations);
        let sent = join_all(channels.map(|(channel, to)| channel.update(to, &current, ops))).await;
        for (destination, alerts) in destinations.iter().zip(sent) {
            for alert in alerts {
                self.records
                    .set_firing(&destination.name, &alert.diagnostic, !alert.is_resolved);
            }
        }
        if check.store_is_readable {
            let _ = timeout(STORE_TIMEOUT, self.records.save(self.store)).await;
        }
    }

    /// Returns false if the records cannot be read.
    async fn adopt_firing(&mut self) -> bool {
        let now = self.ops.clock.uptime();
        let Ok(Ok(firing)) = timeout(STORE_TIMEOUT, self.records.load(self.store, now)).await
        else {
            return false;
        };
        for (destination, diagnostic) in firing {
            match self.channels.get_mut(&*destination) {
                Some(channel) => channel.adopt(diagnostic, now),
                None => self.records.set_firing(&destination, &diagnostic, false),
            }
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_holder_of_the_lease_reports_through_an_outage_and_the_others_join_in_late() {
        let (mut holder, mut other) = (Duty::default(), Duty::default());
        let start = Uptime::default();
        holder.update(true, false, start);
        for now in [start, start + OTHERS_REPORT_AFTER] {
            holder.update(false, true, now);
            other.update(false, true, now);
            assert!(holder.is_reporter && !other.is_reporter);
            assert_eq!(other.reports_store(now), now > start);
        }
        let later = start + OTHERS_REPORT_AFTER * 2;
        holder.update(false, false, later);
        assert!(!holder.is_reporter && !holder.reports_store(later));
    }
}
