//! Recovers timeline events: those in a gap, those after the last one received, and those of unknown agents.
//!
//! The store records how far each agent has been swept and its last activity at the time. An agent whose
//! activity has not changed since then costs no request.

use std::time::Duration;

use super::sweep::{Error, Sweep};
use crate::model::TIMELINE_TYPES;
use crate::omnara::lists::{Agent, Listing, TimelineEvent};
use crate::omnara::project::{self, path_segment};
use crate::store::{Progress, Swept};
use crate::time::Timestamp;

const MAX_PAGE_SIZE: usize = 500;
/// If the time of an agent's last activity is in whole seconds, a later event can get the same time, so the
/// agent is read again for this long.
const WHOLE_SECONDS_SETTLE_IN: Duration = Duration::from_secs(2);

/// Progress is valid only for the settings that it was made under, because other settings skip other events.
pub fn scope(sweep: &Sweep) -> String {
    let subscribed = TIMELINE_TYPES.map(|kind| u8::from(sweep.settings.source.subscribes_to(kind)));
    format!("{} {subscribed:?}", sweep.since.as_millis())
}

/// An agent that cannot be read is reported at the end, so that it does not block the agents after it in every
/// sweep. Two consecutive failures of the API as a whole end the sweep at once.
#[derive(Default)]
pub struct Reader {
    first_error: Option<Error>,
    api_failed_last_time: bool,
}

impl Reader {
    /// Returns `None` if the source takes no timeline events.
    pub fn new(sweep: &Sweep) -> Option<Self> {
        let source = &sweep.settings.source;
        TIMELINE_TYPES
            .iter()
            .any(|kind| source.subscribes_to(kind))
            .then(Self::default)
    }

    /// Recovers these agents' missing events. Returns those that must be read again, whatever the list says.
    pub async fn read(
        &mut self,
        sweep: &mut Sweep<'_>,
        agents: &[Agent],
    ) -> Result<Vec<String>, Error> {
        let agents: Vec<_> = agents
            .iter()
            .filter(|agent| agent.active_at().is_none_or(|at| at >= sweep.since))
            .collect();
        let mut unsettled = Vec::new();
        if agents.is_empty() {
            return Ok(unsettled);
        }
        let scope = Some(scope(sweep));
        let ids = agents.iter().map(|agent| agent.id.clone()).collect();
        let positions = sweep
            .store
            .agents
            .progress(sweep.settings.source.name.clone(), ids)
            .await?;
        let after_horizon = sweep
            .horizon()
            .await?
            .map(|horizon| horizon + Duration::from_millis(1));
        let earliest = sweep.since.max(after_horizon.unwrap_or_default());
        for (agent, mut position) in agents.into_iter().zip(positions) {
            if position.swept.scope != scope {
                position.swept = Swept {
                    scope: scope.clone(),
                    ..Swept::default()
                };
            }
            let unchanged = agent.activity.is_some() && agent.activity == position.swept.activity;
            if unchanged || agent.active_at().is_some_and(|at| at < earliest) {
                continue;
            }
            if agent.activity.is_none() {
                // Nothing shows that this agent has done anything, so it may well be idle.
                sweep.wait_for_slow_request().await;
            }
            let result = recover_agent(sweep, agent, &position, earliest).await;
            let api_failed = matches!(result, Err(Error::Api(project::Error::Failed(_))));
            let is_settled = match result {
                Ok(is_settled) => is_settled,
                // The agent has been deleted.
                Err(Error::Api(project::Error::NotFound(_)))
                    if agent.listing == Listing::Unlisted =>
                {
                    true
                }
                Err(Error::Api(cause)) if !(api_failed && self.api_failed_last_time) => {
                    self.first_error
                        .get_or_insert(Error::of_agent(&agent.id, cause));
                    false
                }
                Err(error) => return Err(error),
            };
            self.api_failed_last_time = api_failed;
            unsettled.extend((!is_settled).then(|| agent.id.clone()));
        }
        Ok(unsettled)
    }

    pub fn finish(self) -> Result<(), Error> {
        self.first_error.map_or(Ok(()), Err)
    }
}

/// Returns whether the agent needs no more reading until its activity changes.
async fn recover_agent(
    sweep: &mut Sweep<'_>,
    agent: &Agent,
    position: &Progress,
    earliest: Timestamp,
) -> Result<bool, Error> {
    let source = &sweep.settings.source;
    let path = format!("agents/{}/events", path_segment(&agent.id));
    let is_recent = agent.active_at().is_some_and(|at| {
        let grace = sweep.settings.grace;
        let settles_in = if at.as_millis() % 1000 == 0 {
            grace.max(WHOLE_SECONDS_SETTLE_IN)
        } else {
            grace
        };
        !settles_in.is_zero() && at > sweep.started_at - settles_in
    });
    let mut swept = position.swept.clone();
    let mut saved = position.swept.clone();
    let mut limit = MAX_PAGE_SIZE;
    loop {
        swept.through = position.next_missing(swept.through) - 1;
        let after = swept.through;
        let query = [
            ("after_sequence", &*after.to_string()),
            ("limit", &*limit.to_string()),
        ];
        let page = match sweep.api.get(&path, &query).await {
            Err(project::Error::TooLarge) if limit > 1 => {
                limit = (limit / 8).max(1);
                continue;
            }
            page => page?,
        };
        let mut bodies = Vec::new();
        let mut reached_cutoff = false;
        for event in page
            .data
            .iter()
            .filter_map(|item| TimelineEvent::parse(item))
        {
            if event.sequence <= swept.through {
                continue;
            }
            let missing = position.next_missing(event.sequence - 1) == event.sequence;
            reached_cutoff =
                missing && event.created_at.is_some_and(|at| sweep.skips_as_recent(at));
            if reached_cutoff {
                break;
            }
            let subscribed = event
                .event_type()
                .is_some_and(|kind| source.subscribes_to(&kind));
            if missing && subscribed && event.created_at.is_none_or(|at| at >= earliest) {
                bodies.extend(event.webhook_body());
            }
            swept.through = event.sequence;
        }
        sweep.insert(bodies).await?;

        let at_end = !page.has_more && !reached_cutoff;
        swept.activity = agent.activity.clone().filter(|_| at_end && !is_recent);
        if swept != saved {
            sweep
                .store
                .agents
                .save_swept(
                    sweep.lease.clone(),
                    source.name.clone(),
                    agent.id.clone(),
                    swept.clone(),
                )
                .await?;
            saved.clone_from(&swept);
        }
        if at_end || reached_cutoff || swept.through == after {
            return Ok(at_end && !is_recent);
        }
    }
}
