//! PostgreSQL's statements for deliveries and their attempts.
//!
//! Rows are always found by their primary key, with no condition on their state. A partial index is then
//! never a candidate, so stale statistics cannot make the planner read a target's whole backlog.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use futures_util::FutureExt;

use super::session::Session;
use super::statement::Statement;
use crate::model::EventId;
use crate::store::driver::{DeliveryDriver, LockedDelivery, TransactionDriver};
use crate::store::error::Result;
use crate::store::rules::delivery::{AttemptRow, DeliveryId, DeliveryRow};
use crate::store::sql::{DbFuture, Row, params};
use crate::store::tables::deliveries::{self, Table, id_values};
use crate::store::tables::rows;

const WANTED: &str = "unnest((SELECT $1::bigint[]), $2::text[]) wanted(event_id, target_name)";

/// The time of receipt is read because a failover can give an event's id to another event.
static LOCK: LazyLock<[String; 2]> = LazyLock::new(|| {
    Table::ALL.map(|table| {
        format!(
            "SELECT locked.*, (SELECT received_at FROM events WHERE id = event_id) FROM {WANTED},
             LATERAL (SELECT {} FROM {} WHERE event = event_id AND target = target_name FOR UPDATE) locked",
            table.columns(),
            table.name()
        )
    })
});

/// For a join, the planner may search the index for every pair of events.
static DELETE: LazyLock<[String; 2]> = LazyLock::new(|| {
    Table::ALL.map(|table| {
        format!(
            "DELETE FROM {table} WHERE ctid = ANY(ARRAY(
                 SELECT (SELECT ctid FROM {table} WHERE event = event_id AND target = target_name) FROM {WANTED}))",
            table = table.name()
        )
    })
});

impl Session {
    /// Searches the tables in this order, in one round trip.
    async fn lock_in<const N: usize>(
        &mut self,
        tables: [Table; N],
        ids: &[&DeliveryId],
    ) -> Result<Vec<LockedDelivery>> {
        let mut statements = [const { None }; N];
        for (statement, table) in statements.iter_mut().zip(tables) {
            *statement =
                Statement::for_rows(&LOCK[table as usize], ids.iter().copied().map(id_values))?;
        }
        let found = self.read(statements).await?;
        let read = |cells| {
            let mut row = Row::new(cells, &self.keyring);
            Ok(LockedDelivery {
                row: deliveries::read(&mut row)?,
                received_at: row.take()?,
            })
        };
        found.iter().flatten().map(|cells| read(cells)).collect()
    }
}

impl DeliveryDriver for Session {
    fn lock_claims(&mut self, target: &str) -> Result<()> {
        let text = "SELECT FROM pg_advisory_xact_lock('queue'::regclass::oid::int, hashtext($1))";
        self.queue(Statement::new(text).bind(&params![target])?);
        Ok(())
    }

    fn lock_events(&mut self, events: &[EventId]) -> Result<()> {
        let statements = [
            "SELECT FROM events WHERE id = ANY($1::bigint[]) ORDER BY id FOR UPDATE",
            r#"SELECT FROM queue WHERE event = ANY($1::bigint[]) ORDER BY event, target COLLATE "C" FOR UPDATE"#,
            r#"SELECT FROM outcomes WHERE event = ANY($1::bigint[]) ORDER BY event, target COLLATE "C" FOR UPDATE"#,
        ];
        let ids = || events.iter().map(|&event| params![event]);
        statements
            .into_iter()
            .try_for_each(|statement| self.queue_rows(statement, ids()))
    }

    fn lock_deliveries<'a>(
        &'a mut self,
        ids: &'a BTreeSet<DeliveryId>,
    ) -> DbFuture<'a, Vec<LockedDelivery>> {
        async move {
            let mut ids: Vec<_> = ids.iter().collect();
            let mut locked = self.lock_in([Table::Queue], &ids).await?;
            if locked.len() < ids.len() {
                let found: BTreeSet<_> = locked.iter().map(|locked| &locked.row.id).collect();
                ids.retain(|id| !found.contains(id));
                // A replay that this waits for moves the delivery back to the queue.
                locked.extend(self.lock_in([Table::Outcomes, Table::Queue], &ids).await?);
            }
            Ok(locked)
        }
        .boxed()
    }

    /// Another replica may change these rows, so none is kept.
    fn on_deliveries_inserted(&mut self, _: Vec<DeliveryRow>) {}

    fn delete_deliveries(&mut self, table: Table, ids: &[&DeliveryId]) -> Result<()> {
        self.queue_rows(&DELETE[table as usize], ids.iter().copied().map(id_values))
    }

    fn insert_attempts(&mut self, rows: &[AttemptRow]) -> Result<()> {
        self.insert(rows::insert_attempts(rows))?;
        self.queue_rows(
            "DELETE FROM attempts USING unnest($1::bigint[], $2::text[], $3::bigint[]) expired(event, target, through)
             WHERE attempts.event = expired.event AND attempts.target = expired.target
               AND number > 1 AND number <= through",
            rows.iter().filter_map(rows::expired_attempt_values),
        )
    }
}
