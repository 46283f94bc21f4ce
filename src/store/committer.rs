//! The writer's thread. It takes all that is waiting, commits once, then answers each caller. The next
//! batch gathers while this one syncs, so there is no timer.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::engine::{Engine, Health};
use super::notice::{Board, Outbox};
use super::sql::Sql;
use super::tally::Tallies;
use super::writer::{Intake, Job, Txn, Work};
use super::{Error, Result, accept};
use crate::clock::Clock;
use crate::event::{Arrival, Destination, Event};

const BATCH_JOBS: usize = 1024;
const BATCH_BYTES: usize = 8 << 20;
const UPKEEP_EVERY: Duration = Duration::from_millis(500);

#[derive(Default)]
struct Batch {
    intakes: Vec<Intake>,
    jobs: Vec<Box<dyn Job>>,
}

pub struct Committer {
    engine: Box<dyn Engine>,
    clock: Clock,
    board: Board,
    health: Arc<Mutex<Health>>,
    commits: metrics::Histogram,
    /// The problem last logged.
    problem: Option<String>,
}

impl Committer {
    pub fn new(engine: Box<dyn Engine>, clock: Clock, board: Board, health: Arc<Mutex<Health>>) -> Self {
        let commits = metrics::histogram!("hookhold_commit_duration_seconds");
        Self { engine, clock, board, health, commits, problem: None }
    }

    pub fn run(mut self, waiting: &mpsc::Receiver<Work>) {
        let (mut upkeep_at, mut idle) = (Some(Instant::now()), true);
        loop {
            let first = match upkeep_at.map(|at| at.saturating_duration_since(Instant::now())) {
                Some(Duration::ZERO) => {
                    upkeep_at = self.upkeep(idle).then(|| Instant::now() + UPKEEP_EVERY);
                    idle = true;
                    continue;
                }
                Some(wait) => match waiting.recv_timeout(wait) {
                    Err(mpsc::RecvTimeoutError::Timeout) => continue,
                    received => received.unwrap_or(Work::Close),
                },
                None => waiting.recv().unwrap_or(Work::Close),
            };
            let (batch, closing) = gather(std::iter::once(first).chain(waiting.try_iter()));
            self.settle(batch);
            if closing {
                return;
            }
            upkeep_at.get_or_insert_with(|| Instant::now() + UPKEEP_EVERY);
            idle = false;
        }
    }

    fn upkeep(&mut self, idle: bool) -> bool {
        self.health.lock().busy_since = Some(Instant::now());
        let again = self.engine.upkeep(idle);
        let failed = self.health.lock().failure.is_some();
        let failure = match failed {
            true => self.engine.probe().and_then(|()| self.rehearse()).err(),
            false => self.engine.needs_watching().then(|| self.engine.probe().err()).flatten(),
        };
        let again = again || failure.is_some() || self.engine.needs_watching();
        self.report(failure);
        again
    }

    /// Takes in a made-up event and rolls it back: a database can answer, and yet have a table that fails.
    fn rehearse(&mut self) -> Result<()> {
        let event =
            Event { agent: Some(String::new()), sequence: Some(1), verified: true, ..Event::default() };
        let destinations = vec![Destination { target: "".into(), order_wait: None, failure: None }];
        let arrival = Arrival { event: event.into(), destinations, ..Arrival::default() };
        let taken = self.engine.begin().and_then(|()| accept::accept(&mut self.txn(), &[&arrival]));
        self.engine.roll_back(taken.as_ref().err());
        taken.map(drop)
    }

