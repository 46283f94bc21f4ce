//! A body gives the same type and fields in every ordinary encoding, and its numbers are never changed.

use std::io::Write;

use flate2::Compression;
use flate2::write::{DeflateEncoder, GzEncoder, ZlibEncoder};
use serde_json::json;

use crate::support::senders::{FORM, JSON, Sender, Signed, setup_for};
use crate::support::{Receiver, Relay, Setup, eventually};

const BODY: &str = r#"{"type":"thing.done","ref":"main","who":{"name":"Zoë"}}"#;

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn request(relay: &Relay, content_type: &str, content_encoding: &str, body: Vec<u8>) -> Signed {
    let id = format!("e{}", fastrand::u64(..));
    let request = Sender::named("standard-webhooks")
        .sign(&id, relay.now(), body)
        .header("content-type", content_type);
    if content_encoding.is_empty() {
        request
    } else {
        request.header("content-encoding", content_encoding)
    }
}

async fn why_dead(relay: &Relay, request: &Signed) -> String {
    let id = request.accept(relay).await.json()["id"]
        .as_str()
        .unwrap()
        .to_owned();
    eventually("every delivery is dead", async || {
        let deliveries = relay.api_get(&format!("events/{id}")).await["deliveries"].clone();
        let all = deliveries.as_array().unwrap();
        assert!(!all.is_empty(), "{request:?} was skipped");
        all.iter()
            .all(|delivery| delivery["state"] == "dead")
            .then(|| deliveries.to_string())
    })
    .await
}

fn setup(app: &Receiver, keys: &str) -> Setup {
    setup_for(app, &["standard-webhooks"]).with(&format!("[targets.app]\n{keys}"))
}

#[tokio::test]
async fn every_ordinary_encoding_gives_the_same_type_and_fields() {
    let app = Receiver::start();
    let plain = Receiver::start();
    let keys = "events = ['thing.done']\nwhen = \"ref == 'main'\"\nbody = '[{{ who.name }}, {{ hookhold.body }}]'";
    let relay = setup(&app, keys)
        .with(&format!("targets.plain.url = '{}'", plain.url()))
        .start()
        .await;
    let wrapped = serde_urlencoded::to_string([("payload", BODY)]).unwrap();
    let part = |name: &str, value: &str| {
        format!("--b\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n{value}\r\n")
    };
    let multipart = "multipart/form-data; boundary=b";
    let mut zlib = ZlibEncoder::new(Vec::new(), Compression::fast());
    zlib.write_all(BODY.as_bytes()).unwrap();
    let mut raw_deflate = DeflateEncoder::new(Vec::new(), Compression::fast());
    raw_deflate.write_all(BODY.as_bytes()).unwrap();
    let cases: Vec<(&str, &str, Vec<u8>)> = vec![
        (JSON, "", BODY.into()),
        (
            "application/vnd.api+json; charset=utf8mb4",
            "identity",
            BODY.into(),
        ),
        ("text/plain", "", format!("\u{feff}{BODY}").into()),
        (FORM, "", BODY.into()),
        (FORM, "", wrapped.clone().into()),
        (
            "Application/X-WWW-Form-Urlencoded; charset=UTF-8",
            "gzip",
            gzip(wrapped.as_bytes()),
        ),
        (
            FORM,
            "",
            "type=thing.done&ref=main&who%5Bname%5D=Zo%C3%AB".into(),
        ),
        (
            "application/x-www-form-urlencoded; charset=windows-1252",
            "",
            "type=thing.done&ref=main&who[name]=Zo%EB".into(),
        ),
        (multipart, "", (part("payload", BODY) + "--b--\r\n").into()),
        (
            multipart,
            "",
            (part("type", "thing.done")
                + &part("ref", "main")
                + &part("who[name]", "Zoë")
                + "--b--\r\n")
                .into(),
        ),
        (JSON, "GZIP", gzip(BODY.as_bytes())),
        (JSON, "deflate", zlib.finish().unwrap()),
        (JSON, "deflate", raw_deflate.finish().unwrap()),
        (
            "application/json; charset=\"iso-8859-1\"",
            "",
            BODY.chars().map(|c| c as u8).collect(),
        ),
        (
            "application/json; charset=utf-16",
            "",
            format!("\u{feff}{BODY}")
                .encode_utf16()
                .flat_map(u16::to_le_bytes)
                .collect(),
        ),
        (
            "application/json; charset=utf-16be",
            "",
            BODY.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        ),
    ];
    let expected = json!([
        "Zoë",
        serde_json::from_str::<serde_json::Value>(BODY).unwrap()
    ]);
    for (index, (content_type, content_encoding, body)) in cases.into_iter().enumerate() {
        request(&relay, content_type, content_encoding, body.clone())
            .accept(&relay)
            .await;
        relay.drain().await;
        assert_eq!(
            app.delivered().get(index).map(|got| got.json()).as_ref(),
            Some(&expected),
            "case {index}"
        );
        let got = plain.delivered().remove(index);
        assert_eq!(
            (
                got.header("content-encoding").unwrap_or_default(),
                &got.body[..]
            ),
            (content_encoding, &body[..])
        );
    }
}

