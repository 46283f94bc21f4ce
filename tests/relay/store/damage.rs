//! A SQLite store that is damaged or incomplete, and the `salvage` command.

use std::collections::BTreeMap;
use std::os::unix::fs::FileExt;

use rusqlite::Connection;

use crate::support::http::get;
use crate::support::omnara::call_id;
use crate::support::{Receiver, Setup, Store, Webhook, timeline_event, until};
use crate::tools::scene::{Scene, submit, with_text};

/// Overwrites the middle leaf page of a table or an index with zeros.
fn zero_a_page(setup: &Setup, name: &str) {
    zero_pages(setup, name, |count| vec![count / 2]);
}

/// `choose` is given the number of leaf pages, and returns the indexes of those to overwrite.
fn zero_pages(setup: &Setup, name: &str, choose: fn(usize) -> Vec<usize>) {
    let database = Connection::open(setup.database()).unwrap();
    let leaves = "SELECT pgoffset, pgsize FROM dbstat WHERE name = ?1 AND pagetype = 'leaf'";
    let mut leaves = database.prepare(leaves).unwrap();
    let leaves = leaves.query_map([name], |row| Ok((row.get(0)?, row.get(1)?)));
    let leaves: Vec<(u32, u32)> = leaves.unwrap().map(Result::unwrap).collect();
    let file = std::fs::File::options()
        .write(true)
        .open(setup.database())
        .unwrap();
    for (offset, size) in choose(leaves.len()).into_iter().map(|index| leaves[index]) {
        file.write_all_at(&vec![0; size as usize], offset.into())
            .unwrap();
    }
}

async fn salvage(setup: &Setup) -> String {
    let args = ["salvage", "--from", "hookhold-data", "--to", "salvaged"];
    setup.run(&args).await.ok()
}

#[tokio::test]
async fn damage_to_deliveries_is_reported_and_salvage_recovers_every_event() {
    for name in ["queue", "queue_by_state"] {
        let mut app = Receiver::stopped();
        let setup = Setup::to(&app);
        let relay = setup.start().await;
        let acknowledged = relay.accept_many(600).await;
        relay.stop().await;
        zero_a_page(&setup, name);

        app.listen();
        let relay = setup.start().await;
        until("it is not ready", async || {
            get(relay.ingest, "/readyz").await.status == 503
        })
        .await;
        assert_eq!(relay.post(&Webhook::unique()).await.status, 503, "{name}");
        let status = relay.cli(&["status"]).await;
        let printed = status.stdout + &status.stderr;
        assert!(printed.contains("hookhold salvage"), "{name}: {printed}");
        drop(relay);

        std::fs::write(setup.dir().join("hookhold-data/omnara.secret"), "generated").unwrap();
        let printed = salvage(&setup).await;
        let secret = std::fs::read_to_string(setup.dir().join("salvaged/omnara.secret"));
        assert_eq!(secret.unwrap(), "generated");
        assert!(
            printed.starts_with("Copied 600 events"),
            "{name}: {printed}"
        );
        let relay = setup.with("store.dir = 'salvaged'").start().await;
        relay.drain().await;
        assert_eq!(app.delivered_ids(), acknowledged, "{name}");
        relay.accept(&Webhook::unique()).await;
    }
}

#[tokio::test]
async fn salvage_keeps_the_leases_between_two_damaged_pages() {
    let setup = Setup::without_targets().with("targets.jobs.kind = 'pull'");
    let relay = setup.start().await;
    relay.accept_many(1000).await;
    relay
        .api_post(
            "targets/jobs/pull",
            serde_json::json!({ "max": 1000, "lease_seconds": 3600 }),
        )
        .await;
    relay.stop().await;
    zero_pages(&setup, "queue", |count| vec![1, count - 2]);

    salvage(&setup).await;
    let relay = setup.with("store.dir = 'salvaged'").start().await;
    let status = relay.wait_for("/targets/jobs/pending", 1000).await;
    let leased = status["targets"]["jobs"]["leased"].as_i64().unwrap();
    assert!((750..1000).contains(&leased), "{leased}");
}

