//! What was sent to the relays of one store, and what they promised in return.

use std::collections::{HashMap, HashSet, VecDeque};
use std::fmt;

use serde_json::{Value, json};

use crate::support::Webhook;
use crate::support::omnara::{Agent, Omnara, TIMELINE};

const AGENTS: usize = 4;

pub struct History {
    pub omnara: Omnara,
    /// Each agent's id, and the sequence of its latest event.
    agents: Vec<(String, usize)>,
    /// Every event that has been made, by its webhook id.
    pub events: HashMap<String, Webhook>,
    /// Like Omnara, the senders repeat an event until it is acknowledged.
    pub unsent: VecDeque<Webhook>,
    pub acknowledged: Vec<String>,
    /// The events that retention removed after every target had them.
    pub removed: HashSet<String>,
    /// The webhook ids that the pull worker has been given.
    pub pulled: HashSet<String>,
    /// The event ids for which the relay confirmed the pull worker's ack.
    pub pull_acks: HashSet<String>,
    /// For each confirmed replay, the webhook id and how many requests its target had received before.
    pub replays: Vec<(String, usize)>,
    pub reloads: usize,
    /// The webhook ids of the tool calls whose answers were found in the store after a crash.
    pub answered_calls: HashSet<String>,
}

impl History {
    pub fn new() -> Self {
        let omnara = Omnara::start();
        Self {
            agents: (0..AGENTS)
                .map(|_| (omnara.agent(Agent::default()), 0))
                .collect::<Vec<_>>(),
            omnara,
            events: HashMap::new(),
            unsent: VecDeque::new(),
            acknowledged: Vec::new(),
            removed: HashSet::new(),
            pulled: HashSet::new(),
            pull_acks: HashSet::new(),
            replays: Vec::new(),
            reloads: 0,
            answered_calls: HashSet::new(),
        }
    }

    /// New events are shuffled in small groups, so that timelines have gaps for a while.
    pub fn next_to_send(&mut self, rng: &mut fastrand::Rng) -> Webhook {
        if self.unsent.is_empty() {
            let mut group: Vec<_> = (0..8)
                .map(|_| Webhook::new(self.body(rng).to_string()))
                .collect();
            rng.shuffle(&mut group);
            for webhook in group {
                self.events.insert(webhook.id.clone(), webhook.clone());
                self.unsent.push_back(webhook);
            }
        }
        self.unsent.pop_front().unwrap()
    }

    fn body(&mut self, rng: &mut fastrand::Rng) -> Value {
        let (agent, sequence) = &mut self.agents[rng.usize(..AGENTS)];
        if rng.usize(..6) == 0 {
            return self.omnara.call(agent, "custom", json!({}));
        }
        *sequence += 1;
        // Some bodies span several pages of the database.
        let words = rng.choice([5, 20, 50, 600]).unwrap();
        let text = format!("{:016x} ", rng.u64(..)).repeat(words);
        let data = json!({ "agent_id": agent, "sequence": sequence, "text": text });
        json!({ "event": TIMELINE[*sequence % 4], "data": data })
    }
}

/// The work of all the stores of a run, for its report.
#[derive(Default)]
pub struct Totals {
    pub acknowledged: usize,
    pub removed: usize,
    pub answered_calls: usize,
    pub interrupted_calls: usize,
    pub pull_acks: usize,
    pub replays: usize,
    pub reloads: usize,
}

impl Totals {
    pub fn add(&mut self, history: &History) {
        self.acknowledged += history.acknowledged.len();
        self.removed += history.removed.len();
        self.answered_calls += history.answered_calls.len();
        self.pull_acks += history.pull_acks.len();
        self.replays += history.replays.len();
        self.reloads += history.reloads;
    }

    /// The checks would pass with nothing to check if the relay refused one kind of request every time.
    pub fn assert_every_kind_of_work_was_done(&self) {
        let counts = [
            self.acknowledged,
            self.answered_calls,
            self.pull_acks,
            self.replays,
            self.reloads,
        ];
        assert!(!counts.contains(&0), "{self}");
    }
}

impl fmt::Display for Totals {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(
            f,
            "{} events acknowledged, {} removed by retention, {} tool answers, {} interrupted tools, {} pull acks, {} replays, {} reloads",
            self.acknowledged,
            self.removed,
            self.answered_calls,
            self.interrupted_calls,
            self.pull_acks,
            self.replays,
            self.reloads
        )
    }
}
