//! An `ao` target, tested against a mock that enforces AO's rules.

use std::time::Duration;

use hookhold::Clock;
use serde_json::{Value, json};

use crate::support::ao::{self, Ao, MIB};
use crate::support::{
    Relay, SECRET, Store, Webhook, http, on_both_stores, tool_call_update, until,
};

on_both_stores!(
    updates_of_a_call_are_one_event_that_a_late_state_does_not_reopen,
    a_call_shows_its_real_duration_and_its_latest_state,
);

fn event(event_type: &str, data: Value) -> Webhook {
    Webhook::new(json!({ "event": event_type, "data": data }).to_string())
}

/// Accepts the events while the target is paused, so that they are all pending at once.
async fn queue(relay: &Relay, webhooks: &[Webhook]) {
    relay.api_post("targets/ao/pause", json!({})).await;
    relay.accept_all(webhooks).await;
    relay.api_post("targets/ao/resume", json!({})).await;
}

#[tokio::test]
async fn every_omnara_shape_becomes_a_record() {
    let ao = Ao::start();
    let relay = ao.setup().start().await;
    let text = json!([{ "type": "text", "text": "Plan the trip." }]);
    let shapes = [
        (
            "agent_input",
            json!({ "input_kind": "content", "content_blocks": text, "parent_agent_id": null }),
        ),
        (
            "model_output",
            json!({ "stop_reason": "tool_use", "content_blocks": text }),
        ),
        (
            "tool_result",
            json!({ "tool_call_id": "tcl_a", "outcome": "failed", "content_blocks": [] }),
        ),
        (
            "context_checkpoint",
            json!({ "summary": "A trip.", "summarized_through_event_sequence": 3 }),
        ),
    ];
    for (at, (event_type, mut data)) in shapes.into_iter().enumerate() {
        let common = json!({ "id": format!("evt_{at}"), "org_id": "org_a", "project_id": "proj_a", "agent_id": "agt_a",
            "turn_id": "trn_a", "sequence": at + 1, "created_at": "2026-03-01T08:00:00.123456Z" });
        data.as_object_mut()
            .unwrap()
            .extend(common.as_object().unwrap().clone());
        relay
            .accept(&event(event_type, data.clone()).id(event_type))
            .await;
        relay.drain().await;
        let record = &ao.events()[&format!("omnara:{event_type}")];
        assert_eq!(record["kind"], format!("omnara:{event_type}"));
        assert_eq!(
            record["title"],
            format!("{} of agent agt_a", event_type.replace('_', " "))
        );
        assert_eq!(
            (&record["opened_at"], &record["payload"]),
            (&data["created_at"], &data)
        );
        assert_eq!(
            record["affected_entities"],
            json!([{ "kind": "agent", "identity_tags": { "agent_id": "agt_a" } }])
        );
        for tag in ["id", "org_id", "project_id", "agent_id", "turn_id"] {
            assert_eq!(record["tags"][tag], data[tag]);
        }
    }
    let awaiting = json!({ "tool_call_id": "tcl_a", "agent_id": "agt_a", "state": "awaiting_permission",
        "interaction_update": { "id": "int_a", "interaction_kind": "permission", "state": "open" } });
    let id = relay
        .accept(&event("tool_call_update", awaiting.clone()))
        .await;
    relay.drain().await;
    let record = &ao.events()["tcl_a"];
    let stored = relay.api_get(&format!("events/{id}")).await;
    assert_eq!(
        (&record["payload"], record.get("closed_at")),
        (&awaiting, None)
    );
    assert_eq!(
        ao::time(&record["opened_at"]),
        ao::time(&stored["received_at"])
    );
    ao.assert_refused_nothing();
}

