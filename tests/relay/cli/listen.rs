//! `hookhold listen --forward`, which brings copies of a relay's events to a local app.

use std::net::SocketAddr;
use std::process::Command;

use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use crate::support::listener::Listener;
use crate::support::port::reserve_port;
use crate::support::senders::{SENDERS, SHARED_SECRET, Signed, mac, setup_for};
use crate::support::sse::Stream;
use crate::support::*;

on_both_stores!(
    two_listeners_get_signed_copies_and_change_nothing_on_the_relay,
    a_listener_misses_nothing_while_the_relay_and_the_app_restart,
);

const TOKENS: &str = "admin.token = 'token-of-admin'
    admin.tokens.dev = { token = 'token-of-dev', role = 'read' }";

fn listen(relay: &Relay, app: &Receiver, more: &[&str]) -> Command {
    let mut command = relay.command(&[&["listen", "--forward", &app.url()], more].concat());
    command.env("HOOKHOLD_ADMIN_TOKEN", "token-of-dev");
    command
}

fn event_ids(requests: &[Received]) -> Vec<&str> {
    requests
        .iter()
        .map(|request| request.header("hookhold-event-id").unwrap())
        .collect::<Vec<_>>()
}

async fn two_listeners_get_signed_copies_and_change_nothing_on_the_relay(store: Store) {
    let [production, first, second] = [(); 3].map(|()| Receiver::start());
    second.reply(|_| Reply::from(500).body("a bug\u{1b}[2J"));
    let relay = Setup::to(&production).with(TOKENS).on(&store).start().await;
    let earlier = relay.accept(&Webhook::unique()).await;
    let of_first = Listener::start(&mut listen(&relay, &first, &[])).await;
    let flags = ["--since", "1h", "--type", "model_output", "--json"];
    let of_second = Listener::start(&mut listen(&relay, &second, &flags)).await;

    // This body is too large to be in the stream.
    let large = json!({ "event": "large", "data": { "text": "é".repeat(100_000) } });
    let webhooks = [Webhook::new(large.to_string()), Webhook::unique()];
    let ids = [
        relay.accept(&webhooks[0]).await,
        relay.accept(&webhooks[1]).await,
    ];

    let copies = first.wait_for_requests(2).await;
    assert_eq!(event_ids(&copies), ids);
    for (copy, webhook) in copies.iter().zip(&webhooks) {
        assert!(copy.verifies(&of_first.secret()) && !copy.verifies(SECRET));
        assert_eq!((copy.id(), &copy.body), (&*webhook.id, &webhook.body));
        assert_eq!(copy.header("content-type"), Some("application/json"));
    }
    let line = &of_first.lines(2).await[1];
    for part in [" 200 ", " ms ", &ids[1], "omnara", "model_output"] {
        assert!(line.contains(part), "{line}");
    }

    let line = &of_second.lines(2).await[0];
    assert!(!line.contains('\u{1b}'));
    let line: Value = line.parse().unwrap();
    assert_eq!(
        (&line["id"], &line["status"]),
        (&json!(earlier), &json!(500))
    );
    assert_eq!(event_ids(&second.requests()), [&earlier, &ids[1]]);

    relay.drain().await;
    assert_eq!(production.requests().len(), 3);
    let event = relay.api_get(&format!("events/{}", ids[1])).await;
    assert_eq!(event["deliveries"].as_array().unwrap().len(), 1);
    assert_eq!(event["deliveries"][0]["attempt_count"], 1);
}

async fn a_listener_misses_nothing_while_the_relay_and_the_app_restart(store: Store) {
    let (_reserved, admin) = reserve_port();
    let elsewhere = Setup::without_targets().with(TOKENS).on(&store);
    let setup = elsewhere.clone().with(&format!("admin.listen = '{admin}'"));
    let mut app = Receiver::start();
    let mut relay = setup.start().await;
    let listener = Listener::start(&mut listen(&relay, &app, &[])).await;

    // The first restart comes before the listener has seen any event.
    let mut ids = Vec::new();
    for _ in 0..2 {
        drop(relay);
        let unreachable = elsewhere.start().await;
        ids.push(unreachable.accept(&Webhook::unique()).await);
        unreachable.stop().await;
        relay = setup.start().await;
        ids.push(relay.accept(&Webhook::unique()).await);
        listener.lines(ids.len()).await;
    }

    app.stop().await;
    for _ in 0..3 {
        ids.push(relay.accept(&Webhook::unique()).await);
    }
    listener.wait_for_message("Waiting for the app").await;
    relay.stop().await;
    let relay = setup.start().await;
    ids.push(relay.accept(&Webhook::unique()).await);
    app.listen();
    assert_eq!(event_ids(&app.wait_for_requests(ids.len()).await), ids);
}

