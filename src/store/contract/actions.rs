//! Cancel and replay.

use super::support::{APP, DEAD, Fixture, HOUR, SOURCE, event, named, replay};
use crate::model::{Event, State, Transition};
use crate::store::{ActionRequest, DeliveryAction, Error, EventFilter, StateFilter};
use crate::template;

super::on_both_backends!(
    cancel_and_replay_count_what_they_change,
    a_cancel_does_not_count_a_request_that_then_succeeds,
    a_replay_resets_the_backoff_and_can_give_a_new_id,
    a_replay_applies_todays_filter_unless_it_names_a_target,
    an_unrouted_event_is_routed_by_a_replay,
    a_replay_to_new_targets_keeps_to_max_size,
);

fn to(target: &str) -> DeliveryAction {
    DeliveryAction::Replay {
        new_id: false,
        to: Some(target.into()),
    }
}

async fn cancel_and_replay_count_what_they_change(store: Fixture) {
    store.add((0..700).map(|n| event(&n.to_string()))).await;
    let due = store.due().await;
    store.finish(&due[..100], Transition::Delivered).await;
    store.finish(&due[100..150], DEAD).await;
    let dry_run = ActionRequest {
        dry_run: true,
        ..store.request(DeliveryAction::Cancel, EventFilter::default())
    };
    assert_eq!(
        store
            .admin
            .apply_action(dry_run.into())
            .await
            .unwrap()
            .events,
        600
    );
    assert_eq!(store.counts().await, [550, 100, 50, 0]);

    assert_eq!(
        store
            .act(DeliveryAction::Cancel, EventFilter::default())
            .await
            .events,
        600
    );
    assert_eq!(
        store
            .act(DeliveryAction::Cancel, EventFilter::default())
            .await
            .events,
        0
    );
    let canceled = EventFilter {
        state: Some(StateFilter::Delivery(State::Canceled)),
        ..EventFilter::default()
    };
    let limited = ActionRequest {
        limit: 510,
        ..store.request(replay(), canceled)
    };
    assert_eq!(
        store
            .admin
            .apply_action(limited.into())
            .await
            .unwrap()
            .deliveries,
        510
    );
    assert_eq!(store.counts().await, [510, 100, 0, 90]);
}

async fn a_cancel_does_not_count_a_request_that_then_succeeds(store: Fixture) {
    store.add(["a", "b", "c"].map(event)).await;
    let in_flight = store.due().await;
    let request =
        std::sync::Arc::new(store.request(DeliveryAction::Cancel, EventFilter::default()));
    let mut result = store.admin.apply_action(request.clone()).await.unwrap();
    let completions = vec![store.completion(&in_flight[0], Transition::Delivered)];
    let state = Some(crate::store::SavedLane {
        settled_revision: 1,
        ..Default::default()
    });
    store
        .outbox
        .complete(
            store.lane(),
            crate::store::CompletionBatch { completions, state }.into(),
        )
        .await
        .unwrap();
    store
        .admin
        .settle_cancel(&request, &mut result)
        .await
        .unwrap();
    assert_eq!(
        (result.events, result.deliveries, store.counts().await),
        (2, 2, [0, 1, 0, 2])
    );
    assert_eq!(result.coverage.totals(), [(APP.into(), 2)].into());
}

async fn a_replay_resets_the_backoff_and_can_give_a_new_id(store: Fixture) {
    store.add([event("a")]).await;
    store.finish(&store.due().await, store.retry_in(HOUR)).await;
    store
        .act(
            DeliveryAction::Replay {
                new_id: true,
                to: None,
            },
            named(&["a"]),
        )
        .await;
    let due = store.due().await.pop().unwrap();
    assert_eq!((due.attempts, due.backoff), (1, Default::default()));
    assert!(due.webhook_id() != "a" && due.generation > 0);
}

async fn a_replay_applies_todays_filter_unless_it_names_a_target(mut store: Fixture) {
    let when = |text| Some(template::Filter::new(text).unwrap());
    store.route.when = when("missing.field");
    store.add(["wanted", "unwanted"].map(event)).await;
    let still_failing = store.act(replay(), EventFilter::default()).await;
    assert_eq!(
        (
            still_failing.events,
            still_failing.filtered_out,
            store.counts().await
        ),
        (0, 2, [0, 0, 2, 0])
    );

    store.route.when = when("id == 'wanted'");
    let fixed = store.act(replay(), EventFilter::default()).await;
    assert_eq!(
        (fixed.events, fixed.filtered_out, store.counts().await),
        (1, 1, [1, 0, 0, 1])
    );
    assert_eq!(store.drain().await, ["wanted"]);
    assert_eq!(store.act(replay(), named(&["unwanted"])).await.events, 0);

    assert_eq!(store.act(to(APP), EventFilter::default()).await.events, 1);
    store.finish(&store.due().await, DEAD).await;
    store.act(replay(), named(&["unwanted"])).await;
    assert_eq!(
        store.drain().await,
        ["unwanted"],
        "a delivery that --to made can be replayed like any other"
    );
}

async fn an_unrouted_event_is_routed_by_a_replay(mut store: Fixture) {
    store.route.events = Some(vec!["other".into()]);
    store
        .add([
            event("a"),
            Event {
                event_type: "never".into(),
                ..event("b")
            },
        ])
        .await;
    store.route.events = Some(vec!["model_output".into()]);
    assert_eq!(
        store
            .act(
                replay(),
                EventFilter {
                    state: Some(StateFilter::Unrouted),
                    ..EventFilter::default()
                }
            )
            .await
            .events,
        1
    );
    assert_eq!(
        store.admin.overview().await.unwrap().sources[SOURCE].unrouted,
        1
    );
    assert_eq!(store.drain().await, ["a"]);
}

async fn a_replay_to_new_targets_keeps_to_max_size(store: Fixture) {
    let mut store = store.reopen_with_limit(2 << 20).await;
    store.add((0..500).map(|n| event(&n.to_string()))).await;
    for target in 0..100 {
        store.route.target = format!("new-{target}").into();
        match store
            .admin
            .apply_action(
                store
                    .request(to(&store.route.target), EventFilter::default())
                    .into(),
            )
            .await
        {
            Ok(replayed) => assert_eq!(replayed.events, 500),
            Err(error) => {
                assert!(matches!(error, Error::OverMaxSize) && target > 0, "{error}");
                return assert!(store.health().usage.bytes <= 2 << 20);
            }
        }
    }
    panic!("the limit was never reached");
}
