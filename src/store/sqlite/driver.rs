//! The writing connection. `insert`, `deliveries` and `order` implement the rest of the driver for it.

use super::connection::SqliteConnection;
use super::key_index::KeyIndex;
use super::row_cache::RowCache;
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
    pub cache: RowCache,
}

impl SqliteDriver {
    pub fn new(connection: SqliteConnection) -> Result<Self> {
        Ok(Self {
            keys: KeyIndex::open(&connection)?,
            connection,
            space: Space::default(),
            cache: RowCache::default(),
        })
    }
}

impl Connection for SqliteDriver {
    fn query<'a>(
        &'a mut self,
        statement: &'a str,
        params: &'a [Value<'a>],
        on_row: OnRow<'a>,
    ) -> DbFuture<'a, ()> {
        let changes = self.connection.inner.total_changes();
        let result = self.connection.query_shared(statement, params, on_row);
        if self.connection.inner.total_changes() != changes {
            self.cache.clear();
        }
        self.connection.reply(result)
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
        self.cache.clear();
        self.connection
            .query_shared(statement, params, &mut |_| Ok(()))
    }

    fn insert(&mut self, rows: Insert) -> Result<()> {
        // Only an `ON CONFLICT` clause lets an insert change an existing row. Agents are never written by this method.
        if !rows.on_conflict.is_empty() {
            self.cache.clear_deliveries();
        }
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

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::super::connection::run_now;
    use super::super::upgrade::{CURRENT_FORMAT, upgrade_to};
    use super::*;
    use crate::model::Destination;
    use crate::store::driver::{AgentName, InsertLookup};
    use crate::store::rules::delivery::{DeliveryRow, EventSummary};
    use crate::store::transaction::{Change, Txn};
    use crate::time::Timestamp;

    fn driver() -> SqliteDriver {
        let mut connection = SqliteConnection::in_memory();
        upgrade_to(&mut connection.inner, CURRENT_FORMAT).unwrap();
        SqliteDriver::new(connection).unwrap()
    }

    fn new_delivery(txn: &mut Txn) -> DeliveryRow {
        let destination = Destination {
            target: "app".into(),
            order: None,
            filter_error: None,
            answers_call: false,
            live: None,
            fair_key: "source".into(),
        };
        let row = DeliveryRow::new(&EventSummary::default(), &destination);
        txn.insert_deliveries(vec![row.clone()]).unwrap();
        row
    }

    fn update(txn: &mut Txn, row: DeliveryRow, edit: fn(&mut DeliveryRow)) {
        let mut change = Change::new(row);
        change.after.attempts = 1;
        edit(&mut change.after);
        txn.update_deliveries(vec![change]).unwrap();
    }

    #[test]
    fn a_new_delivery_is_read_as_it_is_after_any_kind_of_write() {
        let writes: [fn(&mut Txn, DeliveryRow); 4] = [
            |txn, _| {
                txn.db
                    .execute("UPDATE queue SET attempts = 1", &[])
                    .unwrap()
            },
            |txn, _| {
                let statement = "UPDATE queue SET attempts = 1 RETURNING event";
                run_now(txn.sql().column::<i64>(statement, &[])).unwrap();
            },
            |txn, row| update(txn, row, |_| {}),
            |txn, row| update(txn, row, |row| _ = row.cancel(Timestamp::EPOCH)),
        ];
        for (number, write) in writes.into_iter().enumerate() {
            let mut driver = driver();
            let mut txn = Txn::new(&mut driver, Timestamp::EPOCH);
            let row = new_delivery(&mut txn);
            let ids = BTreeSet::from([row.id.clone()]);
            write(&mut txn, row);
            let locked = run_now(txn.db.lock_deliveries(&ids)).unwrap();
            let attempts: Vec<_> = locked.iter().map(|locked| locked.row.attempts).collect();
            assert_eq!(attempts, [1], "write {number}");
        }
    }

    #[test]
    fn agents_of_one_name_keep_their_own_rows_while_the_cache_overflows() {
        let mut driver = driver();
        let txn = Txn::new(&mut driver, Timestamp::EPOCH);
        let names: Vec<_> = (0..5000).map(|number| format!("{number:04}")).collect();
        let mut ids = |source| {
            let lookup = InsertLookup {
                agents: names
                    .iter()
                    .map(|name| AgentName { name, source })
                    .collect(),
                ..InsertLookup::default()
            };
            let context = run_now(txn.db.prepare_insert(&lookup, txn.now)).unwrap();
            context
                .agents
                .iter()
                .map(|agent| agent.id)
                .collect::<Vec<_>>()
        };
        let [first, other, again] = ["one", "two", "one"].map(&mut ids);
        assert_eq!(first, again);
        assert!(other.iter().min() > first.iter().max());
    }
}
