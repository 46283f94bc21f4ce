//! Runs a statement on one connection, and prepares it if that connection reaches the server without a pooler.
//!
//! The server keeps the plan of a prepared statement until it next analyzes the table, which can take a minute.
//! A plan that was made for a small table may scan it, so each statement is prepared anew every few seconds.
//!
//! The server also makes a custom plan for each call that has few rows, because it seems cheaper than the generic plan.
//! A statement whose best plan does not depend on the number of rows prevents this by writing its row count, or its first
//! array, as `(SELECT $1)`. The planner cannot see that value, so it assumes the same number of rows for both plans. One
//! such array is enough, because the estimate for `unnest` is that of its longest array.

use std::borrow::Cow;
use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio_postgres::Client;
use tokio_postgres::types::{ToSql, Type};

use super::statement::{Rows, Statement};

const KEPT_FOR: Duration = Duration::from_secs(3);

/// A statement's text, and the types of its parameters.
type Key = (Cow<'static, str>, Vec<Type>);

#[derive(Default)]
pub struct PreparedStatements(Mutex<HashMap<Key, (tokio_postgres::Statement, Instant)>>);

pub async fn run_unprepared(
    client: &Client,
    statement: &Statement,
) -> Result<Rows, tokio_postgres::Error> {
    let params = statement
        .params
        .iter()
        .map(|parameter| (parameter as &(dyn ToSql + Sync), parameter.kind.clone()));
    client
        .query_typed(&statement.text, &params.collect::<Vec<_>>())
        .await
}

impl PreparedStatements {
    /// Sends everything when it is first polled, and takes one round trip whether or not the statement is prepared yet.
    pub async fn run(
        &self,
        client: &Client,
        statement: &Statement,
    ) -> Result<Rows, tokio_postgres::Error> {
        if !statement.recurs {
            return run_unprepared(client, statement).await;
        }
        let key = (
            statement.text.clone(),
            statement
                .params
                .iter()
                .map(|parameter| parameter.kind.clone())
                .collect::<Vec<_>>(),
        );
        let known = self.0.lock().get(&key).cloned();
        if let Some((prepared, _)) = known.filter(|(_, since)| since.elapsed() < KEPT_FOR) {
            let params = statement
                .params
                .iter()
                .map(|parameter| parameter as &(dyn ToSql + Sync));
            return client.query(&prepared, &params.collect::<Vec<_>>()).await;
        }
        let running = run_unprepared(client, statement);
        let (rows, prepared) =
            futures_util::future::try_join(running, client.prepare_typed(&key.0, &key.1)).await?;
        let mut all = self.0.lock();
        all.retain(|_, (_, since)| since.elapsed() < KEPT_FOR);
        all.insert(key, (prepared, Instant::now()));
        Ok(rows)
    }
}
