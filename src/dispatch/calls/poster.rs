//! Posts the stored results of a tools target to Omnara, until Omnara has taken each of them.
//!
//! It runs beside the lane and not in it, so that results still reach Omnara while the app is down or the
//! target is paused, and so that Omnara's failures are never counted against the app. Posting a result twice
//! is harmless, because Omnara keeps the first.
//!
//! A post that fails backs off by the lane's retry policy, and its backoff is stored. Retries have their own share of the
//! requests, so no number of them delays a new result.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join;
use tokio::sync::mpsc;

use super::tasks::run_all;
use crate::dispatch::lane::{EndedAttempt, RetryPolicy};
use crate::model::{Attempt, EventId, Outcome, Posted, Transition};
use crate::omnara::project::Error;
use crate::omnara::result;
use crate::store::{self, Store, UnpostedCall};
use crate::targets::Tools;
use crate::time::{Clock, Uptime};

/// This many new results can be on their way at once, and as many retries.
const POSTS_AT_ONCE: usize = 16;
/// While posts are failing, retries start this far apart, which spares Omnara's limit on writes.
const RETRY_SPACING: Duration = Duration::from_millis(500);

/// Why a result could not be posted, or `None` if no result is failing.
pub async fn last_error(store: &Store, target: &str) -> store::Result<Option<String>> {
    let error = store.metadata(store::results_subject(target)).await?;
    Ok(error.filter(|error| !error.is_empty()))
}

pub struct Poster<'a> {
    pub target: &'a Arc<str>,
    pub tools: &'a dyn Tools,
    pub policy: RetryPolicy,
    pub store: &'a Store,
    pub clock: &'a Clock,
}

/// The outer result is the store's, and the inner one is Omnara's.
type EndedPost = (EventId, store::Result<Result<(), Error>>);

/// Decides which results to post now.
#[derive(Default)]
struct Schedule {
    /// Whether each post that is on its way is a retry.
    in_flight: BTreeMap<EventId, bool>,
    /// Set while the latest post has failed.
    next_retry: Option<Uptime>,
}

enum Admission {
    Now,
    At(Uptime),
    AfterAnotherPost,
}

impl Schedule {
    /// `due_at` is set for a retry.
    fn admit(&mut self, event: EventId, due_at: Option<Uptime>, now: Uptime) -> Admission {
        let is_retry = due_at.is_some();
        let alike = self
            .in_flight
            .values()
            .filter(|&&other| other == is_retry)
            .count();
        if self.in_flight.contains_key(&event) || alike >= POSTS_AT_ONCE {
            return Admission::AfterAnotherPost;
        }
        if is_retry {
            if let Some(later) = due_at.max(self.next_retry).filter(|&at| at > now) {
                return Admission::At(later);
            }
            self.next_retry = self.next_retry.map(|_| now + RETRY_SPACING);
        }
        self.in_flight.insert(event, is_retry);
        Admission::Now
    }

    fn on_ended(&mut self, event: EventId, has_failed: bool, now: Uptime) {
        self.in_flight.remove(&event);
        self.next_retry = has_failed.then(|| self.next_retry.unwrap_or(now + RETRY_SPACING));
    }
}

