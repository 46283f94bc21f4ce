//! The writer's thread. It writes events until none is waiting, commits once, and then answers each caller.
//! The next batch gathers while this one syncs, so group commit needs no timer.

use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use super::connection::run_now;
use super::inbox::{Inbox, Job, ScrubRequest};
use super::writer::Writer;
use crate::store::context::Context;
use crate::store::error::{Error, Result};
use crate::store::insert_queue::{self, InsertFn, InsertRequest, Inserted};
use crate::store::notifier::PendingNotifications;
use crate::store::transaction::{Txn, WriteFn};

const MAINTAIN_EVERY: Duration = Duration::from_millis(500);
/// After a commit of this many requests, more are about to arrive. Other writes then wait for those, for up to this long,
/// because a sync of their own would delay them. An event never waits.
const BUSY_REQUESTS: usize = 8;
const WAIT_WHILE_BUSY: Duration = Duration::from_millis(1);

/// A write operation, with its arguments and its caller.
pub struct Call<A, T> {
    pub args: A,
    pub operation: WriteFn<A, T>,
    pub result: Option<T>,
    pub reply: oneshot::Sender<Result<T>>,
}

impl<A: Send, T: Send> Job for Call<A, T> {
    fn run(&mut self, txn: &mut Txn) -> Result<()> {
        self.result = Some(run_now((self.operation)(txn, &self.args))?);
        Ok(())
    }

    fn finish(self: Box<Self>, committed: Result<()>) {
        let _ = self
            .reply
            .send(committed.and(self.result.ok_or(Error::Stopped)));
    }
}

/// The insert requests of one transaction. Each run stores those that have no result yet.
struct Inserts {
    insert: InsertFn,
    requests: Vec<InsertRequest>,
    /// How many of the requests have been stored, and a result for each of their events.
    written: usize,
    results: Vec<Inserted>,
}

impl Inserts {
    fn new(insert: InsertFn, requests: Vec<InsertRequest>) -> Self {
        Self {
            insert,
            requests,
            written: 0,
            results: Vec::new(),
        }
    }
}

impl Job for Inserts {
    fn run(&mut self, txn: &mut Txn) -> Result<()> {
        let unwritten = &self.requests[self.written..];
        let results = run_now(insert_queue::insert_requests(txn, self.insert, unwritten))?;
        self.results.extend(results);
        self.written = self.requests.len();
        Ok(())
    }

    fn finish(self: Box<Self>, committed: Result<()>) {
        insert_queue::answer_all(self.requests, committed.and(Ok(self.results)));
    }
}

pub struct Committer {
    pub writer: Writer,
    pub inbox: Inbox,
    pub context: Context,
    pub runtime: tokio::runtime::Handle,
}

impl Committer {
    pub fn run(mut self) {
        // This is `None` while there is nothing to maintain, so that an idle relay does not wake up.
        let mut maintain_at = Some(Instant::now());
        let mut idle = true;
        let mut last_requests = 0;
        while self.writer.failure().is_none() && !(self.inbox.is_closing && self.inbox.is_empty()) {
            let wait = maintain_at.map_or(Duration::MAX, |at| {
                at.saturating_duration_since(Instant::now())
            });
            if wait.is_zero() {
                maintain_at = self.maintain(idle).then(|| Instant::now() + MAINTAIN_EVERY);
                idle = true;
                continue;
            }
            self.inbox.receive(if self.inbox.new_limit.is_some() {
                Duration::ZERO
            } else {
                wait
            });
            if let Some(settings) = self.inbox.new_limit.take() {
                if let Err(cause) = self.writer.set_limit(&settings) {
                    self.report(&cause);
                }
                self.context
                    .health
                    .set_usage(self.writer.driver.space.usage());
            }
            if self.inbox.is_empty() {
                continue;
            }
            let scrubs = std::mem::take(&mut self.inbox.scrubs);
            self.context.health.set_busy(Some(Instant::now()));
            last_requests = self.commit_batch(last_requests >= BUSY_REQUESTS);
            self.writer.after_commit();
            for ScrubRequest { step, reply } in scrubs {
                let _ = reply.send(step.run(&mut self.writer));
            }
            self.context.health.set_busy(None);
            maintain_at.get_or_insert_with(|| Instant::now() + MAINTAIN_EVERY);
            idle = false;
        }
    }

    /// Returns whether it should be called again, even if nothing is written meanwhile.
    fn maintain(&mut self, idle: bool) -> bool {
        let health = self.context.health.clone();
        health.set_busy(Some(Instant::now()));
        let mut unfinished = self.writer.maintain(idle);
        if health.get().failure.is_some() {
            let failure = self
                .writer
                .probe_commit()
                .and_then(|()| self.probe_write())
                .err();
            unfinished |= failure.is_some();
            health.set_failure(failure);
        }
        health.set_usage(self.writer.driver.space.usage());
        health.set_busy(None);
        unfinished
    }

    fn probe_write(&mut self) -> Result<()> {
        let insert = self.context.insert;
        let written = self
            .writer
            .begin()
            .and_then(|()| run_now(insert_queue::probe_write(&mut self.txn(), insert)));
        self.writer.roll_back(written.as_ref().err());
        written
    }

