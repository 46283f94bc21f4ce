//! Inserting events: dedupe keys, gaps, and the limit on size.

use std::time::Duration;

use futures_util::future::join_all;

use super::support::{Fixture, SOURCE, event, names, step};
use crate::model::{DedupeKeys, Event, EventId, Latest, NewEvent};
use crate::store::{ContentFilter, Error, EventFilter, Inserted, Notification};

super::on_both_backends!(
    every_webhook_id_is_found_across_sweeps_restarts_and_retention,
    a_compressed_body_is_read_searched_and_compared_as_it_came,
    a_known_webhook_id_is_a_duplicate_only_within_its_source_and_verification,
    a_known_position_is_a_duplicate_and_its_webhook_id_is_remembered,
    a_unique_key_makes_a_duplicate_and_the_other_keys_do_not,
    a_reused_id_that_is_not_signed_is_a_duplicate_only_with_the_same_body,
    concurrent_copies_make_one_event,
    an_id_that_is_not_signed_is_compared_with_a_signed_one_in_its_batch,
    racing_events_about_one_subject_are_judged_in_the_order_of_their_ids,
    gaps_open_split_and_close,
    a_commit_notifies_the_lane_with_its_deliveries,
    at_max_size_a_request_is_refused_whole_and_smaller_ones_still_fit,
    a_refused_request_leaves_nothing_of_its_agent,
    a_dry_run_leaves_nothing_of_its_agent,
);

fn duplicates(results: &[Inserted]) -> Vec<bool> {
    results.iter().map(|inserted| inserted.duplicate).collect()
}

async fn a_known_webhook_id_is_a_duplicate_only_within_its_source_and_verification(store: Fixture) {
    let first = store.add([event("a"), event("a")]).await;
    let other_source = Event {
        source: "other".into(),
        ..event("a")
    };
    let later = store
        .add([
            event("a"),
            Event {
                verified: false,
                ..event("a")
            },
            other_source,
        ])
        .await;
    assert_eq!(
        (duplicates(&first), duplicates(&later)),
        (vec![false, true], vec![true, false, false])
    );
    assert_eq!(
        [&first[1].public_id, &later[0].public_id],
        [&first[0].public_id; 2]
    );
    assert_eq!(
        store
            .admin
            .event(first[0].public_id.clone())
            .await
            .unwrap()
            .unwrap()
            .duplicates,
        2
    );
    let sources = store.admin.overview().await.unwrap().sources;
    assert_eq!(
        (
            sources[SOURCE].accepted,
            sources[SOURCE].duplicates,
            sources["other"].unrouted
        ),
        (2, 2, 1)
    );
}

async fn a_known_position_is_a_duplicate_and_its_webhook_id_is_remembered(store: Fixture) {
    let copy = |id: &str, sequence| Event {
        webhook_id: id.into(),
        ..step("a", sequence)
    };
    let first = store
        .add([step("a", 1), step("a", 2), copy("same-batch", 2)])
        .await;
    let other_type = Event {
        event_type: "tool_result".into(),
        ..copy("other-type", 1)
    };
    let later = store
        .add([copy("later", 1), other_type, step("b", 1)])
        .await;
    assert_eq!(
        (duplicates(&first), duplicates(&later)),
        (vec![false, false, true], vec![true, false, false])
    );
    let aliases = store.add([event("later"), event("same-batch")]).await;
    assert_eq!([aliases[0].id, aliases[1].id], [first[0].id, first[1].id]);
}

