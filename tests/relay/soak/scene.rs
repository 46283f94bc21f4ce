//! One store's config and receivers, and the checks of what its relays promised.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde_json::{Value, json};

use super::history::{History, Totals};
use super::load::{Client, Load};
use super::snapshot::Snapshot;
use super::unreliable_tools;
use crate::support::http::BoxError;
use crate::support::omnara::{TIMELINE, TOKEN, id};
use crate::support::{Receiver, Relay, Setup, until};

/// The small `max_size` makes the write-ahead log small, so that there is a checkpoint every few commits.
const CONFIG: &str = "
    store = { max_size = '16MB', retention = '3650d' }
    targets.jobs.kind = 'pull'
    [targets.plain]
    retry = { first_delay = '5ms', max_delay = '20ms', give_up_on = [410] }
    [targets.ordered]
    order = 'agent'
    order_wait = '1h'
    retry = { first_delay = '5ms', max_delay = '20ms' }
    [targets.tools]
    kind = 'omnara-tools'
    retry = { first_delay = '5ms', max_delay = '20ms' }";

pub struct Scene {
    pub history: Arc<Mutex<History>>,
    /// Whether the next relay removes events as soon as they are delivered.
    pub has_short_retention: bool,
    plain: Arc<Receiver>,
    ordered: Receiver,
    tools: Receiver,
    setup: Setup,
}

fn fails_at_times(statuses: [u16; 2]) -> Receiver {
    let receiver = Receiver::start();
    let mut rng = fastrand::Rng::with_seed(fastrand::u64(..));
    receiver.reply(move |_| *statuses.get(rng.usize(..40)).unwrap_or(&200));
    receiver
}

impl Scene {
    pub fn new(more_config: &str) -> Self {
        let history = History::new();
        let plain = fails_at_times([410, 500]);
        let ordered = fails_at_times([500, 500]);
        let tools = Receiver::start();
        unreliable_tools::serve(&tools);
        let addresses = format!(
            "sources.omnara.events = {:?}
             targets.plain.url = '{}'
             targets.ordered.url = '{}'
             targets.tools.url = '{}'
             targets.tools.omnara = {{ api_url = 'http://{}/api/v1', token = '{TOKEN}', org = '{}', project = '{}' }}",
            [&TIMELINE[..], &["tool_call_update"]].concat(),
            plain.url(),
            ordered.url(),
            tools.url(),
            history.omnara.api.address,
            id("org", 1),
            id("proj", 1),
        );
        let setup = Setup::without_targets().with(CONFIG).with(&addresses);
        Self {
            history: Arc::new(Mutex::new(history)),
            has_short_retention: false,
            plain: Arc::new(plain),
            ordered,
            tools,
            setup: setup.with(more_config),
        }
    }

    pub fn setup(&self) -> Setup {
        if self.has_short_retention {
            return self.setup.clone().with("store.retention = '1ms'");
        }
        self.setup.clone()
    }

    fn client(&self) -> Client {
        Client {
            history: self.history.clone(),
            setup: self.setup(),
            plain: self.plain.clone(),
            has_short_retention: self.has_short_retention,
        }
    }

    pub async fn load(&self, relay: &Relay, events: usize) -> Load {
        self.try_load(relay, events).await.unwrap()
    }

    pub async fn try_load(&self, relay: &Relay, events: usize) -> Result<Load, BoxError> {
        Load::start(self.client(), relay, events).await
    }

    /// The events that every target has received. A tool call also needs its result to be with Omnara.
    fn completed(&self, history: &History) -> HashSet<String> {
        let mut ids =
            &(&self.plain.delivered_ids() & &self.ordered.delivered_ids()) & &history.pulled;
        ids.retain(|id| {
            let body = &history.events[id].body;
            if memchr::memmem::find(body, b"tool_call_update").is_none() {
                return true;
            }
            history
                .omnara
                .result(&serde_json::from_slice(body).unwrap())
                .is_some()
        });
        ids
    }

