//! One target's lane. It sleeps until a commit, an answer or a due time wakes it.

mod flights;
mod supply;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, OptionFuture};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::books::Books;
use super::breaker::Breaker;
use super::hand::Hand;
use super::journal::Journal;
use super::pace::Pace;
use super::{LaneSettings, rethrown};
use crate::clock::{Clock, Millis};
use crate::event::{Delivery, Next};
use crate::store::{self, Claimed, Lease, Ledger, Notices, Store};
use flights::Flight;

const STORE_RETRY: Millis = 250;
/// How long attempts in flight may take once the lane is told to stop, and then their records.
const FINISH_WITHIN: Duration = Duration::from_secs(15);
const RECORD_WITHIN: Duration = Duration::from_secs(3);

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
    let quiet_until = state.quiet_until.map(|until| clock.uptime() + (until - clock.now()));
    let mut lane = Lane {
        breaker: Breaker::inherited(state.holding, quiet_until, clock.uptime()),
        notices: store.notices(name.clone()),
        books: Books::new(name.clone(), store.clone(), lease.clone(), state),
        journal: Journal::new(name.clone()),
        settings: settings.borrow_and_update().clone(),
        name,
        store,
        lease,
        clock,
        hand: Hand::default(),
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

    fn recorded(&mut self, ledger: Option<Arc<Ledger>>) {
        for settlement in ledger.iter().flat_map(|ledger| &ledger.settlements) {
            if let Next::Retry { .. } = settlement.next {
                self.hand.doubt(settlement.event);
            }
            self.done_with.push(settlement.event);
        }
    }

    fn try_at_once(&mut self) {
        self.breaker.disregard_retry_after();
        self.breaker.probe_soon(self.clock.uptime());
        self.books.state.quiet_until = None;
    }

    fn reconfigure(&mut self, settings: Arc<LaneSettings>) {
        if settings.target.client.endpoint != self.settings.target.client.endpoint {
            self.try_at_once();
        }
        self.settings = settings;
        self.pace = Pace::default();
        self.breaker.probe_soon(self.clock.uptime());
        // Groups made for one kind of target would not suit another.
        self.put_down();
    }
}
