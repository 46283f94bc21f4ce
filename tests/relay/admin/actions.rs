//! The admin API's actions: pause, replay and cancel.

use std::collections::HashSet;

use serde_json::json;

use super::queries::{column, pause};
use crate::support::{Receiver, Setup, Store, Webhook, on_both_stores, timeline_event, until};

on_both_stores!(
    a_pause_survives_a_restart_and_counts_no_attempt,
    a_replayed_delivery_has_a_fresh_budget_and_other_targets_are_untouched,
    a_replay_with_new_id_changes_the_webhook_id,
    replay_makes_a_pending_delivery_due_now,
    replay_routes_unrouted_events_again_and_can_send_to_a_new_target,
    a_canceled_delivery_is_not_sent_until_it_is_replayed,
    a_bulk_action_continues_from_its_cursor_and_excludes_later_events,
    a_removed_target_is_shown_and_its_deliveries_can_be_canceled,
    an_invalid_request_is_refused_and_changes_nothing,
);

async fn a_pause_survives_a_restart_and_counts_no_attempt(store: Store) {
    let app = Receiver::start();
    let setup = Setup::to(&app).on(&store);
    let relay = setup.start().await;
    pause(&relay).await;
    let sent = relay.accept_many(100).await;
    relay.stop().await;

    let relay = setup.start().await;
    assert_eq!(
        relay
            .api_post("drain", json!({ "timeout_seconds": 0.3 }))
            .await["pending"],
        100
    );
    assert_eq!(
        relay.api_get("status").await["targets"]["app"]["state"],
        "paused"
    );
    assert_eq!(app.requests().len(), 0);
    relay.api_post("targets/app/resume", json!({})).await;
    relay.drain().await;
    assert_eq!((app.delivered_ids(), app.requests().len()), (sent, 100));
    assert!(
        app.requests()
            .iter()
            .all(|request| request.header("hookhold-attempt") == Some("1"))
    );
}

async fn a_replayed_delivery_has_a_fresh_budget_and_other_targets_are_untouched(store: Store) {
    let app = Receiver::start();
    let audit = Receiver::start();
    let clock = hookhold::Clock::default();
    app.reply_with(500);
    let setup = Setup::to(&app).on(&store).with(&format!(
        "targets.app.retry = {{ first_delay = '20ms', give_up_after = '50ms' }}\ntargets.audit.url = '{}'",
        audit.url()
    ));
    let relay = setup.start_on(&clock).await;
    let id = relay.accept(&Webhook::unique()).await;
    relay.wait_for("/targets/app/dead", 1).await;
    relay.wait_for("/targets/audit/delivered", 1).await;

    let mut statuses = [500].into_iter();
    app.reply(move |_| statuses.next().unwrap_or(200));
    let before = app.requests().len();
    assert_eq!(
        relay
            .api_post("replay", json!({ "state": "dead", "dry_run": true }))
            .await["matched"],
        1
    );
    assert_eq!(relay.api_get("status").await["targets"]["app"]["dead"], 1);
    assert_eq!(
        relay.api_post("replay", json!({ "ids": [id] })).await["deliveries"],
        1
    );
    relay.drain().await;
    assert_eq!(
        (
            app.requests().len(),
            app.delivered().len(),
            audit.requests().len()
        ),
        (before + 2, 1, 1)
    );
    assert_eq!(app.delivered()[0].header("hookhold-replay"), Some("true"));
    let status = relay.api_get("status").await;
    assert_eq!(
        ["dead", "delivered", "held_bytes"].map(|key| &status["targets"]["app"][key]),
        [0, 1, 0]
    );
}

