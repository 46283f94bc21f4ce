//! A store written by a released version must open, with all its data, in every later version.
//!
//! Never regenerate `fixtures/format-1.db` or `fixtures/format-1.sql`, which is a dump of a PostgreSQL store.
//! Each holds an event in every state. Their config had a source `omnara` with all five event types, and a
//! paused, ordered target `app` that matched every type but `context_checkpoint`.

use serde_json::{Value, json};

use crate::support::postgres::Postgres;
use crate::support::{Receiver, SECRET, Setup, Store, Webhook, timeline_event, tool_call_update};

const CONFIG: &str = "store.retention = '3650d'
    sources.omnara.events = ['agent_input', 'model_output', 'tool_result', 'context_checkpoint', 'tool_call_update']
    targets.app.order = 'agent'";

#[tokio::test]
async fn a_database_in_the_first_format_opens_intact_and_delivers() {
    let app = Receiver::start();
    let setup = Setup::to(&app).with(CONFIG);
    std::fs::create_dir(setup.dir().join("hookhold-data")).unwrap();
    std::fs::write(setup.database(), include_bytes!("../fixtures/format-1.db")).unwrap();
    assert_intact_and_delivering(&setup, &app).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_postgres_store_in_the_first_format_opens_intact_where_it_is() {
    let server = Postgres::start();
    server.sql(include_str!("../fixtures/format-1.sql"));
    let app = Receiver::start();
    let setup = Setup::to(&app)
        .with(CONFIG)
        .on(&Store::Postgres(server.url()));

    // A view makes a late step of the upgrade fail. The steps before it must then be undone.
    server.sql("CREATE VIEW public.tool_results AS SELECT 1");
    let refused = setup.run(&["serve"]).await;
    assert!(
        refused.code == 1 && refused.stderr.contains("tool_results"),
        "{refused:?}"
    );
    assert_eq!(server.sql("SELECT count(era) FROM events"), "7");
    server.sql("DROP VIEW tool_results");

    assert_intact_and_delivering(&setup, &app).await;
    assert_eq!(
        server.sql("SELECT count(*) FROM pg_namespace WHERE nspname = 'hookhold'"),
        "0"
    );
}

async fn assert_intact_and_delivering(setup: &Setup, app: &Receiver) {
    let relay = setup.start().await;

    let at = |event_type, sequence| timeline_event(event_type, "agt_old", sequence);
    let stored = [
        ("delivered", at("agent_input", 1), "delivered", json!([200])),
        ("dead", at("model_output", 2), "dead", json!([410])),
        (
            "unrouted",
            at("context_checkpoint", 3),
            "unrouted",
            json!([]),
        ),
        ("retrying", at("tool_result", 4), "pending", json!([500])),
        ("blocked", at("model_output", 7), "pending", json!([])),
        (
            "canceled",
            tool_call_update("tcl_old", "running"),
            "canceled",
            json!([]),
        ),
        (
            "ready",
            tool_call_update("tcl_old", "ready"),
            "pending",
            json!([]),
        ),
    ];
    assert_eq!(
        relay.api_get("events").await["data"]
            .as_array()
            .unwrap()
            .len(),
        stored.len()
    );
    for (id, body, state, statuses) in &stored {
        let event = relay.api_get(&format!("events/{id}")).await;
        let attempts = event["deliveries"][0]["attempts"]
            .as_array()
            .into_iter()
            .flatten();
        assert_eq!(
            (
                &event["state"],
                &attempts
                    .map(|attempt| attempt["status"].clone())
                    .collect::<Value>()
            ),
            (&json!(state), statuses),
            "{id}"
        );
        assert_eq!(
            relay
                .call("GET", &format!("/api/v1/events/{id}/body"), None)
                .await
                .body,
            body
        );
        let repeat = if *id == "canceled" {
            Webhook::unique().id(id)
        } else {
            Webhook::new(body.clone())
        };
        assert_eq!(
            relay.post(&repeat).await.json(),
            json!({ "id": event["id"], "duplicate": true })
        );
    }
    let status = relay.api_get("status").await;
    let gaps = relay.api_get("gaps").await;
    assert_eq!(
        ["pending", "delivered", "dead", "canceled"].map(|state| &status["targets"]["app"][state]),
        [3, 1, 1, 1]
    );
    assert_eq!(
        (
            &status["targets"]["app"]["state"],
            &gaps["data"][0]["from"],
            &gaps["data"][0]["to"]
        ),
        (&json!("paused"), &json!(5), &json!(6))
    );

    // The replay makes the deliveries due now, whatever the current time is relative to the times in the
    // file.
    relay
        .reload(&setup.clone().with("targets.app.concurrency = 1"))
        .await;
    relay
        .api_post("replay", json!({ "state": "pending" }))
        .await;
    relay
        .accept_all(&[5, 6].map(|sequence| {
            Webhook::new(at("model_output", sequence)).id(&format!("fills-{sequence}"))
        }))
        .await;
    relay.api_post("targets/app/resume", json!({})).await;
    relay.drain().await;
    assert_eq!(
        app.delivered()
            .iter()
            .map(|got| got.id())
            .collect::<Vec<_>>(),
        ["ready", "retrying", "fills-5", "fills-6", "blocked"]
    );
    assert!(app.delivered().iter().all(|got| got.verifies(SECRET)));
}
