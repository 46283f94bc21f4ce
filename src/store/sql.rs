//! Parameters and result rows, and the methods that the shared queries need from a connection.
//!
//! Shared statements use `$1` parameters, which SQLite and PostgreSQL both accept as they are written.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;

use super::cipher::Keyring;
use super::error::{Error, Result};
use crate::model::{AgentId, EventId, Miss, OrderKey, RejectionId, State};
use crate::time::{Timestamp, millis};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Value<'a> {
    Null,
    Integer(i64),
    Text(&'a str),
    Blob(&'a [u8]),
}

/// Builds an array of [`Value`]s from anything that implements [`Param`].
macro_rules! params {
    ($($value:expr),* $(,)?) => { [$($crate::store::sql::Param::value($value)),*] };
}
pub(super) use params;

/// A type that can be bound to a parameter.
pub trait Param<'a> {
    fn value(self) -> Value<'a>;
}

/// A type that can be read from a column.
pub trait Column<'a>: Sized {
    fn read(value: Value<'a>) -> Option<Self>;
}

/// Implements both conversions for types that are stored as an integer.
macro_rules! stored_as_integer {
    ($($type:ty: $encode:expr, $decode:expr;)*) => {$(
        impl<'a> $crate::store::sql::Param<'a> for $type {
            fn value(self) -> $crate::store::sql::Value<'a> {
                let encode: fn(Self) -> i64 = $encode;
                $crate::store::sql::Value::Integer(encode(self))
            }
        }

        impl $crate::store::sql::Column<'_> for $type {
            fn read(value: $crate::store::sql::Value) -> Option<Self> {
                let decode: fn(i64) -> Option<Self> = $decode;
                match value {
                    $crate::store::sql::Value::Integer(number) => decode(number),
                    _ => None,
                }
            }
        }
    )*};
}
pub(super) use stored_as_integer;

stored_as_integer! {
    i64: |number| number, Some;
    u16: i64::from, |number| number.try_into().ok();
    u32: i64::from, |number| number.try_into().ok();
    usize: |count| count.try_into().unwrap_or(i64::MAX), |number| number.try_into().ok();
    bool: i64::from, |number| Some(number != 0);
    EventId: |id| id.0, |number| Some(Self(number));
    AgentId: |id| id.0, |number| Some(Self(number));
    RejectionId: |id| id.0, |number| Some(Self(number));
    Timestamp: Self::as_millis, |millis| Some(Self::from_millis(millis));
    Duration: millis, |millis| Some(Self::from_millis(millis.try_into().unwrap_or(0)));
    Miss: |cause| cause as i64, |number| Self::ALL.into_iter().find(|&cause| cause as i64 == number);
}

/// A key is stored as a bare number. The order rule beside it says which kind it is.
impl<'a> Param<'a> for OrderKey {
    fn value(self) -> Value<'a> {
        let (Self::Agent(AgentId(number)) | Self::Value(number)) = self;
        Value::Integer(number)
    }
}

/// Implements both conversions for types that are stored as text.
macro_rules! stored_as_text {
    ($($type:ty),*) => {$(
        impl<'a> Param<'a> for &'a $type {
            fn value(self) -> Value<'a> {
                Value::Text(self)
            }
        }

        impl Column<'_> for $type {
            fn read(value: Value) -> Option<Self> {
                if let Value::Text(text) = value { Some(text.into()) } else { None }
            }
        }
    )*};
}

stored_as_text!(String, Arc<str>);

impl<'a> Param<'a> for &'a str {
    fn value(self) -> Value<'a> {
        Value::Text(self)
    }
}

impl<'a> Param<'a> for State {
    fn value(self) -> Value<'a> {
        Value::Text(self.name())
    }
}

impl Column<'_> for State {
    fn read(value: Value) -> Option<Self> {
        let Value::Text(name) = value else {
            return None;
        };
        Self::named(name)
    }
}

impl<'a> Param<'a> for &'a Bytes {
    fn value(self) -> Value<'a> {
        Value::Blob(self)
    }
}

impl Column<'_> for Bytes {
    fn read(value: Value) -> Option<Self> {
        let Value::Blob(bytes) = value else {
            return None;
        };
        Some(Self::copy_from_slice(bytes))
    }
}

impl<'a, T: Param<'a>> Param<'a> for Option<T> {
    fn value(self) -> Value<'a> {
        self.map_or(Value::Null, T::value)
    }
}

impl<'a> Column<'a> for Value<'a> {
    fn read(value: Value<'a>) -> Option<Self> {
        Some(value)
    }
}

impl<'a> Column<'a> for &'a str {
    fn read(value: Value<'a>) -> Option<Self> {
        if let Value::Text(text) = value {
            Some(text)
        } else {
            None
        }
    }
}

impl<'a, T: Column<'a>> Column<'a> for Option<T> {
    fn read(value: Value<'a>) -> Option<Self> {
        match value {
            Value::Null => Some(None),
            _ => T::read(value).map(Some),
        }
    }
}

/// Formats ids for `IN (…)`. The two databases bind lists differently, and integers are safe to inline.
pub fn id_list<T: Param<'static>>(ids: impl IntoIterator<Item = T>) -> String {
    let numbers = ids.into_iter().filter_map(|id| i64::read(id.value()));
    let list = numbers
        .map(|number| number.to_string())
        .collect::<Vec<_>>()
        .join(",");
    if list.is_empty() { "NULL".into() } else { list }
}

/// Formats `count` parameters for `IN (…)`, starting with `$first`.
pub fn placeholder_list(first: usize, count: usize) -> String {
    let list = (first..first + count)
        .map(|number| format!("${number}"))
        .collect::<Vec<_>>()
        .join(",");
    if list.is_empty() { "NULL".into() } else { list }
}

