//! A statement with its encoded parameters, and the translation of PostgreSQL's rows and errors.

use std::borrow::Cow;

use bytes::BytesMut;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::{IsNull, ToSql, Type, to_sql_checked};

use crate::store::error::{Error, Result};
use crate::store::sql::{Cells, Insert, Row, Value, placeholder_list};
use crate::text;

pub const READ_ONLY_REMEDY: &str = "It is a standby, or default_transaction_read_only is on. Make the url name the primary, or list every server in it";

type EncodeResult = std::result::Result<IsNull, Box<dyn std::error::Error + Sync + Send>>;

/// A statement owns its parameters, so that it can wait in a queue for the next round trip.
pub struct Statement {
    pub text: Cow<'static, str>,
    pub params: Vec<Parameter>,
    /// Text that was built for one call may never be seen again, so it is not worth preparing.
    pub recurs: bool,
}

#[derive(Debug)]
pub struct Parameter {
    pub kind: Type,
    bytes: Option<BytesMut>,
}

impl Statement {
    pub fn new(text: impl Into<Cow<'static, str>>) -> Self {
        let text = text.into();
        Self {
            recurs: matches!(text, Cow::Borrowed(_)),
            text,
            params: Vec::new(),
        }
    }

    /// Returns `None` if there are no rows.
    pub fn for_insert(rows: &Insert) -> Result<Option<Self>> {
        if rows.width == 0 {
            return Ok(None);
        }
        let arrays = placeholder_list(1, rows.width);
        let text = format!(
            "INSERT {} SELECT * FROM unnest({arrays}) {}",
            rows.into, rows.on_conflict
        );
        let statement = Self {
            recurs: true,
            ..Self::new(text)
        };
        statement.bind_arrays(&rows.values, rows.width).map(Some)
    }

    /// A statement that takes these rows as one array for each column, or `None` if there are no rows.
    pub fn for_rows<'v, const N: usize>(
        text: &'static str,
        rows: impl IntoIterator<Item = [Value<'v>; N]>,
    ) -> Result<Option<Self>> {
        let rows: Vec<_> = rows.into_iter().collect();
        (!rows.is_empty())
            .then(|| Self::new(text).bind_columns(&rows))
            .transpose()
    }

    /// Appends one parameter for each value.
    pub fn bind(mut self, values: &[Value]) -> Result<Self> {
        for value in values {
            self.params.push(Parameter::encode(
                value,
                types_of(value).map(|[kind, _]| kind),
            )?);
        }
        Ok(self)
    }

    /// Appends one array parameter for each column of these rows, for the statement to `unnest`. A column
    /// that has only NULLs is sent as a NULL array, which `unnest` pads to the length of the others.
    pub fn bind_columns<const N: usize>(self, rows: &[[Value; N]]) -> Result<Self> {
        self.bind_arrays(rows.as_flattened(), N)
    }

    fn bind_arrays(mut self, cells: &[Value], width: usize) -> Result<Self> {
        for column in 0..width {
            let values: Vec<_> = cells.chunks(width).map(|row| row[column]).collect();
            let kind = values.iter().find_map(types_of).map(|[_, array]| array);
            self.params.push(Parameter::encode(&values, kind)?);
        }
        Ok(self)
    }
}

/// The type of a value, and that of an array of it.
fn types_of(value: &Value) -> Option<[Type; 2]> {
    match value {
        Value::Null => None,
        Value::Integer(_) => Some([Type::INT8, Type::INT8_ARRAY]),
        Value::Text(_) => Some([Type::TEXT, Type::TEXT_ARRAY]),
        Value::Blob(_) => Some([Type::BYTEA, Type::BYTEA_ARRAY]),
    }
}

impl Parameter {
    /// With no type, the parameter is NULL, and the server infers its type from the statement.
    fn encode(value: &impl ToSql, kind: Option<Type>) -> Result<Self> {
        let Some(kind) = kind else {
            return Ok(Self {
                kind: Type::UNKNOWN,
                bytes: None,
            });
        };
        let mut bytes = BytesMut::new();
        let encoded = value.to_sql(&kind, &mut bytes);
        encoded.map_err(|error| {
            Error::Failed(format!("cannot encode a value for PostgreSQL: {error}"))
        })?;
        Ok(Self {
            kind,
            bytes: Some(bytes),
        })
    }
}

impl ToSql for Parameter {
    fn to_sql(&self, _: &Type, out: &mut BytesMut) -> EncodeResult {
        let Some(bytes) = &self.bytes else {
            return Ok(IsNull::Yes);
        };
        out.extend_from_slice(bytes);
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}

impl ToSql for Value<'_> {
    fn to_sql(&self, kind: &Type, out: &mut BytesMut) -> EncodeResult {
        match *self {
            Value::Null => Ok(IsNull::Yes),
            Value::Integer(number) => number.to_sql_checked(kind, out),
            // PostgreSQL's text cannot hold NUL. Nothing that is stored has one, but a search may.
            Value::Text(text) if text.contains('\0') => {
                text.replace('\0', "\u{fffd}").to_sql_checked(kind, out)
            }
            Value::Text(text) => text.to_sql_checked(kind, out),
            Value::Blob(bytes) => bytes.to_sql_checked(kind, out),
        }
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}

impl Cells for tokio_postgres::Row {
    fn cell(&self, at: usize) -> Option<Value<'_>> {
        let value = match *self.columns().get(at)?.type_() {
            Type::INT8 => self.try_get::<_, Option<i64>>(at).ok()?.map(Value::Integer),
            Type::INT4 => self
                .try_get::<_, Option<i32>>(at)
                .ok()?
                .map(|number| Value::Integer(number.into())),
            Type::BOOL => self
                .try_get::<_, Option<bool>>(at)
                .ok()?
                .map(|flag| Value::Integer(flag.into())),
            Type::BYTEA => self.try_get::<_, Option<&[u8]>>(at).ok()?.map(Value::Blob),
            _ => self.try_get::<_, Option<&str>>(at).ok()?.map(Value::Text),
        };
        Some(value.unwrap_or(Value::Null))
    }
}

pub type Rows = Vec<tokio_postgres::Row>;

pub fn read_all<T>(rows: &Rows, mut read: impl FnMut(&mut Row) -> Result<T>) -> Result<Vec<T>> {
    rows.iter()
        .map(|row| read(&mut Row::without_keys(row)))
        .collect()
}

impl From<tokio_postgres::Error> for Error {
    fn from(error: tokio_postgres::Error) -> Self {
        let Some(answer) = error.as_db_error() else {
            return Self::Unavailable(format!(
                "PostgreSQL cannot be reached: {}",
                text::causes(&error)
            ));
        };
        // The error's detail is left out, because it can quote a row and so an event's body.
        let message = format!("PostgreSQL says: {}", text::line(answer.message(), 300));
        // These classes are: connection, transaction state, resources, locks, and operator intervention.
        let unavailable = ["08", "25", "53", "55", "57"];
        match answer.code() {
            &SqlState::READ_ONLY_SQL_TRANSACTION => {
                Self::Unavailable(format!("{message}. {READ_ONLY_REMEDY}"))
            }
            &SqlState::UNIQUE_VIOLATION | &SqlState::T_R_DEADLOCK_DETECTED => {
                Self::Conflict(message)
            }
            code if unavailable
                .iter()
                .any(|class| code.code().starts_with(class)) =>
            {
                Self::Unavailable(message)
            }
            _ => Self::Failed(message),
        }
    }
}
