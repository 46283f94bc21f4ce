//! Runs one lane on tokio: it turns what happens into the lane's inputs, and carries out its effects.
//!
//! It decides nothing, so the simulator, which replaces it, tests all of the lane's behaviour.

use std::sync::Arc;

use futures_util::future::{BoxFuture, Either, Fuse};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::calls::Runs;
use super::lane::{Effect, Flush, Input, Lane, Now};
use super::settings::LaneSettings;
use super::telemetry::LaneTelemetry;
use super::{load, traces};
use crate::memory::{self, Account};
use crate::model::Delivery;
use crate::payload::is_compressed;
use crate::route::Route;
use crate::store::{Holder, LaneLease, Notification, Store};
use crate::telemetry::{self, TaskHealth};
use crate::time::Clock;
use crate::wake::WhenWoken;

/// A future that is pending for ever once it has finished, until it is replaced.
type Slot = Fuse<BoxFuture<'static, Input>>;

struct Runner {
    lease: LaneLease,
    store: Store,
    clock: Clock,
    runs: Runs,
    settings: Arc<LaneSettings>,
    account: Account,
    telemetry: LaneTelemetry,
    fetch_health: TaskHealth,
    flush_health: TaskHealth,
    fetch: Slot,
    flush: Slot,
    timer: Slot,
    /// These run in the lane's own task. In tasks of their own, each would wait twice more behind the incoming
    /// requests of a busy relay, and the lane would fall behind.
    requests: FuturesUnordered<BoxFuture<'static, Input>>,
    exited: bool,
}

/// Returns after `stop`, once the lane has finished.
pub async fn run(
    lease: LaneLease,
    runs: Runs,
    mut settings: watch::Receiver<Arc<LaneSettings>>,
    stop: CancellationToken,
) {
    let (store, clock) = (runs.store.clone(), runs.clock.clone());
    let mut notifications = store.subscribe(lease.target.clone());
    let task = |work: &str| {
        store
            .task_failures()
            .task(format!("{work} {}", lease.target))
    };
    let mut runner = Runner {
        fetch_health: task("read the pending deliveries of"),
        flush_health: task("record the attempts of"),
        telemetry: LaneTelemetry::new(lease.target.clone()),
        account: store.outbox.memory().account(),
        settings: settings.borrow_and_update().clone(),
        lease,
        store,
        clock,
        runs,
        fetch: Fuse::terminated(),
        flush: Fuse::terminated(),
        timer: std::future::ready(Input::Tick).boxed().fuse(),
        requests: FuturesUnordered::new(),
        exited: false,
    };
    let mut lane = Lane::new(runner.settings.policy());
    let load = watch::Sender::new(lane.load());
    let mut saving_load = WhenWoken::new(Box::pin(load::keep_saving(
        load.subscribe(),
        runner.lease.clone(),
        runner.store.clone(),
        runner.clock.clone(),
    )));
    let mut stopped = WhenWoken::new(Box::pin(stop.cancelled())).fuse();
    let mut lease_held = true;
    let mut effects = Vec::new();
    while !runner.exited {
        let input = tokio::select! {
            // Notifications come first, so that a cancel or a pause is seen before anything more is sent.
            biased;
            Some(notification) = notifications.recv() => Input::Notified(runner.admit(notification)),
            () = &mut stopped => Input::Stop,
            () = &mut saving_load => continue,
            input = &mut runner.flush => input,
            input = &mut runner.fetch => input,
            input = &mut runner.timer => input,
            Some(input) = runner.requests.next() => input,
            Ok(()) = settings.changed() => runner.reconfigure(settings.borrow_and_update().clone()),
        };
        match &input {
            Input::Fetched(result) => runner.fetch_health.record(result),
            Input::Flushed(result) => runner.flush_health.record(result),
            _ => {}
        }
        let now = Now::read(&runner.clock);
        if runner.lease.lease.is_held() != lease_held {
            lease_held = !lease_held;
            lane.step(now, Input::LeaseChanged { held: lease_held }, &mut effects);
        }
        lane.step(now, input, &mut effects);
        for effect in effects.drain(..) {
            runner.apply(effect, now);
        }
        if *load.borrow() != lane.load() {
            load.send_replace(lane.load());
        }
    }
}

