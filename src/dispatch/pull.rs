//! Serves the workers of a pull target: it leases deliveries to them, and applies their answers.
//!
//! A lease is a row in the store, so it survives a restart, and a worker can use any replica. The target's
//! lane still runs, although it sends nothing: it reorders the backlog, and corrects for steps of the clock.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::sync::{Mutex, OwnedMutexGuard};

use super::lane::{EndedAttempt, RetryPolicy};
use super::pull_buffer::{Batch, Prepared, PullBuffer};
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
use crate::telemetry;
use crate::time::{Clock, Uptime};

/// While workers wait, a replica looks for due deliveries this often, however many they are.
pub const POLL_INTERVAL: Duration = Duration::from_millis(50);
const EXPIRE_EVERY: Duration = Duration::from_secs(1);
const EXPIRE_AT_ONCE: usize = 500;
/// After preparing this many deliveries, a read lets the other requests run.
const PREPARE_AT_ONCE: usize = 16;

pub struct Pulled {
    pub receipt: Receipt,
    pub request: PulledRequest,
}

#[derive(Default)]
struct Turn {
    /// Until this time, a worker that is waiting need not look again.
    empty_until: Uptime,
}

/// One replica's access to a pull target, under one version of its settings.
pub struct PullQueue {
    settings: Arc<LaneSettings>,
    /// This replica's workers take turns, so that they do not all choose the same deliveries.
    turn: Mutex<Turn>,
    /// Held by the one read that is filling the buffer.
    reading: Mutex<()>,
    /// Held from when a read-ahead is requested until it ends.
    reading_ahead: Arc<Mutex<()>>,
    buffer: parking_lot::Mutex<PullBuffer>,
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
            turn: Mutex::default(),
            reading: Mutex::default(),
            reading_ahead: Arc::default(),
            buffer: Default::default(),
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
        let mut turn = self.turn.lock().await;
        self.pull_locked(&mut turn, store, clock, max, lease).await
    }

    /// Pulls for a worker that is waiting, unless another worker has just found nothing.
    pub async fn pull_again(
        &self,
        store: &Store,
        clock: &Clock,
        max: usize,
        lease: Duration,
    ) -> store::Result<Vec<Pulled>> {
        let mut turn = self.turn.lock().await;
        if clock.uptime() < turn.empty_until {
            return Ok(Vec::new());
        }
        self.pull_locked(&mut turn, store, clock, max, lease).await
    }

    async fn pull_locked(
        &self,
        turn: &mut Turn,
        store: &Store,
        clock: &Clock,
        max: usize,
        lease: Duration,
    ) -> store::Result<Vec<Pulled>> {
        self.buffer.lock().forget_last_batch();
        self.buffer.lock().drop_stale(clock.uptime());
        loop {
            self.fill(store, clock, |buffer| buffer.shortfall(max))
                .await?;
            let Some(batch) = self.buffer.lock().take(max) else {
                turn.empty_until = clock.uptime() + POLL_INTERVAL / 2;
                return Ok(Vec::new());
            };
            // All of them may have been canceled, or leased through another replica first.
            let pulled = self.lease(store, clock, batch, lease).await?;
            self.buffer
                .lock()
                .on_leased(pulled.len(), max, clock.uptime());
            if !pulled.is_empty() {
                return Ok(pulled);
            }
        }
    }

    /// An ordered target's next deliveries are not due before the ack, and a trace must show only attempts that were
    /// made, so neither is read ahead.
    fn can_read_ahead(&self) -> bool {
        self.settings.route.ordering.is_none() && telemetry::tracer().is_none()
    }

    /// Returns a guard if a read-ahead is needed and none is running. The caller holds it during [`Self::read_ahead`],
    /// because a second read-ahead would only wait for the first.
    pub fn reserve_read_ahead(&self, max: usize) -> Option<OwnedMutexGuard<()>> {
        let buffer = self.buffer.lock();
        if self.can_read_ahead() && buffer.is_busy && buffer.read_ahead_limit(max).is_some() {
            return self.reading_ahead.clone().try_lock_owned().ok();
        }
        None
    }

    /// Prepares the next batches before workers ask for them. If that fails, the next pull reports the cause.
    pub async fn read_ahead(&self, store: &Store, clock: &Clock, max: usize) {
        if self.can_read_ahead() {
            let _ = self
                .fill(store, clock, |buffer| buffer.read_ahead_limit(max))
                .await;
        }
    }

    /// Frees the deliveries that no worker has come for. It waits for its turn, because a pull that is running
    /// counts on what the buffer held when its read began.
    pub async fn drop_stale(&self, clock: &Clock) {
        let _turn = self.turn.lock().await;
        self.buffer.lock().drop_stale(clock.uptime());
    }

    /// Reads what `wanted` asks for into the buffer. It waits for another read only if it wants something.
    async fn fill(
        &self,
        store: &Store,
        clock: &Clock,
        wanted: impl Fn(&PullBuffer) -> Option<Limit>,
    ) -> store::Result<()> {
        let limit = || wanted(&self.buffer.lock());
        if limit().is_none() {
            return Ok(());
        }
        let _reading = self.reading.lock().await;
        while let Some(limit) = limit() {
            let read_at = clock.uptime();
            if let Some(batch) = self.read(store, clock, limit).await? {
                self.buffer.lock().add(batch, read_at);
                break;
            }
        }
        Ok(())
    }

    /// Returns `None` if the deliveries that are due had to be reordered, and must be read again.
    async fn read(
        &self,
        store: &Store,
        clock: &Clock,
        limit: Limit,
    ) -> store::Result<Option<Batch>> {
        self.expire_leases(store, clock).await?;
        let route = &self.settings.route;
        let request = FetchRequest {
            mode: FetchMode::Due {
                urgent: limit,
                other: limit,
            },
            held: self.buffer.lock().held(),
            revision: 0,
        };
        let mut fetched = store.fetch_due(self.target(), request).await?;
        if !fetched.lane.state.is_ordered_by(route.order_rule()) {
            return Ok(Some(Batch::default()));
        }
        fetched.deliveries.truncate(limit.count);
        if self.reorder_outdated(store, &fetched.deliveries).await? {
            return Ok(None);
        }

        let now = clock.timestamp();
        let mut batch = Batch {
            prepared: Vec::new(),
            unsendable: fetched.unreadable,
        };
        let mut bytes = 0;
        for (count, mut delivery) in (1_usize..).zip(fetched.deliveries) {
            let span =
                telemetry::tracer().map(|it| it.start_attempt(&route.target, &mut delivery, now));
            match self.settings.target.prepare_pull(&delivery, now).await {
                Ok(request) => {
                    bytes += request.json_bytes();
                    batch.prepared.push(Prepared {
                        candidate: (&delivery).into(),
                        request,
                        span,
                    });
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
            if bytes >= limit.bytes {
                break;
            }
            if count.is_multiple_of(PREPARE_AT_ONCE) {
                tokio::task::yield_now().await;
            }
        }
        Ok(Some(batch))
    }

    async fn lease(
        &self,
        store: &Store,
        clock: &Clock,
        batch: Batch,
        duration: Duration,
    ) -> store::Result<Vec<Pulled>> {
        let request = LeaseRequest {
            target: self.target(),
            deliveries: batch.prepared.iter().map(|it| it.candidate).collect(),
            unsendable: batch.unsendable.clone(),
            duration,
        };
        let mut receipts = store.lease_to_worker(request).await?.into_iter().peekable();
        self.record(&batch.unsendable, clock);
        let pulled = batch.prepared.into_iter().filter_map(|prepared| {
            let event = prepared.candidate.event;
            let receipt = receipts.next_if(|receipt| receipt.event == event)?;
            if let Some(span) = prepared.span {
                span.leased();
            }
            Some(Pulled {
                receipt,
                request: prepared.request,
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
