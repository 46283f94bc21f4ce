//! An `ao` source answers a script as AO would.

use serde_json::{Value, json};

use crate::support::ao::{self, Ao, MIB, envelope, post, record, with_source};
use crate::support::http::send;
use crate::support::{Receiver, Relay, Setup, Store, on_both_stores};

on_both_stores!(only_an_identical_record_is_a_duplicate);

async fn stored(relay: &Relay) -> usize {
    relay.api_get("events").await["data"]
        .as_array()
        .unwrap()
        .len()
}

fn with(name: &str, value: Value) -> Value {
    let mut record = record("changed");
    record[name] = value;
    record
}

#[tokio::test]
async fn the_published_vector_signed_afresh_is_accepted_and_passes_to_ao_unchanged() {
    assert_eq!(
        ao::signature(ao::AO_SECRET, ao::VECTOR_TIME, ao::VECTOR_BODY.as_bytes()),
        ao::VECTOR_SIGNATURE
    );
    let ao = Ao::start();
    let relay = with_source(ao.setup()).start().await;
    let answer = post(&relay, ao::VECTOR_BODY).await;
    assert_eq!(
        (answer.status, answer.json()),
        (200, json!({ "accepted": 1 }))
    );
    assert_eq!(
        ao.receiver.wait_for_delivered(1).await[0].body,
        ao::VECTOR_BODY
    );
}

#[tokio::test]
async fn each_record_is_one_event_of_its_kind_in_an_envelope_of_its_own() {
    let app = Receiver::start();
    let relay = with_source(Setup::to(&app)).start().await;
    let full = json!({
        "type": "event", "source_event_id": "fire-7", "kind": "ops.on-fire_2", "title": "Hot",
        "opened_at": "2026-03-01T08:00:00.123456+00:00", "closed_at": "2026-03-01T01:00:00-08:00",
        "observed_at": "2026-03-01T09:00:01Z", "tags": { "team": "web" }, "payload": { "n": [1, null] },
        "affected_entities": [{ "kind": "host", "identity_tags": { "name": "db1" } }],
    });
    let records = [record("one"), full];
    assert_eq!(
        post(&relay, &envelope(&records)).await.json(),
        json!({ "accepted": 2 })
    );
    let bodies: Vec<_> = app
        .wait_for_delivered(2)
        .await
        .iter()
        .map(|request| ao::read(&request.body).unwrap())
        .collect();
    assert!(
        records
            .iter()
            .all(|record| bodies.contains(&vec![record.clone()])),
        "{bodies:?}"
    );
    let events = relay.api_get("events").await;
    assert_eq!(
        [&events["data"][0]["type"], &events["data"][1]["type"]],
        ["ops.on-fire_2", "acme:deploy"]
    );
}

async fn only_an_identical_record_is_a_duplicate(store: Store) {
    let ao = Ao::start();
    let relay = with_source(ao.setup()).on(&store).start().await;
    let mut update = record("deploy");
    (update["closed_at"], update["observed_at"]) =
        (json!("2026-03-01T08:05:00Z"), json!("2026-03-01T08:05:00Z"));
    let first = envelope(&[record("deploy"), record("deploy")]);
    assert_eq!(post(&relay, &first).await.json()["accepted"], 2);
    assert_eq!(
        post(&relay, &envelope(&[record("deploy"), update.clone()]))
            .await
            .json()["accepted"],
        2
    );
    relay.drain().await;
    assert_eq!(stored(&relay).await, 2);
    assert_eq!(ao.events()["deploy"], update);
}

#[tokio::test]
async fn signature_faults_and_a_wrong_path_get_aos_codes() {
    let relay = with_source(Setup::without_targets()).start().await;
    let body = envelope(&[record("a")]);
    let other = ao::signature("another", relay.now(), body.as_bytes());
    for (header, value, code) in [
        ("x-ao-timestamp", None, "missing_signature"),
        ("x-ao-timestamp", Some("noon"), "missing_signature"),
        ("x-ao-signature-256", None, "missing_signature"),
        ("x-ao-signature-256", Some("sha256=zz"), "missing_signature"),
        ("x-ao-signature-256", Some(&other[7..]), "missing_signature"),
        ("x-ao-signature-256", Some(&other), "bad_signature"),
    ] {
        let mut request = ao::request(&body, relay.now());
        request.headers_mut().remove(header);
        request.headers_mut().extend(value.map(|value| {
            (
                http::HeaderName::from_static(header),
                value.parse().unwrap(),
            )
        }));
        assert_eq!(
            send(relay.ingest, request).await.status_and_code(),
            (401, code.into()),
            "{header}: {value:?}"
        );
    }
    for skew in [-400, 400] {
        let answer = send(relay.ingest, ao::request(&body, relay.now() + skew)).await;
        assert_eq!(answer.status_and_code(), (401, "expired_timestamp".into()));
    }
    let mut astray = ao::request(&body, relay.now());
    *astray.uri_mut() = "/webhooks/wh_other".parse().unwrap();
    assert_eq!(
        send(relay.ingest, astray).await.status_and_code(),
        (404, "not_found".into())
    );
    assert_eq!(stored(&relay).await, 0);
}

