//! Serves the workers of a pull target: it leases deliveries to them, and applies their answers.
//!
//! A lease is a row in the store, so it survives a restart, and a worker can use any replica. The target's
//! lane still runs, although it sends nothing: it reorders the backlog, and corrects for steps of the clock.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::sync::Mutex;

use super::lane::{EndedAttempt, RetryPolicy};
use super::settings::{LaneSettings, Settings};
use super::telemetry::LaneTelemetry;
use crate::model::{
    Attempt, Backoff, Completion, Delivery, LeaseAction, Outcome, Receipt, Transition,
};
use crate::store::{
    self, FailedLease, FetchMode, FetchRequest, LaneLease, LaneTask, LeaseRequest, LeaseUpdate,
    Limit, Store,
};
use crate::target::PulledRequest;
use crate::telemetry::{self, AttemptSpan};
use crate::time::{Clock, Uptime};

/// While workers wait, a replica looks for due deliveries this often, however many they are.
pub const POLL_INTERVAL: Duration = Duration::from_millis(50);
const EXPIRE_EVERY: Duration = Duration::from_secs(1);
const EXPIRE_AT_ONCE: usize = 500;
/// The last delivery of a batch may exceed this.
const BATCH_BYTES: usize = 8 << 20;
/// A batch that was read ahead is used only for this long, so that its signatures and its choice stay current.
pub const READ_AHEAD_LASTS: Duration = Duration::from_millis(250);

pub struct Pulled {
    pub receipt: Receipt,
    pub event_id: String,
    pub request: PulledRequest,
}

/// The result of one fetch of the deliveries that are due.
enum Round {
    Prepared(Batch),
    /// They had to be reordered first.
    TryAgain,
    NothingDue,
}

/// Deliveries whose requests are built, and that have yet to be leased.
struct Batch {
    deliveries: Vec<Delivery>,
    /// One for each delivery.
    requests: Vec<(PulledRequest, Option<AttemptSpan>)>,
    unsendable: Vec<Completion>,
    max: usize,
    read_at: Uptime,
}

#[derive(Default)]
struct QueueState {
    /// Until this time, a worker that is waiting need not look again.
    empty_until: Uptime,
    read_ahead: Option<Batch>,
}

/// One replica's access to a pull target, under one version of its settings.
pub struct PullQueue {
    settings: Arc<LaneSettings>,
    /// This replica's workers take turns, so that they do not all choose the same deliveries.
    state: Mutex<QueueState>,
    telemetry: OnceLock<parking_lot::Mutex<LaneTelemetry>>,
}

pub type PullQueues = BTreeMap<Arc<str>, Arc<PullQueue>>;

pub fn pull_queues(settings: &Settings) -> PullQueues {
    let pulled = settings.iter().filter(|(_, lane)| lane.target.is_pulled());
    pulled
        .map(|(name, lane)| (name.clone(), Arc::new(PullQueue::new(lane.clone()))))
        .collect()
}

impl PullQueue {
    pub fn new(settings: Arc<LaneSettings>) -> Self {
        Self {
            settings,
            state: Mutex::default(),
            telemetry: OnceLock::new(),
        }
    }

    fn target(&self) -> Arc<str> {
        self.settings.route.target.clone()
    }

    /// Leases up to `max` deliveries that are due now.
    pub async fn pull(
        &self,
        store: &Store,
        clock: &Clock,
        max: usize,
        lease: Duration,
    ) -> store::Result<Vec<Pulled>> {
        let mut state = self.state.lock().await;
        self.pull_locked(&mut state, store, clock, max, lease).await
    }

    /// Pulls for a worker that is waiting, unless another worker has just found nothing.
    pub async fn pull_again(
        &self,
        store: &Store,
        clock: &Clock,
        max: usize,
        lease: Duration,
    ) -> store::Result<Vec<Pulled>> {
        let mut state = self.state.lock().await;
        if clock.uptime() < state.empty_until {
            return Ok(Vec::new());
        }
        self.pull_locked(&mut state, store, clock, max, lease).await
    }

