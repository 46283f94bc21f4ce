//! How deliveries come into a lane's hand.
//!
//! While it keeps up, new deliveries come straight from the commit. Once it is `behind` it reads them back
//! from the store instead, a little ahead of need.

use futures_util::FutureExt;

use super::{Lane, STORE_RETRY};
use crate::clock::Millis;
use crate::dispatch::breaker::Permit;
use crate::event::Delivery;
use crate::store::{self, Claimed, Notice, Wanted};

/// How many deliveries are read at once, unless the target takes more in one request.
const READ_AHEAD: usize = 256;
const MOST_READY: usize = 1024;

impl Lane {
    pub(super) fn hear(&mut self, notice: Notice) {
        match notice {
            Notice::Wake => self.behind = true,
            Notice::Reconsider => self.reconsider(),
            Notice::Urge => {
                self.try_at_once();
                self.reconsider();
            }
            Notice::Offer(deliveries) => deliveries.into_iter().for_each(|delivery| self.consider(delivery)),
        }
    }

    pub(super) fn reconsider(&mut self) {
        self.put_down();
        self.hand.doubt_all();
        self.informed = false;
    }

    pub(super) fn put_down(&mut self) {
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

    pub(super) fn start_claim(&mut self, uptime: Millis) -> Option<Millis> {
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

    pub(super) fn claimed(&mut self, claimed: store::Result<Claimed>) {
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
}
