//! Ranges that are missing from an agent's timeline.

use std::collections::BTreeSet;
use std::time::Duration;

use hookhold::Clock;
use serde_json::json;

use crate::support::omnara::TIMELINE;
use crate::support::*;

on_both_stores!(
    the_gaps_are_exactly_the_ranges_missing_between_received_events,
    a_gap_keeps_its_age_through_a_split_and_a_restart_and_is_lost_after_ten_minutes,
);

fn tracking_gaps() -> Setup {
    Setup::without_targets().with(&format!("sources.omnara.events = {TIMELINE:?}"))
}

fn event(agent: &str, sequence: u64) -> Webhook {
    Webhook::new(timeline_event(
        TIMELINE[sequence as usize % 4],
        agent,
        sequence,
    ))
}

/// Lists the gaps in pages of three, which also exercises the cursor.
async fn ranges(relay: &Relay) -> Vec<(u64, u64)> {
    let mut ranges = Vec::new();
    let mut page = relay.api_get("gaps?limit=3").await;
    loop {
        let gaps = page["data"].as_array().unwrap().iter();
        ranges.extend(gaps.map(|gap| (gap["from"].as_u64().unwrap(), gap["to"].as_u64().unwrap())));
        let Some(cursor) = page["next_cursor"].as_str() else {
            break;
        };
        page = relay
            .api_get(&format!("gaps?limit=3&cursor={cursor}"))
            .await;
    }
    ranges.sort_unstable();
    ranges
}

async fn the_gaps_are_exactly_the_ranges_missing_between_received_events(store: Store) {
    let relay = tracking_gaps().on(&store).start().await;
    let mut random = fastrand::Rng::with_seed(5);
    let mut arrivals: Vec<_> = (1..=30).chain(10..20).collect();
    let mut seen = BTreeSet::new();
    random.shuffle(&mut arrivals);
    for sequence in arrivals {
        assert_eq!(relay.post(&event("agt_a", sequence)).await.status, 200);
        seen.insert(sequence);
        let between = seen
            .iter()
            .zip(seen.iter().skip(1))
            .map(|(low, high)| (low + 1, high - 1));
        let expected: Vec<_> = between.filter(|(from, to)| from <= to).collect();
        assert_eq!(ranges(&relay).await, expected);
        let source = &relay.api_get("status").await["sources"]["omnara"];
        assert_eq!(source["gaps"], expected.len());
        assert_eq!(
            source["missing"],
            expected.iter().map(|(from, to)| to - from + 1).sum::<u64>()
        );
    }
    relay.stop().await;
}

async fn a_gap_keeps_its_age_through_a_split_and_a_restart_and_is_lost_after_ten_minutes(
    store: Store,
) {
    let clock = Clock::default();
    let setup = tracking_gaps().on(&store);
    let relay = setup.start_on(&clock).await;
    relay
        .accept_all(&[event("agt_a", 1), event("agt_a", 5)])
        .await;
    clock.advance(Duration::from_secs(480));
    relay.accept(&event("agt_a", 3)).await;
    relay.stop().await;

    let relay = setup.start_on(&clock).await;
    for (age, lost) in [(480, false), (601, true)] {
        let gaps = relay.api_get("gaps").await["data"]
            .as_array()
            .unwrap()
            .clone();
        assert_eq!(gaps.len(), 2);
        for gap in gaps {
            assert_eq!([&gap["source"], &gap["agent"]], ["omnara", "agt_a"]);
            assert!(
                gap["lost"] == lost && gap["age_seconds"].as_i64() >= Some(age),
                "{gap}"
            );
        }
        clock.advance(Duration::from_secs(121));
    }
    relay.stop().await;
}

#[tokio::test]
async fn a_gap_shows_in_the_commands_and_the_metrics_until_it_is_filled() {
    let relay = tracking_gaps().start().await;
    relay
        .accept_all(&[event("agt_a", 41), event("agt_a", 44)])
        .await;
    let listed = relay.cli(&["gaps"]).await.ok();
    let row = listed.lines().find(|line| line.contains("agt_a")).unwrap();
    assert_eq!(
        row.split_whitespace().take(4).collect::<Vec<_>>(),
        ["omnara", "agt_a", "42", "43"]
    );
    assert!(
        relay
            .cli(&["status"])
            .await
            .stdout
            .contains("missing 2 events")
    );
    assert_eq!(
        relay.metric(r#"hookhold_gaps{source="omnara"}"#).await,
        Some(1.0)
    );
    assert_eq!(
        relay
            .metric(r#"hookhold_gap_events{source="omnara"}"#)
            .await,
        Some(2.0)
    );

    relay
        .accept_all(&[event("agt_a", 42), event("agt_a", 43)])
        .await;
    assert!(relay.cli(&["gaps"]).await.ok().starts_with("No gaps"));
    assert_eq!(
        relay.metric(r#"hookhold_gaps{source="omnara"}"#).await,
        Some(0.0)
    );
}

#[tokio::test]
async fn no_gap_is_reported_unless_all_four_types_are_subscribed() {
    for setup in [
        Setup::without_targets(),
        Setup::without_targets().with(&format!("sources.omnara.events = {:?}", &TIMELINE[..3])),
    ] {
        let relay = setup.start().await;
        relay
            .accept_all(&[event("agt_a", 2), event("agt_a", 4)])
            .await;
        assert_eq!(ranges(&relay).await, []);
        assert_eq!(
            relay.api_get("status").await["sources"]["omnara"]["gaps"],
            json!(null)
        );
    }
}

#[tokio::test]
async fn an_unsigned_event_neither_opens_a_gap_nor_fills_one() {
    let relay = tracking_gaps()
        .with("sources.omnara.allow_unsigned = true")
        .start()
        .await;
    relay
        .accept_all(&[event("agt_a", 1), event("agt_a", 3)])
        .await;
    relay
        .accept_all(&[event("agt_a", 2).unsigned(), event("agt_a", 9).unsigned()])
        .await;
    assert_eq!(ranges(&relay).await, [(2, 2)]);
}
