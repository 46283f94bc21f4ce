//! What a lane does: fetch, complete, the passes over its backlog, and its lease.

use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::support::{APP, DEAD, Fixture, HOUR, SOURCE, UNLIMITED, event, named, names, replay};
use crate::model::{EarlyRetry, Event, EventId, RetryState, State, Tenant, Transition};
use crate::store::{
    CompletionBatch, DeliveryAction, FetchMode, FetchRequest, GroupBy, LaneLease, LaneTask, Limit,
    Probe, SavedLane, StatsFilter,
};

super::on_both_backends!(
    a_fetch_takes_urgent_deliveries_first_and_alternates_new_ones_with_retries,
    a_fetch_keeps_to_its_limits_and_skips_what_the_lane_holds,
    a_probe_ignores_backoff_but_not_retry_after,
    a_paused_target_has_nothing_to_fetch,
    a_batch_of_completions_changes_only_its_own_deliveries,
    a_completion_is_applied_once_and_the_first_and_latest_attempts_are_kept,
    a_request_that_ends_after_a_cancel_or_a_replay_is_still_recorded,
    an_early_retry_covers_the_failures_before_the_recovery,
    rescheduling_moves_retries_back_with_the_clock,
    a_lane_saves_its_state_under_its_lease,
    a_result_is_counted_under_its_events_names_with_or_without_its_labels,
);

async fn a_fetch_takes_urgent_deliveries_first_and_alternates_new_ones_with_retries(
    store: Fixture,
) {
    store.add(["retry1", "retry2"].map(event)).await;
    store.finish(&store.due().await, store.retry_in(HOUR)).await;
    store
        .add([
            event("new1"),
            event("new2"),
            event("new3"),
            Event {
                urgent: true,
                ..event("urgent")
            },
        ])
        .await;
    let fetched = store
        .fetch(FetchMode::Due {
            urgent: UNLIMITED,
            other: UNLIMITED,
        })
        .await;
    assert_eq!(
        names(&fetched.deliveries),
        ["urgent", "new1", "new2", "new3"]
    );
    assert_eq!(
        (fetched.next_due, fetched.more),
        (Some(store.clock.timestamp() + HOUR), false)
    );
    store.clock.advance(HOUR);
    assert_eq!(
        names(&store.due().await),
        ["urgent", "new1", "retry1", "new2", "retry2", "new3"]
    );
}

async fn a_fetch_keeps_to_its_limits_and_skips_what_the_lane_holds(store: Fixture) {
    let stored = store
        .add([
            event("a"),
            event("b"),
            event("c"),
            event("d"),
            Event {
                urgent: true,
                ..event("u")
            },
        ])
        .await;
    let none = Limit { count: 0, bytes: 0 };
    for other in [
        Limit {
            count: 2,
            bytes: 1000,
        },
        Limit {
            count: 9,
            bytes: 11,
        },
    ] {
        let request = FetchRequest {
            mode: FetchMode::Due {
                urgent: none,
                other,
            },
            in_lane: [stored[0].id].into(),
            revision: 0,
            expects_urgent: false,
        };
        let fetched = store
            .outbox
            .fetch_due(APP.into(), request, &Default::default())
            .await
            .unwrap();
        assert_eq!(
            (
                names(&fetched.deliveries),
                fetched.more,
                fetched.more_urgent
            ),
            (vec!["b", "c"], true, true)
        );
    }
}

async fn a_probe_ignores_backoff_but_not_retry_after(store: Fixture) {
    assert!(!store.fetch(FetchMode::Peek).await.more);
    let stored = store
        .add(["asked", "failed", "old", "new"].map(event))
        .await;
    let due = store.due().await;
    let until = store.clock.timestamp() + HOUR;
    store
        .finish(
            &due[..1],
            Transition::Retry(RetryState {
                retry_at: Some(until),
                not_before: Some(until),
                ..RetryState::default()
            }),
        )
        .await;
    store.finish(&due[1..2], store.retry_in(HOUR)).await;
    let peeked = store.fetch(FetchMode::Peek).await;
    assert!(peeked.more && peeked.deliveries.is_empty());
    let last = stored[3].id;
    for (probe, expected) in [
        (Probe::First, "old"),
        (Probe::Untried(last), "new"),
        (Probe::After(last), "failed"),
    ] {
        assert_eq!(
            names(&store.fetch(FetchMode::Probe(probe)).await.deliveries),
            [expected],
            "{probe:?}"
        );
    }
}

