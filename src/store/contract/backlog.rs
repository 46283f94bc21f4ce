//! A backlog that lasts, which PostgreSQL reads from where it last found each key's deliveries.

use std::collections::HashSet;
use std::time::Duration;

use futures_util::FutureExt;
use tokio_util::sync::CancellationToken;

use super::support::{DEAD, Fixture, HOUR, SOURCE, event, named, names, replay, step};
use super::worker_leases::{ack, lease, order_by_agent};
use crate::model::{Delivery, Event, Tenant, Transition};
use crate::store::{FetchMode, FetchRequest, Fetched, Limit};

super::on_both_backends!(
    keys_take_turns_and_a_new_event_gets_the_next_one,
    the_keys_whose_deliveries_the_lane_has_are_passed,
    a_replay_behind_a_backlog_is_found_after_a_wait_or_at_its_end,
    an_urgent_replay_overtakes_a_backlog_at_once,
    a_batch_is_full_although_the_lane_has_all_of_the_small_keys,
    the_successor_of_a_leased_delivery_is_next_although_others_were_claimed_meanwhile,
);

/// It is longer than the time between two surveys, even on a busy machine.
const A_WHILE: Duration = Duration::from_secs(600);

/// An event whose fairness key is the first letter of its id.
fn keyed(id: &str) -> Event {
    Event {
        tenant: Some(Tenant::new(SOURCE, &id[..1])),
        ..event(id)
    }
}

fn numbered(key: &str, count: usize) -> impl Iterator<Item = Event> {
    (0..count).map(move |number| keyed(&format!("{key}{number}")))
}

async fn fetch(store: &Fixture, count: usize, in_lane: &[Delivery]) -> Fetched {
    fetch_with(store, count, in_lane, false).await
}

async fn fetch_with(
    store: &Fixture,
    count: usize,
    in_lane: &[Delivery],
    expects_urgent: bool,
) -> Fetched {
    let limit = Limit {
        count,
        bytes: usize::MAX,
    };
    let request = FetchRequest {
        mode: FetchMode::Due {
            urgent: limit,
            other: limit,
        },
        in_lane: in_lane.iter().map(|held| held.stored.id).collect(),
        revision: 0,
        expects_urgent,
    };
    let (target, holder) = (store.route.target.clone(), Default::default());
    let fetched = store.outbox.fetch_due(target, request, &holder).await;
    fetched.unwrap()
}

async fn deliver(store: &Fixture, count: usize) -> String {
    let due = fetch(store, count, &[]).await.deliveries;
    store.finish(&due, Transition::Delivered).await;
    names(&due).join(" ")
}

async fn keys_take_turns_and_a_new_event_gets_the_next_one(store: Fixture) {
    store.add(numbered("a", 12).chain(numbered("c", 4))).await;
    assert_eq!(deliver(&store, 3).await, "a0 c0 a1");
    store.clock.advance(A_WHILE);
    assert_eq!(deliver(&store, 3).await, "c1 a2 c2");
    let urgent = Event {
        urgent: true,
        ..keyed("u0")
    };
    store.add([keyed("b0"), urgent]).await;
    assert_eq!(deliver(&store, 3).await, "u0 a3 b0 c3");
    assert_eq!(deliver(&store, 3).await, "a4 a5 a6");
    store.add([keyed("c4")]).await;
    assert_eq!(deliver(&store, 3).await, "c4 a7 a8");
    let last = fetch(&store, 4, &[]).await;
    assert_eq!(names(&last.deliveries), ["a9", "a10", "a11"]);
    assert!(!last.more && last.next_due.is_none());
}

async fn the_keys_whose_deliveries_the_lane_has_are_passed(store: Fixture) {
    let ids = || ('a'..='z').flat_map(|key| [format!("{key}0"), format!("{key}1")]);
    store.add(ids().map(|id| keyed(&id))).await;
    let mut held = fetch(&store, 2, &[]).await.deliveries;
    store.clock.advance(A_WHILE);
    loop {
        let fetched = fetch(&store, 2, &held).await;
        assert_eq!(fetched.deliveries.len(), 2.min(52 - held.len()));
        held.extend(fetched.deliveries);
        if !fetched.more {
            break;
        }
    }
    let held: HashSet<_> = names(&held).into_iter().map(String::from).collect();
    assert_eq!(held, ids().collect());
}

async fn a_replay_behind_a_backlog_is_found_after_a_wait_or_at_its_end(store: Fixture) {
    store.add(numbered("a", 10)).await;
    let first = fetch(&store, 2, &[]).await.deliveries;
    store.finish(&first, DEAD).await;
    store.clock.advance(A_WHILE);
    assert_eq!(deliver(&store, 2).await, "a2 a3");

    store.act(replay(), named(&["a0"])).await;
    let fetched = fetch(&store, 2, &[]).await;
    if names(&fetched.deliveries)[0] != "a0" {
        let wait = fetched.next_due.unwrap().since(store.clock.timestamp());
        store.clock.advance(wait);
    }
    assert_eq!(deliver(&store, 2).await, "a0 a4");
    assert_eq!(deliver(&store, 2).await, "a5 a6");

    store.act(replay(), named(&["a1"])).await;
    assert_eq!(deliver(&store, 10).await, "a1 a7 a8 a9");
}

