//! Keeps a sender's text inside the JSON value that it was printed as.
//!
//! minijinja does not escape a string that is marked safe, and `safe`, `autoescape`, macros and `set` blocks can
//! all put that mark on the sender's text. This formatter therefore encodes every value, except the output of `tojson`.

use std::collections::HashSet;
use std::io;

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, Error, ErrorKind, Output, OutputSpan, OutputSpanKind, State, Value};
use serde::ser::{Error as _, Serialize, SerializeMap, SerializeSeq, Serializer};
use serde_json::value::RawValue;

use super::error;
use super::numbers::Number;
use super::parse::{Container, Quotes};

pub const BYTES_PER_FUEL: u64 = 64;

/// The outputs of `tojson` in this run. If one is printed unchanged, it is not encoded a second time.
#[derive(Default)]
struct Encoded(HashSet<String>);

/// How the body's objects are printed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    AsSent,
    /// Fields are sorted by name, so that equal objects give the same text.
    Sorted,
    Indented,
}

/// Makes `environment` print every value as JSON.
pub fn install(environment: &mut Environment, layout: Layout) {
    environment
        .set_formatter(move |output, state, value| print(output, state, Json(value, layout)));
    environment.add_filter(
        "tojson",
        move |state: &mut State, value: &Value, indent: Option<Value>, named: Kwargs| {
            tojson(state, Json(value, layout), indent, named)
        },
    );
}

fn print(output: &mut Output, state: &mut State, value: Json) -> Result<(), Error> {
    let encoded = |text: &&str| {
        state
            .get_extension::<Encoded>()
            .is_some_and(|all| all.0.contains(*text))
    };
    match value
        .0
        .as_str()
        .filter(|_| value.0.is_safe())
        .filter(encoded)
    {
        Some(json) => Ok(output.write_str(json)?),
        None => Ok(output.write_str(&encode(state, value)?)?),
    }
}

fn tojson(
    state: &mut State,
    mut value: Json,
    indent: Option<Value>,
    named: Kwargs,
) -> Result<Value, Error> {
    let indent = indent.or(named.get("indent")?);
    named.assert_all_used()?;
    if indent.is_some_and(|indent| indent.is_true()) {
        value.1 = Layout::Indented;
    }
    let json = encode(state, value)?;
    state
        .get_or_insert_extension_with(Encoded::default)
        .0
        .insert(json.clone());
    Ok(Value::from_safe_string(json))
}

/// A value can hold another many times over, so its size in memory does not bound its size as text.
fn encode(state: &State, value: Json) -> Result<String, Error> {
    let fuel = state.fuel_levels().map_or(0, |(_, remaining)| remaining);
    let mut json = Bounded {
        bytes: Vec::new(),
        remaining_bytes: fuel * BYTES_PER_FUEL,
    };
    let write = if value.1 == Layout::Indented {
        serde_json::to_writer_pretty
    } else {
        serde_json::to_writer
    };
    match write(&mut json, &value) {
        Ok(()) => Ok(String::from_utf8(json.bytes).unwrap_or_default()),
        Err(error) if error.is_io() => Err(ErrorKind::OutOfFuel.into()),
        Err(error) => Err(Error::new(
            ErrorKind::InvalidOperation,
            format!("it has no JSON form: {error}"),
        )),
    }
}

struct Bounded {
    bytes: Vec<u8>,
    remaining_bytes: u64,
}

impl io::Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.remaining_bytes = self
            .remaining_bytes
            .checked_sub(bytes.len() as u64)
            .ok_or(io::ErrorKind::OutOfMemory)?;
        self.bytes.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Inside a string, a value's opening quote would close it, and the sender's text would be structure.
/// Branches and loops can put a value there in ways that reading the template does not show.
pub fn check_outside_strings(output: &str, spans: &[OutputSpan]) -> Result<(), error::Error> {
    let mut quotes = Quotes::default();
    for span in spans {
        match span.kind() {
            OutputSpanKind::Raw => quotes.read(output.get(span.output_range()).unwrap_or_default()),
            _ if quotes.open => return Err(error::Error::InsideQuotes),
            _ => {}
        }
    }
    Ok(())
}

/// Serializes a value as JSON, with each number as the sender wrote it.
#[derive(Clone, Copy)]
struct Json<'a>(&'a Value, Layout);

impl Serialize for Json<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self(value, layout) = *self;
        let number = value.downcast_object_ref::<Number>();
        let container = value
            .downcast_object_ref::<Container>()
            .filter(|_| layout == Layout::AsSent || value.kind() == ValueKind::Plain);
        if let Some(json) = number
            .map(|number| number.text().into())
            .or_else(|| container.map(Container::compact))
        {
            return RawValue::from_string(json)
                .map_err(S::Error::custom)?
                .serialize(serializer);
        }
        match value.kind() {
            ValueKind::Invalid => Err(S::Error::custom(value)),
            ValueKind::Seq | ValueKind::Iterable => {
                let mut list = serializer.serialize_seq(None)?;
                for item in value.try_iter().map_err(S::Error::custom)? {
                    list.serialize_element(&Json(&item, layout))?;
                }
                list.end()
            }
            ValueKind::Map => {
                let mut object = serializer.serialize_map(None)?;
                let pairs = value.as_object().and_then(|object| object.try_iter_pairs());
                for (key, item) in pairs.into_iter().flatten() {
                    match key.downcast_object_ref::<Number>() {
                        Some(number) => object.serialize_key(number.text())?,
                        None => object.serialize_key(&key)?,
                    }
                    object.serialize_value(&Json(&item, layout))?;
                }
                object.end()
            }
            _ => value.serialize(serializer),
        }
    }
}
