//! The `migrate` command, which copies a stopped relay's store into PostgreSQL.

use std::time::Duration;

use serde_json::{Value, json};

use crate::support::omnara::{Agent, Omnara};
use crate::support::postgres::Postgres;
use crate::support::{
    CommandOutput, Receiver, Relay, Setup, Store, Webhook, timeline_event, tool_call_update, until,
};

const SETTINGS: &str = "
    sources.omnara.events = ['agent_input', 'model_output', 'tool_result', 'context_checkpoint', 'tool_call_update']
    targets.app = { events = ['model_output', 'tool_call_update'], retry.give_up_on = [410] }";

async fn migrate(from: &Setup, to: &Postgres) -> CommandOutput {
    from.run(&["migrate", "--from", "hookhold-data", "--to", &to.url()])
        .await
}

fn timeline_webhook(agent: &str, sequence: u64) -> Webhook {
    Webhook::new(timeline_event("model_output", agent, sequence))
}

/// Everything that the API shows about the stored events.
async fn snapshot(relay: &Relay) -> Value {
    let status = relay.api_get("status").await;
    let mut events = Vec::new();
    for event in relay.api_get("events?limit=1000").await["data"]
        .as_array()
        .unwrap()
    {
        let mut event = relay
            .api_get(&format!("events/{}", event["id"].as_str().unwrap()))
            .await;
        // A cursor is a place in one store.
        event["cursor"].take();
        events.push(event);
    }
    let gaps = relay.api_get("gaps").await;
    let gaps: Vec<_> = gaps["data"]
        .as_array()
        .unwrap()
        .iter()
        .map(|gap| [&gap["agent"], &gap["from"], &gap["to"]])
        .collect();
    let counts = [
        "state",
        "pending",
        "delivered",
        "dead",
        "canceled",
        "held_bytes",
        "delivered_total",
    ];
    json!([
        status["sources"],
        counts.map(|key| &status["targets"]["app"][key]),
        gaps,
        events
    ])
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL"]
async fn everything_moves_with_its_id_and_a_second_run_changes_nothing() {
    let server = Postgres::start();
    let app = Receiver::start();
    app.reply(|request| if request.id() == "dead" { 410 } else { 200 });
    let old = Setup::to(&app).with(SETTINGS);
    let relay = old.start().await;
    let first = timeline_webhook("one", 1);
    let ready = Webhook::new(tool_call_update("call", "ready"));
    let ids = [relay.accept(&first).await, relay.accept(&ready).await];
    relay.post(&first.clone().id("alias")).await;
    relay.accept(&timeline_webhook("one", 4).id("dead")).await;
    relay
        .accept(&Webhook::new(timeline_event("agent_input", "one", 5)))
        .await;
    relay.drain().await;
    relay.api_post("targets/app/pause", json!({})).await;
    relay
        .accept(&timeline_webhook("one", 6).id("canceled"))
        .await;
    relay
        .api_post("cancel", json!({ "ids": ["canceled"] }))
        .await;
    let pending = relay.accept_many(220).await;
    let before = snapshot(&relay).await;

    let early = migrate(&old, &server).await;
    assert!(
        early.code == 1 && early.stderr.contains("another"),
        "{early:?}"
    );
    relay.stop().await;
    let printed = migrate(&old, &server).await.ok();
    assert!(
        printed.starts_with("Moved 225 events") && printed.contains("hookhold resume app"),
        "{printed}"
    );
    assert!(
        migrate(&old, &server)
            .await
            .ok()
            .starts_with("Moved 0 events")
    );

    let relay = old.clone().on(&Store::Postgres(server.url())).start().await;
    assert_eq!(snapshot(&relay).await, before);
    let renamed = |webhook: &Webhook| Webhook::new(webhook.body.clone());
    for (copy, id) in [
        (renamed(&first), &ids[0]),
        (Webhook::unique().id("alias"), &ids[0]),
        (renamed(&ready), &ids[1]),
    ] {
        assert_eq!(
            relay.post(&copy).await.json(),
            json!({ "id": id, "duplicate": true })
        );
    }
    relay.api_post("targets/app/resume", json!({})).await;
    relay.drain().await;
    migrate(&old, &server).await.ok();
    relay.drain().await;
    assert!(app.delivered_ids().is_superset(&pending));
    assert_eq!(app.requests().len(), 223);
    assert_eq!(
        relay.api_get("status").await["targets"]["app"]["state"],
        "healthy"
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL"]
async fn a_retired_sidecars_backlog_moves_into_a_running_cluster() {
    let server = Postgres::start();
    let app = Receiver::start();
    let shared = Webhook::unique();
    let sidecar = Setup::to(&app);
    let relay = sidecar.start().await;
    relay.api_post("targets/app/pause", json!({})).await;
    let id = relay.accept(&Webhook::unique()).await;
    relay.accept(&shared).await;
    let backlog = relay.accept_many(450).await;
    relay.stop().await;

    let cluster = Setup::to(&app)
        .on(&Store::Postgres(server.url()))
        .start()
        .await;
    cluster.accept(&shared).await;
    let (printed, own) = tokio::join!(migrate(&sidecar, &server), cluster.accept_many(300));
    let printed = printed.ok();
    assert!(
        printed.starts_with("Moved 451 events") && !printed.contains("paused"),
        "{printed}"
    );
    cluster.drain().await;
    assert!(app.delivered_ids().is_superset(&backlog) && app.delivered_ids().is_superset(&own));
    assert_eq!(app.requests().len(), 752);
    assert!(
        app.requests()
            .iter()
            .any(|request| request.header("hookhold-event-id") == Some(&id))
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL"]
async fn a_timeline_continues_in_order_after_events_that_retention_had_removed() {
    let server = Postgres::start();
    let app = Receiver::start();
    let old = Setup::to(&app)
        .with(SETTINGS)
        .with("targets.app = { order = 'agent', order_wait = '10m' }");
    let relay = old.clone().with("store.retention = '1s'").start().await;
    relay
        .accept_all(&[timeline_webhook("one", 1), timeline_webhook("one", 2)])
        .await;
    until("they are removed", async || {
        relay.api_get("events").await["data"] == json!([])
    })
    .await;
    relay.api_post("targets/app/pause", json!({})).await;
    for sequence in [6, 4, 3] {
        relay.accept(&timeline_webhook("one", sequence)).await;
    }
    relay.stop().await;
    migrate(&old, &server).await.ok();

    let relay = old.on(&Store::Postgres(server.url())).start().await;
    relay.api_post("targets/app/resume", json!({})).await;
    relay.wait_for("/targets/app/delivered", 2).await;
    assert_eq!(
        relay.api_get("status").await["sources"]["omnara"]["missing"],
        1
    );
    relay.accept(&timeline_webhook("one", 5)).await;
    relay.drain().await;
    let sequences: Vec<_> = app
        .requests()
        .iter()
        .map(|request| request.json()["data"]["sequence"].clone())
        .collect();
    assert_eq!(sequences, [1, 2, 3, 4, 5, 6]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL"]
async fn a_backup_taken_after_a_migration_restores_everything() {
    let first = Postgres::start();
    let second = Postgres::start();
    let app = Receiver::stopped();
    let old = Setup::to(&app);
    let copy = Setup::to(&app);
    let relay = old.start().await;
    relay.accept_many(210).await;
    relay.stop().await;
    migrate(&old, &first).await.ok();
    let relay = old.on(&Store::Postgres(first.url())).start().await;
    relay.accept_many(10).await;
    std::fs::create_dir(copy.dir().join("hookhold-data")).unwrap();
    relay
        .cli(&["backup", copy.database().to_str().unwrap()])
        .await
        .ok();
    assert!(
        migrate(&copy, &second)
            .await
            .ok()
            .starts_with("Moved 220 events")
    );
    assert_eq!(second.sql("SELECT count(*) FROM queue"), "220");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL"]
async fn backfill_continues_from_the_old_relays_positions_though_the_cluster_started_first() {
    let server = Postgres::start();
    let omnara = Omnara::start();
    let app = Receiver::start();
    let old = omnara
        .setup(&app)
        .with("sources.omnara.backfill = { interval = '1000d', grace = '0s' }");
    let sweep = async |relay: &Relay| {
        relay.api_post("backfill", json!({})).await;
        relay.drain().await;
    };
    let relay = old.start_on(&omnara.clock).await;
    let agent = omnara.agent(Agent::default());
    sweep(&relay).await;
    let run_agent = || {
        (
            omnara.add_events(&agent, 2),
            omnara.call(&agent, "custom", json!({})),
        )
    };
    run_agent();
    sweep(&relay).await;
    relay.stop().await;
    assert_eq!(app.requests().len(), 3);

    run_agent();
    omnara.clock.advance(Duration::from_secs(3600));
    let cluster = old
        .clone()
        .on(&Store::Postgres(server.url()))
        .start_on(&omnara.clock)
        .await;
    sweep(&cluster).await;
    migrate(&old, &server).await.ok();
    sweep(&cluster).await;
    assert_eq!((app.requests().len(), app.delivered_ids().len()), (6, 6));
}

#[tokio::test]
async fn an_invalid_directory_or_url_is_a_usage_error() {
    for (to, saying) in [
        ("postgres://me:hidden@db/hooks", "data directory"),
        ("mysql://me:hidden@db", "--to"),
    ] {
        let output = Setup::without_targets()
            .run(&["migrate", "--from", "absent", "--to", to])
            .await;
        assert!(
            output.code == 2 && output.stderr.contains(saying) && !output.stderr.contains("hidden"),
            "{output:?}"
        );
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL"]
async fn a_backup_file_can_be_migrated_and_is_left_unchanged() {
    let server = Postgres::start();
    let mut app = Receiver::stopped();
    let setup = Setup::to(&app);
    let relay = setup.start().await;
    let acknowledged = relay.accept_many(20).await;
    relay.cli(&["backup", "backup.db"]).await.ok();
    relay.stop().await;
    let backup = std::fs::read(setup.dir().join("backup.db")).unwrap();

    let args = ["migrate", "--from", "backup.db", "--to", &server.url()];
    assert!(setup.run(&args).await.ok().starts_with("Moved 20 events"));
    assert!(std::fs::read(setup.dir().join("backup.db")).unwrap() == backup);
    app.listen();
    setup
        .on(&Store::Postgres(server.url()))
        .start()
        .await
        .drain()
        .await;
    assert_eq!(app.delivered_ids(), acknowledged);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL"]
async fn switching_to_postgres_warns_until_the_pending_events_are_migrated() {
    let server = Postgres::start();
    let old = Setup::to(&Receiver::stopped());
    let relay = old.start().await;
    relay.accept_many(3).await;
    drop(relay);

    let new = old.clone().on(&Store::Postgres(server.url()));
    let checked = new.run(&["check"]).await;
    assert!((checked.stdout + &checked.stderr).contains("hookhold migrate --from"));
    assert!(new.start().await.log().contains("hookhold migrate --from"));
    migrate(&old, &server).await.ok();
    std::fs::remove_dir_all(old.dir().join("hookhold-data")).unwrap();
    assert!(!new.start().await.log().contains("hookhold migrate"));
}