async fn a_batch_of_completions_changes_only_its_own_deliveries(mut store: Fixture) {
    let to_both = |n: usize| {
        let mut new = store.routed(Event {
            urgent: n.is_multiple_of(3),
            ..event(&n.to_string())
        });
        let mut second = new.destinations[0].clone();
        second.target = "second".into();
        new.destinations.push(second);
        new
    };
    store
        .outbox
        .insert((0..43).map(to_both).collect())
        .await
        .unwrap();
    let is_left = |id: &str| ["0", "5", "7", "8", "42"].contains(&id);
    let mut finished = store.due().await;
    finished.retain(|delivery| !is_left(delivery.webhook_id()));
    store.finish(&finished, Transition::Delivered).await;
    for n in 0..43_usize {
        let row = store.row(&n.to_string()).await;
        let expected = (is_left(&n.to_string()), n.is_multiple_of(3));
        assert_eq!((row.state.is_pending(), row.urgent), expected, "{n}");
    }
    assert_eq!(store.counts().await, [5, 38, 0, 0]);
    store.route.target = "second".into();
    assert_eq!(store.counts().await, [43, 0, 0, 0]);
}

async fn a_paused_target_has_nothing_to_fetch(store: Fixture) {
    store.add([event("a")]).await;
    store.admin.set_paused(APP.into(), true).await.unwrap();
    assert!(
        store.due().await.is_empty() && store.fetch(FetchMode::Control).await.lane.control.paused
    );
    store.admin.set_paused(APP.into(), false).await.unwrap();
    assert_eq!(
        store
            .fetch(FetchMode::Control)
            .await
            .lane
            .control
            .retry_requests,
        1
    );
    assert_eq!(store.drain().await, ["a"]);
}

async fn a_completion_is_applied_once_and_the_first_and_latest_attempts_are_kept(store: Fixture) {
    store.add(["good", "bad"].map(event)).await;
    let first = store.due().await;
    for _ in 0..2 {
        store.finish(&first[..1], Transition::Delivered).await;
    }
    for _ in 0..24 {
        store
            .finish(&store.due().await, Transition::Unchanged)
            .await;
    }
    store.finish(&store.due().await, DEAD).await;
    assert_eq!(store.attempts("good").await, [(1, Some(200))]);
    assert_eq!(
        store.attempts("bad").await,
        [1].into_iter()
            .chain(7..=25)
            .map(|number| (number, Some(500)))
            .collect::<Vec<_>>()
    );
    assert_eq!(store.counts().await, [0, 1, 1, 0]);
    assert_eq!(
        store.admin.overview().await.unwrap().targets[APP].delivered_total,
        1
    );
}

async fn a_request_that_ends_after_a_cancel_or_a_replay_is_still_recorded(store: Fixture) {
    let stored = store
        .add(["succeeds", "fails", "replayed"].map(event))
        .await;
    let sent = store.due().await;
    store.act(DeliveryAction::Cancel, Default::default()).await;
    store.act(replay(), named(&["replayed"])).await;
    let request = FetchRequest {
        mode: FetchMode::Control,
        in_lane: [stored[0].id, stored[2].id].into(),
        revision: 0,
        expects_urgent: false,
    };
    assert_eq!(
        store
            .outbox
            .fetch_due(APP.into(), request, &Default::default())
            .await
            .unwrap()
            .canceled,
        [stored[0].id]
    );

    store
        .finish(&[sent[0].clone(), sent[2].clone()], Transition::Delivered)
        .await;
    store.finish(&sent[1..2], store.retry_in(HOUR)).await;
    for (id, state, status) in [
        ("succeeds", State::Delivered, 200),
        ("fails", State::Canceled, 500),
        ("replayed", State::Pending, 200),
    ] {
        assert_eq!(
            (store.row(id).await.state.group(), store.attempts(id).await),
            (state, vec![(1, Some(status))]),
            "{id}"
        );
    }
    assert_eq!(store.counts().await, [1, 1, 0, 1]);
}

