//! The page that lists the agents that have been heard from lately.

use askama::Template;
use axum::extract::State;
use serde::Deserialize;

use crate::dashboard::ui::error::PageResult;
use crate::dashboard::ui::format;
use crate::dashboard::ui::page::{Layout, OpsState, agent_link, render};
use crate::dashboard::ui::params::Params;
use crate::store::RecentAgent;

const MAX_AGENTS: usize = 100;

#[derive(Template)]
#[template(path = "agents.html")]
struct AgentsPage {
    layout: Layout,
    agents: Vec<RecentAgent>,
    name: String,
}

#[derive(Deserialize)]
pub struct Query {
    #[serde(default)]
    name: String,
}

pub async fn list(
    State(ops): OpsState,
    layout: Layout,
    Params(Query { name }): Params<Query>,
) -> PageResult {
    let agents = ops.recent_agents(name.trim().into(), MAX_AGENTS).await?;
    Ok(render(&AgentsPage {
        layout,
        agents,
        name,
    }))
}
