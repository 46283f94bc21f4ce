//! The writer's copies of the rows of `agents` that it has used lately, which spare each event a search by name.
//!
//! The table stays complete, so the copies can be dropped at any time. They must be after a rollback, and before an agent is deleted.

use std::collections::HashMap;

use crate::model::AgentId;
use crate::store::driver::AgentName;
use crate::store::rules::gaps::AgentRow;

const CAPACITY: usize = 3000;

#[derive(Default)]
pub struct AgentCache {
    /// If two sources have an agent of one name, this has the one that was added last.
    ids: HashMap<Box<str>, AgentId>,
    rows: HashMap<AgentId, AgentRow>,
}

impl AgentCache {
    pub fn get(&self, agent: &AgentName) -> Option<&AgentRow> {
        let row = self.rows.get(self.ids.get(agent.name)?)?;
        (*row.source == *agent.source).then_some(row)
    }

    pub fn add(&mut self, name: &str, row: &AgentRow) {
        if self.rows.len() >= CAPACITY {
            self.clear();
        }
        self.ids.insert(name.into(), row.id);
        self.rows.insert(row.id, row.clone());
    }

    pub fn update(&mut self, row: &AgentRow) {
        if let Some(copy) = self.rows.get_mut(&row.id) {
            copy.clone_from(row);
        }
    }

    pub fn clear(&mut self) {
        self.ids.clear();
        self.rows.clear();
    }
}