    async fn pull_locked(
        &self,
        state: &mut QueueState,
        store: &Store,
        clock: &Clock,
        max: usize,
        lease: Duration,
    ) -> store::Result<Vec<Pulled>> {
        let is_usable =
            |it: &Batch| it.max == max && clock.uptime() < it.read_at + READ_AHEAD_LASTS;
        let mut read_ahead = state.read_ahead.take().filter(is_usable);
        loop {
            let round = match read_ahead.take() {
                Some(batch) => Round::Prepared(batch),
                None => self.prepare(store, clock, max).await?,
            };
            match round {
                Round::Prepared(batch) => {
                    // All of them may have been canceled, or leased through another replica first.
                    let pulled = self.lease(store, clock, batch, lease).await?;
                    if !pulled.is_empty() {
                        return Ok(pulled);
                    }
                }
                Round::TryAgain => {}
                Round::NothingDue => {
                    state.empty_until = clock.uptime() + POLL_INTERVAL / 2;
                    return Ok(Vec::new());
                }
            }
        }
    }

    /// Prepares the next batch while a worker handles the last. Nothing is leased until a worker pulls again, and
    /// the store then skips whatever has changed. An ordered target's next deliveries are not due before the ack,
    /// and a trace must show only attempts that were made, so neither is read ahead.
    pub async fn read_ahead(&self, store: &Store, clock: &Clock, max: usize) {
        if self.settings.route.ordering.is_some() || telemetry::tracer().is_some() {
            return;
        }
        let mut state = self.state.lock().await;
        if state.read_ahead.is_none()
            && let Ok(Round::Prepared(batch)) = self.prepare(store, clock, max).await
        {
            state.read_ahead = Some(batch);
        }
    }

    /// Frees a batch that no worker has come for.
    pub async fn drop_stale_batch(&self, clock: &Clock) {
        let read_ahead = &mut self.state.lock().await.read_ahead;
        read_ahead.take_if(|it| clock.uptime() >= it.read_at + READ_AHEAD_LASTS);
    }

    async fn prepare(&self, store: &Store, clock: &Clock, max: usize) -> store::Result<Round> {
        self.expire_leases(store, clock).await?;
        let read_at = clock.uptime();
        let route = &self.settings.route;
        let limit = Limit {
            count: max,
            bytes: BATCH_BYTES,
        };
        let request = FetchRequest {
            mode: FetchMode::Due {
                urgent: limit,
                other: limit,
            },
            held: HashSet::new(),
            revision: 0,
        };
        let mut fetched = store.fetch_due(self.target(), request).await?;
        let is_reordering = !fetched.lane.state.is_ordered_by(route.order_rule());
        if is_reordering || fetched.deliveries.is_empty() && fetched.unreadable.is_empty() {
            return Ok(Round::NothingDue);
        }
        fetched.deliveries.truncate(max);
        if self.reorder_outdated(store, &fetched.deliveries).await? {
            return Ok(Round::TryAgain);
        }

        let now = clock.timestamp();
        let mut batch = Batch {
            deliveries: Vec::new(),
            requests: Vec::new(),
            unsendable: fetched.unreadable,
            max,
            read_at,
        };
        for mut delivery in fetched.deliveries {
            let span =
                telemetry::tracer().map(|it| it.start_attempt(&route.target, &mut delivery, now));
            match self.settings.target.prepare_pull(&delivery, now).await {
                Ok(request) => {
                    batch.requests.push((request, span));
                    batch.deliveries.push(delivery);
                }
                Err((cause, error)) => {
                    let attempt = Attempt::failed(now, &error);
                    batch.unsendable.push(Completion::new(
                        &delivery,
                        attempt,
                        Transition::Dead(cause),
                        now,
                    ));
                }
            }
        }
        Ok(Round::Prepared(batch))
    }

    async fn lease(
        &self,
        store: &Store,
        clock: &Clock,
        batch: Batch,
        duration: Duration,
    ) -> store::Result<Vec<Pulled>> {
        let events = Vec::from_iter(batch.deliveries.iter().map(|it| it.stored.clone()));
        let request = LeaseRequest {
            target: self.target(),
            deliveries: batch.deliveries,
            unsendable: batch.unsendable.clone(),
            duration,
        };
        let mut receipts = store.lease_to_worker(request).await?.into_iter().peekable();
        self.record(&batch.unsendable, clock);
        let pulled = events
            .iter()
            .zip(batch.requests)
            .filter_map(|(stored, (request, span))| {
                let receipt = receipts.next_if(|receipt| receipt.event == stored.id)?;
                if let Some(span) = span {
                    span.leased();
                }
                Some(Pulled {
                    receipt,
                    event_id: stored.public_id.clone(),
                    request,
                })
            });
        Ok(pulled.collect())
    }

