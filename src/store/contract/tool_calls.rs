//! Tool calls: each starts at most as often as it may, and stays pending until its result is posted.

use super::support::{APP, Fixture, HOUR, event, named, names, replay};
use crate::model::{
    Attempt, EventId, GiveUp, Miss, Posted, RetryState, RunEnd, RunId, ToolResult, Transition,
};
use crate::omnara::webhook::{completed_key, ready_key};
use crate::store::{DeliveryAction, DeliveryId, Expiry, NewRun, StartedRun, Submitted};

super::on_both_backends!(
    a_call_starts_again_only_if_it_did_not_run_or_is_allowed_more_runs,
    a_call_with_two_deliveries_runs_for_only_one,
    a_run_is_abandoned_only_if_it_is_still_silent_and_a_late_answer_counts,
    an_answer_is_kept_until_it_is_posted_and_no_replay_runs_its_call_again,
    the_first_submitted_result_counts,
    a_refused_result_is_replaced_by_a_failure,
    a_result_that_failed_is_listed_after_the_new_ones,
    progress_keeps_an_accepted_call_from_being_overdue,
    an_unserved_call_is_forgotten_once_it_is_completed,
    expiry_counts_from_receipt_or_replay_and_spares_an_answered_call,
);

fn result(text: &'static str) -> ToolResult {
    ToolResult {
        body: text.into(),
        summary: text.into(),
    }
}

fn answered() -> RunEnd {
    RunEnd::Answered(result("answer"))
}

fn id(event: EventId) -> DeliveryId {
    DeliveryId {
        event,
        target: APP.into(),
    }
}

/// Adds a call whose id is its name.
async fn add_call(store: &Fixture, name: &str) -> EventId {
    let mut call = store.routed(event(name));
    call.keys.unique = Some(ready_key(name));
    store.outbox.insert(vec![call]).await.unwrap()[0].id
}

async fn start(
    store: &Fixture,
    event: EventId,
    call: &str,
    run: i64,
    allowed_runs: i64,
) -> Option<StartedRun> {
    let new = NewRun {
        delivery: id(event),
        id: RunId(run),
        call: call.into(),
        allowed_runs,
    };
    store.agents.start_run(new).await.unwrap()
}

async fn end(store: &Fixture, event: EventId, run: Option<StartedRun>, how: RunEnd) {
    store
        .agents
        .end_run(id(event), run.unwrap(), Some(Attempt::default()), how)
        .await
        .unwrap();
}

async fn run_call(store: &Fixture, name: &str, how: RunEnd) -> EventId {
    let event = add_call(store, name).await;
    end(store, event, start(store, event, name, 1, 1).await, how).await;
    event
}

async fn unposted(store: &Fixture) -> Vec<(EventId, Option<GiveUp>)> {
    let calls = store.agents.unposted_calls(APP.into(), 10).await.unwrap();
    calls
        .iter()
        .map(|call| (call.row.id.event, call.row.gave_up))
        .collect()
}

async fn post(store: &Fixture, event: EventId, gave_up: Option<GiveUp>, posted: Posted) {
    store
        .agents
        .record_post(id(event), gave_up, posted)
        .await
        .unwrap();
}

async fn stored_result(store: &Fixture, event: EventId) -> Option<bytes::Bytes> {
    store.agents.tool_result(event, APP.into()).await.unwrap()
}

async fn submit(store: &Fixture, name: &str, target: &str, text: &'static str) -> Submitted {
    store
        .agents
        .submit_result(ready_key(name), vec![target.into()], result(text))
        .await
        .unwrap()
}

async fn a_call_starts_again_only_if_it_did_not_run_or_is_allowed_more_runs(store: Fixture) {
    let call = add_call(&store, "call").await;
    let first = start(&store, call, "call", 1, 2).await;
    assert_eq!(
        start(&store, call, "call", 1, 2).await,
        first,
        "a start can be repeated"
    );
    assert_eq!(start(&store, call, "call", 2, 2).await, None);
    assert!(store.due().await.is_empty());
    for _ in 0..2 {
        end(&store, call, first, RunEnd::NotRun).await;
    }
    for (run, is_last) in [(3, false), (4, true)] {
        assert_eq!(names(&store.due().await), ["call"]);
        let started = start(&store, call, "call", run, 2).await;
        assert_eq!(started.unwrap().is_last, is_last);
        end(&store, call, started, RunEnd::NoResult(GiveUp::TimedOut)).await;
    }
    assert_eq!(unposted(&store).await, [(call, Some(GiveUp::TimedOut))]);

    // The tool stops being idempotent between two runs.
    let other = add_call(&store, "other").await;
    end(
        &store,
        other,
        start(&store, other, "other", 5, 2).await,
        RunEnd::NoResult(GiveUp::TimedOut),
    )
    .await;
    assert_eq!(start(&store, other, "other", 6, 1).await, None);
    assert_eq!(unposted(&store).await[1], (other, Some(GiveUp::NoAnswer)));
}