    /// Those of the first `count` acknowledged events that are missing from the snapshot or differ in it.
    pub fn lost_events(&self, snapshot: &Snapshot, count: usize) -> Vec<String> {
        let history = self.history.lock();
        let is_lost = |id: &&String| match snapshot.bodies.get(*id) {
            Some(body) => *body != history.events[*id].body,
            None => !history.removed.contains(*id),
        };
        let acknowledged = history.acknowledged.iter().take(count);
        acknowledged.filter(is_lost).cloned().collect()
    }

    pub fn check_after_crash(&self, snapshot: &Snapshot) {
        let mut history = self.history.lock();
        if self.has_short_retention {
            let mut removed = self.completed(&history);
            removed.retain(|id| !snapshot.bodies.contains_key(id));
            history.removed.extend(removed);
        }
        history
            .answered_calls
            .extend(snapshot.answered_calls.iter().cloned());
        drop(history);
        let lost = self.lost_events(snapshot, usize::MAX);
        assert!(lost.is_empty(), "acknowledged events were lost: {lost:?}");
    }

    /// Runs one more relay until nothing is left to deliver, and checks what the targets received.
    pub async fn finish(mut self, totals: &mut Totals) {
        self.has_short_retention = false;
        let relay = self.setup().start().await;
        let load = Load::only_pulling(self.client(), &relay).await.unwrap();
        let unsent = std::mem::take(&mut self.history.lock().unsent);
        for webhook in unsent {
            until("the event is acknowledged", async || {
                relay.post(&webhook).await.status == 200
            })
            .await;
            self.history.lock().acknowledged.push(webhook.id);
        }
        let mut status = Value::Null;
        let mut report_at = Some(Instant::now() + Duration::from_secs(30));
        until("nothing is pending or dead", async || {
            status = relay.api_get("status").await;
            if report_at.take_if(|at| *at < Instant::now()).is_some() {
                let pending = relay.api_get("events?state=pending").await;
                println!("still pending: {pending}\nstatus: {status}");
            }
            let count =
                |target: &str, state: &str| status["targets"][target][state].as_u64().unwrap();
            if count("plain", "dead") > 0 {
                let dead = json!({ "state": "dead", "target": "plain" });
                relay.api_post("replay", dead).await;
                return false;
            }
            let targets = ["plain", "ordered", "jobs", "tools"];
            targets.iter().all(|target| count(target, "pending") == 0)
        })
        .await;
        load.finish().await;
        drop(relay);

        let history = self.history.lock();
        let completed = self.completed(&history);
        let missing: Vec<_> = history
            .events
            .keys()
            .filter(|id| !completed.contains(*id))
            .collect();
        assert!(missing.is_empty(), "a target lacks {missing:?}: {status}");
        self.check_order();
        self.check_replays(&history);
        totals.interrupted_calls += unreliable_tools::check(&self.tools, &history.omnara);
        for id in &history.answered_calls {
            let result = history
                .omnara
                .result(&serde_json::from_slice(&history.events[id].body).unwrap());
            assert_eq!(
                result.unwrap()["outcome"],
                "succeeded",
                "the stored answer of {id} was lost"
            );
        }
        totals.add(&history);
    }

    /// A crash or a replay may repeat an event, but none may be sent before the one ahead of it was accepted.
    fn check_order(&self) {
        let mut accepted = HashMap::new();
        for request in self.ordered.requests() {
            let data = &request.json()["data"];
            let Some(sequence) = data["sequence"].as_u64() else {
                continue;
            };
            let highest = accepted.entry(data["agent_id"].to_string()).or_insert(0);
            assert!(
                sequence <= *highest + 1,
                "event {sequence} of {} was sent after event {highest}",
                data["agent_id"]
            );
            if request.status == 200 {
                *highest = sequence.max(*highest);
            }
        }
    }

    fn check_replays(&self, history: &History) {
        let requests = self.plain.requests();
        for (id, requests_before) in &history.replays {
            let mut later = requests[*requests_before..].iter();
            assert!(
                later.any(|request| request.id() == id && request.status == 200),
                "the replay of {id} was lost"
            );
        }
    }
}
