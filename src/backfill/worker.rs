//! Schedules sweeps, for as long as this replica holds the source's lease.
//!
//! Each part of a sweep has a loop of its own, so that a ready call never waits behind a long list of agents.
//! Each loop runs at the start, then every interval, and whenever an operator requests a sweep.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::{Mutex, watch};
use tokio_util::sync::CancellationToken;

use super::agents::{self, Polled};
use super::calls;
use super::poll_limiter::PollLimiter;
use super::report::{self, Report, SweepRequest, subject};
use super::settings::Settings;
use super::sweep::{Error, Sweep};
use crate::omnara::api::{Api, Throttle};
use crate::store::{ReplicaLease, Store};
use crate::time::{Clock, Timestamp, Uptime};

/// While polling, a report that has nothing new to say is stored only this often.
const SAVE_POLLS_EVERY: Duration = Duration::from_secs(10);

/// Backfills each source in `settings` until `stop`. A change of settings restarts every source's worker.
pub async fn run(
    store: Store,
    clock: Clock,
    mut settings: watch::Receiver<Vec<Arc<Settings>>>,
    stop: CancellationToken,
) {
    while !stop.is_cancelled() {
        let sources = settings.borrow_and_update().clone();
        let outdated = stop.child_token();
        let workers: Vec<_> = sources
            .iter()
            .map(|one| sweep_while_leased(one, &store, &clock, &outdated))
            .collect();
        let changed = async {
            stop.run_until_cancelled(settings.changed()).await;
            outdated.cancel();
        };
        tokio::join!(join_all(workers), changed);
    }
}

async fn sweep_while_leased(
    settings: &Settings,
    store: &Store,
    clock: &Clock,
    stop: &CancellationToken,
) {
    let work = |lease, finish: CancellationToken| async move {
        _ = finish
            .run_until_cancelled(Box::pin(sweep_repeatedly(settings, store, clock, lease)))
            .await
    };
    store
        .while_leased(&subject(&settings.source.name), stop, work)
        .await;
}

#[derive(Clone, Copy, PartialEq)]
enum Part {
    ReadyCalls,
    Approvals,
    AllAgents,
    /// This runs only when polling.
    ChangedAgents,
}

/// The reports of each part, by its index.
#[derive(Default)]
struct Reports {
    latest: Vec<Option<Report>>,
    /// From the last sweep that was requested.
    requested: Vec<Report>,
    saved_error: Option<String>,
    saved_at: Option<Uptime>,
}

struct Worker<'a> {
    settings: &'a Settings,
    store: &'a Store,
    clock: &'a Clock,
    lease: ReplicaLease,
    throttle: Throttle,
    limiter: PollLimiter,
    /// The parts take turns to look up when backfill first ran, so that they agree on it.
    first_ran_lock: Mutex<()>,
    request: watch::Sender<SweepRequest>,
    reports: Mutex<Reports>,
}

async fn sweep_repeatedly(settings: &Settings, store: &Store, clock: &Clock, lease: ReplicaLease) {
    let source = &*settings.source.name;
    let previous = report::last_report(store, source)
        .await
        .ok()
        .flatten()
        .unwrap_or_default();
    let mut parts = vec![Part::ReadyCalls, Part::Approvals, Part::AllAgents];
    parts.extend(settings.poll.then_some(Part::ChangedAgents));
    let mut notifications = store.subscribe(subject(source).into());
    let served = report::requests_served(store, source).await.unwrap_or(0);
    let pending = report::next_request(store, source, served)
        .await
        .ok()
        .flatten();
    let worker = Worker {
        settings,
        store,
        clock,
        lease,
        throttle: Throttle::new(settings.rate_limit, clock, previous.not_before),
        limiter: PollLimiter::new(clock, settings.interval),
        first_ran_lock: Mutex::default(),
        request: watch::Sender::new(pending.unwrap_or(SweepRequest {
            number: served,
            since: None,
        })),
        reports: Mutex::new(Reports {
            latest: vec![None; parts.len()],
            requested: vec![Report::default(); parts.len()],
            ..Reports::default()
        }),
    };
    let watch_requests = async {
        while notifications.recv().await.is_some() {
            let known = worker.request.borrow().number;
            if let Ok(Some(request)) = report::next_request(store, source, known).await {
                worker.request.send_replace(request);
            }
        }
    };
    let loops = parts.into_iter().map(|part| worker.repeat(part, served));
    tokio::join!(join_all(loops), watch_requests);
}