async fn a_replay_with_new_id_changes_the_webhook_id(store: Store) {
    let app = Receiver::start();
    let relay = Setup::to(&app).on(&store).start().await;
    let webhook = Webhook::unique();
    relay.accept(&webhook).await;
    for (new_id, distinct) in [(false, 1), (true, 2), (true, 3), (false, 3)] {
        relay.drain().await;
        assert_eq!(
            relay
                .api_post("replay", json!({ "ids": [webhook.id], "new_id": new_id }))
                .await["matched"],
            1
        );
        relay.drain().await;
        assert_eq!(app.delivered_ids().len(), distinct);
    }
    assert_eq!(app.delivered().len(), 5);
    assert!(
        app.delivered()
            .iter()
            .all(|request| request.body == webhook.body && request.verifies(crate::support::SECRET))
    );
}

async fn replay_makes_a_pending_delivery_due_now(store: Store) {
    let app = Receiver::start();
    app.reply_with(500);
    let slow = "targets.app.retry = { first_delay = '1h', max_delay = '1h' }";
    let relay = Setup::to(&app).on(&store).with(slow).start().await;
    let id = relay.accept(&Webhook::unique()).await;
    until("it backs off", async || {
        relay.api_get(&format!("events/{id}")).await["deliveries"][0]["next_attempt_at"].is_string()
    })
    .await;
    app.reply_with(200);
    assert_eq!(
        relay
            .api_post("replay", json!({ "state": "pending" }))
            .await["matched"],
        1
    );
    relay.drain().await;
    assert_eq!(app.requests().len(), 2);
}

async fn replay_routes_unrouted_events_again_and_can_send_to_a_new_target(store: Store) {
    let app = Receiver::start();
    let audit = Receiver::start();
    let setup = Setup::to(&app)
        .on(&store)
        .with("targets.app.events = ['agent_input']");
    let relay = setup.start().await;
    let sent = relay.accept_many(3).await;
    assert_eq!(
        relay
            .api_post("replay", json!({ "state": "unrouted" }))
            .await["matched"],
        0
    );

    let setup = setup.without("targets.app.events");
    relay.reload(&setup).await;
    assert_eq!(
        relay
            .api_post("replay", json!({ "state": "unrouted" }))
            .await["matched"],
        3
    );
    relay
        .reload(&setup.with(&format!("targets.audit.url = '{}'", audit.url())))
        .await;
    assert_eq!(
        relay.api_post("replay", json!({ "to": "audit" })).await["matched"],
        3
    );
    assert_eq!(
        relay.api_post("replay", json!({ "to": "audit" })).await["matched"],
        0
    );
    relay.drain().await;
    assert_eq!(
        (app.delivered_ids(), audit.delivered_ids()),
        (sent.clone(), sent)
    );
    assert_eq!((app.requests().len(), audit.requests().len()), (3, 3));
    assert_eq!(
        relay.api_get("status").await["sources"]["omnara"]["unrouted"],
        0
    );
}

async fn a_canceled_delivery_is_not_sent_until_it_is_replayed(store: Store) {
    let app = Receiver::start();
    let relay = Setup::to(&app)
        .on(&store)
        .with("targets.app.order = 'agent'")
        .start()
        .await;
    pause(&relay).await;
    for sequence in 1..=3 {
        let webhook = Webhook::new(timeline_event("model_output", "one", sequence));
        relay.accept(&webhook.id(&sequence.to_string())).await;
    }
    assert_eq!(
        relay.api_post("cancel", json!({ "ids": [] })).await["matched"],
        0
    );
    assert_eq!(
        relay
            .api_post("cancel", json!({ "ids": ["1", "unknown"] }))
            .await["matched"],
        1
    );
    relay.api_post("targets/app/resume", json!({})).await;
    relay.drain().await;
    assert_eq!(
        relay.api_post("cancel", json!({ "all": true })).await["matched"],
        0
    );
    assert_eq!(
        relay
            .api_post("replay", json!({ "state": "canceled" }))
            .await["matched"],
        1
    );
    relay.drain().await;
    assert_eq!(
        app.requests()
            .iter()
            .map(|request| request.id().to_owned())
            .collect::<Vec<_>>(),
        ["2", "3", "1"]
    );
}

