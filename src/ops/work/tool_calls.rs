//! What operators and apps see of tool calls: the steps of one call, and the routes that take a late result or a report of progress.

use std::sync::Arc;

use crate::model::{CallStage, DeliveryState, ResultRecord, TOOLS_KIND};
use crate::omnara::{result, webhook};
use crate::ops::access::Caller;
use crate::ops::error::{Error, Result};
use crate::ops::handle::Ops;
use crate::ops::requests::Progress;
use crate::ops::views::{ResultStored, Step, StepName, Time};
use crate::payload::MediaType;
use crate::store::{DeliveryRecord, EventRecord, Submitted};
use crate::time::Timestamp;
use crate::{json, text};

impl Ops {
    /// The targets whose calls the caller may answer. No token can name a target that has left the config, so any
    /// worker of a tools target may answer the calls of those.
    pub async fn answerable_targets(&self, caller: &Caller) -> Result<Vec<Arc<str>>> {
        let current = self.tools_targets();
        let mut retired = self.store.agents.tools_targets().await?;
        retired.retain(|target| !current.contains(target));
        Ok([caller.own_targets(current)?, retired].concat())
    }

    fn tools_targets(&self) -> Vec<Arc<str>> {
        let settings = self.settings.load();
        let tools = settings
            .targets
            .iter()
            .filter(|target| target.kind == TOOLS_KIND);
        tools.map(|target| target.name.clone()).collect()
    }

    /// Stores the result of a call that one of these targets serves, and returns once it is durable.
    pub async fn submit_result(
        &self,
        call: &str,
        targets: Vec<Arc<str>>,
        body: &[u8],
    ) -> Result<ResultStored> {
        let text = &*MediaType::parse(None)
            .decode(body)
            .map_err(Error::invalid)?
            .text;
        json::validate(text)
            .map_err(|cause| Error::invalid(format!("the result is not valid JSON: {cause}")))?;
        let [outcome, blocks] =
            json::fields(text, ["outcome", "content_blocks"]).unwrap_or_default();
        let is_valid = json::string(outcome)
            .is_some_and(|outcome| outcome == "succeeded" || outcome == "failed")
            && blocks.is_some_and(|blocks| blocks.get().starts_with('['));
        let result = result::unchanged(text).filter(|_| is_valid).ok_or_else(|| {
            Error::invalid("a result must be a JSON object with an `outcome` of \"succeeded\" or \"failed\", and a list of `content_blocks`")
        })?;
        let submitted = self
            .store
            .agents
            .submit_result(webhook::ready_key(call), targets, result)
            .await?;
        answer(call, submitted)
    }

    /// Records that the app is still working on a call that one of these targets serves.
    pub async fn submit_progress(
        &self,
        call: &str,
        targets: Vec<Arc<str>>,
        progress: &Progress,
    ) -> Result<ResultStored> {
        let message = progress
            .message
            .as_deref()
            .map(|message| text::line(message, 300));
        answer(
            call,
            self.store
                .agents
                .submit_progress(webhook::ready_key(call), targets, message)
                .await?,
        )
    }

    /// For each of the event's deliveries, in order, the steps that it has taken as a tool call.
    pub(in crate::ops) async fn call_steps(&self, event: &EventRecord) -> Result<Vec<Vec<Step>>> {
        let tools = self.tools_targets();
        let is_call = |delivery: &DeliveryRecord| {
            delivery.row.stage != CallStage::Queued
                || delivery.row.is_closed
                || tools.contains(&delivery.row.id.target)
        };
        if !event.deliveries.iter().any(is_call) {
            return Ok(Vec::new());
        }
        let results = self.store.agents.result_records(event.id).await?;
        let steps_of = |delivery: &DeliveryRecord| {
            let result = results
                .iter()
                .find(|(target, _)| *target == delivery.row.id.target);
            let result = result.map(|(_, result)| result.clone()).unwrap_or_default();
            if is_call(delivery) {
                steps(event, delivery, result)
            } else {
                Vec::new()
            }
        };
        Ok(event.deliveries.iter().map(steps_of).collect())
    }
}

fn answer(call: &str, submitted: Submitted) -> Result<ResultStored> {
    match submitted {
        Submitted::Stored => Ok(ResultStored { duplicate: false }),
        Submitted::Duplicate => Ok(ResultStored { duplicate: true }),
        Submitted::TooLate => Err(Error::TooLate),
        Submitted::UnknownCall => Err(Error::not_found(format!(
            "no tools target has the call {call:?}: use the id in the request's idempotency-key header"
        ))),
    }
}

fn steps(event: &EventRecord, delivery: &DeliveryRecord, result: ResultRecord) -> Vec<Step> {
    let step = |name, at: Option<Timestamp>, detail: String| Step {
        name,
        at: at.map(Time),
        detail,
    };
    let row = &delivery.row;
    let last_attempt = delivery.attempts.last().map(|row| &row.attempt);
    let mut steps = vec![step(
        StepName::Ready,
        Some(event.received_at),
        "the relay received the call".into(),
    )];
    let mut attempts = delivery.attempts.iter().map(|row| &row.attempt);
    let last_call = attempts
        .rfind(|attempt| attempt.status.is_some() || row.runs > 0 && attempt.error.is_some());
    if let Some(run) = row.state.run() {
        steps.push(step(
            StepName::Ran,
            Some(run.heard_at),
            "the app has yet to answer".into(),
        ));
    } else if let Some(attempt) = last_call {
        let answered = attempt
            .status
            .map(|status| format!("the app answered {status}"));
        let mut detail = answered.or(attempt.error.clone()).unwrap_or_default();
        if let DeliveryState::AwaitingResult { .. } = row.state {
            detail += ", and has yet to post its result";
        }
        steps.push(step(StepName::Ran, Some(attempt.at), detail));
    }
    if row.stage == CallStage::Skipped {
        let reason = last_attempt.and_then(|attempt| attempt.answer.clone());
        steps.push(step(
            StepName::Skipped,
            row.state.finished_at(),
            reason.unwrap_or_default(),
        ));
    }
    match (result.summary, result.stored_at, &row.state) {
        (Some(summary), Some(at), _) => steps.push(step(StepName::Result, Some(at), summary)),
        (Some(message), None, &DeliveryState::AwaitingResult { heard_at }) => {
            steps.push(step(StepName::Progress, Some(heard_at), message))
        }
        _ => {}
    }
    let failure = match row.state.is_pending() {
        true => row
            .gave_up
            .map(|cause| cause.message_for_agent(row.runs > 0)),
        false => result.failure.filter(|_| row.gave_up.is_some()),
    };
    steps.extend(failure.map(|words| step(StepName::Result, None, format!("failed: {words}"))));
    if let Some(posted_at) = result.posted_at.filter(|_| !row.state.is_pending()) {
        let taken = if row.gave_up.is_some() {
            "Omnara took the failure"
        } else {
            "Omnara took the result"
        };
        let detail = result.note.unwrap_or_else(|| taken.into());
        steps.push(step(StepName::Posted, Some(posted_at), detail));
    }
    steps
}
