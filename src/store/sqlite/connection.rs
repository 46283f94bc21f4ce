//! Runs statements on a SQLite connection, and translates its values and errors.

use std::path::Path;
use std::time::Duration;

use futures_util::FutureExt;
use rusqlite::config::DbConfig;
use rusqlite::types::{ToSqlOutput, ValueRef};
use rusqlite::{ErrorCode, OpenFlags, Statement};

use crate::store::cipher::Keyring;
use crate::store::error::{Error, Result};
use crate::store::health::SharedHealth;
use crate::store::sql::{Cells, DbFuture, Insert, OnRow, Row, Value};

/// How long to wait for another program's lock. It is short enough to answer a sender in time.
pub const BUSY_TIMEOUT: Duration = Duration::from_secs(2);
/// A longer statement has a long list of ids, so it takes much memory and is never run again.
const LONGEST_CACHED_STATEMENT: usize = 1280;

/// The sizes of multi-row inserts. A batch is written with the largest size first, and its remainder with the smaller ones.
const ROWS_PER_INSERT: [usize; 3] = [16, 4, 1];
const PAIRS_PER_RUN: usize = 16;
const LARGE_BLOB: usize = 2 << 10;

pub fn open(file: &Path, access: OpenFlags) -> Result<rusqlite::Connection> {
    let connection =
        rusqlite::Connection::open_with_flags(file, access | OpenFlags::SQLITE_OPEN_NO_MUTEX)?;
    connection.busy_timeout(BUSY_TIMEOUT)?;
    // Without this, a statement with a parameter in its LIMIT is compiled again each time that is bound.
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_QPSG, true)?;
    connection.set_prepared_statement_cache_capacity(64);
    // `fullfsync` is what makes a sync reach the disk on macOS. Elsewhere it does nothing.
    connection.execute_batch(
        "PRAGMA temp_store = MEMORY; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON",
    )?;
    Ok(connection)
}

/// The last connection to close would otherwise checkpoint the log, and then delete it.
pub fn keep_log_on_close(connection: &rusqlite::Connection) -> Result<()> {
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    Ok(())
}

/// Runs an operation to its end. Nothing that it can await on SQLite is ever pending.
pub fn run_now<T>(operation: impl Future<Output = Result<T>>) -> Result<T> {
    operation.now_or_never().unwrap_or(Err(Error::Stopped))
}

pub fn ready<'a, T: Send + 'a>(result: Result<T>) -> DbFuture<'a, T> {
    std::future::ready(result).boxed()
}

/// A statement for [`SqliteConnection::query_pairs`].
pub struct PairStatement(String);

impl PairStatement {
    pub fn new(text: &str) -> Self {
        let pairs = ["(?, ?)"; PAIRS_PER_RUN].join(", ");
        Self(text.replace("(VALUES)", &format!("(VALUES {pairs})")))
    }
}

pub struct SqliteConnection {
    pub inner: rusqlite::Connection,
    /// Told about damage here, because some callers work around the error.
    pub health: SharedHealth,
    pub keyring: Keyring,
}

impl SqliteConnection {
    #[cfg(test)]
    pub fn in_memory() -> Self {
        Self {
            inner: rusqlite::Connection::open_in_memory().unwrap(),
            health: Default::default(),
            keyring: Default::default(),
        }
    }

    pub fn run(&self, statement: &str) -> Result<()> {
        self.inner.prepare_cached(statement)?.raw_execute()?;
        Ok(())
    }

    /// Runs a statement with `?` parameters once for each row of values.
    pub fn execute_each<'v, const N: usize>(
        &self,
        statement: &str,
        rows: impl IntoIterator<Item = [Value<'v>; N]>,
    ) -> Result<()> {
        let mut rows = rows.into_iter().peekable();
        if rows.peek().is_none() {
            return Ok(());
        }
        let mut statement = self.inner.prepare_cached(statement)?;
        for row in rows {
            bind(&mut statement, row)?;
            statement.raw_execute()?;
        }
        Ok(())
    }

