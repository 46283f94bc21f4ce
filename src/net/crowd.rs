//! A listener's open connections. At the limit the least deserving one makes way for the new one, so that
//! connections that only sit there cannot keep a real sender out.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

/// The other end of one connection.
pub struct Peer {
    pub address: SocketAddr,
    pub(super) evicted: CancellationToken,
    standing: Mutex<Standing>,
}

/// Ordered from the first to be evicted to the last.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Standing {
    proven: bool,
    /// When it was opened, or last began or finished a request.
    pub since: Instant,
    pub in_progress: usize,
    pub has_spoken: bool,
}

impl Peer {
    /// It has shown that it holds a secret.
    pub fn prove(&self) {
        self.standing.lock().proven = true;
    }

    pub(super) fn standing(&self) -> Standing {
        *self.standing.lock()
    }

    pub(super) fn begin_request(self: &Arc<Self>) -> InProgress {
        let mut standing = self.standing.lock();
        *standing = Standing {
            since: Instant::now(),
            in_progress: standing.in_progress + 1,
            has_spoken: true,
            ..*standing
        };
        InProgress(self.clone())
    }
}

pub(super) struct InProgress(Arc<Peer>);

impl Drop for InProgress {
    fn drop(&mut self) {
        let mut standing = self.0.standing.lock();
        standing.in_progress -= 1;
        standing.since = Instant::now();
    }
}

#[derive(Default)]
pub(super) struct Crowd {
    peers: Arc<Mutex<HashMap<u64, Arc<Peer>>>>,
    admitted: u64,
}

/// Leaves the crowd when dropped.
pub(super) struct Seat {
    pub peer: Arc<Peer>,
    number: u64,
    peers: Arc<Mutex<HashMap<u64, Arc<Peer>>>>,
}

impl Crowd {
    pub fn admit(&mut self, address: SocketAddr, limit: usize) -> Seat {
        let mut peers = self.peers.lock();
        if peers.len() >= limit {
            let least = peers.iter().min_by_key(|(_, peer)| peer.standing()).map(|(&number, _)| number);
            if let Some(peer) = least.and_then(|number| peers.remove(&number)) {
                peer.evicted.cancel();
                metrics::counter!("hookhold_connections_evicted_total").increment(1);
            }
        }
        let standing = Standing { proven: false, since: Instant::now(), in_progress: 0, has_spoken: false };
        let peer =
            Arc::new(Peer { address, evicted: CancellationToken::new(), standing: Mutex::new(standing) });
        self.admitted += 1;
        peers.insert(self.admitted, peer.clone());
        Seat { peer, number: self.admitted, peers: self.peers.clone() }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.peers.lock().remove(&self.number);
    }
}