impl Poster<'_> {
    /// This never returns.
    pub async fn run(&self) {
        let (report, ended) = mpsc::unbounded_channel();
        let (posts, new_posts) = mpsc::unbounded_channel();
        let report = &report;
        let start =
            |call| _ = posts.send(async move { _ = report.send(self.post_and_record(call).await) });
        join(run_all(new_posts), self.schedule(start, ended)).await;
    }

    async fn schedule(
        &self,
        start: impl Fn(UnpostedCall),
        mut ended: mpsc::UnboundedReceiver<EndedPost>,
    ) {
        let Self {
            target,
            store,
            clock,
            ..
        } = *self;
        let subject = store::results_subject(target);
        let mut notifications = store.subscribe(subject.as_str().into());
        for outcome in ["answered", "gave_up", "not_needed", "refused", "error"] {
            self.count(outcome, 0);
        }
        let health = store
            .task_failures()
            .task(format!("post the tool results of {target}"));
        let mut schedule = Schedule::default();
        let mut ended_posts = Vec::new();
        let (mut error, mut saved_error) = (String::new(), None);
        loop {
            while notifications.try_recv().is_ok() {}
            let read = store
                .agents
                .unposted_calls(target.clone(), POSTS_AT_ONCE * 2)
                .await;
            health.record(&read);
            let mut wake_at = read.is_err().then(|| clock.uptime() + RETRY_SPACING);
            if read
                .as_ref()
                .is_ok_and(|calls| calls.iter().all(|call| call.row.backoff.retry_at.is_none()))
            {
                error.clear();
            }
            for call in read.unwrap_or_default() {
                match schedule.admit(call.row.id.event, self.due_at(&call), clock.uptime()) {
                    Admission::Now => start(call),
                    Admission::AfterAnotherPost => {}
                    Admission::At(later) => wake_at = wake_at.into_iter().chain([later]).min(),
                }
            }
            if saved_error.as_ref() != Some(&error) {
                let saved = store.set_metadata(subject.clone(), error.clone()).await;
                saved_error = saved.is_ok().then(|| error.clone());
            }
            tokio::select! {
                biased;
                _ = ended.recv_many(&mut ended_posts, usize::MAX) => {}
                Some(_) = notifications.recv() => {}
                () = clock.sleep_until(wake_at.unwrap_or_default()), if wake_at.is_some() => {}
            }
            // A post counts as in flight until just before a read, because an earlier read may still show it as due.
            for (event, recorded) in ended_posts.drain(..) {
                health.record(&recorded);
                schedule.on_ended(event, !matches!(recorded, Ok(Ok(()))), clock.uptime());
                if let Ok(Err(cause)) = recorded {
                    error = cause.to_string();
                }
            }
        }
    }

    /// After the clock has been set back, a stored time can be far off. A wait that is longer than any backoff is therefore ignored.
    fn due_at(&self, call: &UnpostedCall) -> Option<Uptime> {
        let wait = call.row.backoff.retry_at?.since(self.clock.timestamp());
        Some(
            self.clock.uptime()
                + if wait > self.policy.max_delay {
                    Duration::ZERO
                } else {
                    wait
                },
        )
    }

    fn count(&self, outcome: &'static str, posts: u64) {
        metrics::counter!("hookhold_tool_result_posts_total", "target" => self.target.clone(), "outcome" => outcome).increment(posts);
    }

    async fn post_and_record(&self, call: UnpostedCall) -> EndedPost {
        let recorded = self.post(&call).await;
        if recorded.is_err() {
            // The store still shows the result as due, so it would be posted again at once.
            self.clock
                .sleep(self.policy.first_delay.max(RETRY_SPACING))
                .await;
        }
        (call.row.id.event, recorded)
    }

    async fn post(&self, call: &UnpostedCall) -> store::Result<Result<(), Error>> {
        let UnpostedCall { row, call: id } = call;
        let agents = &self.store.agents;
        let body = match row.gave_up {
            Some(cause) => Some(result::failed(&cause.message_for_agent(row.runs > 0)).body),
            None => {
                agents
                    .tool_result(row.id.event, self.target.clone())
                    .await?
            }
        };
        let posted = match id.as_ref().zip(body) {
            Some((id, _))
                if row.gave_up.is_some()
                    && row.runs == 0
                    && agents
                        .is_answered_elsewhere(row.id.clone(), id.call.clone())
                        .await? =>
            {
                Ok(Posted::NotNeeded(
                    "this was not posted, because another delivery answers the call".into(),
                ))
            }
            Some((id, body)) => self.tools.post_result(id, body, self.clock).await,
            None => Ok(Posted::NotNeeded("there is nothing left to post".into())),
        };
        let outcome = match (&posted, row.gave_up) {
            (Err(_), _) => "error",
            (Ok(Posted::Refused(_)), _) => "refused",
            (Ok(Posted::NotNeeded(_)), _) => "not_needed",
            (Ok(Posted::Taken), Some(_)) => "gave_up",
            (Ok(Posted::Taken), None) => "answered",
        };
        self.count(outcome, 1);
        match posted {
            Ok(posted) => agents
                .record_post(row.id.clone(), row.gave_up, posted)
                .await
                .map(Ok),
            Err(cause) => {
                agents
                    .record_failed_post(row.id.clone(), self.after_failure(call, &cause))
                    .await?;
                Ok(Err(cause))
            }
        }
    }

    fn after_failure(&self, call: &UnpostedCall, cause: &Error) -> Transition {
        let now = self.clock.timestamp();
        let ended = EndedAttempt {
            attempt: &Attempt::default(),
            // A failure of the whole API is never the result's fault, so it never makes the relay give up.
            outcome: if let Error::Failed(_) = cause {
                Outcome::Denied
            } else {
                Outcome::Rejected
            },
            is_probe: false,
            is_holding: false,
            now,
            lane_time: now,
        };
        self.policy
            .transition(call.row.id.event, &call.row.backoff, &ended)
            .unwrap_or(Transition::Unchanged)
    }
}
