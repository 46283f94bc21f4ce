//! Whether the store can take events, and how much space it uses. `/readyz` and `status` read this.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::error::Error;

/// A commit that takes longer than this makes the store not ready.
const SLOWEST_COMMIT: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, Default)]
pub struct Usage {
    /// Why there is no space for events.
    pub full: Option<Error>,
    pub bytes: u64,
    pub wal_bytes: u64,
    /// Whether a long read keeps SQLite's write-ahead log from being reused, so that it only grows.
    pub wal_held: bool,
    pub max_bytes: Option<u64>,
    /// How large `bytes` can grow under `max_bytes`.
    pub usable_bytes: Option<u64>,
    pub disk_free_bytes: Option<u64>,
    pub nearly_full: bool,
    /// The part of `bytes` that holds data.
    pub used: u64,
    /// How much of that must go, to leave room for the events that are about to arrive.
    pub excess: u64,
    /// How much of it must go before the write that was refused can fit at all.
    pub lacking: u64,
}

/// The part of a limit that history may fill.
pub fn for_history(usable: u64) -> u64 {
    usable / 10 * 9
}

#[derive(Clone, Debug, Default)]
pub struct Health {
    /// Finished events give way to new ones, so a store that they fill is neither `full` nor `nearly_full` here.
    pub usage: Usage,
    /// Whether the store is nearly full of anything at all.
    pub is_tight: bool,
    /// Whether some events were pending or dead when the store was last tight.
    pub has_backlog: bool,
    has_little_history: bool,
    /// Whether making room has failed since the store became full.
    is_refusing: bool,
    /// Why the last write failed, until a probe shows that writes work again.
    pub(super) failure: Option<Error>,
    /// Damage does not repair itself, so this is never cleared.
    pub(super) damage: Option<Error>,
    pub(super) busy_since: Option<Instant>,
}

impl Health {
    /// Why events cannot be stored now.
    pub fn problem(&self) -> Option<String> {
        let error = [&self.damage, &self.usage.full, &self.failure]
            .into_iter()
            .flatten()
            .next();
        let stuck = self
            .busy_since
            .is_some_and(|since| since.elapsed() > SLOWEST_COMMIT);
        let stuck = stuck.then_some("a commit has not finished: check the disk or the database");
        error.map(Error::to_string).or(stuck.map(String::from))
    }

    /// Whether writes that need no new space, such as renewing a lease, can be expected to work.
    pub fn takes_small_writes(&self) -> bool {
        self.failure.is_none() && matches!(self.usage.full, Some(Error::OverMaxSize))
    }

    pub fn is_short_of_space(&self) -> bool {
        self.usage.nearly_full || self.usage.full.is_some()
    }
}

/// The health that a backend publishes.
#[derive(Clone, Default)]
pub struct SharedHealth(Arc<Mutex<Health>>);

impl SharedHealth {
    pub fn get(&self) -> Health {
        let mut health = self.0.lock().clone();
        let usage = &mut health.usage;
        health.is_tight = usage.nearly_full || usage.full.is_some();
        usage.nearly_full &= health.has_little_history;
        usage.full.take_if(|_| !health.is_refusing);
        health
    }

    /// The usage as the backend measured it, with finished events counted.
    pub fn measured(&self) -> Usage {
        self.0.lock().usage.clone()
    }

    /// Takes the size of the undelivered bodies, and of all bodies.
    pub fn set_contents(&self, held: u64, stored: u64) {
        let mut health = self.0.lock();
        health.has_backlog = held > 0;
        health.has_little_history = held * 5 >= stored * 4;
    }

    pub fn is_refusing(&self) -> bool {
        self.0.lock().is_refusing
    }

    pub fn on_refused(&self) {
        self.0.lock().is_refusing = true;
    }

    /// Nothing more is evicted until the backend has measured again.
    pub fn on_room_made(&self) {
        let mut health = self.0.lock();
        health.usage.excess = 0;
        health.is_refusing = false;
    }

    pub fn damage(&self) -> Option<Error> {
        self.0.lock().damage.clone()
    }

    pub fn set_busy(&self, since: Option<Instant>) {
        self.0.lock().busy_since = since;
    }

    pub fn set_usage(&self, usage: Usage) {
        let mut health = self.0.lock();
        health.is_refusing &= usage.full.is_some();
        health.usage = usage;
    }

    pub fn set_failure(&self, failure: Option<Error>) {
        self.0.lock().failure = failure;
    }

    /// Records the error of a write, unless it says nothing about whether the next write can succeed.
    pub fn on_write_error(&self, error: &Error) {
        if !matches!(
            error,
            Error::Fenced | Error::OverMaxSize | Error::LargerThanMaxSize | Error::Conflict(_)
        ) {
            self.set_failure(Some(error.clone()));
        }
    }

    pub fn set_damaged(&self, error: &Error) {
        self.0.lock().damage.get_or_insert_with(|| error.clone());
    }
}