impl Runner {
    /// Charges new deliveries to the memory budget. Any that it cannot take at once are left for a fetch.
    fn admit(&self, mut notification: Notification) -> Notification {
        let Notification::Enqueued(deliveries) = &mut notification else {
            return notification;
        };
        let makes_copies = self.settings.target.makes_copies();
        let mut charge = |delivery: &mut Delivery| {
            let is_measured = !makes_copies
                || !is_compressed(delivery.stored.event.encoded_body().content_encoding);
            let bytes = delivery.bytes() + memory::beside_body(delivery.bytes(), makes_copies);
            delivery.charge = is_measured
                .then(|| self.account.try_charge(bytes))
                .flatten();
            delivery.charge.is_some()
        };
        if deliveries.iter_mut().all(&mut charge) {
            return notification;
        }
        Notification::Due {
            urgent: deliveries
                .iter()
                .any(|delivery| delivery.stored.event.urgent),
        }
    }

    fn reconfigure(&mut self, settings: Arc<LaneSettings>) -> Input {
        let new_address = !settings.target.has_same_address(&self.settings.target);
        self.settings = settings;
        Input::Reconfigured {
            policy: self.settings.policy(),
            new_address,
        }
    }

    fn apply(&mut self, effect: Effect, now: Now) {
        match effect {
            Effect::Fetch(request) => {
                let store = self.store.clone();
                let target = self.lease.target.clone();
                let holder = Holder {
                    account: self.account.clone(),
                    makes_copies: self.settings.target.makes_copies(),
                };
                self.fetch = async move {
                    Input::Fetched(store.outbox.fetch_due(target, request, &holder).await)
                }
                .boxed()
                .fuse();
            }
            Effect::Flush(flush) => {
                let route = self.settings.route.clone();
                self.flush = write(flush, self.store.clone(), self.lease.clone(), route)
                    .boxed()
                    .fuse();
            }
            Effect::Send {
                request,
                deliveries,
                connection,
            } => {
                let runs = self.settings.retry.runs_tools.then(|| self.runs.clone());
                let settings = self.settings.clone();
                let clock = self.clock.clone();
                self.requests.push(Box::pin(async move {
                    let send = |deliveries| match &runs {
                        Some(runs) => Either::Left(runs.send(&settings, deliveries).boxed()),
                        None => Either::Right(settings.target.send(deliveries, connection, &clock)),
                    };
                    let result = match telemetry::tracer() {
                        Some(tracer) => {
                            traces::send(tracer, &settings.route.target, deliveries, &clock, send)
                                .boxed()
                                .await
                        }
                        None => send(deliveries).await,
                    };
                    Input::Sent { request, result }
                }));
            }
            Effect::Connect => {
                let settings = self.settings.clone();
                self.requests.push(Box::pin(async move {
                    Input::Connected(settings.target.connect().await)
                }));
            }
            Effect::AbortRequests => self.requests.clear(),
            Effect::WakeAt(at) => {
                let clock = self.clock.clone();
                self.timer = WhenWoken::new(Box::pin(async move { clock.sleep_until(at).await }))
                    .map(|()| Input::Tick)
                    .boxed()
                    .fuse();
            }
            Effect::Report(report) => self.telemetry.record(report, now.uptime),
            Effect::Exit => self.exited = true,
        }
    }
}

/// Carries out a flush. The simulator uses this too.
pub async fn write(flush: Flush, store: Store, lease: LaneLease, route: Route) -> Input {
    let written = async {
        if !flush.batch.completions.is_empty() || flush.batch.state.is_some() {
            store.outbox.complete(lease.clone(), flush.batch).await?;
        }
        match flush.task {
            Some(task) => store.outbox.run_lane_task(&lease, &route, task).await,
            None => Ok(None),
        }
    };
    Input::Flushed(written.await)
}
