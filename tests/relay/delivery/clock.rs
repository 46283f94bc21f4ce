//! When the wall clock is set back, nothing is delayed beyond its configured maximum.

use std::path::PathBuf;
use std::time::Duration;

use hookhold::Clock;

use super::attempts::after_attempts;
use crate::support::{
    Receiver, Relay, Reply, Setup, Store, Webhook, hookhold, on_both_stores, timeline_event,
};

on_both_stores!(
    waits_that_began_before_a_restart_end_on_time_under_an_earlier_clock,
    max_age_is_not_delayed_by_an_earlier_clock
);

const HOUR: Duration = Duration::from_secs(3600);

fn setup(app: &Receiver) -> Setup {
    app.reply(|got| match got.id() {
        "throttled" => Reply::from(429).header("retry-after", 3),
        _ => Reply::from(500),
    });
    Setup::to(app).with(
        "targets.app = { order = 'agent', order_wait = '3s', retry = { first_delay = '3s', max_delay = '3s' } }",
    )
}

/// Leaves one delivery backing off, one obeying a `Retry-After`, and one waiting at a gap.
async fn start_waits(relay: &Relay) {
    relay
        .accept(&Webhook::new(timeline_event("model_output", "a", 1)))
        .await;
    for id in ["failing", "throttled"] {
        relay.accept(&Webhook::unique().id(id)).await;
        after_attempts(relay, id, 1).await;
    }
    relay
        .accept(&Webhook::new(timeline_event("model_output", "a", 3)))
        .await;
}

async fn waits_that_began_before_a_restart_end_on_time_under_an_earlier_clock(store: Store) {
    let app = Receiver::start();
    let setup = setup(&app).on(&store);
    let ahead = Clock::default();
    ahead.advance(HOUR);
    let relay = setup.start_on(&ahead).await;
    start_waits(&relay).await;
    relay.stop().await;

    app.reply_with(200);
    let relay = setup.start_on(&Clock::default()).await;
    relay.drain().await;
    assert_eq!(app.delivered_ids().len(), 4);
}

async fn max_age_is_not_delayed_by_an_earlier_clock(store: Store) {
    let app = Receiver::stopped();
    let setup = Setup::to(&app).on(&store);
    let ahead = Clock::default();
    ahead.advance(HOUR);
    let relay = setup.start_on(&ahead).await;
    relay.accept(&Webhook::unique()).await;
    relay.stop().await;

    let relay = setup
        .with("targets.app.retry.max_age = '1s'")
        .start_on(&Clock::default())
        .await;
    relay.wait_for("/targets/app/dead", 1).await;
}

fn libfaketime() -> PathBuf {
    let architectures = std::fs::read_dir("/usr/lib").unwrap().flatten();
    architectures
        .map(|dir| dir.path().join("faketime/libfaketimeMT.so.1"))
        .find(|library| library.exists())
        .expect("libfaketime is not installed")
}

#[tokio::test]
#[ignore = "needs libfaketime"]
async fn waits_end_on_time_when_the_clock_steps_back_under_a_running_relay() {
    let app = Receiver::start();
    let setup = setup(&app);
    let offset = setup.dir().join("offset");
    let set_offset = |text| {
        std::fs::write(offset.with_extension("new"), text).unwrap();
        std::fs::rename(offset.with_extension("new"), &offset).unwrap();
    };
    set_offset("+0");
    setup.write();
    let mut command = hookhold(setup.dir(), &["serve"]);
    command
        .env("LD_PRELOAD", libfaketime())
        .env("FAKETIME_TIMESTAMP_FILE", &offset)
        .envs([
            ("FAKETIME_NO_CACHE", "1"),
            ("FAKETIME_DONT_FAKE_MONOTONIC", "1"),
        ]);
    let relay = setup.start_as(&mut command).await;
    start_waits(&relay).await;

    set_offset("-1h");
    app.reply_with(200);
    relay.drain().await;
    let delivered = app.wait_for_delivered(4).await;
    let signed_at: i64 = delivered[3]
        .header("webhook-timestamp")
        .unwrap()
        .parse()
        .unwrap();
    assert!(relay.now() - signed_at > 3000, "the clock did not step");
}