#[tokio::test]
async fn one_bad_record_refuses_the_whole_request_as_ao_would() {
    let relay = with_source(Setup::without_targets()).start().await;
    let mut bad = vec![
        json!([]),
        json!("event"),
        json!(null),
        with("titel", json!("x")),
    ];
    for name in ["type", "source_event_id", "kind", "opened_at"] {
        let mut record = record("a");
        record.as_object_mut().unwrap().remove(name);
        bad.extend([
            record,
            with(name, json!(7)),
            with(name, json!("")),
            with(name, json!(null)),
        ]);
    }
    let kinds = [
        "deployment",
        "acme.deploy.done",
        "acme:x",
        "Acme:ok",
        "acme:9lives",
        ":ok",
        "a:b.c",
        "a:é1",
    ];
    bad.extend(kinds.map(|kind| with("kind", json!(kind))));
    let times = [
        "2026-03-01",
        "2026-03-01T08:00Z",
        "2026-03-01T08:00:00",
        "2026-02-30T08:00:00Z",
        "2026-03-01T08:00:00+24:00",
    ];
    for name in ["opened_at", "closed_at", "observed_at"] {
        bad.extend(times.map(|time| with(name, json!(time))));
    }
    bad.extend([
        with("title", json!(1)),
        with("tags", json!({ "n": 1 })),
        with("payload", json!([])),
    ]);
    let entities = [
        json!({}),
        json!([["host", {}]]),
        json!([{ "kind": "host" }]),
        json!([{ "kind": "host", "identity_tags": { "n": 1 } }]),
        json!([{ "kind": "host", "identity_tags": {}, "more": 1 }]),
    ];
    bad.extend(entities.map(|entity| with("affected_entities", entity)));
    bad.extend(["metric", "telemetry", "graph.node"].map(|name| with("type", json!(name))));

    let mut bodies: Vec<_> = bad
        .into_iter()
        .map(|bad| envelope(&[record("good"), bad]))
        .collect();
    bodies.extend(["", "{", "[]", r#"{"schema":"ao.webhook.v1"}"#].map(String::from));
    bodies.extend([
        envelope(&[]),
        envelope(&vec![record("a"); 501]),
        envelope(&[record("a")]).replace("v1", "v2"),
    ]);
    let mut codes = std::collections::BTreeSet::new();
    for body in bodies {
        let (status, code, _) = ao::read(body.as_bytes()).expect_err(&body);
        assert_eq!(
            post(&relay, &body).await.status_and_code(),
            (status, code.into()),
            "{body:.300}"
        );
        codes.insert(code);
    }
    assert_eq!(
        codes.into_iter().collect::<Vec<_>>(),
        ["invalid_schema", "unsupported_type"]
    );
    assert_eq!(stored(&relay).await, 0);
}

#[tokio::test]
async fn a_request_at_aos_limits_gets_through_to_ao_and_a_byte_more_is_too_large() {
    let ao = Ao::start();
    let relay = with_source(ao.setup()).start().await;
    let padded = |bytes| envelope(&[with("title", json!("x".repeat(bytes)))]);
    let padding = MIB - padded(0).len();
    assert_eq!(
        post(&relay, &padded(padding + 1)).await.status_and_code(),
        (413, "payload_too_large".into())
    );
    let many: Vec<_> = (0..500).map(|n| record(&format!("r{n}"))).collect();
    assert_eq!(post(&relay, &envelope(&many)).await.json()["accepted"], 500);
    assert_eq!(post(&relay, &padded(padding)).await.json()["accepted"], 1);
    relay.drain().await;
    ao.assert_refused_nothing();
    assert_eq!(ao.events().len(), 501);
    assert_eq!(
        ao.events()["changed"]["title"].as_str().unwrap().len(),
        padding
    );
}

#[tokio::test]
async fn what_cannot_be_stored_is_an_internal_error_which_aos_senders_retry() {
    let relay = with_source(Setup::without_targets()).start().await;
    relay.cli(&["drain", "--stop-ingest"]).await.ok();
    assert_eq!(
        post(&relay, &envelope(&[record("a")]))
            .await
            .status_and_code(),
        (500, "internal_error".into())
    );
}
