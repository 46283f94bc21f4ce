//! A bulk action does what was asked, and says what else it does.

use serde_json::json;

use crate::delivery::order::{ordered, post, sequences};
use crate::support::senders::{SHARED_SECRET, Sender, Signed, mac, setup_for};
use crate::support::{Receiver, Setup, Store, Webhook, on_both_stores};

on_both_stores!(
    a_replay_states_the_dead_letters_that_it_cancels,
    a_replay_releases_only_its_own_hold_on_an_ordered_target,
    a_search_compares_by_value_and_reports_what_it_cannot_compare,
);

#[tokio::test]
async fn a_request_that_selects_by_nothing_is_refused() {
    let relay = Setup::to(&Receiver::start()).start().await;
    relay.api_post("targets/app/pause", json!({})).await;
    relay.accept_many(2).await;
    for action in ["cancel", "replay"] {
        for body in [
            None,
            Some(json!({})),
            Some(json!({ "ids": null })),
            Some(json!({ "all": false, "limit": 5, "cursor": "" })),
        ] {
            let refused = relay.call("POST", &format!("/api/v1/{action}"), body).await;
            assert_eq!(refused.status, 400, "{refused:?}");
        }
    }
    assert_eq!(
        relay.api_post("cancel", json!({ "all": true })).await["matched"],
        2
    );
}

#[tokio::test]
async fn delivered_events_are_resent_in_bulk_only_on_request() {
    let app = Receiver::start();
    let relay = Setup::to(&app).start().await;
    relay.accept_many(2).await;
    relay.drain().await;
    let refused = relay.cli(&["replay", "--source", "omnara"]).await;
    assert!(
        refused.code == 1 && refused.stderr.contains("--state delivered"),
        "{refused:?}"
    );
    let refused = relay
        .call(
            "POST",
            "/api/v1/replay",
            Some(json!({ "source": "omnara" })),
        )
        .await;
    assert_eq!(refused.status, 400);
    for (round, flag) in (2..).zip(["--state=delivered", "--all", "--yes"]) {
        relay
            .cli(&["replay", "--source", "omnara", flag])
            .await
            .ok();
        relay.drain().await;
        assert_eq!(app.requests().len(), 2 * round, "{flag}");
    }
}

#[tokio::test]
async fn a_command_fails_if_its_where_fails_on_an_event() {
    let relay = Setup::without_targets().start().await;
    post(&relay, "a", &[1]).await;
    for command in ["events", "cancel", "erase"] {
        let output = relay.cli(&[command, "--where", "event > 1"]).await;
        assert!(
            output.code == 1 && output.stderr.contains("cannot compare"),
            "{output:?}"
        );
    }
}

async fn a_replay_states_the_dead_letters_that_it_cancels(store: Store) {
    let app = Receiver::start();
    let setup = Setup::to(&app).on(&store);
    let with_filter = |when| setup.clone().with(&format!("targets.app.when = '{when}'"));
    let relay = with_filter("data.a.b").start().await;
    post(&relay, "a", &[1, 2, 3]).await;
    relay.reload(&with_filter("data.sequence == 2")).await;

    let preview = relay
        .cli(&["replay", "--state", "dead", "--dry-run"])
        .await
        .ok();
    assert!(preview.contains("cancels 2 dead letters"), "{preview}");
    let result = relay.cli(&["replay", "--state", "dead"]).await.ok();
    assert!(result.contains("canceled 2 dead letters"), "{result}");
    let entry = &relay.api_get("audit").await["data"][0];
    assert_eq!([&entry["count"], &entry["canceled"]], [1, 2]);
    relay.wait_for("/targets/app/canceled", 2).await;
}

