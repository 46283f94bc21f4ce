//! The first page: what is wrong, what is flowing, and the state of each part.

use askama::Template;
use axum::extract::{Path, State};
use axum::response::{IntoResponse, Redirect};

use super::charts::Chart;
use super::page::{Answer, Frame, Shared, link, render};
use super::words;
use crate::admin::concerns::Concern;
use crate::admin::requests::PageQuery;
use crate::admin::views::Status;

#[derive(Template)]
#[template(path = "overview.html")]
struct Overview {
    frame: Frame,
    status: Status,
    /// Each with the page that tells more.
    concerns: Vec<(Concern, Option<String>)>,
    charts: [Chart; 3],
    ever_accepted: bool,
}

pub async fn show(State(admin): Shared) -> Answer {
    let (frame, status) = (Frame::new(&admin, "/"), admin.status().await?);
    let rejections = admin.rejections(&PageQuery { limit: Some(1000), cursor: None })?.data;
    let concerns = status.concerns(&rejections, frame.now).into_iter().map(|concern| {
        let page = concern.command.as_deref().and_then(page_for);
        (concern, page)
    });
    let pending = status.targets.values().map(|target| target.pending).sum();
    Ok(render(&Overview {
        concerns: concerns.collect(),
        charts: admin.dashboard.charts(admin.clock.uptime(), pending),
        ever_accepted: status.sources.values().any(|source| source.accepted > 0),
        frame,
        status,
    }))
}

/// The page that does what a command does.
fn page_for(command: &str) -> Option<String> {
    match Vec::from_iter(command.split(' '))[..] {
        [page @ ("rejections" | "gaps")] => Some(format!("/{page}")),
        ["show", id] => Some(format!("/events/{id}")),
        [_, "--state", "dead", "--target", target] => Some(link("/dead", [("target", target)])),
        [_, "--state", state, "--target", target] => {
            Some(link("/events", [("state", state), ("target", target)]))
        }
        _ => None,
    }
}

pub async fn pause(State(admin): Shared, Path(target): Path<String>) -> Answer {
    admin.set_paused(&target, true).await?;
    Ok(Redirect::to("/").into_response())
}

pub async fn resume(State(admin): Shared, Path(target): Path<String>) -> Answer {
    admin.set_paused(&target, false).await?;
    Ok(Redirect::to("/").into_response())
}

pub async fn resume_ingest(State(admin): Shared) -> Redirect {
    admin.ingest.reopen();
    Redirect::to("/")
}
