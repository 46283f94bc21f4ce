//! Runs tool calls. Once its start is stored, a run belongs to this process and not to its lane.
//!
//! A lane that stops, hands over or loses its lease therefore aborts no tool, and loses no answer.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use super::tasks::run_all;
use crate::dispatch::settings::LaneSettings;
use crate::model::{Attempt, AttemptResult, Delivery, GiveUp, Outcome, RunEnd, RunId, SendResult};
use crate::omnara::tool_calls::CallId;
use crate::store::{self, DeliveryId, NewRun, StartedRun, Store};
use crate::targets::{EndedRun, PreparedCall, Tools, Unprepared};
use crate::time::Clock;

pub const RENEW_EVERY: Duration = Duration::from_secs(2);
const RETRY_WRITE_AFTER: Duration = Duration::from_millis(250);
const POST_FROM_MEMORY_EVERY: Duration = Duration::from_secs(3);
/// How long a relay that is stopping waits for tools, and then for the writes that say that it gave up on them.
const ANSWERS_WITHIN: Duration = Duration::from_secs(30);
const LAST_WRITES_WITHIN: Duration = Duration::from_secs(3);

/// The runs of this process. Clones share them.
#[derive(Clone)]
pub struct Runs {
    pub store: Store,
    pub clock: Clock,
    /// Whether other processes may have runs in the same store.
    pub is_shared: bool,
    tasks: mpsc::UnboundedSender<BoxFuture<'static, ()>>,
    in_progress: Arc<Mutex<BTreeSet<RunId>>>,
    abort: CancellationToken,
}

impl Runs {
    /// The future carries out the runs. It ends once every clone is dropped and every run has ended, or some time after `stop`.
    pub fn new(
        store: Store,
        clock: Clock,
        is_shared: bool,
        stop: CancellationToken,
    ) -> (Self, impl Future<Output = ()>) {
        let (tasks, new_tasks) = mpsc::unbounded_channel();
        let runs = Self {
            store,
            clock: clock.clone(),
            is_shared,
            tasks,
            in_progress: Arc::default(),
            abort: CancellationToken::new(),
        };
        let (abort, in_progress) = (runs.abort.clone(), runs.in_progress.clone());
        let time_limit = async move {
            stop.cancelled().await;
            if let in_flight @ 1.. = in_progress.lock().len() {
                tracing::info!(in_flight, "waiting for the answers of tools");
            }
            clock.sleep(ANSWERS_WITHIN).await;
            abort.cancel();
            clock.sleep(LAST_WRITES_WITHIN).await;
        };
        let work = async {
            tokio::select! {
                biased;
                () = run_all(new_tasks) => {}
                () = time_limit => {}
            }
        };
        (runs, work)
    }

    pub fn is_in_progress(&self, run: RunId) -> bool {
        self.in_progress.lock().contains(&run)
    }

    /// Makes one attempt at the first delivery. Dropping the future does not end a run that has begun.
    pub async fn send(
        &self,
        settings: &Arc<LaneSettings>,
        mut deliveries: Vec<Delivery>,
    ) -> SendResult {
        let Some(tools) = settings.target.tools().filter(|_| !deliveries.is_empty()) else {
            return SendResult {
                unsent: deliveries,
                ..SendResult::default()
            };
        };
        let delivery = deliveries.remove(0);
        let id = DeliveryId {
            event: delivery.stored.id,
            target: settings.route.target.clone(),
        };
        let prepared = match settings.target.refusal(&delivery, self.clock.timestamp()) {
            Some((cause, error)) => Err(Unprepared::Failed {
                outcome: Outcome::PermanentFailure(cause),
                error: error.into(),
            }),
            None => tools.prepare(&delivery, &self.clock).await,
        };
        let event = id.event;
        let result = match prepared {
            Ok(call) => {
                let allowed_runs = settings
                    .retry
                    .max_attempts
                    .filter(|_| call.is_idempotent)
                    .unwrap_or(1);
                let new = NewRun {
                    delivery: id,
                    id: RunId(fastrand::i64(..)),
                    call: call.id.call.clone(),
                    allowed_runs,
                };
                self.spawn(tools.clone(), delivery, call, new).await.ok()
            }
            Err(unprepared) => Some(self.without_running(id, delivery, unprepared).await),
        };
        SendResult {
            stale: result.is_none().then_some(event).into_iter().collect(),
            results: result.into_iter().collect(),
            unsent: deliveries,
        }
    }

    async fn without_running(
        &self,
        id: DeliveryId,
        delivery: Delivery,
        why: Unprepared,
    ) -> AttemptResult {
        let now = self.clock.timestamp();
        match why {
            Unprepared::Failed { outcome, error } => {
                AttemptResult::new(delivery, Attempt::failed(now, &error), outcome)
            }
            Unprepared::Skipped {
                reason,
                missed_tool,
            } => {
                let attempt =
                    Attempt::skipped(now, &format!("{reason}, so the app was not called"));
                self.keep_writing(&id, || {
                    self.store
                        .agents
                        .skip_call(id.clone(), attempt.clone(), missed_tool.clone())
                })
                .await;
                AttemptResult {
                    is_recorded: true,
                    ..AttemptResult::new(delivery, attempt, Outcome::Delivered)
                }
            }
        }
    }

