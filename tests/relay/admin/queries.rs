//! The admin API: queries, backups and metrics.

use serde_json::{Value, json};

use crate::support::{
    Receiver, Relay, Reply, Setup, Store, Webhook, on_both_stores, timeline_event, until,
};

on_both_stores!(
    each_filter_narrows_the_list_and_cursors_page_through_it,
    an_event_is_found_by_any_of_its_ids_with_its_attempts_and_its_bytes,
    gaps_are_listed_a_page_at_a_time,
    a_backup_taken_under_load_opens_and_delivers,
    metrics_count_what_happened,
);

pub const GIVE_UP: &str = "targets.app.retry.give_up_on = [410]";

pub fn column(page: &Value, field: &str) -> Vec<String> {
    page["data"]
        .as_array()
        .unwrap()
        .iter()
        .map(|item| item[field].as_str().unwrap().to_owned())
        .collect()
}

pub async fn pause(relay: &Relay) {
    relay.api_post("targets/app/pause", json!({})).await;
}

async fn each_filter_narrows_the_list_and_cursors_page_through_it(store: Store) {
    let app = Receiver::start();
    let audit = Receiver::start();
    app.reply(|request| if request.id() == "b" { 410 } else { 200 });
    let setup = Setup::to(&app).on(&store).with(GIVE_UP).with(&format!(
        "targets.app.events = ['model_output', 'agent_input']
         targets.audit = {{ url = '{}', events = ['agent_input'] }}",
        audit.url()
    ));
    let relay = setup.start().await;
    for (id, kind, agent, sequence) in [
        ("a", "model_output", "one", 1),
        ("b", "agent_input", "one", 2),
        ("c", "model_output", "two", 1),
        ("d", "tool_result", "two", 2),
    ] {
        relay
            .accept(&Webhook::new(timeline_event(kind, agent, sequence)).id(id))
            .await;
    }
    relay.drain().await;
    for (query, expected) in [
        ("", "dcba"),
        ("source=omnara&since=1h", "dcba"),
        ("type=model_output", "ca"),
        ("type=%00", ""),
        ("agent=one", "ba"),
        ("agent=nobody", ""),
        ("target=audit", "b"),
        ("state=delivered", "cba"),
        ("state=delivered&target=app", "ca"),
        ("state=dead", "b"),
        ("state=dead&target=audit", ""),
        ("state=pending", ""),
        ("state=unrouted", "d"),
        ("state=unrouted&target=app", ""),
        ("until=1h", ""),
        ("since=2999-01-01T00:00:00Z", ""),
        (
            "agent=one&type=agent_input&state=dead&target=app&until=2999-01-01T00:00:00Z",
            "b",
        ),
    ] {
        let mut found = String::new();
        let mut cursor = Some(String::new());
        while let Some(from) = cursor {
            let page = relay
                .api_get(&format!("events?{query}&limit=1&cursor={from}"))
                .await;
            found += &column(&page, "webhook_id").concat();
            cursor = page["next_cursor"].as_str().map(Into::into);
        }
        assert_eq!(found, expected, "{query}");
    }
    assert_eq!(
        column(&relay.api_get("events").await, "state"),
        ["unrouted", "delivered", "dead", "delivered"]
    );
}

async fn an_event_is_found_by_any_of_its_ids_with_its_attempts_and_its_bytes(store: Store) {
    let app = Receiver::start();
    let mut replies = [Reply::from(500).body("not yet")].into_iter();
    app.reply(move |_| replies.next().unwrap_or(200.into()));
    let relay = Setup::to(&app)
        .on(&store)
        .with("targets.app.retry.first_delay = '10ms'")
        .start()
        .await;
    let webhook = Webhook::unique().id("first/id");
    let id = relay.accept(&webhook).await;
    assert_eq!(
        relay.post(&webhook.clone().id("second")).await.json()["duplicate"],
        true
    );
    relay.drain().await;

    let event = relay.api_get(&format!("events/{id}")).await;
    assert_eq!(event, relay.api_get("events/first%2Fid").await);
    assert_eq!(event, relay.api_get("events/second").await);
    assert_eq!(
        (&event["id"], &event["duplicates"]),
        (&json!(id), &json!(1))
    );
    let attempts = event["deliveries"][0]["attempts"].as_array().unwrap();
    assert_eq!(
        attempts
            .iter()
            .map(|attempt| &attempt["status"])
            .collect::<Vec<_>>(),
        [500, 200]
    );
    assert_eq!(attempts[0]["answer"], "not yet");

    let body = relay
        .call("GET", &format!("/api/v1/events/{id}/body"), None)
        .await;
    assert_eq!(body.body, webhook.body);
    assert_eq!(body.headers["content-type"], "application/octet-stream");
    assert!(
        body.headers["content-disposition"]
            .to_str()
            .unwrap()
            .starts_with("attachment")
    );
    assert_eq!(
        relay
            .call("GET", "/api/v1/events/third", None)
            .await
            .status_and_code(),
        (404, "not_found".into())
    );
}