#[tokio::test]
async fn a_tool_call_whose_row_is_lost_waits_for_its_result_and_does_not_run_again() {
    let scene = Scene::new(&Store::Sqlite, "");
    scene.app.reply_with(202);
    let relay = scene.setup.start().await;
    let (call, _) = scene.call(&relay, serde_json::json!({})).await;
    relay.wait_for("/targets/app/tool_calls/running", 1).await;
    relay.stop().await;
    zero_a_page(&scene.setup, "queue");

    salvage(&scene.setup).await;
    let setup = scene.setup.clone().with("store.dir = 'salvaged'");
    let relay = setup.start().await;
    relay.wait_for("/targets/app/tool_calls/running", 1).await;
    let answer = submit(&relay, call_id(&call), with_text("succeeded", "done")).await;
    assert_eq!(answer.status, 200);
    scene.assert_answered(&call).await;
    assert_eq!(scene.runs(&call), 1);
}

#[tokio::test]
async fn salvage_recreates_a_delivery_whose_details_are_damaged() {
    let mut app = Receiver::stopped();
    let setup = Setup::to(&app);
    let relay = setup.start().await;
    let acknowledged = relay.accept_many(3).await;
    relay.stop().await;
    let damage = r#"UPDATE queue SET details = '{"failures";3}' WHERE event = (SELECT max(event) FROM queue)"#;
    let database = Connection::open(setup.database()).unwrap();
    database.execute(damage, []).unwrap();
    drop(database);

    salvage(&setup).await;
    app.listen();
    let relay = setup.with("store.dir = 'salvaged'").start().await;
    relay.drain().await;
    assert_eq!(app.delivered_ids(), acknowledged);
}

#[tokio::test]
async fn a_salvaged_backlog_is_put_in_order_again() {
    let mut app = Receiver::stopped();
    let setup = Setup::to(&app).with("targets.app.order = 'agent'");
    let relay = setup.start().await;
    for sequence in [3, 1, 4, 2] {
        let body = timeline_event("model_output", "agt_1", sequence);
        relay.accept(&Webhook::new(body)).await;
    }
    relay.stop().await;

    salvage(&setup).await;
    app.listen();
    let relay = setup.with("store.dir = 'salvaged'").start().await;
    relay.drain().await;
    let delivered = app.delivered();
    let sequences = delivered
        .iter()
        .map(|request| request.json()["data"]["sequence"].clone());
    assert_eq!(sequences.collect::<Vec<_>>(), [1, 2, 3, 4]);
}

#[tokio::test]
async fn salvage_keeps_the_events_between_a_damaged_first_page_and_another() {
    let setup = Setup::to(&Receiver::stopped());
    let relay = setup.start().await;
    relay.accept_many(1000).await;
    relay.stop().await;
    zero_pages(&setup, "events", |count| vec![0, count - 2]);

    salvage(&setup).await;
    let relay = setup.with("store.dir = 'salvaged'").start().await;
    let stored = &relay.api_get("status").await["sources"]["omnara"]["stored"];
    assert!((850..1000).contains(&stored.as_i64().unwrap()), "{stored}");
}

#[tokio::test]
async fn salvage_recovers_the_undelivered_events_of_a_store_that_is_too_damaged_to_upgrade() {
    let setup = Setup::without_targets();
    std::fs::create_dir(setup.dir().join("hookhold-data")).unwrap();
    std::fs::write(setup.database(), include_bytes!("../fixtures/format-2.db")).unwrap();
    zero_a_page(&setup, "deliveries");
    salvage(&setup).await;
    let relay = setup.with("store.dir = 'salvaged'").start().await;
    let targets = &relay.api_get("status").await["targets"];
    assert_eq!(
        [&targets["app"]["pending"], &targets["app"]["dead"]],
        [3, 1]
    );
}

