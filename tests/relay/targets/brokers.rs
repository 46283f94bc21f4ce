//! Broker targets, against the real servers. One suite runs on all three, and the rest is particular to one.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use http::Request;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::broker::{Broker, Kind, Message, PASSWORD, jetstream};
use crate::support::port::reserve_port;
use crate::support::postgres::Postgres;
use crate::support::server::{Server, tinyproxy};
use crate::support::{Relay, SECRET, Setup, Store, Webhook, eventually, until};

macro_rules! on_each_broker {
    ($($name:ident),* $(,)?) => {
        on_each_broker!(on_redis, Redis, "needs Redis and OpenSSL", $($name),*);
        on_each_broker!(on_nats, Nats, "needs NATS and OpenSSL", $($name),*);
        on_each_broker!(on_rabbitmq, Amqp, "needs RabbitMQ and OpenSSL", $($name),*);
    };
    ($module:ident, $kind:ident, $needs:literal, $($name:ident),*) => {
        mod $module {
            $(#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            #[ignore = $needs]
            async fn $name() {
                super::$name(super::Broker::start(super::Kind::$kind).await).await;
            })*
        }
    };
}

on_each_broker!(
    a_message_has_the_original_bytes_and_headers_and_a_replay_is_a_new_message,
    filters_templates_and_order_work_as_for_http_on_both_stores,
    only_the_messages_that_nothing_takes_fail_and_they_are_retried,
    a_senders_text_cannot_choose_another_destination,
    a_message_over_the_limit_is_dead_and_its_neighbours_arrive_once,
    a_broker_that_is_killed_or_frozen_under_load_loses_nothing,
    credentials_and_mutual_tls_work_and_mistakes_are_explained,
);

const RETRY_SOON: &str = "retry = { first_delay = '50ms', max_delay = '200ms' }";

/// A config with the target `bus`.
fn to(broker: &Broker, destination: &str, more: &str) -> Setup {
    Setup::without_targets().with(&format!("{}{more}", broker.target("bus", destination)))
}

fn event(event_type: &str, data: Value) -> Webhook {
    Webhook::new(json!({ "event": event_type, "data": data }).to_string())
}

fn ids(messages: &[Message]) -> Vec<String> {
    let mut ids: Vec<_> = messages
        .iter()
        .map(|message| message.headers["webhook-id"].clone())
        .collect();
    ids.sort();
    ids
}

fn sent_ids<'a>(webhooks: impl IntoIterator<Item = &'a Webhook>) -> Vec<String> {
    let mut ids: Vec<_> = webhooks
        .into_iter()
        .map(|webhook| webhook.id.clone())
        .collect();
    ids.sort();
    ids
}

async fn error_containing(relay: &Relay, expected: &str) -> String {
    eventually(
        &format!("the target's error has {expected:?}"),
        async || {
            let status = relay.api_get("status").await;
            let error = status["targets"]["bus"]["last_error"].as_str()?;
            error.contains(expected).then(|| error.to_owned())
        },
    )
    .await
}

/// Sends the events as one backlog, so that they are published together.
async fn send_together(relay: &Relay, webhooks: &[Webhook]) -> Vec<String> {
    relay.api_post("targets/bus/pause", json!({})).await;
    let mut ids = Vec::new();
    for webhook in webhooks {
        ids.push(relay.accept(webhook).await);
    }
    relay.api_post("targets/bus/resume", json!({})).await;
    ids
}

async fn delivery(relay: &Relay, id: &str) -> Value {
    relay.api_get(&format!("events/{id}")).await["deliveries"][0].clone()
}

