//! The types of value in a config file: durations, sizes, times and addresses, and a wrapper that records a position.

use std::borrow::Cow;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::ops::Deref;
use std::str::FromStr;
use std::time::Duration;

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::de::Error;
use serde::{Deserialize, Deserializer};

use crate::time::{Timestamp, parse_duration};

pub const DEFAULT_INGEST: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 8080);
pub const DEFAULT_ADMIN: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 8081);

/// Ten years is longer than any real setting, and short enough that arithmetic on it cannot overflow.
const MAX_SPAN: Duration = Duration::from_secs(3650 * 86_400);

/// A value, and where in the file it starts.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct At<T> {
    /// This field comes first so that the derived ordering keeps tables in the order of the file.
    pub offset: usize,
    value: T,
}

impl<T> From<T> for At<T> {
    fn from(value: T) -> Self {
        Self { offset: 0, value }
    }
}

impl At<String> {
    pub fn of_key(key: &toml::Spanned<Cow<str>>) -> Self {
        Self {
            offset: key.span().start,
            value: key.get_ref().to_string(),
        }
    }
}

impl<T> At<T> {
    /// Another value at the same place.
    pub fn with<U>(&self, value: U) -> At<U> {
        At {
            offset: self.offset,
            value,
        }
    }
}

impl<T> Deref for At<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for At<T> {
    fn deserialize<D: Deserializer<'de>>(parser: D) -> Result<Self, D::Error> {
        toml::Spanned::deserialize(parser).map(|spanned| Self {
            offset: spanned.span().start,
            value: spanned.into_inner(),
        })
    }
}

impl<T: JsonSchema> JsonSchema for At<T> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        T::schema_name()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        T::json_schema(generator)
    }
}

/// The text of a value, whether or not it was written in quotes.
fn text_of<'de, D: Deserializer<'de>>(parser: D) -> Result<String, D::Error> {
    let value = toml::Value::deserialize(parser)?;
    Ok(value
        .as_str()
        .map_or_else(|| value.to_string(), |text| text.trim().to_owned()))
}

/// A string, or a list of them.
#[derive(JsonSchema)]
#[schemars(with = "Vec<String>", inline, extend("type" = ["string", "array"]))]
pub struct OneOrMore(pub Vec<String>);

impl<'de> Deserialize<'de> for OneOrMore {
    fn deserialize<D: Deserializer<'de>>(parser: D) -> Result<Self, D::Error> {
        match toml::Value::deserialize(parser)? {
            toml::Value::String(one) => Ok(Self(vec![one])),
            other => other.try_into().map(Self).map_err(|_| {
                D::Error::custom("this value must be text in quotes, or a list of such")
            }),
        }
    }
}

/// A span of time, such as "30s", "10m" or "7d".
#[derive(Clone, Copy, JsonSchema)]
#[schemars(with = "String", inline)]
pub struct Span {
    pub duration: Duration,
}

impl<'de> Deserialize<'de> for Span {
    fn deserialize<D: Deserializer<'de>>(parser: D) -> Result<Self, D::Error> {
        match parse_duration(&text_of(parser)?).map_err(D::Error::custom)? {
            duration if duration <= MAX_SPAN => Ok(Self { duration }),
            _ => Err(D::Error::custom("a duration can be at most ten years")),
        }
    }
}

/// A size, such as "32MiB" or "10GB".
#[derive(Clone, Copy, JsonSchema)]
#[schemars(with = "String", inline, extend("type" = ["string", "integer"]))]
pub struct Size(pub u64);

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(parser: D) -> Result<Self, D::Error> {
        let size = text_of(parser)?
            .parse()
            .map(|size: bytesize::ByteSize| Self(size.as_u64()));
        size.map_err(|_| {
            D::Error::custom("this is not a size: write it like \"32MiB\" or \"10GB\"")
        })
    }
}

/// An RFC 3339 time, such as "2026-09-18T00:00:00Z".
#[derive(Clone, Copy, JsonSchema)]
#[schemars(with = "String", inline)]
pub struct Time(pub Timestamp);

impl<'de> Deserialize<'de> for Time {
    fn deserialize<D: Deserializer<'de>>(parser: D) -> Result<Self, D::Error> {
        let time = Timestamp::parse_rfc3339(&text_of(parser)?).map(Self);
        time.ok_or_else(|| {
            D::Error::custom(
                "this is not a time with a zone: write it like \"2026-09-18T00:00:00Z\"",
            )
        })
    }
}

/// An address and a port, such as "127.0.0.1:8080" or "[::]:8080".
#[derive(Clone, JsonSchema)]
#[schemars(with = "String", inline)]
pub struct WrittenAddress(pub String);

#[derive(Clone, Copy, Debug)]
pub struct Address(pub SocketAddr);

const NOT_AN_ADDRESS: &str = "this is not an address with a port: write it like \"127.0.0.1:8080\", or \"0.0.0.0:8080\" for every interface";

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.to_socket_addrs()
            .ok()
            .and_then(|all| all.min_by_key(SocketAddr::is_ipv6))
            .map(Self)
            .ok_or(NOT_AN_ADDRESS)
    }
}

impl<'de> Deserialize<'de> for WrittenAddress {
    fn deserialize<D: Deserializer<'de>>(parser: D) -> Result<Self, D::Error> {
        text_of(parser).map(Self)
    }
}
