//! The actions on the overview, which apply to a target or to the whole relay.

use axum::Extension;
use axum::extract::{Path, State};
use http::StatusCode;

use crate::alert;
use crate::dashboard::ui::error::PageResult;
use crate::dashboard::ui::form::Form;
use crate::dashboard::ui::format;
use crate::dashboard::ui::notice::Notice;
use crate::dashboard::ui::page::OpsState;
use crate::ops::access::Caller;
use crate::ops::views::Reloaded;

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

pub async fn reload(
    State(ops): OpsState,
    caller: Extension<Caller>,
    Form(submit, _): Form,
) -> PageResult {
    let run = async move {
        match ops.reload(&caller.name).await {
            Ok(reloaded) => Ok(report_reload(&reloaded)),
            Err(error) if error.status == StatusCode::BAD_REQUEST => {
                Ok(Notice::warning(format::sentence(&error.message)))
            }
            Err(error) => Err(error),
        }
    };
    submit.apply("/", run).await
}

fn report_reload(it: &Reloaded) -> Notice {
    let lists = [
        ("Added", &it.added),
        ("Changed", &it.changed),
        ("Removed", &it.removed),
        ("Only a restart applies", &it.needs_restart),
        ("Warning", &it.warnings),
    ];
    let mut text = "Reloaded the config.".to_owned();
    for (label, items) in lists.into_iter().filter(|(_, items)| !items.is_empty()) {
        text += &format!(" {label}: {}.", format::line(&items.join(", ")));
    }
    Notice {
        is_warning: !it.needs_restart.is_empty() || !it.warnings.is_empty(),
        ..Notice::done(text)
    }
}

pub async fn test_alerts(
    State(ops): OpsState,
    caller: Extension<Caller>,
    Form(submit, _): Form,
) -> PageResult {
    let run = async move {
        let tested = alert::send_test(&ops, &caller).await?;
        let sent = tested
            .sent
            .iter()
            .map(|name| format!("Sent a test alert to {name}."));
        let failed = tested.failed.iter().map(|(name, error)| {
            format!("The test alert to {name} failed: {}.", format::line(error))
        });
        let text = Vec::from_iter(sent.chain(failed)).join(" ");
        Ok(Notice {
            is_warning: !tested.failed.is_empty(),
            ..Notice::done(text)
        })
    };
    submit.apply("/#alerts", run).await
}