    /// A request that began before a reload can store a delivery under the old order rule, after the lane has
    /// reordered the others. Returns whether there were any.
    async fn reorder_outdated(
        &self,
        store: &Store,
        deliveries: &[Delivery],
    ) -> store::Result<bool> {
        let route = &self.settings.route;
        let outdated = deliveries
            .iter()
            .filter(|it| it.order_rule != route.order_rule());
        let outdated = outdated.map(|delivery| delivery.stored.id);
        let Some((from, through)) = outdated.clone().min().zip(outdated.max()) else {
            return Ok(false);
        };
        let lane = LaneLease {
            target: self.target(),
            lease: Default::default(),
        };
        let mut rest = Some(LaneTask::Reorder { from, through });
        while let Some(task) = rest {
            rest = store.run_lane_task(&lane, route, task).await?;
        }
        Ok(true)
    }

    /// Returns how many of the receipts named a lease that the action applies to.
    pub async fn apply(
        &self,
        store: &Store,
        clock: &Clock,
        receipts: BTreeSet<Receipt>,
        action: LeaseAction,
    ) -> store::Result<usize> {
        if receipts.is_empty() {
            return Ok(0);
        }
        let policy = self.settings.retry.clone();
        // After a lease expires there is no backoff, because the delivery has already waited for the whole lease.
        let delay = match action {
            LeaseAction::Nack { delay, .. } => delay,
            _ => Some(Duration::ZERO),
        };
        let update = LeaseUpdate {
            target: self.target(),
            receipts,
            action,
            on_failure: Box::new(move |failed| after_failure(&policy, failed, delay)),
        };
        let updated = store.update_worker_leases(update).await?;
        self.record(&updated.completions, clock);
        Ok(updated.applied)
    }

    pub async fn expire_leases(&self, store: &Store, clock: &Clock) -> store::Result<()> {
        loop {
            let expired = store
                .expired_worker_leases(self.target(), EXPIRE_AT_ONCE)
                .await?;
            let is_last = expired.len() < EXPIRE_AT_ONCE;
            self.apply(
                store,
                clock,
                expired.into_iter().collect(),
                LeaseAction::Expire,
            )
            .await?;
            if is_last {
                return Ok(());
            }
        }
    }

    /// Records expired leases even while no worker pulls. It never returns.
    pub async fn keep_expiring(&self, store: &Store, clock: &Clock) {
        let health = store
            .task_failures()
            .task(format!("record the expired leases of {}", self.target()));
        loop {
            health.record(&self.expire_leases(store, clock).await);
            clock.sleep(EXPIRE_EVERY).await;
        }
    }

    fn record(&self, completions: &[Completion], clock: &Clock) {
        let telemetry = self
            .telemetry
            .get_or_init(|| LaneTelemetry::new(self.target()).into());
        let mut telemetry = telemetry.lock();
        for completion in completions {
            telemetry.record_lease(completion, clock.uptime());
        }
    }
}

fn after_failure(
    policy: &RetryPolicy,
    failed: &FailedLease,
    delay: Option<Duration>,
) -> Transition {
    let ended = EndedAttempt {
        attempt: failed.attempt,
        outcome: Outcome::Rejected,
        is_probe: false,
        is_holding: false,
        now: failed.now,
        lane_time: failed.lane_time,
    };
    match policy.transition(failed.event, failed.backoff, &ended) {
        // A pull target is never judged to be down, so there is no recovery after which to retry early.
        Some(Transition::Retry(backoff)) => Transition::Retry(Backoff {
            retry_at: delay.map_or(backoff.retry_at, |delay| failed.now + delay),
            delayed_at: None,
            ..backoff
        }),
        transition => transition.unwrap_or(Transition::Unchanged),
    }
}
