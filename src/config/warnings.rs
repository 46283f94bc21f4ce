//! Finds combinations of settings that are valid but probably mistakes, and limits that a user should know of.
//!
//! Warnings are reported by `check` and at start-up. Notes describe a sender, not a mistake, and only `check`
//! prints them.

use super::file;
use crate::model::{TIMELINE_TYPES, TOOL_CALL_UPDATE};
use crate::route::Route;
use crate::settings::reader::Reader;
use crate::settings::values::At;
use crate::signature::Secret;
use crate::source::{ForwardedSignature, Protocol, Source};
use crate::{model, text};

/// Omnara refuses to sign with a key of any other length.
const OMNARA_KEY_BYTES: std::ops::RangeInclusive<usize> = 24..=64;

pub fn about_source(reader: &Reader, name: &At<String>, table: &file::Source, source: &Source) {
    let kind = &source.kind;
    let whose = format!("source \"{}\"", source.name);
    for (written, secret) in table.secrets.iter().zip(&source.secrets) {
        match secret {
            Secret::Shared(key) if kind.is_omnara() && !OMNARA_KEY_BYTES.contains(&key.expose().len()) => reader.warn_at(
                written,
                format!(
                    "secret of {whose} decodes to {} bytes, but Omnara can use only 24 to 64: make one with `openssl rand -base64 32`",
                    key.expose().len()
                ),
            ),
            Secret::Ed25519(_) if kind.uses_standard_webhooks() && source.endpoint_id.is_none() => reader.warn_at(
                written,
                format!(
                    "secret of {whose} is an Ed25519 public key (whpk_). Without endpoint_id it verifies only the older v1a \
                     signatures: for v2a, set endpoint_id to the id that the sender gave this endpoint"
                ),
            ),
            _ => {}
        }
    }
    if let Some(events) = &table.events {
        about_omnara_types(reader, &whose, events);
    }
    if kind.protocol == Protocol::Meta && source.verify_token.is_none() {
        reader.warn_at(name, format!("{whose} has no verify_token, so Meta cannot verify its URL: set it to the one in Meta's webhook settings"));
    }
    if kind.signs_url() && source.public_url.is_none() {
        reader.warn_at(
            name,
            format!("the sender of {whose} signs the URL, which is guessed from each request's headers: set public_url to the URL that the sender has"),
        );
    }
}

pub fn about_target(reader: &Reader, name: &At<String>, table: &file::Target, taken: &[&Source]) {
    let whose = format!("target \"{}\"", **name);
    if let Some(unsigned) = taken
        .iter()
        .find(|it| it.polled && it.secrets.is_empty() && table.secrets.is_none())
    {
        reader.warn_at(name, format!(
            "{whose} gets unsigned requests, because neither it nor source \"{}\" has a secret: give it `secrets`, so that the app can verify them",
            unsigned.name
        ));
    }
    if let Some(events) = &table.events
        && taken.iter().all(|source| source.kind.is_omnara())
    {
        about_omnara_types(reader, &whose, events);
    }
    if let Some(zero) = table
        .retry
        .give_up_after
        .as_ref()
        .filter(|span| span.duration.is_zero())
    {
        reader.warn_at(zero, "a give_up_after of zero does not mean never. A delivery becomes dead at its first failure");
    }
    for header in table.headers.keys() {
        let is_signature = |source: &&Source| {
            source
                .kind
                .schemes
                .iter()
                .flat_map(|scheme| scheme.headers())
                .any(|name| name == header.as_str())
        };
        if taken.iter().any(is_signature) {
            reader.warn_at(header, format!("this header replaces a part of the sender's signature, which {whose} then cannot verify"));
        }
    }
}

/// Says where the app's existing verifier may refuse what the relay forwards, and what to do instead.
pub fn about_signature(reader: &Reader, name: &At<String>, table: &file::Target, source: &Source) {
    let subject = format!(
        "the signature of source \"{}\" cannot be refreshed for target \"{}\"",
        source.name, **name
    );
    let remedy = match table.secrets {
        Some(_) => {
            "Have the app verify the relay's own webhook-signature, which is made with the target's `secrets`"
        }
        None => {
            "Give the target `secrets`, and have the app verify the relay's own webhook-signature"
        }
    };
    let (message, expires) = match source.forwarded_signature() {
        ForwardedSignature::Refreshed | ForwardedSignature::Unsigned => return,
        ForwardedSignature::TimestampInBody => (
            format!(
                "{subject}, because its timestamp is inside the body, so the sender's SDK refuses a delayed event. {remedy}"
            ),
            true,
        ),
        ForwardedSignature::PublicKey => (
            format!(
                "{subject}, because only the sender has the private key. It is forwarded unchanged, so a verifier that checks \
                 its age refuses a delayed event. {remedy}"
            ),
            true,
        ),
        ForwardedSignature::Token
            if table.secrets.is_some()
                || table
                    .headers
                    .keys()
                    .any(|name| model::is_credential_name(name)) =>
        {
            return;
        }
        ForwardedSignature::Token => (
            format!(
                "the token of source \"{}\" is never forwarded. If target \"{}\" checks one, set it in the target's `headers`, \
                 or give the target `secrets`",
                source.name, **name
            ),
            false,
        ),
    };
    if expires && table.secrets.is_none() {
        reader.warn_at(name, message)
    } else {
        reader.note(message)
    }
}

pub fn about_routing(reader: &Reader, sources: &[Source], routes: &[Route]) {
    for source in sources {
        let name = &source.name;
        let routes = Vec::from_iter(
            routes
                .iter()
                .filter(|route| route.takes_source(&source.name)),
        );
        if routes.is_empty() {
            reader.warn(format!("no target takes source \"{name}\": its events are kept as unrouted until retention ends"));
        } else if source.allow_unsigned && !routes.iter().any(|route| route.accept_unverified) {
            reader.warn(format!(
                "source \"{name}\" admits unsigned requests, but no target of it sets accept_unverified: they are kept as unrouted"
            ));
        }
        about_tools(reader, source, &routes);
        if !source.kind.deduplicates() {
            reader.note(format!(
                "source \"{name}\" does not deduplicate, because its requests have no id and no timestamp. If the sender has \
                 an id for each event, set id = \"header.NAME\" or \"body.PATH\""
            ));
        }
    }
}

fn about_tools(reader: &Reader, source: &Source, routes: &[&Route]) {
    if source.events.is_some() && !source.subscribes_to(TOOL_CALL_UPDATE) {
        for Route { target, .. } in routes.iter().filter(|route| route.tools.is_some()) {
            reader.warn(format!(
                "target \"{target}\" runs tool calls, but source \"{}\" does not list {TOOL_CALL_UPDATE}: add it to `events`, and to the subscription",
                source.name
            ));
        }
    }
}

fn about_omnara_types(reader: &Reader, whose: &str, patterns: &At<Vec<String>>) {
    let known = || TIMELINE_TYPES.into_iter().chain([TOOL_CALL_UPDATE]);
    for pattern in patterns
        .iter()
        .filter(|pattern| !known().any(|name| text::matches_wildcard(pattern, name)))
    {
        reader.warn_at(
            patterns,
            format!("{whose} lists the event type {pattern:?}, which Omnara is not known to send"),
        );
    }
}
