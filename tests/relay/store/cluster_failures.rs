//! Three replicas under kills, freezes and database restarts, while copies of each event race each other.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use rustix::process::Signal;
use serde_json::Value;

use super::replicas::Cluster;
use crate::support::http::Connection;
use crate::support::{Receiver, Webhook, eventually, now, timeline_event, until};

const AGENTS: usize = 6;

/// Posts to one replica after another, as a sender behind a load balancer would, until one acknowledges.
async fn post_until_acknowledged(
    addresses: &Mutex<Vec<SocketAddr>>,
    mut replica: usize,
    webhook: Webhook,
) -> Value {
    eventually("a replica acknowledges the event", async || {
        replica += 1;
        let address = addresses.lock()[replica % 3];
        let post = async {
            Connection::open(address)
                .await?
                .send(webhook.request(now()))
                .await
        };
        let response = tokio::time::timeout(Duration::from_secs(2), post)
            .await
            .ok()?
            .ok()?;
        (response.status == 200).then(|| response.json())
    })
    .await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL"]
async fn nothing_is_lost_duplicated_or_reordered_and_no_transaction_deadlocks() {
    let app = Receiver::start();
    let settings = "targets.app = { order = 'agent', order_wait = '1h' }";
    let mut cluster = Cluster::start(&app, settings).await;
    let addresses = Mutex::new(
        cluster
            .replicas
            .iter()
            .map(|relay| relay.ingest)
            .collect::<Vec<_>>(),
    );
    let finished = Mutex::new(false);

    // Each round sends an agent's next two events at once, and each of those to two replicas.
    let send = async |agent: usize| {
        let mut last = 0;
        while !*finished.lock() {
            let copies = [last + 2, last + 2, last + 1, last + 1]
                .into_iter()
                .enumerate();
            let responses = join_all(copies.map(|(copy, sequence)| {
                let body = timeline_event("model_output", &agent.to_string(), sequence);
                post_until_acknowledged(&addresses, agent + copy, Webhook::new(body))
            }))
            .await;
            for pair in responses.chunks(2) {
                assert_eq!(pair[0]["id"], pair[1]["id"]);
                assert!(
                    pair.iter().any(|answer| answer["duplicate"] == true),
                    "{pair:?}"
                );
            }
            last += 2;
            // Slow senders leave CPU for the tests that run beside this one.
            tokio::time::sleep(Duration::from_millis(150)).await;
        }
        last
    };
    let more_arrive = async || app.wait_for_delivered(app.delivered().len() + 30).await;
    let disturb = async {
        more_arrive().await;
        let killed = cluster.lease_holder().await;
        cluster.replicas[killed].signal(Signal::KILL);
        cluster.replicas[killed] = cluster.setup.start().await;
        addresses.lock()[killed] = cluster.replicas[killed].ingest;
        more_arrive().await;

        let frozen = cluster.lease_holder().await;
        cluster.replicas[frozen].signal(Signal::STOP);
        more_arrive().await;
        cluster.replicas[frozen].signal(Signal::CONT);

        for _ in 0..2 {
            tokio::task::block_in_place(|| cluster.database.control("restart"));
            more_arrive().await;
        }
        *finished.lock() = true;
    };
    let (lengths, ()) = tokio::join!(join_all((0..AGENTS).map(send)), disturb);

    let total: u64 = lengths.iter().sum();
    until("everything is delivered", async || {
        cluster
            .database
            .sql("SELECT count(*) FROM outcomes WHERE state = 'delivered'")
            == total.to_string()
    })
    .await;
    let status = cluster.replicas[0].api_get("status").await;
    assert_eq!(status["sources"]["omnara"]["stored"], total);
    assert_eq!(status["targets"]["app"]["pending"], 0);
    // An event that was in flight at a failure arrives again, so only first arrivals are compared.
    let mut seen = BTreeSet::new();
    let mut timelines = BTreeMap::<String, Vec<u64>>::new();
    for request in app
        .requests()
        .iter()
        .filter(|request| seen.insert(request.id().to_owned()))
    {
        let data = &request.json()["data"];
        let timeline = timelines.entry(data["agent_id"].to_string()).or_default();
        timeline.push(data["sequence"].as_u64().unwrap());
    }
    let expected = lengths
        .iter()
        .map(|&length| (1..=length).collect::<Vec<_>>());
    assert_eq!(
        timelines.into_values().collect::<Vec<_>>(),
        expected.collect::<Vec<_>>()
    );
    assert!(!cluster.database.log().contains("deadlock"));
}
