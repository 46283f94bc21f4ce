//! Remembers for each target where its reads of the queue go on: whose turn it is, and on PostgreSQL where the backlog starts.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::backlog::BacklogReader;
use crate::model::DeliveryState;
use crate::store::rules::delivery::DeliveryRow;

/// Where a read begins.
#[derive(Clone, Default)]
pub struct Cursor {
    pub is_postgres: bool,
    pub backlog: Option<BacklogReader>,
    /// The keys that had the last turn, among the urgent deliveries and among the others.
    pub last_keys: [Arc<str>; 2],
}

/// Where a read has ended.
#[derive(Default)]
pub struct Position {
    pub backlog: Option<BacklogReader>,
    last_keys: [Option<Arc<str>>; 2],
}

impl Position {
    /// Notes whose turns these deliveries were.
    pub fn after<'a>(&mut self, taken: impl Iterator<Item = &'a DeliveryRow>) {
        for row in taken.filter(|row| row.state == DeliveryState::Ready) {
            self.last_keys[usize::from(!row.urgent)] = Some(row.fair_key.clone());
        }
    }
}

#[derive(Default)]
pub struct Cursors(Mutex<HashMap<Arc<str>, Cursor>>);

impl Cursors {
    pub fn get(&self, target: &str, is_postgres: bool) -> Cursor {
        Cursor {
            is_postgres,
            ..self.0.lock().get(target).cloned().unwrap_or_default()
        }
    }

    pub fn set(&self, target: Arc<str>, position: Position) {
        let mut cursors = self.0.lock();
        let cursor = cursors.entry(target).or_default();
        cursor.backlog = position.backlog;
        for (last, new) in cursor.last_keys.iter_mut().zip(position.last_keys) {
            *last = new.unwrap_or_else(|| last.clone());
        }
    }
}