    fn txn(&mut self) -> Txn<'_> {
        Txn::new(&mut self.writer.driver, self.context.clock.timestamp())
    }

    /// Stores the requests, and those that arrive meanwhile, so that a burst is read and written on two cores at once.
    fn insert_until_idle(&mut self, inserts: &mut Inserts) -> Result<PendingNotifications> {
        let Self {
            writer,
            inbox,
            context,
            ..
        } = self;
        let mut txn = Txn::new(&mut writer.driver, context.clock.timestamp());
        while inserts.written < inserts.requests.len() {
            inserts.run(&mut txn)?;
            inbox.receive(Duration::ZERO);
            let more = take_inserts(inbox, context, &inserts.requests);
            inserts.requests.extend(more);
            txn.now = context.clock.timestamp();
        }
        run_now(txn.finish())
    }

    fn run_job(&mut self, job: &mut dyn Job) -> Result<PendingNotifications> {
        let mut txn = self.txn();
        job.run(&mut txn).and_then(|()| run_now(txn.finish()))
    }

    /// Returns the number of insert requests in the batch.
    fn commit_batch(&mut self, is_busy: bool) -> usize {
        let insert = self.context.insert;
        let mut jobs = std::mem::take(&mut self.inbox.jobs);
        let mut inserts = Inserts::new(insert, take_inserts(&mut self.inbox, &self.context, &[]));
        if jobs.is_empty() && inserts.requests.is_empty() {
            return 0;
        }
        let committed = self.in_transaction(|committer| {
            let done = jobs.iter_mut().map(|job| committer.run_job(&mut **job));
            let mut notifications = done.collect::<Result<Vec<_>>>()?;
            if is_busy && inserts.requests.is_empty() {
                committer.inbox.receive(WAIT_WHILE_BUSY);
                inserts.requests = take_inserts(&mut committer.inbox, &committer.context, &[]);
            }
            notifications.push(committer.insert_until_idle(&mut inserts)?);
            Ok(notifications)
        });
        let requests = inserts.requests.len();
        match committed {
            Err(cause) if jobs.len() + requests > 1 && !matches!(cause, Error::Unavailable(_)) => {
                // The jobs commit apart from the inserts, because they may still fit on a disk that is full.
                self.commit_separately(jobs);
                let alone = |request| Box::new(Inserts::new(insert, vec![request])) as _;
                self.commit_separately(inserts.requests.into_iter().map(alone).collect());
            }
            _ => self.answer(inserts, jobs, committed),
        }
        requests
    }

    /// Waking a task from another thread can take a system call, so one task answers all the callers. It is queued before the
    /// lanes are woken, so that a busy relay sends acks ahead of deliveries. It waits for the result, so that no caller returns
    /// before its notifications have been sent.
    fn answer(
        &self,
        inserts: Inserts,
        jobs: Vec<Box<dyn Job>>,
        committed: Result<Vec<PendingNotifications>>,
    ) {
        let (send_result, result) = oneshot::channel();
        self.runtime.spawn(async move {
            let result = result.await.unwrap_or(Err(Error::Stopped));
            Box::new(inserts).finish(result.clone());
            for job in jobs {
                job.finish(result.clone());
            }
        });
        let _ = send_result.send(
            self.publish(committed)
                .inspect_err(|cause| self.report(cause)),
        );
    }

    fn publish(&self, committed: Result<Vec<PendingNotifications>>) -> Result<()> {
        for pending in committed? {
            self.context.notifier.publish(pending);
        }
        Ok(())
    }

    /// Runs each job under a savepoint of its own, so that those that fail do not fail the others, and the
    /// batch still needs only one sync.
    fn commit_separately(&mut self, mut jobs: Vec<Box<dyn Job>>) {
        if jobs.is_empty() {
            return;
        }
        let mut results = vec![Ok(()); jobs.len()];
        let committed = self.in_transaction(|committer| {
            let mut notifications = Vec::new();
            for (job, result) in jobs.iter_mut().zip(&mut results) {
                committer.writer.run("SAVEPOINT job")?;
                match committer.run_job(&mut **job) {
                    Ok(pending) => notifications.push(pending),
                    // Some errors make SQLite roll back the whole transaction.
                    Err(cause) if !committer.writer.in_transaction() => return Err(cause),
                    Err(cause) => {
                        committer.writer.roll_back_to("job")?;
                        *result = Err(cause);
                    }
                }
                committer.writer.run("RELEASE job")?;
            }
            Ok(notifications)
        });
        let committed = self.publish(committed);
        for (job, result) in jobs.into_iter().zip(results) {
            job.finish(
                result
                    .and(committed.clone())
                    .inspect_err(|cause| self.report(cause)),
            );
        }
    }

    fn in_transaction(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<Vec<PendingNotifications>>,
    ) -> Result<Vec<PendingNotifications>> {
        let started = Instant::now();
        let worked = self.writer.begin().and_then(|()| work(self));
        worked
            .and_then(|notifications| self.writer.commit().map(|()| notifications))
            .inspect(|_| self.context.commit_durations.record(started.elapsed()))
            .inspect_err(|cause| self.writer.roll_back(Some(cause)))
    }

    fn report(&self, cause: &Error) {
        self.writer.driver.connection.report_damage(cause);
        self.context
            .health
            .set_usage(self.writer.driver.space.usage());
        self.context.health.on_write_error(cause);
    }
}

fn take_inserts(
    inbox: &mut Inbox,
    context: &Context,
    beside: &[InsertRequest],
) -> Vec<InsertRequest> {
    let requests = inbox.take_inserts(beside);
    // An event that is written into a damaged file may never be delivered, so none is acknowledged.
    let Some(damage) = context.health.damage() else {
        return requests;
    };
    insert_queue::answer_all(requests, Err(damage));
    Vec::new()
}