#[tokio::test]
async fn a_seeded_stream_of_odd_events_breaks_none_of_aos_rules() {
    let ao = Ao::start();
    let more = format!(
        "sources.other = {{ kind = 'standard-webhooks', secrets = ['{SECRET}'], allow_unsigned = true }}
         targets.ao = {{ sources = ['omnara', 'other'], accept_unverified = true }}"
    );
    let relay = ao.setup().with(&more).start().await;
    let long = "é\"".repeat(400);
    let texts = [
        "",
        " ",
        "x",
        "9",
        "_a",
        "A.b:c",
        "💥",
        "\0\n\u{202e}",
        &long,
        "ready",
        "completed",
        "tool_call_update",
        "model_output",
        "2026-03-01",
        "2026-03-01t08:00:00z",
        "2026-03-01 08:00:00+02",
        "2026-03-01T08:00:00+25:00",
        "-000001-01-01T00:00:00Z",
        "2016-12-31T23:59:60Z",
        "2026-03-01T08:00:00Z[UTC]",
        "2026-13-01T08:00:00Z",
    ];
    let others = [
        json!(null),
        json!(-1),
        json!(1.5),
        json!(u64::MAX),
        json!(true),
        json!([]),
        json!({ "a": {} }),
    ];
    let values: Vec<_> = texts.iter().map(|text| json!(text)).chain(others).collect();
    let mut random = fastrand::Rng::with_seed(7);
    let mut webhooks: Vec<_> = (0..600)
        .map(|_| {
            let mut data = json!({});
            for name in [
                "id",
                "agent_id",
                "sequence",
                "created_at",
                "tool_call_id",
                "state",
                "name",
                "turn_id",
            ] {
                if random.u8(..4) > 0 {
                    data[name] = random.choice(&values).unwrap().clone();
                }
            }
            let event_type = if random.u8(..4) == 0 {
                "tool_call_update"
            } else {
                random.choice(texts).unwrap()
            };
            match random.u8(..4) {
                0 => Webhook::new(
                    json!({ "type": event_type, "data": random.choice(&values) }).to_string(),
                )
                .to("other"),
                1 => event(event_type, data).to("other").unsigned(),
                _ => event(event_type, data),
            }
        })
        .collect();
    let raw: [&[u8]; 6] = [
        b"",
        b"a=1&b",
        b"[1]",
        b"\xff\x00",
        b" {\"a\":\"\xff\"} ",
        b"{\"a\":1}x",
    ];
    webhooks.extend(raw.map(|body| Webhook::new(body).to("other")));
    relay.accept_all(&webhooks).await;
    relay.drain().await;
    ao.assert_refused_nothing();
    let target = &relay.api_get("status").await["targets"]["ao"];
    assert!(
        target["dead"] == 0 && target["delivered"].as_u64() > Some(590),
        "{target}"
    );
    for record in ao.events().values() {
        assert!(
            (1..=120).contains(&record["title"].as_str().unwrap().chars().count()),
            "{record}"
        );
        assert!(
            record["tags"]
                .as_object()
                .unwrap()
                .keys()
                .all(|tag| !tag.starts_with('_'))
        );
    }
}

async fn updates_of_a_call_are_one_event_that_a_late_state_does_not_reopen(store: Store) {
    let ao = Ao::start();
    let relay = ao.setup().on(&store).start().await;
    let orders: [&[&str]; 3] = [
        &["ready", "running", "completed"],
        &["completed", "ready", "running"],
        &["ready", "completed", "running"],
    ];
    for (call, states) in orders.iter().enumerate() {
        for state in *states {
            relay
                .accept(&Webhook::new(tool_call_update(
                    &format!("tcl_{call}"),
                    state,
                )))
                .await;
        }
    }
    relay.drain().await;
    relay
        .api_post("replay", json!({ "state": "delivered" }))
        .await;
    relay.drain().await;
    ao.assert_refused_nothing();
    assert_eq!(
        ao.events().into_keys().collect::<Vec<_>>(),
        ["tcl_0", "tcl_1", "tcl_2"]
    );
    for record in ao.events().values() {
        assert_eq!(record["payload"]["state"], "completed");
        assert!(
            ao::time(&record["closed_at"]) >= ao::time(&record["opened_at"]),
            "{record}"
        );
    }
}

