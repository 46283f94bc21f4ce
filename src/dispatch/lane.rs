//! One target's lane. It sleeps until a commit, an answer or a due time wakes it.
//!
//! While it keeps up, new deliveries come straight from the commit. Once it is `behind` it reads them back
//! from the store instead, a little ahead of need.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, OptionFuture};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::books::Books;
use super::breaker::{Breaker, Permit};
use super::hand::Hand;
use super::journal::Journal;
use super::pace::Pace;
use super::retry::Moment;
use super::{LaneSettings, rethrown};
use crate::clock::{Clock, Millis};
use crate::event::{Attempt, Delivery, Next, Outcome, Settlement};
use crate::store::{self, Claimed, Lease, Ledger, Notice, Notices, Store, Wanted};
use crate::target::{Report, Verdict};

/// How many deliveries are read at once, unless the target takes more in one request.
const READ_AHEAD: usize = 256;
const MOST_READY: usize = 1024;
const BYTES_IN_FLIGHT: usize = 64 << 20;
const STORE_RETRY: Millis = 250;
/// How long attempts in flight may take once the lane is told to stop, and then their records.
const FINISH_WITHIN: Duration = Duration::from_secs(15);
const RECORD_WITHIN: Duration = Duration::from_secs(3);

struct Flight {
    report: Report,
    probe: bool,
    bytes: usize,
}

struct Lane {
    name: Arc<str>,
    store: Store,
    lease: Lease,
    clock: Clock,
    settings: Arc<LaneSettings>,
    notices: Notices,
    hand: Hand,
    books: Books,
    breaker: Breaker,
    pace: Pace,
    journal: Journal,
    flights: JoinSet<Flight>,
    bytes_in_flight: usize,
    probes_in_flight: usize,
    /// The last event probed with, and whether it had never been tried.
    last_probe: (i64, bool),
    claim: Option<BoxFuture<'static, store::Result<Claimed>>>,
    /// Offered while a claim was out. They are next in line if it empties the store.
    offered_meanwhile: Vec<Delivery>,
    /// Recorded, but still held: a claim that is out may have read them as pending.
    done_with: Vec<i64>,
    /// The store may hold due deliveries that are not in hand.
    behind: bool,
    /// Whether `books.state.paused` is known to be current.
    informed: bool,
    /// By the wall clock.
    next_due: Option<Millis>,
    /// By uptime, after the store has failed.
    no_claim_before: Millis,
}

pub async fn run(
    name: Arc<str>,
    store: Store,
    lease: Lease,
    clock: Clock,
    mut settings: watch::Receiver<Arc<LaneSettings>>,
    stop: CancellationToken,
) {
    let state = loop {
        match stop.run_until_cancelled(store.lane_state(name.clone())).await {
            None => return,
            Some(Ok(state)) => break state,
            Some(Err(_)) => tokio::time::sleep(Duration::from_secs(1)).await,
        }
    };
    let mut lane = Lane {
        notices: store.notices(name.clone()),
        books: Books::new(name.clone(), store.clone(), lease.clone(), state),
        journal: Journal::new(name.clone()),
        settings: settings.borrow_and_update().clone(),
        name,
        store,
        lease,
        clock,
        hand: Hand::default(),
        breaker: Breaker::default(),
        pace: Pace::default(),
        flights: JoinSet::new(),
        bytes_in_flight: 0,
        probes_in_flight: 0,
        last_probe: (0, false),
        claim: None,
        offered_meanwhile: Vec::new(),
        done_with: Vec::new(),
        behind: true,
        informed: false,
        next_due: None,
        no_claim_before: 0,
    };
    stop.run_until_cancelled(lane.work(&mut settings)).await;
    lane.finish().await;
}

impl Lane {
    async fn work(&mut self, settings: &mut watch::Receiver<Arc<LaneSettings>>) {
        let clock = self.clock.clone();
        loop {
            let wake_at = self.advance();
            tokio::select! {
                // Notices first: an offer must be seen while its delivery, if it was claimed, is still held.
                biased;
                Some(notice) = self.notices.recv() => self.hear(notice),
                written = self.books.written() => self.recorded(written),
                Some(claimed) = OptionFuture::from(self.claim.as_mut()) => self.claimed(claimed),
                Some(flight) = self.flights.join_next() => self.land_all(rethrown(flight)),
                Ok(()) = settings.changed() => self.reconfigure(settings.borrow_and_update().clone()),
                Some(()) = OptionFuture::from(wake_at.map(|at| clock.sleep_until_uptime(at))) => {}
            }
        }
    }

    async fn finish(&mut self) {
        self.notices.close();
        self.journal.finishing(self.flights.len());
        let land = async |lane: &mut Self| {
            loop {
                lane.books.start_write_now();
                if lane.flights.is_empty() && lane.books.is_balanced() {
                    return;
                }
                tokio::select! {
                    Some(flight) = lane.flights.join_next() => lane.land_all(rethrown(flight)),
                    _ = lane.books.written() => {}
                }
            }
        };
        let patience = if self.flights.is_empty() { Duration::ZERO } else { FINISH_WITHIN };
        let _ = tokio::time::timeout(patience, land(self)).await;
        // These stay pending, and are sent again after the restart.
        self.flights.shutdown().await;
        let _ = tokio::time::timeout(RECORD_WITHIN, land(self)).await;
    }