#[tokio::test]
async fn a_body_that_cannot_be_read_is_kept_as_a_dead_delivery_that_names_its_encoding() {
    for keys in [
        "when = \"ref == 'main'\"",
        "when = 'ref is defined'",
        "events = ['thing.done']",
        "body = '[{{ ref }}]'",
        "order_by = 'ref'",
    ] {
        let relay = setup(&Receiver::start(), keys).start().await;
        let cases: [(&str, &str, Vec<u8>, &str); 5] = [
            (JSON, "br", vec![0x1b, 2, 3], "\\\"br\\\""),
            (JSON, "gzip", BODY.into(), "not valid gzip"),
            (
                JSON,
                "gzip",
                gzip(&[b' '; 1 << 20]).repeat(100),
                "over 32 MiB",
            ),
            (
                "application/json; charset=ebcdic",
                "",
                vec![0xc0, 0xd0],
                "ebcdic",
            ),
            (
                "multipart/form-data; boundary=b",
                "",
                "--b\r\ncut".into(),
                "multipart/form-data",
            ),
        ];
        for (content_type, content_encoding, body, expected) in cases {
            let why = why_dead(
                &relay,
                &request(&relay, content_type, content_encoding, body),
            )
            .await;
            assert!(why.contains(expected), "{keys}: {why}");
        }
    }
}

#[tokio::test]
async fn an_event_that_cannot_be_read_stays_dead_when_replayed_and_is_sent_when_forced() {
    for keys in ["events = ['thing.done']", "order_by = 'ref'"] {
        let app = Receiver::start();
        let relay = setup(&app, keys).start().await;
        let unreadable = request(&relay, JSON, "br", vec![0x1b, 2, 3]);
        why_dead(&relay, &unreadable).await;
        relay.api_post("replay", json!({ "state": "dead" })).await;
        assert!(why_dead(&relay, &unreadable).await.contains("br"), "{keys}");
        relay
            .api_post("replay", json!({ "state": "dead", "to": "app" }))
            .await;
        assert_eq!(app.wait_for_delivered(1).await[0].body, unreadable.body);
    }
}

#[tokio::test]
async fn a_body_without_fields_is_an_error_to_read_fields_of_and_is_whole_in_hookhold_body() {
    let app = Receiver::start();
    let whole = setup(&app, "body = '{{ hookhold.body }}'\norder_by = 'ref'")
        .start()
        .await;
    let by_field = setup(&app, "when = \"ref == 'main'\"").start().await;
    let cases = [
        (
            "application/xml",
            "<ref>main</ref>",
            json!("<ref>main</ref>"),
            "application/xml",
        ),
        (JSON, "", json!(""), "cannot be read as JSON"),
        (JSON, "[1, 2]", json!([1, 2]), "not an object"),
        (
            "application/x-ndjson",
            "{\"a\":1}\n{\"a\":2}\n",
            json!([{ "a": 1 }, { "a": 2 }]),
            "not an object",
        ),
    ];
    for (index, (content_type, body, parsed, problem)) in cases.into_iter().enumerate() {
        request(&whole, content_type, "", body.into())
            .accept(&whole)
            .await;
        assert_eq!(
            app.wait_for_delivered(index + 1).await[index].json(),
            parsed
        );
        let why = why_dead(
            &by_field,
            &request(&by_field, content_type, "", body.into()),
        )
        .await;
        assert!(why.contains(problem), "{why}");
    }
}