async fn a_replay_releases_only_its_own_hold_on_an_ordered_target(store: Store) {
    let app = Receiver::start();
    let setup = ordered(&app, &store).with("targets.app.order_wait = '0s'");
    let relay = setup.clone().without("targets.app").start().await;
    post(&relay, "a", &[2, 3, 1]).await;
    post(&relay, "b", &[1]).await;
    relay.reload(&setup).await;
    let first = relay
        .api_post(
            "replay",
            json!({ "agent": "a", "limit": 1, "more_follows": true }),
        )
        .await;

    // The first of these joins the same queue, holds it too, and then releases it.
    for other in [
        json!({ "where": "data.sequence == 3", "limit": 1, "more_follows": true }),
        json!({ "where": "data.sequence == 3" }),
        json!({ "agent": "b" }),
    ] {
        relay.api_post("replay", other).await;
    }
    app.wait_for_delivered(1).await;
    relay
        .api_post(
            "replay",
            json!({ "agent": "a", "cursor": first["next_cursor"] }),
        )
        .await;
    relay.drain().await;
    assert_eq!(sequences(&app.requests(), "a"), [1, 2, 3]);
}

async fn a_search_compares_by_value_and_reports_what_it_cannot_compare(store: Store) {
    let relay = Setup::without_targets().on(&store).start().await;
    let mut ids = Vec::new();
    for data in [
        json!({ "total": "5.00" }),
        json!({ "total": "2000.00" }),
        json!({}),
        json!({ "total": "free" }),
    ] {
        ids.push(
            relay
                .accept(&Webhook::new(
                    json!({ "event": "order", "data": data }).to_string(),
                ))
                .await,
        );
    }
    for (expression, id) in [
        ("data.total > 1000", &ids[1]),
        ("data.total <= 1000", &ids[0]),
    ] {
        let output = relay.cli(&["events", "--where", expression]).await;
        assert!(
            output.stdout.contains(id) && output.stdout.matches("hh_").count() == 1,
            "{output:?}"
        );
        assert!(
            output.stderr.contains(expression) && output.stderr.contains(&ids[3]),
            "{output:?}"
        );
    }
}

#[tokio::test]
async fn a_new_id_renews_the_senders_own_or_says_that_it_cannot() {
    const UUID: &str = "72d3162e-cc78-11e3-81ab-4c9367dc0958";
    let app = Receiver::start();
    let relay = setup_for(&app, &["github", "clerk", "stripe"])
        .with(&format!(
            "[sources.custom]
             kind = 'hmac'
             secrets = ['{SHARED_SECRET}']
             signature.header = 'x-signature'
             signed = '{{id}}.{{body}}'
             id = 'header.x-id'"
        ))
        .start()
        .await;
    let signature = |id: &str| {
        hex::encode(mac(
            ring::hmac::HMAC_SHA256,
            SHARED_SECRET.as_bytes(),
            &[id.as_bytes(), b".{}"],
        ))
    };
    let custom = Signed::new(
        "/webhooks/custom",
        &[("x-id", "e1"), ("x-signature", &signature("e1"))],
        "{}",
    );
    let replay = async |request: Signed| {
        let id = request.accept(&relay).await.json()["id"].clone();
        relay.drain().await;
        let said = relay
            .cli(&["replay", id.as_str().unwrap(), "--new-id"])
            .await
            .ok();
        relay.drain().await;
        (
            app.delivered().pop().unwrap(),
            said.contains("cannot be renewed"),
        )
    };

    let (got, is_kept) = replay(Sender::named("github").event(UUID, relay.now())).await;
    let renewed = got.header("x-github-delivery").unwrap();
    assert!(
        !is_kept && renewed != UUID && renewed.len() == UUID.len(),
        "{got:?}"
    );
    let (got, is_kept) = replay(Sender::named("clerk").event("e1", relay.now())).await;
    assert!(
        !is_kept && got.id() != "e1" && got.header("svix-id") == Some(got.id()),
        "{got:?}"
    );
    let (got, is_kept) = replay(custom).await;
    assert!(!is_kept && got.header("x-id") == Some(got.id()), "{got:?}");
    assert_eq!(got.header("x-signature"), Some(&*signature(got.id())));
    let (got, is_kept) = replay(Sender::named("stripe").event("e1", relay.now())).await;
    assert!(is_kept && got.id() != "e1", "{got:?}");
}
