//! What is accepted, what is refused, and what reaches the target.

use bytes::Bytes;
use futures_util::future::join_all;
use http::Request;
use http_body_util::Full;
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::http::{HttpResponse, get, send};
use crate::support::{
    Receiver, SECRET, Setup, Store, Webhook, now, on_both_stores, timeline_event, tool_call_update,
};

const OTHER_SECRET: &str = "whsec_YW5vdGhlciBzZWNyZXQgZm9yIHRoZSB0ZXN0cw==";

on_both_stores!(
    whatever_valid_json_holds_is_accepted_and_forwarded_byte_for_byte,
    unsigned_events_go_unsigned_and_only_to_targets_that_ask
);

#[tokio::test]
async fn what_the_reference_library_signs_is_relayed_and_verifies_with_it() {
    let app = Receiver::start();
    let relay = Setup::to(&app).start().await;
    let webhook = Webhook::unique().unsigned();
    let timestamp = now() - 200;
    let signature = standardwebhooks::Webhook::new(SECRET)
        .unwrap()
        .sign(&webhook.id, timestamp, &webhook.body)
        .unwrap();
    let mut request = webhook.request(timestamp);
    for (name, value) in [
        ("webhook-signature", &*signature),
        ("authorization", "Basic eDp5"),
        ("cookie", "a=b"),
        ("hookhold-late", "true"),
    ] {
        request.headers_mut().insert(name, value.parse().unwrap());
    }
    let ack = send(relay.ingest, request).await;
    assert_eq!((ack.status, &ack.json()["duplicate"]), (200, &json!(false)));

    let got = app.wait_for_delivered(1).await.remove(0);
    assert!(got.verifies(SECRET));
    assert_eq!(
        (&got.body, got.id(), got.header("content-type")),
        (&webhook.body, &*webhook.id, Some("application/json"))
    );
    assert!(
        got.header("webhook-timestamp")
            .unwrap()
            .parse::<i64>()
            .unwrap()
            >= timestamp + 200
    );
    assert_eq!(got.header("hookhold-event-id"), ack.json()["id"].as_str());
    assert_eq!(
        (
            got.header("hookhold-source"),
            got.header("hookhold-attempt")
        ),
        (Some("omnara"), Some("1"))
    );
    assert!(
        got.header("hookhold-received-at")
            .unwrap()
            .parse::<jiff::Timestamp>()
            .unwrap()
            .as_second()
            >= timestamp + 200
    );
    for absent in [
        "authorization",
        "cookie",
        "hookhold-late",
        "hookhold-replay",
        "hookhold-unverified",
        "hookhold-backfilled",
    ] {
        assert_eq!(got.header(absent), None, "{absent}");
    }
}