async fn a_unique_key_makes_a_duplicate_and_the_other_keys_do_not(store: Fixture) {
    let key = || Some("key\n1".to_owned());
    let with = |id, keys| NewEvent {
        keys,
        ..store.routed(event(id))
    };
    let also = |id| {
        with(
            id,
            DedupeKeys {
                also: key(),
                ..DedupeKeys::default()
            },
        )
    };
    assert_eq!(
        duplicates(
            &store
                .outbox
                .insert(vec![also("a"), also("b")])
                .await
                .unwrap()
        ),
        [false, false]
    );
    let unique = with(
        "c",
        DedupeKeys {
            unique: key(),
            ..DedupeKeys::default()
        },
    );
    let superseded = with(
        "d",
        DedupeKeys {
            superseded_by: key(),
            ..DedupeKeys::default()
        },
    );
    let results = store.outbox.insert(vec![unique, superseded]).await.unwrap();
    assert_eq!(duplicates(&results), [true, false]);
    let stored = store
        .admin
        .stored_event(results[1].id)
        .await
        .unwrap()
        .unwrap();
    assert_eq!(stored.superseded_at, Some(store.clock.timestamp()));
}

async fn a_reused_id_that_is_not_signed_is_a_duplicate_only_with_the_same_body(store: Fixture) {
    let with_body = |body: &'static str| NewEvent {
        keys: DedupeKeys {
            sameness: crate::model::Sameness::Body,
            ..DedupeKeys::default()
        },
        ..store.routed(Event {
            body: body.into(),
            ..event("a")
        })
    };
    let first = store
        .outbox
        .insert(["1", "2", "2", "1"].map(with_body).into())
        .await
        .unwrap();
    let later = store
        .outbox
        .insert(["2", "3", "1"].map(with_body).into())
        .await
        .unwrap();
    assert_eq!(
        (duplicates(&first), duplicates(&later)),
        (vec![false, false, true, true], vec![true, false, true])
    );
    assert_eq!([later[0].id, later[2].id], [first[1].id, first[0].id]);
    assert_eq!(store.counts().await, [3, 0, 0, 0]);
}

async fn an_id_that_is_not_signed_is_compared_with_a_signed_one_in_its_batch(store: Fixture) {
    let mut unsigned = store.routed(Event {
        body: "another".into(),
        ..event("a")
    });
    unsigned.keys.sameness = crate::model::Sameness::Body;
    let batch = vec![store.routed(event("a")), unsigned];
    let inserted = store.outbox.insert(batch).await.unwrap();
    assert_eq!(duplicates(&inserted), [false, false]);
}

async fn racing_events_about_one_subject_are_judged_in_the_order_of_their_ids(store: Fixture) {
    for round in 0..30 {
        let insert = async |nth: usize, state: &'static str| {
            let mut new = store.routed(event(&format!("{round} {nth}")));
            new.keys.latest = Some(Latest {
                subject: format!("issue {round}"),
                body: format!("issue {round} {state}"),
                within: Duration::from_hours(1),
            });
            (
                store.outbox.insert(vec![new]).await.unwrap().remove(0),
                state,
            )
        };
        let states = ["open", "open", "closed", "open", "closed", "closed"];
        let racing = states.into_iter().enumerate().map(async |(nth, state)| {
            // Each insert starts a little later than the last, so that they are not all in one batch.
            for _ in 0..nth * 4 {
                tokio::task::yield_now().await;
            }
            insert(nth, state).await
        });
        let mut stored = join_all(racing).await;
        stored.retain(|(inserted, _)| !inserted.duplicate);
        stored.sort_by_key(|(inserted, _)| inserted.id);
        let states: Vec<_> = stored.iter().map(|&(_, state)| state).collect();
        assert!(
            states.windows(2).all(|pair| pair[0] != pair[1]),
            "{states:?}"
        );
        let (again, _) = insert(6, states[states.len() - 2]).await;
        assert!(!again.duplicate, "{states:?}");
    }
}

async fn concurrent_copies_make_one_event(store: Fixture) {
    for round in 0..10 {
        let mut requests = vec![
            (0..5)
                .map(|n| event(&format!("{round}-{n}")))
                .collect::<Vec<_>>();
            8
        ];
        requests
            .iter_mut()
            .step_by(2)
            .for_each(|request| request.reverse());
        let results = join_all(requests.into_iter().map(|request| store.add(request))).await;
        assert_eq!(
            results
                .iter()
                .flatten()
                .filter(|inserted| !inserted.duplicate)
                .count(),
            5
        );
    }
    assert_eq!(store.counts().await, [50, 0, 0, 0]);
}

