//! Finds the type, timeline position and dedupe keys of an Omnara event.
//!
//! The keys come from the event's content as well as from its webhook id, because backfill reads the same
//! events from Omnara's API, where they have no webhook id.

use std::borrow::Cow;

use super::refusal::{Code, Refusal};
use super::request::{Authentication, EventMeta, Request};
use crate::model::{DedupeKeys, Sameness, derived_webhook_id, usable_webhook_id};
use crate::omnara::webhook::{ToolCallUpdate, Webhook, completed_key, ready_key, series_key};
use crate::signature::standard;

pub fn parse(request: &Request, authentication: &Authentication) -> Result<EventMeta, Refusal> {
    let invalid = |problem: &str| Refusal::with_detail(Code::InvalidPayload, problem);
    let document = request
        .document()
        .map_err(|problem| invalid(&problem.to_string()))?;
    let mut meta = describe(&document.text, authentication.is_verified()).ok_or_else(|| {
        let shape = "the body must be a JSON object with a string \"event\" and an object \"data\"";
        invalid(document.syntax_error().as_deref().unwrap_or(shape))
    })?;
    let id = match authentication.signature() {
        Some(signature) => signature
            .scheme
            .id_header
            .as_ref()
            .and_then(|name| request.headers.get(name))
            .map(|id| id.as_bytes()),
        None => standard::id(request.headers),
    };
    if id.is_some() && !authentication.is_verified() {
        meta.keys.sameness = Sameness::Body;
    }
    meta.webhook_id = id.map(usable_webhook_id).or_else(|| {
        let key = meta.keys.unique.clone().or_else(|| position_key(&meta))?;
        Some(derived_webhook_id(key.as_bytes()))
    });
    Ok(meta)
}

fn describe(body: &str, verified: bool) -> Option<EventMeta> {
    let webhook = Webhook::parse(body)?;
    let mut meta = EventMeta {
        event_type: Some(webhook.event_type.into_owned()),
        agent: webhook.agent.map(Cow::into_owned),
        sequence: webhook.sequence,
        ..EventMeta::default()
    };
    if let Some(call) = &webhook.tool_call {
        meta.urgent = call.state == "ready";
        meta.keys = DedupeKeys {
            series: Some(series_key(&call.id)),
            ..tool_call_keys(call)
        };
    }
    if !verified {
        // A forged event must not take a real event's timeline position, or stop backfill from recovering a call.
        meta.keys.unique = meta.keys.unique.take().or_else(|| position_key(&meta));
        meta.keys.ready_call = None;
        meta.sequence = None;
    }
    Some(meta)
}

fn position_key(meta: &EventMeta) -> Option<String> {
    Some(format!(
        "at\n{}\n{}\n{}",
        meta.agent.as_ref()?,
        meta.sequence?,
        meta.event_type.as_ref()?
    ))
}

/// Only `ready` is deduplicated by the call's id. If an earlier state had that key, `ready` would be dropped as its duplicate.
fn tool_call_keys(update: &ToolCallUpdate) -> DedupeKeys {
    let call = &*update.id;
    let completed = Some(completed_key(call));
    match &*update.state {
        "completed" => DedupeKeys {
            also: completed,
            ..DedupeKeys::default()
        },
        "ready" => {
            let bare = Some(ready_key(call));
            let after = update
                .closed_interaction
                .as_ref()
                .map(|interaction| format!("ready\n{call}\n{interaction}"));
            // A built-in call, which has no name, becomes ready again each time an interaction closes.
            let (unique, also) = if after.is_some() && update.name.is_none() {
                (after, bare)
            } else {
                (bare, after)
            };
            DedupeKeys {
                unique,
                also,
                superseded_by: completed,
                ready_call: Some(call.to_owned()),
                ..DedupeKeys::default()
            }
        }
        // Backfill also reads open approvals, so each has a key that does not depend on how it arrived.
        state => DedupeKeys {
            unique: update
                .opened_interaction
                .as_ref()
                .map(|id| format!("open\n{call}\n{id}\n{state}")),
            ready_call: update.opened_interaction.as_deref().map(Into::into),
            superseded_by: completed,
            ..DedupeKeys::default()
        },
    }
}

#[cfg(test)]
#[path = "omnara_tests.rs"]
mod tests;
