//! Ordered targets: only the head of each queue is due, through every operation that changes a queue.

use std::time::Duration;

use super::support::{APP, BY_AGENT, DEAD, Fixture, HOUR, event, named, names, replay, step};
use crate::model::{Event, EventId};
use crate::route::Ordering;
use crate::store::{ActionRequest, DeliveryAction, EventFilter, LaneTask};

super::on_both_backends!(
    a_head_waits_at_a_gap_until_it_is_filled_or_the_wait_ends,
    an_overtaken_head_keeps_its_retry_time,
    canceling_a_head_lets_the_next_go,
    a_wait_with_a_fraction_of_a_millisecond_is_read_back_as_the_same_rule,
    an_expression_orders_by_receipt_within_each_value,
    reordering_applies_a_new_rule_to_the_backlog,
    a_replay_in_several_batches_sends_nothing_until_its_last,
);

const REORDER: LaneTask = LaneTask::Reorder {
    from: EventId::FIRST,
    through: EventId::LAST,
};

async fn a_head_waits_at_a_gap_until_it_is_filled_or_the_wait_ends(mut store: Fixture) {
    store.route.ordering = BY_AGENT;
    store
        .add([
            step("a", 1),
            step("a", 3),
            step("a", 5),
            step("b", 2),
            event("free"),
        ])
        .await;
    assert_eq!(store.drain().await, ["a1", "free"]);
    store.add([step("a", 2)]).await;
    assert_eq!(store.drain().await, ["a2", "a3"]);
    store.clock.advance(HOUR);
    assert_eq!(store.drain().await, ["a5", "b2"]);
    store.add([step("a", 4), step("b", 3)]).await;
    assert_eq!(
        store
            .due()
            .await
            .iter()
            .map(|delivery| delivery.late)
            .collect::<Vec<_>>(),
        [true, false]
    );
}

async fn an_overtaken_head_keeps_its_retry_time(mut store: Fixture) {
    store.route.ordering = Some(Ordering::ByAgent {
        gap_wait: Duration::ZERO,
    });
    store.add([step("a", 3)]).await;
    store.finish(&store.due().await, store.retry_in(HOUR)).await;
    assert_eq!(
        store.admin.overview().await.unwrap().targets[APP].blockers[0].webhook_id,
        "a3"
    );
    store.add([step("a", 2)]).await;
    assert_eq!(store.drain().await, ["a2"]);
    store.clock.advance(HOUR);
    assert_eq!(store.drain().await, ["a3"]);
}

async fn canceling_a_head_lets_the_next_go(mut store: Fixture) {
    store.route.ordering = BY_AGENT;
    store
        .add([1, 2, 3].map(|sequence| step("a", sequence)))
        .await;
    store.act(DeliveryAction::Cancel, named(&["a1"])).await;
    assert_eq!(names(&store.due().await), ["a2"]);
    store.act(replay(), named(&["a1"])).await;
    assert_eq!(store.drain().await, ["a1", "a2", "a3"]);
}

async fn an_expression_orders_by_receipt_within_each_value(mut store: Fixture) {
    store.route.ordering = Some(Ordering::by_expression("customer").unwrap());
    let of = |(id, body): (&str, &'static str)| Event {
        body: body.into(),
        ..event(id)
    };
    let [x, y] = [r#"{"customer":"x"}"#, r#"{"customer":"y"}"#];
    store
        .add(
            [
                ("x1", x),
                ("x2", x),
                ("y1", y),
                ("none1", "{}"),
                ("none2", r#"{"customer":null}"#),
                ("x3", x),
            ]
            .map(of),
        )
        .await;
    let due = store.due().await;
    assert_eq!(names(&due), ["x1", "y1", "none1", "none2"]);
    store.finish(&due, DEAD).await;
    store.act(replay(), named(&["x1"])).await;
    assert_eq!(store.drain().await, ["x1", "x2", "x3"]);
}

async fn reordering_applies_a_new_rule_to_the_backlog(mut store: Fixture) {
    store
        .add((1..=600).rev().map(|sequence| step("a", sequence)))
        .await;
    store.route.ordering = BY_AGENT;
    store.run_task(REORDER).await;
    let head = store.due().await;
    assert_eq!(names(&head), ["a1"]);
    store.finish(&head, store.retry_in(HOUR)).await;

    store.route.ordering = None;
    store.run_task(REORDER).await;
    assert_eq!(
        store.drain().await.len(),
        599,
        "the failing event keeps its backoff, and blocks no other"
    );
}

async fn a_replay_in_several_batches_sends_nothing_until_its_last(mut store: Fixture) {
    store
        .add([2, 3, 4, 1].map(|sequence| step("a", sequence)))
        .await;
    store.drain().await;
    store.route.target = "ordered".into();
    store.route.ordering = BY_AGENT;
    let request = || {
        store.request(
            DeliveryAction::Replay {
                new_id: false,
                to: Some("ordered".into()),
            },
            EventFilter::default(),
        )
    };
    let first = store
        .admin
        .apply_action(
            ActionRequest {
                limit: 2,
                more_follows: true,
                ..request()
            }
            .into(),
        )
        .await
        .unwrap();
    assert!(first.events == 2 && store.due().await.is_empty());
    store
        .admin
        .apply_action(
            ActionRequest {
                within: first.rest.unwrap(),
                ..request()
            }
            .into(),
        )
        .await
        .unwrap();
    assert_eq!(store.drain().await, ["a1", "a2", "a3", "a4"]);
}

/// A lane that found another rule would put its backlog in order again and again.
async fn a_wait_with_a_fraction_of_a_millisecond_is_read_back_as_the_same_rule(mut store: Fixture) {
    let gap_wait = Duration::from_micros(1500);
    store.route.ordering = Some(Ordering::ByAgent { gap_wait });
    store.add([step("a", 1)]).await;
    assert_eq!(store.due().await[0].order_rule, store.route.order_rule());
}
