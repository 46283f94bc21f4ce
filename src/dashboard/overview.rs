//! The home page: current problems, recent traffic, and the state of each target, each source and the store.

use std::sync::Arc;

use askama::Template;
use axum::Extension;
use axum::extract::{Path, State};

use super::button::Button;
use super::charts::{self, Chart};
use super::error::PageResult;
use super::form::Form;
use super::format;
use super::history::{History, Sample};
use super::notice::Notice;
use super::page::{Layout, OpsState, link, render};
use crate::ops::access::Caller;
use crate::ops::views::{Diagnostic, LaneState, Status, TargetStatus};

#[derive(Template)]
#[template(path = "overview.html")]
struct OverviewPage {
    layout: Layout,
    status: Status,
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
    let latest = Sample::of(&status, ops.clock.uptime());
    Ok(render(&OverviewPage {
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
    fn details_link(diagnostic: &Diagnostic) -> Option<String> {
        let target = diagnostic.target.as_deref().unwrap_or_default();
        let source = diagnostic.source.as_deref().unwrap_or_default();
        Some(match &*diagnostic.code {
            "requests_refused" => "/rejections".into(),
            "events_missing" => "/gaps".into(),
            "order_blocked" => format!("/events/{}", diagnostic.event.as_ref()?),
            "dead_events" => link("/dead", [("target", target)]),
            "target_failing" | "target_slow" | "target_down" | "target_removed" => {
                link("/events", [("state", "pending"), ("target", target)])
            }
            "events_unrouted" => link("/events", [("state", "unrouted"), ("source", source)]),
            _ => return None,
        })
    }
}

pub async fn pause(
    ops: OpsState,
    caller: Extension<Caller>,
    Path(target): Path<String>,
    form: Form,
) -> PageResult {
    let notice = Notice::done(format!(
        "Paused {target}. Its events are kept until you resume it."
    ));
    set_paused(ops, caller, target, form, true, notice).await
}

pub async fn resume(
    ops: OpsState,
    caller: Extension<Caller>,
    Path(target): Path<String>,
    form: Form,
) -> PageResult {
    let notice = Notice::done(format!("Resumed {target}."));
    set_paused(ops, caller, target, form, false, notice).await
}

async fn set_paused(
    State(ops): OpsState,
    caller: Extension<Caller>,
    target: String,
    Form(submit, _): Form,
    paused: bool,
    notice: Notice,
) -> PageResult {
    let back = format!("/#target-{target}");
    let run = async move {
        ops.set_paused(&caller, &target, paused)
            .await
            .map(|_| notice)
    };
    submit.apply(&back, run).await
}

pub async fn resume_ingest(
    State(ops): OpsState,
    caller: Extension<Caller>,
    Form(submit, _): Form,
) -> PageResult {
    let run = async move {
        ops.resume_ingest(&caller).await;
        Ok(Notice::done("This relay is no longer being drained."))
    };
    submit.apply("/", run).await
}
