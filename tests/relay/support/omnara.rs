//! A stand-in for Omnara: a project whose events are sent as webhooks, on Omnara's retry schedule, and can be
//! read back through its API. Both run on a clock that the test moves.

mod api;
mod results;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use hookhold::Clock;
use parking_lot::{Mutex, MutexGuard};
use serde_json::{Value, json};

use super::{Receiver, Relay, Setup, Webhook, eventually};

pub const TOKEN: &str = "the-token-of-a-project-operator";
pub const TIMELINE: [&str; 4] = [
    "agent_input",
    "model_output",
    "tool_result",
    "context_checkpoint",
];
const WINDOW: i64 = 600_000;

/// An id of Omnara's form: a prefix, and 26 digits of base 32.
pub fn id(prefix: &str, number: usize) -> String {
    let digit = |place: u32| {
        b"abcdefghijklmnopqrstuvwxyz234567"[(number as u128 >> (5 * place)) as usize % 32]
    };
    format!(
        "{prefix}_{}",
        (0..26)
            .rev()
            .map(|place| char::from(digit(place)))
            .collect::<String>()
    )
}

pub fn rfc3339(at: i64) -> String {
    jiff::Timestamp::from_millisecond(at).unwrap().to_string()
}

#[derive(Clone, Default)]
pub struct Agent {
    pub subagent: bool,
    pub archived: bool,
    /// An agent that is neither archived nor idle is running.
    pub idle: bool,
    pub profile: Option<String>,
    /// The list leaves out its `activity`.
    pub hides_activity: bool,
    /// The status that reading its events is answered with.
    pub fault: Option<u16>,
}

struct Timeline {
    id: String,
    agent: Agent,
    created_at: i64,
    events: Vec<Value>,
}

struct Outgoing {
    webhook: Webhook,
    made_at: i64,
    due_at: i64,
    failures: u32,
}

pub struct Project {
    clock: Clock,
    random: fastrand::Rng,
    timelines: Vec<Timeline>,
    calls: Vec<Value>,
    interactions: Vec<Value>,
    /// The result that was taken for each call, by its id.
    results: HashMap<String, Value>,
    /// Like older servers, it cannot fetch one call, and answers `conflict` for a completed one.
    pub is_old: bool,
    /// Requests for the list of agents get no answer.
    pub stalls_agent_lists: bool,
    /// While this is set, posting a result is answered with this status and code.
    pub result_fault: Option<(u16, &'static str)>,
    /// The calls whose results are answered with 500.
    pub failing_results: Vec<String>,
    outgoing: Vec<Outgoing>,
    /// The types that the webhook is subscribed to.
    pub subscribed: Vec<&'static str>,
    /// Until this time, every request is answered 429.
    pub throttled_until: i64,
    /// Statuses for the next requests, last first.
    pub faults: Vec<u16>,
    /// When each request came, and its path and query.
    pub requests: Vec<(i64, String)>,
    /// Requests that Omnara's API does not define.
    invalid: Vec<String>,
}

pub struct Omnara {
    pub clock: Clock,
    pub api: Receiver,
    project: Arc<Mutex<Project>>,
}

impl Omnara {
    pub fn start() -> Self {
        let clock = Clock::default();
        let api = Receiver::start();
        let project = Arc::new(Mutex::new(Project {
            clock: clock.clone(),
            random: fastrand::Rng::with_seed(7),
            timelines: Vec::new(),
            calls: Vec::new(),
            interactions: Vec::new(),
            results: HashMap::new(),
            is_old: false,
            stalls_agent_lists: false,
            result_fault: None,
            failing_results: Vec::new(),
            outgoing: Vec::new(),
            subscribed: [&TIMELINE[..], &["tool_call_update"]].concat(),
            throttled_until: 0,
            faults: Vec::new(),
            requests: Vec::new(),
            invalid: Vec::new(),
        }));
        let served = project.clone();
        api.reply(move |request| served.lock().answer(request));
        Self {
            clock,
            api,
            project,
        }
    }

    pub fn project(&self) -> MutexGuard<'_, Project> {
        self.project.lock()
    }

    /// A relay that backfills from here, with every optional setting at its default.
    pub fn setup(&self, app: &Receiver) -> Setup {
        let events = self.project().subscribed.clone();
        let org = id("org", 1);
        let project = id("proj", 1);
        Setup::to(app).with(&format!(
            "[sources.omnara]\nevents = {events:?}\n[sources.omnara.backfill]\n\
             api_url = 'http://{}/api/v1'\ntoken = '{TOKEN}'\norg = '{org}'\nproject = '{project}'",
            self.api.address
        ))
    }

