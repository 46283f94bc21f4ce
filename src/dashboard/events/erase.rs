//! Erases the content of one event, after asking.

use askama::Template;
use axum::Extension;
use axum::extract::{Path, State};

use crate::dashboard::ui::error::PageResult;
use crate::dashboard::ui::form::Form;
use crate::dashboard::ui::format;
use crate::dashboard::ui::notice::Notice;
use crate::dashboard::ui::page::{Layout, OpsState, render};
use crate::ops::access::Caller;
use crate::ops::actions::Bulk;
use crate::ops::requests::Selection;
use crate::ops::views::Event;

#[derive(Template)]
#[template(path = "erase.html")]
struct ErasePage {
    layout: Layout,
    event: Event,
}

pub async fn confirm(State(ops): OpsState, layout: Layout, Path(id): Path<String>) -> PageResult {
    Ok(render(&ErasePage {
        layout,
        event: ops.event(&id).await?,
    }))
}

pub async fn apply(
    State(ops): OpsState,
    caller: Extension<Caller>,
    Path(id): Path<String>,
    Form(submit, _): Form,
) -> PageResult {
    let id = ops.event(&id).await?.id;
    let back = format!("/events/{id}");
    let selection = Selection {
        ids: Some(vec![id]),
        ..Selection::default()
    };
    let run = async move {
        let erased = ops.bulk(&caller, Bulk::Erase, &selection).await?;
        Ok(match erased.warning {
            Some(warning) => Notice::warning(format::sentence(&warning)),
            None if erased.matched == 0 => {
                Notice::warning("Nothing was changed: the event had been erased already.")
            }
            None => {
                Notice::done("Erased the event's content.").followed_by(erased.side_effects(false))
            }
        })
    };
    submit.apply(&back, run).await
}
