//! The home page: current problems, recent traffic, and the state of each target, each source and the store.

use std::sync::Arc;

use askama::Template;
use axum::extract::{Path, State};

use super::button::Button;
use super::charts::{self, Chart};
use super::error::PageResult;
use super::form::Form;
use super::format;
use super::history::{History, Sample};
use super::notice::Notice;
use super::page::{Layout, OpsState, link, render};
use crate::ops::diagnostics::{Condition, Remedy};
use crate::ops::requests::PageQuery;
use crate::ops::views::{LaneState, Status, TargetStatus};

#[derive(Template)]
#[template(path = "overview.html")]
struct OverviewPage {
    layout: Layout,
    status: Status,
    conditions: Vec<Condition>,
    charts: [Chart; 3],
    ever_accepted: bool,
    ingest_url: String,
}

pub async fn show(
    State(ops): OpsState,
    layout: Layout,
    history: Arc<History>,
    ingest_url: String,
) -> PageResult {
    let status = ops.status().await?;
    let rejections = ops
        .rejections(&PageQuery {
            limit: Some(1000),
            cursor: None,
        })?
        .data;
    let latest = Sample::of(&status, ops.clock.uptime());
    Ok(render(&OverviewPage {
        conditions: status.conditions(&rejections, layout.now),
        charts: charts::draw_all(history.samples(), latest),
        ever_accepted: status.sources.values().any(|source| source.accepted > 0),
        ingest_url,
        layout,
        status,
    }))
}

impl OverviewPage {
    fn pause_or_resume(name: &str, target: &TargetStatus) -> Button {
        match target.state {
            LaneState::Paused => {
                Button::new("Resume", name, format!("/targets/{name}/resume")).primary_if(true)
            }
            _ => Button::new("Pause", name, format!("/targets/{name}/pause")),
        }
    }

    fn resume_ingest() -> Button {
        Button::new("Accept events again", "", "/ingest/resume".into()).primary_if(true)
    }

    /// The page that shows the details of a condition, if there is one.
    fn details_link(condition: &Condition) -> Option<String> {
        Some(match condition.remedy.as_ref()? {
            Remedy::Rejections => "/rejections".into(),
            Remedy::Gaps => "/gaps".into(),
            Remedy::Show { event } => format!("/events/{event}"),
            Remedy::ReplayDead { target }
            | Remedy::List {
                state: "dead",
                target,
            } => link("/dead", [("target", target)]),
            Remedy::List { state, target } => {
                link("/events", [("state", *state), ("target", target)])
            }
            Remedy::ListUnrouted { source } => {
                link("/events", [("state", "unrouted"), ("source", source)])
            }
            Remedy::Backfill | Remedy::Resume { .. } => return None,
        })
    }
}

pub async fn pause(ops: OpsState, Path(target): Path<String>, form: Form) -> PageResult {
    let notice = Notice::done(format!(
        "Paused {target}. Its events are kept until you resume it."
    ));
    set_paused(ops, target, form, true, notice).await
}

pub async fn resume(ops: OpsState, Path(target): Path<String>, form: Form) -> PageResult {
    let notice = Notice::done(format!("Resumed {target}."));
    set_paused(ops, target, form, false, notice).await
}

async fn set_paused(
    State(ops): OpsState,
    target: String,
    Form(submit, _): Form,
    paused: bool,
    notice: Notice,
) -> PageResult {
    let back = format!("/#target-{target}");
    let run = async move { ops.set_paused(&target, paused).await.map(|_| notice) };
    submit.apply(&back, run).await
}

pub async fn resume_ingest(State(ops): OpsState, Form(submit, _): Form) -> PageResult {
    let run = async move {
        ops.ingest.reopen();
        Ok(Notice::done("This relay is no longer being drained."))
    };
    submit.apply("/", run).await
}