async fn gaps_are_listed_a_page_at_a_time(store: Store) {
    let all_timeline_types = "sources.omnara.events = ['agent_input', 'model_output', 'tool_result', 'context_checkpoint']";
    let app = Receiver::start();
    let relay = Setup::to(&app)
        .on(&store)
        .with(all_timeline_types)
        .start()
        .await;
    for sequence in [1, 3, 7] {
        relay
            .accept(&Webhook::new(timeline_event(
                "model_output",
                "one",
                sequence,
            )))
            .await;
    }
    let first = relay.api_get("gaps?limit=1").await;
    let second = relay
        .api_get(&format!(
            "gaps?cursor={}",
            first["next_cursor"].as_str().unwrap()
        ))
        .await;
    let range = |page: &Value| ["from", "to"].map(|end| page["data"][0][end].as_i64().unwrap());
    assert_eq!([range(&first), range(&second)], [[4, 6], [2, 2]]);
    assert!(second["next_cursor"].is_null());
    assert!(
        relay
            .cli(&["gaps"])
            .await
            .ok()
            .contains("Omnara may still retry")
    );
}

async fn a_backup_taken_under_load_opens_and_delivers(store: Store) {
    let down = Receiver::stopped();
    let app = Receiver::start();
    let relay = Setup::to(&down).on(&store).start().await;
    let known = Webhook::unique();
    let id = relay.accept(&known).await;
    let before = relay.accept_many(200).await;

    let restored = Setup::to(&app);
    std::fs::create_dir(restored.database().parent().unwrap()).unwrap();
    let file = restored.database().display().to_string();
    let load = async {
        loop {
            relay.accept_many(32).await;
        }
    };
    let backup = ["backup", &file];
    tokio::select! {
        output = relay.cli(&backup) => assert!(output.ok().starts_with("Wrote ")),
        () = load => {}
    }
    let copy = rusqlite::Connection::open(&file).unwrap();
    let integrity: String = copy
        .query_row("PRAGMA integrity_check", [], |row| row.get(0))
        .unwrap();
    let stored: i64 = copy
        .query_row("SELECT count(*) FROM events", [], |row| row.get(0))
        .unwrap();
    assert_eq!(integrity, "ok");
    drop(copy);

    let restored = restored.start().await;
    restored.drain().await;
    assert!(app.delivered_ids().is_superset(&before));
    assert_eq!(app.delivered().len() as i64, stored);
    assert_eq!(
        restored.post(&known).await.json(),
        json!({ "id": id, "duplicate": true })
    );
    assert!(relay.cli(&backup).await.stderr.contains("exists already"));
}

async fn metrics_count_what_happened(store: Store) {
    let app = Receiver::start();
    app.reply(|request| if request.id() == "rejected" { 410 } else { 200 });
    let relay = Setup::to(&app).on(&store).with(GIVE_UP).start().await;
    let free_text = Webhook::new(timeline_event("sender_type", "sender_agent", 1)).id("sender_id");
    for webhook in [
        &free_text,
        &free_text,
        &Webhook::unique().id("rejected"),
        &Webhook::unique().unsigned(),
    ] {
        relay.post(webhook).await;
    }
    relay.post(&Webhook::unique().to("sender_path")).await;
    relay.drain().await;
    pause(&relay).await;
    relay.accept(&Webhook::unique()).await;
    for (series, value) in [
        (r#"events_accepted_total{source="omnara"}"#, 3),
        (r#"events_duplicate_total{source="omnara"}"#, 1),
        (
            r#"requests_refused_total{source="omnara",reason="missing_signature"}"#,
            1,
        ),
        (
            r#"requests_refused_total{source="omnara",reason="bad_signature"}"#,
            0,
        ),
        (r#"attempts_total{target="app",outcome="delivered"}"#, 1),
        (r#"deliveries_pending{target="app"}"#, 1),
        (r#"deliveries_dead{target="app"}"#, 1),
        (r#"lane_state{target="app",state="paused"}"#, 1),
        (r#"lane_state{target="app",state="healthy"}"#, 0),
        (r#"delivery_latency_seconds_count{target="app"}"#, 1),
        ("ack_duration_seconds_count", 4),
        ("ready", 1),
    ] {
        assert_eq!(
            relay.metric(&format!("hookhold_{series}")).await,
            Some(value.into()),
            "{series}"
        );
    }
    for series in [
        r#"oldest_pending_seconds{target="app"}"#,
        "commit_duration_seconds_count",
        "store_bytes",
    ] {
        until(series, async || {
            relay.metric(&format!("hookhold_{series}")).await > Some(0.0)
        })
        .await;
    }
    assert!(
        !relay
            .call("GET", "/metrics", None)
            .await
            .text()
            .contains("sender_")
    );
}