async fn gaps_open_split_and_close(store: Fixture) {
    let gaps = async || {
        let listed = store
            .agents
            .gaps(vec![SOURCE.into()], None, 10)
            .await
            .unwrap();
        let counts = store
            .admin
            .overview()
            .await
            .unwrap()
            .sources
            .remove(SOURCE)
            .unwrap();
        assert_eq!(counts.gaps, listed.len() as i64);
        assert_eq!(
            counts.missing,
            listed.iter().map(|gap| gap.high - gap.low + 1).sum::<i64>()
        );
        listed
            .iter()
            .rev()
            .map(|gap| (gap.low, gap.high))
            .collect::<Vec<_>>()
    };
    store.add([step("a", 3), step("a", 10)]).await;
    assert_eq!(
        gaps().await,
        [(4, 9)],
        "what comes before the first event is not listed"
    );
    store.add([step("a", 6), step("a", 8), step("a", 4)]).await;
    assert_eq!(gaps().await, [(5, 5), (7, 7), (9, 9)]);
    store
        .add([5, 7, 9].map(|sequence| step("a", sequence)))
        .await;
    assert_eq!(gaps().await, []);
    let progress = store
        .agents
        .progress(SOURCE.into(), vec!["unknown".into(), "a".into()])
        .await
        .unwrap();
    assert_eq!(
        (
            progress[0].highest,
            progress[1].highest,
            &progress[1].gaps[..]
        ),
        (0, 10, &[(1, 2)][..])
    );
}

async fn a_commit_notifies_the_lane_with_its_deliveries(store: Fixture) {
    let mut notifications = store.subscribe(store.route.target.clone());
    store.add([event("a"), event("a"), event("b")]).await;
    let enqueued = std::iter::from_fn(|| notifications.try_recv().ok()).find_map(|notification| {
        match notification {
            Notification::Enqueued(deliveries) => Some(deliveries),
            _ => None,
        }
    });
    assert_eq!(names(&enqueued.unwrap()), ["a", "b"]);
}

async fn at_max_size_a_request_is_refused_whole_and_smaller_ones_still_fit(store: Fixture) {
    let store = store.reopen_with_limit(2 << 20).await;
    let random = std::cell::RefCell::new(fastrand::Rng::with_seed(1));
    let sized = |id: String, bytes| {
        store.routed(Event {
            body: (0..bytes).map(|_| random.borrow_mut().u8(..)).collect(),
            ..event(&id)
        })
    };
    let oversized = vec![
        sized("fits".into(), 10),
        sized("never-fits".into(), 3 << 20),
    ];
    let small = (0..20).map(|n| store.outbox.insert(vec![sized(format!("small-{n}"), 10)]));
    let (refused, small) = tokio::join!(store.outbox.insert(oversized), join_all(small));
    assert!(matches!(refused, Err(Error::LargerThanMaxSize)) && small.iter().all(Result::is_ok));
    assert_eq!(
        (store.counts().await, store.health().problem()),
        ([20, 0, 0, 0], None)
    );

    let mut stored = 0;
    while store
        .outbox
        .insert(vec![sized(format!("large-{stored}"), 50_000)])
        .await
        .is_ok()
    {
        stored += 1;
    }
    assert!((15..32).contains(&stored), "{stored}");
    let health = store.health();
    assert!(health.usage.nearly_full && health.problem().unwrap().contains("max_size"));
}

async fn highest_of(store: &Fixture, agents: &[String]) -> Vec<i64> {
    let progress = store.agents.progress(SOURCE.into(), agents.to_vec()).await;
    progress
        .unwrap()
        .iter()
        .map(|agent| agent.highest)
        .collect()
}

