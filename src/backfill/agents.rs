//! Decides whose timelines to read, at a cost that follows the agents that are not archived.
//!
//! An archived agent can have unread events in only two cases: it was created since the last sweep, or it was
//! not archived then. Omnara lists the newest agents first, so the first kind are at the start of the list.
//! The second kind are found by remembering which agents each sweep saw.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::report::subject;
use super::sweep::{Error, Sweep};
use super::timelines::{self, Reader};
use crate::omnara::api::Cursor;
use crate::omnara::lists::{Agent, Listing};
use crate::omnara::project;
use crate::time::Timestamp;

const WITH_ARCHIVED: [(&str, &str); 2] =
    [("include_subagents", "true"), ("include_archived", "true")];
const NOT_ARCHIVED: [(&str, &str); 1] = [("include_subagents", "true")];
const RUNNING: [(&str, &str); 2] = [("include_subagents", "true"), ("activity_state", "running")];
/// If backfill first ran less than this long ago, no agent has had time to act and then be archived.
const JUST_STARTED: Duration = Duration::from_secs(5);

/// What the last complete sweep saw. It is stored as JSON, so the field names must not change.
#[derive(Clone, Default, Deserialize, PartialEq, Serialize)]
struct Seen {
    /// Identifies the settings that the sweep ran under.
    scope: String,
    /// The id and the creation time of the newest agent.
    newest: Option<(String, Timestamp)>,
    /// The agents that were not archived, or whose timelines were not read to the end.
    watched: BTreeSet<String>,
}

/// Reads every agent that may have new events.
pub async fn sweep_all(sweep: &mut Sweep<'_>) -> Result<(), Error> {
    let Some(mut reader) = Reader::new(sweep) else {
        return Ok(());
    };
    let key = format!("{} agents", subject(&sweep.settings.source.name));
    let scope = format!(
        "{} {:?} {}",
        timelines::scope(sweep),
        sweep.settings.profile,
        sweep.settings.project.id
    );
    let stored = sweep.store.metadata(key.clone()).await?;
    let stored = stored.and_then(|json| serde_json::from_str::<Seen>(&json).ok());
    let before = stored.filter(|seen| seen.scope == scope && !sweep.has_requested_since);
    let just_started =
        sweep.settings.since.is_none() && sweep.started_at.since(sweep.since) < JUST_STARTED;
    let known_newest = match &before {
        Some(before) => before.newest.clone(),
        None => just_started.then(|| (String::new(), sweep.since)),
    };
    let mut seen = Seen {
        scope,
        ..Seen::default()
    };
    let mut unlisted = before.clone().unwrap_or_default().watched;
    let mut active = 0;

    let mut filter = &WITH_ARCHIVED[..];
    let mut cursor = Cursor::default();
    loop {
        sweep.wait_for_slow_request().await;
        let agents = list(sweep, filter, &mut cursor).await?;
        if filter == WITH_ARCHIVED && seen.newest.is_none() {
            seen.newest = agents
                .first()
                .and_then(|agent| Some((agent.id.clone(), agent.created_at?)));
        }
        let first_known = known_newest.as_ref().and_then(|(id, created_at)| {
            agents.iter().position(|agent| {
                agent.id == *id || agent.created_at.is_some_and(|at| at < *created_at)
            })
        });
        let mut new = Vec::new();
        for (place, agent) in agents.into_iter().enumerate() {
            let was_watched = unlisted.remove(&agent.id);
            // Without this, an archived agent that has no events would be read in every sweep.
            let is_finished = agent.listing == Listing::Archived
                && agent.activity.is_none()
                && !was_watched
                && first_known.is_some_and(|first| place >= first);
            if is_finished || seen.watched.contains(&agent.id) {
                continue;
            }
            active += usize::from(agent.listing == Listing::Active);
            new.push(agent);
        }
        seen.watched.extend(
            new.iter()
                .filter(|agent| agent.listing == Listing::Active)
                .map(|agent| agent.id.clone()),
        );
        seen.watched.extend(reader.read(sweep, &new).await?);
        if !cursor.has_more() {
            break;
        }
        if filter == WITH_ARCHIVED && first_known.is_some() {
            filter = &NOT_ARCHIVED;
            cursor = Cursor::default();
        }
    }
    sweep.limiter.set_many_agents(active > 100);
    for agents in unlisted
        .into_iter()
        .map(Agent::unlisted)
        .collect::<Vec<_>>()
        .chunks(100)
    {
        seen.watched.extend(reader.read(sweep, agents).await?);
    }
    if before.as_ref() != Some(&seen) && !sweep.has_requested_since {
        let json = serde_json::to_string(&seen).unwrap_or_default();
        sweep.store.set_metadata(key, json).await?;
    }
    reader.finish()
}