async fn a_message_has_the_original_bytes_and_headers_and_a_replay_is_a_new_message(
    broker: Broker,
) {
    broker.create("events").await;
    let more = format!(
        "sources = ['*']\nsecrets = ['{SECRET}']\nheaders.x-region = 'eu'\nforward_query = true"
    );
    let source = "[sources.raw]\nkind = 'token'\nsecrets = ['the-token-of-the-source']\n\
                  id = 'header.x-id'\ntype = 'header.x-type'\nforward_headers = ['x-*', 'nats-*', 'cc']";
    let relay = to(&broker, "events", &more).with(source).start().await;
    let body: Vec<_> = (0..=255u8).collect();
    let request = Request::post("/webhooks/raw?page=2")
        .header("authorization", "the-token-of-the-source")
        .header("content-type", "application/octet-stream")
        .header("x-id", "evt_1")
        .header("x-type", "upload")
        .header("x-twice", "a")
        .header("x-twice", "b")
        .header("Nats-Expected-Stream", "another")
        .header("CC", "events");
    let accepted = crate::support::http::send(
        relay.ingest,
        request.body(Bytes::from(body.clone())).unwrap(),
    )
    .await;
    let id = accepted.json()["id"].as_str().unwrap().to_owned();
    relay.drain().await;
    relay.cli(&["replay", &id]).await.ok();
    let signed = Webhook::unique();
    relay.drain().await;
    relay.accept(&signed).await;
    relay.drain().await;

    let [first, replayed, last] = &broker.read("events").await[..] else {
        panic!("there are not three messages")
    };
    assert_eq!([&first.body, &replayed.body], [&body; 2]);
    for (name, value) in [
        ("content-type", "application/octet-stream"),
        ("x-twice", "a, b"),
        ("x-region", "eu"),
        ("webhook-id", "evt_1"),
        ("hookhold-event-id", &id),
        ("hookhold-source", "raw"),
        ("hookhold-query", "page=2"),
    ] {
        assert_eq!(first.headers[name], value);
    }
    assert!(!first.headers.contains_key("authorization"));
    assert_eq!(replayed.headers["hookhold-replay"], "true");
    let headers = http::HeaderMap::try_from(&last.headers).unwrap();
    standardwebhooks::Webhook::new(SECRET)
        .unwrap()
        .verify(&last.body, &headers)
        .unwrap();
    let fields = match broker.kind {
        Kind::Redis => {
            json!({ "id": id, "webhook_id": "evt_1", "source": "raw", "type": "upload" })
        }
        Kind::Amqp => {
            json!({ "message_id": id, "type": "upload", "content_type": "application/octet-stream", "delivery_mode": "2" })
        }
        Kind::Nats => {
            assert_eq!(first.headers["Nats-Msg-Id"], format!("{id}:bus:0"));
            json!({})
        }
    };
    assert_eq!(json!(first.fields), fields);

    let status = &relay.api_get("status").await["targets"]["bus"];
    let origin = format!("{}://{}", broker.name(), broker.server.address);
    assert_eq!(
        (
            &status["kind"],
            &status["origin"],
            &status["delivered_total"]
        ),
        (&json!(broker.name()), &json!(origin), &json!(3))
    );
}

async fn filters_templates_and_order_work_as_for_http_on_both_stores(broker: Broker) {
    let postgres = Postgres::start();
    for (destination, store) in [
        ("sqlite", Store::Sqlite),
        ("postgres", Store::Postgres(postgres.url())),
    ] {
        let more = format!(
            "when = 'data.n % 10 != 0'\nbody = '[{{{{ data.key }}}}, {{{{ data.n }}}}]'\norder_by = 'data.key'\n{RETRY_SOON}"
        );
        let relay = to(&broker, destination, &more).on(&store).start().await;
        // The first events fail until the destination exists, and the later ones must not overtake them.
        for n in 0..120 {
            relay
                .accept(&event("step", json!({ "key": n % 3, "n": n })))
                .await;
            if n == 60 {
                error_containing(&relay, destination).await;
                broker.create(destination).await;
            }
        }
        relay.drain().await;
        let mut by_key = HashMap::<u64, Vec<u64>>::new();
        for message in broker.read(destination).await {
            let (key, n) = serde_json::from_slice(&message.body).unwrap();
            by_key.entry(key).or_default().push(n);
        }
        for key in 0..3 {
            assert_eq!(
                by_key[&key],
                (0..120)
                    .filter(|n| n % 3 == key && n % 10 != 0)
                    .collect::<Vec<_>>()
            );
        }
    }

    broker.create("serial").await;
    let relay = to(&broker, "serial", "concurrency = 1").start().await;
    let webhooks: Vec<_> = (0..200).map(|n| event("step", json!({ "n": n }))).collect();
    send_together(&relay, &webhooks).await;
    relay.drain().await;
    let bodies = broker
        .read("serial")
        .await
        .into_iter()
        .map(|message| message.body);
    assert_eq!(
        bodies.collect::<Vec<_>>(),
        webhooks
            .into_iter()
            .map(|webhook| webhook.body)
            .collect::<Vec<_>>()
    );
}