    /// Runs a query with `?` parameters once for each row of values. Returns every result, with the index
    /// of the values that gave it.
    pub fn query_each<'v, const N: usize, T>(
        &self,
        statement: &str,
        rows: impl IntoIterator<Item = [Value<'v>; N]>,
        mut read: impl FnMut(&mut Row) -> Result<T>,
    ) -> Result<Vec<(usize, T)>> {
        let mut rows = rows.into_iter().enumerate().peekable();
        let mut results = Vec::new();
        if rows.peek().is_none() {
            return Ok(results);
        }
        let mut statement = self.inner.prepare_cached(statement)?;
        for (index, values) in rows {
            bind(&mut statement, values)?;
            let mut found = statement.raw_query();
            while let Some(row) = found.next()? {
                results.push((index, read(&mut Row::new(row, &self.keyring))?));
            }
        }
        Ok(results)
    }

    /// Runs a statement that reads a list of pairs, as `column1` and `column2` of its `(VALUES)`. Each run takes several pairs,
    /// which is faster than one run for each. The last run is filled up with pairs of NULL, which the statement must ignore.
    pub fn query_pairs(
        &self,
        statement: &PairStatement,
        pairs: impl IntoIterator<Item = [Value<'static>; 2]>,
        on_row: OnRow,
    ) -> Result<()> {
        let mut values = pairs.into_iter().flatten().peekable();
        let mut statement = self.inner.prepare_cached(&statement.0)?;
        while values.peek().is_some() {
            let filled = values.by_ref().chain(std::iter::repeat(Value::Null));
            bind(&mut statement, filled.take(PAIRS_PER_RUN * 2))?;
            let mut found = statement.raw_query();
            while let Some(row) = found.next()? {
                on_row(Row::new(row, &self.keyring))?;
            }
        }
        Ok(())
    }

    /// The first result of a query with `?` parameters.
    pub fn query_one<const N: usize, T>(
        &self,
        statement: &str,
        values: [Value; N],
        read: impl FnMut(&mut Row) -> Result<T>,
    ) -> Result<Option<T>> {
        let found = self.query_each(statement, [values], read)?;
        Ok(found.into_iter().next().map(|(_, result)| result))
    }

    /// Runs a statement that both backends share. SQLite numbers `$1` parameters in the order in which they
    /// first appear, so each is bound by its name.
    pub fn query_shared(&self, text: &str, params: &[Value], on_row: OnRow) -> Result<()> {
        let mut statement = self.inner.prepare_cached(text)?;
        let value = |index| {
            let number: usize = statement
                .parameter_name(index)?
                .strip_prefix('$')?
                .parse()
                .ok()?;
            params.get(number.checked_sub(1)?).copied()
        };
        let values: Option<Vec<_>> = (1..=statement.parameter_count()).map(value).collect();
        bind(
            &mut statement,
            values.ok_or_else(|| Error::Failed("a statement lacks a parameter".into()))?,
        )?;
        let mut rows = statement.raw_query();
        while let Some(row) = rows.next()? {
            on_row(Row::new(row, &self.keyring))?;
        }
        drop(rows);
        if text.len() > LONGEST_CACHED_STATEMENT {
            statement.discard();
        }
        Ok(())
    }

    /// Inserts several rows with each statement, which is faster than one statement for each row. Rows with a large blob
    /// are inserted one at a time, because SQLite holds a copy of all the values that are bound to a statement.
    pub fn insert(&self, rows: &Insert) -> Result<()> {
        let Some(more) = rows.width.checked_sub(1) else {
            return Ok(());
        };
        let row = ["(?", &", ?".repeat(more), ")"].concat();
        let has_large_blob = rows
            .values
            .iter()
            .any(|value| matches!(value, Value::Blob(bytes) if bytes.len() >= LARGE_BLOB));
        let mut rest = &rows.values[..];
        let counts: &[usize] = if has_large_blob {
            &[1]
        } else {
            &ROWS_PER_INSERT
        };
        for &count in counts {
            let chunks = rest.chunks_exact(count * rows.width);
            rest = chunks.remainder();
            if chunks.len() == 0 {
                continue;
            }
            let values = vec![&*row; count].join(", ");
            // The caller rolls back after an error. `OR FAIL` spares SQLite a journal for undoing just this statement.
            let text = format!(
                "INSERT OR FAIL {} VALUES {values} {}",
                rows.into, rows.on_conflict
            );
            let mut statement = self.inner.prepare_cached(&text)?;
            let mut bound: &[Value] = &[];
            for chunk in chunks {
                // A statement keeps its values between runs, and most columns are the same in every row.
                for (index, value) in chunk.iter().enumerate() {
                    if bound.get(index) != Some(value) {
                        bind_at(&mut statement, index, *value)?;
                    }
                }
                bound = chunk;
                statement.raw_execute()?;
            }
        }
        Ok(())
    }

    /// Answers a call of [`Connection`](crate::store::sql::Connection).
    pub fn reply<'a, T: Send + 'a>(&self, result: Result<T>) -> DbFuture<'a, T> {
        ready(result.inspect_err(|error| self.report_damage(error)))
    }