    pub fn agent(&self, agent: Agent) -> String {
        let mut project = self.project();
        let id = id("agt", project.timelines.len());
        let created_at = self.clock.now();
        project.timelines.push(Timeline {
            id: id.clone(),
            agent,
            created_at,
            events: Vec::new(),
        });
        id
    }

    pub fn update_agent(&self, agent: &str, change: impl FnOnce(&mut Agent)) {
        change(&mut self.project().timeline(agent).agent);
    }

    /// Adds to a timeline, the four kinds in turn. Returns the bodies of their webhooks.
    pub fn add_events(&self, agent: &str, count: usize) -> Vec<Value> {
        let mut project = self.project();
        (0..count)
            .map(|_| project.add_event(agent))
            .collect::<Vec<_>>()
    }

    /// Makes a call of the tool `look_up` that is `ready`. Returns the body of its webhook.
    pub fn call(&self, agent: &str, call_type: &str, input: Value) -> Value {
        self.call_of("look_up", agent, call_type, input)
    }

    pub fn call_of(&self, name: &str, agent: &str, call_type: &str, input: Value) -> Value {
        let mut project = self.project();
        let mut data = project.add_call(
            agent,
            "ready",
            json!({ "name": name, "input": input, "type": call_type }),
        );
        if call_type == "custom" {
            data["name"] = name.into();
            if input.to_string().len() <= 64 << 10 {
                data["input"] = input;
            }
        }
        project.queue_webhook("tool_call_update", data)
    }

    /// Makes a call that waits for a person's permission. Returns the body of its webhook.
    pub fn ask_permission(&self, agent: &str) -> Value {
        let mut project = self.project();
        let details = json!({ "name": "refund", "input": {}, "type": "custom" });
        let mut data = project.add_call(agent, "awaiting_permission", details);
        let mut interaction = json!({ "id": id("int", project.calls.len()), "interaction_kind": "permission", "state": "open" });
        data["interaction_update"] = interaction.clone();
        merge(
            &mut interaction,
            json!({ "tool_call_id": data["tool_call_id"], "agent_id": agent, "created_at": rfc3339(self.clock.now()) }),
        );
        project.interactions.push(interaction);
        project.queue_webhook("tool_call_update", data)
    }

    /// Completes the call that this webhook is about, as another worker or a person would.
    pub fn complete(&self, webhook: &Value) {
        self.project().complete(call_id(webhook), "succeeded");
    }

    /// Completes the call with this result, which the agent's timeline then shows.
    pub fn complete_with(&self, webhook: &Value, outcome: &str, text: &str) {
        let mut project = self.project();
        project.complete(call_id(webhook), outcome);
        let timeline = project.timeline(webhook["data"]["agent_id"].as_str().unwrap());
        let sequence = timeline.events.len() + 1;
        timeline.events.push(json!({
            "id": id("evt", sequence), "sequence": sequence, "event_kind": "tool_result", "tool_call_id": call_id(webhook),
            "outcome": outcome, "content_blocks": [{ "type": "text", "text": text }],
        }));
    }

    /// The result that Omnara has taken for the call that this webhook is about.
    pub fn result(&self, webhook: &Value) -> Option<Value> {
        self.project().results.get(call_id(webhook)).cloned()
    }

    pub async fn wait_for_result(&self, webhook: &Value) -> Value {
        eventually("Omnara has the call's result", async || {
            self.result(webhook)
        })
        .await
    }

    /// Gives up on every webhook that is still to be sent.
    pub fn lose_webhooks(&self) {
        self.project().outgoing.clear();
    }

    /// Makes each attempt that is due. With no relay they all fail. Returns how many it gave up on.
    pub async fn send(&self, relay: Option<&Relay>) -> usize {
        let now = self.clock.now();
        let mut given_up = 0;
        let mut due: Vec<_> = self
            .project()
            .outgoing
            .extract_if(.., |outgoing| outgoing.due_at <= now)
            .collect();
        self.project().random.shuffle(&mut due);
        for mut it in due {
            if let Some(relay) = relay
                && (200..300).contains(&relay.post(&it.webhook).await.status)
            {
                continue;
            }
            let mut project = self.project();
            let least = (1000 << it.failures.min(5)).min(30_000);
            (it.due_at, it.failures) =
                (now + project.random.i64(least..=2 * least), it.failures + 1);
            if it.due_at - it.made_at <= WINDOW {
                project.outgoing.push(it);
            } else {
                given_up += 1;
            }
        }
        given_up
    }

    /// Moves the clock on, stopping for each attempt. Returns how many webhooks it gave up on.
    pub async fn pass(&self, span: Duration, relay: Option<&Relay>) -> usize {
        let end = self.clock.now() + span.as_millis() as i64;
        let mut given_up = 0;
        while self.clock.now() < end {
            given_up += self.send(relay).await;
            let next = self
                .project()
                .outgoing
                .iter()
                .map(|outgoing| outgoing.due_at)
                .fold(end, i64::min);
            self.clock.advance(Duration::from_millis(
                (next - self.clock.now()).max(0) as u64
            ));
        }
        given_up
    }
}