#[tokio::test]
async fn numbers_come_out_as_they_went_in_and_can_still_be_computed_with() {
    let app = Receiver::start();
    let template = r#"[{{ all }},[{% for n in all %}{{ n }},{% endfor %}0],{{ o | tojson }},{{ o.a }},{{ o.b }},{{ lon }},{{ "at " ~ lon }},{{ o.a * 2 }}]"#;
    let relay = setup(
        &app,
        &format!("when = 'lon > 94.9 and o.a == 1.1 and all[5] > 10'\nbody = '{template}'"),
    )
    .start()
    .await;
    let numbers = "94.95886283158103,1.0,1.10,1e3,1E+3,123456789012345678901234567890,-0,-0.0,0.1,0.10000000000000000000001,\
                   1e999,5e-324,18446744073709551616,-9223372036854775809,1234567890123456789012345678901234567890123456789,7";
    let body = format!(
        r#"{{"lon": 94.95886283158103, "all": [{numbers}], "o": {{"a": 1.10, "b": 1.1, "c": "2.50"}}}}"#
    );
    request(&relay, JSON, "", body.into()).accept(&relay).await;
    let expected = format!(
        r#"[[{numbers}],[{numbers},0],{{"a":1.10,"b":1.1,"c":"2.50"}},1.10,1.1,94.95886283158103,"at 94.95886283158103",2.2]"#
    );
    assert_eq!(
        str::from_utf8(&app.wait_for_delivered(1).await[0].body),
        Ok(&*expected)
    );
}

#[tokio::test]
async fn a_body_is_read_in_the_charset_that_it_declares() {
    let app = Receiver::start();
    let relay = setup_for(&app, &["omnara"])
        .with("targets.app.body = '{{ data.text }}'")
        .start()
        .await;
    // In the first two, a byte of the text is a quote or a backslash in ASCII.
    for (index, (charset, text)) in [
        ("iso-2022-jp", "あい"),
        ("shift_jis", "表示"),
        ("windows-1252", "Ã©"),
    ]
    .into_iter()
    .enumerate()
    {
        let json = json!({ "event": "note", "data": { "text": text } }).to_string();
        let body = encoding_rs::Encoding::for_label(charset.as_bytes())
            .unwrap()
            .encode(&json)
            .0;
        Sender::named("omnara")
            .sign(charset, relay.now(), body.into_owned())
            .header("content-type", &format!("{JSON}; charset={charset}"))
            .accept(&relay)
            .await;
        assert_eq!(app.wait_for_delivered(index + 1).await[index].json(), text);
    }
}

#[tokio::test]
async fn invalid_json_is_reported_with_its_cause_and_position() {
    let body = "{\"event\": \"note\",\n\"data\": {},}";
    let relay = setup_for(&Receiver::start(), &["omnara"]).start().await;
    let refused = Sender::named("omnara")
        .sign("e1", relay.now(), body)
        .post(&relay)
        .await;
    assert!(
        refused.status == 400 && refused.text().contains("line 2 column 12"),
        "{refused:?}"
    );

    let relay = setup(&Receiver::start(), "events = ['note']").start().await;
    let why = why_dead(&relay, &request(&relay, JSON, "", body.into())).await;
    assert!(why.contains("line 2 column 12"), "{why}");
}

#[tokio::test]
async fn an_ao_target_gets_the_decoded_body_or_a_dead_delivery() {
    let ao = crate::support::ao::Ao::start();
    let relay = ao
        .setup()
        .with("sources.omnara.kind = 'standard-webhooks'")
        .start()
        .await;
    let post = async |encoding, body| {
        let webhook = crate::support::Webhook::new(body);
        let mut request = webhook.request(relay.now());
        request
            .headers_mut()
            .insert("content-encoding", http::HeaderValue::from_static(encoding));
        assert_eq!(
            crate::support::http::send(relay.ingest, request)
                .await
                .status,
            200
        );
    };
    post("br", vec![0x1b, 2, 3]).await;
    post("gzip", gzip(BODY.as_bytes())).await;
    relay.drain().await;
    let records: Vec<_> = ao.events().into_values().collect();
    assert!(
        records.len() == 1 && records[0]["payload"]["who"]["name"] == "Zoë",
        "{records:?}"
    );
    assert_eq!(relay.api_get("status").await["targets"]["ao"]["dead"], 1);
}

#[tokio::test]
async fn a_compressed_omnara_event_keeps_its_timeline_position_and_another_encoding_is_named() {
    let relay = setup_for(&Receiver::start(), &["omnara"]).start().await;
    let body = gzip(crate::support::timeline_event("agent_input", "agt_1", 3).as_bytes());
    let request = Sender::named("omnara").sign("e1", relay.now(), body);
    let id = request
        .clone()
        .header("content-encoding", "gzip")
        .accept(&relay)
        .await
        .json()["id"]
        .as_str()
        .unwrap()
        .to_owned();
    assert_eq!(relay.api_get(&format!("events/{id}")).await["sequence"], 3);
    let refused = request
        .header("content-encoding", "zstd")
        .post(&relay)
        .await;
    assert!(
        refused.status == 400 && refused.text().contains("zstd"),
        "{refused:?}"
    );
}
