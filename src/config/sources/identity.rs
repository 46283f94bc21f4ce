//! The keys that say where an event's id and type are, for every kind whose format does not fix them.

use http::HeaderName;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::error::Error;
use crate::settings::reader::Reader;
use crate::settings::values::{At, OneOrMore};
use crate::source::{Kind, Locator};

#[derive(Deserialize, JsonSchema)]
pub struct Identity {
    /// Where the sender's id for an event is, as "header.NAME" or "body.PATH", or a list of places that together
    /// identify it. Default: the kind's own.
    pub id: Option<At<OneOrMore>>,
    /// Where the event's type is, as "header.NAME" or "body.PATH". Default: the kind's own.
    #[serde(rename = "type")]
    pub event_type: Option<At<String>>,
}

impl Identity {
    pub fn apply(&self, reader: &Reader, kind: &mut Kind) -> Result<(), Error> {
        if let Some(written) = &self.id {
            kind.set_id(id(reader, written)?);
            refuse_credential(reader, written, &kind.id, kind)?;
        }
        if let Some(written) = &self.event_type {
            kind.event_type = vec![locator(reader, written, "type")?];
            refuse_credential(reader, written, &kind.event_type, kind)?;
        }
        Ok(())
    }
}

fn refuse_credential<T>(
    reader: &Reader,
    written: &At<T>,
    locators: &[Locator],
    kind: &Kind,
) -> Result<(), Error> {
    let token_header = kind.token.as_ref().and_then(|token| token.header.as_ref());
    let is_secret = |name: &HeaderName| {
        Some(name) == token_header || name == "authorization" || name == "cookie"
    };
    match locators.iter().flat_map(Locator::headers).any(is_secret) {
        true => Err(reader.error_at(
            written,
            "this header holds a credential, which must not be stored or shown: name another",
        )),
        false => Ok(()),
    }
}

fn id(reader: &Reader, written: &At<OneOrMore>) -> Result<Locator, Error> {
    let places = written
        .0
        .iter()
        .map(|place| locator(reader, &written.with(place.clone()), "id"));
    let places = places.collect::<Result<Vec<_>, _>>()?;
    match &places[..] {
        [] => Err(reader.error_at(written, "`id` is an empty list: name a place, or remove it")),
        [only] => Ok(only.clone()),
        _ if places.iter().any(|place| place.in_elements().is_some()) => Err(reader.error_at(
            written,
            "a path with * identifies the elements of a batch, so it must be the only one in `id`",
        )),
        _ => Ok(Locator::Together(places)),
    }
}

fn locator(reader: &Reader, written: &At<String>, key: &str) -> Result<Locator, Error> {
    Locator::parse(written).ok_or_else(|| {
        reader.error_at(
            written,
            format!(
                "`{key}` must be \"header.NAME\" or \"body.PATH\", such as \"body.data.{key}\""
            ),
        )
    })
}
