//! The conditions of tool calls that nobody is known to be working on.

use std::collections::BTreeSet;
use std::time::Duration;

use super::condition::Condition;
use crate::model::Miss;
use crate::ops::views::DiagnosticCode;
use crate::store::{MissedCall, Overdue};
use crate::text::counted;
use crate::time::Timestamp;

const TOOLS_NAMED: usize = 5;

/// The times between which a miss is reported. Another worker that serves the tool has a moment to complete the call.
pub fn reported_between(cause: Miss, now: Timestamp) -> [Timestamp; 2] {
    match cause {
        Miss::Unserved => [
            now - Duration::from_secs(86_400),
            now - Duration::from_secs(2),
        ],
        Miss::CompletedEarly => [now - Duration::from_secs(3600), now],
    }
}

/// `calls` are newest first.
pub fn of_missed_calls(cause: Miss, calls: &[MissedCall]) -> Option<Condition> {
    let (newest, oldest) = calls.first().zip(calls.last())?;
    let tools: BTreeSet<_> = calls.iter().map(|call| call.tool.as_str()).collect();
    let tools = tools
        .into_iter()
        .take(TOOLS_NAMED)
        .collect::<Vec<_>>()
        .join(", ");
    let (count, event) = (counted(calls.len(), "call"), &newest.event);
    let condition = match cause {
        Miss::Unserved => Condition::warning(
            DiagnosticCode::ToolUnserved,
            format!("Agents are waiting for {count} of a tool that no target serves"),
            format!(
                "Add the tool to a target's `tools`, check its `when`, and run `hookhold replay {event} --to TARGET` for each call."
            ),
        ),
        Miss::CompletedEarly => Condition::warning(
            DiagnosticCode::ToolNotRun,
            format!("Omnara completed {count} before the relay could run the tool"),
            format!(
                "Check the tool's `timeout_seconds` in Omnara, and whether the work must still be done. `hookhold show {event}` has the newest."
            ),
        ),
    };
    Some(
        condition
            .because(&tools)
            .with_event(event)
            .since(oldest.missed_at),
    )
}

pub fn of_overdue_calls(target: &str, overdue: &Overdue, now: Timestamp) -> Condition {
    let event = &overdue.longest_silent;
    let summary = format!(
        "{target} has {} overdue. The app accepted {event}, and was last heard from {}",
        counted(overdue.count, "tool call"),
        overdue.heard_at.relative_to(now)
    );
    let remedy = format!(
        "If the app has lost the job, `hookhold cancel {event} --target {target}` tells the agent. Have a slow tool report its progress."
    );
    Condition::warning(DiagnosticCode::ToolCallsOverdue, summary, remedy)
        .about_target(target)
        .with_event(event)
}