#[tokio::test]
async fn a_backlog_goes_in_batches_of_up_to_500_records_and_1_mib() {
    let ao = Ao::start();
    let relay = ao.setup().start().await;
    queue(
        &relay,
        &(0..1100).map(|_| Webhook::unique()).collect::<Vec<_>>(),
    )
    .await;
    relay.drain().await;
    let sizes: Vec<_> = ao
        .receiver
        .requests()
        .iter()
        .map(|request| ao::read(&request.body).unwrap().len())
        .collect();
    assert!(sizes.contains(&500) && sizes.len() <= 6, "{sizes:?}");

    queue(
        &relay,
        &(0..40)
            .map(|_| event("big", json!({ "text": "x".repeat(100_000) })))
            .collect::<Vec<_>>(),
    )
    .await;
    relay.drain().await;
    ao.assert_refused_nothing();
    assert!(
        ao.receiver
            .requests()
            .iter()
            .any(|request| request.body.len() > MIB * 9 / 10)
    );
    assert_eq!(ao.events().len(), 1140);
}

#[tokio::test]
async fn an_oversized_record_is_sent_with_its_payload_truncated_and_marked() {
    let ao = Ao::start();
    let relay = ao.setup().start().await;
    relay
        .accept(
            &event(
                "big",
                json!({ "agent_id": "agt_a", "text": "\"💥".repeat(MIB / 4) }),
            )
            .id("big"),
        )
        .await;
    relay.drain().await;
    ao.assert_refused_nothing();
    let record = &ao.events()["omnara:big"];
    assert_eq!(
        (
            &record["payload"]["truncated"],
            &record["tags"]["payload_truncated"]
        ),
        (&json!(true), &json!("true"))
    );
    assert!(
        record["payload"]["excerpt"]
            .as_str()
            .unwrap()
            .contains("agt_a")
    );
}