#[tokio::test]
async fn salvage_counts_the_events_that_it_cannot_read() {
    for name in ["events", "contents"] {
        let mut app = Receiver::stopped();
        let setup = Setup::to(&app);
        let relay = setup.start().await;
        let acknowledged = relay.accept_many(300).await;
        relay.stop().await;
        zero_a_page(&setup, name);
        let damaged = std::fs::read(setup.database()).unwrap();

        let printed = salvage(&setup).await;
        assert!(std::fs::read(setup.database()).unwrap() == damaged);
        let (_, rest) = printed.split_once("and are lost: ").expect(&printed);
        let lost: usize = rest.lines().next().unwrap().parse().unwrap();
        app.listen();
        let relay = setup.with("store.dir = 'salvaged'").start().await;
        relay.drain().await;
        assert!(app.delivered_ids().is_subset(&acknowledged));
        assert!(
            lost < 100 && app.delivered_ids().len() + lost == 300,
            "{name}: {printed}"
        );
        relay.wait_for("/sources/omnara/stored", 300 - lost).await;
    }
}

#[tokio::test]
async fn a_log_without_its_database_is_refused_and_left_untouched() {
    let mut app = Receiver::stopped();
    let setup = Setup::to(&app);
    let relay = setup.start().await;
    let acknowledged = relay.accept_many(5).await;
    relay.cli(&["backup", "backup.db"]).await.ok();
    drop(relay);
    let files = || {
        let entries = std::fs::read_dir(setup.dir().join("hookhold-data")).unwrap();
        let read =
            |entry: std::fs::DirEntry| (entry.file_name(), std::fs::read(entry.path()).unwrap());
        entries.flatten().map(read).collect::<BTreeMap<_, _>>()
    };
    let original = setup.dir().join("original.db");
    std::fs::rename(setup.database(), &original).unwrap();

    let backup = std::fs::read(setup.dir().join("backup.db")).unwrap();
    let cases = [
        (None, "is missing"),
        (Some(Vec::new()), "is empty"),
        (Some(backup), "is not the database"),
    ];
    for (contents, cause) in cases {
        if let Some(contents) = contents {
            std::fs::write(setup.database(), contents).unwrap();
        }
        let before = files();
        let output = setup.run(&["serve"]).await;
        assert!(
            output.code == 1 && output.stderr.contains(cause),
            "{output:?}"
        );
        assert!(output.stderr.contains("Put the original hookhold.db back"));
        assert!(files() == before, "{cause}: a file was changed");
    }

    std::fs::rename(original, setup.database()).unwrap();
    app.listen();
    setup.start().await.drain().await;
    assert_eq!(app.delivered_ids(), acknowledged);
}

#[tokio::test]
async fn a_damaged_page_makes_its_own_deliveries_dead_and_blocks_no_others() {
    let mut app = Receiver::stopped();
    let setup = Setup::to(&app);
    let relay = setup.start().await;
    for n in 0..30 {
        relay
            .accept(&Webhook::new(format!(
                r#"{{"event":"e","data":{{"mark":"<{n}>","text":"{}"}}}}"#,
                crate::store::disk::noise(3000)
            )))
            .await;
    }
    relay.stop().await;
    let at = std::fs::read(setup.database())
        .unwrap()
        .windows(4)
        .position(|bytes| bytes == b"<12>")
        .unwrap() as u64;
    std::fs::File::options()
        .write(true)
        .open(setup.database())
        .unwrap()
        .write_all_at(&[0xff; 4096], at / 4096 * 4096)
        .unwrap();

    app.listen();
    let relay = setup.start().await;
    relay.drain().await;
    assert_eq!(app.delivered().len(), 29);
    assert!(
        relay.api_get("events?state=dead").await["data"][0]["deliveries"][0]["attempts"][0]["error"]
            .as_str()
            .unwrap()
            .contains("damaged")
    );
}
