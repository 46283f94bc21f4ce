//! With `order = "agent"`, each agent's events are delivered one at a time, in sequence order.

use std::sync::Arc;
use std::time::Duration;

use hookhold::Clock;
use serde_json::json;
use tokio::sync::Semaphore;

use crate::support::omnara::TIMELINE;
use crate::support::*;

on_both_stores!(
    any_shuffle_with_duplicates_is_delivered_in_order_and_once,
    an_agent_has_one_event_in_flight_while_other_agents_proceed,
    a_gap_is_waited_for_then_skipped_and_the_event_that_fills_it_is_marked_late,
    an_event_that_the_target_filters_out_causes_no_wait,
    a_failing_event_blocks_only_its_agent_until_it_is_canceled_or_dead,
    order_survives_a_kill,
    an_overtaken_event_still_obeys_its_retry_after,
    turning_order_on_sorts_the_backlog,
    turning_order_off_releases_a_blocked_backlog,
);

const HOUR: Duration = Duration::from_secs(3600);

/// The wait at a gap is so long that it ends only when the test advances the clock.
pub fn ordered(app: &Receiver, store: &Store) -> Setup {
    Setup::to(app).on(store).with(
        "[targets.app]\norder = 'agent'\norder_wait = '1h'\nretry = { first_delay = '10ms', max_delay = '50ms' }",
    )
}

fn event(agent: &str, sequence: u64) -> Webhook {
    Webhook::new(timeline_event(
        TIMELINE[(sequence as usize - 1) % 4],
        agent,
        sequence,
    ))
}

pub async fn post(relay: &Relay, agent: &str, sequences: &[u64]) {
    for &sequence in sequences {
        relay.accept(&event(agent, sequence)).await;
    }
}

pub fn sequences(requests: &[Received], agent: &str) -> Vec<u64> {
    let own = requests
        .iter()
        .map(Received::json)
        .filter(|body| body["data"]["agent_id"] == agent);
    own.filter_map(|body| body["data"]["sequence"].as_u64())
        .collect()
}

fn late(app: &Receiver) -> Vec<Received> {
    app.requests()
        .into_iter()
        .filter(|request| request.header("hookhold-late") == Some("true"))
        .collect()
}

/// Delivers an event of a new agent. Once it has arrived, any event that was not blocked has had time to be
/// sent.
async fn flush(relay: &Relay, app: &Receiver) {
    let marker = Webhook::unique();
    relay.accept(&marker).await;
    until("the marker has arrived", async || {
        app.delivered_ids().contains(&marker.id)
    })
    .await;
}

async fn any_shuffle_with_duplicates_is_delivered_in_order_and_once(store: Store) {
    let app = Receiver::start();
    let mut rng = fastrand::Rng::with_seed(0);
    app.reply(move |_| if rng.u8(..10) == 0 { 500 } else { 200 });
    let relay = ordered(&app, &store).start().await;
    let mut lengths = Vec::new();
    for seed in 0..24 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut webhooks = Vec::new();
        for agent in 0..random.u8(1..4) {
            let agent = format!("agt_seed{seed}_{agent}");
            let length = random.u64(1..16);
            for sequence in 1..=length {
                // A retry has the same id, and a second subscription's copy has its own.
                webhooks.extend(vec![event(&agent, sequence); random.usize(1..3)]);
                webhooks.extend(random.bool().then(|| event(&agent, sequence)));
            }
            lengths.push((agent, length));
        }
        random.shuffle(&mut webhooks);
        for together in webhooks.chunks(random.usize(1..40)) {
            relay.accept_all(together).await;
        }
    }
    relay.drain().await;
    let requests = app.requests();
    let delivered = app.delivered();
    for (agent, length) in lengths {
        assert_eq!(
            sequences(&delivered, &agent),
            (1..=length).collect::<Vec<_>>(),
            "{agent}"
        );
        assert!(sequences(&requests, &agent).is_sorted(), "{agent}");
    }
    assert!(requests.len() > delivered.len() && late(&app).is_empty());
    relay.stop().await;
}

async fn an_agent_has_one_event_in_flight_while_other_agents_proceed(store: Store) {
    let app = Receiver::start();
    let gate = Arc::new(Semaphore::new(0));
    let relay = ordered(&app, &store).start().await;
    relay.accept_many(16).await;
    relay.drain().await;
    let reply_gate = gate.clone();
    app.reply(
        move |request| match request.json()["data"]["agent_id"].as_str() {
            Some("agt_a" | "agt_b") => Reply::from(200).gated_by(&reply_gate),
            _ => Reply::from(200),
        },
    );
    post(&relay, "agt_a", &[1, 2, 3]).await;
    post(&relay, "agt_b", &[1, 2, 3]).await;
    app.wait_for_requests(18).await;
    flush(&relay, &app).await;
    assert_eq!(
        ["agt_a", "agt_b"].map(|agent| sequences(&app.requests(), agent)),
        [[1], [1]]
    );
    gate.add_permits(6);
    relay.drain().await;
    assert_eq!(
        ["agt_a", "agt_b"].map(|agent| sequences(&app.requests(), agent)),
        [[1, 2, 3]; 2]
    );
    relay.stop().await;
}

