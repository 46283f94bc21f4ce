//! Workers take the deliveries of a pull target through the API, and answer for each of them.

use std::collections::HashSet;
use std::time::Duration;

use base64::prelude::*;
use futures_util::future::join_all;
use hookhold::Clock;
use serde_json::{Value, json};

use crate::store::disk::padded;
use crate::support::postgres::Postgres;
use crate::support::*;

on_both_stores!(
    a_waiting_worker_gets_a_signed_event_and_its_lease_survives_a_crash,
    expired_leases_and_nacks_are_attempts_that_end_in_a_dead_letter,
    filters_templates_order_and_pause_apply,
    a_cancel_and_a_pause_apply_at_once_to_a_busy_worker,
    a_large_batch_ends_at_its_size_limit_and_leaves_the_rest_for_the_next,
);

fn setup(store: &Store, more: &str) -> Setup {
    Setup::without_targets()
        .on(store)
        .with("targets.jobs.kind = 'pull'")
        .with(more)
}

async fn pull(relay: &Relay, request: Value) -> Vec<Value> {
    let batch = relay.api_post("targets/jobs/pull", request).await;
    batch["data"].as_array().unwrap().clone()
}

async fn pull_now(relay: &Relay) -> Vec<Value> {
    pull(relay, json!({ "wait_seconds": 0 })).await
}

/// Sends an ack, a nack or an extend for these deliveries, and returns how many it applied to.
async fn answer(relay: &Relay, action: &str, deliveries: &[Value], mut request: Value) -> u64 {
    request["receipts"] = deliveries
        .iter()
        .map(|delivery| delivery["receipt"].clone())
        .collect();
    relay
        .api_post(&format!("targets/jobs/{action}"), request)
        .await["applied"]
        .as_u64()
        .unwrap()
}

async fn ack(relay: &Relay, deliveries: &[Value]) -> u64 {
    answer(relay, "ack", deliveries, json!({})).await
}

fn body(delivery: &Value) -> Vec<u8> {
    BASE64_STANDARD
        .decode(delivery["body_base64"].as_str().unwrap())
        .unwrap()
}

fn texts(deliveries: &[Value]) -> Vec<String> {
    deliveries
        .iter()
        .map(|delivery| String::from_utf8(body(delivery)).unwrap())
        .collect()
}