async fn only_the_messages_that_nothing_takes_fail_and_they_are_retried(broker: Broker) {
    broker.create("events.known").await;
    let relay = to(&broker, "events.{{ hookhold.type }}", RETRY_SOON)
        .start()
        .await;
    let types = ["known", "known", "later"].into_iter().cycle();
    let webhooks: Vec<_> = types.take(300).map(|name| event(name, json!({}))).collect();
    let (later, known): (Vec<_>, Vec<_>) = webhooks
        .iter()
        .partition(|webhook| webhook.body.windows(5).any(|window| window == b"later"));
    send_together(&relay, &webhooks).await;
    let error = error_containing(&relay, "\"events.later\"").await;
    assert!(
        error.contains("no stream") || error.contains("no queue"),
        "{error}"
    );
    let status = relay.wait_for("/targets/bus/delivered", 200).await;
    assert_eq!(status["targets"]["bus"]["pending"], 100);

    broker.create("events.later").await;
    relay.drain().await;
    assert_eq!(ids(&broker.read("events.known").await), sent_ids(known));
    assert_eq!(ids(&broker.read("events.later").await), sent_ids(later));
}

async fn a_senders_text_cannot_choose_another_destination(broker: Broker) {
    let cases = [
        ("acme.admin", "to.acme%2Eadmin"),
        ("*", "to.%2A"),
        (">", "to.%3E"),
        ("#", "to.%23"),
        ("a b\r\nPUB c 0", "to.a%20b%0D%0APUB%20c%200"),
        ("é:{1}", "to.%C3%A9%3A%7B1%7D"),
    ];
    for destination in cases.iter().map(|case| case.1).chain(["to.acme.admin"]) {
        broker.create(destination).await;
    }
    let relay = to(&broker, "to.{{ data.tenant }}", "").start().await;
    for (tenant, _) in cases {
        relay
            .accept(&event("step", json!({ "tenant": tenant })))
            .await;
    }
    for (tenant, reason) in [
        (json!(""), "missing or empty"),
        (json!(["acme", "admin"]), "a list"),
        (json!("x".repeat(5000)), "only 255"),
    ] {
        let id = relay
            .accept(&event("step", json!({ "tenant": tenant })))
            .await;
        relay.drain().await;
        let delivery = delivery(&relay, &id).await;
        assert!(
            delivery["state"] == "dead" && delivery.to_string().contains(reason),
            "{delivery}"
        );
    }
    for (_, destination) in cases {
        assert_eq!(broker.count(destination).await, 1, "{destination}");
    }
    assert_eq!(broker.count("to.acme.admin").await, 0);
}

