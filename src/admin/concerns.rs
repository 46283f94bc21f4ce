//! What an operator should know first, in plain words. `status` and the dashboard both lead with it.

use super::views::{LaneState, Rejection, SourceStatus, Status, TargetStatus};
use crate::clock::{Millis, parse_rfc3339, spoken};
use crate::event::text::counted;

/// A refusal older than this is history.
const LATELY: Millis = 600_000;
/// A backlog younger than this, with no failure behind it, is just traffic.
const SLOW_SECONDS: f64 = 60.0;

pub struct Concern {
    pub what: String,
    /// The arguments of the `hookhold` command that mends it, or tells more.
    pub command: Option<String>,
}

fn concern(what: String, command: impl Into<Option<String>>) -> Concern {
    Concern { what, command: command.into() }
}

impl Status {
    /// The gravest first.
    pub fn concerns(&self, rejections: &[Rejection], now: Millis) -> Vec<Concern> {
        let mut all = Vec::new();
        if let Some(problem) = &self.problem {
            all.push(concern(format!("Not accepting events: {problem}"), None));
        } else if self.store.nearly_full {
            all.push(concern("The store is nearly full. When it is, every source is refused".into(), None));
        }
        let recent = |it: &&Rejection| parse_rfc3339(&it.at).is_some_and(|at| now - at < LATELY);
        if let Some(it) = rejections
            .iter()
            .take_while(recent)
            .find(|it| it.source.is_some() && it.status != 405 && it.status < 500)
        {
            let what = format!("Requests to {} are being refused: {}", it.path, it.hint);
            all.push(concern(what, "rejections".to_owned()));
        }
        all.extend(self.targets.iter().flat_map(|(name, target)| target.concerns(name, now)));
        all.extend(self.sources.iter().flat_map(|(name, source)| source.concerns(name)));
        all
    }
}

impl TargetStatus {
    fn concerns(&self, name: &str, now: Millis) -> Vec<Concern> {
        let (waiting, error) =
            (counted(self.pending, "event"), self.last_error.as_deref().unwrap_or("no error was recorded"));
        let failed_at = self.last_error_at.as_deref().and_then(parse_rfc3339);
        let failing = failed_at.is_some_and(|at| (now - at) as f64 / 1000.0 <= self.oldest_pending_seconds);
        let list = |state| format!("events --state {state} --target {name}");
        let mut all = Vec::from_iter(match self.state {
            LaneState::Paused if self.configured => {
                Some(concern(format!("{name} is paused, with {waiting} waiting"), format!("resume {name}")))
            }
            _ if self.pending == 0 => None,
            _ if !self.configured => Some(concern(
                format!("{name} has left the config with {waiting} waiting: put it back, or cancel them"),
                list("pending"),
            )),
            LaneState::Holding => {
                Some(concern(format!("{name} is down, with {waiting} held until it is back: {error}"), None))
            }
            _ if failing => Some(concern(
                format!("{name} has {waiting} waiting, and is failing some: {error}"),
                list("pending"),
            )),
            _ if self.oldest_pending_seconds > SLOW_SECONDS => Some(concern(
                format!(
                    "{name} is {} behind, with {waiting} waiting",
                    spoken(self.oldest_pending_seconds as i64)
                ),
                None,
            )),
            _ => None,
        });
        for it in &self.blockers {
            let (agent, error) =
                (it.agent.as_deref().unwrap_or_default(), it.error.as_deref().unwrap_or("it failed"));
            let what = format!(
                "Agent {agent} is blocked at {name} by event {} (sequence {}): {error}",
                it.id,
                it.sequence.unwrap_or(0)
            );
            all.push(concern(what, format!("show {}", it.id)));
        }
        if self.dead > 0 {
            let command =
                if self.configured { format!("replay --state dead --target {name}") } else { list("dead") };
            all.push(concern(format!("{name} gave up on {}", counted(self.dead, "event")), command));
        }
        all
    }
}

impl SourceStatus {
    fn concerns(&self, name: &str) -> Vec<Concern> {
        let failure = self.backfill.as_ref().and_then(|sweep| sweep.error.as_ref());
        let failure = failure
            .map(|error| concern(format!("Backfill of {name} is failing: {error}"), "backfill".to_owned()));
        let missing = self.missing.filter(|&missing| missing > 0);
        let missing = missing.map(|missing| {
            concern(
                format!("Timelines of {name} are missing {}", counted(missing, "event")),
                "gaps".to_owned(),
            )
        });
        failure.into_iter().chain(missing).collect()
    }
}