    pub fn report_damage(&self, error: &Error) {
        if let Error::Damaged(_) = error {
            self.health.set_damaged(error);
        }
    }
}

pub fn bind<'v>(
    statement: &mut Statement,
    values: impl IntoIterator<Item = Value<'v>>,
) -> Result<()> {
    for (index, value) in values.into_iter().enumerate() {
        bind_at(statement, index, value)?;
    }
    Ok(())
}

/// `index` counts from 0.
fn bind_at(statement: &mut Statement, index: usize, value: Value) -> rusqlite::Result<()> {
    let value = match value {
        Value::Null => ValueRef::Null,
        Value::Integer(number) => ValueRef::Integer(number),
        Value::Text(text) => ValueRef::Text(text.as_bytes()),
        Value::Blob(bytes) => ValueRef::Blob(bytes),
    };
    statement.raw_bind_parameter(index + 1, ToSqlOutput::Borrowed(value))
}

impl Cells for rusqlite::Row<'_> {
    fn cell(&self, at: usize) -> Option<Value<'_>> {
        match self.get_ref(at).ok()? {
            ValueRef::Null => Some(Value::Null),
            ValueRef::Integer(number) => Some(Value::Integer(number)),
            ValueRef::Text(text) => str::from_utf8(text).ok().map(Value::Text),
            ValueRef::Blob(bytes) => Some(Value::Blob(bytes)),
            ValueRef::Real(_) => None,
        }
    }
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        match error.sqlite_error_code() {
            Some(ErrorCode::DiskFull) => Self::DiskFull,
            Some(ErrorCode::DatabaseBusy | ErrorCode::DatabaseLocked) => Self::Unavailable(
                "the database is locked by another program: close that one".into(),
            ),
            Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => {
                Self::Damaged(error.to_string())
            }
            Some(ErrorCode::SystemIoFailure | ErrorCode::CannotOpen | ErrorCode::ReadOnly) => {
                Self::Failed(format!(
                    "{error}: check the disk, its quota, and the files' owner and limits"
                ))
            }
            _ => Self::Failed(error.to_string()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::sql::{named, params};

    #[test]
    fn rows_are_inserted_as_they_are_whichever_of_their_values_repeat() {
        let connection = SqliteConnection::in_memory();
        connection.run("CREATE TABLE t (id, number, text)").unwrap();
        let mut random = fastrand::Rng::with_seed(1);
        for count in 0..ROWS_PER_INSERT[0] * 4 {
            let row = |id| {
                let number = [None, Some(0), Some(1i64)][random.usize(..3)];
                (
                    id,
                    number,
                    [None, Some(""), Some("a"), Some("b")][random.usize(..4)].map(String::from),
                )
            };
            let rows: Vec<_> = (0..count).map(row).collect();
            let values = rows
                .iter()
                .map(|(id, number, text)| named! { id: *id, number: *number, text: text.as_ref() });
            connection.insert(&Insert::new("t", values)).unwrap();
            let read = |row: &mut Row| Ok((row.take()?, row.take()?, row.take()?));
            let stored = connection
                .query_each("SELECT * FROM t ORDER BY id", [[]], read)
                .unwrap();
            assert_eq!(
                stored.into_iter().map(|(_, row)| row).collect::<Vec<_>>(),
                rows
            );
            connection.run("DELETE FROM t").unwrap();
        }
    }

    #[test]
    fn a_statement_reads_each_pair_once() {
        let connection = SqliteConnection::in_memory();
        let statement =
            PairStatement::new("SELECT column1 + column2 FROM (VALUES) WHERE column1 IS NOT NULL");
        for count in 0..PAIRS_PER_RUN * 3 {
            let mut sums = Vec::<usize>::new();
            let pairs = (0..count).map(|number| params![number, count]);
            let mut on_row = |mut row: Row| row.take().map(|sum| sums.push(sum));
            connection
                .query_pairs(&statement, pairs, &mut on_row)
                .unwrap();
            assert_eq!(sums, (count..count * 2).collect::<Vec<_>>());
        }
    }
}
