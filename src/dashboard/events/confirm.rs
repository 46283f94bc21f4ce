//! Replays or cancels the dead letters that match a filter, after showing what that covers.
//!
//! The confirmation is a dry run of the action itself. Its form carries the range of events that the dry run
//! covered, and the time of the last death among them, so the action applies to nothing that died later.

use std::sync::Arc;

use askama::Template;
use axum::Extension;
use axum::extract::{Path, State};
use axum::response::{IntoResponse, Redirect};
use serde::Deserialize;

use super::filters::Filters;
use crate::dashboard::ui::error::PageResult;
use crate::dashboard::ui::form::Form;
use crate::dashboard::ui::format;
use crate::dashboard::ui::notice::Notice;
use crate::dashboard::ui::page::{Layout, OpsState, render};
use crate::ops::Ops;
use crate::ops::access::Caller;
use crate::ops::error::{Error, Result};
use crate::ops::queries::waits::Wait;
use crate::ops::requests::{EventQuery, Selection};
use crate::ops::views::{Matched, Status};
use crate::time::Timestamp;

#[derive(Clone, Copy, PartialEq)]
enum Action {
    Replay,
    Cancel,
}

impl Action {
    fn parse(name: &str) -> Result<Self> {
        match name {
            "replay" => Ok(Self::Replay),
            "cancel" => Ok(Self::Cancel),
            _ => Err(Error::not_found(
                "there is no such action: dead letters can be replayed or canceled",
            )),
        }
    }

    async fn apply(self, ops: &Ops, caller: &Caller, selection: &Selection) -> Result<Matched> {
        match self {
            Self::Replay => ops.replay(caller, selection).await,
            Self::Cancel => ops.cancel(caller, selection).await,
        }
    }
}

#[derive(Template)]
#[template(path = "confirm.html")]
struct ConfirmPage {
    layout: Layout,
    replaying: bool,
    preview: Matched,
    /// Why some of the targets would not be sent their deliveries at once.
    holds: Vec<String>,
    filters: Filters,
    /// The form's URL. Its time filters are absolute, so that they select the same events later.
    action: String,
}

fn select_dead(filters: &Filters) -> Result<Selection> {
    filters
        .unpaged()
        .without(&["limit"])
        .with("state", "dead")
        .parse()
}

fn holds(matched: &Matched, status: &Status, now: Timestamp) -> Vec<String> {
    let hold =
        |name: &Arc<str>| Some(Wait::of_target(status.targets.get(&**name))?.reason(name, now));
    matched.coverage.targets.keys().filter_map(hold).collect()
}

pub async fn show(
    State(ops): OpsState,
    caller: Extension<Caller>,
    layout: Layout,
    Path(name): Path<String>,
    filters: Filters,
) -> PageResult {
    let action = Action::parse(&name)?;
    let filters = filters.unpaged().without(&["state", "limit"]);
    let times = filters.parse::<EventQuery>()?.filter(layout.now)?;
    let mut pinned = filters.clone();
    for (name, time) in [("since", times.since), ("until", times.until)] {
        if let Some(time) = time {
            pinned = pinned.with(name, time);
        }
    }
    let dry_run = Selection {
        dry_run: true,
        ..select_dead(&pinned)?
    };
    let preview = action.apply(&ops, &caller, &dry_run).await?;
    Ok(render(&ConfirmPage {
        replaying: action == Action::Replay,
        holds: holds(&preview, &ops.status().await?, layout.now),
        action: pinned.link(&format!("/dead/{name}")),
        preview,
        filters,
        layout,
    }))
}

/// What the confirmation page showed.
#[derive(Deserialize)]
pub struct Confirmation {
    count: usize,
    deliveries: Option<usize>,
    #[serde(default)]
    canceled: usize,
    span: String,
    died_by: Option<i64>,
    #[serde(default)]
    new_id: bool,
}

pub async fn apply(
    State(ops): OpsState,
    caller: Extension<Caller>,
    Path(name): Path<String>,
    filters: Filters,
    Form(submit, shown): Form<Confirmation>,
) -> PageResult {
    let action = Action::parse(&name)?;
    let mut selection = Selection {
        cursor: Some(shown.span),
        died_by: shown.died_by.map(Timestamp::from_millis),
        new_id: shown.new_id,
        dry_run: true,
        ..select_dead(&filters)?
    };
    // A reload that changes a target's filters, or a clock that is set back, can still widen the selection.
    let now = action.apply(&ops, &caller, &selection).await?;
    if now.matched > shown.count
        || now.canceled > shown.canceled
        || shown.deliveries.is_some_and(|shown| now.deliveries > shown)
    {
        return Ok(Redirect::to(&filters.link(&format!("/dead/{name}"))).into_response());
    }
    selection.dry_run = false;
    let run = async move {
        let applied = action.apply(&ops, &caller, &selection).await?;
        let holds = holds(&applied, &ops.status().await?, ops.clock.timestamp());
        Ok(report(action, &applied, shown.count, &holds))
    };
    submit.apply(&filters.link("/dead"), run).await
}

fn report(action: Action, applied: &Matched, shown: usize, holds: &[String]) -> Notice {
    let events = format::counted(applied.matched, "event");
    let targets = Vec::from_iter(applied.coverage.targets.keys().map(|it| &**it)).join(", ");
    let mut notice = match action {
        _ if applied.matched + applied.canceled == 0 => {
            return Notice::warning(
                "Nothing was changed: those deliveries had been replayed or canceled since you saw them.",
            );
        }
        Action::Cancel => Notice::done(format!("Canceled {events} for {targets}.")),
        Action::Replay if applied.matched == 0 => Notice::done("The replay sent nothing."),
        Action::Replay if holds.is_empty() => {
            Notice::done(format!("Replayed {events} to {targets}."))
        }
        Action::Replay => Notice::warning(format!(
            "Queued {events} for {targets}. They are not all sent yet, because {}.",
            holds.join(", and ")
        )),
    };
    if applied.matched < shown {
        let rest = format::counted(shown - applied.matched, "event");
        notice.text +=
            &format!(" The other {rest} had been replayed or canceled since you saw them.");
    }
    notice.followed_by(applied.side_effects(false))
}
