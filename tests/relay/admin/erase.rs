//! Erasing events, and the audit log.

use std::path::Path;

use serde_json::{Value, json};

use crate::support::{Receiver, Reply, Setup, Store, Webhook, on_both_stores};

const PRIVATE: &str = "jo@private.example";

on_both_stores!(
    an_erased_event_shows_nothing_and_is_never_sent,
    erasing_by_text_removes_the_refused_requests_that_hold_it,
    no_other_event_keeps_a_batchs_answer_that_quotes_the_erased_one,
    each_change_and_export_is_recorded_with_its_token,
);

fn mentioning(text: &str, padding: usize) -> Webhook {
    let data = json!({ "first": text, "padding": "x".repeat(padding), "last": text });
    Webhook::new(json!({ "event": "signup", "data": data }).to_string())
}

async fn an_erased_event_shows_nothing_and_is_never_sent(store: Store) {
    let mut app = Receiver::stopped();
    let relay = Setup::to(&app).on(&store).start().await;
    let private = mentioning(PRIVATE, 0);
    let other = Webhook::unique();
    let id = relay.accept(&private).await;
    relay.accept(&other).await;
    assert_eq!(
        relay
            .call("POST", "/api/v1/erase", Some(json!({})))
            .await
            .status,
        400
    );
    assert_eq!(
        relay.cli(&["erase", "--all"]).await.code,
        1,
        "it must ask first"
    );
    let erased = relay.cli(&["erase", "--contains", PRIVATE]).await;
    assert!(
        erased.stdout == "Erased 1 event.\n" && erased.stderr.contains("does not reach backups"),
        "{erased:?}"
    );

    let event = relay.api_get(&format!("events/{id}")).await;
    assert!(
        event["erased_at"].is_string()
            && event["state"] == "canceled"
            && event["headers"] == json!({}),
        "{event}"
    );
    for part in ["body", "copy"] {
        let response = relay
            .call("GET", &format!("/api/v1/events/{id}/{part}"), None)
            .await;
        assert_eq!(response.status_and_code(), (410, "erased".into()));
    }
    assert!(
        relay
            .cli(&["replay", &id])
            .await
            .stderr
            .contains("has been erased")
    );
    assert_eq!(relay.post(&private).await.json()["duplicate"], true);
    assert!(!relay.api_get("audit").await.to_string().contains(PRIVATE));
    app.listen();
    relay.drain().await;
    assert_eq!(app.delivered_ids(), [other.id].into());
}

async fn erasing_by_text_removes_the_refused_requests_that_hold_it(store: Store) {
    let app = Receiver::start();
    let relay = Setup::to(&app).on(&store).start().await;
    for text in [PRIVATE, "stays@example.com"] {
        let refused = relay.post(&mentioning(text, 0).secret("d3Jvbmc=")).await;
        assert_eq!(refused.status, 401);
    }
    relay.wait_for("/sources/omnara/kept_rejections", 2).await;
    let by_type = relay
        .cli(&["erase", "--contains", PRIVATE, "--type", "other"])
        .await;
    assert_eq!(by_type.ok(), "Erased 0 events.\n");
    let erased = relay.cli(&["erase", "--contains", PRIVATE]).await;
    assert_eq!(erased.ok(), "Erased 0 events and 1 refused request.\n");
    relay.wait_for("/sources/omnara/kept_rejections", 1).await;
}

async fn no_other_event_keeps_a_batchs_answer_that_quotes_the_erased_one(store: Store) {
    let app = Receiver::start();
    let mut statuses = [500].into_iter();
    app.reply(move |request| {
        Reply::from(statuses.next().unwrap_or(200)).body(String::from_utf8_lossy(&request.body))
    });
    let setup = Setup::to(&app).on(&store);
    let relay = setup
        .with("targets.app.batch = { max_events = 2, max_wait = '1s' }")
        .start()
        .await;
    relay.cli(&["pause", "app"]).await.ok();
    relay.accept(&mentioning(PRIVATE, 0)).await;
    let other = format!("events/{}", relay.accept(&Webhook::unique()).await);
    relay.cli(&["resume", "app"]).await.ok();
    relay.drain().await;
    assert!(relay.api_get(&other).await.to_string().contains(PRIVATE));
    relay
        .api_post("erase", json!({ "contains": PRIVATE }))
        .await;
    assert!(!relay.api_get(&other).await.to_string().contains(PRIVATE));
}

/// Counts the text in the part of each page before its cells, where SQLite sometimes leaves
/// an old copy of a row that it moved. See "B-tree Pages" in SQLite's file format.
fn copies_left_by_moved_rows(database: &Path, text: &str) -> usize {
    let mut connection = rusqlite::Connection::open(database).unwrap();
    connection.execute_batch("BEGIN").unwrap();
    let pages = "SELECT json_group_array((pageno - 1) * pgsize) FROM dbstat WHERE pagetype <> 'overflow' AND pageno > 1";
    let offsets: String = connection.query_row(pages, [], |row| row.get(0)).unwrap();
    let offsets: Vec<usize> = serde_json::from_str(&offsets).unwrap();
    let image = connection.serialize("main").unwrap();
    let copies = offsets.into_iter().map(|offset| {
        let page = &image[offset..];
        let cells_start = usize::from(u16::from_be_bytes([page[5], page[6]]));
        memchr::memmem::find_iter(&page[..cells_start], text).count()
    });
    copies.sum()
}