async fn a_call_with_two_deliveries_runs_for_only_one(store: Fixture) {
    let (first, second) = (
        add_call(&store, "first").await,
        add_call(&store, "second").await,
    );
    end(
        &store,
        first,
        start(&store, first, "call", 1, 1).await,
        RunEnd::NotRun,
    )
    .await;
    assert!(start(&store, second, "call", 2, 1).await.is_some());
    assert_eq!(start(&store, first, "call", 3, 1).await, None);
    assert_eq!(store.counts().await, [1, 1, 0, 0]);
}

async fn a_run_is_abandoned_only_if_it_is_still_silent_and_a_late_answer_counts(store: Fixture) {
    let call = add_call(&store, "call").await;
    let run = start(&store, call, "call", 1, 1).await;
    let read = async || store.agents.started_runs(APP.into()).await.unwrap()[0].1;
    let before_renewal = read().await;
    store.clock.advance(HOUR);
    store.agents.renew_run(id(call), RunId(1)).await.unwrap();
    store
        .agents
        .abandon_run(id(call), before_renewal)
        .await
        .unwrap();
    assert_eq!(unposted(&store).await, []);
    store
        .agents
        .abandon_run(id(call), read().await)
        .await
        .unwrap();
    assert_eq!(unposted(&store).await, [(call, Some(GiveUp::Interrupted))]);

    end(&store, call, run, answered()).await;
    assert_eq!(unposted(&store).await, [(call, None)]);
    // The failure was already on its way, so that is what the agent has.
    post(&store, call, Some(GiveUp::Interrupted), Posted::Taken).await;
    assert_eq!(store.counts().await, [0, 0, 1, 0]);
}

async fn an_answer_is_kept_until_it_is_posted_and_no_replay_runs_its_call_again(store: Fixture) {
    let call = run_call(&store, "call", answered()).await;
    for action in [replay(), DeliveryAction::Cancel, replay()] {
        store.act(action, named(&["call"])).await;
        assert!(store.due().await.is_empty());
    }
    assert_eq!(unposted(&store).await, [(call, None)]);
    assert_eq!(stored_result(&store, call).await.unwrap(), "answer");
    assert_eq!(store.counts().await, [1, 0, 0, 0]);

    post(&store, call, None, Posted::Taken).await;
    assert_eq!(store.counts().await, [0, 1, 0, 0]);
    assert_eq!(unposted(&store).await, []);
    assert_eq!(stored_result(&store, call).await, None);
    let (_, record) = store.agents.result_records(call).await.unwrap().remove(0);
    assert!(record.posted_at.is_some() && record.summary.unwrap() == "answer");
    store.act(replay(), named(&["call"])).await;
    assert_eq!(store.counts().await, [0, 1, 0, 0]);
}

async fn the_first_submitted_result_counts(store: Fixture) {
    let call = run_call(&store, "call", RunEnd::Accepted).await;
    let skipped = add_call(&store, "skipped").await;
    store
        .agents
        .skip_call(id(skipped), Attempt::default(), None)
        .await
        .unwrap();
    assert!(store.due().await.is_empty() && unposted(&store).await.is_empty());
    for (name, target, text, expected) in [
        ("other", APP, "x", Submitted::UnknownCall),
        ("call", "another target", "x", Submitted::UnknownCall),
        ("skipped", APP, "x", Submitted::TooLate),
        ("call", APP, "first", Submitted::Stored),
        ("call", APP, "second", Submitted::Duplicate),
    ] {
        assert_eq!(
            submit(&store, name, target, text).await,
            expected,
            "{name} {text}"
        );
    }
    assert_eq!(stored_result(&store, call).await.unwrap(), "first");
}

async fn a_refused_result_is_replaced_by_a_failure(store: Fixture) {
    let call = run_call(&store, "call", answered()).await;
    post(&store, call, None, Posted::Refused("too large".into())).await;
    let cause = Some(GiveUp::ResultRefused);
    assert_eq!(unposted(&store).await, [(call, cause)]);
    post(&store, call, cause, Posted::Taken).await;
    assert_eq!(store.counts().await, [0, 0, 1, 0]);
    let (_, record) = store.agents.result_records(call).await.unwrap().remove(0);
    assert_eq!(record.note.unwrap(), "too large");
}