/// A proxy whose open connections fall silent at each signal, and stay open, as they do when a laptop sleeps.
async fn proxy_that_falls_silent(server: SocketAddr) -> (SocketAddr, watch::Sender<()>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let silence = watch::Sender::new(());
    let signals = silence.clone();
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            let mut silenced = signals.subscribe();
            tokio::spawn(async move {
                let mut server = TcpStream::connect(server).await.unwrap();
                tokio::select! {
                    biased;
                    _ = silenced.changed() => std::future::pending().await,
                    _ = tokio::io::copy_bidirectional(&mut client, &mut server) => {}
                }
            });
        }
    });
    (address, silence)
}

#[tokio::test]
async fn a_connection_that_falls_silent_is_replaced() {
    let app = Receiver::start();
    let relay = Setup::without_targets().with(TOKENS).start().await;
    let (proxy, silence) = proxy_that_falls_silent(relay.admin).await;
    let listener =
        Listener::start(&mut listen(&relay, &app, &["--admin", &proxy.to_string()])).await;
    let before = relay.accept(&Webhook::unique()).await;
    listener.lines(1).await;
    silence.send_replace(());
    let during = relay.accept(&Webhook::unique()).await;
    assert_eq!(event_ids(&app.wait_for_requests(2).await), [before, during]);
    assert!(listener.messages().contains("nothing has arrived"));
}

#[tokio::test]
async fn each_app_gets_what_its_sender_would_send_with_the_local_secret() {
    let app = Receiver::start();
    let setup = setup_for(&Receiver::stopped(), &SENDERS.map(|sender| sender.kind));
    let relay = setup.with(TOKENS).start().await;
    let listener = Listener::start(&mut listen(&relay, &app, &[])).await;
    let token = [("authorization", "Bearer token-of-dev")];
    let mut stream = Stream::open(relay.admin, "content=copies", &token).await;

    for (index, sender) in SENDERS.into_iter().enumerate() {
        let kind = sender.kind;
        let sent = sender.event("e1", relay.now());
        sent.accept(&relay).await;
        let got = &app.wait_for_requests(index + 1).await[index];
        let streamed = stream.next().await.unwrap().to_string();
        assert_eq!(got.body, sent.body, "{kind}");
        if sender.secret() == SHARED_SECRET {
            assert!(
                sender.would_send(got, &listener.secret(), "e1", &app.url(), relay.now()),
                "{kind}: {got:?}"
            );
            let production_signature = &sent.headers[0].1;
            assert!(!streamed.contains(production_signature), "{streamed}");
            assert!(!streamed.contains(&SHARED_SECRET["whsec_".len()..]));
        } else {
            let is_original = |(name, value): &(&str, String)| got.header(name) == Some(value);
            assert!(sent.headers[..2].iter().all(is_original), "{kind}: {got:?}");
        }
    }
}

