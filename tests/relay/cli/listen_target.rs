//! `hookhold listen --target`, the ready-made worker of a pull target.

use std::process::Command;
use std::sync::Arc;

use rustix::process::Signal;
use serde_json::json;
use tokio::sync::Semaphore;

use crate::support::listener::Listener;
use crate::support::port::reserve_port;
use crate::support::*;

on_both_stores!(
    two_workers_deliver_each_event_once_with_the_relays_signature,
    an_outage_of_the_app_or_the_relay_costs_no_attempt,
);

fn setup() -> Setup {
    Setup::without_targets().with(
        "targets.jobs.kind = 'pull'
         admin.token = 'token-of-admin'
         admin.tokens.worker = { token = 'token-of-worker', role = 'worker', targets = ['jobs'] }",
    )
}

fn listen(relay: &Relay, app: &Receiver, more: &[&str]) -> Command {
    let args = ["listen", "--target", "jobs", "--forward", &app.url()];
    let mut command = relay.command(&[&args, more].concat());
    command.env("HOOKHOLD_ADMIN_TOKEN", "token-of-worker");
    command
}

async fn attempts(relay: &Relay, id: &str) -> serde_json::Value {
    relay.api_get(&format!("events/{id}")).await["deliveries"][0]["attempt_count"].clone()
}

async fn two_workers_deliver_each_event_once_with_the_relays_signature(store: Store) {
    let app = Receiver::start();
    let relay = setup()
        .with("targets.jobs.forward_query = true")
        .on(&store)
        .start()
        .await;
    let _first = Listener::start(&mut listen(&relay, &app, &[])).await;
    let _second = Listener::start(&mut listen(&relay, &app, &["--concurrency", "1"])).await;
    let sent = relay.accept_many(100).await;
    relay.wait_for("/targets/jobs/delivered", 100).await;
    assert_eq!((app.delivered_ids(), app.requests().len()), (sent, 100));
    assert!(
        app.requests()
            .iter()
            .all(|request| request.verifies(SECRET))
    );

    relay.accept(&Webhook::unique().to("omnara?page=2")).await;
    assert_eq!(app.wait_for_requests(101).await[100].uri, "/hook?page=2");
}

async fn an_outage_of_the_app_or_the_relay_costs_no_attempt(store: Store) {
    let (_reserved, admin) = reserve_port();
    let setup = setup()
        .on(&store)
        .with(&format!("admin.listen = '{admin}'"));
    let mut app = Receiver::stopped();
    let relay = setup.start().await;
    let first = relay.accept(&Webhook::unique()).await;
    let worker = Listener::start(&mut listen(&relay, &app, &[])).await;
    worker.wait_for_message("Waiting for the app").await;
    relay.wait_for("/targets/jobs/leased", 0).await;
    app.listen();
    worker.lines(1).await;

    // The worker is already waiting in a pull when the app stops, and the relay crashes before the ack.
    app.stop().await;
    let second = relay.accept(&Webhook::unique()).await;
    until("the worker holds the delivery", async || {
        worker.messages().matches("Waiting for the app").count() > 1
    })
    .await;
    drop(relay);
    app.listen();
    app.wait_for_requests(2).await;
    let relay = setup.start().await;
    let third = relay.accept(&Webhook::unique()).await;
    relay.wait_for("/targets/jobs/delivered", 3).await;
    assert_eq!(app.requests().len(), 3);
    for id in [first, second, third] {
        assert_eq!(attempts(&relay, &id).await, 1);
    }
}

#[tokio::test]
async fn a_refusal_is_nacked_with_its_reason_and_its_retry_after() {
    let app = Receiver::start();
    app.reply(|request| {
        Reply::from(503)
            .header("retry-after", 0)
            .body(format!("busy at {}", request.uri))
    });
    let retry = "targets.jobs.retry = { first_delay = '1h', max_delay = '1h', max_attempts = 2 }";
    let relay = setup().with(retry).start().await;
    let url = format!("{}?key=hidden-value", app.url());
    let worker =
        Listener::start(&mut relay.command(&["listen", "--target", "jobs", "--forward", &url]))
            .await;
    let id = relay.accept(&Webhook::unique()).await;
    relay.wait_for("/targets/jobs/dead", 1).await;
    let lines = worker.lines(2).await.join("\n");
    assert!(
        lines.contains(" 503 ") && lines.contains("attempt 2"),
        "{lines}"
    );
    let shown = relay.cli(&["show", &id]).await.ok();
    assert!(
        shown.contains("busy at") && !shown.contains("hidden-value"),
        "{shown}"
    );
}

#[tokio::test]
async fn a_slow_delivery_keeps_its_lease_and_is_finished_at_a_stop() {
    let app = Receiver::start();
    let gate = Arc::new(Semaphore::new(0));
    let delayed = Reply::from(200).gated_by(&gate);
    app.reply(move |_| delayed.clone());
    let relay = setup().start().await;
    let mut worker = Listener::start(&mut listen(
        &relay,
        &app,
        &["--lease", "5s", "--concurrency", "1"],
    ))
    .await;
    let id = relay.accept(&Webhook::unique()).await;
    app.wait_for_requests(1).await;
    let first_lease_ends = relay.now() + 6;
    until("the first lease would have ended", async || {
        let pulled = relay
            .api_post("targets/jobs/pull", json!({ "wait_seconds": 1 }))
            .await;
        assert_eq!(pulled["data"], json!([]));
        relay.now() > first_lease_ends
    })
    .await;

    relay.accept(&Webhook::unique()).await;
    worker.signal(Signal::TERM);
    worker.wait_for_message("Stopping").await;
    gate.add_permits(1);
    assert_eq!(worker.exit_code().await, Some(0));
    let jobs = &relay.api_get("status").await["targets"]["jobs"];
    assert_eq!(
        [&jobs["delivered"], &jobs["pending"], &jobs["leased"]],
        [1, 1, 0]
    );
    assert_eq!(attempts(&relay, &id).await, 1);
}

#[tokio::test]
async fn a_wrong_target_token_or_flag_is_reported_at_once() {
    let app = Receiver::stopped();
    let relay = setup()
        .with(&format!("targets.app.url = '{}'", app.url()))
        .start()
        .await;
    for (flags, token, remedy) in [
        (
            &["--target", "app"][..],
            "token-of-admin",
            "kind = \"pull\"",
        ),
        (&["--target", "job"], "token-of-admin", "no target"),
        (&["--target", "app"], "token-of-worker", "may not work"),
        (
            &["--target", "jobs", "--type", "x"],
            "token-of-worker",
            "--type",
        ),
        (
            &["--target", "jobs", "--secret", "x"],
            "token-of-worker",
            "--secret",
        ),
        (
            &["--target", "jobs", "--lease", "0s"],
            "token-of-worker",
            "must be from",
        ),
        (
            &["--target", "jobs", "--concurrency", "0"],
            "token-of-worker",
            "--concurrency",
        ),
        (&["--lease", "1m"], "token-of-admin", "--target"),
    ] {
        let mut command = relay.command(&[&["listen", "--forward", &app.url()], flags].concat());
        let output = run(command.env("HOOKHOLD_ADMIN_TOKEN", token)).await;
        assert!(
            output.code != 0 && output.stderr.contains(remedy),
            "{output:?}"
        );
    }
}