async fn whatever_valid_json_holds_is_accepted_and_forwarded_byte_for_byte(store: Store) {
    let app = Receiver::start();
    let relay = Setup::to(&app).on(&store).start().await;
    let odd_data = [
        r#"{ "u": "a\/b",  "n": 1.0, "big": 12345678901234567890 }"#.to_owned(),
        r#"{"n":1e999,"half":"\ud83d","\udc00":1,"nul":"\u0000","k":1,"k":2}"#.into(),
        format!(r#"{{"deep":{}{}}}"#, "[".repeat(100_000), "]".repeat(100_000)),
        r#"{"agent_id":7,"sequence":"one","tool_call_id":[],"state":null,"interaction_update":"x"}"#.into(),
        r#"{"agent_id":"a\u0000","sequence":99999999999999999999999,"tool_call_id":"\ud800","state":"ready"}"#.into(),
        r#"{"agent_id":"a","sequence":-1,"tool_call_id":"t","state":"a_state_of_next_year"}"#.into(),
        "{}".into(),
    ];
    let types = [
        "model_output",
        "tool_call_update",
        r"of_next_year\u0000\ud800",
        "",
    ];
    let odd = types.iter().flat_map(|kind| {
        odd_data
            .iter()
            .map(move |data| format!("\n{{\"data\": {data}, \"v\": 2, \"event\": \"{kind}\"}}\r\n"))
    });
    let usual = [
        "agent_input",
        "model_output",
        "tool_result",
        "context_checkpoint",
    ]
    .map(|kind| timeline_event(kind, "agt_1", 3));
    let webhooks: Vec<_> = odd
        .chain(usual)
        .chain([tool_call_update("tcl_1", "ready")])
        .map(Webhook::new)
        .collect();
    relay.accept_all(&webhooks).await;
    relay.drain().await;

    let taken = app.delivered();
    assert_eq!(taken.len(), webhooks.len());
    for webhook in webhooks {
        assert!(
            taken.iter().any(|got| got.id() == webhook.id
                && got.body == webhook.body
                && got.verifies(SECRET))
        );
    }
}

#[tokio::test]
async fn an_emoji_split_over_chunks_arrives_whole_with_a_correct_length() {
    let app = Receiver::start();
    let relay = Setup::to(&app).start().await;
    let webhook = Webhook::new(r#"{"event":"agent_input","data":{"text":"🦀"}}"#);
    let (first, second) = webhook.body.split_at(webhook.body.len() - 5);
    let head = webhook
        .request(now())
        .headers()
        .iter()
        .map(|(name, value)| format!("{name}: {}\r\n", value.to_str().unwrap()))
        .collect::<String>();

    let mut stream = TcpStream::connect(relay.ingest).await.unwrap();
    let head = format!(
        "POST /webhooks/omnara?tenant=1 HTTP/1.1\r\nhost: x\r\nconnection: close\r\ntransfer-encoding: chunked\r\n{head}\r\n"
    );
    stream.write_all(head.as_bytes()).await.unwrap();
    for chunk in [first, second, b""] {
        stream
            .write_all(&[format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat())
            .await
            .unwrap();
    }
    let mut answer = String::new();
    stream.read_to_string(&mut answer).await.unwrap();
    assert!(answer.starts_with("HTTP/1.1 200"), "{answer}");

    let got = app.wait_for_delivered(1).await.remove(0);
    assert_eq!(
        (&got.body, got.header("content-length")),
        (&webhook.body, Some(&*webhook.body.len().to_string()))
    );
}

#[tokio::test]
async fn one_http2_connection_carries_as_many_requests_as_omnara_keeps_in_flight() {
    let app = Receiver::start();
    let relay = Setup::to(&app).start().await;
    let stream = TokioIo::new(TcpStream::connect(relay.ingest).await.unwrap());
    let (sender, driver) = hyper::client::conn::http2::handshake(TokioExecutor::new(), stream)
        .await
        .unwrap();
    tokio::spawn(driver);
    let answers = join_all((0..128).map(async |_| {
        let mut request = Webhook::unique().request(now()).map(Full::new);
        *request.uri_mut() = "http://relay/webhooks/omnara".parse().unwrap();
        HttpResponse::read(sender.clone().send_request(request).await.unwrap())
            .await
            .unwrap()
            .status
    }));
    assert_eq!(answers.await, [200; 128]);
    app.wait_for_delivered(128).await;
}

#[tokio::test]
async fn a_valid_signature_is_accepted_at_any_position_and_under_any_secret() {
    let relay = Setup::without_targets()
        .with(&format!(
            "sources.omnara.secrets = ['{OTHER_SECRET}', '{SECRET}']"
        ))
        .start()
        .await;
    let wrong = format!("v1,{}=", "A".repeat(43));
    for secret in [SECRET, OTHER_SECRET] {
        for (list, status) in [
            ("GOOD WRONG", 200),
            ("WRONG GOOD", 200),
            ("v2,x nocomma GOOD", 200),
            ("WRONG v2,x nocomma v1, v1,!", 401),
            ("", 401),
        ] {
            let mut request = Webhook::unique().secret(secret).request(now());
            let good = request.headers()["webhook-signature"].to_str().unwrap();
            let list = list.replace("WRONG", &wrong).replace("GOOD", good);
            request
                .headers_mut()
                .insert("webhook-signature", list.parse().unwrap());
            assert_eq!(send(relay.ingest, request).await.status, status, "{list}");
        }
    }
}

#[tokio::test]
async fn each_refusal_has_its_code_and_stores_nothing() {
    let relay = Setup::without_targets()
        .with("ingest.max_body = '1KiB'")
        .start()
        .await;
    let at = |offset: i64| Webhook {
        timestamp: Some(now() + offset),
        ..Webhook::unique()
    };
    let mut cases = vec![
        (Webhook::unique().unsigned(), 401, "missing_signature"),
        (Webhook::unique().secret(OTHER_SECRET), 401, "bad_signature"),
        (at(-400), 401, "expired_timestamp"),
        (at(400), 401, "expired_timestamp"),
        (
            Webhook {
                timestamp: Some(i64::MIN),
                ..Webhook::unique()
            },
            401,
            "expired_timestamp",
        ),
        (Webhook::unique().to("other"), 404, "not_found"),
        (Webhook::new(vec![b' '; 1025]), 413, "payload_too_large"),
    ];
    let malformed = [
        "",
        "[]",
        r#"["a",{}]"#,
        r#"{"event":1,"data":{}}"#,
        r#"{"event":"a","data":[]}"#,
        r#"{"event":"a"}"#,
        r#"{"event":"a","data":{}} x"#,
    ];
    cases.extend(malformed.map(|body| (Webhook::new(body), 400, "invalid_payload")));
    for (webhook, status, code) in cases {
        let answer = relay.post(&webhook).await;
        assert_eq!(
            answer.status_and_code(),
            (status, code.into()),
            "{webhook:?}"
        );
        assert!(answer.json()["error"]["message"].is_string());
    }
    assert_eq!(
        get(relay.ingest, "/webhooks/omnara")
            .await
            .status_and_code(),
        (405, "method_not_allowed".into())
    );
    assert_eq!(relay.api_get("events").await["data"], json!([]));
    relay.accept(&at(-200)).await;
    relay.accept(&at(200)).await;
}

async fn unsigned_events_go_unsigned_and_only_to_targets_that_ask(store: Store) {
    let app = Receiver::start();
    let lax = Receiver::start();
    let config = format!(
        "sources.omnara.allow_unsigned = true\ntargets.lax = {{ url = '{}', accept_unverified = true }}",
        lax.url()
    );
    let relay = Setup::to(&app).with(&config).on(&store).start().await;
    assert_eq!(
        relay
            .post(&Webhook::unique().secret(OTHER_SECRET))
            .await
            .status,
        401
    );

    // The forgery comes first, under the id and at the position of the real event.
    let real = Webhook::unique();
    relay.accept(&real.clone().unsigned()).await;
    relay.accept(&real).await;
    let nameless = Request::post("/webhooks/omnara")
        .body(Bytes::from(tool_call_update("tcl_1", "ready")))
        .unwrap();
    assert_eq!(
        send(relay.ingest, nameless.clone()).await.json()["duplicate"],
        false
    );
    assert_eq!(send(relay.ingest, nameless).await.json()["duplicate"], true);
    relay.drain().await;

    assert!(
        matches!(&app.delivered()[..], [only] if only.verifies(SECRET) && only.header("hookhold-unverified").is_none())
    );
    let unverified: Vec<_> = lax
        .delivered()
        .into_iter()
        .filter(|got| got.header("hookhold-unverified") == Some("true"))
        .collect();
    assert_eq!((lax.delivered().len(), unverified.len()), (3, 2));
    assert!(
        unverified
            .iter()
            .all(|got| got.header("webhook-signature").is_none() && !got.id().is_empty())
    );
}

#[tokio::test]
async fn logs_hold_no_secret_no_body_and_by_default_no_line_for_each_event() {
    for (flags, fewest, most) in [
        (&["serve"][..], 1, 20),
        (
            &["serve", "--log-format", "json", "--log-level", "debug"],
            100,
            usize::MAX,
        ),
    ] {
        let app = Receiver::start();
        app.reply(|got| {
            crate::support::Reply::from(if got.header("hookhold-attempt") == Some("1") {
                500
            } else {
                200
            })
            .body(got.json())
        });
        let setup = Setup::to(&app).with(
            "targets.app = { retry.first_delay = '1ms', headers.authorization = 'Bearer sesame-9000' }",
        );
        setup.write();
        let relay = setup
            .start_as(&mut crate::support::hookhold(setup.dir(), flags))
            .await;
        relay.accept_many(50).await;
        join_all((0..50).map(async |_| relay.post(&Webhook::unique().secret(OTHER_SECRET)).await))
            .await;
        relay.drain().await;
        assert_eq!(
            relay
                .metric("hookhold_events_accepted_total{source=\"omnara\"}")
                .await,
            Some(50.0)
        );

        let log = relay.stop().await;
        assert!((fewest..most).contains(&log.lines().count()), "{log}");
        assert!(
            ![SECRET, "sesame", "step 1 of"]
                .iter()
                .any(|private| log.contains(private)),
            "{log}"
        );
        assert!(
            flags.len() == 1
                || log
                    .lines()
                    .all(|line| serde_json::from_str::<serde_json::Value>(line).is_ok()),
            "{log}"
        );
    }
}