#[tokio::test]
async fn a_custom_scheme_and_a_token_use_the_given_secret_and_an_unverified_event_stays_unsigned() {
    let app = Receiver::start();
    let sources = "
        sources.omnara.allow_unsigned = true
        sources.header = { kind = 'token', secrets = ['production'] }
        sources.query = { kind = 'token', secrets = ['production'], token_query = 'key' }
        [sources.billing]
        kind = 'hmac'
        secrets = ['production']
        signature = { header = 'billing-signature', prefix = 'h1=', hash = 'sha512' }
        timestamp = { header = 'billing-signature', prefix = 'ts=' }
        signed = '{id}:{timestamp}:{body}'
        id = 'body.event_id'";
    let relay = Setup::without_targets()
        .with(TOKENS)
        .with(sources)
        .start()
        .await;
    let given = "bG9jYWw=";
    let listener = Listener::start(&mut listen(&relay, &app, &["--secret", given])).await;
    assert!(!listener.messages().contains(given));

    let body = r#"{"event_id": "e1"}"#;
    let signature = |secret: &str, time: &str| {
        let signed = format!("e1:{time}:{body}");
        hex::encode(mac(
            ring::hmac::HMAC_SHA512,
            secret.as_bytes(),
            &[signed.as_bytes()],
        ))
    };
    let time = relay.now().to_string();
    let header = format!("ts={time},h1={}", signature("production", &time));
    for request in [
        Signed::new("/webhooks/billing", &[("billing-signature", &header)], body),
        Signed::new(
            "/webhooks/header",
            &[("authorization", "Bearer production")],
            body,
        ),
        Signed::new("/webhooks/query", &[], body).query("key=production&page=2"),
    ] {
        request.accept(&relay).await;
    }
    relay.accept(&Webhook::unique().unsigned()).await;

    let got = app.wait_for_requests(4).await;
    let header = got[0].header("billing-signature").unwrap();
    let (time, digest) = header
        .strip_prefix("ts=")
        .unwrap()
        .split_once(",h1=")
        .unwrap();
    assert_eq!(digest, signature(given, time));
    assert_eq!(got[1].header("authorization"), Some("Bearer bG9jYWw="));
    assert_eq!(got[2].uri, "/hook?page=2&key=bG9jYWw%3D");
    assert_eq!(got[3].header("hookhold-unverified"), Some("true"));
    assert_eq!(got[3].header("webhook-signature"), None);
}

#[tokio::test]
async fn the_generated_secret_is_kept_for_the_next_run() {
    use std::os::unix::fs::PermissionsExt;

    let app = Receiver::start();
    let relay = Setup::without_targets().with(TOKENS).start().await;
    let home = tempfile::tempdir().unwrap();
    let start = async || Listener::start(listen(&relay, &app, &[]).env("HOME", home.path())).await;
    let printed = start().await.secret();
    assert_eq!(start().await.secret(), printed);
    let file = home.path().join(".config/hookhold/local.secret");
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    // Some senders use the whole text as the key, so an app that reads the file needs the prefix too.
    assert_eq!(std::fs::read_to_string(&file).unwrap().trim(), printed);

    for (saved, message) in [("my-own\r\n", ":\n  my-own\n"), ("\n", "is empty")] {
        std::fs::write(&file, saved).unwrap();
        let messages = start().await.messages();
        assert!(messages.contains(message), "{messages}");
    }
}

#[tokio::test]
async fn a_gateway_error_is_retried_and_a_revoked_token_ends_the_listener() {
    let app = Receiver::start();
    let mut statuses = [502, 503].into_iter();
    app.reply(move |_| statuses.next().unwrap_or(200));
    let setup = Setup::without_targets().with(TOKENS);
    let relay = setup.start().await;
    let mut listener = Listener::start(&mut listen(&relay, &app, &[])).await;
    relay.accept(&Webhook::unique()).await;
    assert!(listener.lines(1).await[0].contains(" 200 "));
    assert_eq!(app.requests().len(), 3);

    relay.reload(&setup.without("admin.tokens.dev")).await;
    assert_eq!(listener.exit_code().await, Some(1));
    assert!(listener.messages().contains("HOOKHOLD_ADMIN_TOKEN"));
}

#[tokio::test]
async fn a_mistake_in_the_command_is_reported_at_once() {
    let app = Receiver::stopped();
    let relay = Setup::without_targets().with(TOKENS).start().await;
    for (flags, code, remedy) in [
        (["--source", "omnarra"], 1, "the relay knows [\"omnara\"]"),
        (["--secret", " "], 2, "--secret is empty"),
        (["--secret", "env:UNSET"], 2, "export it"),
        (
            ["--admin", &app.address.to_string()],
            1,
            "no relay is running",
        ),
        (
            ["--admin", &relay.ingest.to_string()],
            1,
            "listener for webhooks",
        ),
    ] {
        let output = run(&mut listen(&relay, &app, &flags)).await;
        assert!(
            output.code == code && output.stderr.contains(remedy),
            "{output:?}"
        );
    }
    let output = relay.cli(&["listen", "--forward", "localhost:3000"]).await;
    assert!(
        output.code == 2 && output.stderr.contains("http://"),
        "{output:?}"
    );
}
