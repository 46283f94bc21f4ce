//! What a lane does while its target is down, and when the target recovers.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use hookhold::Clock;
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::attempts::{after_attempts, millis};
use crate::support::{
    Receiver, Reply, Setup, Store, Webhook, on_both_stores, tool_call_update, until,
};

on_both_stores!(
    an_unavailable_target_is_only_probed_and_gets_everything_when_it_recovers,
    refused_connections_count_no_attempt_however_long_they_last,
    the_first_success_retries_deliveries_that_were_backing_off,
    events_that_always_fail_cannot_keep_the_lane_holding,
    time_spent_holding_or_paused_does_not_count_towards_giving_up,
    a_ready_call_goes_ahead_of_a_backlog,
    one_success_does_not_send_the_whole_backlog_to_a_target_that_is_still_down,
    retry_after_survives_a_restart_but_an_operator_can_override_it,
);

/// A backoff so long that any retry in a test must be an early retry, caused by a success.
const NO_RETRY: &str = "targets.app.retry.first_delay = '10h'";

async fn an_unavailable_target_is_only_probed_and_gets_everything_when_it_recovers(store: Store) {
    let app = Receiver::start();
    let clock = Clock::default();
    app.reply_with(503);
    let relay = Setup::to(&app)
        .with(NO_RETRY)
        .on(&store)
        .start_on(&clock)
        .await;
    relay.api_post("targets/app/pause", json!({})).await;
    let ids = relay.accept_many(1000).await;
    let started = clock.now();
    relay.api_post("targets/app/resume", json!({})).await;
    relay.wait_for("/targets/app/state", "holding").await;
    while clock.now() < started + 15_000 {
        let before = app.requests().len();
        clock.advance(Duration::from_secs(1));
        app.wait_for_requests(before + 1).await;
    }
    let seconds_over = usize::try_from((clock.now() - started) / 1000 - 15).unwrap();
    assert!(
        app.requests().len() <= 60 + seconds_over,
        "{}",
        app.requests().len()
    );

    app.reply_with(200);
    relay.drain().await;
    assert_eq!((app.delivered().len(), app.delivered_ids()), (1000, ids));
    relay.wait_for("/targets/app/state", "healthy").await;
}

async fn refused_connections_count_no_attempt_however_long_they_last(store: Store) {
    let mut app = Receiver::stopped();
    let clock = Clock::default();
    let relay = Setup::to(&app)
        .with(NO_RETRY)
        .on(&store)
        .start_on(&clock)
        .await;
    let ids = relay.accept_many(100).await;
    let status = relay.wait_for("/targets/app/state", "holding").await;
    assert!(
        status["targets"]["app"]["last_error"]
            .as_str()
            .unwrap()
            .contains("refused"),
        "{status}"
    );
    clock.advance(Duration::from_secs(30 * 86_400));
    app.listen();
    relay.drain().await;
    assert_eq!(app.delivered_ids(), ids);
    assert!(
        app.requests()
            .iter()
            .all(|received| received.header("hookhold-attempt") == Some("1"))
    );
}

async fn the_first_success_retries_deliveries_that_were_backing_off(store: Store) {
    let app = Receiver::start();
    app.reply_with(404);
    let setup = Setup::to(&app).with(NO_RETRY).on(&store);
    let relay = setup.start().await;
    let mut ids = relay.accept_many(1200).await;
    app.wait_for_requests(1200).await;
    assert_eq!(
        relay.api_get("status").await["targets"]["app"]["state"],
        "healthy"
    );
    relay.stop().await;

    app.reply_with(200);
    let relay = setup.start().await;
    ids.extend(relay.accept_many(1).await);
    relay.drain().await;
    assert_eq!(app.delivered_ids(), ids);
}

async fn events_that_always_fail_cannot_keep_the_lane_holding(store: Store) {
    let app = Receiver::start();
    app.reply(|received| {
        if received.id().starts_with("poison") {
            503
        } else {
            200
        }
    });
    let relay = Setup::to(&app).with(NO_RETRY).on(&store).start().await;
    let poison: Vec<_> = (0..8)
        .map(|n| Webhook::unique().id(&format!("poison{n}")))
        .collect();
    relay.accept_all(&poison).await;
    relay.wait_for("/targets/app/state", "holding").await;
    relay.accept_many(1).await;
    app.wait_for_delivered(1).await;

    // A success may retry the failing events early, but each of them only once.
    let mut delivered = 1;
    until("they keep their backoff while others flow", async || {
        let before = app.requests().len();
        for _ in 0..10 {
            relay.accept_many(1).await;
            delivered += 1;
            app.wait_for_delivered(delivered).await;
        }
        app.requests().len() == before + 10
    })
    .await;
    assert_eq!(
        relay.wait_for("/targets/app/pending", 8).await["targets"]["app"]["state"],
        "healthy"
    );
}

