//! How a commit wakes the lanes that it concerns.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::mpsc;

use super::Store;
use crate::event::Delivery;

#[derive(Debug)]
pub enum Notice {
    /// New deliveries, whole, so that a lane that has kept up need not read them back. It may drop them.
    Offer(Vec<Delivery>),
    /// Something may be due.
    Wake,
    /// What was read ahead may be canceled, paused or outranked.
    Reconsider,
    /// As `Reconsider`, and the operator wants a try now, whatever the target has asked.
    Urge,
}

/// A lane takes each notice at once, whatever else it waits for, so they do not pile up.
pub type Notices = mpsc::UnboundedReceiver<Notice>;

/// What one transaction has to tell each target's lane, once it is committed.
#[derive(Default)]
pub struct Outbox(Vec<(Arc<str>, News)>);

#[derive(Default)]
pub struct News {
    pub offers: Vec<Delivery>,
    pub wake: bool,
    pub reconsider: bool,
    pub urge: bool,
}

impl News {
    fn weightiest(&self) -> Option<Notice> {
        let all =
            [(self.urge, Notice::Urge), (self.reconsider, Notice::Reconsider), (self.wake, Notice::Wake)];
        all.into_iter().find_map(|(applies, notice)| applies.then_some(notice))
    }
}

impl Outbox {
    pub fn to(&mut self, target: &Arc<str>) -> &mut News {
        let at = self.0.iter().position(|(name, _)| name == target).unwrap_or(self.0.len());
        if at == self.0.len() {
            self.0.push((target.clone(), News::default()));
        }
        &mut self.0[at].1
    }

    /// What to tell the lanes that may be in another process.
    pub fn for_elsewhere(&self, board: &Board) -> Vec<(&str, Notice)> {
        let lanes = board.0.lock();
        let away = |target| lanes.get(target).is_none_or(mpsc::UnboundedSender::is_closed);
        let notice = |news: &News| match news.weightiest() {
            Some(weighty @ (Notice::Urge | Notice::Reconsider)) => weighty,
            _ if news.offers.iter().any(|offer| offer.stored.event.urgent) => Notice::Reconsider,
            _ => Notice::Wake,
        };
        let all = self.0.iter().filter(|(target, news)| away(target) || news.reconsider || news.urge);
        all.map(|(target, news)| (&**target, notice(news))).collect()
    }
}

/// The lanes that run in this process.
#[derive(Clone, Default)]
pub struct Board(Arc<Mutex<HashMap<Arc<str>, mpsc::UnboundedSender<Notice>>>>);

impl Board {
    pub fn post(&self, outbox: Outbox) {
        for (target, news) in outbox.0 {
            if let Some(notice) = news.weightiest() {
                self.tell(&target, notice);
            }
            if !news.offers.is_empty() {
                self.tell(&target, Notice::Offer(news.offers));
            }
        }
    }

    pub fn tell(&self, target: &str, notice: Notice) {
        if let Some(lane) = self.0.lock().get(target) {
            let _ = lane.send(notice);
        }
    }

    pub fn tell_all(&self, notice: fn() -> Notice) {
        self.0.lock().retain(|_, lane| lane.send(notice()).is_ok());
    }
}

impl Store {
    /// A delivery's offer is always sent before any outcome for it is recorded.
    pub fn notices(&self, target: Arc<str>) -> Notices {
        let (lane, notices) = mpsc::unbounded_channel();
        self.0.notices.0.lock().insert(target, lane);
        notices
    }
}