    /// Starts all that can start now. Returns the uptime at which something else can.
    fn advance(&mut self) -> Option<Millis> {
        while let Ok(notice) = self.notices.try_recv() {
            self.hear(notice);
        }
        if self.claim.is_none() {
            for event in self.done_with.drain(..) {
                self.behind |= self.hand.forget(event);
            }
        }
        let (now, uptime) = (self.clock.now(), self.clock.uptime());
        self.behind |= self.next_due.take_if(|due| *due <= now).is_some();
        if self.informed {
            self.books.keep_time(self.breaker.is_holding(), now);
        }
        let write_at = self.books.start_write(uptime);
        if !self.lease.holds() {
            self.reconsider();
            return Some(uptime + STORE_RETRY);
        }
        let waits = [
            write_at,
            self.launch(uptime),
            self.start_claim(uptime),
            self.next_due.map(|due| uptime + (due - now)),
        ];
        waits.into_iter().flatten().min()
    }

    fn hear(&mut self, notice: Notice) {
        match notice {
            Notice::Wake => self.behind = true,
            Notice::Reconsider => self.reconsider(),
            Notice::Offer(deliveries) => deliveries.into_iter().for_each(|delivery| self.consider(delivery)),
        }
    }

    fn reconsider(&mut self) {
        self.put_down();
        self.hand.doubt_all();
        self.informed = false;
    }

    fn put_down(&mut self) {
        self.hand.put_down();
        self.offered_meanwhile.clear();
        (self.claim, self.behind) = (None, true);
    }

    fn consider(&mut self, offered: Delivery) {
        let flowing = self.informed && !self.books.state.paused && !self.breaker.is_holding();
        let waiting = self.hand.ready() + self.offered_meanwhile.len();
        let meanwhile = || self.offered_meanwhile.iter().map(Delivery::bytes).sum::<usize>();
        let room = waiting < MOST_READY && offered.bytes() + meanwhile() <= self.hand.room_in_bytes();
        match (flowing && room, offered.stored.event.urgent) {
            (true, true) => self.hand.take(offered),
            (true, false) if !self.behind && self.claim.is_some() => self.offered_meanwhile.push(offered),
            (true, false) if !self.behind => self.hand.take(offered),
            // What was read ahead must make room for it.
            (false, true) if flowing && self.hand.urgent_ready() == 0 => self.put_down(),
            _ => self.behind = true,
        }
    }

    fn start_claim(&mut self, uptime: Millis) -> Option<Millis> {
        if self.claim.is_some() || !self.behind || (self.informed && self.books.state.paused) {
            return None;
        }
        let read_ahead = READ_AHEAD.max(self.settings.target.batch().0);
        let free = self.hand.ready() == 0 && self.flights.len() < self.settings.concurrency;
        let (at, wanted) = match self.breaker.permit() {
            Permit::Window(_) if self.hand.ready() < read_ahead && self.hand.room_in_bytes() > 0 => {
                (0, Wanted::Due { count: read_ahead, bytes: self.hand.room_in_bytes() })
            }
            _ if !self.informed => (0, Wanted::Due { count: 0, bytes: 0 }),
            Permit::ConnectAt(at) if free => (at, Wanted::First),
            // New events and old take turns, so that a run of either that always fails cannot keep it shut.
            Permit::ProbeAt(at) if free && self.probes_in_flight == 0 => match self.last_probe {
                (event, true) => (at, Wanted::After(event)),
                (event, false) => (at, Wanted::Untried(event)),
            },
            _ => return None,
        };
        if let Some(later) = Some(at.max(self.no_claim_before)).filter(|&at| at > uptime) {
            return Some(later);
        }
        let (store, name, held) = (self.store.clone(), self.name.clone(), self.hand.held());
        self.claim = Some(async move { store.claim(name, wanted, held).await }.boxed());
        self.behind = false;
        None
    }

    fn claimed(&mut self, claimed: store::Result<Claimed>) {
        let offered = std::mem::take(&mut self.offered_meanwhile);
        self.claim = None;
        let Ok(claimed) = claimed.inspect_err(|cause| self.journal.cannot_read(cause, self.clock.uptime()))
        else {
            (self.behind, self.no_claim_before) = (true, self.clock.uptime() + STORE_RETRY);
            return;
        };
        (self.informed, self.books.state.paused, self.next_due) = (true, claimed.paused, claimed.next_due);
        if claimed.paused {
            return self.put_down();
        }
        self.behind |= claimed.more || (self.breaker.is_holding() && !claimed.deliveries.is_empty());
        claimed.deliveries.into_iter().for_each(|delivery| self.hand.take(delivery));
        if !claimed.more {
            offered.into_iter().for_each(|delivery| self.hand.take(delivery));
        }
        for unreadable in claimed.unreadable {
            self.hand.hold(unreadable.event, None);
            self.books.enter(unreadable);
            self.behind = true;
        }
    }