/// A column's name, with its value in one row.
pub type Named<'a> = (&'static str, Value<'a>);

/// Builds an array of [`Named`] values.
macro_rules! named {
    ($($column:ident: $value:expr),* $(,)?) => { [$((stringify!($column), $crate::store::sql::Param::value($value))),*] };
}
pub(super) use named;

/// Rows to insert into one table. It leaves out the columns that are NULL in every row, so that the usual row costs
/// only as much as the values that it has.
pub struct Insert<'a> {
    /// The statement between `INSERT` and its values.
    pub into: String,
    /// The statement after its values.
    pub on_conflict: &'a str,
    /// How many of `values` make a row. It is 0 if there are no rows.
    pub width: usize,
    pub values: Vec<Value<'a>>,
}

impl<'a> Insert<'a> {
    pub fn new<const N: usize>(
        table: &str,
        rows: impl IntoIterator<Item = [Named<'a>; N]>,
    ) -> Self {
        let rows = rows.into_iter();
        let mut names = [None; N];
        let mut values = Vec::with_capacity(rows.size_hint().0 * N);
        for row in rows {
            for (used, (name, value)) in names.iter_mut().zip(row) {
                if !matches!(value, Value::Null) {
                    *used = Some(name);
                }
                values.push(value);
            }
        }
        let mut columns = names.iter().cycle();
        values.retain(|_| columns.next().is_some_and(Option::is_some));
        let names: Vec<_> = names.into_iter().flatten().collect();
        Self {
            into: ["INTO ", table, " (", &names.join(", "), ")"].concat(),
            on_conflict: "",
            width: names.len(),
            values,
        }
    }

    pub fn on_conflict(self, on_conflict: &'a str) -> Self {
        Self {
            on_conflict,
            ..self
        }
    }
}

/// A database library's own row type.
pub trait Cells {
    fn cell(&self, at: usize) -> Option<Value<'_>>;
}

/// A result row, which is read from left to right.
#[derive(Clone)]
pub struct Row<'a> {
    cells: &'a dyn Cells,
    at: usize,
    pub keyring: &'a Keyring,
}

impl<'a> Row<'a> {
    pub fn new(cells: &'a dyn Cells, keyring: &'a Keyring) -> Self {
        Self {
            cells,
            at: 0,
            keyring,
        }
    }

    /// A row whose content, if it has any, is not decrypted.
    pub fn without_keys(cells: &'a dyn Cells) -> Self {
        static NO_KEYS: LazyLock<Keyring> = LazyLock::new(Keyring::default);
        Self::new(cells, &NO_KEYS)
    }

    pub fn take<T: Column<'a>>(&mut self) -> Result<T> {
        self.at += 1;
        let value = self.cells.cell(self.at - 1).and_then(T::read);
        value.ok_or_else(|| Error::unexpected("value in a row"))
    }

    pub fn values(&self) -> impl Iterator<Item = Value<'a>> {
        let cells = self.cells;
        (0..).map_while(move |at| cells.cell(at))
    }
}

/// The result of a call to a database. On SQLite it is always ready when it is first polled.
pub type DbFuture<'a, T> = BoxFuture<'a, Result<T>>;
pub type OnRow<'a> = &'a mut (dyn FnMut(Row) -> Result<()> + Send);

/// A connection that is inside a transaction.
pub trait Connection: Send {
    fn query<'a>(
        &'a mut self,
        statement: &'a str,
        params: &'a [Value<'a>],
        on_row: OnRow<'a>,
    ) -> DbFuture<'a, ()>;

    /// As [`Self::query`], for a statement that is run so often that its plan is worth keeping.
    fn query_recurring<'a>(
        &'a mut self,
        statement: &'static str,
        params: &'a [Value<'a>],
        on_row: OnRow<'a>,
    ) -> DbFuture<'a, ()> {
        self.query(statement, params, on_row)
    }

    /// The events that have one of these as their own webhook id. Each backend indexes those in its own way.
    fn find_webhook_ids<'a>(&'a mut self, ids: &'a [String]) -> DbFuture<'a, Vec<EventId>>;
}

pub type Sql = dyn Connection;

impl Sql {
    pub async fn all<T: Send>(
        &mut self,
        statement: &str,
        params: &[Value<'_>],
        mut read: impl FnMut(&mut Row) -> Result<T> + Send,
    ) -> Result<Vec<T>> {
        let mut all = Vec::new();
        let mut on_row = |mut row: Row| read(&mut row).map(|item| all.push(item));
        self.query(statement, params, &mut on_row).await?;
        Ok(all)
    }

    pub async fn one<T: Send>(
        &mut self,
        statement: &str,
        params: &[Value<'_>],
        read: impl FnMut(&mut Row) -> Result<T> + Send,
    ) -> Result<Option<T>> {
        Ok(self.all(statement, params, read).await?.into_iter().next())
    }

    /// The first column of every row.
    pub async fn column<T: for<'a> Column<'a> + Send>(
        &mut self,
        statement: &str,
        params: &[Value<'_>],
    ) -> Result<Vec<T>> {
        self.all(statement, params, |row| row.take()).await
    }

    /// The first column of the first row, unless there is no row or the value is NULL.
    pub async fn value<T: for<'a> Column<'a> + Send>(
        &mut self,
        statement: &str,
        params: &[Value<'_>],
    ) -> Result<Option<T>> {
        Ok(self
            .one(statement, params, |row| row.take())
            .await?
            .flatten())
    }
}

/// A query that takes arguments of type `A`.
pub type ReadFn<A, T> = for<'a> fn(&'a mut Sql, &'a A) -> DbFuture<'a, T>;

/// The arguments or the result of an operation, which may be moved to another thread.
pub trait Data: Send + Sync + 'static {}
impl<T: Send + Sync + 'static> Data for T {}
