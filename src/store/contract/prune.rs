//! Removing events and bookkeeping, and what backfill remembers across that.

use std::time::Duration;

use super::support::{DEAD, Fixture, HOUR, SOURCE, event, named, step};
use crate::model::{AgentId, EventId, Transition};
use crate::store::{DeliveryAction, ReplicaLease, Swept};

super::on_both_backends!(
    only_finished_events_are_pruned_and_their_keys_go_with_them,
    events_dated_in_the_future_do_not_stop_the_pass,
    old_gaps_and_idle_agents_are_pruned_behind_a_horizon,
    tool_calls_are_remembered_until_they_are_pruned,
    backfill_progress_and_metadata_are_kept,
);

/// Prunes everything that finished before now.
async fn prune_events(store: &Fixture) -> usize {
    let mut removed = 0;
    let mut after = Some(EventId::default());
    while let Some(from) = after {
        let pruned = store
            .admin
            .prune_events(
                &ReplicaLease::default(),
                from,
                store.clock.timestamp(),
                |_| true,
            )
            .await
            .unwrap();
        removed += pruned.removed;
        after = pruned.resume_after;
    }
    removed
}

async fn prune_timelines(store: &Fixture) {
    let mut after = Some(AgentId::default());
    while let Some(from) = after {
        after = store
            .admin
            .prune_timelines(&ReplicaLease::default(), from, store.clock.timestamp())
            .await
            .unwrap()
            .resume_after;
    }
}

async fn only_finished_events_are_pruned_and_their_keys_go_with_them(store: Fixture) {
    store
        .add(["delivered", "dead", "canceled", "pending"].map(event))
        .await;
    let due = store.due().await;
    store.finish(&due[..1], Transition::Delivered).await;
    store.finish(&due[1..2], DEAD).await;
    store
        .act(DeliveryAction::Cancel, named(&["canceled"]))
        .await;
    assert_eq!(
        (prune_events(&store).await, store.counts().await),
        (2, [1, 0, 1, 0])
    );
    let again = store.add(["delivered", "dead"].map(event)).await;
    assert!(!again[0].duplicate && again[0].id > due[3].stored.id && again[1].duplicate);
    assert_eq!(
        store.admin.overview().await.unwrap().sources[SOURCE].stored,
        3
    );
}

async fn events_dated_in_the_future_do_not_stop_the_pass(mut store: Fixture) {
    store.route.sources.clear();
    store
        .add((0..600).map(|n| event(&format!("future-{n}"))))
        .await;
    store.clock.set_back(HOUR * 24 * 365);
    store
        .add((0..300).map(|n| event(&format!("present-{n}"))))
        .await;
    assert_eq!(prune_events(&store).await, 300);
}

async fn old_gaps_and_idle_agents_are_pruned_behind_a_horizon(store: Fixture) {
    store
        .add((1..=2100).map(|n| step("many-gaps", n * 2)))
        .await;
    store.drain().await;
    store.add([step("pending", 2), step("pending", 4)]).await;
    let last_seen = store.clock.timestamp();
    store.clock.advance(HOUR);
    prune_events(&store).await;
    assert_eq!(
        store.agents.backfill_horizon(SOURCE.into()).await.unwrap(),
        None
    );
    prune_timelines(&store).await;

    let progress = store
        .agents
        .progress(SOURCE.into(), vec!["many-gaps".into(), "pending".into()])
        .await
        .unwrap();
    assert_eq!(
        (
            progress[0].highest,
            progress[1].highest,
            &progress[1].gaps[..]
        ),
        (0, 4, &[(1, 1)][..])
    );
    assert_eq!(
        store.agents.backfill_horizon(SOURCE.into()).await.unwrap(),
        Some(last_seen)
    );
    let counts = store
        .admin
        .overview()
        .await
        .unwrap()
        .sources
        .remove(SOURCE)
        .unwrap();
    assert_eq!((counts.gaps, counts.missing), (0, 0));
    assert!(
        !store.add([step("pending", 3)]).await[0].duplicate,
        "an event of a pruned gap is still accepted"
    );

    store.add([step("many-gaps", 2)]).await;
    let returned = store
        .agents
        .progress(SOURCE.into(), vec!["many-gaps".into()]);
    assert_eq!(
        returned.await.unwrap()[0].highest,
        2,
        "a pruned agent begins anew"
    );
}

async fn tool_calls_are_remembered_until_they_are_pruned(store: Fixture) {
    let revisit = async |calls: &[&str]| {
        store
            .agents
            .revisit_calls(
                SOURCE.into(),
                calls.iter().map(|&call| call.into()).collect(),
            )
            .await
            .unwrap()
    };
    let mut ready = store.routed(event("a"));
    ready.keys.ready_call = Some("stored".into());
    store.outbox.insert(vec![ready]).await.unwrap();
    store
        .agents
        .remember_calls(SOURCE.into(), vec!["remembered".into()])
        .await
        .unwrap();
    store.clock.advance(HOUR);
    assert_eq!(revisit(&["unknown", "stored"]).await, [false, true]);
    let seen_at = store.clock.timestamp();
    store
        .admin
        .forget_calls(ReplicaLease::default(), SOURCE.into(), seen_at)
        .await
        .unwrap();
    assert_eq!(revisit(&["remembered", "stored"]).await, [false, true]);
    assert_eq!(
        store.agents.backfill_horizon(SOURCE.into()).await.unwrap(),
        None
    );

    assert_eq!(
        store
            .admin
            .prune_calls(&ReplicaLease::default(), seen_at + Duration::from_secs(1))
            .await
            .unwrap(),
        1
    );
    assert_eq!(
        store.agents.backfill_horizon(SOURCE.into()).await.unwrap(),
        Some(seen_at)
    );
}

async fn backfill_progress_and_metadata_are_kept(store: Fixture) {
    let swept = Swept {
        through: 7,
        activity: Some("then".into()),
        scope: Some("all".into()),
    };
    store
        .agents
        .save_swept(
            ReplicaLease::default(),
            SOURCE.into(),
            "a".into(),
            swept.clone(),
        )
        .await
        .unwrap();
    assert_eq!(
        store
            .agents
            .progress(SOURCE.into(), vec!["a".into()])
            .await
            .unwrap()[0]
            .swept,
        swept
    );
    let now = store.clock.timestamp();
    assert_eq!(store.first_ran("task", now).await.unwrap(), now);
    assert_eq!(store.first_ran("task", now + HOUR).await.unwrap(), now);
    let mut requests = store.subscribe("sweep".into());
    assert_eq!(store.agents.request_sweep("sweep".into()).await.unwrap(), 1);
    assert!(requests.try_recv().is_ok());
    assert_eq!(
        store.agents.sweep_requests("sweep".into()).await.unwrap(),
        1
    );
}
