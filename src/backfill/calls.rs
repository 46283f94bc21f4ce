//! Recovers what agents are waiting on: custom tool calls that are still `ready`, and open approvals.
//!
//! Either can stay open for longer than retention keeps its event. The store therefore remembers the forwarded
//! ones separately, for as long as the API still lists them, so that no tool is run twice.

use std::collections::HashMap;
use std::time::Duration;

use super::sweep::{Error, Sweep};
use crate::json;
use crate::model::TOOL_CALL_UPDATE;
use crate::omnara::api::Cursor;
use crate::omnara::lists::{Interaction, Lineage, ToolCall};
use crate::omnara::project::{self, path_segment};
use crate::omnara::tool_calls::CurrentCall;
use crate::time::Timestamp;

/// A call that no sweep has listed for this long is no longer ready, and never will be again.
const REMEMBERED_FOR: Duration = Duration::from_secs(86_400);

pub async fn recover_ready_calls(sweep: &mut Sweep<'_>) -> Result<(), Error> {
    let settings = sweep.settings;
    if !settings.source.subscribes_to(TOOL_CALL_UPDATE) {
        return Ok(());
    }
    let mut recovery = Recovery::new(sweep);
    let mut cursor = Cursor::default();
    let filter = settings.within_profile(&[("state", "ready"), ("type", "custom")]);
    loop {
        let page = recovery
            .sweep
            .api
            .list("tool-calls", &filter, &mut cursor)
            .await?;
        let calls: Vec<_> = page
            .data
            .iter()
            .filter_map(|item| ToolCall::parse(item))
            .collect();
        for call in recovery.not_forwarded(calls, |call| &call.id.call).await? {
            // A tools target confirms that a call is still ready, so it can safely be given one of any age.
            let ignores_since = settings.poll || settings.has_tools_target_for(&call.name);
            if recovery.is_in_window(call.created_at, ignores_since)
                && let Some(lineage) = recovery.lineage(&call.id.agent).await?
            {
                let body = call.webhook_body(&settings.project, &lineage);
                recovery.forward(call.id.call, body).await?;
            }
        }
        if !cursor.has_more() {
            break;
        }
    }
    let result = recovery.first_refusal.map_or(Ok(()), Err);
    let unlisted_since = sweep.started_at - REMEMBERED_FOR;
    let source = settings.source.name.clone();
    sweep
        .store
        .admin
        .forget_calls(sweep.lease.clone(), source, unlisted_since)
        .await?;
    result
}

pub async fn recover_approvals(sweep: &mut Sweep<'_>) -> Result<(), Error> {
    let settings = sweep.settings;
    if !settings.source.subscribes_to(TOOL_CALL_UPDATE) {
        return Ok(());
    }
    let mut recovery = Recovery::new(sweep);
    let mut cursor = Cursor::default();
    loop {
        let page = match recovery
            .sweep
            .api
            .list("interactions", &settings.within_profile(&[]), &mut cursor)
            .await
        {
            // Older servers have no such list. If the project is wrong, the other lists report that.
            Err(project::Error::NotFound(_)) => return Ok(()),
            page => page?,
        };
        let open: Vec<_> = page
            .data
            .iter()
            .filter_map(|item| Interaction::parse(item))
            .collect();
        for interaction in recovery
            .not_forwarded(open, |interaction| &interaction.id)
            .await?
        {
            if recovery.is_in_window(interaction.created_at, settings.poll)
                && let Some(lineage) = recovery.lineage(&interaction.call.agent).await?
            {
                let state = recovery.call_state(&interaction).await?;
                let body = interaction.webhook_body(&settings.project, &lineage, &state);
                recovery.forward(interaction.id, body).await?;
            }
        }
        if !cursor.has_more() {
            return recovery.first_refusal.map_or(Ok(()), Err);
        }
    }
}

struct Recovery<'a, 's> {
    sweep: &'a mut Sweep<'s>,
    horizon: Option<Timestamp>,
    lineages: HashMap<String, Option<Lineage>>,
    /// One agent that cannot be read must not keep the other agents waiting, so it is reported at the end.
    first_refusal: Option<Error>,
}

impl<'a, 's> Recovery<'a, 's> {
    fn new(sweep: &'a mut Sweep<'s>) -> Self {
        Self {
            sweep,
            horizon: None,
            lineages: HashMap::new(),
            first_refusal: None,
        }
    }

    async fn not_forwarded<T>(
        &mut self,
        items: Vec<T>,
        id: fn(&T) -> &String,
    ) -> Result<Vec<T>, Error> {
        if items.is_empty() {
            return Ok(items);
        }
        let source = self.sweep.settings.source.name.clone();
        let listed = items.iter().map(id).cloned().collect();
        let forwarded = self
            .sweep
            .store
            .agents
            .revisit_calls(source, listed)
            .await?;
        self.horizon = self.sweep.horizon().await?;
        let new = items
            .into_iter()
            .zip(forwarded)
            .filter(|(_, forwarded)| !forwarded);
        Ok(new.map(|(item, _)| item).collect())
    }

    fn is_in_window(&mut self, created_at: Option<Timestamp>, ignores_since: bool) -> bool {
        let Some(created_at) = created_at else {
            return true;
        };
        Some(created_at) > self.horizon
            && (ignores_since || created_at >= self.sweep.since)
            && !self.sweep.skips_as_recent(created_at)
    }

    /// Returns `None` if the agent cannot be read.
    async fn lineage(&mut self, agent: &str) -> Result<Option<Lineage>, Error> {
        if let Some(known) = self.lineages.get(agent) {
            return Ok(known.clone());
        }
        let path = format!("agents/{}/events", path_segment(agent));
        let lineage = match self.sweep.api.get(&path, &[("limit", "1")]).await {
            Ok(page) => Some(
                page.data
                    .first()
                    .and_then(|agent| Lineage::parse(agent))
                    .unwrap_or_default(),
            ),
            Err(error @ project::Error::Failed(_)) => return Err(error.into()),
            Err(error) => {
                self.first_refusal
                    .get_or_insert(Error::of_agent(agent, error));
                None
            }
        };
        self.lineages.insert(agent.into(), lineage.clone());
        Ok(lineage)
    }

    async fn call_state(&mut self, interaction: &Interaction) -> Result<String, Error> {
        if let Some(state) = interaction.call_state() {
            return Ok(state.into());
        }
        let call = match self
            .sweep
            .api
            .get_bytes(&interaction.call.path(), &[])
            .await
        {
            Err(error @ project::Error::Failed(_)) => return Err(error.into()),
            body => body
                .ok()
                .and_then(|body| CurrentCall::parse(&json::text(&body))),
        };
        Ok(call.map_or_else(|| "waiting".into(), |call| call.state))
    }

    async fn forward(&mut self, id: String, body: Option<String>) -> Result<(), Error> {
        let recovered = self.sweep.recovered;
        self.sweep
            .insert(body.into_iter().collect::<Vec<_>>())
            .await?;
        // Storing a new event also stores this id. If no event was stored, the id must be stored here.
        if self.sweep.recovered == recovered {
            let source = self.sweep.settings.source.name.clone();
            self.sweep
                .store
                .agents
                .remember_calls(source, vec![id])
                .await?;
        }
        Ok(())
    }
}