async fn a_gap_is_waited_for_then_skipped_and_the_event_that_fills_it_is_marked_late(store: Store) {
    let app = Receiver::start();
    let clock = Clock::default();
    let relay = ordered(&app, &store).start_on(&clock).await;
    post(&relay, "agt_hole", &[1, 4, 3]).await;
    post(&relay, "agt_headless", &[2]).await;
    clock.advance(HOUR / 2);
    post(&relay, "agt_hole", &[6]).await;
    relay.wait_for("/targets/app/delivered", 1).await;
    flush(&relay, &app).await;
    assert_eq!(app.requests().len(), 2);

    clock.advance(HOUR / 2);
    relay.wait_for("/targets/app/pending", 1).await;
    assert_eq!(
        sequences(&app.delivered(), "agt_hole"),
        [1, 3, 4],
        "each gap has a wait of its own"
    );
    post(&relay, "agt_hole", &[2, 5]).await;
    post(&relay, "agt_headless", &[3]).await;
    relay.drain().await;
    post(&relay, "agt_headless", &[1]).await;
    relay.drain().await;
    assert_eq!(sequences(&app.delivered(), "agt_hole"), [1, 3, 4, 2, 5, 6]);
    assert_eq!(sequences(&app.delivered(), "agt_headless"), [2, 3, 1]);
    assert_eq!(
        ["agt_hole", "agt_headless"].map(|agent| sequences(&late(&app), agent)),
        [[2], [1]]
    );
    relay.stop().await;
}

async fn an_event_that_the_target_filters_out_causes_no_wait(store: Store) {
    let app = Receiver::start();
    let filters = "targets.app = { events = ['model_output'], when = 'data.sequence != 6' }";
    let relay = ordered(&app, &store).with(filters).start().await;
    post(&relay, "agt_a", &[10, 2, 1, 3, 4, 5, 6, 7, 8, 9]).await;
    relay.drain().await;
    assert_eq!(sequences(&app.requests(), "agt_a"), [2, 10]);
    relay.stop().await;
}

async fn a_failing_event_blocks_only_its_agent_until_it_is_canceled_or_dead(store: Store) {
    let app = Receiver::start();
    let poison = [event("agt_a", 1), event("agt_a", 3)];
    let reply_to_poison = |status: u16| {
        let ids = poison.clone().map(|webhook| webhook.id);
        app.reply(move |request| {
            if ids.iter().any(|id| id == request.id()) {
                status
            } else {
                200
            }
        });
    };
    reply_to_poison(500);
    let relay = ordered(&app, &store)
        .with("targets.app.retry.give_up_on = [410]")
        .start()
        .await;
    let blocker = relay.accept(&poison[0]).await;
    relay.accept(&poison[1]).await;
    post(&relay, "agt_a", &[2, 4]).await;
    post(&relay, "agt_b", &[1, 2]).await;
    relay.wait_for("/targets/app/delivered", 2).await;
    relay
        .wait_for("/targets/app/blockers/0/id", blocker.as_str())
        .await;
    let status = relay.cli(&["status"]).await.stdout;
    assert!(
        status
            .lines()
            .any(|line| line.contains("agt_a") && line.contains(&blocker)),
        "{status}"
    );
    assert!(
        sequences(&app.requests(), "agt_a")
            .iter()
            .all(|&sequence| sequence == 1)
    );

    relay.api_post("cancel", json!({ "ids": [blocker] })).await;
    relay.wait_for("/targets/app/blockers/0/sequence", 3).await;
    reply_to_poison(410);
    relay.drain().await;
    assert_eq!(sequences(&app.delivered(), "agt_a"), [2, 4]);

    app.reply_with(200);
    relay.api_post("replay", json!({ "state": "dead" })).await;
    relay.drain().await;
    assert_eq!(sequences(&late(&app), "agt_a"), [3]);
    relay.stop().await;
}

async fn order_survives_a_kill(store: Store) {
    let app = Receiver::start();
    let setup = ordered(&app, &store);
    let relay = setup.start().await;
    post(&relay, "agt_a", &[5, 1, 4, 2]).await;
    relay.wait_for("/targets/app/delivered", 2).await;
    drop(relay);

    let relay = setup.start().await;
    flush(&relay, &app).await;
    post(&relay, "agt_a", &[6, 3]).await;
    relay.drain().await;
    assert_eq!(sequences(&app.requests(), "agt_a"), [1, 2, 3, 4, 5, 6]);
    relay.stop().await;
}

