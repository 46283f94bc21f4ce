//! The items in the API's lists, and the webhook bodies that they correspond to.
//!
//! Each item keeps its original JSON, so that a recovered event carries every field that Omnara returned.
//! Omnara's SDK validates each body against a schema, so a body made here has every field that a webhook has.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use super::project::Project;
use super::tool_calls::CallId;
use crate::json;
use crate::model::TOOL_CALL_UPDATE;
use crate::time::Timestamp;

/// Omnara's webhook omits a tool call's `input` when it is larger than this.
const MAX_INPUT_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Listing {
    Active,
    Archived,
    /// The agent is not in the list, so it may have been archived or deleted.
    #[default]
    Unlisted,
}

#[derive(Clone, Default, PartialEq)]
pub struct Agent {
    pub id: String,
    pub created_at: Option<Timestamp>,
    pub listing: Listing,
    /// The time of the agent's latest event, exactly as the API wrote it.
    pub activity: Option<String>,
    /// Such as `running` or `idle`.
    pub activity_state: Option<String>,
}

impl Agent {
    pub fn parse(item: &RawValue) -> Option<Self> {
        let [id, created_at, state, activity] =
            json::fields(item.get(), ["id", "created_at", "state", "activity"])?;
        let activity =
            activity.and_then(|raw| json::fields(raw.get(), ["last_activity_at", "state"]));
        let [activity, activity_state] = activity
            .unwrap_or_default()
            .map(|raw| json::string(raw).map(Into::into));
        Some(Self {
            id: json::string(id)?.into(),
            created_at: timestamp(created_at),
            listing: match json::string(state).as_deref() {
                Some("archived") => Listing::Archived,
                _ => Listing::Active,
            },
            activity,
            activity_state,
        })
    }

    /// An agent that is not in the list, so that only its events can show what it has done.
    pub fn unlisted(id: String) -> Self {
        Self {
            id,
            ..Self::default()
        }
    }

    pub fn active_at(&self) -> Option<Timestamp> {
        Timestamp::parse_rfc3339(self.activity.as_ref()?)
    }
}

pub struct TimelineEvent<'a> {
    pub sequence: i64,
    pub created_at: Option<Timestamp>,
    event_kind: Option<&'a RawValue>,
    item: &'a RawValue,
}

impl<'a> TimelineEvent<'a> {
    pub fn parse(item: &'a RawValue) -> Option<Self> {
        let [sequence, event_kind, created_at] =
            json::fields(item.get(), ["sequence", "event_kind", "created_at"])?;
        Some(Self {
            sequence: json::integer(sequence)?,
            created_at: timestamp(created_at),
            event_kind,
            item,
        })
    }

    pub fn event_type(&self) -> Option<Cow<'a, str>> {
        json::string(self.event_kind)
    }

    pub fn webhook_body(&self) -> Option<String> {
        Some(format!(
            r#"{{"event":{},"data":{}}}"#,
            self.event_kind?, self.item
        ))
    }
}

/// The fields that every webhook of an agent has, and that a listed tool call lacks.
#[derive(Clone, Default)]
pub struct Lineage {
    pub profile: Option<String>,
    parent: Option<String>,
    root: Option<String>,
}

impl Lineage {
    /// Reads them from any event of the agent.
    pub fn parse(event: &RawValue) -> Option<Self> {
        let found = json::fields(
            event.get(),
            ["agent_profile_id", "parent_agent_id", "root_agent_id"],
        )?;
        let [profile, parent, root] = found.map(|raw| json::string(raw).map(Into::into));
        Some(Self {
            profile,
            parent,
            root,
        })
    }

    /// The body of a `tool_call_update`. `details` are the fields that only some states have.
    fn update(
        &self,
        project: &Project,
        id: &CallId,
        state: &str,
        details: &[(&str, &RawValue)],
    ) -> Option<String> {
        let common = json!({
            "org_id": project.org, "project_id": project.id, "tool_call_id": id.call, "agent_id": id.agent,
            "agent_profile_id": self.profile, "parent_agent_id": self.parent,
            "root_agent_id": self.root.as_ref().unwrap_or(&id.agent), "state": state,
        });
        let common = common.to_string();
        let mut data: BTreeMap<&str, &RawValue> = serde_json::from_str(&common).ok()?;
        data.extend(details.iter().copied());
        let data = serde_json::to_string(&data).ok()?;
        Some(format!(r#"{{"event":"{TOOL_CALL_UPDATE}","data":{data}}}"#))
    }
}

/// A custom tool call that is ready.
pub struct ToolCall<'a> {
    pub id: CallId,
    pub name: String,
    pub created_at: Option<Timestamp>,
    input: Option<&'a RawValue>,
}

impl<'a> ToolCall<'a> {
    pub fn parse(item: &'a RawValue) -> Option<Self> {
        let [call, agent, name, input, created_at] = json::fields(
            item.get(),
            ["id", "agent_id", "name", "input", "created_at"],
        )?;
        Some(Self {
            id: call_id(agent, call)?,
            name: json::string(name)?.into(),
            created_at: timestamp(created_at),
            input: input.filter(|input| input.get().len() <= MAX_INPUT_BYTES),
        })
    }

    pub fn webhook_body(&self, project: &Project, lineage: &Lineage) -> Option<String> {
        let name = to_raw_value(&self.name).ok()?;
        let mut details = vec![("name", &*name)];
        details.extend(self.input.map(|input| ("input", input)));
        lineage.update(project, &self.id, "ready", &details)
    }
}

/// An approval or a question that is waiting for a person.
pub struct Interaction {
    pub id: String,
    pub call: CallId,
    pub created_at: Option<Timestamp>,
    kind: String,
}

impl Interaction {
    /// Returns `None` unless the interaction is open.
    pub fn parse(item: &RawValue) -> Option<Self> {
        let names = [
            "id",
            "tool_call_id",
            "agent_id",
            "interaction_kind",
            "state",
            "created_at",
        ];
        let [id, call, agent, kind, state, created_at] = json::fields(item.get(), names)?;
        json::string(state)
            .is_none_or(|state| state == "open")
            .then_some(())?;
        Some(Self {
            id: json::string(id)?.into(),
            call: call_id(agent, call)?,
            created_at: timestamp(created_at),
            kind: json::string(kind)?.into(),
        })
    }

    /// The state of the interaction's call, if the kind of interaction implies it.
    pub fn call_state(&self) -> Option<&'static str> {
        (self.kind == "permission").then_some("awaiting_permission")
    }

    pub fn webhook_body(
        &self,
        project: &Project,
        lineage: &Lineage,
        call_state: &str,
    ) -> Option<String> {
        let update: Value =
            json!({ "id": self.id, "interaction_kind": self.kind, "state": "open" });
        let update = to_raw_value(&update).ok()?;
        lineage.update(
            project,
            &self.call,
            call_state,
            &[("interaction_update", &update)],
        )
    }
}

fn call_id(agent: Option<&RawValue>, call: Option<&RawValue>) -> Option<CallId> {
    Some(CallId {
        agent: json::string(agent)?.into(),
        call: json::string(call)?.into(),
    })
}

fn timestamp(value: Option<&RawValue>) -> Option<Timestamp> {
    Timestamp::parse_rfc3339(&json::string(value)?)
}
