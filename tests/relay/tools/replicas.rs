//! A running tool outlives a handover and an outage of the database, and its answer is still posted.

use rustix::process::Signal;
use serde_json::json;

use super::scene::*;
use crate::support::postgres::Postgres;
use crate::support::*;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL"]
async fn a_replica_that_hands_over_waits_for_its_tools_while_the_next_runs_new_calls() {
    let database = Postgres::start();
    let scene = Scene::new(
        &Store::Postgres(database.url()),
        "targets.app.timeout = '10m'",
    );
    let gate = scene.gate_answers();
    let first = scene.setup.start().await;
    let (slow, _) = scene.call(&first, json!({})).await;
    scene.app.wait_for_requests(1).await;
    let second = scene.setup.start().await;
    first.signal(Signal::TERM);

    scene.app.come_back(Reply::from(200).body("done"));
    scene
        .assert_answered(&scene.call(&second, json!({})).await.0)
        .await;
    // The run would have been abandoned by now, if it had not been renewed.
    let silence = "SELECT (jsonb(details) ->> 'heard_at')::bigint - received_at > 16000 FROM queue JOIN events ON id = event";
    until("the tool has run for 16 s", async || {
        database.sql(silence) != "f"
    })
    .await;
    gate.add_permits(1);
    scene.assert_answered(&slow).await;
    assert_eq!(scene.app.request_count(), 2);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL"]
async fn answers_that_arrive_while_the_database_is_away_are_posted_once_it_is_back() {
    let database = Postgres::start();
    let scene = Scene::new(&Store::Postgres(database.url()), "");
    let gate = scene.gate_answers();
    let replicas = [scene.setup.start().await, scene.setup.start().await];
    let mut calls = Vec::new();
    for number in 0..6 {
        calls.push(scene.call(&replicas[number % 2], json!({})).await.0);
    }
    scene.app.wait_for_requests(6).await;
    tokio::task::block_in_place(|| database.control("stop"));
    gate.add_permits(6);
    // Every lease expires meanwhile.
    tokio::time::sleep(std::time::Duration::from_secs(12)).await;
    tokio::task::block_in_place(|| database.control("start"));
    for call in &calls {
        scene.assert_answered(call).await;
    }
    assert_eq!(scene.app.request_count(), 6);
}
