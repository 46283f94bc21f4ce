//! Finished events give way to new ones.

use serde_json::json;

use super::disk::{bytes_on_disk, fill, is_ready, noise, padded};
use crate::support::senders::Sender;
use crate::support::*;

on_both_stores!(
    delivered_history_gives_way_and_its_retries_are_still_recognized,
    only_undelivered_events_fill_the_store_and_a_reload_makes_room,
    small_events_never_fill_the_store_with_their_keys,
);

async fn delivered_history_gives_way_and_its_retries_are_still_recognized(store: Store) {
    let app = Receiver::start();
    app.reply(|request| if request.id() == "dead" { 422 } else { 200 });
    let setup = Setup::to(&app)
        .with("store.max_size = '4MB'\ntargets.app.retry.give_up_on = [422]")
        .on(&store);
    let github = Sender::named("github");
    let setup = github
        .add_to(setup)
        .with("targets.app.sources = ['omnara', 'github']");
    let relay = setup.start().await;
    let dead = relay.accept(&Webhook::unique().id("dead")).await;
    let first = padded(20_000);
    let first_id = relay.accept(&first).await;
    let push = github.event("push-1", now());
    push.accept(&relay).await;
    for _ in 0..20 {
        relay.accept_all(&[(); 32].map(|()| padded(20_000))).await;
        relay.drain().await;
        assert!(is_ready(&relay).await);
    }
    assert!(matches!(store, Store::Postgres(_)) || bytes_on_disk(&setup, "") <= 4_000_000);
    assert_eq!(
        relay
            .call("GET", &format!("/api/v1/events/{first_id}"), None)
            .await
            .status,
        404
    );
    assert_eq!(
        relay.api_get(&format!("events/{dead}")).await["state"],
        "dead"
    );

    let again = relay.post(&first).await.json();
    assert_eq!(
        (&again["duplicate"], &again["id"]),
        (&json!(true), &json!(first_id))
    );
    push.accept(&relay).await;
    // GitHub does not sign its id, so another body under it is another event.
    github
        .sign("push-1", now(), r#"{"other":1}"#)
        .accept(&relay)
        .await;
    relay.drain().await;
    assert_eq!(app.request_count(), 3 + 20 * 32 + 1);

    let shortened = relay.diagnostic("history_shortened").await;
    assert!(
        shortened["summary"]
            .as_str()
            .unwrap()
            .contains("of history is left"),
        "{shortened}"
    );
    let status = relay.api_get("status").await;
    assert_eq!(
        (
            &status["store"]["nearly_full"],
            &status["sources"]["omnara"]["kept_duplicates"]
        ),
        (&json!(false), &json!(0))
    );
    assert!(
        status["sources"]["omnara"]["stored"].as_u64().unwrap() > 50,
        "{status}"
    );
    assert!(
        relay
            .cli(&["status"])
            .await
            .ok()
            .contains("History: finished events from before 2")
    );
    assert!(
        relay
            .metric("hookhold_history_start_timestamp_seconds")
            .await
            .unwrap()
            > 0.0
    );
    assert!(pages::page(&relay, "/").await.contains("History starts"));

    relay.reload(&setup.with("store.retention = '1s'")).await;
    until("retention has removed the keys too", async || {
        relay.post(&first).await.json()["duplicate"] == false
    })
    .await;
}

async fn only_undelivered_events_fill_the_store_and_a_reload_makes_room(store: Store) {
    let mut app = Receiver::stopped();
    let setup = Setup::to(&app).with("store.max_size = '2MB'").on(&store);
    let relay = setup.start().await;
    let (mut acknowledged, refused) = fill(&relay).await;
    relay.diagnostic("store_full").await;

    relay
        .reload(&setup.clone().with("store.max_size = '4MB'"))
        .await;
    let status = relay.wait_for("/store/max_bytes", 4_000_000).await;
    assert!(
        !status["diagnostics"].to_string().contains("restart_needed"),
        "{status}"
    );
    relay.accept(&refused).await;
    acknowledged.insert(refused.id);
    let (more, refused) = fill(&relay).await;
    assert!(more.len() > 20, "{}", more.len());
    acknowledged.extend(more);

    app.listen();
    relay.drain().await;
    assert_eq!(app.delivered_ids(), acknowledged);
    until("it is ready", async || is_ready(&relay).await).await;
    relay.accept(&refused).await;

    relay.reload(&setup).await;
    until("it has shrunk to the lower limit", async || {
        relay.api_get("status").await["store"]["bytes"].as_u64() < Some(2_000_000)
    })
    .await;
    relay.reload(&setup.without("store.max_size")).await;
    relay.wait_for("/store/max_bytes", json!(null)).await;
}

async fn small_events_never_fill_the_store_with_their_keys(store: Store) {
    let setup = Setup::without_targets()
        .with("store.max_size = '1MB'")
        .on(&store);
    let relay = setup.start().await;
    let body = json!({ "event": "agent_input", "data": { "text": noise(100) } }).to_string();
    relay
        .accept_all(
            &(0..8000)
                .map(|_| Webhook::new(body.clone()))
                .collect::<Vec<_>>(),
        )
        .await;
    let status = relay.api_get("status").await;
    assert!(
        (100..2000).contains(&status["sources"]["omnara"]["stored"].as_u64().unwrap()),
        "{status}"
    );
}

#[tokio::test]
#[ignore = "needs unshare, and leave to mount"]
async fn history_gives_way_on_a_small_disk_too() {
    let app = Receiver::start();
    let relay = Setup::to(&app)
        .start_with_mounts("mkdir hookhold-data && mount -t tmpfs -o size=24m small hookhold-data")
        .await;
    for _ in 0..40 {
        relay.accept_all(&[(); 32].map(|()| padded(50_000))).await;
        relay.drain().await;
    }
    assert_eq!(app.request_count(), 40 * 32);
    relay.diagnostic("history_shortened").await;
}

#[tokio::test]
#[ignore = "needs unshare, and leave to mount"]
async fn when_another_program_fills_the_disk_only_as_much_history_goes_as_must() {
    let relay = Setup::without_targets()
        .start_with_mounts("mkdir hookhold-data && mount -t tmpfs -o size=100m small hookhold-data")
        .await;
    relay
        .accept_all(&(0..1000).map(|_| padded(50_000)).collect::<Vec<_>>())
        .await;
    relay.wait_for("/store/wal_bytes", 0).await;
    let filler = format!("/proc/{}/cwd/hookhold-data/filler", relay.pid());
    assert!(std::fs::write(filler, vec![1; 100 << 20]).is_err());
    for _ in 0..20 {
        relay.accept(&padded(50_000)).await;
    }
    let status = relay.api_get("status").await;
    assert!(
        (300..900).contains(&status["sources"]["omnara"]["stored"].as_u64().unwrap()),
        "{status}"
    );
}

#[tokio::test]
async fn neither_a_large_event_nor_a_held_log_costs_the_deduplication_keys() {
    let setup = Setup::without_targets().with("store.max_size = '20MB'");
    let relay = setup.start().await;
    let history: Vec<_> = (0..100).map(|_| padded(50_000)).collect();
    relay.accept_all(&history).await;
    let large = relay.accept(&padded(6_000_000)).await;
    relay.wait_for("/store/wal_bytes", 0).await;
    relay.api_get(&format!("events/{large}")).await;

    let reader = rusqlite::Connection::open(setup.database()).unwrap();
    reader.execute_batch("BEGIN").unwrap();
    reader
        .query_row("SELECT count(*) FROM events", [], |_| Ok(()))
        .unwrap();
    fill(&relay).await;
    let remedy = relay.diagnostic("store_full").await["remedy"].to_string();
    assert!(
        remedy.contains("write-ahead log") && !remedy.contains("cancel"),
        "{remedy}"
    );
    drop(reader);
    until("it is ready", async || is_ready(&relay).await).await;
    assert_eq!(relay.post(&history[0]).await.json()["duplicate"], true);
}