    fn txn(&mut self) -> Txn<'_> {
        Txn {
            keeps_history: self.engine.keeps_history(),
            sql: Sql(self.engine.session()),
            now: self.clock.now(),
            tallies: Tallies::default(),
            outbox: Outbox::default(),
        }
    }

    fn settle(&mut self, mut batch: Batch) {
        if batch.intakes.is_empty() && batch.jobs.is_empty() {
            return;
        }
        let started = Instant::now();
        self.health.lock().busy_since = Some(started);
        let committed = self.commit(&mut batch);
        if let Err(cause) = &committed {
            self.engine.roll_back(Some(cause));
        }
        self.health.lock().busy_since = None;
        match &committed {
            Ok(()) => self.commits.record(started.elapsed()),
            Err(cause @ Error::Unavailable(_)) => self.report(Some(cause.clone())),
            // One bad item must not fail the others.
            Err(_) if batch.intakes.len() + batch.jobs.len() > 1 => {
                batch
                    .jobs
                    .into_iter()
                    .for_each(|job| self.settle(Batch { jobs: vec![job], intakes: vec![] }));
                batch
                    .intakes
                    .into_iter()
                    .for_each(|one| self.settle(Batch { intakes: vec![one], jobs: vec![] }));
                return;
            }
            Err(Error::Fenced) => {}
            Err(cause) => self.report(Some(cause.clone())),
        }
        for job in batch.jobs {
            job.finish(committed.clone());
        }
        for intake in batch.intakes {
            if intake.result.is_err() && committed.is_ok() {
                let failure = self.health.lock().failure.clone();
                self.report(failure);
            }
            let _ = intake.reply.send(committed.clone().and(intake.result));
        }
    }

    fn commit(&mut self, batch: &mut Batch) -> Result<()> {
        self.engine.begin()?;
        let (mut admitted, mut bytes, mut events) = (Vec::new(), 0, 0);
        for intake in &mut batch.intakes {
            match self.engine.admit(bytes + intake.bytes, events + intake.arrivals.len()) {
                Ok(()) => {
                    (bytes, events) = (bytes + intake.bytes, events + intake.arrivals.len());
                    admitted.push(intake);
                }
                Err(refusal) => intake.result = Err(refusal),
            }
        }
        let mut txn = self.txn();
        for job in &mut batch.jobs {
            job.run(&mut txn)?;
        }
        let arrivals = Vec::from_iter(admitted.iter().flat_map(|intake| &intake.arrivals));
        let mut accepted = accept::accept(&mut txn, &arrivals)?.into_iter();
        for intake in admitted {
            intake.result = Ok(accepted.by_ref().take(intake.arrivals.len()).collect());
        }
        txn.tallies.save(&mut txn.sql)?;
        let outbox = txn.outbox;
        self.engine.commit(&outbox, &self.board)?;
        self.board.post(outbox);
        Ok(())
    }

    /// Publishes the store's health, and logs only what has changed in it.
    fn report(&mut self, failure: Option<Error>) {
        let health = Health { usage: self.engine.usage(), failure, busy_since: None };
        let problem = health.problem();
        match (&self.problem, &problem) {
            (None, Some(cause)) => {
                tracing::error!(%cause, "cannot store events; answering 503 until that passes")
            }
            (Some(_), None) => tracing::info!("storing events again"),
            _ => {}
        }
        self.problem = problem;
        let nearly_full = health.usage.nearly_full;
        if !std::mem::replace(&mut *self.health.lock(), health).usage.nearly_full && nearly_full {
            tracing::warn!("the store is nearly full; `hookhold status` shows what each target holds");
        }
    }
}

/// One batch, and whether to close after it.
fn gather(waiting: impl Iterator<Item = Work>) -> (Batch, bool) {
    let (mut batch, mut bytes) = (Batch::default(), 0);
    for work in waiting.take(BATCH_JOBS) {
        match work {
            // Its sender has been told that it was not stored, and will send it again.
            Work::Intake(intake) if intake.reply.is_closed() => {}
            Work::Intake(intake) => {
                bytes += intake.bytes;
                batch.intakes.push(intake);
            }
            Work::Job(job) => batch.jobs.push(job),
            Work::Close => return (batch, true),
        }
        if bytes >= BATCH_BYTES {
            break;
        }
    }
    (batch, false)
}
