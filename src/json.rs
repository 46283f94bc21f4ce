//! Reads a few fields of a JSON object, and leaves the rest uninterpreted.
//!
//! Valid JSON may nest without limit, repeat a key, or contain `1e999` or an unpaired surrogate. A full
//! parser rejects some of these, and an event that the relay rejects is lost.

use std::borrow::Cow;
use std::fmt;

use serde::de::{
    Deserialize, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor,
};
use serde_json::value::RawValue;

type Found<'a, const N: usize> = [Option<&'a RawValue>; N];

/// Returns the named fields of `json`, or `None` if it is not one valid object. If a key is repeated, its
/// last value is used.
pub fn fields<'a, const N: usize>(json: &'a str, names: [&str; N]) -> Option<Found<'a, N>> {
    let mut found = [None; N];
    Wanted::new(&names, &mut found).read(json)?;
    Some(found)
}

/// The [`fields`] of `json`, and the `inner` fields of the object in its field `parent`, which is not among `names`. Returns
/// `None` unless both are valid objects.
pub fn fields_and_inner<'a, const N: usize, const M: usize>(
    json: &'a str,
    names: [&str; N],
    parent: &str,
    inner: [&str; M],
) -> Option<(Found<'a, N>, Found<'a, M>)> {
    let (mut found, mut found_inner) = ([None; N], [None; M]);
    let mut in_parent = Wanted::new(&inner, &mut found_inner);
    let mut outer = Wanted::new(&names, &mut found);
    outer.inner = Some((parent, &mut in_parent));
    if outer.read(json).is_some() {
        return in_parent.is_present.then_some((found, found_inner));
    }
    // The single pass fails at the first value of `parent` that is not an object. If that key is repeated, only its last
    // value counts, so that value is read separately.
    let [last] = fields(json, [parent])?;
    fields(json, names).zip(fields(last?.get(), inner))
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

/// Visits each field with its name, without collecting them. Returns `None` unless `json` is a valid object.
pub fn for_each_field<'a>(
    json: &'a str,
    visit: impl FnMut(Cow<'a, str>, &'a RawValue),
) -> Option<()> {
    let mut parser = serde_json::Deserializer::from_str(json);
    parser.deserialize_map(Entries(visit)).ok()?;
    parser.end().ok()
}

/// The value at a path of field names and list indexes.
pub fn at_path<'a>(json: &'a str, path: &[String]) -> Option<&'a RawValue> {
    let Some((step, rest)) = path.split_first() else {
        return serde_json::from_str(json).ok();
    };
    let mut found = None;
    if json.trim_start().starts_with('[') {
        let wanted: usize = step.parse().ok()?;
        for_each_element(json, |index, element| {
            found = found.or((index == wanted).then_some(element));
        })?;
    } else {
        [found] = fields(json, [step])?;
    }
    if rest.is_empty() {
        found
    } else {
        at_path(found?.get(), rest)
    }
}

/// Reads a string or a number as text. A number keeps its digits, and a string that is not valid Unicode keeps its
/// escapes, so that two different values never give the same text.
pub fn scalar(value: &RawValue) -> Option<Cow<'_, str>> {
    let json = value.get();
    match json.as_bytes().first()? {
        b'"' if json.contains('\\') => {
            Some(serde_json::from_str::<String>(json).map_or(json.into(), Into::into))
        }
        b'"' => string(Some(value)),
        b'-' | b'0'..=b'9' => Some(json.into()),
        _ => None,
    }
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

/// The fields to keep of one object. The others are skipped, because serde_json scans a `RawValue` again to validate it.
struct Wanted<'w, 'i, 'de> {
    names: &'w [&'w str],
    found: &'w mut [Option<&'de RawValue>],
    inner: Option<(&'w str, &'w mut Wanted<'i, 'i, 'de>)>,
    /// Whether the document has this object.
    is_present: bool,
    /// A key has a control character. Reading it as `Text` did not check that this was escaped.
    needs_validating: bool,
}

impl<'w, 'de> Wanted<'w, '_, 'de> {
    fn new(names: &'w [&'w str], found: &'w mut [Option<&'de RawValue>]) -> Self {
        Self {
            names,
            found,
            inner: None,
            is_present: false,
            needs_validating: false,
        }
    }

    fn read(&mut self, json: &'de str) -> Option<()> {
        let mut parser = serde_json::Deserializer::from_str(json);
        self.deserialize(&mut parser).ok()?;
        if self.needs_validating {
            validate(json).ok()?;
        }
        parser.end().ok()
    }
}

impl<'de> DeserializeSeed<'de> for &mut Wanted<'_, '_, 'de> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<(), D::Error> {
        parser.deserialize_map(self)
    }
}

impl<'de> Visitor<'de> for &mut Wanted<'_, '_, 'de> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        self.is_present = true;
        self.found.fill(None);
        while let Some(Text(key)) = map.next_key()? {
            self.needs_validating |= key.bytes().any(|byte| byte < b' ');
            match (
                &mut self.inner,
                self.names.iter().position(|name| *name == key),
            ) {
                (Some((parent, inner)), _) if *parent == key => {
                    map.next_value_seed(&mut **inner)?;
                    self.needs_validating |= inner.needs_validating;
                }
                (_, Some(at)) => self.found[at] = Some(map.next_value()?),
                _ => _ = map.next_value::<IgnoredAny>()?,
            }
        }
        Ok(())
    }
}

struct Entries<F>(F);

impl<'de, F: FnMut(Cow<'de, str>, &'de RawValue)> Visitor<'de> for Entries<F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<(), A::Error> {
        // A key is read raw, because reading it as `Text` would not check it for control characters.
        while let Some((key, value)) = map.next_entry()? {
            self.0(string(Some(key)).unwrap_or_default(), value);
        }
        Ok(())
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

/// Whether this is JSON that any parser takes: no lone surrogate, no repeated key, no infinite number and no extreme depth.
pub fn is_portable(json: &str) -> bool {
    serde_json::from_str::<Portable>(json).is_ok()
}

struct Portable;

impl<'de> Deserialize<'de> for Portable {
    fn deserialize<D: Deserializer<'de>>(parser: D) -> Result<Self, D::Error> {
        parser.deserialize_any(Self)
    }
}

impl<'de> Visitor<'de> for Portable {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_unit<E>(self) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_bool<E>(self, _: bool) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_i64<E>(self, _: i64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_u64<E>(self, _: u64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_f64<E>(self, _: f64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_str<E>(self, _: &str) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Self, A::Error> {
        while list.next_element::<Self>()?.is_some() {}
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self, A::Error> {
        #[derive(serde::Deserialize, PartialEq, Eq, PartialOrd, Ord)]
        struct Key<'a>(#[serde(borrow)] Cow<'a, str>);

        let mut keys = Vec::new();
        while let Some((key, Self)) = map.next_entry::<Key, _>()? {
            keys.push(key);
        }
        keys.sort_unstable();
        match keys.windows(2).any(|pair| pair[0] == pair[1]) {
            true => Err(serde::de::Error::custom("a key is repeated")),
            false => Ok(self),
        }
    }
}