async fn an_urgent_replay_overtakes_a_backlog_at_once(store: Fixture) {
    let urgent = Event {
        urgent: true,
        ..keyed("u0")
    };
    store.add([urgent]).await;
    store.finish(&store.due().await, DEAD).await;
    store.add(numbered("a", 10)).await;
    assert_eq!(deliver(&store, 2).await, "a0 a1");
    store.clock.advance(A_WHILE);
    assert_eq!(deliver(&store, 2).await, "a2 a3");

    store.act(replay(), named(&["u0"])).await;
    let fetched = fetch_with(&store, 2, &[], true).await;
    assert_eq!(names(&fetched.deliveries), ["u0", "a4", "a5"]);
}

async fn a_batch_is_full_although_the_lane_has_all_of_the_small_keys(store: Fixture) {
    store
        .add(('a'..='j').flat_map(|key| numbered(&key.to_string(), 1).collect::<Vec<_>>()))
        .await;
    store.add(numbered("z", 50)).await;
    let held = fetch(&store, 10, &[]).await.deliveries;
    store.clock.advance(A_WHILE);
    let fetched = fetch(&store, 4, &held).await;
    assert_eq!(names(&fetched.deliveries), ["z0", "z1", "z2", "z3"]);
    assert!(fetched.more);
}

async fn the_successor_of_a_leased_delivery_is_next_although_others_were_claimed_meanwhile(
    mut store: Fixture,
) {
    order_by_agent(&mut store).await;
    let busy = store
        .add((1..=4).map(|sequence| step("busy", sequence)))
        .await;
    store
        .add((0..100).map(|agent| step(&format!("agent{agent}-"), 1)))
        .await;
    for expected in busy {
        let first = lease(&store).await;
        assert_eq!(first[0].event, expected.id);
        store.clock.advance(A_WHILE);
        assert_eq!(lease(&store).await.len(), 10);
        ack(&store, &first).await;
    }
}

const BACKLOG: usize = 3000;

/// Drains the backlog ten at a time, while an old snapshot keeps every deleted row in the queue's indexes.
async fn assert_cheap_to_drain(store: Fixture, is_pulled: bool) {
    let tokens = [(); 2].map(|()| CancellationToken::new());
    let [has_snapshot, is_drained] = tokens.clone();
    let hold = store.backend.read(tokens, |sql, [taken, until]| {
        async {
            sql.column::<i64>("SELECT 1", &[]).await?;
            taken.cancel();
            until.cancelled().await;
            Ok(())
        }
        .boxed()
    });
    let drain = async {
        has_snapshot.cancelled().await;
        let mut drained = 0;
        while drained < BACKLOG {
            let count = match is_pulled {
                true => ack(&store, &lease(&store).await).await,
                false => deliver(&store, 10).await.split_whitespace().count(),
            };
            assert!(count > 0, "nothing is due after {drained}");
            store.clock.advance(match drained {
                0 => A_WHILE,
                _ => Duration::from_millis(1),
            });
            drained += count;
        }
        is_drained.cancel();
    };
    tokio::join!(hold, drain).0.unwrap();

    // A server process reports its counts when it ends.
    store.close().await;
    let server = store.server.as_ref().unwrap();
    let connected = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'hookhold'";
    let closed = async {
        while server.sql(connected) != "0" {
            tokio::task::yield_now().await;
        }
    };
    tokio::time::timeout(A_WHILE, closed).await.unwrap();
    let read = server.sql(
        "SELECT sum(idx_tup_read) FROM pg_stat_user_indexes WHERE indexrelname IN ('queue_by_state', 'queue_by_target')",
    );
    // From the start of the queue, each delivery would take at least 150.
    let for_each = read.parse::<usize>().unwrap() / BACKLOG;
    println!("{for_each} index entries were read for each delivery");
    assert!((1..30).contains(&for_each), "{for_each}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL"]
async fn beside_an_old_snapshot_keys_of_any_size_and_urgency_are_cheap_to_drain() {
    for is_pulled in [false, true] {
        let store = Fixture::postgres().await;
        let urgent = numbered("u", 1000).map(|event| Event {
            urgent: true,
            ..event
        });
        store.add(numbered("a", 500).chain(urgent)).await;
        store
            .add(numbered("b", 1490).chain(numbered("c", 10)))
            .await;
        assert_cheap_to_drain(store, is_pulled).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL"]
async fn beside_an_old_snapshot_more_keys_than_a_survey_holds_are_cheap_to_drain() {
    let store = Fixture::postgres().await;
    let with_own_key = |number: usize| Event {
        tenant: Some(Tenant::new(SOURCE, &number.to_string())),
        ..event(&number.to_string())
    };
    store.add((0..BACKLOG * 3).map(with_own_key)).await;
    assert_cheap_to_drain(store, false).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL"]
async fn beside_an_old_snapshot_retries_are_cheap_to_drain() {
    let store = Fixture::postgres().await;
    store.add(numbered("a", BACKLOG)).await;
    for (at, failed) in (0..).zip(store.due().await.chunks(10)) {
        let delay = HOUR + Duration::from_millis(at);
        store.finish(failed, store.retry_in(delay)).await;
    }
    store.clock.advance(HOUR * 2);
    assert_cheap_to_drain(store, false).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL"]
async fn beside_an_old_snapshot_ordered_deliveries_are_cheap_to_drain() {
    for is_pulled in [false, true] {
        let mut store = Fixture::postgres().await;
        order_by_agent(&mut store).await;
        let nth = |number: usize| {
            step(
                &format!("agent{}-", number % 300),
                (number / 300 + 1) as i64,
            )
        };
        store.add((0..BACKLOG).map(nth)).await;
        assert_cheap_to_drain(store, is_pulled).await;
    }
}