/// What polling remembers from one interval to the next.
#[derive(Default)]
pub struct Polled {
    agents: BTreeMap<String, Agent>,
    /// The agents that must be read again even if the list shows no change.
    unsettled: BTreeSet<String>,
    /// Older servers cannot list agents by their state.
    lacks_state_filter: bool,
}

impl Polled {
    fn has_changed(&self, agent: &Agent) -> bool {
        self.agents.get(&agent.id) != Some(agent)
    }

    /// The agents whose timelines may have grown, given this interval's list.
    fn to_read(&self, listed: &BTreeMap<String, Agent>, only_running: bool) -> Vec<Agent> {
        let hides_changes = |agent: &Agent| {
            agent.activity.is_none() && agent.activity_state.as_deref() == Some("running")
        };
        let needs_reading = |agent: &&Agent| {
            self.has_changed(agent) || hides_changes(agent) || self.unsettled.contains(&agent.id)
        };
        let mut agents: Vec<_> = listed.values().filter(needs_reading).cloned().collect();
        // An agent that was not idle may have added its last events just before it left the list.
        let may_have_acted =
            |agent: &&Agent| !only_running || agent.activity_state.as_deref() != Some("idle");
        let left = self
            .agents
            .values()
            .filter(may_have_acted)
            .map(|agent| &agent.id)
            .chain(&self.unsettled);
        let left: BTreeSet<_> = left
            .filter(|id| !listed.contains_key(*id))
            .cloned()
            .collect();
        agents.extend(left.into_iter().map(Agent::unlisted));

        agents
    }
}

/// Reads the agents whose activity has changed since the last poll. In a large project, it sees only those
/// that are running or have just stopped, and leaves the others to [`sweep_all`].
pub async fn poll(sweep: &mut Sweep<'_>, polled: &mut Polled) -> Result<(), Error> {
    let Some(mut reader) = Reader::new(sweep) else {
        return Ok(());
    };
    let only_running = sweep.limiter.has_many_agents() && !polled.lacks_state_filter;
    let mut cursor = Cursor::default();
    let mut listed = BTreeMap::new();
    loop {
        let filter = if only_running {
            &RUNNING[..]
        } else {
            &NOT_ARCHIVED
        };
        let agents = list(sweep, filter, &mut cursor).await;
        polled.lacks_state_filter |= only_running
            && matches!(
                agents,
                Err(Error::Api(
                    project::Error::Refused(_) | project::Error::Invalid(_)
                ))
            );
        listed.extend(agents?.into_iter().map(|agent| (agent.id.clone(), agent)));
        if !(only_running && cursor.has_more()) {
            break;
        }
    }

    if listed
        .values()
        .any(|agent| polled.has_changed(agent) && agent.active_at() >= Some(sweep.since))
    {
        sweep.limiter.on_activity();
    }
    let mut unsettled = BTreeSet::new();
    for agents in polled.to_read(&listed, only_running).chunks(100) {
        unsettled.extend(reader.read(sweep, agents).await?);
    }
    // An agent that keeps failing is left to the sweep, so that it does not cost a request every interval.
    let result = reader.finish();
    polled.unsettled = if result.is_ok() {
        unsettled
    } else {
        BTreeSet::new()
    };
    polled.agents = listed;
    result
}

async fn list(
    sweep: &mut Sweep<'_>,
    filter: &[(&str, &str)],
    cursor: &mut Cursor,
) -> Result<Vec<Agent>, Error> {
    let filter = sweep.settings.within_profile(filter);
    let page = sweep.api.list("agents", &filter, cursor).await?;
    Ok(page
        .data
        .iter()
        .filter_map(|item| Agent::parse(item))
        .collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listed(agents: &[(&str, &str)]) -> BTreeMap<String, Agent> {
        let agent = |&(id, state): &(&str, &str)| {
            (
                id.into(),
                Agent {
                    activity_state: Some(state.into()),
                    ..Agent::unlisted(id.into())
                },
            )
        };
        agents.iter().map(agent).collect()
    }

    #[test]
    fn polling_reads_only_the_agents_that_may_have_acted() {
        let polled = Polled {
            agents: listed(&[
                ("changed", "running"),
                ("left", "running"),
                ("left idle", "idle"),
                ("quiet", "idle"),
                ("silent", "running"),
                ("unsettled", "idle"),
            ]),
            unsettled: ["unsettled".into()].into(),
            ..Polled::default()
        };
        let now = listed(&[
            ("changed", "idle"),
            ("new", "idle"),
            ("quiet", "idle"),
            ("silent", "running"),
            ("unsettled", "idle"),
        ]);
        let to_read = |only_running| -> Vec<_> {
            polled
                .to_read(&now, only_running)
                .into_iter()
                .map(|agent| agent.id)
                .collect()
        };
        assert_eq!(
            to_read(true),
            ["changed", "new", "silent", "unsettled", "left"]
        );
        assert_eq!(
            to_read(false),
            ["changed", "new", "silent", "unsettled", "left", "left idle"]
        );
    }
}
