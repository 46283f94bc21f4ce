//! Tracks a listener's open connections, and evicts one when a new connection would exceed the limit.
//!
//! Refusing new connections would let anyone lock senders out by opening idle ones. Eviction takes the
//! connection that has been inactive for longest, out of those that are long idle or in the larger of two groups:
//! the connections that have authenticated, and those that have not. A flood of strangers therefore cannot
//! displace active senders, and idle senders cannot make each new connection evict the one before it.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

/// Over HTTP/2 a peer can leave many responses unread, and each one holds memory. An unauthenticated peer is
/// evicted when it exceeds this limit while the listener exceeds [`MAX_UNSENT_IN_TOTAL`].
const MAX_PER_PEER: usize = 4;
const MAX_UNSENT_IN_TOTAL: usize = 2048;
/// HTTP/2 peers can also begin requests faster than handlers start, and each one holds memory until then. The
/// same rule applies to those, with a total that is more than ingest's memory budget lets stall.
const MAX_BEGUN_IN_TOTAL: usize = 6144;
const QUICK_REQUEST: Duration = Duration::from_millis(100);
const LONG_IDLE: Duration = Duration::from_secs(10);

/// The other end of one connection.
pub struct Peer {
    pub address: SocketAddr,
    pub(super) evicted: CancellationToken,
    activity: Mutex<Activity>,
    is_closing: AtomicBool,
    unsent: Counts,
    begun: Counts,
}

#[derive(Clone, Copy)]
pub(super) struct Activity {
    authenticated: bool,
    /// When the connection was opened, or last began or finished a request.
    pub active_at: Instant,
    pub in_progress: usize,
    pub has_sent_request: bool,
}

/// How many there are of something that holds memory, for one unauthenticated peer and for all of them.
#[derive(Clone)]
struct Counts {
    peer: Arc<AtomicUsize>,
    total: Arc<AtomicUsize>,
}

impl Counts {
    fn sharing(total: &Arc<AtomicUsize>) -> Self {
        Self {
            peer: Arc::default(),
            total: total.clone(),
        }
    }
}

/// One of those things, which is counted until this is dropped.
struct Counted(Counts);

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.peer.fetch_sub(1, Ordering::Relaxed);
        self.0.total.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Peer {
    /// Closes the connection at once, without sending what is left of its responses.
    pub fn close(&self) {
        self.evicted.cancel();
    }

    /// Records that a request on this connection carried a valid signature or token.
    pub fn mark_authenticated(&self) {
        self.activity.lock().authenticated = true;
    }

    /// Returns `body`, counted against the limits on unsent responses until it is dropped.
    pub fn track_unsent(&self, body: Bytes) -> Bytes {
        if self.activity().authenticated {
            return body;
        }
        Bytes::from_owner(UnsentBody {
            body,
            _counted: self.count(&self.unsent, MAX_UNSENT_IN_TOTAL),
        })
    }

    fn count(&self, counts: &Counts, max_in_total: usize) -> Counted {
        let of_peer = counts.peer.fetch_add(1, Ordering::Relaxed);
        let in_total = counts.total.fetch_add(1, Ordering::Relaxed);
        if of_peer >= MAX_PER_PEER && in_total >= max_in_total {
            self.evicted.cancel();
        }
        Counted(counts.clone())
    }

    pub(super) fn activity(&self) -> Activity {
        *self.activity.lock()
    }

    pub(super) fn mark_active(&self) {
        self.activity.lock().active_at = Instant::now();
    }

    pub(super) fn mark_closing(&self) {
        self.is_closing.store(true, Ordering::Relaxed);
    }

    pub(super) fn begin_request(self: &Arc<Self>) -> InProgress {
        let mut activity = self.activity.lock();
        activity.active_at = Instant::now();
        activity.in_progress += 1;
        activity.has_sent_request = true;
        InProgress {
            peer: self.clone(),
            _counted: (!activity.authenticated)
                .then(|| self.count(&self.begun, MAX_BEGUN_IN_TOTAL)),
        }
    }
}

struct UnsentBody {
    body: Bytes,
    _counted: Counted,
}

impl AsRef<[u8]> for UnsentBody {
    fn as_ref(&self) -> &[u8] {
        &self.body
    }
}

/// Counts one request as in progress until it is dropped.
pub(super) struct InProgress {
    peer: Arc<Peer>,
    _counted: Option<Counted>,
}

impl InProgress {
    /// Whether the response should tell the peer to send nothing more on this connection.
    pub fn is_last(&self) -> bool {
        self.peer.is_closing.load(Ordering::Relaxed)
    }
}

impl Drop for InProgress {
    fn drop(&mut self) {
        let mut activity = self.peer.activity.lock();
        activity.in_progress -= 1;
        activity.active_at = Instant::now();
    }
}