async fn a_waiting_worker_gets_a_signed_event_and_its_lease_survives_a_crash(store: Store) {
    let setup = setup(&store, "");
    let relay = setup.start().await;
    let webhook = Webhook::unique();
    let request = json!({ "wait_seconds": 50, "lease_seconds": 600 });
    let (pulled, event) = tokio::join!(pull(&relay, request), relay.accept(&webhook));
    assert_eq!(
        (&pulled[0]["event_id"], &pulled[0]["attempt"]),
        (&json!(event), &json!(1))
    );
    assert_eq!(body(&pulled[0]), webhook.body);
    let headers: std::collections::HashMap<String, String> =
        serde_json::from_value(pulled[0]["headers"].clone()).unwrap();
    let verifier = standardwebhooks::Webhook::new(SECRET).unwrap();
    verifier
        .verify(&webhook.body, &(&headers).try_into().unwrap())
        .unwrap();
    drop(relay);

    let relay = setup.start().await;
    assert_eq!(pull_now(&relay).await, [Value::Null; 0]);
    assert!(
        relay
            .cli(&["status"])
            .await
            .stdout
            .contains("jobs: workers hold 1 event")
    );
    assert!(
        relay
            .call("GET", "/", None)
            .await
            .text()
            .contains("Workers hold 1 event")
    );
    assert_eq!(
        relay
            .metric(r#"hookhold_deliveries_leased{target="jobs"}"#)
            .await,
        Some(1.0)
    );
    assert_eq!(
        (ack(&relay, &pulled).await, ack(&relay, &pulled).await),
        (1, 0)
    );
    relay.wait_for("/targets/jobs/delivered", 1).await;
    assert_eq!(
        relay
            .metric(r#"hookhold_attempts_total{target="jobs",outcome="delivered"}"#)
            .await,
        Some(1.0)
    );
}

async fn expired_leases_and_nacks_are_attempts_that_end_in_a_dead_letter(store: Store) {
    let clock = Clock::default();
    let pass = |minutes: u64| clock.advance(Duration::from_secs(minutes * 60));
    let relay = setup(
        &store,
        "targets.jobs.retry = { max_attempts = 4, first_delay = '2m' }",
    )
    .start_on(&clock)
    .await;
    let take = async || pull(&relay, json!({ "wait_seconds": 0, "lease_seconds": 600 })).await;
    let event = relay.accept(&Webhook::unique()).await;

    let first = take().await;
    assert_eq!(
        answer(&relay, "extend", &first, json!({ "lease_seconds": 1800 })).await,
        1
    );
    pass(20);
    assert!(take().await.is_empty());
    pass(11);
    let second = take().await;
    assert_eq!(
        (&second[0]["attempt"], ack(&relay, &first).await),
        (&json!(2), 0)
    );

    let nack = json!({ "delay_seconds": 3600, "error": "the \u{1b}[31mdatabase\nis locked" });
    assert_eq!(answer(&relay, "nack", &second, nack).await, 1);
    let status = relay.cli(&["status"]).await.stdout;
    assert!(
        status.contains("is locked") && !status.contains('\u{1b}'),
        "{status}"
    );
    pass(50);
    assert!(take().await.is_empty());
    pass(11);
    assert_eq!(answer(&relay, "nack", &take().await, json!({})).await, 1);
    assert!(take().await.is_empty());
    pass(11);

    // No worker pulls again, and the relay still finds that the last lease has expired.
    assert_eq!(take().await[0]["attempt"], 4);
    pass(11);
    relay.wait_for("/targets/jobs/dead", 1).await;
    let shown = relay.cli(&["show", &event]).await.ok();
    assert_eq!(shown.matches("the lease expired").count(), 2, "{shown}");
    relay.api_post("replay", json!({ "state": "dead" })).await;
    let replayed = take().await;
    assert_eq!(
        (
            &replayed[0]["headers"]["hookhold-replay"],
            ack(&relay, &replayed).await
        ),
        (&json!("true"), 1)
    );
    relay.stop().await;
}

async fn a_cancel_and_a_pause_apply_at_once_to_a_busy_worker(store: Store) {
    let relay = setup(&store, "").start().await;
    let mut events = Vec::new();
    for _ in 0..24 {
        events.push(relay.accept(&Webhook::unique()).await);
    }
    let mut pulled = Vec::new();
    let mut take = async |batches: usize| {
        for _ in 0..batches {
            let batch = pull(
                &relay,
                json!({ "max": 2, "wait_seconds": 0, "lease_seconds": 600 }),
            )
            .await;
            pulled.extend(
                batch
                    .iter()
                    .map(|delivery| delivery["event_id"].as_str().unwrap().to_owned()),
            );
        }
        pulled.len()
    };
    assert_eq!(take(3).await, 6);
    relay.api_post("targets/jobs/pause", json!({})).await;
    assert_eq!(take(1).await, 6);
    relay.api_post("targets/jobs/resume", json!({})).await;
    assert_eq!(take(3).await, 12);
    let canceled: Vec<_> = events.drain(13..15).collect();
    relay.api_post("cancel", json!({ "ids": canceled })).await;
    take(8).await;
    assert_eq!(pulled, events);
}

async fn a_large_batch_ends_at_its_size_limit_and_leaves_the_rest_for_the_next(store: Store) {
    const BODY_BYTES: usize = 300_000;
    // The template doubles each body, and fails for the one event that has no text.
    let template = r#"targets.jobs.body = "{{ data.text * 2 if data.text else data.no.such }}""#;
    let relay = setup(&store, template).start().await;
    relay
        .accept(&Webhook::new(timeline_event("agent_input", "a", 1)))
        .await;
    let mut events = Vec::new();
    for _ in 0..40 {
        events.push(relay.accept(&padded(BODY_BYTES / 2)).await);
    }
    let request = json!({ "max": 1000, "wait_seconds": 0, "lease_seconds": 600 });
    let first = pull(&relay, request.clone()).await;
    let second = pull(&relay, request).await;
    // Base64 makes each body a third larger, and the last delivery of a batch may pass the limit.
    let fit = (8_usize << 20).div_ceil(BODY_BYTES / 3 * 4);
    assert_eq!([first.len(), second.len()], [fit, 40 - fit]);
    let ids = first
        .iter()
        .chain(&second)
        .map(|delivery| delivery["event_id"].as_str().unwrap());
    assert_eq!(ids.collect::<Vec<_>>(), events);
    relay.wait_for("/targets/jobs/dead", 1).await;
}

async fn filters_templates_order_and_pause_apply(store: Store) {
    let more = "[targets.jobs]\norder = 'agent'\nwhen = \"data.agent_id != 'other'\"\n\
        body = \"{{ (data.agent_id ~ data.sequence) if data.agent_id != 'bad' else data.no.such }}\"";
    let relay = setup(&store, more).start().await;
    relay.api_post("targets/jobs/pause", json!({})).await;
    for (agent, sequence) in [("a", 2), ("other", 1), ("bad", 1), ("b", 1), ("a", 1)] {
        relay
            .accept(&Webhook::new(timeline_event(
                "model_output",
                agent,
                sequence,
            )))
            .await;
    }
    assert!(pull_now(&relay).await.is_empty());
    relay.api_post("targets/jobs/resume", json!({})).await;

    let heads = pull(&relay, json!({})).await;
    assert_eq!(texts(&heads), [r#""b1""#, r#""a1""#]);
    assert!(pull_now(&relay).await.is_empty());
    ack(&relay, &heads).await;
    assert_eq!(texts(&pull_now(&relay).await), [r#""a2""#]);
    let status = relay.wait_for("/targets/jobs/dead", 1).await;
    assert!(
        status["targets"]["jobs"]["last_error"]
            .as_str()
            .unwrap()
            .contains("template")
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL"]
async fn workers_on_several_replicas_share_a_target_and_get_each_event_once() {
    let server = Postgres::start();
    let setup = setup(&Store::Postgres(server.url()), "");
    let replicas = [setup.start().await, setup.start().await];
    let sent = replicas[0].accept_many(600).await;
    let work = async |worker: usize| {
        let mut ids = Vec::new();
        loop {
            let request = json!({ "max": 7, "wait_seconds": 0, "lease_seconds": 600 });
            let pulled = pull(&replicas[worker % 2], request).await;
            if pulled.is_empty() {
                return ids;
            }
            assert_eq!(
                ack(&replicas[worker / 3], &pulled).await,
                pulled.len() as u64
            );
            ids.extend(pulled.iter().map(|delivery| {
                delivery["headers"]["webhook-id"]
                    .as_str()
                    .unwrap()
                    .to_owned()
            }));
        }
    };
    let received = join_all((0..6).map(work)).await.concat();
    assert_eq!(
        (received.len(), received.into_iter().collect::<HashSet<_>>()),
        (sent.len(), sent)
    );
}

#[tokio::test]
async fn a_backlog_follows_its_target_from_http_to_pull_and_back() {
    let mut app = Receiver::stopped();
    let pulled = setup(&Store::Sqlite, "");
    let pushed = pulled.clone().with(&format!(
        "targets.jobs = {{ kind = 'http', url = '{}' }}",
        app.url()
    ));
    let relay = pushed.start().await;
    relay.accept_many(3).await;
    relay.wait_for("/targets/jobs/state", "holding").await;

    relay.reload(&pulled).await;
    relay.wait_for("/targets/jobs/state", "healthy").await;
    assert_eq!(
        ack(&relay, &pull(&relay, json!({ "max": 1 })).await).await,
        1
    );
    pull(&relay, json!({ "max": 1, "lease_seconds": 0.5 })).await;
    app.listen();
    relay.reload(&pushed).await;
    relay.drain().await;
    assert_eq!(app.requests().len(), 2);
}

#[tokio::test]
async fn a_request_that_cannot_work_is_refused_with_its_cause() {
    let setup = setup(&Store::Sqlite, "targets.app.url = 'http://127.0.0.1:1/'");
    let relay = setup.start().await;
    for (path, request, status, cause) in [
        ("jobs/pull", json!({ "max": 0 }), 400, "max must be"),
        (
            "jobs/pull",
            json!({ "wait_seconds": 1e300 }),
            400,
            "wait_seconds",
        ),
        (
            "jobs/pull",
            json!({ "lease_seconds": -1 }),
            400,
            "lease_seconds",
        ),
        (
            "jobs/nack",
            json!({ "receipts": [], "delay_seconds": -1 }),
            400,
            "delay_seconds",
        ),
        (
            "jobs/ack",
            json!({ "receipts": vec![""; 1001] }),
            400,
            "at most 1000",
        ),
        (
            "jobs/ack",
            json!({ "receipts": ["rcpt_-1_7fffffffffffffff_0", "x"] }),
            200,
            r#""applied":0"#,
        ),
        ("app/pull", json!({}), 400, "sends its deliveries itself"),
        ("absent/pull", json!({}), 404, "no target"),
    ] {
        let response = relay
            .call("POST", &format!("/api/v1/targets/{path}"), Some(request))
            .await;
        assert!(
            response.status == status && response.text().contains(cause),
            "{response:?}"
        );
    }
    relay.accept(&Webhook::unique()).await;
    let without_body = relay.call("POST", "/api/v1/targets/jobs/pull", None).await;
    assert_eq!(without_body.json()["data"][0]["attempt"], 1);

    let output = setup
        .with("targets.jobs.rate_limit = 5")
        .run(&["check"])
        .await;
    assert!(
        output.code == 2 && output.stderr.contains("`rate_limit` does not apply"),
        "{output:?}"
    );
}

#[tokio::test]
#[ignore = "needs Python"]
async fn the_example_worker_verifies_and_acknowledges_with_a_worker_token() {
    let tokens = "[admin]\ntoken = 'the-token-of-an-admin'\ntokens.w = { token = 'the-token-of-a-worker', role = 'worker', targets = ['jobs'] }";
    let setup = setup(&Store::Sqlite, tokens).with("targets.jobs.retry.max_attempts = 1");
    let relay = setup.start().await;
    let start = |secret: &str| {
        let mut worker = std::process::Command::new("python3");
        worker
            .args([
                concat!(env!("CARGO_MANIFEST_DIR"), "/examples/pull_worker.py"),
                "jobs",
            ])
            .env("HOOKHOLD_ADMIN", format!("http://{}", relay.admin))
            .env("HOOKHOLD_ADMIN_TOKEN", "the-token-of-a-worker")
            .env("OMNARA_WEBHOOK_SECRET", secret)
            .stdout(std::process::Stdio::null());
        Process::spawn(&mut worker, setup.dir().join("worker.log"))
    };
    let worker = start("YW5vdGhlciBzZWNyZXQgb2YgMzIgYnl0ZXMgb3Igc28h");
    relay.accept_many(3).await;
    relay.wait_for("/targets/jobs/dead", 3).await;
    drop(worker);
    let _worker = start(SECRET);
    relay.api_post("replay", json!({ "state": "dead" })).await;
    relay.wait_for("/targets/jobs/delivered", 3).await;
}

#[tokio::test]
async fn a_worker_that_is_waiting_gets_nothing_once_its_token_is_revoked() {
    let setup = setup(&Store::Sqlite, "admin.token = 'the-first-token'");
    let relay = setup.start().await;
    let mut connection = http::Connection::open(relay.admin).await.unwrap();
    let request = ::http::Request::post("/api/v1/targets/jobs/pull")
        .header("authorization", "Bearer the-first-token");
    let revoke = async {
        relay.api_get("status").await;
        relay
            .reload(&setup.clone().with("admin.token = 'the-second-token'"))
            .await;
        relay.accept(&Webhook::unique()).await;
    };
    let (response, ()) = tokio::join!(connection.send(request.body("".into()).unwrap()), revoke);
    let response = response.unwrap();
    assert!(
        response.status == 401 || response.json()["data"] == json!([]),
        "{response:?}"
    );
}
