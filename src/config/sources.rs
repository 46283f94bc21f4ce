//! Validates the `[sources.*]` sections.

use std::collections::BTreeMap;

use secrecy::ExposeSecret;

use super::{file, ineffective, senders, warnings};
use crate::error::Error;
use crate::model::{TIMELINE_TYPES, TOOL_CALL_UPDATE};
use crate::settings::reader::Reader;
use crate::settings::secrets;
use crate::settings::values::At;
use crate::signature::Key;
use crate::source::{Kind, Source, is_reserved_header};

pub type Tables = BTreeMap<At<String>, file::Source>;

pub fn sources(reader: &Reader, tables: &Tables) -> Result<Vec<Source>, Error> {
    if tables.is_empty() {
        return Err(reader
            .error("there is no source: add a [sources.omnara] table, as `hookhold init` does"));
    }
    let mut sources = Vec::<Source>::new();

    for (name, table) in tables {
        let source = source(reader, name, table)?;
        if let Some(other) = sources
            .iter()
            .find(|other| other.path.trim_end_matches('/') == source.path.trim_end_matches('/'))
        {
            let problem = format!(
                "source \"{}\" is already served at this path: give each its own",
                other.name
            );
            return Err(reader.error_at(table.path.as_ref().unwrap_or(name), problem));
        }
        sources.push(source);
    }
    Ok(sources)
}

/// For each source, a description of where its secrets come from.
pub fn secret_origins(reader: &Reader, tables: &Tables) -> Vec<String> {
    let describe = |table: &file::Source| {
        Vec::from_iter(table.secrets.iter().map(|secret| reader.origin(secret))).join(" and ")
    };
    tables.values().map(describe).collect()
}

fn path(reader: &Reader, name: &str, table: &file::Source) -> Result<String, Error> {
    let default = format!("/webhooks/{name}");
    let Some(written) = &table.path else {
        return Ok(default);
    };
    let path = reader.resolve_or(written, "path", &default)?;
    let plain = path
        .parse::<http::uri::PathAndQuery>()
        .is_ok_and(|parsed| parsed.path() == path && path.is_ascii());
    if !plain
        || !path.starts_with('/')
        || ["/healthz", "/readyz"].contains(&path.trim_end_matches('/'))
    {
        return Err(reader.error_at(
            written,
            "path must start with \"/\", have no query, and not be /healthz or /readyz",
        ));
    }
    Ok(path)
}

pub fn source(reader: &Reader, name: &At<String>, table: &file::Source) -> Result<Source, Error> {
    let checked_name = reader.name(name)?;
    let kind = senders::kind(reader, table)?;
    if table.secrets.is_empty() && !table.allow_unsigned && !table.poll {
        let problem = format!(
            "source \"{checked_name}\" has no secret: add secrets = [\"env:NAME\"], or allow_unsigned = true"
        );
        return Err(reader.error_at(name, problem));
    }
    let what = format!("secret of source \"{checked_name}\"");
    let verify_token = table
        .verify_token
        .as_ref()
        .map(|token| reader.token(token, "verify_token"))
        .transpose()?;
    let source = Source {
        path: path(reader, name, table)?,
        secrets: secrets::read(reader, &table.secrets, kind.secret_format, &what)?,
        tolerance: reader.positive(&table.tolerance, "tolerance", kind.tolerance.as_secs())?,
        allow_unsigned: table.allow_unsigned,
        events: table
            .events
            .as_deref()
            .cloned()
            .or_else(|| table.poll.then(every_omnara_type)),
        backfilled: table.backfill.is_some(),
        polled: table.poll,
        public_url: table
            .public_url
            .as_ref()
            .map(|url| reader.signed_url(url, "public_url"))
            .transpose()?,
        verify_token: verify_token.map(|token| Key::new(token.expose_secret().as_bytes())),
        endpoint_id: table.endpoint_id.as_deref().cloned(),
        forward_headers: table
            .forward_headers
            .iter()
            .map(|name| forwarded_header(reader, name, &kind))
            .collect::<Result<_, _>>()?,
        headers_read: Vec::new(),
        query_is_forwarded: false,
        name: checked_name,
        kind,
    };
    ineffective::refuse_in_source(reader, table, &source)?;
    warnings::about_source(reader, name, table, &source);
    Ok(source)
}

fn every_omnara_type() -> Vec<String> {
    TIMELINE_TYPES
        .into_iter()
        .chain([TOOL_CALL_UPDATE])
        .map(Into::into)
        .collect()
}

fn forwarded_header(reader: &Reader, written: &At<String>, kind: &Kind) -> Result<String, Error> {
    let name = reader.header_name(written)?;
    if kind
        .token
        .as_ref()
        .is_some_and(|token| token.header.as_ref() == Some(&name))
    {
        return Err(reader.error_at(written, format!("{name} holds this source's token, which is never forwarded: set it in the target's `headers` instead")));
    }
    if is_reserved_header(name.as_str()) || name == http::header::HOST {
        return Err(reader.error_at(
            written,
            format!("the relay sets {name} itself, so the sender's is not forwarded: remove it"),
        ));
    }
    Ok(name.as_str().into())
}