#[tokio::test]
async fn only_the_invalid_record_becomes_dead_and_it_has_aos_message() {
    for (status, code) in [
        (400, "invalid_schema"),
        (413, "payload_too_large"),
        (422, "unsupported_type"),
        (422, "type_not_accepted"),
    ] {
        let ao = Ao::start();
        ao.object(move |records| {
            records
                .iter()
                .any(|record| record["kind"] == "omnara:invalid")
                .then(|| (status, code, "not this one".into()))
        });
        let relay = ao.setup().start().await;
        let mut webhooks: Vec<_> = (0..40).map(|_| Webhook::unique()).collect();
        webhooks.insert(17, event("invalid", json!({})));
        queue(&relay, &webhooks).await;
        relay.drain().await;
        assert_eq!(ao.events().len(), 40);
        assert!(
            ao.receiver.requests().len() <= 13,
            "{code}: it did not halve"
        );
        let dead = relay.api_get("events?state=dead").await["data"]
            .as_array()
            .unwrap()
            .clone();
        assert!(dead.len() == 1 && dead[0]["type"] == "invalid", "{dead:?}");
        let event = relay
            .api_get(&format!("events/{}", dead[0]["id"].as_str().unwrap()))
            .await;
        let error = event["deliveries"][0]["attempts"][0]["error"]
            .as_str()
            .unwrap();
        assert!(
            error.contains(code) && error.contains("not this one"),
            "{error}"
        );
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_refusal_of_the_webhook_itself_holds_everything_and_says_why() {
    for (status, code, remedy) in [
        (401, "missing_signature", "secret"),
        (401, "bad_signature", "secret"),
        (401, "expired_timestamp", "clock"),
        (403, "revoked", "no longer active"),
        (404, "not_found", "install ID"),
    ] {
        let clock = Clock::default();
        let ao = Ao::start_on(&clock);
        ao.object(move |_| Some((status, code, "no".into())));
        let relay = ao
            .setup()
            .with("targets.ao.retry.give_up_after = '1s'")
            .start_on(&clock)
            .await;
        relay.accept_many(5).await;
        relay.wait_for("/targets/ao/state", "holding").await;
        until("the status shows the cause", async || {
            let status_text = relay.api_get("status").await["targets"]["ao"].to_string();
            status_text.contains(code) && status_text.contains(remedy)
        })
        .await;
        let tried = ao.receiver.requests().len();
        until("it has tried again, long past give_up_after", async || {
            clock.advance(Duration::from_secs(10));
            ao.receiver.requests().len() > tried + 2
        })
        .await;
        ao.object(|_| None);
        until("all are delivered", async || {
            clock.advance(Duration::from_secs(10));
            relay.api_get("status").await["targets"]["ao"]["delivered"] == 5
        })
        .await;
        assert_eq!(ao.events().len(), 5);
        relay.stop().await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn an_outage_and_an_internal_error_are_retried_with_the_same_record_and_a_new_signature() {
    let clock = Clock::default();
    let mut ao = Ao::start_on(&clock);
    ao.receiver.stop().await;
    ao.object(|_| Some((500, "internal_error", "try again".into())));
    let relay = ao
        .setup()
        .with("targets.ao.retry.first_delay = '5m'")
        .start_on(&clock)
        .await;
    relay.accept(&Webhook::unique()).await;
    relay.wait_for("/targets/ao/state", "holding").await;
    ao.receiver.listen();
    let first = ao.receiver.wait_for_requests(1).await.remove(0);
    ao.object(|_| None);
    until("it is delivered", async || {
        clock.advance(Duration::from_secs(30));
        !ao.events().is_empty()
    })
    .await;
    let last = ao.receiver.delivered().remove(0);
    assert_eq!((first.status, &first.body), (500, &last.body));
    assert!(first.header("x-ao-timestamp") < last.header("x-ao-timestamp"));
    relay.stop().await;
}

#[tokio::test]
async fn it_needs_a_secret_of_its_own() {
    let output = Ao::start()
        .setup()
        .without("targets.ao.secrets")
        .run(&["check"])
        .await;
    assert!(
        output.code == 2 && output.stderr.contains("exactly one secret"),
        "{output:?}"
    );
}

async fn a_call_shows_its_real_duration_and_its_latest_state(store: Store) {
    let clock = Clock::default();
    let ao = Ao::start_on(&clock);
    let relay = ao.setup().on(&store).start_on(&clock).await;
    let update = async |state| {
        relay
            .accept(&Webhook::new(tool_call_update("tcl_a", state)))
            .await;
        relay.drain().await;
        clock.advance(Duration::from_secs(3600));
        ao.events()["tcl_a"].clone()
    };
    update("ready").await;
    assert_eq!(
        update("awaiting_authorization").await["payload"]["state"],
        "ready"
    );
    let record = update("completed").await;
    let duration = ao::time(&record["closed_at"])
        .unwrap()
        .duration_since(ao::time(&record["opened_at"]).unwrap());
    assert_eq!(duration.as_hours(), 2);
    assert_eq!(update("running").await, record);
    ao.assert_refused_nothing();
    relay.stop().await;
}

#[tokio::test]
async fn records_of_two_sources_do_not_merge_and_those_of_one_keep_their_ids() {
    let one = Ao::start();
    let both = Ao::start();
    let url = both.receiver.url().replace("/hook", ao::PATH);
    let setup = ao::with_source(one.setup()).with(&format!(
        "sources.builds = {{ kind = 'ao', secrets = ['{0}'] }}
        targets.ao.sources = ['deploys']
        targets.both = {{ kind = 'ao', url = '{url}', secrets = ['{0}'], sources = ['*'] }}",
        ao::AO_SECRET
    ));
    let relay = setup.start().await;
    for source in ["deploys", "builds"] {
        let mut request = ao::request(&ao::envelope(&[ao::record("42")]), relay.now());
        *request.uri_mut() = format!("/webhooks/{source}").parse().unwrap();
        assert_eq!(http::send(relay.ingest, request).await.status, 200);
    }
    relay.drain().await;
    assert_eq!(one.events().into_keys().collect::<Vec<_>>(), ["42"]);
    assert_eq!(
        both.events().into_keys().collect::<Vec<_>>(),
        ["builds:42", "deploys:42"]
    );
}