impl Worker<'_> {
    async fn repeat(&self, part: Part, mut served: i64) {
        let mut requests = self.request.subscribe();
        let mut polled = Polled::default();
        let mut is_first = true;
        loop {
            let request =
                Some(*requests.borrow_and_update()).filter(|request| request.number > served);
            served = request.map_or(served, |request| request.number);
            let is_slow =
                self.settings.poll && part == Part::AllAgents && request.is_none() && !is_first;
            let mut sweep = Sweep {
                settings: self.settings,
                api: Api::new(&self.settings.project, &self.throttle),
                store: self.store,
                lease: &self.lease,
                limiter: &self.limiter,
                slow_until_request: is_slow.then(|| requests.clone()),
                started_at: self.clock.timestamp(),
                since: Timestamp::EPOCH,
                has_requested_since: false,
                recovered: 0,
                skipped_recent: false,
            };
            let next_at = self.clock.uptime() + self.settings.interval;
            let requested_since = request.and_then(|request| request.since);
            let result = self
                .run_part(part, &mut sweep, requested_since, &mut polled)
                .await;
            let report = Report {
                finished_at: self.clock.timestamp(),
                requests: sweep.api.requests,
                recovered: sweep.recovered,
                error: result.err().map(|error| error.to_string()),
                since: Some(sweep.since),
                skipped_recent: sweep.skipped_recent,
                sweeps_requested: served,
                not_before: self.throttle.not_before(),
            };
            self.publish(part, report, request.is_some()).await;
            is_first = false;
            tokio::select! {
                () = self.wait_for_next(part, next_at) => {}
                _ = requests.changed() => {}
            }
        }
    }

    /// `next_at` is one interval after the last run started. Polling keeps to it, to bound each event's delay.
    async fn wait_for_next(&self, part: Part, next_at: Uptime) {
        if !self.settings.poll {
            return self.clock.sleep(self.settings.interval).await;
        }
        self.clock.sleep_until(next_at).await;
        if part == Part::Approvals {
            tokio::select! {
                () = self.limiter.wait_for_slow_request() => {}
                () = self.limiter.wait_until_busy() => {}
            }
        }
    }

    async fn run_part(
        &self,
        part: Part,
        sweep: &mut Sweep<'_>,
        requested_since: Option<Timestamp>,
        polled: &mut Polled,
    ) -> Result<(), Error> {
        let subject = subject(&self.settings.source.name);
        let first_ran = {
            let _turn = self.first_ran_lock.lock().await;
            self.store.first_ran(&subject, sweep.started_at).await?
        };
        let configured = self.settings.since.unwrap_or(first_ran);
        let requested_since = requested_since.filter(|_| part != Part::ChangedAgents);
        sweep.since = requested_since.unwrap_or(configured);
        sweep.has_requested_since = requested_since.is_some();
        match part {
            Part::ReadyCalls => calls::recover_ready_calls(sweep).await,
            Part::Approvals => calls::recover_approvals(sweep).await,
            Part::AllAgents => agents::sweep_all(sweep).await,
            Part::ChangedAgents => agents::poll(sweep, polled).await,
        }
    }

    /// Stores the report that `status` shows, and the answer to a request once every part has served it.
    async fn publish(&self, part: Part, report: Report, was_requested: bool) {
        let source = &*self.settings.source.name;
        if report.recovered > 0 && !self.settings.poll {
            tracing::info!(
                source,
                events = report.recovered,
                "backfill recovered what the webhook missed"
            );
        }
        let mut reports = self.reports.lock().await;
        if was_requested {
            reports.requested[part as usize] = report.clone();
        }
        reports.latest[part as usize] = Some(report);
        let combined = Report::combine(reports.latest.iter().flatten());
        if combined.error.is_none() && reports.latest.contains(&None) {
            return;
        }
        let now = self.clock.uptime();
        let error_changed = combined.error != reports.saved_error;
        if let Some(cause) = combined.error.as_ref().filter(|_| error_changed) {
            tracing::warn!(
                source,
                cause,
                "reading Omnara's API failed, and will be tried again"
            );
        }
        let is_due = !self.settings.poll
            || reports
                .saved_at
                .is_none_or(|at| now.since(at) >= SAVE_POLLS_EVERY);
        if (is_due || error_changed || was_requested)
            && report::save(self.store, source, &combined).await.is_ok()
        {
            reports.saved_error = combined.error;
            reports.saved_at = Some(now);
        }
        if was_requested {
            let _ =
                report::save_answer(self.store, source, &Report::combine(&reports.requested)).await;
        }
    }
}
