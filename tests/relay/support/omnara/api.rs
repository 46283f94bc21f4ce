//! The routes of Omnara's API that the relay uses. It is stricter than Omnara: an unknown parameter is refused.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use serde_json::{Value, json};

use super::{Agent, Project, TOKEN, Timeline, id, rfc3339};
use crate::support::{Received, Reply};

/// An answer, or the status of a refusal.
type Answer<T = Value> = Result<T, u16>;

/// The parameters that have not been read yet.
struct Query(HashMap<String, String>);

impl Query {
    fn number(&mut self, name: &str, range: RangeInclusive<usize>) -> Answer<Option<usize>> {
        self.0
            .remove(name)
            .map(|text| {
                text.parse()
                    .ok()
                    .filter(|number| range.contains(number))
                    .ok_or(400)
            })
            .transpose()
    }

    fn choice(&mut self, name: &str, allowed: &[&str]) -> Answer<Option<String>> {
        self.0
            .remove(name)
            .map(|text| allowed.contains(&&*text).then_some(text).ok_or(400))
            .transpose()
    }

    fn flag(&mut self, name: &str) -> Answer<bool> {
        Ok(self
            .choice(name, &["true", "false"])?
            .is_some_and(|value| value == "true"))
    }

    fn profile(&mut self) -> Answer<Option<String>> {
        self.0
            .remove("agent_profile_id")
            .map(|profile| is_id("aprf_", &profile).then_some(profile).ok_or(400))
            .transpose()
    }

    /// Takes items with their places in the whole list. A cursor is a place, and needs escaping.
    fn page<T>(
        &mut self,
        items: impl Iterator<Item = (usize, T)>,
        render: fn(T) -> Value,
    ) -> Answer {
        let limit = self.number("limit", 1..=100)?.unwrap_or(50);
        let place = |cursor: String| cursor.strip_prefix("a+/&=")?.parse().ok();
        let from: usize = self
            .0
            .remove("cursor")
            .map_or(Some(0), place)
            .ok_or(400_u16)?;
        let mut items = items.filter(|&(place, _)| place >= from);
        let data: Vec<_> = items
            .by_ref()
            .take(limit)
            .map(|(_, item)| render(item))
            .collect();
        Ok(
            json!({ "data": data, "next_cursor": items.next().map(|(place, _)| format!("a+/&={place}")) }),
        )
    }
}

fn is_id(prefix: &str, text: &str) -> bool {
    let digits = text.strip_prefix(prefix).unwrap_or_default();
    digits.len() == 26
        && digits
            .bytes()
            .all(|byte| matches!(byte, b'a'..=b'z' | b'2'..=b'7'))
}

impl Project {
    pub(super) fn answer(&mut self, request: &Received) -> Reply {
        let now = self.clock.now();
        self.requests.push((now, request.uri.clone()));
        let (status, body) = self.route(request, now).unwrap_or_else(|status| {
            self.invalid
                .extend((status == 400).then(|| request.uri.clone()));
            error(status, code(status))
        });
        let reply = Reply::from(status)
            .header("content-type", "application/json")
            .body(body);
        if self.stalls_agent_lists && request.uri.contains("/agents?") {
            return reply.gated_by(&tokio::sync::Semaphore::new(0).into());
        }
        match self.throttled_until - now {
            left @ 1.. => reply.header("retry-after", (left + 999) / 1000),
            _ => reply,
        }
    }

    fn route(&mut self, request: &Received, now: i64) -> Answer<(u16, Value)> {
        if now < self.throttled_until {
            return Err(429);
        }
        if request.header("authorization") != Some(&format!("Bearer {TOKEN}")) {
            return Err(401);
        }
        self.faults.pop().map_or(Ok(()), Err)?;
        let (path, query) = request.uri.split_once('?').unwrap_or((&request.uri, ""));
        let project = format!("/api/v1/orgs/{}/projects/{}/", id("org", 1), id("proj", 1));
        let pairs: Vec<(String, String)> = serde_urlencoded::from_str(query).or(Err(400_u16))?;
        let mut query = Query(pairs.clone().into_iter().collect::<HashMap<_, _>>());
        let repeats = query.0.len() < pairs.len();
        let segments: Vec<_> = path
            .strip_prefix(&project)
            .ok_or(404_u16)?
            .split('/')
            .collect();
        let answer = match (request.method.as_str(), &segments[..]) {
            (_, ["agents", agent, "tool-calls", call, ..])
                if !is_id("agt_", agent) || !is_id("tcl_", call) =>
            {
                return Ok(error(400, code(400)));
            }
            ("GET", ["agents"]) => self.agents(&mut query),
            ("GET", ["agents", agent, "events"]) if is_id("agt_", agent) => {
                self.events(agent, &mut query)
            }
            ("GET", ["agents", agent, "tool-calls"]) => self.tool_calls(Some(agent), &mut query),
            ("GET", ["tool-calls" | "interactions"] | ["agents", _, "tool-calls", _])
                if self.is_old =>
            {
                Err(404)
            }
            ("GET", ["agents", agent, "tool-calls", call]) => self.tool_call(agent, call),
            ("GET", ["tool-calls"]) => self.tool_calls(None, &mut query),
            ("GET", ["interactions"]) => {
                let profile = query.profile()?;
                let listed = self
                    .interactions
                    .iter()
                    .enumerate()
                    .filter(|(_, open)| self.is_in_profile(open, &profile));
                query.page(listed, Value::clone)
            }
            ("POST", ["agents", agent, "tool-calls", call, "result"]) if pairs.is_empty() => {
                return Ok(self.take_result(&self.tool_call(agent, call)?, request));
            }
            _ => Err(400),
        }?;
        if query.0.is_empty() && !repeats {
            Ok((200, answer))
        } else {
            Err(400)
        }
    }