    fn launch(&mut self, uptime: Millis) -> Option<Millis> {
        let (settings, holding) = (self.settings.clone(), self.breaker.is_holding());
        let batch = settings.target.batch();
        let window = match self.breaker.permit() {
            Permit::Window(window) => window.min(settings.concurrency),
            // While holding, only a probe is ever claimed.
            _ => settings.concurrency,
        };
        while self.hand.ready() > 0
            && self.flights.len() < window
            && self.bytes_in_flight < BYTES_IN_FLIGHT
            && self.books.has_credit(batch.0)
            // A request that is not full waits for the one before it, and gathers more meanwhile.
            && (holding || self.flights.is_empty() || self.hand.fills(batch))
        {
            if let Some(later) = self.pace.wait_until(settings.rate_limit, uptime) {
                return Some(later);
            }
            self.pace.spend(settings.rate_limit, uptime);
            let deliveries = self.hand.next(batch);
            if let Some(probe) = deliveries.first().filter(|_| holding) {
                let untried = probe.attempts == 0 && !self.last_probe.1;
                self.last_probe = (if untried { self.last_probe.0 } else { probe.stored.number }, untried);
                self.probes_in_flight += 1;
                self.breaker.probed(uptime);
            }
            let (settings, clock, bytes) =
                (settings.clone(), self.clock.clone(), deliveries.iter().map(Delivery::bytes).sum());
            self.bytes_in_flight += bytes;
            self.flights.spawn(async move {
                Flight { report: settings.target.send(deliveries, &clock).await, probe: holding, bytes }
            });
        }
        None
    }

    fn land_all(&mut self, mut next: Option<Flight>) {
        while let Some(Flight { report, probe, bytes }) = next {
            self.bytes_in_flight -= bytes;
            self.probes_in_flight -= usize::from(probe);
            report.verdicts.into_iter().for_each(|verdict| self.settle(verdict, probe));
            if self.breaker.is_holding() || !self.informed || self.books.state.paused {
                report.again.into_iter().flatten().for_each(|delivery| self.give_back(&delivery));
            } else {
                self.hand.regroup(report.again);
            }
            next = self.flights.try_join_next().and_then(rethrown);
        }
    }

    fn settle(&mut self, Verdict { deliveries, attempt, outcome }: Verdict, probe: bool) {
        let (now, uptime, was_holding) = (self.clock.now(), self.clock.uptime(), self.breaker.is_holding());
        self.journal.attempted(&attempt, outcome, deliveries.len());
        // A failure that no request led to says nothing about the target.
        if outcome != Outcome::Hopeless || attempt.status.is_some() {
            self.breaker.observe(outcome, deliveries.iter().all(|delivery| delivery.released), uptime);
        }
        let holding = self.breaker.is_holding();
        if holding != was_holding {
            self.journal.holding(holding, &attempt, outcome, uptime);
            self.books.keep_time(holding, now);
            self.put_down();
        }
        self.note_error(&attempt, outcome);
        let moment = Moment { now, lane_time: self.books.lane_time(now) };
        for delivery in &deliveries {
            match self.settings.retry.next(delivery, &attempt, outcome, probe, moment) {
                None => self.give_back(delivery),
                Some(next) => {
                    self.journal.settled(delivery, &attempt, next, holding, uptime);
                    self.books.enter(Settlement::new(delivery, attempt.clone(), next, now));
                }
            }
        }
        if outcome == Outcome::Delivered {
            self.books.succeeded(now);
        }
    }

    fn give_back(&mut self, delivery: &Delivery) {
        self.hand.forget(delivery.stored.number);
        self.behind = true;
    }

    /// An outage that repeats one error is written down once.
    fn note_error(&mut self, attempt: &Attempt, outcome: Outcome) {
        let state = &mut self.books.state;
        let repeated = outcome == Outcome::Unreachable
            && state.last_error == attempt.error
            && state.last_error_at >= state.stalled_since;
        if attempt.error.is_some() && !repeated {
            (state.last_error, state.last_error_at) = (attempt.error.clone(), Some(self.clock.now()));
        }
    }

    fn recorded(&mut self, ledger: Option<Arc<Ledger>>) {
        for settlement in ledger.iter().flat_map(|ledger| &ledger.settlements) {
            if let Next::Retry { .. } = settlement.next {
                self.hand.doubt(settlement.event);
            }
            self.done_with.push(settlement.event);
        }
    }

    fn reconfigure(&mut self, settings: Arc<LaneSettings>) {
        self.settings = settings;
        self.pace = Pace::default();
        self.breaker.probe_soon(self.clock.uptime());
        // Groups made for one kind of target would not suit another.
        self.put_down();
    }
}