async fn an_early_retry_covers_the_failures_before_the_recovery(store: Fixture) {
    store.add((0..700).map(|n| event(&n.to_string()))).await;
    let sent = store.due().await;
    store.finish(&sent[1..], store.retry_in(HOUR)).await;
    let recovered_at = store.clock.timestamp();
    store.clock.advance(Duration::from_secs(1));
    store.finish(&sent[..1], store.retry_in(HOUR)).await;
    store.run_task(LaneTask::RetryEarly { recovered_at }).await;
    let due = store.due().await;
    assert_eq!(names(&due), names(&sent[1..]));
    assert!(
        due.iter()
            .all(|delivery| delivery.backoff.early_retry == EarlyRetry::Scheduled)
    );
}

async fn rescheduling_moves_retries_back_with_the_clock(store: Fixture) {
    let minute = Duration::from_secs(60);
    store.add([event("a")]).await;
    store
        .finish(&store.due().await, store.retry_in(minute))
        .await;
    store.clock.advance(minute / 2);
    store.clock.set_back(HOUR);
    assert!(store.fetch(FetchMode::Control).await.clock_was_set_back);
    store
        .run_task(LaneTask::Reschedule {
            step: HOUR,
            from: EventId::FIRST,
        })
        .await;
    let fetched = store.fetch(FetchMode::Control).await;
    assert_eq!(
        (fetched.next_due, fetched.clock_was_set_back),
        (Some(store.clock.timestamp() + minute / 2), false)
    );
}

async fn a_lane_saves_its_state_under_its_lease(store: Fixture) {
    let state = SavedLane {
        holding: true,
        last_error: Some("refused".into()),
        suspended_ms: -5,
        settled_revision: 3,
        ..SavedLane::default()
    };
    let batch = Arc::new(CompletionBatch {
        completions: Vec::new(),
        state: Some(state.clone()),
    });
    let stop = CancellationToken::new();
    let save = async |lease: crate::store::ReplicaLease| {
        assert!(lease.is_held());
        store
            .outbox
            .complete(
                LaneLease {
                    target: APP.into(),
                    lease,
                },
                batch.clone(),
            )
            .await
            .unwrap();
        stop.cancel();
    };
    store
        .while_leased("lane app", &stop, |lease, _| save(lease))
        .await;
    assert_eq!(store.fetch(FetchMode::Control).await.lane.state, state);
}

async fn a_result_is_counted_under_its_events_names_with_or_without_its_labels(store: Fixture) {
    let names = ["a", "b", "a", "a", "b", "a"].into_iter().enumerate();
    store
        .add(names.map(|(number, name)| Event {
            event_type: format!("type-{name}"),
            tenant: Some(Tenant::new(SOURCE, name)),
            ..event(&number.to_string())
        }))
        .await;
    let due = store.due().await;
    let delivered = |delivery| store.completion(delivery, Transition::Delivered);
    let mut completions: Vec<_> = due.iter().rev().map(delivered).collect();
    for completion in completions.iter_mut().step_by(2) {
        completion.labels = None;
    }
    store.record(completions).await;
    for (by, expected) in [
        (GroupBy::Source, vec![(SOURCE, 6)]),
        (GroupBy::Type, vec![("type-a", 4), ("type-b", 2)]),
        (GroupBy::Tenant, vec![("a", 4), ("b", 2)]),
    ] {
        let filter = StatsFilter {
            by,
            ..StatsFilter::default()
        };
        let counted = store.admin.stats(filter).await.unwrap().by_name;
        let delivered = counted
            .iter()
            .map(|(name, counts)| (&**name, counts.delivered));
        assert_eq!(delivered.collect::<Vec<_>>(), expected);
    }
}
