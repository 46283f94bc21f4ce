//! The rows that the writer has just written and is about to need again: those of active agents, and of new deliveries.
//!
//! Every change is still written in its own transaction, so the cache only spares reads. The driver clears it after a rollback
//! and after any write whose effect it does not know. Debug builds compare each row that is used with the stored one.

use std::collections::BTreeMap;

use hashbrown::HashMap;

use crate::model::AgentId;
use crate::store::driver::AgentName;
use crate::store::rules::delivery::{DeliveryId, DeliveryRow};
use crate::store::rules::gaps::AgentRow;

const MOST_AGENTS: usize = 4096;
/// A lane that keeps up records each result within a few commits.
const MOST_DELIVERIES: usize = 1024;

#[derive(Default)]
pub struct RowCache {
    /// If two sources know an agent, this has the id that was used last.
    agent_ids: HashMap<Box<str>, AgentId>,
    agents: HashMap<AgentId, AgentRow>,
    deliveries: BTreeMap<DeliveryId, Box<DeliveryRow>>,
}

impl RowCache {
    pub fn clear(&mut self) {
        self.clear_agents();
        self.clear_deliveries();
    }

    fn clear_agents(&mut self) {
        self.agent_ids.clear();
        self.agents.clear();
    }

    pub fn clear_deliveries(&mut self) {
        self.deliveries.clear();
    }

    pub fn agent(&self, name: &AgentName) -> Option<&AgentRow> {
        let agent = self.agents.get(self.agent_ids.get(name.name)?);
        agent.filter(|agent| *agent.source == *name.source)
    }

    pub fn add_agent(&mut self, name: &AgentName, agent: AgentRow) {
        if self.agents.len() >= MOST_AGENTS {
            self.clear_agents();
        }
        self.agent_ids.insert(name.name.into(), agent.id);
        self.agents.insert(agent.id, agent);
    }

    pub fn update_agent(&mut self, agent: &AgentRow) {
        if let Some(cached) = self.agents.get_mut(&agent.id) {
            cached.clone_from(agent);
        }
    }

    pub fn add_delivery(&mut self, row: DeliveryRow) {
        if self.deliveries.len() >= MOST_DELIVERIES {
            self.deliveries.pop_first();
        }
        self.deliveries.insert(row.id.clone(), row.into());
    }

    /// The row leaves the cache, because its caller is about to change it.
    pub fn take_delivery(&mut self, id: &DeliveryId) -> Option<DeliveryRow> {
        self.deliveries.remove(id).map(|row| *row)
    }
}
