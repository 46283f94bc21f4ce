//! A store that 0.2.0 wrote opens whole, and each of its deliveries carries on from where it was.
//!
//! Never regenerate `fixtures/format-2*`. The 0.2.0 binary wrote them under the config of [`Scene`], with its
//! clock set to [`WRITTEN_AT`]. Each JSON file holds what that binary's API then said about its store.

use std::time::Duration;

use hookhold::Clock;
use serde_json::{Value, json};

use crate::support::omnara::{Agent, Omnara, TOKEN, call_id, id};
use crate::support::postgres::Postgres;
use crate::support::senders::Sender;
use crate::support::{Receiver, Relay, Setup, Store, Webhook, eventually, timeline_event, until};

/// The first day of 2100, in milliseconds. A test's clock can only go forward.
const WRITTEN_AT: i64 = 4_102_444_800_000;
const MINUTE: Duration = Duration::from_secs(60);
pub const FORMAT_2: &[u8] = include_bytes!("../fixtures/format-2.db");
const RECORDED_ON_SQLITE: &str = include_str!("../fixtures/format-2.db.json");

struct Scene {
    app: Receiver,
    shop: Receiver,
    tools: Receiver,
    omnara: Omnara,
    /// The webhooks of four tool calls: one is finished, one has failed, one was accepted with a 202, and the
    /// last has a result that Omnara has not taken yet.
    calls: [Value; 4],
    setup: Setup,
}

