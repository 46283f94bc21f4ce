//! Reads a few fields of a JSON object, and leaves the rest uninterpreted.
//!
//! Valid JSON may nest without limit, repeat a key, or contain `1e999` or an unpaired surrogate. A full
//! parser rejects some of these, and an event that the relay rejects is lost.

use std::borrow::Cow;
use std::fmt;

use serde::de::{Deserialize, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

/// Returns the named fields of `json`, or `None` if it is not one valid object. If a key is repeated, its
/// last value is used.
pub fn fields<'a, const N: usize>(
    json: &'a str,
    names: [&str; N],
) -> Option<[Option<&'a RawValue>; N]> {
    let mut parser = serde_json::Deserializer::from_str(json);
    let found = parser.deserialize_map(Fields(names)).ok()?;
    parser.end().ok().map(|()| found)
}

/// Decodes UTF-8, replacing invalid sequences. It validates first, because that is many times faster than the
/// lossy conversion, which is rarely needed.
pub fn text(bytes: &[u8]) -> Cow<'_, str> {
    str::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes), Cow::Borrowed)
}

pub fn string(value: Option<&RawValue>) -> Option<Cow<'_, str>> {
    let json = value?.get();
    let content = json.strip_prefix('"')?.strip_suffix('"')?;
    if !content.contains('\\') {
        return Some(content.into());
    }
    serde_json::from_str(json).ok().map(|Text(text)| text)
}

pub fn validate(json: &str) -> serde_json::Result<()> {
    serde_json::from_str::<IgnoredAny>(json).map(drop)
}

/// Visits each element with its index, without collecting them. Returns `None` unless `json` is a valid list.
pub fn for_each_element<'a>(json: &'a str, visit: impl FnMut(usize, &'a RawValue)) -> Option<()> {
    let mut parser = serde_json::Deserializer::from_str(json);
    parser.deserialize_seq(Elements(visit)).ok()?;
    parser.end().ok()
}

struct Elements<F>(F);

impl<'de, F: FnMut(usize, &'de RawValue)> Visitor<'de> for Elements<F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<(), A::Error> {
        let mut index = 0;
        while let Some(element) = list.next_element()? {
            self.0(index, element);
            index += 1;
        }
        Ok(())
    }
}

pub fn integer(value: Option<&RawValue>) -> Option<i64> {
    value?.get().parse().ok()
}

struct Fields<'n, const N: usize>([&'n str; N]);

impl<'de, const N: usize> Visitor<'de> for Fields<'_, N> {
    type Value = [Option<&'de RawValue>; N];

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut found = [None; N];
        // A key is read raw, because reading it as `Text` would not check it for control characters.
        while let Some(key) = map.next_key()? {
            let key = string(Some(key)).unwrap_or_default();
            match self.0.iter().position(|name| *name == key) {
                Some(at) => found[at] = Some(map.next_value()?),
                None => drop(map.next_value::<IgnoredAny>()?),
            }
        }
        Ok(found)
    }
}

/// A JSON string that is deserialized as bytes, because serde_json accepts an unpaired surrogate only in that
/// mode.
struct Text<'a>(Cow<'a, str>);

impl<'de> Deserialize<'de> for Text<'de> {
    fn deserialize<D: Deserializer<'de>>(parser: D) -> Result<Self, D::Error> {
        parser.deserialize_bytes(TextVisitor)
    }
}

struct TextVisitor;

impl<'de> Visitor<'de> for TextVisitor {
    type Value = Text<'de>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a string")
    }

    fn visit_borrowed_bytes<E>(self, bytes: &'de [u8]) -> Result<Self::Value, E> {
        Ok(Text(text(bytes)))
    }

    fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Self::Value, E> {
        Ok(Text(String::from_utf8_lossy(bytes).into_owned().into()))
    }
}
