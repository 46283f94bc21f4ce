//! An `http` target with `batch`.

use std::time::Duration;

use bytes::Bytes;
use hookhold::Clock;
use http::Request;
use serde_json::{Value, json};

use crate::support::{Received, Receiver, Relay, SECRET, Setup, Store, Webhook, on_both_stores};

on_both_stores!(
    a_backlog_arrives_in_full_signed_batches,
    a_rejected_batch_is_split_until_only_the_bad_events_fail,
    order_by_puts_one_event_of_each_key_in_a_batch,
);

fn batching(app: &Receiver, keys: &str) -> Setup {
    Setup::to(app).with(&format!("targets.app.batch = {{ {keys} }}"))
}

fn numbered(count: u64) -> Vec<Webhook> {
    let event = |n| json!({ "event": "step", "data": { "n": n, "key": n % 4 } });
    (0..count)
        .map(|n| Webhook::new(event(n).to_string()))
        .collect()
}

fn numbers(request: &Received) -> Vec<u64> {
    let events = request.json();
    let events = events.as_array().unwrap().iter();
    events
        .map(|event| event["data"]["n"].as_u64().unwrap())
        .collect()
}

fn delivered_numbers(app: &Receiver) -> Vec<u64> {
    let mut all: Vec<_> = app.delivered().iter().flat_map(numbers).collect();
    all.sort();
    all
}

async fn send_together(relay: &Relay, webhooks: &[Webhook]) {
    relay.api_post("targets/app/pause", json!({})).await;
    for webhook in webhooks {
        relay.accept(webhook).await;
    }
    relay.api_post("targets/app/resume", json!({})).await;
}

