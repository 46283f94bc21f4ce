//! A cancel that races with deliveries in flight still records every request, and reports what it applied.

use std::collections::HashSet;
use std::sync::Arc;

use serde_json::json;
use tokio::sync::Semaphore;

use crate::delivery::attempts::after_attempts;
use crate::support::{Receiver, Reply, Setup, Store, Webhook, on_both_stores, until};

on_both_stores!(
    canceling_a_draining_backlog_reports_exactly_what_was_canceled,
    a_response_that_arrives_after_its_cancel_is_recorded,
);

async fn canceling_a_draining_backlog_reports_exactly_what_was_canceled(store: Store) {
    const EVENTS: u64 = 1500;
    let app = Receiver::start();
    let gate = Arc::new(Semaphore::new(0));
    let reply_gate = gate.clone();
    app.reply(move |_| Reply::from(200).gated_by(&reply_gate));
    let setup = Setup::to(&app).with("targets.app = { timeout = '5m', rate_limit = 200 }");
    let relay = setup.on(&store).start().await;
    relay.accept_many(EVENTS as usize).await;

    gate.add_permits(Semaphore::MAX_PERMITS);
    app.wait_for_requests(50).await;
    let reported = relay.api_post("cancel", json!({ "all": true })).await;
    relay.drain().await;
    let recorded = async || relay.api_get("status").await["targets"]["app"].take();
    until("every request is recorded", async || {
        recorded().await["delivered"] == app.requests().len()
    })
    .await;

    let canceled = recorded().await["canceled"].as_u64().unwrap();
    assert!(canceled > 0 && canceled + app.requests().len() as u64 == EVENTS);
    assert_eq!(reported["matched"], canceled, "{reported}");
    let listed = relay.api_get("events?state=delivered&limit=1000").await;
    let listed = listed["data"].as_array().unwrap().iter();
    let listed = listed.map(|event| event["webhook_id"].as_str().unwrap().to_owned());
    assert!(
        listed
            .collect::<HashSet<_>>()
            .is_subset(&app.delivered_ids())
    );
}

async fn a_response_that_arrives_after_its_cancel_is_recorded(store: Store) {
    let app = Receiver::start();
    let gate = Arc::new(Semaphore::new(0));
    let reply_gate = gate.clone();
    app.reply(move |request| {
        Reply::from(request.id().parse::<u16>().unwrap()).gated_by(&reply_gate)
    });
    let setup = Setup::to(&app).with("targets.app.timeout = '5m'");
    let relay = setup.on(&store).start().await;
    relay
        .accept_all(&["200", "500"].map(|id| Webhook::unique().id(id)))
        .await;
    app.wait_for_requests(2).await;
    relay.api_post("cancel", json!({ "all": true })).await;

    gate.add_permits(2);
    for (status, state) in [(200, "delivered"), (500, "canceled")] {
        let delivery = after_attempts(&relay, &status.to_string(), 1).await;
        assert_eq!(delivery["state"], state);
        assert_eq!(delivery["attempts"][0]["status"], status);
    }
    assert_eq!(app.requests().len(), 2);
}
