//! SQLite's statements for deliveries and their attempts.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use super::connection::ready;
use super::driver::SqliteDriver;
use crate::model::{DeliveryState, EventId};
use crate::store::driver::{DeliveryDriver, LockedDelivery};
use crate::store::error::Result;
use crate::store::rules::delivery::{AttemptRow, DeliveryId, DeliveryRow};
use crate::store::sql::{DbFuture, Value, params};
use crate::store::tables::deliveries::{self, Table};
use crate::store::tables::rows;

/// Selects the rows of one of the [`runs`]. Each statement must use all three of its values, even where the last two are equal.
fn from_run(table: Table) -> &'static str {
    match table {
        Table::Queue => "FROM queue WHERE target = ?1 AND event BETWEEN ?2 AND ?3",
        Table::Outcomes => "FROM outcomes WHERE target = ?1 AND event = ?2 AND event = ?3",
    }
}

/// The target, the first event and the last event of each run of deliveries that lie next to each other in the table. A lane
/// finishes most deliveries in such runs. `outcomes` is sorted by event first, so each of its runs has one row.
fn runs<'a>(
    table: Table,
    ids: impl IntoIterator<Item = &'a DeliveryId>,
) -> impl Iterator<Item = [Value<'a>; 3]> {
    let mut ids = ids.into_iter().peekable();
    std::iter::from_fn(move || {
        let DeliveryId { event, target } = ids.next()?;
        let mut last = *event;
        while let Some(next) = ids
            .next_if(|id| table == Table::Queue && id.event == last.next() && id.target == *target)
        {
            last = next.event;
        }
        Some(params![target, *event, last])
    })
}

impl SqliteDriver {
    pub fn find_deliveries<'a>(
        &self,
        table: Table,
        ids: impl IntoIterator<Item = &'a DeliveryId>,
    ) -> Result<Vec<DeliveryRow>> {
        static FIND: LazyLock<[String; 2]> = LazyLock::new(|| {
            Table::ALL.map(|table| format!("SELECT {} {}", table.columns(), from_run(table)))
        });
        let found = self.connection.query_each(
            &FIND[table as usize],
            runs(table, ids),
            deliveries::read,
        )?;
        Ok(found.into_iter().map(|(_, row)| row).collect())
    }

    fn find_in_either(&mut self, ids: &BTreeSet<DeliveryId>) -> Result<Vec<LockedDelivery>> {
        let (mut rows, mut uncached) = (Vec::with_capacity(ids.len()), Vec::new());
        for id in ids {
            match self.cache.take_delivery(id) {
                Some(row) => rows.push(row),
                None => uncached.push(id),
            }
        }
        debug_assert_eq!(
            self.find_deliveries(Table::Queue, rows.iter().map(|row| &row.id))?,
            rows
        );
        for table in Table::ALL {
            if rows.len() < ids.len() {
                rows.extend(self.find_deliveries(table, uncached.iter().copied())?);
            }
        }
        Ok(rows
            .into_iter()
            .map(|row| LockedDelivery {
                row,
                received_at: None,
            })
            .collect())
    }
}

impl DeliveryDriver for SqliteDriver {
    fn lock_claims(&mut self, _: &str) -> Result<()> {
        Ok(())
    }

    fn lock_events(&mut self, _: &[EventId]) -> Result<()> {
        Ok(())
    }

    fn lock_deliveries<'a>(
        &'a mut self,
        ids: &'a BTreeSet<DeliveryId>,
    ) -> DbFuture<'a, Vec<LockedDelivery>> {
        ready(self.find_in_either(ids))
    }

    fn on_deliveries_inserted(&mut self, rows: Vec<DeliveryRow>) {
        // A delivery in any other state is changed again before it is sent.
        for row in rows {
            if row.state == DeliveryState::Ready {
                self.cache.add_delivery(row);
            }
        }
    }

    fn delete_deliveries(&mut self, table: Table, ids: &[&DeliveryId]) -> Result<()> {
        for id in ids {
            self.cache.take_delivery(id);
        }
        let statement = ["DELETE ", from_run(table)].concat();
        self.connection
            .execute_each(&statement, runs(table, ids.iter().copied()))
    }

    fn insert_attempts(&mut self, rows: &[AttemptRow]) -> Result<()> {
        self.connection.insert(&rows::insert_attempts(rows))?;
        self.connection.execute_each(
            "DELETE FROM attempts WHERE event = ? AND target = ? AND number > 1 AND number <= ?",
            rows.iter().filter_map(rows::expired_attempt_values),
        )
    }
}
