//! Reads the fields that identify an event from the body of an Omnara webhook, `{"event", "data"}`.
//!
//! A field that is absent or malformed is reported as `None` and never as an error. Omnara stops retrying a
//! refused webhook after ten minutes, so refusing an event over one unexpected field would lose it.

use std::borrow::Cow;

use serde_json::value::RawValue;

use crate::json;
use crate::model::{TIMELINE_TYPES, TOOL_CALL_UPDATE};
use crate::text;

const MAX_ID_BYTES: usize = 256;
/// This is Omnara's own limit. It also keeps arithmetic on sequences far from overflow.
const MAX_SEQUENCE: i64 = (1 << 53) - 1;

/// The identifying fields of one webhook.
pub struct Webhook<'a> {
    pub event_type: Cow<'a, str>,
    pub agent: Option<Cow<'a, str>>,
    /// The event's position on the agent's timeline. Only timeline events have one.
    pub sequence: Option<i64>,
    pub tool_call: Option<ToolCallUpdate<'a>>,
}

/// The fields of a `tool_call_update`.
pub struct ToolCallUpdate<'a> {
    pub id: Cow<'a, str>,
    pub state: Cow<'a, str>,
    /// Custom tools have a name, and built-in tools do not.
    pub name: Option<Cow<'a, str>>,
    /// The interaction, such as a request for permission, whose closing caused this update.
    pub closed_interaction: Option<Cow<'a, str>>,
    pub opened_interaction: Option<Cow<'a, str>>,
}

/// The dedupe key of a custom call's `ready` update, by which a result finds its call.
pub fn ready_key(call: &str) -> String {
    format!("ready\n{call}")
}

/// The call's id in a key of one of its updates.
pub fn call_in_key(key: &str) -> Option<&str> {
    key.split('\n').nth(1)
}

/// The dedupe key of a call's `completed` update.
pub fn completed_key(call: &str) -> String {
    format!("completed\n{call}")
}

/// The dedupe key of the first update of a call to arrive.
pub fn series_key(call: &str) -> String {
    format!("call\n{call}")
}

impl<'a> Webhook<'a> {
    /// Returns `None` unless `body` is a JSON object with a string `event` and an object `data`.
    pub fn parse(body: &'a str) -> Option<Self> {
        let names = [
            "agent_id",
            "sequence",
            "tool_call_id",
            "state",
            "name",
            "interaction_update",
        ];
        let ([event_type], [agent, sequence, call, state, name, interaction]) =
            json::fields_and_inner(body, ["event"], "data", names)?;
        let event_type = json::string(event_type)?;
        let agent = id(agent);
        let on_timeline = TIMELINE_TYPES.contains(&&*event_type) && agent.is_some();
        let call = call.filter(|_| event_type == TOOL_CALL_UPDATE);
        Some(Self {
            sequence: json::integer(sequence)
                .filter(|n| on_timeline && (1..=MAX_SEQUENCE).contains(n)),
            tool_call: id(call).map(|id| ToolCallUpdate {
                id,
                state: json::string(state).unwrap_or_default(),
                name: json::string(name).filter(|name| !name.is_empty()),
                closed_interaction: interaction_if(interaction, |state| state != "open"),
                opened_interaction: interaction_if(interaction, |state| state == "open"),
            }),
            event_type,
            agent,
        })
    }
}

/// Dedupe keys join ids with line feeds, so an id that holds a control character is treated as absent. The
/// event is then deduplicated by its webhook id alone.
fn id(value: Option<&RawValue>) -> Option<Cow<'_, str>> {
    let unusable = |c| text::is_unprintable(c) || c == char::REPLACEMENT_CHARACTER;
    json::string(value)
        .filter(|id| (1..=MAX_ID_BYTES).contains(&id.len()) && !id.contains(unusable))
}

fn interaction_if(update: Option<&RawValue>, has_state: fn(&str) -> bool) -> Option<Cow<'_, str>> {
    let [interaction, state] = json::fields(update?.get(), ["id", "state"])?;
    id(interaction).filter(|_| json::string(state).is_some_and(|state| has_state(&state)))
}