async fn a_refused_request_leaves_nothing_of_its_agent(store: Fixture) {
    let store = store.reopen_with_limit(2 << 20).await;
    let refused = |agent| {
        let events = (1..=2000).map(|n| Event {
            body: vec![b'x'; 1500].into(),
            ..step(agent, n)
        });
        store
            .outbox
            .insert(events.map(|event| store.routed(event)).collect())
    };
    assert!(refused("alone").await.is_err());
    store.add([step("alone", 1)]).await;
    // Requests that share a commit are tried again one at a time, so this one is undone while the other stays.
    let (beside, _) = tokio::join!(refused("beside"), store.add([event("other")]));
    assert!(beside.is_err());
    store.add([step("beside", 1)]).await;
    let agents = ["alone", "beside"].map(String::from);
    assert_eq!(highest_of(&store, &agents).await, [1, 1]);
}

async fn a_dry_run_leaves_nothing_of_its_agent(store: Fixture) {
    let tried = vec![store.routed(step("a", 1))];
    let new = store.admin.count_new(&mut Default::default(), tried).await;
    assert_eq!(new.unwrap(), 1);
    for (agent, sequence) in [("a", 1), ("b", 1), ("b", 2), ("a", 2), ("a", 3)] {
        assert!(!store.add([step(agent, sequence)]).await[0].duplicate);
    }
    let agents = ["a", "b"].map(String::from);
    assert_eq!(highest_of(&store, &agents).await, [3, 2]);
}

/// On SQLite, the ids are in memory, in the table, or part way from one to the other, depending on the round.
async fn every_webhook_id_is_found_across_sweeps_restarts_and_retention(mut store: Fixture) {
    let events =
        |numbers: std::ops::Range<usize>| numbers.map(|number| event(&format!("id-{number}")));
    let mut pruned = 0;
    for round in 0..12 {
        let count = round * 90 + 90;
        for first in (count - 90..count).step_by(9) {
            assert!(
                store
                    .add(events(first..first + 9))
                    .await
                    .iter()
                    .all(|inserted| !inserted.duplicate)
            );
        }
        match round % 4 {
            1 => store = store.reopen_with_limit(1 << 30).await,
            2 => {
                store.drain().await;
                let (lease, cutoff) = (Default::default(), store.clock.timestamp());
                while store
                    .admin
                    .prune_events(&lease, Default::default(), cutoff, |_| true)
                    .await
                    .unwrap()
                    .removed
                    > 0
                {}
                pruned = count;
            }
            _ => {}
        }
        assert!(
            store
                .add(events(pruned..count))
                .await
                .iter()
                .all(|inserted| inserted.duplicate),
            "{round}"
        );
        for number in (0..count).step_by(7) {
            let found = store.admin.event(format!("id-{number}")).await.unwrap();
            assert_eq!(found.is_some(), number >= pruned, "{round}: {number}");
        }
    }
    assert!(
        store
            .add(events(0..pruned))
            .await
            .iter()
            .all(|inserted| !inserted.duplicate)
    );
}

async fn a_compressed_body_is_read_searched_and_compared_as_it_came(store: Fixture) {
    let body = format!(r#"{{"text": "{} needle"}}"#, "hay ".repeat(1 << 20));
    let large = || Event {
        body: body.clone().into(),
        ..event("large")
    };
    let store = store.reopen_with_limit(16 << 20).await;
    store.add([large()]).await;
    assert!(store.add([large()]).await[0].duplicate);
    assert!(store.due().await[0].stored.event.body == body);
    let filter = EventFilter {
        content: ContentFilter::new(
            crate::store::TextFilter::new(Some("needle"), None),
            None,
            None,
        ),
        ..EventFilter::default()
    };
    let all = EventId::FIRST..=EventId::LAST;
    let (found, _) = store
        .admin
        .events(filter, all, 10, std::time::Duration::MAX)
        .await
        .unwrap();
    assert_eq!(
        found.iter().map(|event| event.size).collect::<Vec<_>>(),
        [body.len()]
    );
    let statement = "SELECT CAST(length(body) AS BIGINT) FROM contents";
    let stored = store.backend.read(statement, |sql, statement| {
        Box::pin(sql.column::<usize>(statement, &[]))
    });
    assert!(stored.await.unwrap()[0] < body.len() / 100);
}
