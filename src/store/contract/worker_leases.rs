//! Leases of a pull target: a delivery has one at a time, and each ends as one attempt.

use std::time::Duration;

use super::support::{APP, BY_AGENT, DEAD, Fixture, HOUR, event, named, names, replay, step};
use crate::model::{Attempt, Delivery, EventId, LeaseAction, Receipt, Transition};
use crate::store::{Action, EraseRequest, LeaseRequest, LeaseUpdate};

super::on_both_backends!(
    a_delivery_is_leased_once_until_its_lease_has_expired,
    an_ack_counts_after_a_cancel_but_not_after_a_replay,
    a_leased_head_is_not_overtaken,
    a_batch_that_was_read_earlier_is_not_leased_after_a_cancel_or_a_pause,
    the_shortcuts_write_the_rows_that_the_rules_would,
    the_error_of_a_nack_is_not_stored_once_its_event_is_erased,
);

async fn lease(store: &Fixture, deliveries: Vec<Delivery>) -> Vec<Receipt> {
    let request = LeaseRequest {
        target: APP.into(),
        deliveries: deliveries.iter().map(Into::into).collect(),
        unsendable: Vec::new(),
        duration: HOUR,
    };
    store.lease_to_worker(request).await.unwrap()
}

async fn apply(
    store: &Fixture,
    receipts: &[Receipt],
    action: LeaseAction,
    on_failure: Transition,
) -> usize {
    let update = LeaseUpdate {
        target: APP.into(),
        receipts: receipts.iter().copied().collect(),
        action,
        on_failure: Box::new(move |_| on_failure),
    };
    store.update_worker_leases(update).await.unwrap().applied
}

async fn ack(store: &Fixture, receipts: &[Receipt]) -> usize {
    apply(
        store,
        receipts,
        LeaseAction::Ack {
            by: "worker".into(),
        },
        DEAD,
    )
    .await
}

async fn a_delivery_is_leased_once_until_its_lease_has_expired(store: Fixture) {
    store.add([event("a"), event("b")]).await;
    let due = store.due().await;
    let first = lease(&store, due.clone()).await;
    assert_eq!(
        (first.len(), lease(&store, due.clone()).await.len()),
        (2, 0)
    );
    assert_eq!(apply(&store, &first, LeaseAction::Expire, DEAD).await, 0);
    assert_eq!(
        apply(&store, &first[1..], LeaseAction::Extend(HOUR * 2), DEAD).await,
        1
    );

    store.clock.advance(HOUR);
    assert_eq!(store.count_worker_leases(APP.into()).await.unwrap(), 1);
    assert_eq!(
        store.expired_worker_leases(APP.into(), 10).await.unwrap(),
        first[..1]
    );
    assert_eq!(ack(&store, &first).await, 1);
    assert_eq!(
        apply(
            &store,
            &first,
            LeaseAction::Expire,
            store.retry_in(Duration::ZERO)
        )
        .await,
        1
    );
    let (_, error) = store.last_worker_error(APP).await.unwrap().unwrap();
    assert!(error.contains("expired"), "{error}");

    assert_eq!(lease(&store, due).await, []);
    let second = lease(&store, store.due().await).await;
    assert_eq!(
        (ack(&store, &first).await, ack(&store, &second).await),
        (0, 1)
    );
    assert_eq!(store.attempts("a").await, [(1, None), (2, None)]);
    assert_eq!(store.counts().await, [0, 2, 0, 0]);
}

async fn an_ack_counts_after_a_cancel_but_not_after_a_replay(store: Fixture) {
    store.add([event("canceled"), event("replayed")]).await;
    let receipts = lease(&store, store.due().await).await;
    store
        .act(Action::Cancel, named(&["canceled", "replayed"]))
        .await;
    store.act(replay(), named(&["replayed"])).await;
    assert_eq!(ack(&store, &receipts).await, 1);
    assert_eq!(names(&store.due().await), ["replayed"]);
    assert_eq!(lease(&store, store.due().await).await[0].attempt, 2);
    assert_eq!(store.counts().await, [1, 1, 0, 0]);
}

async fn a_leased_head_is_not_overtaken(mut store: Fixture) {
    store.route.ordering = BY_AGENT;
    store.add([step("a", 2), step("a", 3)]).await;
    store.clock.advance(HOUR);
    let receipts = lease(&store, store.due().await).await;
    store.add([step("a", 1)]).await;
    assert!(store.due().await.is_empty());
    let nack = LeaseAction::Nack {
        error: "it failed".into(),
        delay: None,
    };
    apply(&store, &receipts, nack, store.retry_in(Duration::ZERO)).await;
    assert_eq!(store.drain().await, ["a1", "a2", "a3"]);
}

async fn a_batch_that_was_read_earlier_is_not_leased_after_a_cancel_or_a_pause(store: Fixture) {
    let stored = store.add([event("a"), event("b")]).await;
    let due = store.due().await;
    store.set_paused(APP.into(), true).await.unwrap();
    assert_eq!(lease(&store, due.clone()).await, []);
    store.set_paused(APP.into(), false).await.unwrap();
    store.act(Action::Cancel, named(&["a"])).await;
    let receipts = lease(&store, due).await;
    assert_eq!(
        Vec::from_iter(receipts.iter().map(|it| it.event)),
        [stored[1].id]
    );
}

async fn the_error_of_a_nack_is_not_stored_once_its_event_is_erased(store: Fixture) {
    store.add([event("kept"), event("erased")]).await;
    let receipts = lease(&store, store.due().await).await;
    let request = EraseRequest {
        filter: named(&["erased"]),
        within: EventId::FIRST..=EventId::LAST,
        limit: usize::MAX,
        dry_run: false,
    };
    store.erase(request).await.unwrap();
    let nack = LeaseAction::Nack {
        error: "a quote".into(),
        delay: None,
    };
    assert_eq!(apply(&store, &receipts, nack, DEAD).await, 2);
    for (id, expected) in [
        ("kept", "a quote"),
        ("erased", "it failed, and its details were erased"),
    ] {
        let record = store.event(id.into()).await.unwrap().unwrap();
        assert_eq!(
            record.deliveries[0].attempts[0].attempt.error.as_deref(),
            Some(expected)
        );
    }
}

async fn the_shortcuts_write_the_rows_that_the_rules_would(store: Fixture) {
    store.add([event("a")]).await;
    let due = store.due().await;
    let mut expected = store.row("a").await;
    let receipt = expected.take_lease(&(&due[0]).into(), HOUR, store.clock.timestamp());
    let receipts = lease(&store, due.clone()).await;
    assert_eq!(
        (receipts.first().copied(), &store.row("a").await),
        (receipt, &expected)
    );

    let mut completion = store.completion(&due[0], Transition::Delivered);
    completion.attempt = Attempt {
        at: store.clock.timestamp(),
        duration: Duration::from_secs(3),
        answer: Some("acknowledged by worker".into()),
        ..Attempt::default()
    };
    store.clock.advance(completion.attempt.duration);
    expected.complete(&completion, store.clock.timestamp());
    assert_eq!(ack(&store, &receipts).await, 1);
    assert_eq!(
        (store.row("a").await, store.counts().await),
        (expected, [0, 1, 0, 0])
    );
}