    /// The returned channel closes with no result if the store does not let the call start.
    fn spawn(
        &self,
        tools: Arc<dyn Tools>,
        delivery: Delivery,
        call: PreparedCall,
        new: NewRun,
    ) -> oneshot::Receiver<AttemptResult> {
        let (lane, result) = oneshot::channel();
        let runs = self.clone();
        let task = async move {
            runs.in_progress.lock().insert(new.id);
            let start = || runs.store.agents.start_run(new.clone());
            if let Some(started) = runs.keep_writing(&new.delivery, start).await {
                let run = Run {
                    runs: &runs,
                    tools: &*tools,
                    id: &new.delivery,
                    call: call.id.clone(),
                    started,
                };
                let work = async {
                    // If the lane has stopped during the start, the call is left for the next one.
                    match lane.is_closed() {
                        true => run.store_end(None, &RunEnd::NotRun).await,
                        false => _ = lane.send(run.send(delivery, call).await),
                    }
                };
                tokio::select! {
                    biased;
                    () = work => {}
                    () = runs.keep_renewing(&new.delivery, new.id), if runs.is_shared => {}
                }
            }
            runs.in_progress.lock().remove(&new.id);
        };
        let _ = self.tasks.send(task.boxed());
        result
    }

    async fn keep_renewing(&self, id: &DeliveryId, run: RunId) {
        loop {
            self.clock.sleep(RENEW_EVERY).await;
            self.keep_writing(id, || self.store.agents.renew_run(id.clone(), run))
                .await;
        }
    }

    /// Repeats a write until it succeeds. The call keeps its place in `concurrency` meanwhile, which bounds the answers in memory.
    async fn keep_writing<T, F: Future<Output = store::Result<T>>>(
        &self,
        id: &DeliveryId,
        write: impl Fn() -> F,
    ) -> T {
        let mut health = None;
        loop {
            let written = write().await;
            if written.is_err() || health.is_some() {
                let work = || format!("record a tool call of {}", id.target);
                health
                    .get_or_insert_with(|| self.store.task_failures().task(work()))
                    .record(&written);
            }
            match written {
                Ok(value) => return value,
                Err(_) => self.clock.sleep(RETRY_WRITE_AFTER).await,
            }
        }
    }
}

/// A run whose start is stored.
struct Run<'a> {
    runs: &'a Runs,
    tools: &'a dyn Tools,
    id: &'a DeliveryId,
    call: CallId,
    started: StartedRun,
}

impl Run<'_> {
    /// An attempt that may be followed by another is left for the lane to record, together with its backoff.
    async fn send(&self, delivery: Delivery, call: PreparedCall) -> AttemptResult {
        let Runs { clock, abort, .. } = self.runs;
        let sent_at = clock.timestamp();
        let ended = abort
            .run_until_cancelled(self.tools.run(&delivery, call, clock))
            .await;
        let EndedRun {
            attempt,
            outcome,
            end,
        } = ended.unwrap_or_else(|| EndedRun {
            attempt: Attempt {
                duration: clock.timestamp().since(sent_at),
                ..Attempt::failed(sent_at, "the relay stopped before the tool answered")
            },
            outcome: Outcome::Rejected,
            end: RunEnd::NoResult(GiveUp::Interrupted),
        });
        let (outcome, is_recorded) = match end {
            RunEnd::Answered(_) | RunEnd::Accepted => (outcome, true),
            RunEnd::NoResult(cause) if self.started.is_last => {
                (Outcome::PermanentFailure(cause), true)
            }
            RunEnd::NoResult(_) | RunEnd::NotRun => (outcome, false),
        };
        self.store_end(is_recorded.then_some(&attempt), &end).await;
        AttemptResult {
            is_recorded,
            ..AttemptResult::new(delivery, attempt, outcome)
        }
    }

    /// An answer for which the store has no space is posted from memory, so that its agent does not wait for a backlog.
    async fn store_end(&self, attempt: Option<&Attempt>, end: &RunEnd) {
        let Self {
            runs, id, started, ..
        } = *self;
        let agents = &runs.store.agents;
        let write = || async {
            let written = agents
                .end_run(id.clone(), started, attempt.cloned(), end.clone())
                .await;
            let (
                Err(
                    store::Error::OverMaxSize
                    | store::Error::LargerThanMaxSize
                    | store::Error::DiskFull,
                ),
                RunEnd::Answered(result),
            ) = (&written, end)
            else {
                return written;
            };
            let Ok(posted) = self
                .tools
                .post_result(&self.call, result.body.clone(), &runs.clock)
                .await
            else {
                runs.clock.sleep(POST_FROM_MEMORY_EVERY).await;
                return written;
            };
            agents
                .end_posted_run(
                    id.clone(),
                    started,
                    attempt.cloned(),
                    result.summary.clone(),
                    posted,
                )
                .await
        };
        runs.keep_writing(id, write).await;
    }
}