async fn one_success_does_not_send_the_whole_backlog_to_a_target_that_is_still_down(store: Store) {
    let app = Receiver::start();
    app.reply_with(404);
    let relay = Setup::to(&app).with(NO_RETRY).on(&store).start().await;
    relay.accept_many(300).await;
    app.wait_for_requests(300).await;
    app.reply(|received| if received.id() == "stray" { 200 } else { 503 });
    relay.accept(&Webhook::unique().id("stray")).await;
    relay.wait_for("/targets/app/state", "holding").await;
    assert!(app.requests().len() < 300 + 80, "{}", app.requests().len());

    // Only the deliveries whose early retry failed keep their backoff.
    app.reply_with(200);
    app.wait_for_delivered(250).await;
}

async fn retry_after_survives_a_restart_but_an_operator_can_override_it(store: Store) {
    let app = Receiver::start();
    let new_receiver = Receiver::start();
    app.reply(|_| Reply::from(429).header("retry-after", 3000));
    let setup = Setup::to(&app).on(&store);
    let relay = setup.start().await;
    relay.accept_many(100).await;
    relay.wait_for("/targets/app/state", "holding").await;
    relay.stop().await;

    let relay = setup.start().await;
    let before = app.requests().len();
    assert_eq!(
        relay
            .api_post("drain", json!({ "timeout_seconds": 1 }))
            .await["pending"],
        100
    );
    assert_eq!(app.requests().len(), before);
    assert!(
        relay
            .cli(&["status"])
            .await
            .ok()
            .contains("It sent Retry-After, so it is next tried in 4")
    );
    for (tries, command) in [
        (1, &["resume", "app"][..]),
        (2, &["replay", "--state", "pending"]),
    ] {
        let last_error_at =
            async || relay.api_get("status").await["targets"]["app"]["last_error_at"].clone();
        let last = last_error_at().await;
        relay.cli(command).await.ok();
        until("it has received another Retry-After", async || {
            last_error_at().await != last
        })
        .await;
        assert_eq!(app.requests().len(), before + tries);
    }
    relay
        .reload(&setup.with(&format!("targets.app.url = '{}'", new_receiver.url())))
        .await;
    new_receiver.wait_for_delivered(99).await;
}

async fn time_spent_holding_or_paused_does_not_count_towards_giving_up(store: Store) {
    let mut app = Receiver::start();
    let clock = Clock::default();
    let day = Duration::from_secs(86_400);
    app.reply_with(500);
    let setup = Setup::to(&app)
        .with("targets.app.retry = { first_delay = '10m', give_up_after = '2h' }")
        .on(&store);
    let relay = setup.start_on(&clock).await;
    let id = relay.accept(&Webhook::unique()).await;
    after_attempts(&relay, &id, 1).await;

    relay.api_post("targets/app/pause", json!({})).await;
    relay.stop().await;
    clock.advance(day);
    let relay = setup.start_on(&clock).await;
    relay.api_post("targets/app/resume", json!({})).await;
    assert_eq!(after_attempts(&relay, &id, 2).await["state"], "pending");

    app.stop().await;
    clock.advance(Duration::from_secs(600));
    relay.wait_for("/targets/app/state", "holding").await;
    clock.advance(day);
    app.listen();
    assert_eq!(after_attempts(&relay, &id, 3).await["state"], "pending");

    clock.advance(day);
    assert_eq!(after_attempts(&relay, &id, 4).await["state"], "dead");
}

async fn a_ready_call_goes_ahead_of_a_backlog(store: Store) {
    let app = Receiver::start();
    let gate = Arc::new(Semaphore::new(0));
    let reply_gate = gate.clone();
    app.reply(move |_| Reply::from(200).gated_by(&reply_gate));
    let relay = Setup::to(&app)
        .with("targets.app = { concurrency = 1, timeout = '1h' }")
        .on(&store)
        .start()
        .await;
    // One backlog fits in the lane's prefetch buffer, and the other does not.
    for (backlog, call) in [(20, "first"), (1500, "second")] {
        let before = app.requests().len();
        relay.accept_many(backlog).await;
        app.wait_for_requests(before + 1).await;
        relay
            .accept(&Webhook::new(tool_call_update(call, "ready")).id(call))
            .await;
        gate.add_permits(backlog + 1);
        relay.drain().await;
        assert_eq!(app.requests()[before + 1].id(), call);
    }
}