async fn a_result_that_failed_is_listed_after_the_new_ones(store: Fixture) {
    let failed = run_call(&store, "failed", answered()).await;
    let retry = Transition::Retry(RetryState {
        retry_at: Some(store.clock.timestamp()),
        ..RetryState::default()
    });
    store
        .agents
        .record_failed_post(id(failed), retry)
        .await
        .unwrap();
    let new = run_call(&store, "new", answered()).await;
    assert_eq!(unposted(&store).await, [(new, None), (failed, None)]);
    assert!(store.due().await.is_empty());

    store
        .agents
        .record_failed_post(id(failed), Transition::Dead(GiveUp::FailedTooLong))
        .await
        .unwrap();
    assert_eq!(store.counts().await, [1, 0, 1, 0]);
    store.act(replay(), named(&["failed"])).await;
    assert_eq!(unposted(&store).await, [(failed, None), (new, None)]);
    assert_eq!(stored_result(&store, failed).await.unwrap(), "answer");
}

async fn progress_keeps_an_accepted_call_from_being_overdue(store: Fixture) {
    for name in ["silent", "reporting"] {
        run_call(&store, name, RunEnd::Accepted).await;
    }
    let cutoff = store.clock.timestamp();
    let overdue = async || {
        store
            .agents
            .overdue_calls(APP.into(), cutoff)
            .await
            .unwrap()
            .unwrap()
            .count
    };
    assert_eq!(overdue().await, 2);
    store.clock.advance(HOUR);
    let report = async |name| {
        store
            .agents
            .submit_progress(ready_key(name), vec![APP.into()], None)
            .await
            .unwrap()
    };
    assert_eq!(report("reporting").await, Submitted::Stored);
    assert_eq!(overdue().await, 1);
    let expired = store
        .outbox
        .expire(
            &store.lane(),
            Expiry {
                cutoff,
                reports_failures: true,
            },
        )
        .await
        .unwrap();
    assert_eq!(
        (expired.count, report("silent").await),
        (1, Submitted::TooLate)
    );
}

async fn an_unserved_call_is_forgotten_once_it_is_completed(store: Fixture) {
    let update = |name: &str, is_ready: bool| {
        let mut new = store.routed(event(&format!("{name} {is_ready}")));
        new.unserved_tool = is_ready.then(|| name.into());
        *if is_ready {
            &mut new.keys.superseded_by
        } else {
            &mut new.keys.also
        } = Some(completed_key(name));
        new
    };
    for (name, is_ready) in [
        ("late", false),
        ("late", true),
        ("done", true),
        ("done", false),
        ("waiting", true),
    ] {
        store
            .outbox
            .insert(vec![update(name, is_ready)])
            .await
            .unwrap();
    }
    let now = store.clock.timestamp();
    let missed = store
        .agents
        .missed_calls(Miss::Unserved, [now - HOUR, now + HOUR])
        .await
        .unwrap();
    assert_eq!(
        missed.iter().map(|call| &*call.tool).collect::<Vec<_>>(),
        ["waiting"]
    );
}

async fn expiry_counts_from_receipt_or_replay_and_spares_an_answered_call(store: Fixture) {
    let answered = run_call(&store, "answered", answered()).await;
    let accepted = run_call(&store, "accepted", RunEnd::Accepted).await;
    add_call(&store, "replayed").await;
    let cutoff = store.clock.timestamp();
    store.clock.advance(HOUR);
    store.act(replay(), named(&["replayed"])).await;
    add_call(&store, "young").await;

    let expiry = Expiry {
        cutoff,
        reports_failures: true,
    };
    let expired = store.outbox.expire(&store.lane(), expiry).await.unwrap();
    assert_eq!(
        (expired.count, expired.oldest_left),
        (1, Some(cutoff + HOUR))
    );
    assert_eq!(
        unposted(&store).await,
        [(answered, None), (accepted, Some(GiveUp::MaxAge))]
    );
    assert_eq!(names(&store.due().await), ["replayed", "young"]);

    let expiry = Expiry {
        cutoff: cutoff + HOUR,
        reports_failures: false,
    };
    store.outbox.expire(&store.lane(), expiry).await.unwrap();
    assert_eq!(store.counts().await, [2, 0, 2, 0]);
}