async fn assert_only_the_large_are_dead(
    broker: &Broker,
    destination: &str,
    setup: Setup,
    large: usize,
    limit: &str,
) {
    let relay = setup.start().await;
    let sizes = (0..60).map(|n| if n % 20 == 10 { large } else { n });
    let webhooks: Vec<_> = sizes
        .map(|size| event("step", json!({ "text": "x".repeat(size) })))
        .collect();
    let events = send_together(&relay, &webhooks).await;
    relay.drain().await;
    for (id, webhook) in events.iter().zip(&webhooks) {
        let delivery = delivery(&relay, id).await;
        assert_eq!(
            delivery["attempts"].as_array().unwrap().len(),
            1,
            "{delivery}"
        );
        if webhook.body.len() > large {
            let text = delivery.to_string();
            assert!(
                delivery["state"] == "dead" && text.contains("too large") && text.contains(limit),
                "{text}"
            );
        }
    }
    assert_eq!(
        ids(&broker.read(destination).await),
        sent_ids(webhooks.iter().filter(|webhook| webhook.body.len() < large))
    );
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn headers_that_do_not_fit_into_an_amqp_frame_make_only_that_delivery_dead() {
    let broker = Broker::start(Kind::Amqp).await;
    broker.create("events").await;
    let url = broker.url();
    let target = broker
        .target("app", "events")
        .replace(&url, &format!("{url}?frame_max=8192"));
    let relay = Setup::without_targets().with(&target).start().await;
    let mut large = Webhook::unique().request(crate::support::now());
    large
        .headers_mut()
        .insert("tracestate", "x".repeat(9000).parse().unwrap());
    assert_eq!(
        crate::support::http::send(relay.ingest, large).await.status,
        200
    );
    relay.accept_many(3).await;
    relay.drain().await;
    let dead = relay.api_get("events?state=dead").await.to_string();
    assert!(dead.contains("frame_max = 8192"), "{dead}");
    assert_eq!(broker.count("events").await, 3);
}

async fn a_message_over_the_limit_is_dead_and_its_neighbours_arrive_once(broker: Broker) {
    broker.create("events").await;
    let limit = match broker.kind {
        Kind::Redis => "proto-max-bulk-len",
        Kind::Nats => "max_payload",
        Kind::Amqp => "max_message_size",
    };
    assert_only_the_large_are_dead(&broker, "events", to(&broker, "events", ""), 3 << 20, limit)
        .await;

    broker.create("fitting").await;
    let relay = to(&broker, "fitting", "").start().await;
    relay
        .accept(&event("step", json!({ "text": "x".repeat(1_040_000) })))
        .await;
    relay.drain().await;
    assert_eq!(broker.count("fitting").await, 1);
}

async fn a_broker_that_is_killed_or_frozen_under_load_loses_nothing(mut broker: Broker) {
    broker.create("events").await;
    let relay = to(&broker, "events", &format!("timeout = '2s'\n{RETRY_SOON}"))
        .start()
        .await;
    let mut sent = relay.accept_many(100).await;
    let delivered = async || {
        relay.api_get("status").await["targets"]["bus"]["delivered"]
            .as_u64()
            .unwrap()
    };
    let kill = async {
        until("the load has begun", async || delivered().await > 300).await;
        broker.server.kill();
    };
    sent.extend(tokio::join!(relay.accept_many(2000), kill).0);
    sent.extend(relay.accept_many(100).await);
    relay.wait_for("/targets/bus/state", "holding").await;
    error_containing(&relay, "cannot connect").await;
    sent.extend(tokio::join!(relay.accept_many(500), broker.server.start()).0);
    relay.drain().await;

    // The socket of a frozen broker still takes what is written to it.
    broker.server.signal(Signal::STOP);
    let before = delivered().await;
    sent.extend(relay.accept_many(100).await);
    error_containing(&relay, "timed out").await;
    assert_eq!(delivered().await, before);
    broker.server.signal(Signal::CONT);
    relay.drain().await;

    let stored = ids(&broker.read("events").await);
    if broker.kind == Kind::Nats {
        assert_eq!(
            stored.len(),
            sent.len(),
            "JetStream did not drop the copies"
        );
    }
    assert_eq!(stored.into_iter().collect::<HashSet<_>>(), sent);
}

async fn credentials_and_mutual_tls_work_and_mistakes_are_explained(broker: Broker) {
    broker.create("events").await;
    let dir = broker.server.dir().display();
    let with_url = |url: &str, more: &str| {
        to(&broker, "events", more).with(&format!("targets.bus.url = '{url}'"))
    };
    let ca_file = format!("ca_file = '{dir}/ca.pem'");
    let client_cert =
        format!("client_cert = {{ cert = '{dir}/client.pem', key = '{dir}/client.key' }}");
    let both = format!("{ca_file}\n{client_cert}");
    let anonymous = format!("{}://{}", broker.name(), broker.server.address);
    let mut cases = vec![
        (
            with_url(&broker.url().replace("broker%2F", "mistaken"), ""),
            "Check the user name",
        ),
        (with_url(&anonymous, ""), "Check the user name"),
        (with_url(&broker.tls_url(), &client_cert), "`ca_file`"),
        (with_url(&broker.tls_url(), &ca_file), "`client_cert`"),
        (
            with_url(&broker.tls_url().replace("127.0.0.1", "localhost"), &both),
            "not valid for",
        ),
    ];
    if broker.kind != Kind::Nats {
        let [plain, secure] =
            [broker.server.address, broker.tls_address].map(|address| address.to_string());
        cases.push((
            with_url(&broker.url().replace(&plain, &secure), ""),
            "expects TLS",
        ));
        cases.push((
            with_url(&broker.tls_url().replace(&secure, &plain), &both),
            "TLS",
        ));
    }
    for (setup, expected) in cases {
        let relay = setup.start().await;
        let id = relay.accept(&Webhook::unique()).await;
        let status = relay.wait_for("/targets/bus/state", "holding").await;
        let error = status["targets"]["bus"]["last_error"].to_string();
        assert!(error.contains(expected), "{error}");
        assert_eq!(delivery(&relay, &id).await["attempts"], json!([]));
        let shown = format!("{status}{}", relay.log());
        assert!(
            !shown.contains("@ssword") && !shown.contains("%40ssword"),
            "{shown}"
        );
    }

    let setup = with_url(&anonymous, "");
    let relay = setup.start().await;
    relay.accept_many(20).await;
    relay.wait_for("/targets/bus/state", "holding").await;
    relay
        .reload(&setup.with(&format!(
            "[targets.bus]\nurl = '{}'\n{both}",
            broker.tls_url()
        )))
        .await;
    relay.drain().await;
    assert_eq!(broker.count("events").await, 20);

    if broker.kind != Kind::Nats {
        let proxy = tinyproxy().await;
        let more = format!(
            "{both}\nproxy = 'http://relay:proxy-password@{}'",
            proxy.address
        );
        let relay = with_url(&broker.tls_url(), &more).start().await;
        relay.accept_many(20).await;
        relay.drain().await;
        assert!(
            proxy
                .log()
                .contains(&format!("CONNECT {}", broker.tls_address))
        );
        assert_eq!(broker.count("events").await, 40);
    }
}

#[tokio::test]
#[ignore = "needs Redis and OpenSSL"]
async fn redis_creates_streams_and_its_refusals_keep_the_event() {
    let broker = Broker::start_with(
        Kind::Redis,
        &format!("unixsocket redis.sock\nuser writer on >{PASSWORD} ~* +xadd"),
    )
    .await;
    let socket = format!(
        "socket = '{}/redis.sock'\n{RETRY_SOON}",
        broker.server.dir().display()
    );
    let relay = to(&broker, "events", &socket)
        .without("targets.bus.create_stream")
        .start()
        .await;
    broker.redis::<()>(&["SET", "events", "text"]).await;
    relay.accept_many(1).await;
    error_containing(&relay, "That key is not a stream").await;
    broker
        .redis::<()>(&["CONFIG", "SET", "maxmemory", "1"])
        .await;
    broker.redis::<()>(&["DEL", "events"]).await;
    error_containing(&relay, "OOM").await;
    broker
        .redis::<()>(&["CONFIG", "SET", "maxmemory", "0"])
        .await;
    relay.drain().await;
    assert_eq!(broker.count("events").await, 1);

    // This user may not ask for the limits.
    broker.create("unasked").await;
    let writer = format!(
        "targets.bus.url = '{}'",
        broker.url().replace("relay", "writer")
    );
    assert_only_the_large_are_dead(
        &broker,
        "unasked",
        to(&broker, "unasked", "").with(&writer),
        3 << 20,
        "proto-max-bulk-len",
    )
    .await;

    broker.create("buffer").await;
    broker
        .redis::<()>(&[
            "CONFIG",
            "SET",
            "proto-max-bulk-len",
            "512mb",
            "client-query-buffer-limit",
            "2mb",
        ])
        .await;
    assert_only_the_large_are_dead(
        &broker,
        "buffer",
        to(&broker, "buffer", ""),
        3 << 20,
        "client-query-buffer-limit",
    )
    .await;
}

#[tokio::test]
#[ignore = "needs NATS and OpenSSL"]
async fn in_nats_only_a_stream_confirms_a_message() {
    let broker = Broker::start(Kind::Nats).await;
    let client = broker.nats().await;
    let _silent = client.subscribe("silent").await.unwrap();
    let mut answering = client.subscribe("answering").await.unwrap();
    client.flush().await.unwrap();

    let relay = to(&broker, "silent", "").start().await;
    relay.accept_many(1).await;
    error_containing(&relay, "no stream takes the subject \"silent\"").await;

    let relay = to(&broker, "answering", "").start().await;
    relay.accept_many(1).await;
    let reply = answering.next().await.unwrap().reply.unwrap();
    client
        .publish(reply, r#"{"ok": true}"#.into())
        .await
        .unwrap();
    error_containing(&relay, "a subscriber, and not a stream").await;

    // Two targets that feed one stream each store the event.
    broker.create("shared").await;
    let relay = to(&broker, "shared", &broker.target("second", "shared"))
        .start()
        .await;
    relay.accept_many(1).await;
    relay.drain().await;
    assert_eq!(broker.count("shared").await, 2);

    let config =
        json!({ "name": hex::encode("small"), "subjects": ["small"], "max_msg_size": 4096 });
    jetstream(&client, "CREATE", "small", config).await;
    assert_only_the_large_are_dead(
        &broker,
        "small",
        to(&broker, "small", ""),
        5000,
        "max_msg_size",
    )
    .await;

    assert_a_full_destination_keeps_events_pending(&broker, "maximum messages").await;
}

async fn assert_a_full_destination_keeps_events_pending(broker: &Broker, expected: &str) {
    broker.create_limited("full", Some(3)).await;
    let relay = to(broker, "full", "").start().await;
    relay.accept_many(10).await;
    error_containing(&relay, expected).await;
    let status = relay.wait_for("/targets/bus/delivered", 3).await;
    assert_eq!(status["targets"]["bus"]["pending"], 7);
}

#[tokio::test]
#[ignore = "needs NATS and OpenSSL"]
async fn nats_takes_an_nkey_and_names_a_forbidden_subject() {
    let key = nkeys::KeyPair::new_user();
    let user = format!(
        "{{ nkey: {}, permissions: {{ publish: [allowed] }} }}",
        key.public_key()
    );
    let broker = Broker::start_with(Kind::Nats, &user).await;
    broker.create("allowed").await;
    broker.create("Forbidden").await;
    let setup = to(
        &broker,
        "{{ hookhold.type }}",
        "credentials = 'file:relay.nk'",
    )
    .with(&format!(
        "targets.bus.url = 'nats://{}'",
        broker.server.address
    ));
    std::fs::write(setup.dir().join("relay.nk"), key.seed().unwrap()).unwrap();
    let relay = setup.start().await;
    send_together(
        &relay,
        &[event("Forbidden", json!({})), event("allowed", json!({}))],
    )
    .await;
    error_containing(&relay, "permissions violation for publish").await;
    relay.wait_for("/targets/bus/delivered", 1).await;
    assert_eq!(
        (
            broker.count("allowed").await,
            broker.count("Forbidden").await
        ),
        (1, 0)
    );
}

/// A JWT in the form that `nsc` writes.
fn nats_jwt(issuer: &nkeys::KeyPair, subject: &nkeys::KeyPair, claims: Value) -> String {
    use base64::prelude::*;
    let claims = json!({ "iat": 1, "iss": issuer.public_key(), "sub": subject.public_key(), "nats": claims });
    let parts = [json!({ "typ": "JWT", "alg": "ed25519-nkey" }), claims];
    let signed = parts
        .map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()))
        .join(".");
    format!(
        "{signed}.{}",
        BASE64_URL_SAFE_NO_PAD.encode(issuer.sign(signed.as_bytes()).unwrap())
    )
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn nats_takes_a_credentials_file() {
    use nkeys::KeyPair;
    let [operator, account, user] = [
        KeyPair::new_operator(),
        KeyPair::new_account(),
        KeyPair::new_user(),
    ];
    let limits = json!({ "subs": -1, "conn": -1, "payload": -1, "data": -1 });
    let server = crate::support::server::Server::reserve();
    server.write(
        "nats.conf",
        &format!(
            "listen: {}\noperator: {}\nresolver: MEMORY\nresolver_preload: {{ {}: {} }}",
            server.address,
            nats_jwt(
                &operator,
                &operator,
                json!({ "type": "operator", "version": 2 })
            ),
            account.public_key(),
            nats_jwt(
                &operator,
                &account,
                json!({ "type": "account", "version": 2, "limits": limits })
            ),
        ),
    );
    let server = server.run("nats-server", &["-c", "nats.conf"]).await;
    let setup = Setup::without_targets().with(&format!(
        "targets.bus = {{ kind = 'nats', url = 'nats://{}', subject = 'events', credentials = 'file:relay.creds' }}",
        server.address
    ));
    let file = format!(
        "-----BEGIN NATS USER JWT-----\n{}\n------END NATS USER JWT------\n\n\
         -----BEGIN USER NKEY SEED-----\n{}\n------END USER NKEY SEED------\n",
        nats_jwt(
            &account,
            &user,
            json!({ "type": "user", "version": 2, "subs": -1, "payload": -1, "data": -1 })
        ),
        user.seed().unwrap()
    );
    std::fs::write(setup.dir().join("relay.creds"), file).unwrap();
    let relay = setup.start().await;
    relay.accept_many(1).await;
    // Only a client that has logged in learns this.
    error_containing(&relay, "no stream takes").await;
}

/// A stream whose only server is away does not listen, exactly as one that is electing a leader.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs NATS"]
async fn a_nats_stream_without_a_leader_holds_the_target() {
    let servers = [(); 3].map(|()| Server::reserve());
    let ports = [(); 3].map(|()| reserve_port());
    let routes = ports
        .each_ref()
        .map(|(_, address)| format!("nats://{address}"))
        .join(", ");
    let mut cluster = Vec::new();
    for (index, (server, (_, address))) in servers.into_iter().zip(&ports).enumerate() {
        server.write("nats.conf", &format!(
            "server_name: n{index}\nserver_tags: [n{index}]\nlisten: {}\njetstream {{ store_dir: data }}\n\
             cluster {{ name: c, listen: {address}, routes: [{routes}] }}",
            server.address
        ));
        cluster.push(server.run("nats-server", &["-c", "nats.conf"]).await);
    }
    let url = format!("nats://{}", cluster[0].address);
    let options = async_nats::ConnectOptions::new().request_timeout(Some(Duration::from_secs(1)));
    let client = options.connect(&url).await.unwrap();
    let stream =
        json!({ "name": "S", "subjects": ["events"], "placement": { "tags": ["n2"] } }).to_string();
    until("the cluster has made the stream", async || {
        let reply = client
            .request("$JS.API.STREAM.CREATE.S", stream.clone().into())
            .await;
        reply.is_ok_and(|reply| {
            serde_json::from_slice::<Value>(&reply.payload).unwrap()["error"].is_null()
        })
    })
    .await;
    let setup = Setup::without_targets().with(&format!(
        "[targets.bus]\nkind = 'nats'\nurl = '{url}'\nsubject = 'events'\n{RETRY_SOON}"
    ));
    let relay = setup.start().await;

    cluster[2].kill();
    relay.accept_many(10).await;
    error_containing(&relay, "electing a leader").await;
    relay.wait_for("/targets/bus/state", "holding").await;
    cluster[2].start().await;
    relay.wait_for("/targets/bus/delivered", 10).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs RabbitMQ and OpenSSL"]
async fn rabbitmq_holds_events_for_a_missing_exchange_or_a_full_queue() {
    let broker = Broker::start_with(Kind::Amqp, "").await;
    broker.create("jobs").await;
    let setup = to(&broker, "jobs", "").with("targets.bus.exchange = 'absent'");
    let relay = setup.start().await;
    relay.accept_many(20).await;
    error_containing(&relay, "no exchange 'absent'").await;
    relay.wait_for("/targets/bus/state", "holding").await;

    // The default exchange routes by the queue's name, and a final slash means the default virtual host.
    let setup = setup
        .without("targets.bus.exchange")
        .with(&format!("targets.bus.url = '{}/'", broker.url()));
    relay.reload(&setup).await;
    relay.drain().await;
    assert_eq!(broker.count("jobs").await, 20);

    let relay = to(&broker, "jobs", "")
        .with(&format!("targets.bus.url = '{}/absent'", broker.url()))
        .start()
        .await;
    relay.accept_many(1).await;
    error_containing(&relay, "vhost absent not found").await;

    assert_a_full_destination_keeps_events_pending(&broker, "a queue is full").await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs RabbitMQ and OpenSSL"]
async fn a_rabbitmq_alarm_is_named() {
    let broker = Broker::start_with(Kind::Amqp, "disk_free_limit.absolute = 1000000GB").await;
    let relay = to(&broker, "jobs", "timeout = '2s'").start().await;
    relay.accept_many(5).await;
    error_containing(&relay, "short of memory or disk").await;
    assert_eq!(
        relay.api_get("status").await["targets"]["bus"]["pending"],
        5
    );
    relay.stop().await;
}

#[tokio::test]
async fn a_mistake_in_a_broker_target_is_named_without_the_password() {
    let redis = "kind = 'redis'\nstream = 'events'\nurl = ";
    let nats = "kind = 'nats'\nurl = 'nats://127.0.0.1'\n";
    let amqp = "kind = 'amqp'\nurl = 'amqp://127.0.0.1'\n";
    for (keys, expected) in [
        (
            format!("{redis}'http://:hunter22@127.0.0.1'"),
            "does not start with redis:// or rediss://",
        ),
        (
            format!("{redis}'redis://relay:1/hunter22@127.0.0.1'"),
            "percent-encode",
        ),
        (
            format!("{redis}'redis://:hunter22@127.0.0.1/events'"),
            "a database's number",
        ),
        (
            format!("{redis}'redis://127.0.0.1'\nca_file = 'ca.pem'"),
            "write rediss://",
        ),
        (
            format!("{redis}'redis://127.0.0.1'\nbatch = {{}}"),
            "`batch` does not apply",
        ),
        (
            format!("{redis}'redis://127.0.0.1'\nretry.give_up_on = [400]"),
            "no HTTP status",
        ),
        (
            "url = 'redis://:hunter22@127.0.0.1'".into(),
            "kind = \"redis\"",
        ),
        (
            "url = 'http://127.0.0.1'\nsubject = 'events'".into(),
            "kind = \"nats\"",
        ),
        (nats.into(), "has no `subject`"),
        (format!("{nats}subject = 'events.>'"), "wildcard"),
        (
            format!("{nats}subject = 'events. {{{{ hookhold.type }}}}'"),
            "no spaces",
        ),
        (
            format!("{nats}subject = '{{{{ hookhold.type }}}}.'"),
            "single dots",
        ),
        (
            format!("{nats}subject = '{{{{ hookhold.type | nothing }}}}'"),
            "no filter named `nothing`",
        ),
        (
            format!("{nats}subject = 'events'\nproxy = 'env'"),
            "only connect directly",
        ),
        (
            format!("{nats}subject = 'events'\ncredentials = 'hunter22'"),
            "file:relay.creds",
        ),
        (amqp.into(), "has no `routing_key`"),
        (
            format!("{amqp}exchange = '{{{{ hookhold.type }}}}'"),
            "a fixed name",
        ),
    ] {
        let checked = Setup::without_targets()
            .with(&format!("[targets.bus]\n{keys}"))
            .run(&["check"])
            .await;
        assert!(
            checked.code == 2
                && checked.stderr.contains(expected)
                && !checked.stderr.contains("hunter22"),
            "{keys}: {checked:?}"
        );
    }
}
