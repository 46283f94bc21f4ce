//! The page that lists the requests that this replica refused recently.

use askama::Template;
use axum::extract::State;

use super::error::PageResult;
use super::format;
use super::page::{Layout, OpsState, render};
use super::pager::{Pager, Position};
use super::params::Params;
use crate::ops::views::Rejection;

#[derive(Template)]
#[template(path = "rejections.html")]
struct RejectionsPage {
    layout: Layout,
    rejections: Vec<Rejection>,
    pager: Pager,
}

pub async fn list(
    State(ops): OpsState,
    layout: Layout,
    Params(position): Params<Position>,
) -> PageResult {
    let page = ops.rejections(&position.query()).await?;
    Ok(render(&RejectionsPage {
        layout,
        rejections: page.data,
        pager: position.pager("/rejections", page.next_cursor),
    }))
}
