//! Three real replicas on one PostgreSQL.

use std::collections::{BTreeMap, HashSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use parking_lot::Mutex;
use rustix::process::Signal;
use serde_json::json;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::support::http::{Connection, get};
use crate::support::postgres::Postgres;
use crate::support::{
    Receiver, Relay, Reply, Setup, Store, Webhook, eventually, hookhold, now, proxy,
    timeline_event, tool_call_update, until,
};

pub struct Cluster {
    pub replicas: Vec<Relay>,
    pub database: Postgres,
    pub setup: Setup,
}

impl Cluster {
    /// All three start at once, on an empty database.
    pub async fn start(app: &Receiver, more: &str) -> Self {
        let database = Postgres::start();
        let setup = Setup::to(app)
            .on(&Store::Postgres(database.url()))
            .with(more);
        setup.write();
        let start = async |_| setup.start_as(&mut hookhold(setup.dir(), &["serve"])).await;
        Self {
            replicas: join_all((0..3).map(start)).await,
            database,
            setup,
        }
    }

    /// The index of the replica that holds the target's lease.
    pub async fn lease_holder(&self) -> usize {
        let holds_lease = |replica: &Relay| {
            let log = replica.log();
            log.lines()
                .rfind(|line| line.contains("lane app"))
                .is_some_and(|line| line.contains("takes over"))
        };
        eventually("a replica has the lane", async || {
            self.replicas.iter().position(holds_lease)
        })
        .await
    }

    async fn remove_lease_holder(&mut self) -> Relay {
        let at = self.lease_holder().await;
        self.replicas.remove(at)
    }

    fn load(&self) -> Load {
        let mut load = Load::default();
        for replica in self.replicas.iter().chain(&self.replicas) {
            load.senders.spawn(keep_sending(
                replica.ingest,
                load.acknowledged.clone(),
                load.stop.clone(),
            ));
        }
        load
    }
}

/// Senders that keep posting new events to every replica, until it has stopped.
#[derive(Default)]
struct Load {
    acknowledged: Arc<Mutex<HashSet<String>>>,
    stop: CancellationToken,
    senders: JoinSet<()>,
}

async fn keep_sending(
    to: SocketAddr,
    acknowledged: Arc<Mutex<HashSet<String>>>,
    stop: CancellationToken,
) {
    while !stop.is_cancelled() {
        let webhook = Webhook::unique();
        let response = async {
            Connection::open(to)
                .await?
                .send(webhook.request(now()))
                .await
        };
        match response.await {
            Ok(response) if response.status == 200 => drop(acknowledged.lock().insert(webhook.id)),
            Ok(_) => {}
            // The system may give a stopped replica's port to another test.
            Err(_) if Connection::open(to).await.is_err() => return,
            Err(_) => {}
        }
        // The senders are slow, so that a test that waits for a lease to expire does not starve other tests
        // of CPU.
        tokio::time::sleep(Duration::from_millis(30)).await;
    }
}

impl Load {
    async fn wait_for_more(&self, events: usize) {
        let enough = self.acknowledged.lock().len() + events;
        until("more events are acknowledged", async || {
            self.acknowledged.lock().len() >= enough
        })
        .await;
    }

    /// Checks that every acknowledged event arrives, and that the store's counts agree. Returns how many there were.
    async fn finish(self, relay: &Relay, app: &Receiver) -> usize {
        self.wait_for_more(50).await;
        self.stop.cancel();
        self.senders.join_all().await;
        relay.drain().await;
        let acknowledged = self.acknowledged.lock().clone();
        let arrived = app.delivered_ids();
        assert_eq!(
            acknowledged.difference(&arrived).count(),
            0,
            "acknowledged events were lost"
        );
        assert_eq!(
            relay.api_get("status").await["targets"]["app"]["delivered"],
            arrived.len()
        );
        acknowledged.len()
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL"]
async fn replicas_that_start_together_deliver_each_event_once() {
    let app = Receiver::start();
    let cluster = Cluster::start(&app, "").await;
    let load = cluster.load();
    join_all(
        cluster
            .replicas
            .iter()
            .map(|replica| replica.accept_many(400)),
    )
    .await;
    let acknowledged = load.finish(&cluster.replicas[0], &app).await + 1200;
    assert_eq!(
        (app.requests().len(), app.delivered_ids().len()),
        (acknowledged, acknowledged)
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL"]
async fn copies_that_reach_every_replica_at_once_make_one_event() {
    let app = Receiver::start();
    let cluster = Cluster::start(&app, "").await;
    for round in 1..=20 {
        let same = Webhook::unique();
        // These are deduplicated by webhook id, by timeline position and by tool call, respectively.
        let copies = || {
            let sequenced = timeline_event("tool_result", "one", round);
            let ready = tool_call_update(&format!("call_{round}"), "ready");
            [same.clone(), Webhook::new(sequenced), Webhook::new(ready)]
        };
        let post = async |replica: &Relay| {
            join_all(copies().iter().map(|webhook| replica.post(webhook))).await
        };
        let responses = join_all(cluster.replicas.iter().map(post)).await;
        for kind in 0..3 {
            let responses: Vec<_> = responses
                .iter()
                .map(|of_replica| of_replica[kind].json())
                .collect();
            assert!(
                responses
                    .iter()
                    .all(|response| response["id"].is_string()
                        && response["id"] == responses[0]["id"]),
                "{responses:?}"
            );
            assert_eq!(
                responses
                    .iter()
                    .filter(|response| response["duplicate"] == false)
                    .count(),
                1
            );
        }
    }
    cluster.replicas[0].drain().await;
    assert_eq!(app.requests().len(), 60);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL"]
async fn another_replica_takes_over_from_one_that_is_killed() {
    let app = Receiver::start();
    let mut cluster = Cluster::start(&app, "").await;
    let load = cluster.load();
    app.wait_for_delivered(100).await;
    drop(cluster.remove_lease_holder().await);
    let left = "SELECT extract(epoch FROM max(expires_at) - now()) <= 10 FROM work_leases";
    assert_eq!(
        cluster.database.sql(left),
        "t",
        "no lease keeps the others waiting for over 10 s"
    );
    load.finish(&cluster.replicas[0], &app).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL"]
async fn a_clean_stop_releases_its_leases_and_nothing_is_sent_twice() {
    let app = Receiver::start();
    let mut cluster = Cluster::start(&app, "").await;
    let load = cluster.load();
    for _ in 0..2 {
        app.wait_for_delivered(app.delivered().len() + 50).await;
        let lane = cluster
            .database
            .sql("SELECT holder FROM work_leases WHERE name = 'lane app'");
        cluster.remove_lease_holder().await.stop().await;
        assert!(
            !cluster
                .database
                .sql("SELECT holder FROM work_leases")
                .contains(&lane)
        );
    }
    load.finish(&cluster.replicas[0], &app).await;
    assert_eq!(app.requests().len(), app.delivered_ids().len());
    cluster.remove_lease_holder().await.stop().await;
    assert_eq!(cluster.database.sql("SELECT name FROM work_leases"), "");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL"]
async fn a_replica_frozen_past_its_lease_cannot_overwrite_its_successors_results() {
    let app = Receiver::start();
    let gate = Arc::new(Semaphore::new(0));
    // The frozen replica gets a response that would make the delivery dead, and its successor one that asks
    // for a retry.
    let mut replies = [Reply::from(410).gated_by(&gate)].into_iter();
    app.reply(move |request| {
        if request.id() == "contested" {
            replies.next().unwrap_or(500.into())
        } else {
            200.into()
        }
    });
    let settings = "targets.app = { timeout = '5m', retry = { give_up_on = [410], first_delay = '1h', max_delay = '1h' } }";
    let mut cluster = Cluster::start(&app, settings).await;
    let load = cluster.load();
    cluster.replicas[0]
        .accept(&Webhook::unique().id("contested"))
        .await;
    until("it is in flight", async || {
        app.requests()
            .iter()
            .any(|request| request.id() == "contested")
    })
    .await;

    let frozen = cluster.remove_lease_holder().await;
    frozen.signal(Signal::STOP);
    gate.add_permits(1);
    let other = &cluster.replicas[0];
    let delivery = async || other.api_get("events/contested").await["deliveries"][0].clone();
    until(
        "the successor has tried it, and again on its release",
        async || delivery().await["attempt_count"] == 2,
    )
    .await;
    frozen.signal(Signal::CONT);
    until("the old holder knows", async || {
        frozen
            .log()
            .lines()
            .any(|line| line.contains("lost") && line.contains("lane app"))
    })
    .await;
    until("the old holder takes events again", async || {
        frozen.post(&Webhook::unique()).await.status == 200
    })
    .await;

    let delivery = delivery().await;
    assert_eq!(delivery["state"], "pending");
    assert!(
        delivery["attempts"]
            .as_array()
            .unwrap()
            .iter()
            .all(|attempt| attempt["status"] == 500),
        "{delivery}"
    );
    app.reply_with(200);
    frozen
        .api_post("replay", json!({ "ids": ["contested"] }))
        .await;
    load.finish(&frozen, &app).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL"]
async fn while_the_database_is_down_replicas_refuse_events_and_then_recover() {
    let app = Receiver::start();
    let cluster = Cluster::start(&app, "").await;
    let load = cluster.load();
    app.wait_for_delivered(100).await;
    cluster.database.control("stop");
    for replica in &cluster.replicas {
        let response = replica.post(&Webhook::unique()).await;
        assert_eq!(response.status_and_code(), (503, "unavailable".into()));
        assert!(response.headers.contains_key("retry-after"));
        until("it is not ready", async || {
            get(replica.ingest, "/readyz").await.status == 503
        })
        .await;
        assert_eq!(get(replica.ingest, "/healthz").await.status, 200);
        assert_eq!(replica.metric("hookhold_ready").await, Some(0.0));
        let status = replica.cli(&["status"]).await;
        assert!(
            status.code == 1 && status.stderr.contains("PostgreSQL cannot be reached"),
            "{status:?}"
        );
    }
    cluster.database.control("start");
    for replica in &cluster.replicas {
        until("it is ready", async || {
            get(replica.ingest, "/readyz").await.status == 200
        })
        .await;
        replica.accept(&Webhook::unique()).await;
    }
    load.finish(&cluster.replicas[0], &app).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL"]
async fn a_pause_and_the_limit_on_concurrency_hold_for_the_whole_cluster() {
    let app = Receiver::start();
    let gate = Arc::new(Semaphore::new(0));
    let mut cluster = Cluster::start(&app, "targets.app.concurrency = 3").await;
    let holder = cluster.remove_lease_holder().await;
    let [one, two] = &cluster.replicas[..] else {
        unreachable!()
    };
    let pending_after_timeout = async || {
        assert_eq!(
            two.api_post("drain", json!({ "timeout_seconds": 1 })).await["pending"],
            30
        );
        app.requests().len()
    };
    one.api_post("targets/app/pause", json!({})).await;
    for replica in [one, two, &holder] {
        replica.accept_many(10).await;
        assert_eq!(
            replica.api_get("status").await["targets"]["app"]["state"],
            "paused"
        );
    }
    assert_eq!(pending_after_timeout().await, 0);

    let reply_gate = gate.clone();
    app.reply(move |_| Reply::from(200).gated_by(&reply_gate));
    two.api_post("targets/app/resume", json!({})).await;
    app.wait_for_requests(1).await;
    assert!(pending_after_timeout().await <= 3);
    gate.add_permits(30);
    one.drain().await;
    assert_eq!(app.requests().len(), 30);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL"]
async fn the_rate_limit_holds_for_the_whole_cluster() {
    let app = Receiver::start();
    let cluster = Cluster::start(&app, "targets.app.rate_limit = 10").await;
    let started = Instant::now();
    join_all(
        cluster
            .replicas
            .iter()
            .map(|replica| replica.accept_many(10)),
    )
    .await;
    cluster.replicas[0].drain().await;
    // Only a lower bound is checked, because a busy machine can make it slower.
    assert!(started.elapsed() > Duration::from_secs(2));
    assert_eq!(app.requests().len(), 30);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL"]
async fn timelines_spread_over_replicas_arrive_in_order() {
    let app = Receiver::start();
    let cluster = Cluster::start(
        &app,
        "targets.app = { order = 'agent', order_wait = '10m' }",
    )
    .await;
    let event = |n: u64| {
        Webhook::new(timeline_event(
            "model_output",
            &format!("agent{}", n % 5),
            n / 5 + 1,
        ))
    };
    let mut webhooks: Vec<_> = (0..150).map(event).collect();
    fastrand::Rng::with_seed(8).shuffle(&mut webhooks);
    join_all(
        cluster
            .replicas
            .iter()
            .zip(webhooks.chunks(50))
            .map(|(replica, share)| replica.accept_all(share)),
    )
    .await;
    cluster.replicas[0].drain().await;
    let mut timelines = BTreeMap::<String, Vec<u64>>::new();
    for data in app
        .requests()
        .iter()
        .map(|request| request.json()["data"].clone())
    {
        timelines
            .entry(data["agent_id"].to_string())
            .or_default()
            .push(data["sequence"].as_u64().unwrap());
    }
    assert_eq!(
        timelines.into_values().collect::<Vec<_>>(),
        vec![(1..=30).collect::<Vec<_>>(); 5]
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL"]
async fn a_distant_lease_holder_delivers_during_a_stream_of_calls_to_another_replica() {
    let database = Postgres::start();
    let app = Receiver::start();
    let distant = proxy::delayed(database.address(), Duration::from_millis(40));
    let holder = Setup::to(&app).on(&Store::Postgres(Postgres::url_at(distant)));
    let holder = holder.start().await;
    until("it has the lane", async || {
        holder.log().contains("lane app")
    })
    .await;
    let near = Setup::to(&app).on(&Store::Postgres(database.url()));
    let near = near.start().await;

    let stream = async |sender| {
        for call in 0.. {
            let call = format!("call_{sender}_{call}");
            near.accept(&Webhook::new(tool_call_update(&call, "ready")))
                .await;
        }
    };
    tokio::select! {
        _ = join_all((0..2).map(stream)) => unreachable!(),
        _ = app.wait_for_delivered(300) => {}
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL"]
async fn leases_are_spread_evenly_as_replicas_join_and_nothing_is_sent_twice() {
    let database = Postgres::start();
    let app = Receiver::start();
    let mut setup = Setup::without_targets().on(&Store::Postgres(database.url()));
    for number in 0..6 {
        setup = setup.with(&format!("targets.t{number}.url = '{}'", app.url()));
    }
    let lanes_of_each = "SELECT count(*) FROM work_leases WHERE name LIKE 'lane %' GROUP BY split_part(holder, ' ', 1)";
    let mut replicas = Vec::new();
    let mut events = 0;
    for expected in ["6", "3\n3", "2\n2\n2"] {
        replicas.push(setup.start().await);
        until("the lanes are spread", async || {
            events += replicas[0].accept_many(1).await.len();
            database.sql(lanes_of_each) == expected
        })
        .await;
    }
    replicas[0].drain().await;
    assert_eq!(app.requests().len(), 6 * events);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL"]
async fn following_the_cursor_misses_no_event_though_replicas_commit_out_of_order() {
    let database = Postgres::start();
    let distant = proxy::delayed(database.address(), Duration::from_millis(30));
    let setup = Setup::without_targets();
    let near = setup
        .clone()
        .on(&Store::Postgres(database.url()))
        .start()
        .await;
    let distant = setup
        .on(&Store::Postgres(Postgres::url_at(distant)))
        .start()
        .await;

    let send = async { tokio::join!(near.accept_many(1000), distant.accept_many(200)) };
    let mut listed = HashSet::new();
    let mut after = String::new();
    let follow = until("every event has been listed", async || {
        let mut cursor = String::new();
        let mut newest = None;
        loop {
            let page = near
                .api_get(&format!("events?limit=1000{after}{cursor}"))
                .await;
            for event in page["data"].as_array().unwrap() {
                newest.get_or_insert(format!("&after={}", event["cursor"].as_str().unwrap()));
                assert!(listed.insert(event["id"].to_string()));
            }
            let Some(next) = page["next_cursor"].as_str() else {
                break;
            };
            cursor = format!("&cursor={next}");
        }
        after = newest.unwrap_or(after.clone());
        listed.len() == 1200
    });
    tokio::join!(send, follow);
}
