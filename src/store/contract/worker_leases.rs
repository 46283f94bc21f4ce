//! Leases of a pull target: a delivery has one at a time, and each ends as one attempt.

use std::time::Duration;

use super::support::{APP, BY_AGENT, DEAD, Fixture, HOUR, event, named, names, replay, step};
use crate::model::{EventId, LeaseAction, Receipt, Transition};
use crate::store::{
    Claim, ClaimRequest, CompletionBatch, DeliveryAction, EraseRequest, LeaseUpdate, Limit,
    SavedLane,
};

super::on_both_backends!(
    a_delivery_is_leased_once_until_its_lease_has_expired,
    an_ack_counts_after_a_cancel_but_not_after_a_replay,
    a_leased_head_is_not_overtaken,
    a_claim_takes_nothing_that_is_canceled_or_paused,
    concurrent_claims_share_a_backlog,
    a_released_lease_is_not_an_attempt_and_wakes_the_workers,
    the_error_of_a_nack_is_not_stored_once_its_event_is_erased,
);

async fn claim(store: &Fixture, count: usize) -> Claim {
    let request = ClaimRequest {
        target: APP.into(),
        order_rule: store.route.order_rule(),
        limit: Limit {
            count,
            bytes: usize::MAX,
        },
        duration: HOUR,
        chosen: tokio::sync::mpsc::unbounded_channel().0,
    };
    store.outbox.claim(request).await.unwrap()
}

pub async fn lease(store: &Fixture) -> Vec<Receipt> {
    match claim(store, 10).await {
        Claim::Leased(receipts) => receipts,
        Claim::NothingDue { .. } => Vec::new(),
        other => panic!("{other:?}"),
    }
}

/// A claim finds nothing until the lane has saved the same rule.
pub async fn order_by_agent(store: &mut Fixture) {
    store.route.ordering = BY_AGENT;
    let state = Some(SavedLane {
        order_rule: store.route.order_rule(),
        ..SavedLane::default()
    });
    store
        .outbox
        .complete(
            store.lane(),
            CompletionBatch {
                completions: Vec::new(),
                state,
            }
            .into(),
        )
        .await
        .unwrap();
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
        is_ordered: store.route.ordering.is_some(),
        on_failure: Box::new(move |_| on_failure),
    };
    store
        .outbox
        .update_worker_leases(update)
        .await
        .unwrap()
        .applied
}

pub async fn ack(store: &Fixture, receipts: &[Receipt]) -> usize {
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
    let first = lease(&store).await;
    let next_due = Some(store.clock.timestamp() + HOUR);
    assert_eq!(
        (first.len(), claim(&store, 10).await),
        (2, Claim::NothingDue { next_due })
    );
    assert_eq!(apply(&store, &first, LeaseAction::Expire, DEAD).await, 0);
    assert_eq!(
        apply(&store, &first[1..], LeaseAction::Extend(HOUR * 2), DEAD).await,
        1
    );

    store.clock.advance(HOUR);
    assert_eq!(claim(&store, 10).await, Claim::LeasesExpired);
    assert_eq!(
        store.outbox.count_worker_leases(APP.into()).await.unwrap(),
        1
    );
    assert_eq!(
        store
            .outbox
            .expired_worker_leases(APP.into(), 10)
            .await
            .unwrap(),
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
    let (_, error) = store.outbox.last_worker_error(APP).await.unwrap().unwrap();
    assert!(error.contains("expired"), "{error}");

    let second = lease(&store).await;
    assert_eq!(
        (ack(&store, &first).await, ack(&store, &second).await),
        (0, 1)
    );
    assert_eq!(store.attempts("a").await, [(1, None), (2, None)]);
    assert_eq!(store.counts().await, [0, 2, 0, 0]);
}

async fn an_ack_counts_after_a_cancel_but_not_after_a_replay(store: Fixture) {
    store.add([event("canceled"), event("replayed")]).await;
    let receipts = lease(&store).await;
    store
        .act(DeliveryAction::Cancel, named(&["canceled", "replayed"]))
        .await;
    store.act(replay(), named(&["replayed"])).await;
    assert_eq!(ack(&store, &receipts).await, 1);
    assert_eq!(names(&store.due().await), ["replayed"]);
    assert_eq!(lease(&store).await[0].attempt, 2);
    assert_eq!(store.counts().await, [1, 1, 0, 0]);
}

async fn a_leased_head_is_not_overtaken(mut store: Fixture) {
    order_by_agent(&mut store).await;
    store.add([step("a", 2), step("a", 3)]).await;
    store.clock.advance(HOUR);
    let receipts = lease(&store).await;
    store.add([step("a", 1)]).await;
    assert!(store.due().await.is_empty());
    let nack = LeaseAction::Nack {
        error: "it failed".into(),
        delay: None,
    };
    apply(&store, &receipts, nack, store.retry_in(Duration::ZERO)).await;
    assert_eq!(store.drain().await, ["a1", "a2", "a3"]);
}

async fn a_claim_takes_nothing_that_is_canceled_or_paused(store: Fixture) {
    let stored = store.add([event("a"), event("b")]).await;
    store.admin.set_paused(APP.into(), true).await.unwrap();
    assert_eq!(lease(&store).await, []);
    store.admin.set_paused(APP.into(), false).await.unwrap();
    store.act(DeliveryAction::Cancel, named(&["a"])).await;
    let receipts = lease(&store).await;
    assert_eq!(
        receipts
            .iter()
            .map(|receipt| receipt.event)
            .collect::<Vec<_>>(),
        [stored[1].id]
    );
}

async fn the_error_of_a_nack_is_not_stored_once_its_event_is_erased(store: Fixture) {
    store.add([event("kept"), event("erased")]).await;
    let receipts = lease(&store).await;
    let request = EraseRequest {
        router: store.router(),
        filter: named(&["erased"]),
        within: EventId::FIRST..=EventId::LAST,
        limit: usize::MAX,
        dry_run: false,
        undelivered: true,
    };
    store.admin.erase(request).await.unwrap();
    let nack = LeaseAction::Nack {
        error: "a quote".into(),
        delay: None,
    };
    assert_eq!(apply(&store, &receipts, nack, DEAD).await, 2);
    // The one error was given for both, so it may quote the erased event.
    for id in ["kept", "erased"] {
        let record = store.admin.event(id.into()).await.unwrap().unwrap();
        assert_eq!(
            record.deliveries[0].attempts[0].attempt.error.as_deref(),
            Some("it failed, and its details were erased")
        );
    }
    assert_eq!(store.outbox.last_worker_error(APP).await.unwrap(), None);
}

async fn concurrent_claims_share_a_backlog(store: Fixture) {
    let stored = store
        .add((0..40).map(|number| event(&number.to_string())))
        .await;
    let batches = futures_util::future::join_all((0..4).map(|_| lease(&store))).await;
    let mut leased: Vec<_> = batches
        .concat()
        .iter()
        .map(|receipt| receipt.event)
        .collect();
    leased.sort();
    assert!(
        leased.iter().eq(stored.iter().map(|inserted| &inserted.id)),
        "{batches:?}"
    );
}

async fn a_released_lease_is_not_an_attempt_and_wakes_the_workers(store: Fixture) {
    store.add([event("a")]).await;
    let receipts = lease(&store).await;
    let changes = store.outbox.watch_due(APP.into());
    assert_eq!(
        apply(&store, &receipts, LeaseAction::Release, DEAD).await,
        1
    );
    assert!(changes.has_changed().unwrap());
    assert_eq!(lease(&store).await[0].attempt, 1);
}
