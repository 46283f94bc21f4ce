//! The writing connection. `insert`, `deliveries` and `order` implement the rest of the driver for it.

use super::connection::SqliteConnection;
use super::key_index::KeyIndex;
use super::space::Space;
use crate::model::EventId;
use crate::store::cipher::Keyring;
use crate::store::driver::{Growth, TransactionDriver};
use crate::store::error::Result;
use crate::store::lease::ReplicaLease;
use crate::store::rules::counters::Counters;
use crate::store::sql::{Connection, DbFuture, Insert, OnRow, Value, params};

pub struct SqliteDriver {
    pub connection: SqliteConnection,
    pub keys: KeyIndex,
    pub space: Space,
}

impl Connection for SqliteDriver {
    fn query<'a>(
        &'a mut self,
        statement: &'a str,
        params: &'a [Value<'a>],
        on_row: OnRow<'a>,
    ) -> DbFuture<'a, ()> {
        self.connection
            .reply(self.connection.query_shared(statement, params, on_row))
    }

    fn find_webhook_ids<'a>(&'a mut self, ids: &'a [String]) -> DbFuture<'a, Vec<EventId>> {
        self.connection
            .reply(self.keys.recent.find(&self.connection, ids))
    }
}

impl TransactionDriver for SqliteDriver {
    fn keyring(&self) -> &Keyring {
        &self.connection.keyring
    }

    fn execute(&mut self, statement: &str, params: &[Value]) -> Result<()> {
        self.connection
            .query_shared(statement, params, &mut |_| Ok(()))
    }

    fn insert(&mut self, rows: Insert) -> Result<()> {
        self.connection.insert(&rows)
    }

    /// The lock on the data directory already keeps every other relay out.
    fn check_lease(&mut self, _: &ReplicaLease) -> Result<()> {
        Ok(())
    }

    fn reserve(&mut self, growth: Growth) -> Result<()> {
        self.space.admit(growth)
    }

    fn keeps_history(&self) -> bool {
        self.space.keeps_history()
    }

    fn add_to_counters(&mut self, counters: &Counters) -> Result<()> {
        self.connection.execute_each(
            "INSERT INTO counters (counter, name, value) VALUES (?, ?, ?)
             ON CONFLICT (counter, name) DO UPDATE SET value = value + excluded.value",
            counters
                .changes()
                .map(|(counter, name, change)| params![counter, name, change]),
        )
    }
}
