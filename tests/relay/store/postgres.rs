//! Behaviour that is specific to the PostgreSQL store: schemas, locks, backups and query plans.

use std::sync::{Arc, LazyLock};

use serde_json::json;
use tokio::sync::Semaphore;

use super::disk::padded;
use crate::delivery::attempts::after_attempts;
use crate::support::http::get;
use crate::support::postgres::Postgres;
use crate::support::{
    Receiver, Reply, Setup, Store, Webhook, timeline_event, tool_call_update, until,
};

/// A config for this database, with a target that is down.
pub fn on(url: String) -> Setup {
    static DOWN: LazyLock<Receiver> = LazyLock::new(Receiver::stopped);
    Setup::to(&DOWN).on(&Store::Postgres(url))
}

pub async fn connect(url: &str) -> tokio_postgres::Client {
    let connected = tokio_postgres::connect(url, tokio_postgres::NoTls).await;
    let (client, connection) = connected.unwrap();
    tokio::spawn(connection);
    client
}

pub async fn startup_error(setup: &Setup) -> String {
    let output = setup.run(&["serve"]).await;
    assert_eq!(output.code, 1, "{output:?}");
    output.stderr
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn an_unusable_database_is_refused_with_the_remedy_and_without_the_password() {
    let server = Postgres::start();
    on(server.url()).start().await.stop().await;
    server.sql("INSERT INTO hookhold_migrations VALUES (999); CREATE ROLE guest LOGIN");
    server.sql("CREATE DATABASE latin ENCODING 'LATIN1' TEMPLATE template0");
    server.sql("CREATE DATABASE empty");
    let url = server.url().replace("relay@", "relay:hidden@");
    let base = url.trim_end_matches("postgres");
    for (url, remedy) in [
        (url.clone(), "newer version of hookhold"),
        (
            format!("{url}?options=-csearch_path%3Dabsent"),
            "schema of its own",
        ),
        (
            format!("{base}empty").replace("relay:", "guest:"),
            "schema of its own",
        ),
        (format!("{base}latin"), "ENCODING 'UTF8'"),
        (format!("{base}absent"), "does not exist"),
    ] {
        let printed = startup_error(&on(url)).await;
        assert!(
            printed.contains(remedy) && !printed.contains("hidden"),
            "{printed}"
        );
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn relays_in_schemas_of_their_own_share_nothing() {
    let server = Postgres::start();
    server.sql(r#"CREATE SCHEMA one; CREATE SCHEMA "Two""#);
    let app = Receiver::start();
    app.reply(|_| Reply::from(503).header("retry-after", 600));
    let webhooks: Vec<_> = std::iter::repeat_with(Webhook::unique).take(5).collect();
    let start = async |schema| {
        let url = format!("{}?options=-csearch_path%3D{schema}", server.url());
        let relay = Setup::to(&app).on(&Store::Postgres(url)).start().await;
        for webhook in &webhooks {
            after_attempts(&relay, &relay.accept(webhook).await, 1).await;
        }
        relay.wait_for("/targets/app/state", "holding").await;
        relay.accept(&Webhook::unique().id(schema)).await;
        relay
    };
    let one = start("one").await;
    let two = start("%22Two%22").await;

    app.reply_with(200);
    one.api_post("targets/app/resume", json!({})).await;
    one.wait_for("/targets/app/delivered", 1).await;
    // This gives the other relay time to send, if the resume had reached it.
    let waited = two.api_post("drain", json!({ "timeout_seconds": 2 })).await;
    assert_eq!(waited["pending"], 6);
    assert_eq!(app.delivered_ids(), ["one".into()].into());
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_new_store_keeps_apart_from_the_applications_tables() {
    let server = Postgres::start();
    let client = connect(&server.url()).await;
    let tables = "CREATE TABLE events AS SELECT generate_series(1, 200000) id; CREATE TABLE metadata (id INT)";
    client.batch_execute(tables).await.unwrap();
    client
        .batch_execute("BEGIN; LOCK TABLE events, metadata")
        .await
        .unwrap();

    let relay = on(server.url()).start().await;
    relay.accept(&Webhook::unique()).await;
    let bytes = relay.api_get("status").await["store"]["bytes"].take();
    assert!((1..2_000_000).contains(&bytes.as_u64().unwrap()), "{bytes}");
    let in_public = "SELECT count(*) FROM pg_class WHERE relnamespace = 'public'::regnamespace";
    assert_eq!(server.sql(in_public), "2");
}

#[tokio::test]
#[ignore = "needs PostgreSQL, unshare, and leave to mount"]
async fn a_backup_that_runs_out_of_temporary_space_is_not_reported_as_written() {
    let server = Postgres::start();
    let setup = on(server.url());
    let mounts = "mkdir small && mount -t tmpfs -o size=4m small small && export TMPDIR=$PWD/small";
    let relay = setup.start_with_mounts(mounts).await;
    let mut failures = 0;
    // The store grows from a half of the temporary space to more than all of it.
    relay
        .accept_all(&(0..20).map(|_| padded(100_000)).collect::<Vec<_>>())
        .await;
    for round in 0..8 {
        let name = format!("{round}.db");
        let output = relay.cli(&["backup", &name]).await;
        let file = setup.dir().join(name);
        if output.code == 0 {
            let backup = rusqlite::Connection::open(file).unwrap();
            let check = "SELECT integrity_check, (SELECT count(*) FROM contents) FROM pragma_integrity_check";
            let found = backup.query_row(check, [], |row| Ok((row.get(0)?, row.get(1)?)));
            assert_eq!(found, Ok(("ok".to_owned(), 20 + 4 * round)));
        } else {
            assert!(
                output.stderr.contains("TMPDIR") && !file.exists(),
                "{output:?}"
            );
            failures += 1;
        }
        relay
            .accept_all(&(0..4).map(|_| padded(100_000)).collect::<Vec<_>>())
            .await;
    }
    assert!((1..8).contains(&failures), "{failures}");
}

#[cfg(target_os = "linux")]
#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_backup_does_not_hold_every_large_body_in_memory() {
    const BODY_BYTES: usize = 8 << 20;
    const EVENTS: usize = 24;
    let server = Postgres::start();
    let setup = on(server.url()).without("targets.app");
    let relay = setup.start().await;
    for _ in 0..EVENTS {
        // The extra quarter makes up for what compression saves.
        relay.accept(&padded(BODY_BYTES / 4 * 5)).await;
    }
    relay.stop().await;

    let relay = setup.start().await;
    relay.cli(&["backup", "backup.db"]).await.ok();
    let written = setup.dir().join("backup.db").metadata().unwrap().len();
    let status = std::fs::read_to_string(format!("/proc/{}/status", relay.pid())).unwrap();
    let peak_kib = status
        .split_once("VmHWM:")
        .unwrap()
        .1
        .split_whitespace()
        .next();
    let peak: u64 = peak_kib.unwrap().parse::<u64>().unwrap() << 10;
    assert!(
        written as usize > EVENTS * BODY_BYTES && peak < written,
        "{peak}"
    );
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn when_the_database_hangs_senders_get_503_instead_of_waiting() {
    let server = Postgres::start();
    let relay = on(server.url()).start().await;
    let client = connect(&server.url()).await;
    client
        .batch_execute("BEGIN; LOCK TABLE hookhold.events")
        .await
        .unwrap();
    let webhook = Webhook::unique();
    assert_eq!(
        relay.post(&webhook).await.status_and_code(),
        (503, "unavailable".into())
    );
    until("it is not ready", async || {
        get(relay.ingest, "/readyz").await.status == 503
    })
    .await;
    client.batch_execute("ROLLBACK").await.unwrap();
    until("it is ready", async || {
        get(relay.ingest, "/readyz").await.status == 200
    })
    .await;
    assert_eq!(relay.post(&webhook).await.status, 200);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_frozen_replicas_session_is_ended_when_it_blocks_an_agent() {
    let server = Postgres::start();
    let relay = on(server.url()).start().await;
    let event = |sequence| Webhook::new(timeline_event("model_output", "a", sequence));
    relay.accept(&event(1)).await;
    let frozen = connect(&format!("{}?application_name=hookhold", server.url())).await;
    let lock = "BEGIN; SELECT FROM hookhold.agents FOR UPDATE";
    frozen.batch_execute(lock).await.unwrap();

    until("it stores again", async || {
        relay.post(&event(2)).await.status == 200
    })
    .await;
    assert!(frozen.batch_execute("COMMIT").await.is_err());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL"]
async fn after_failover_to_a_lagging_standby_an_old_outcome_does_not_complete_a_new_event() {
    let server = Postgres::start();
    let app = Receiver::start();
    let gate = Arc::new(Semaphore::new(0));
    let reply_gate = gate.clone();
    app.reply(move |_| Reply::from(200).gated_by(&reply_gate));
    let relay = Setup::to(&app)
        .on(&Store::Postgres(server.url()))
        .start()
        .await;
    relay.accept(&Webhook::unique().id("before")).await;
    app.wait_for_requests(1).await;
    // This is the state of a standby that never received the event.
    server.sql(
        "TRUNCATE events, contents, queue, outcomes, agents, counters; SELECT setval('event_ids', 0)",
    );
    relay.accept(&Webhook::unique().id("after")).await;
    gate.add_permits(2);
    relay.drain().await;
    assert!(app.delivered_ids().contains("after"));
}

/// The planner's statistics date from when the tables were small, as they do when a quiet relay gets a burst.
/// It rightly scans a table that is small, so the test first fills the tables with copies of a row.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL"]
async fn the_rows_read_for_an_event_do_not_grow_with_the_store() {
    const BURST: u64 = 1500;
    const STORED: u64 = 50_000;
    let server = Postgres::start();
    let app = Receiver::start();
    let ordered = Receiver::start();
    server.sql("ALTER SYSTEM SET autovacuum = off");
    server.control("restart");
    let setup = Setup::to(&app).on(&Store::Postgres(server.url()));
    let relay = setup
        .with(&format!(
            "targets.ordered = {{ url = '{}', order = 'agent' }}",
            ordered.url()
        ))
        .start()
        .await;
    let event = |n: u64| match n % 3 {
        0 => Webhook::new(tool_call_update(&format!("call_{n}"), "ready")),
        _ => Webhook::new(timeline_event(
            "model_output",
            &format!("agent{}", n / 3),
            n % 3,
        )),
    };
    relay
        .accept_all(&(0..6).map(event).collect::<Vec<_>>())
        .await;
    relay.drain().await;
    server.sql("VACUUM ANALYZE");
    for (table, changes) in [
        ("events", "'id', n, 'webhook_id', n, 'agent', n"),
        ("contents", "'event', n"),
        ("other_keys", "'event', n, 'key', n"),
        ("outcomes", "'event', n, 'target', 'removed'"),
        ("agents", "'id', n, 'name', n"),
        ("order_heads", "'order_key', n"),
    ] {
        server.sql(&format!(
            "INSERT INTO {table} SELECT copy.* FROM (SELECT {table} AS first FROM {table} LIMIT 1) original,
             generate_series(100, 100 + {STORED}) n, jsonb_populate_record(first, jsonb_build_object({changes})) copy"
        ));
    }
    server.sql(&format!(
        "SELECT setval('event_ids', 2 * {STORED}), setval('agent_ids', 2 * {STORED})"
    ));

    relay.api_post("targets/app/pause", json!({})).await;
    let burst: Vec<_> = (6..BURST).map(event).collect();
    relay.accept_all(&burst).await;
    relay.accept_all(&burst[..300]).await;
    for action in ["replay", "cancel", "replay"] {
        relay
            .api_post(action, json!({ "target": "app", "all": true }))
            .await;
    }
    relay.api_post("targets/app/resume", json!({})).await;
    relay.drain().await;
    relay.stop().await;
    let connected = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'hookhold'";
    until("its counts are in", async || server.sql(connected) == "0").await;
    let overread_tables = server.sql(&format!(
        "SELECT indexrelname, idx_scan, idx_tup_fetch FROM pg_stat_user_indexes WHERE idx_tup_fetch > {0}
         UNION ALL SELECT relname, seq_scan, seq_tup_read FROM pg_stat_user_tables WHERE seq_tup_read > {0}",
        // A large batch may be cheapest as a scan. A scan in each commit would read a table hundreds of times.
        STORED * 40
    ));
    assert_eq!(overread_tables, "");
}