#[derive(Default)]
pub(super) struct ConnectionTable {
    peers: Arc<Mutex<HashMap<u64, Arc<Peer>>>>,
    last_id: u64,
    unsent: Arc<AtomicUsize>,
    begun: Arc<AtomicUsize>,
}

/// One connection's entry in the table, which is removed when this is dropped.
pub(super) struct Slot {
    pub peer: Arc<Peer>,
    id: u64,
    peers: Arc<Mutex<HashMap<u64, Arc<Peer>>>>,
}

/// A view of the connections that are open.
pub(super) struct Peers(Arc<Mutex<HashMap<u64, Arc<Peer>>>>);

impl Peers {
    /// Returns at a moment when no slow request is in progress. Those that last for longer than `longest` are cut off.
    pub async fn outlast_slow_requests(&self, longest: Duration) {
        let deadline = Instant::now() + longest;
        let mut since = Instant::now();
        loop {
            let mut earlier: Vec<_> = self.0.lock().values().cloned().collect();
            earlier.retain(|peer| {
                let activity = peer.activity();
                activity.in_progress > 0 && activity.active_at <= since
            });
            let now = Instant::now();
            if now >= deadline {
                return earlier.iter().for_each(|peer| peer.close());
            } else if !earlier.is_empty() {
                tokio::time::sleep(QUICK_REQUEST / 10).await;
            } else if now - since < QUICK_REQUEST {
                return;
            } else {
                // Another slow request may have begun meanwhile.
                since = now;
            }
        }
    }
}

impl ConnectionTable {
    pub fn peers(&self) -> Peers {
        Peers(self.peers.clone())
    }

    pub fn insert(&mut self, address: SocketAddr, limit: usize) -> Slot {
        let mut peers = self.peers.lock();
        if peers.len() >= limit {
            let all: Vec<_> = peers
                .iter()
                .map(|(&id, peer)| (id, peer.activity()))
                .collect();
            if let Some(peer) =
                choose_eviction(&all, Instant::now()).and_then(|id| peers.remove(&id))
            {
                peer.evicted.cancel();
                metrics::counter!("hookhold_connections_evicted_total").increment(1);
            }
        }
        let peer = Arc::new(Peer {
            address,
            evicted: CancellationToken::new(),
            is_closing: false.into(),
            activity: Mutex::new(Activity {
                authenticated: false,
                active_at: Instant::now(),
                in_progress: 0,
                has_sent_request: false,
            }),
            unsent: Counts::sharing(&self.unsent),
            begun: Counts::sharing(&self.begun),
        });
        self.last_id += 1;
        peers.insert(self.last_id, peer.clone());
        Slot {
            peer,
            id: self.last_id,
            peers: self.peers.clone(),
        }
    }
}

fn choose_eviction(connections: &[(u64, Activity)], now: Instant) -> Option<u64> {
    let authenticated = connections
        .iter()
        .filter(|(_, activity)| activity.authenticated)
        .count();
    let most_are_authenticated = authenticated * 2 > connections.len();
    let candidates = connections.iter().filter(|(_, activity)| {
        activity.authenticated == most_are_authenticated
            || activity.in_progress == 0 && now - activity.active_at >= LONG_IDLE
    });
    // Only a known sender's request is spared, because anyone can begin one and stall.
    let chosen = candidates.min_by_key(|(_, activity)| {
        (
            activity.authenticated && activity.in_progress > 0,
            activity.active_at,
        )
    });
    chosen.map(|&(id, _)| id)
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.peers.lock().remove(&self.id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each connection is whether it has authenticated, its requests in progress, and its seconds of inactivity.
    fn evicted(connections: &[(bool, usize, u64)]) -> u64 {
        let now = Instant::now() + Duration::from_secs(100);
        let activities = connections
            .iter()
            .map(|&(authenticated, in_progress, seconds)| Activity {
                authenticated,
                active_at: now - Duration::from_secs(seconds),
                in_progress,
                has_sent_request: true,
            });
        choose_eviction(&(0..).zip(activities).collect::<Vec<_>>(), now).unwrap()
    }

    #[test]
    fn idle_senders_make_room_for_new_connections() {
        assert_eq!(evicted(&[(false, 0, 3), (true, 0, 1), (true, 0, 2)]), 2);
    }

    #[test]
    fn a_flood_displaces_a_sender_only_once_that_is_long_idle() {
        assert_eq!(evicted(&[(true, 0, 9), (false, 1, 2), (false, 0, 1)]), 1);
        assert_eq!(evicted(&[(true, 0, 10), (false, 1, 2), (false, 0, 1)]), 0);
    }

    #[test]
    fn a_senders_request_in_progress_goes_last() {
        assert_eq!(evicted(&[(true, 1, 30), (true, 0, 1), (false, 0, 0)]), 1);
        assert_eq!(evicted(&[(true, 1, 30), (false, 0, 1), (false, 0, 0)]), 1);
    }
}
