//! The handle. Each of its operations is in the file of its feature.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use super::cursor::{Cursor, Cursors, Position};
use crate::memory::Budget;
use crate::model::{EventId, StoredEvent};
use crate::store::backend::Backend;

/// Takes events in, and gives their deliveries to lanes and workers.
#[derive(Clone)]
pub struct Outbox {
    pub(super) backend: Arc<Backend>,
    cursors: Arc<Cursors>,
    memory: Budget,
    /// The large events that are in memory.
    pub(super) large_events: Arc<tokio::sync::Mutex<HashMap<EventId, Weak<StoredEvent>>>>,
}

impl Outbox {
    pub(in crate::store) fn new(backend: Arc<Backend>) -> Self {
        Self {
            backend,
            cursors: Arc::default(),
            memory: Budget::default(),
            large_events: Arc::default(),
        }
    }

    pub fn memory(&self) -> &Budget {
        &self.memory
    }

    pub(super) fn cursor(&self, target: &str) -> Cursor {
        self.cursors.get(target, self.backend.postgres().is_some())
    }

    pub(super) fn move_cursor(&self, target: Arc<str>, position: Position) {
        self.cursors.set(target, position);
    }
}
