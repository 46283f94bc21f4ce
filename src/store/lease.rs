//! A replica's right to do one piece of work, such as running a target's lane.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

/// The default lease is held for ever. It is the only kind on SQLite, where there is just one replica.
#[derive(Clone, Debug, Default)]
pub struct ReplicaLease(pub(super) Option<Arc<Term>>);

/// One period during which a replica holds a lease.
#[derive(Debug)]
pub(super) struct Term {
    pub name: String,
    /// Different for each term, so that it also fences this replica's own work from an earlier term.
    pub holder: String,
    /// Until when the holder may act. This is earlier than the time at which the database lets another
    /// replica take over.
    pub valid_until: Mutex<Instant>,
}

impl ReplicaLease {
    /// False once another replica may have taken over. It needs no round trip, so a process that has been
    /// frozen finds out before it sends anything.
    pub fn is_held(&self) -> bool {
        let valid = |term: &Arc<Term>| Instant::now() < *term.valid_until.lock();
        self.0.as_ref().is_none_or(valid)
    }
}

/// Names the lane that makes a write, and proves that it may.
#[derive(Clone)]
pub struct LaneLease {
    pub target: Arc<str>,
    pub lease: ReplicaLease,
}