#[tokio::test]
async fn an_event_that_is_always_unavailable_is_named_and_blocks_only_its_agent() {
    let app = Receiver::start();
    let poison = event("agt_a", 1);
    let id = poison.id.clone();
    app.reply(move |request| if request.id() == id { 503 } else { 200 });
    let relay = ordered(&app, &Store::Sqlite).start().await;
    relay.accept(&poison).await;
    post(&relay, "agt_a", &[2]).await;
    app.wait_for_requests(6).await;
    post(&relay, "agt_b", &[3, 2, 1]).await;
    relay.wait_for("/targets/app/delivered", 3).await;
    relay
        .wait_for("/targets/app/blockers/0/agent", "agt_a")
        .await;
    assert!(!sequences(&app.requests(), "agt_a").contains(&2));
}

#[tokio::test]
async fn a_blocker_is_named_however_many_agents_wait_at_gaps() {
    let app = Receiver::start();
    app.reply_with(500);
    let slow = "targets.app.retry = { first_delay = '5h', max_delay = '5h' }";
    let relay = ordered(&app, &Store::Sqlite).with(slow).start().await;
    relay
        .accept_all(
            &(0..300)
                .map(|agent| event(&format!("agt_{agent}"), 2))
                .collect::<Vec<_>>(),
        )
        .await;
    post(&relay, "agt_a", &[1]).await;
    relay
        .wait_for("/targets/app/blockers/0/agent", "agt_a")
        .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn an_earlier_event_goes_ahead_of_one_that_has_not_been_sent() {
    let app = Receiver::start();
    let gate = Arc::new(Semaphore::new(0));
    let reply_gate = gate.clone();
    app.reply(move |_| Reply::from(200).gated_by(&reply_gate));
    let serial = "targets.app = { concurrency = 1, order_wait = '0s' }";
    let relay = ordered(&app, &Store::Sqlite).with(serial).start().await;
    relay.api_post("targets/app/pause", json!({})).await;
    post(&relay, "agt_slow", &[1]).await;
    post(&relay, "agt_a", &[2]).await;
    relay.api_post("targets/app/resume", json!({})).await;
    app.wait_for_requests(1).await;
    post(&relay, "agt_a", &[1]).await;
    gate.add_permits(3);
    relay.drain().await;
    assert_eq!(sequences(&app.requests(), "agt_a"), [1, 2]);
}

#[tokio::test]
async fn a_tool_call_update_does_not_wait_at_a_gap() {
    let app = Receiver::start();
    let relay = ordered(&app, &Store::Sqlite).start().await;
    post(&relay, "agt_caller", &[2]).await;
    for state in ["awaiting_authorization", "ready"] {
        relay
            .accept(&Webhook::new(tool_call_update("tcl_a", state)))
            .await;
    }
    assert!(
        app.wait_for_delivered(2)
            .await
            .iter()
            .all(|request| request.json()["event"] == "tool_call_update")
    );
}

async fn an_overtaken_event_still_obeys_its_retry_after(store: Store) {
    let app = Receiver::start();
    let clock = Clock::default();
    let mut replies = [Reply::from(429).header("retry-after", 600)].into_iter();
    app.reply(move |_| replies.next().unwrap_or(200.into()));
    let setup = ordered(&app, &store).with("targets.app.order_wait = '0s'");
    let relay = setup.start_on(&clock).await;
    let third = relay.accept(&event("a", 3)).await;
    crate::delivery::attempts::after_attempts(&relay, &third, 1).await;

    post(&relay, "a", &[2]).await;
    relay.wait_for("/targets/app/delivered", 1).await;
    clock.advance(Duration::from_secs(500));
    flush(&relay, &app).await;
    assert_eq!(sequences(&app.requests(), "a"), [3, 2]);
    clock.advance(Duration::from_secs(100));
    relay.drain().await;
    assert_eq!(sequences(&app.requests(), "a"), [3, 2, 3]);
}

async fn turning_order_on_sorts_the_backlog(store: Store) {
    let mut app = Receiver::stopped();
    let setup = ordered(&app, &store);
    let unordered = setup.clone().without("targets.app.order");
    let relay = unordered.without("targets.app.order_wait").start().await;
    let mut backlog: Vec<_> = (1..=300).collect();
    fastrand::Rng::with_seed(2).shuffle(&mut backlog);
    relay
        .accept_all(
            &backlog
                .into_iter()
                .map(|number| event("a", number))
                .collect::<Vec<_>>(),
        )
        .await;

    relay.reload(&setup).await;
    app.listen();
    relay.drain().await;
    assert_eq!(
        sequences(&app.requests(), "a"),
        (1..=300).collect::<Vec<_>>()
    );
}

async fn turning_order_off_releases_a_blocked_backlog(store: Store) {
    let app = Receiver::start();
    app.reply(|got| {
        if got.json()["data"]["sequence"] == 1 {
            500
        } else {
            200
        }
    });
    let setup = ordered(&app, &store);
    let relay = setup.start().await;
    post(&relay, "a", &[1, 2, 3, 7]).await;
    app.wait_for_requests(2).await;

    let unordered = setup.without("targets.app.order");
    relay
        .reload(&unordered.without("targets.app.order_wait"))
        .await;
    let mut delivered = sequences(&app.wait_for_delivered(3).await, "a");
    delivered.sort_unstable();
    assert_eq!(delivered, [2, 3, 7]);
}