async fn a_backlog_arrives_in_full_signed_batches(store: Store) {
    let app = Receiver::start();
    let relay = batching(&app, "max_events = 100, max_wait = '0s'")
        .on(&store)
        .start()
        .await;
    send_together(&relay, &numbered(430)).await;
    relay.drain().await;
    let mut sizes = Vec::new();
    for request in app.requests() {
        assert!(request.verifies(SECRET));
        assert_eq!(request.header("content-type"), Some("application/json"));
        sizes.push(numbers(&request).len());
        assert_eq!(
            request.header("hookhold-batch-size"),
            Some(&*numbers(&request).len().to_string())
        );
    }
    sizes.sort();
    assert_eq!(
        (sizes, app.delivered_ids().len()),
        (vec![30, 100, 100, 100, 100], 5)
    );
    assert_eq!(delivered_numbers(&app), (0..430).collect::<Vec<_>>());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_batch_leaves_when_it_is_full_or_its_first_event_has_waited() {
    let app = Receiver::start();
    let clock = Clock::default();
    let relay = batching(&app, "max_events = 3, max_wait = '1h'")
        .start_on(&clock)
        .await;
    let webhooks = numbered(5);
    for webhook in &webhooks[..4] {
        relay.accept(webhook).await;
    }
    app.wait_for_requests(1).await;
    clock.advance(Duration::from_mins(40));
    relay.accept(&webhooks[4]).await;
    clock.advance(Duration::from_mins(21));
    relay.drain().await;
    assert_eq!(
        app.requests().iter().map(numbers).collect::<Vec<_>>(),
        [vec![0, 1, 2], vec![3, 4]]
    );
}

#[tokio::test]
async fn no_request_exceeds_max_bytes_unless_one_event_does() {
    let growing = r#"targets.app.body = '{"data": {{ data }}, "padding": {{ "x" * 300 }}}'"#;
    for more in ["", growing] {
        let app = Receiver::start();
        let relay = batching(&app, "max_bytes = '1000B', max_wait = '0s'")
            .with(more)
            .start()
            .await;
        let mut webhooks = numbered(101);
        webhooks[50] = Webhook::new(
            json!({ "event": "step", "data": { "n": 50, "text": "x".repeat(2000) } }).to_string(),
        );
        send_together(&relay, &webhooks).await;
        relay.drain().await;
        assert_eq!(delivered_numbers(&app), (0..101).collect::<Vec<_>>());
        assert!(
            app.requests()
                .iter()
                .all(|request| request.body.len() <= 1000 || numbers(request) == [50])
        );
        assert!(
            app.requests().len() <= if more.is_empty() { 7 } else { 60 },
            "{}",
            app.requests().len()
        );
    }
}

async fn a_rejected_batch_is_split_until_only_the_bad_events_fail(store: Store) {
    let app = Receiver::start();
    app.reply(|request| match numbers(request) {
        all if all.contains(&7) => 400,
        all if all.contains(&40) => 422,
        all if all.len() > 20 => 413,
        _ => 200,
    });
    let relay = batching(&app, "max_wait = '0s'").on(&store).start().await;
    send_together(&relay, &numbered(64)).await;
    relay.drain().await;
    relay.wait_for("/targets/app/dead", 2).await;
    assert_eq!(
        delivered_numbers(&app),
        (0..64).filter(|n| ![7, 40].contains(n)).collect::<Vec<_>>()
    );
    assert_eq!(app.requests().len(), 23);
}

#[tokio::test]
async fn an_event_that_makes_the_target_fail_is_isolated_whatever_the_status_and_the_retry_limits()
{
    for (status, limit) in [
        (500, "max_attempts = 3"),
        (500, "max_attempts = 1"),
        (500, "give_up_on = [500]"),
        (403, "give_up_on = [403]"),
        (403, "max_attempts = 6"),
        (502, "max_attempts = 6"),
    ] {
        let app = Receiver::start();
        app.reply(move |request| {
            if numbers(request).contains(&7) {
                status
            } else {
                200
            }
        });
        let first_delay = if status == 500 { "20ms" } else { "200ms" };
        let retry = format!(
            "targets.app.retry = {{ first_delay = '{first_delay}', max_delay = '200ms', {limit} }}"
        );
        let relay = batching(&app, "max_wait = '100ms'")
            .with(&retry)
            .start()
            .await;
        send_together(&relay, &numbered(30)).await;
        relay.wait_for("/targets/app/delivered", 29).await;
        assert_eq!(
            delivered_numbers(&app),
            (0..30).filter(|&n| n != 7).collect::<Vec<_>>(),
            "{status}, {limit}"
        );
        assert!(
            app.delivered().len() < 20,
            "{status}: only probes got through"
        );
        // Alone, an event that gets 403 or 502 looks like an outage, so it stays pending.
        if status == 500 || limit.contains("give_up_on") {
            relay.wait_for("/targets/app/dead", 1).await;
        }
    }
}

#[tokio::test]
async fn a_failure_that_is_not_an_events_fault_splits_nothing_and_loses_nothing() {
    for status in [401, 404, 429, 500, 503] {
        let app = Receiver::start();
        app.reply_with(status);
        let retry = "targets.app.retry.first_delay = '1h'";
        let relay = batching(&app, "max_wait = '0s'").with(retry).start().await;
        send_together(&relay, &numbered(30)).await;
        app.wait_for_requests(1).await;
        app.reply_with(200);
        // A success makes the deliveries that are backing off due at once.
        relay.accept(&numbered(31)[30]).await;
        relay.drain().await;
        assert_eq!(delivered_numbers(&app), (0..31).collect::<Vec<_>>());
        let refused = app
            .requests()
            .into_iter()
            .filter(|request| request.status == status);
        assert_eq!(
            refused
                .map(|request| numbers(&request).len())
                .collect::<Vec<_>>(),
            [30],
            "{status}"
        );
    }
}

async fn order_by_puts_one_event_of_each_key_in_a_batch(store: Store) {
    let app = Receiver::start();
    let relay = batching(&app, "max_wait = '50ms'")
        .with("targets.app.order_by = 'data.key'")
        .on(&store)
        .start()
        .await;
    send_together(&relay, &numbered(40)).await;
    relay.drain().await;
    let arrived: Vec<_> = app.requests().iter().flat_map(numbers).collect();
    for key in 0..4 {
        assert!(
            arrived
                .iter()
                .copied()
                .filter(|n| n % 4 == key)
                .eq((key..40).step_by(4)),
            "{arrived:?}"
        );
        assert!(
            app.requests().iter().all(|request| numbers(request)
                .iter()
                .filter(|n| *n % 4 == key)
                .count()
                <= 1)
        );
    }
}

#[tokio::test]
async fn each_body_is_exactly_one_element_whatever_its_encoding() {
    let app = Receiver::start();
    let relay = batching(&app, "max_wait = '0s'")
        .without("sources.omnara")
        .with(&format!("sources.raw = {{ kind = 'token', secrets = ['the-token-of-the-source'] }}\ntargets.app.secrets = ['{SECRET}']"))
        .start()
        .await;
    relay.api_post("targets/app/pause", json!({})).await;
    let mut gzipped = Vec::new();
    std::io::copy(
        &mut flate2::read::GzEncoder::new(&b"[3]"[..], Default::default()),
        &mut gzipped,
    )
    .unwrap();
    let is_json = ("content-type", "application/json");
    for ((name, value), body) in [
        (is_json, Bytes::from("{ \"exact\": 1.10 }")),
        (
            ("content-type", "application/x-www-form-urlencoded"),
            "a=2".into(),
        ),
        (("content-encoding", "gzip"), gzipped.into()),
        (is_json, "\u{feff}4".into()),
        (is_json, "5, 6".into()),
        (is_json, "".into()),
        (("content-type", "text/plain"), "plain text".into()),
    ] {
        let request =
            Request::post("/webhooks/raw").header("authorization", "the-token-of-the-source");
        let response = crate::support::http::send(
            relay.ingest,
            request.header(name, value).body(body).unwrap(),
        )
        .await;
        assert_eq!(response.status, 200, "{response:?}");
    }
    relay.api_post("targets/app/resume", json!({})).await;
    relay.drain().await;
    let [request] = &app.requests()[..] else {
        panic!("{:?}", app.requests())
    };
    assert_eq!(request.body, r#"[{ "exact": 1.10 },{"a":"2"},[3],4]"#);
    let status = relay.wait_for("/targets/app/dead", 3).await;
    assert!(
        status["targets"]["app"]["last_error"]
            .to_string()
            .contains("cannot be in a batch"),
        "{status}"
    );
}

#[tokio::test]
async fn a_signature_never_covers_an_unverified_event() {
    let app = Receiver::start();
    let unsigned = "sources.omnara.allow_unsigned = true\ntargets.app.accept_unverified = true";
    let relay = batching(&app, "max_wait = '0s'")
        .with(unsigned)
        .start()
        .await;
    let mixed = numbered(6).into_iter().enumerate().map(|(n, webhook)| {
        if n % 2 == 0 {
            webhook
        } else {
            webhook.unsigned()
        }
    });
    send_together(&relay, &mixed.collect::<Vec<_>>()).await;
    relay.drain().await;
    let describe = |request: &Received| {
        json!([
            numbers(request),
            request.verifies(SECRET),
            request.header("hookhold-unverified")
        ])
    };
    assert_eq!(
        app.requests().iter().map(describe).collect::<Value>(),
        json!([[[0, 2, 4], true, null], [[1, 3, 5], false, "true"]])
    );
}

#[tokio::test]
async fn check_names_mistakes_and_a_batch_that_cannot_be_signed() {
    let app = Receiver::stopped();
    let several = "sources.raw = { kind = 'token', secrets = ['the-token-of-the-source'] }\ntargets.app.sources = ['*']";
    for (setup, code, expected) in [
        (batching(&app, "max_events = 0"), 2, "at least 1"),
        (batching(&app, "max_size = 1"), 2, "`max_bytes`"),
        (
            batching(&app, "").with("targets.app.forward_query = true"),
            2,
            "remove `forward_query`",
        ),
        (
            batching(&app, "").with(several),
            0,
            "gets unsigned requests",
        ),
    ] {
        let checked = setup.run(&["check"]).await;
        assert!(
            checked.code == code && checked.stderr.contains(expected),
            "{checked:?}"
        );
    }
}
