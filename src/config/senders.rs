//! Builds a source's kind: the preset that `kind` names, with the changes that the source's other keys make.

use http::HeaderName;

use super::file::{self, Encoding, Hash, TimeUnit};
use crate::error::Error;
use crate::settings::reader::Reader;
use crate::settings::values::{At, OneOrMore};
use crate::signature::{self, Algorithm, Field, Part, Scheme, SignedContent, standard};
use crate::source::{HMAC, Kind, Locator, Protocol, TOKEN, TokenLocation, find_kind, kind_names};

pub fn kind(reader: &Reader, table: &file::Source) -> Result<Kind, Error> {
    let mut kind = find_kind(&table.kind).ok_or_else(|| {
        let known = kind_names().join(", ");
        reader.error_at(&table.kind, format!("this kind of source is not known: describe the sender with kind = \"hmac\" or \"token\", or use one of {known}"))
    })?;
    check_keys_apply(reader, table, &kind)?;
    if let Some(written) = &table.id {
        kind.set_id(id(reader, written)?);
    }
    if let Some(written) = &table.event_type {
        kind.event_type = vec![locator(reader, written, "type")?];
    }
    match kind.name {
        HMAC => kind.schemes = vec![hmac_scheme(reader, table, &kind)?],
        TOKEN => kind.token = Some(token_location(reader, table)?),
        _ => {}
    }
    if let Some(id) = &table.endpoint_id {
        if id.is_empty() || id.contains('.') {
            return Err(reader.error_at(
                id,
                "endpoint_id must not be empty or contain a dot: copy it from the sender",
            ));
        }
        kind.schemes.push(standard::v2a(id));
    }
    let token_header = kind.token.as_ref().and_then(|token| token.header.as_ref());
    let offsets = [
        table.id.as_ref().map(At::position),
        table.event_type.as_ref().map(At::position),
    ];
    for (written, locators) in offsets.iter().zip([&kind.id, &kind.event_type]) {
        let is_secret = |name: &HeaderName| {
            Some(name) == token_header || name == "authorization" || name == "cookie"
        };
        if let Some(written) = written
            .as_ref()
            .filter(|_| locators.iter().flat_map(Locator::headers).any(is_secret))
        {
            return Err(reader.error_at(
                written,
                "this header holds a credential, which must not be stored or shown: name another",
            ));
        }
    }
    Ok(kind)
}

