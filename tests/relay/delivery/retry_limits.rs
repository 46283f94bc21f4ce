//! `retry.max_attempts` and `retry.max_age` end a delivery's retries.

use std::time::Duration;

use hookhold::Clock;
use serde_json::json;

use crate::support::*;

on_both_stores!(
    max_attempts_makes_a_delivery_dead_and_a_replay_starts_the_count_again,
    max_age_expires_the_backlog_of_a_target_that_is_down_and_a_replay_starts_it_again,
);

const KINDS: [&str; 2] = ["http", "ao"];

async fn max_attempts_makes_a_delivery_dead_and_a_replay_starts_the_count_again(store: Store) {
    let app = Receiver::start();
    app.reply_with(500);
    let setup = Setup::to(&app)
        .on(&store)
        .with("targets.app.retry = { first_delay = '10ms', max_delay = '20ms', max_attempts = 3 }");
    let relay = setup.start().await;
    let event = relay.accept(&Webhook::unique()).await;
    relay.wait_for("/targets/app/dead", 1).await;
    assert_eq!(app.requests().len(), 3);
    assert!(
        relay
            .cli(&["show", &event])
            .await
            .ok()
            .contains("max_attempts")
    );

    relay.api_post("replay", json!({ "ids": [event] })).await;
    relay.wait_for("/targets/app/dead", 1).await;
    assert_eq!(app.requests().len(), 6);
}

async fn max_age_expires_the_backlog_of_a_target_that_is_down_and_a_replay_starts_it_again(
    store: Store,
) {
    let mut app = Receiver::stopped();
    let clock = Clock::default();
    let mut setup = Setup::without_targets().on(&store);
    for kind in KINDS {
        let order = if kind == "http" {
            "order_by = 'event'"
        } else {
            ""
        };
        setup = setup.with(&format!(
            "[targets.{kind}]\nkind = '{kind}'\nurl = '{}'\nretry.max_age = '1h'\nsecrets = ['{SECRET}']\n{order}",
            app.url()
        ));
    }
    let relay = setup.start_on(&clock).await;
    let old = relay.accept(&Webhook::unique()).await;
    relay.accept(&Webhook::unique()).await;
    clock.advance(Duration::from_secs(1800));
    let young = Webhook::unique();
    relay.accept(&young).await;
    clock.advance(Duration::from_secs(1801));
    for kind in KINDS {
        let status = relay.wait_for(&format!("/targets/{kind}/dead"), 2).await;
        assert_eq!(status["targets"][kind]["pending"], 1);
    }
    assert!(relay.cli(&["show", &old]).await.ok().contains("max_age"));

    relay
        .api_post("replay", json!({ "ids": [old], "target": "http" }))
        .await;
    clock.advance(Duration::from_secs(600));
    app.listen();
    relay.wait_for("/targets/http/delivered", 2).await;
    let is_young = |request: &Received| request.header("webhook-id") == Some(&young.id);
    assert!(app.delivered().iter().any(is_young));
    relay.stop().await;
}