/// A store with more than 32 MiB is too large to be rebuilt, so it tests the other steps alone. They cannot reach a
/// copy that SQLite left before the erase, and a few runs in a hundred have such a copy. These 200 events are erased in
/// one transaction, which must not add another copy.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn erasing_clears_the_bytes_from_sqlites_files() {
    for large_events in [0, 2] {
        let app = Receiver::start();
        app.reply(|request| {
            let start =
                String::from_utf8_lossy(&request.body[..request.body.len().min(200)]).into_owned();
            Reply::from(if request.body.len() % 2 == 0 {
                200
            } else {
                422
            })
            .body(start)
        });
        let setup = Setup::to(&app).with("targets.app.retry.give_up_on = [422]");
        let relay = setup.start().await;
        let private: Vec<_> = (0..200)
            .map(|number| mentioning(PRIVATE, number * 61))
            .collect();
        assert_eq!(
            relay
                .post(&private[0].clone().secret("d3Jvbmc="))
                .await
                .status,
            401
        );
        relay.wait_for("/sources/omnara/kept_rejections", 1).await;
        let mixed = private
            .iter()
            .flat_map(|webhook| [webhook.clone(), mentioning("stays@example.com", 300)]);
        relay.accept_all(&mixed.collect::<Vec<_>>()).await;
        for _ in 0..large_events {
            relay.accept(&mentioning("large", 17 << 20)).await;
        }
        relay.drain().await;
        let files_contain = |text: &str| {
            let files = std::fs::read_dir(setup.database().parent().unwrap()).unwrap();
            let contents = files.map(|file| std::fs::read(file.unwrap().path()).unwrap());
            contents
                .map(|bytes| memchr::memmem::find_iter(&bytes, text).count())
                .sum::<usize>()
        };
        assert!(files_contain(PRIVATE) >= 400);
        let unreachable = match large_events {
            0 => 0,
            _ => copies_left_by_moved_rows(&setup.database(), PRIVATE),
        };
        assert_eq!(
            relay
                .api_post("erase", json!({ "contains": PRIVATE }))
                .await["matched"],
            200
        );
        let left = files_contain(PRIVATE);
        assert!(
            left <= unreachable,
            "{left} copies are left with {large_events} large events, and {unreachable} were out of reach"
        );
        assert!(files_contain("stays@example.com") >= 400);
        relay.accept(&Webhook::unique()).await;
    }
}

async fn each_change_and_export_is_recorded_with_its_token(store: Store) {
    let app = Receiver::start();
    let tokens = "admin.token = 'admin-token'\nadmin.tokens.oncall = { token = 'oncall-token', role = 'operate' }";
    let setup = Setup::to(&app).on(&store).with(tokens);
    let relay = setup.start().await;
    let id = relay.accept(&Webhook::unique()).await;
    relay.accept_many(1).await;
    for args in [
        &["pause", "app"][..],
        &["replay", "--all", "--dry-run"],
        &["replay", "--type", "model_output", "--yes"],
        &["events"],
    ] {
        crate::support::run(
            relay
                .command(args)
                .env("HOOKHOLD_ADMIN_TOKEN", "oncall-token"),
        )
        .await
        .ok();
    }
    for args in [
        &["show", &id, "--body"][..],
        &["backup", "copy.db"],
        &[
            "drain",
            "--target",
            "app",
            "--stop-ingest",
            "--timeout",
            "0s",
        ],
        &["resume", "--ingest"],
        &["reload"],
    ] {
        relay.cli(args).await;
    }
    relay.stop().await;

    let relay = setup.start().await;
    let entries = relay.api_get("audit").await["data"]
        .as_array()
        .unwrap()
        .clone();
    let brief = |entry: &Value| {
        json!([
            entry["actor"],
            entry["action"],
            entry["filter"],
            entry["count"]
        ])
    };
    let expected = json!([
        ["oncall", "pause", { "target": "app" }, null],
        ["oncall", "replay", { "type": "model_output" }, 2],
        ["admin", "download", { "ids": [id] }, 1],
        ["admin", "backup", {}, null],
        ["admin", "drain", { "stop_ingest": true }, null],
        ["admin", "resume_ingest", {}, null],
        ["admin", "reload", {}, 0],
    ]);
    assert_eq!(entries.iter().rev().map(brief).collect::<Value>(), expected);
    let printed = relay.cli(&["audit", "--limit", "6"]).await;
    assert!(
        printed.stdout.contains("type=\"model_output\"") && printed.stderr.contains("--cursor"),
        "{printed:?}"
    );
}