impl Scene {
    fn new(store: &Store) -> Self {
        let [app, shop, tools] = [(); 3].map(|()| Receiver::start());
        let omnara = Omnara::start();
        let agent = omnara.agent(Agent::default());
        let calls = [200, 500, 202, 200]
            .map(|status| omnara.call(&agent, "custom", json!({ "status": status })));
        let setup = Setup::to(&app).on(store).with(&format!(
            "sources.omnara.events = ['agent_input', 'model_output', 'tool_result', 'context_checkpoint', 'tool_call_update']
            [targets.app]
            sources = ['omnara']
            events = ['model_output']
            order = 'agent'
            order_wait = '1h'
            retry = {{ first_delay = '1h', max_delay = '1h', give_up_on = [410] }}
            [targets.shop]
            url = '{shop}'
            sources = ['stripe', 'line', 'elevenlabs']
            when = 'amount is not defined or amount + 1 > 0'
            [targets.bounces]
            url = '{shop}'
            sources = ['sendgrid']
            events = ['bounce']
            [targets.jobs]
            kind = 'pull'
            sources = ['github']
            order_by = 'repository'
            [targets.tools]
            kind = 'omnara-tools'
            url = '{tools}'
            sources = ['omnara']
            retry = {{ max_attempts = 1, max_age = '1d' }}
            omnara = {{ api_url = 'http://{api}/api/v1', token = '{TOKEN}', org = '{org}', project = '{project}' }}",
            shop = shop.url(),
            tools = tools.url(),
            api = omnara.api.address,
            org = id("org", 1),
            project = id("proj", 1),
        ));
        let setup = ["stripe", "line", "elevenlabs", "sendgrid", "github"]
            .into_iter()
            .fold(setup, |setup, kind| Sender::named(kind).add_to(setup));
        Self {
            app,
            shop,
            tools,
            omnara,
            calls,
            setup,
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_database_in_the_second_format_opens_whole_and_carries_on() {
    assert_files_are_whole(|suffix| suffix.is_empty().then(|| FORMAT_2.into())).await;
}

/// `read` returns the file whose name is the database's with this suffix, at any point of the fixture's upgrade.
pub async fn assert_files_are_whole(read: impl Fn(&str) -> Option<Vec<u8>>) {
    let scene = Scene::new(&Store::Sqlite);
    std::fs::create_dir(scene.setup.dir().join("hookhold-data")).unwrap();
    for suffix in ["", "-wal"] {
        if let Some(bytes) = read(suffix) {
            let path = scene.setup.database().with_extension(format!("db{suffix}"));
            std::fs::write(path, bytes).unwrap();
        }
    }
    assert_whole_and_carrying_on(&scene, RECORDED_ON_SQLITE).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn a_backup_in_the_second_format_is_restored_to_postgres_and_stays_as_it_was() {
    let server = Postgres::start();
    let scene = Scene::new(&Store::Postgres(server.url()));
    let backup = scene.setup.dir().join("backup.db");
    std::fs::write(&backup, FORMAT_2).unwrap();
    let restore = ["migrate", "--from", "backup.db", "--to", &server.url()];
    scene.setup.run(&restore).await.ok();
    assert!(std::fs::read(backup).unwrap() == FORMAT_2);

    let recorded: Value = serde_json::from_str(RECORDED_ON_SQLITE).unwrap();
    let relay = scene.setup.start_on(&a_minute_later()).await;
    // The others have become due at once, and so are changing.
    let responses = recorded["responses"].as_object().unwrap().iter();
    let is_finished =
        |old: &Value| old["state"].is_string() && !old.to_string().contains("pending");
    let finished: Vec<_> = responses.filter(|(_, old)| is_finished(old)).collect();
    assert!(finished.len() > 5);
    for (path, old) in finished {
        assert_includes(&relay.api_get(path).await, old, path);
    }
    assert_bodies_match(&relay, &recorded).await;
    assert_keys_match(&relay).await;
    let has_arrived = |id: &str| scene.app.delivered_ids().contains(id);
    until("the pending events arrive", async || {
        has_arrived("retrying") && has_arrived("blocked")
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn a_postgres_store_in_the_second_format_opens_whole_and_carries_on() {
    let server = Postgres::start();
    server.sql(include_str!("../fixtures/format-2.sql"));
    let scene = Scene::new(&Store::Postgres(server.url()));
    assert_whole_and_carrying_on(&scene, include_str!("../fixtures/format-2.sql.json")).await;
}

/// Asserts that `new` has everything that `old` has, apart from ages. It may have more fields.
fn assert_includes(new: &Value, old: &Value, place: &str) {
    match (new, old) {
        (Value::Object(_), Value::Object(fields)) => {
            for (name, value) in fields.iter().filter(|(name, _)| *name != "age_seconds") {
                assert_includes(&new[name], value, &format!("{place}/{name}"));
            }
        }
        (Value::Array(new), Value::Array(old)) if new.len() == old.len() => {
            for (index, (new, old)) in new.iter().zip(old).enumerate() {
                assert_includes(new, old, &format!("{place}/{index}"));
            }
        }
        _ => assert_eq!(new, old, "{place}"),
    }
}

fn a_minute_later() -> Clock {
    let clock = Clock::default();
    clock.advance(Duration::from_millis((WRITTEN_AT - clock.now()).try_into().unwrap()) + MINUTE);
    clock
}

async fn assert_bodies_match(relay: &Relay, recorded: &Value) {
    for (event, body) in recorded["bodies"].as_object().unwrap() {
        let path = format!("/api/v1/events/{event}/body");
        assert_eq!(
            relay.call("GET", &path, None).await.body,
            body.as_str().unwrap()
        );
    }
}

async fn assert_whole_and_carrying_on(scene: &Scene, recorded: &str) {
    let recorded: Value = serde_json::from_str(recorded).unwrap();
    let clock = a_minute_later();
    scene.omnara.project().result_fault = Some((503, "service_unavailable"));
    let relay = scene.setup.start_on(&clock).await;

    for (path, old) in recorded["responses"].as_object().unwrap() {
        assert_includes(&relay.api_get(path).await, old, path);
    }
    assert_bodies_match(&relay, &recorded).await;
    assert_keys_match(&relay).await;
    let bounces = relay.api_get("events?type=bounce").await;
    assert_eq!(bounces["data"].as_array().unwrap().len(), 1);

    // The lease still runs, and the next event with its order key follows it.
    let ack = json!({ "receipts": [recorded["receipt"]] });
    assert_eq!(relay.api_post("targets/jobs/ack", ack).await["applied"], 1);
    let pulled = relay.api_post("targets/jobs/pull", json!({})).await;
    assert_includes(
        &pulled["data"],
        &json!([{ "headers": { "x-github-delivery": "behind" } }]),
        "pull",
    );

    let [_, _, accepted, answered] = &scene.calls;
    let result =
        json!({ "outcome": "succeeded", "content_blocks": [{ "type": "text", "text": "late" }] });
    relay
        .api_post(
            &format!("tool-calls/{}/result", call_id(accepted)),
            result.clone(),
        )
        .await;
    scene.omnara.project().result_fault = None;
    relay.api_post("targets/shop/resume", json!({})).await;
    clock.advance(MINUTE * 120);
    assert_eq!(scene.omnara.wait_for_result(accepted).await, result);
    let posted = scene.omnara.wait_for_result(answered).await;
    assert_eq!(posted["content_blocks"][0]["text"], "the tool's answer");
    assert_eq!(scene.tools.request_count(), 0);

    relay.wait_for("/targets/shop/pending", 0).await;
    relay.wait_for("/targets/app/pending", 0).await;
    assert_eq!(
        scene.shop.delivered_ids(),
        ["evt_ready".to_owned(), "evt_new".to_owned()].into()
    );
    let delivered = scene.app.delivered();
    let mut ids: Vec<_> = delivered.iter().map(|request| request.id()).collect();
    ids.retain(|id| *id != "at-a-gap");
    assert_eq!((ids, delivered.len()), (vec!["retrying", "blocked"], 3));
    eventually("the nacked delivery is due", async || {
        let pulled = relay
            .api_post("targets/jobs/pull", json!({ "wait_seconds": 0 }))
            .await;
        pulled.to_string().contains("nacked").then_some(())
    })
    .await;
}

/// A retry of each stored event is a duplicate, although the rules for the keys have changed since.
async fn assert_keys_match(relay: &Relay) {
    let stripe = |id: &str| json!({ "id": id, "api_version": "2025-01-01", "pending_webhooks": 1 });
    let retries = [
        ("stripe", "", stripe("evt_delivered"), true),
        ("stripe", "", stripe("evt_erased"), true),
        ("stripe", "", stripe("evt_new"), false),
        ("github", "leased", json!({ "repository": "a" }), true),
        (
            "line",
            "",
            json!({ "events": [{ "webhookEventId": "1", "deliveryContext": { "isRedelivery": true } }] }),
            true,
        ),
        (
            "sendgrid",
            "",
            json!([{ "sg_event_id": "1", "event": "delivered" }, { "sg_event_id": "2", "event": "bounce" }]),
            true,
        ),
    ];
    for (kind, id, body, is_duplicate) in retries {
        let count = async || relay.api_get("status").await["sources"][kind]["duplicates"].clone();
        let before = count().await;
        Sender::named(kind)
            .sign(id, relay.now(), body.to_string())
            .accept(relay)
            .await;
        assert_eq!(count().await != before, is_duplicate, "{body}");
    }
    let same_signature =
        Sender::named("elevenlabs").sign("", WRITTEN_AT / 1000, r#"{"event_timestamp":1}"#);
    assert_eq!(same_signature.accept(relay).await.json()["duplicate"], true);
    for body in [
        timeline_event("model_output", "agt_old", 1),
        tool_call_of(relay).await,
    ] {
        assert_eq!(
            relay.post(&Webhook::new(body)).await.json()["duplicate"],
            true
        );
    }
}

async fn tool_call_of(relay: &Relay) -> String {
    let body = relay
        .call("GET", "/api/v1/events/call-0/body", None)
        .await
        .body;
    String::from_utf8(body.to_vec()).unwrap()
}

#[tokio::test]
#[ignore = "needs unshare, and leave to mount"]
async fn a_database_that_lacks_the_space_for_its_upgrade_is_refused_untouched() {
    let setup = Setup::without_targets();
    setup.write();
    std::fs::write(setup.dir().join("old.db"), FORMAT_2).unwrap();
    let script = format!(
        "mkdir hookhold-data && mount -t tmpfs -o size=600k none hookhold-data && cp old.db hookhold-data/hookhold.db &&
         ! {} serve && cmp old.db hookhold-data/hookhold.db",
        env!("CARGO_BIN_EXE_hookhold")
    );
    let mut command = std::process::Command::new("unshare");
    command.args((!rustix::process::geteuid().is_root()).then_some("--map-root-user"));
    let output = crate::support::run(
        command
            .args(["--mount", "sh", "-c", &script])
            .current_dir(setup.dir()),
    )
    .await;
    assert!(
        output.code == 0 && output.stderr.contains("free disk space"),
        "{output:?}"
    );
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_replica_of_an_older_version_can_write_to_no_table_that_it_knows() {
    let server = Postgres::start();
    server.sql(include_str!("../fixtures/format-2.sql"));
    let list = "SELECT tablename FROM pg_tables WHERE schemaname = 'hookhold' AND tablename <> 'hookhold_migrations'";
    let tables = server.sql(list);
    Setup::without_targets()
        .on(&Store::Postgres(server.url()))
        .start()
        .await
        .stop()
        .await;
    assert_eq!(tables.lines().count(), 20, "{tables}");
    for table in tables.lines() {
        let outcome = server.sql(&format!(
            "SET application_name = hookhold;
             CREATE FUNCTION pg_temp.try() RETURNS text LANGUAGE plpgsql AS $$
             BEGIN DELETE FROM {table}; RETURN 'written';
             EXCEPTION WHEN raise_exception OR undefined_table THEN RETURN 'refused'; END $$;
             SELECT pg_temp.try()"
        ));
        assert_eq!(outcome, "refused", "{table}");
    }
}