async fn a_bulk_action_continues_from_its_cursor_and_excludes_later_events(store: Store) {
    let app = Receiver::start();
    let relay = Setup::to(&app).on(&store).start().await;
    pause(&relay).await;
    relay.accept_many(1100).await;
    let first = relay
        .api_post("cancel", json!({ "state": "pending", "limit": 550 }))
        .await;
    let later = relay.accept_many(5).await;
    let rest = relay
        .api_post(
            "cancel",
            json!({ "state": "pending", "cursor": first["next_cursor"] }),
        )
        .await;
    assert_eq!([&first["matched"], &rest["matched"]], [550, 550]);
    assert!(rest["next_cursor"].is_null());
    relay.api_post("targets/app/resume", json!({})).await;
    relay.drain().await;
    assert_eq!(app.delivered_ids(), later);
    assert_eq!(
        relay.api_get("status").await["targets"]["app"]["canceled"],
        1100
    );

    let newest = relay.api_get("events?state=canceled&limit=1000").await;
    let cursor = newest["next_cursor"].as_str().unwrap();
    let oldest = relay
        .api_get(&format!("events?state=canceled&limit=1000&cursor={cursor}"))
        .await;
    let listed = [&newest, &oldest].map(|page| column(page, "id")).concat();
    assert_eq!(
        (listed.len(), listed.iter().collect::<HashSet<_>>().len()),
        (1100, 1100)
    );
}

async fn a_removed_target_is_shown_and_its_deliveries_can_be_canceled(store: Store) {
    let app = Receiver::stopped();
    let other = Receiver::start();
    let setup = Setup::to(&app)
        .on(&store)
        .with(&format!("targets.other.url = '{}'", other.url()));
    let relay = setup.start().await;
    relay.accept_many(2).await;
    relay.reload(&setup.without("targets.app")).await;
    assert_eq!(
        relay.wait_for("/targets/app/configured", false).await["targets"]["app"]["pending"],
        2
    );
    assert!(
        relay
            .cli(&["status"])
            .await
            .ok()
            .contains("app was removed from the config with 2 events waiting")
    );
    assert_eq!(
        relay.api_post("cancel", json!({ "target": "app" })).await["matched"],
        2
    );
    relay.drain().await;
    assert_eq!(other.delivered().len(), 2);
}

async fn an_invalid_request_is_refused_and_changes_nothing(store: Store) {
    let app = Receiver::stopped();
    let relay = Setup::to(&app).on(&store).start().await;
    relay.accept(&Webhook::unique()).await;
    for body in [
        json!({ "stat": "dead" }),
        json!({ "state": "deceased" }),
        json!({ "agent": " " }),
        json!({ "since": "yesterday" }),
        json!({ "ids": "one" }),
        json!({ "limit": 0 }),
        json!({ "cursor": "x" }),
        json!({ "new_id": true }),
        json!([]),
        json!(null),
    ] {
        let response = relay
            .call("POST", "/api/v1/cancel", Some(body.clone()))
            .await;
        assert_eq!(
            response.status_and_code(),
            (400, "invalid_request".into()),
            "{body}"
        );
    }
    for (method, path, status) in [
        ("POST", "cancel", 400),
        ("GET", "cancel", 405),
        ("GET", "events?limit=0", 400),
        ("GET", "events?cursor=-1", 400),
        ("GET", "events?typo=1", 400),
        ("GET", "events/%ff", 400),
        ("GET", "events/%00", 404),
        ("GET", "nothing", 404),
        ("POST", "targets/ap/pause", 404),
        ("POST", "backfill", 400),
    ] {
        assert_eq!(
            relay
                .call(method, &format!("/api/v1/{path}"), None)
                .await
                .status_and_code()
                .0,
            status,
            "{path}"
        );
    }
    assert_eq!(
        relay
            .call("POST", "/api/v1/replay", Some(json!({ "to": "ap" })))
            .await
            .status,
        404
    );
    assert_eq!(
        relay.api_get("status").await["targets"]["app"]["pending"],
        1
    );
}
