//! The actions on the overview, which apply to a target or to the whole relay.

use axum::Extension;
use axum::extract::{Path, State};

use crate::dashboard::ui::error::PageResult;
use crate::dashboard::ui::form::Form;
use crate::dashboard::ui::notice::Notice;
use crate::dashboard::ui::page::OpsState;
use crate::ops::access::Caller;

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