#[tokio::test]
async fn a_recovered_target_gets_two_requests_at_once_then_four_then_eight() {
    let mut app = Receiver::stopped();
    let gate = Arc::new(Semaphore::new(1));
    let reply_gate = gate.clone();
    app.reply(move |_| Reply::from(200).gated_by(&reply_gate));
    let relay = Setup::to(&app).start().await;
    relay.accept_many(100).await;
    relay.wait_for("/targets/app/state", "holding").await;
    app.listen();
    let mut answered = 1;
    for window in [2, 4, 8, 16] {
        relay.wait_for("/targets/app/delivered", answered).await;
        assert_eq!(
            app.wait_for_requests(answered + window).await.len(),
            answered + window
        );
        gate.add_permits(window);
        answered += window;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_rate_limit_spaces_requests_evenly() {
    let app = Receiver::start();
    let clock = Clock::default();
    let relay = Setup::to(&app)
        .with("targets.app.rate_limit = 0.001")
        .start_on(&clock)
        .await;
    relay.accept_many(5).await;
    for sent in 1..5 {
        relay.wait_for("/targets/app/delivered", sent).await;
        clock.advance(Duration::from_secs(1000));
    }
    relay.drain().await;
    let sent_at = |event: &Value| millis(&event["deliveries"][0]["attempts"][0]["at"]);
    let mut times: Vec<_> = relay.api_get("events").await["data"]
        .as_array()
        .unwrap()
        .iter()
        .map(sent_at)
        .collect();
    times.sort_unstable();
    assert_eq!(
        times
            .windows(2)
            .map(|pair| (pair[1] - pair[0] + 500_000) / 1_000_000)
            .collect::<HashSet<_>>(),
        [1].into()
    );
}

#[tokio::test]
#[ignore = "needs unshare, and leave to mount"]
async fn a_host_name_is_resolved_again_after_a_failure_and_after_it_changes() {
    let old = Receiver::start();
    let mut new = Receiver::stopped();
    new.address = ([127, 0, 0, 2], old.address.port()).into();
    new.listen();
    let setup = Setup::without_targets().with(&format!(
        "targets.app.url = 'http://app.test:{}/'",
        old.address.port()
    ));
    let hosts = |line: &str| std::fs::write(setup.dir().join("hosts"), line).unwrap();
    hosts("");
    std::fs::write(setup.dir().join("nsswitch.conf"), "hosts: files\n").unwrap();
    let relay = setup
        .start_with_mounts(
            "mount --bind hosts /etc/hosts && mount --bind nsswitch.conf /etc/nsswitch.conf",
        )
        .await;

    relay.accept_many(1).await;
    relay.wait_for("/targets/app/state", "holding").await;
    hosts("127.0.0.1 app.test\n");
    old.wait_for_delivered(1).await;
    hosts("127.0.0.2 app.test\n");
    until("traffic has moved", async || {
        relay.accept_many(1).await.len() == 1 && !new.delivered().is_empty()
    })
    .await;
}

#[tokio::test]
async fn good_events_are_delivered_whatever_share_is_always_unavailable() {
    for (status, failing_in_ten) in [(503, 5), (504, 9)] {
        let app = Receiver::start();
        app.reply(move |got| {
            if got.id().starts_with("bad") {
                status
            } else {
                200
            }
        });
        let relay = Setup::to(&app).start().await;
        let event = |number: usize| {
            let kind = if number % 10 < failing_in_ten {
                "bad"
            } else {
                "good"
            };
            Webhook::unique().id(&format!("{kind}{number}"))
        };
        let mut webhooks: Vec<_> = (0..1000).map(event).collect();
        fastrand::Rng::with_seed(1).shuffle(&mut webhooks);
        relay.accept_all(&webhooks).await;
        app.wait_for_delivered(1000 - 100 * failing_in_ten).await;
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn probes_of_an_unreachable_target_read_no_body() {
    const BODY_BYTES: u64 = 8 << 20;
    let mut app = Receiver::stopped();
    let relay = Setup::to(&app).start().await;
    relay
        .accept(&crate::store::disk::padded(BODY_BYTES as usize))
        .await;
    relay.wait_for("/targets/app/state", "holding").await;
    let probes = async || {
        let series = r#"hookhold_attempts_total{target="app",outcome="unreachable"}"#;
        relay.metric(series).await.unwrap()
    };
    let bytes_read = || {
        let io = std::fs::read_to_string(format!("/proc/{}/io", relay.pid())).unwrap();
        io.split_whitespace()
            .nth(1)
            .unwrap()
            .parse::<u64>()
            .unwrap()
    };
    // The checkpoint that follows the insert also reads the body.
    until("it has probed for a while", async || probes().await >= 3.0).await;
    let before = bytes_read();
    until("it has probed again", async || probes().await >= 7.0).await;
    assert!(bytes_read() - before < 2 * BODY_BYTES);

    app.listen();
    assert_eq!(
        app.wait_for_delivered(1).await[0].body.len() as u64,
        BODY_BYTES
    );
}
