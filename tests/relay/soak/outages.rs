//! Crashes PostgreSQL and its replicas under a stream of tool calls.

use std::cell::Cell;
use std::time::Duration;

use serde_json::json;

use super::{CRASHES_PER_STORE, seeds, unreliable_tools};
use crate::support::http::Connection;
use crate::support::postgres::Postgres;
use crate::support::{Store, Webhook, now, until};
use crate::tools::scene::Scene;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL"]
async fn database_outages_and_kills_run_no_tool_twice() {
    for seed in seeds("SOAK_OUTAGES") {
        println!("outages: SOAK_SEED={seed}");
        fastrand::seed(seed);
        let database = Postgres::start();
        let scene = Scene::new(&Store::Postgres(database.url()), "");
        unreliable_tools::serve(&scene.app);
        let mut replicas = [scene.setup.start().await, scene.setup.start().await];
        let addresses = Cell::new(replicas.each_ref().map(|replica| replica.ingest));
        let is_over = Cell::new(false);
        let call_tools = async {
            let mut calls = Vec::new();
            while !is_over.get() {
                let call = scene.omnara.call(&scene.agent, "custom", json!({}));
                let webhook = Webhook::new(call.to_string());
                until("a replica acknowledges the call", async || {
                    let Ok(mut replica) =
                        Connection::open(addresses.get()[fastrand::usize(..2)]).await
                    else {
                        return false;
                    };
                    replica
                        .send(webhook.request(now()))
                        .await
                        .is_ok_and(|response| response.status == 200)
                })
                .await;
                calls.push(call);
                tokio::time::sleep(Duration::from_millis(fastrand::u64(..40))).await;
            }
            calls
        };
        let crash = async {
            for round in 0..CRASHES_PER_STORE {
                scene
                    .app
                    .wait_for_requests(scene.app.request_count() + fastrand::usize(1..20))
                    .await;
                if round % 5 < 4 {
                    tokio::task::block_in_place(|| database.control("restart"));
                } else {
                    let killed = fastrand::usize(..2);
                    replicas[killed].signal(rustix::process::Signal::KILL);
                    replicas[killed] = scene.setup.start().await;
                    addresses.set(replicas.each_ref().map(|replica| replica.ingest));
                }
            }
            is_over.set(true);
        };
        let (calls, ()) = tokio::join!(call_tools, crash);
        for call in &calls {
            scene.omnara.wait_for_result(call).await;
        }
        let interrupted = unreliable_tools::check(&scene.app, &scene.omnara);
        println!(
            "{} calls, of which {interrupted} were interrupted",
            calls.len()
        );
        assert!(!database.log().contains("deadlock"));
    }
}