impl Drop for Omnara {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            assert_eq!(
                self.project().invalid,
                [""; 0],
                "Omnara would have refused these"
            );
        }
    }
}

impl Project {
    pub fn clear_agent_faults(&mut self) {
        self.timelines
            .iter_mut()
            .for_each(|timeline| timeline.agent.fault = None);
    }

    fn timeline(&mut self, agent: &str) -> &mut Timeline {
        self.timelines
            .iter_mut()
            .rfind(|timeline| timeline.id == agent)
            .unwrap()
    }

    /// Returns the `data` that every update of the new call has.
    fn add_call(&mut self, agent: &str, state: &str, mut call: Value) -> Value {
        let call_id = id("tcl", self.calls.len());
        merge(
            &mut call,
            json!({
                "id": call_id, "agent_id": agent, "turn_id": id("trn", 1), "provider_call_id": "call_1",
                "state": state, "created_at": rfc3339(self.clock.now()),
            }),
        );
        self.calls.push(call);
        self.timeline(agent).update(&call_id, state)
    }

    fn complete(&mut self, call_id: &str, outcome: &str) {
        let now = rfc3339(self.clock.now());
        let call = self
            .calls
            .iter_mut()
            .find(|call| call["id"] == call_id)
            .unwrap();
        merge(
            call,
            json!({ "state": "completed", "outcome": outcome, "completed_at": now }),
        );
        let agent = call["agent_id"].as_str().unwrap().to_owned();
        self.interactions
            .retain(|interaction| interaction["tool_call_id"] != call_id);
        let data = self.timeline(&agent).update(call_id, "completed");
        self.queue_webhook("tool_call_update", data);
    }

    fn add_event(&mut self, agent: &str) -> Value {
        let now = self.clock.now();
        let number = self.random.u32(..) as usize;
        let timeline = self.timeline(agent);
        let lineage = timeline.lineage();
        let events = &mut timeline.events;
        let sequence = events.len() + 1;
        let turn = events.len() / 4 + 1;
        let kind = TIMELINE[events.len() % 4];
        let blocks = json!([{ "type": "text", "text": format!("step {sequence}: \"é\"\n") }]);
        let mut event = match kind {
            "agent_input" => {
                json!({ "agent_input_id": id("ain", number), "input_kind": "content", "content_blocks": blocks })
            }
            "model_output" => {
                json!({ "model_call_context_id": id("mcc", number), "stop_reason": "end_turn", "content_blocks": blocks })
            }
            "tool_result" => {
                json!({ "tool_call_id": id("tcl", number), "outcome": "succeeded", "content_blocks": blocks })
            }
            _ => {
                json!({ "context_checkpoint_id": id("ccp", number), "summarized_through_event_sequence": sequence - 1, "summary": "so far" })
            }
        };
        let common = json!({
            "id": id("evt", number), "turn_id": id("trn", turn), "turn_sequence": turn, "is_opening_event": kind == "agent_input",
            "sequence": sequence, "event_kind": kind, "created_at": rfc3339(now),
        });
        merge(&mut event, common);
        merge(&mut event, lineage);
        events.push(event.clone());
        self.queue_webhook(kind, event)
    }

    fn queue_webhook(&mut self, event: &str, data: Value) -> Value {
        let body = json!({ "event": event, "data": data });
        let now = self.clock.now();
        if self.subscribed.contains(&event) {
            let webhook = Webhook::new(body.to_string());
            self.outgoing.push(Outgoing {
                webhook,
                made_at: now,
                due_at: now,
                failures: 0,
            });
        }
        body
    }
}

impl Timeline {
    /// The fields that Omnara's schema requires in every event and update of an agent.
    fn lineage(&self) -> Value {
        let parent = self.agent.subagent.then(|| id("agt", 1 << 20));
        json!({
            "org_id": id("org", 1), "project_id": id("proj", 1), "agent_id": self.id, "agent_profile_id": self.agent.profile,
            "parent_agent_id": parent, "root_agent_id": parent.as_ref().unwrap_or(&self.id),
        })
    }

    fn update(&self, call: &str, state: &str) -> Value {
        let mut data = self.lineage();
        merge(&mut data, json!({ "tool_call_id": call, "state": state }));
        data
    }
}

pub fn call_id(webhook: &Value) -> &str {
    webhook["data"]["tool_call_id"].as_str().unwrap()
}

fn merge(object: &mut Value, more: Value) {
    let Value::Object(more) = more else {
        panic!("{more} is not an object")
    };
    object.as_object_mut().unwrap().extend(more);
}
