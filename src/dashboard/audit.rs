//! The page that lists who did what.

use askama::Template;
use axum::extract::State;
use serde_json::Value;

use super::ui::error::PageResult;
use super::ui::format;
use super::ui::page::{Layout, OpsState, render};
use super::ui::pager::{Pager, Position};
use super::ui::params::Params;
use crate::ops::views::AuditEntry;

#[derive(Template)]
#[template(path = "audit.html")]
struct AuditPage {
    layout: Layout,
    entries: Vec<AuditEntry>,
    pager: Pager,
}

/// A value of a filter, without the quotes and brackets of JSON.
fn plain(value: &Value) -> String {
    match value {
        Value::String(text) => format::line(text),
        Value::Array(items) => items.iter().map(plain).collect::<Vec<_>>().join(", "),
        other => other.to_string(),
    }
}

pub async fn list(
    State(ops): OpsState,
    layout: Layout,
    Params(position): Params<Position>,
) -> PageResult {
    let page = ops.audit(&position.query()).await?;
    Ok(render(&AuditPage {
        layout,
        entries: page.data,
        pager: position.pager("/audit", page.next_cursor),
    }))
}
