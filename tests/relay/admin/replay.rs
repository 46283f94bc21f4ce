//! A replay applies the target's current filters and its order.

use serde_json::json;

use crate::delivery::order::{ordered, post, sequences};
use crate::support::{Receiver, Setup, Store, Webhook, on_both_stores};

on_both_stores!(
    a_replay_evaluates_the_filter_again_unless_it_names_the_target,
    a_bulk_replay_to_an_ordered_target_keeps_each_agents_order,
);

async fn a_replay_evaluates_the_filter_again_unless_it_names_the_target(store: Store) {
    let app = Receiver::start();
    let setup = Setup::to(&app).on(&store);
    let with_filter = |when| setup.clone().with(&format!("targets.app.when = '{when}'"));
    let relay = with_filter("data.agent_id + 1 > 0").start().await;
    let id = relay.accept(&Webhook::unique()).await;
    relay.wait_for("/targets/app/dead", 1).await;

    relay.reload(&with_filter("data.sequence > 1")).await;
    let replayed = relay.api_post("replay", json!({ "ids": [id] })).await;
    assert_eq!(
        (&replayed["matched"], &replayed["filtered_out"]),
        (&json!(0), &json!(1))
    );
    relay.drain().await;
    assert_eq!(app.requests().len(), 0);

    let forced = json!({ "ids": [id], "to": "app" });
    assert_eq!(relay.api_post("replay", forced).await["matched"], 1);
    app.wait_for_delivered(1).await;
}

async fn a_bulk_replay_to_an_ordered_target_keeps_each_agents_order(store: Store) {
    let app = Receiver::start();
    let setup = ordered(&app, &store).with("targets.app.order_wait = '0s'");
    let relay = setup.clone().without("targets.app").start().await;
    post(&relay, "a", &[2, 3, 4, 5]).await;
    // These put the agent's first event into a later batch and a later request of the replay.
    relay.accept_many(2500).await;
    post(&relay, "a", &[1]).await;

    relay.reload(&setup).await;
    relay.cli(&["replay", "--all", "--to", "app"]).await.ok();
    relay.drain().await;
    assert_eq!(sequences(&app.requests(), "a"), [1, 2, 3, 4, 5]);
}