    fn agents(&self, query: &mut Query) -> Answer {
        let subagents = query.flag("include_subagents")?;
        let archived = query.flag("include_archived")?;
        let profile = query.profile()?;
        let state = query.choice(
            "activity_state",
            &["running", "waiting_on_interaction", "idle", "archived"],
        )?;
        let listed =
            self.timelines
                .iter()
                .enumerate()
                .rev()
                .filter(|(_, Timeline { agent, .. })| {
                    (subagents || !agent.subagent)
                        && (archived || !agent.archived)
                        && (profile.is_none() || profile == agent.profile)
                        && state
                            .as_ref()
                            .is_none_or(|state| state == agent.activity_state())
                });
        query.page(
            listed.map(|(number, timeline)| (usize::MAX - number, timeline)),
            Timeline::listed,
        )
    }

    fn events(&self, agent: &str, query: &mut Query) -> Answer {
        let timeline = self
            .timelines
            .iter()
            .find(|timeline| timeline.id == agent)
            .ok_or(404_u16)?;
        timeline.agent.fault.map_or(Ok(()), Err)?;
        let limit = query.number("limit", 1..=500)?.unwrap_or(100);
        let all = &timeline.events;
        let after = query.number("after_sequence", 0..=1 << 53)?.unwrap_or(0);
        let (from, to, older) = match query.number("before_sequence", 0..=1 << 53)? {
            None => (after.min(all.len()), (after + limit).min(all.len()), None),
            Some(before) => {
                let to = before.wrapping_sub(1).min(all.len());
                (to.saturating_sub(limit), to, Some(to > limit))
            }
        };
        Ok(json!({
            "data": all[from..to],
            "next_after_sequence": if from < to { to } else { after },
            "next_before_sequence": (older == Some(true)).then_some(from + 1),
            "has_more": older.unwrap_or(to < all.len()),
        }))
    }

    fn tool_calls(&self, agent: Option<&str>, query: &mut Query) -> Answer {
        let states = [
            "awaiting_authorization",
            "awaiting_permission",
            "ready",
            "running",
            "waiting",
            "completed",
        ];
        let state = query.choice("state", &states)?;
        let profile = query.profile()?;
        let call_type = query.choice("type", &["built_in", "custom", "mcp"])?;
        query.page(
            self.calls.iter().enumerate().filter(|(_, call)| {
                state.as_ref().is_none_or(|state| call["state"] == *state)
                    && call_type
                        .as_ref()
                        .is_none_or(|call_type| call["type"] == *call_type)
                    && self.is_in_profile(call, &profile)
                    && agent.is_none_or(|agent| call["agent_id"] == agent)
            }),
            Value::clone,
        )
    }

    fn is_in_profile(&self, item: &Value, profile: &Option<String>) -> bool {
        let is_its_agent = |timeline: &Timeline| {
            item["agent_id"] == timeline.id && timeline.agent.profile == *profile
        };
        profile.is_none() || self.timelines.iter().any(is_its_agent)
    }

    pub(super) fn tool_call(&self, agent: &str, call: &str) -> Answer {
        let is_it = |stored: &&Value| stored["id"] == call && stored["agent_id"] == agent;
        self.calls.iter().find(is_it).cloned().ok_or(404)
    }
}

impl Timeline {
    fn listed(&self) -> Value {
        let mut item = json!({
            "id": self.id, "org_id": id("org", 1), "project_id": id("proj", 1), "name": "an agent",
            "state": if self.agent.archived { "archived" } else { "active" },
            "created_at": rfc3339(self.created_at), "updated_at": rfc3339(self.created_at),
        });
        if let Some(profile) = &self.agent.profile {
            item["agent_profile_id"] = profile.as_str().into();
        }
        if let Some(latest) = self.events.last().filter(|_| !self.agent.hides_activity) {
            item["activity"] = json!({ "state": self.agent.activity_state(), "last_activity_at": latest["created_at"] });
        }
        item
    }
}

impl Agent {
    fn activity_state(&self) -> &'static str {
        match self {
            Self { archived: true, .. } => "archived",
            Self { idle: true, .. } => "idle",
            _ => "running",
        }
    }
}

pub fn error(status: u16, code: &str) -> (u16, Value) {
    (
        status,
        json!({ "error": "the request failed", "code": code }),
    )
}

fn code(status: u16) -> &'static str {
    match status {
        400 => "invalid_request",
        401 => "unauthorized",
        403 => "forbidden",
        404 => "not_found",
        429 => "rate_limited",
        503 => "service_unavailable",
        _ => "internal_error",
    }
}
