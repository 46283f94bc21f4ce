//! Reloading the config on SIGHUP.

use std::cell::Cell;

use rustix::process::Signal;
use serde_json::json;

use crate::support::{Receiver, SECRET, Setup, Webhook, hookhold, run, until};

const NEW_SECRET: &str = "dGhlIHNlY3JldCB0aGF0IHJlcGxhY2VzIHRoZSBvbGQ=";

#[tokio::test]
async fn a_backlog_uses_the_new_header_and_a_broken_file_changes_nothing() {
    let app = Receiver::start();
    app.reply(|got| {
        if got.header("x-key") == Some("new") {
            200
        } else {
            503
        }
    });
    let setup = Setup::to(&app).with("targets.app.headers.x-key = 'old'");
    let relay = setup.start().await;
    let mut ids = relay.accept_many(100).await;
    relay.wait_for("/targets/app/state", "holding").await;
    relay
        .reload(&setup.clone().with("targets.app.headers.x-key = 'new'"))
        .await;
    relay.drain().await;

    // All of this file is good but its last target.
    let broken = format!("sources.omnara.secrets = ['{NEW_SECRET}']\ntargets.z.url = 'nonsense'");
    setup.clone().with(&broken).write();
    relay.signal(Signal::HUP);
    until("it has said why not", async || {
        relay
            .log()
            .contains("the previous config is still in use: hookhold.toml:")
    })
    .await;
    ids.extend(relay.accept_many(1).await);
    relay.drain().await;
    assert_eq!(app.delivered_ids(), ids);

    assert_eq!(relay.metric("hookhold_reload_failed").await, Some(1.0));
    relay.reload(&setup).await;
    assert_eq!(relay.metric("hookhold_reload_failed").await, Some(0.0));
}

#[tokio::test]
async fn a_secret_is_rotated_under_load_with_no_refused_event() {
    let app = Receiver::start();
    let setup = Setup::to(&app).with("sources.omnara.secrets = ['file:a.secret', 'file:b.secret']");
    let hold = |a: &str, b: &str| {
        [("a.secret", a), ("b.secret", b)].map(|(name, secret)| {
            std::fs::write(setup.dir().join(name), format!("whsec_{secret}\r\n")).unwrap()
        })
    };
    hold(SECRET, SECRET);
    let relay = setup.start().await;
    let signing_with = Cell::new(Some(SECRET));
    let sent = Cell::new(0);
    let sender = async {
        while let Some(secret) = signing_with.get() {
            relay
                .accept_all(
                    &(0..8)
                        .map(|_| Webhook::unique().secret(secret))
                        .collect::<Vec<_>>(),
                )
                .await;
            sent.set(sent.get() + 8);
        }
    };
    let some_more = async || app.wait_for_delivered(sent.get() + 24).await.pop().unwrap();
    let operator = async {
        assert!(!some_more().await.verifies(NEW_SECRET));
        hold(SECRET, NEW_SECRET);
        relay.reload(&setup).await;
        let during = some_more().await;
        assert!(during.verifies(SECRET) && during.verifies(NEW_SECRET));
        signing_with.set(Some(NEW_SECRET));
        some_more().await;
        hold(NEW_SECRET, NEW_SECRET);
        relay.reload(&setup).await;
        let after = some_more().await;
        assert!(after.verifies(NEW_SECRET) && !after.verifies(SECRET));
        signing_with.set(None);
    };
    tokio::join!(sender, operator);
    relay.drain().await;
    assert_eq!(
        (app.requests().len(), app.delivered_ids().len()),
        (sent.get(), sent.get())
    );
    assert_eq!(relay.post(&Webhook::unique()).await.status, 401);
}

#[tokio::test]
async fn a_removed_target_keeps_its_backlog_until_it_is_added_again() {
    let mut app = Receiver::stopped();
    let setup = Setup::to(&app);
    let relay = setup.start().await;
    let ids = relay.accept_many(10).await;
    relay.reload(&setup.clone().without("targets.app")).await;
    let status = relay.api_get("status").await;
    assert_eq!(
        (
            &status["targets"]["app"]["configured"],
            &status["targets"]["app"]["pending"]
        ),
        (&json!(false), &json!(10))
    );

    app.listen();
    relay.reload(&setup).await;
    relay.drain().await;
    assert_eq!((app.requests().len(), app.delivered_ids()), (10, ids));
}

#[tokio::test]
async fn a_new_source_is_served_and_a_setting_that_needs_a_restart_is_named() {
    let setup = Setup::without_targets();
    let relay = setup.start().await;
    let changes = format!(
        "ingest.listen = '127.0.0.1:1'\nstore.dir = 'elsewhere'\nsources.more = {{ kind = 'omnara', secrets = ['{SECRET}'] }}"
    );
    relay.reload(&setup.with(&changes)).await;
    relay.accept(&Webhook::unique().to("more")).await;
    let log = relay.log();
    assert!(
        log.contains("needs a restart setting=\"ingest.listen\"")
            && log.contains("needs a restart setting=\"store.dir\""),
        "{log}"
    );
}

#[tokio::test]
async fn the_backlog_of_a_renamed_source_says_why_it_goes_unsigned() {
    let mut app = Receiver::stopped();
    app.reply(|got| if got.verifies(SECRET) { 200 } else { 401 });
    let setup = Setup::to(&app);
    let relay = setup.start().await;
    relay.accept_many(1).await;
    let renamed = format!("sources.agents = {{ kind = 'omnara', secrets = ['{SECRET}'] }}");
    relay
        .reload(&setup.clone().without("sources.omnara").with(&renamed))
        .await;
    app.listen();
    let explained = async || {
        relay
            .cli(&["status"])
            .await
            .ok()
            .contains("source \"omnara\" is no longer in the config")
    };
    until("the status explains it", explained).await;
    relay.reload(&setup).await;
    app.wait_for_delivered(1).await;
}

#[tokio::test]
async fn no_gauge_outlives_its_target() {
    let setup = Setup::to(&Receiver::stopped());
    let relay = setup.start().await;
    let series = r#"hookhold_lane_state{target="app",state="paused"}"#;
    relay.api_post("targets/app/pause", json!({})).await;
    assert_eq!(relay.metric(series).await, Some(1.0));
    relay.reload(&setup.without("targets.app")).await;
    assert_eq!(relay.metric(series).await, None);
}

#[tokio::test]
async fn a_generated_secret_works_with_the_suggested_send_and_survives_a_reload() {
    let setup = Setup::without_targets();
    let app = Receiver::start();
    let flags = [
        "serve",
        "--forward",
        &app.url(),
        "--listen",
        "127.0.0.1:0",
        "--admin-listen",
        "127.0.0.1:0",
    ];
    let relay = setup
        .start_as(hookhold(setup.dir(), &flags).args(["--data-dir", "it's here"]))
        .await;
    let log = relay.log();
    let hint = log
        .split_once("To try it now: hookhold")
        .unwrap()
        .1
        .lines()
        .next()
        .unwrap();
    let mut shell = std::process::Command::new("sh");
    shell
        .args([
            "-c",
            &format!("\"$0\"{hint}"),
            env!("CARGO_BIN_EXE_hookhold"),
        ])
        .current_dir(setup.dir());
    run(&mut shell).await.ok();

    let secret = setup.dir().join("it's here/omnara.secret");
    std::fs::remove_file(&secret).unwrap();
    relay.signal(Signal::HUP);
    until("it has said why not", async || {
        relay.log().contains("the previous config is still in use")
    })
    .await;
    assert!(!secret.exists());
}