fn check_keys_apply(reader: &Reader, table: &file::Source, kind: &Kind) -> Result<(), Error> {
    let check = |key: &str, is_set: bool, applies: bool, applies_to: &str| {
        if is_set && !applies {
            let problem = format!(
                "`{key}` does not apply to kind \"{}\", only to {applies_to}: remove it, or change the kind",
                kind.name
            );
            return Err(reader.error_at(&table.kind, problem));
        }
        Ok(())
    };
    let is_hmac = kind.name == HMAC;
    check("signature", table.signature.is_some(), is_hmac, "\"hmac\"")?;
    check("timestamp", table.timestamp.is_some(), is_hmac, "\"hmac\"")?;
    check("signed", table.signed.is_some(), is_hmac, "\"hmac\"")?;
    check(
        "token_header",
        table.token_header.is_some(),
        kind.name == TOKEN,
        "\"token\"",
    )?;
    check(
        "token_query",
        table.token_query.is_some(),
        kind.name == TOKEN,
        "\"token\"",
    )?;
    check(
        "verify_token",
        table.verify_token.is_some(),
        kind.protocol == Protocol::Meta,
        "\"meta\" and \"whatsapp\"",
    )?;
    let takes_public_key = kind.secret_format == signature::SecretFormat::Base64OrPublicKey;
    check(
        "endpoint_id",
        table.endpoint_id.is_some(),
        takes_public_key,
        "Standard Webhooks senders",
    )?;
    let others = "kinds other than \"omnara\" and \"ao\"";
    check("id", table.id.is_some(), !kind.has_fixed_format(), others)?;
    check(
        "type",
        table.event_type.is_some(),
        !kind.has_fixed_format(),
        others,
    )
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

fn hmac_scheme(reader: &Reader, table: &file::Source, kind: &Kind) -> Result<Scheme, Error> {
    let signature = table.signature.as_ref().ok_or_else(|| {
        reader.error_at(&table.kind, "an hmac source must say where its signature is: add signature = { header = \"x-signature\" }")
    })?;
    let mut scheme = Scheme::hmac(field(reader, &signature.header, &signature.prefix)?);
    scheme.algorithm = Algorithm::Hmac(match signature.hash {
        Hash::Sha1 => signature::Hash::Sha1,
        Hash::Sha256 => signature::Hash::Sha256,
        Hash::Sha512 => signature::Hash::Sha512,
    });
    scheme.encoding = match signature.encoding {
        Encoding::Hex => signature::Encoding::Hex,
        Encoding::Base64 => signature::Encoding::Base64,
    };
    if let Some(timestamp) = &table.timestamp {
        let field = field(reader, &timestamp.header, &timestamp.prefix)?;
        if field.header == scheme.signature.header
            && field.prefix == scheme.signature.prefix
            && !field.prefix.is_empty()
        {
            return Err(reader.error_at(&timestamp.header, "the timestamp and the signature have the same header and prefix: give each its own prefix"));
        }
        scheme.timestamp = Some(field);
        scheme.time_unit = match timestamp.unit {
            TimeUnit::S => signature::TimeUnit::Seconds,
            TimeUnit::Ms => signature::TimeUnit::Milliseconds,
        };
    }
    if let Some(pattern) = &table.signed {
        scheme.signed = signed_content(reader, pattern, table)?;
    }
    if scheme.signed.includes(&Part::Id) {
        scheme.id_header = kind.id.iter().flat_map(Locator::headers).next().cloned();
    }
    if let Some(timestamp) = table
        .timestamp
        .as_ref()
        .filter(|_| !scheme.signed.includes(&Part::Timestamp))
    {
        let problem = "`signed` does not include {timestamp}, so the timestamp does not prevent replays: if the sender signs it, \
                       set signed = \"{timestamp}.{body}\" or similar";
        reader.warn_at(&timestamp.header, problem);
    }
    Ok(scheme)
}

fn field(reader: &Reader, header: &At<String>, prefix: &str) -> Result<Field, Error> {
    if !prefix
        .bytes()
        .all(|byte| byte.is_ascii_graphic() || byte == b' ')
    {
        return Err(reader.error_at(
            header,
            "a prefix must be printable ASCII, such as \"sha256=\"",
        ));
    }
    Ok(Field {
        header: reader.header_name(header)?,
        prefix: prefix.trim_start().into(),
    })
}

fn signed_content(
    reader: &Reader,
    pattern: &At<String>,
    table: &file::Source,
) -> Result<SignedContent, Error> {
    let signed = SignedContent::parse(pattern);
    let problem = if signed
        .0
        .iter()
        .any(|part| matches!(part, Part::Text(text) if text.contains(['{', '}'])))
    {
        "`signed` has an unknown placeholder: use {body}, {timestamp}, {id}, {method} and {url}"
    } else if signed.includes(&Part::Timestamp) && table.timestamp.is_none() {
        "`signed` uses {timestamp}, but the source does not say where that is: add timestamp = { header = \"x-timestamp\" }"
    } else if signed.includes(&Part::Id) && table.id.is_none() {
        "`signed` uses {id}, but the source does not say where that is: add id = \"header.NAME\" or \"body.PATH\""
    } else if signed.includes(&Part::Id) && table.id.as_ref().is_some_and(|id| id.0.len() > 1) {
        "`signed` uses {id}, which stands for one value: list only that one in `id`"
    } else {
        if !signed.includes_body() {
            reader.warn_at(pattern, "`signed` does not include {body}, so anyone who sees one request can send another body with its signature");
        }
        return Ok(signed);
    };
    Err(reader.error_at(pattern, problem))
}

fn token_location(reader: &Reader, table: &file::Source) -> Result<TokenLocation, Error> {
    if let Some(name) = table
        .token_query
        .as_ref()
        .filter(|name| name.is_empty() || name.contains(['?', '=', '&']))
    {
        return Err(reader.error_at(
            name,
            "token_query must be the name of a query parameter, such as \"token\"",
        ));
    }
    let header = table
        .token_header
        .as_ref()
        .map(|name| reader.header_name(name))
        .transpose()?;
    Ok(TokenLocation {
        header: header.or(table
            .token_query
            .is_none()
            .then_some(http::header::AUTHORIZATION)),
        query: table.token_query.as_deref().cloned(),
    })
}
