//! The edit and rerun loop: `send --event`, `show --save`, and fixtures.

use std::io::Write;
use std::path::Path;

use serde_json::Value;

use crate::support::senders::{SENDERS, SHARED_SECRET, Sender, Signed, setup_for};
use crate::support::*;

on_both_stores!(a_stored_event_is_edited_signed_locally_and_sent_without_any_change_to_the_relay);

const LOCAL: &str = "whsec_dGhlIHNlY3JldCBvbiB0aGUgbGFwdG9w";
const TOKENS: &str = "admin.tokens.dev = { token = 'token-of-dev', role = 'read' }";

/// Runs a command in a directory that has no config, with a read token and this editor.
async fn on_laptop(relay: &Relay, dir: &Path, editor: &str, args: &[&str]) -> CommandOutput {
    let mut command = relay.command(args);
    command
        .current_dir(dir)
        .env("HOOKHOLD_ADMIN_TOKEN", "token-of-dev");
    run(command
        .env("PATH", std::env::var("PATH").unwrap())
        .env("EDITOR", editor))
    .await
}

async fn a_stored_event_is_edited_signed_locally_and_sent_without_any_change_to_the_relay(
    store: Store,
) {
    let app = Receiver::start();
    let laptop = tempfile::tempdir().unwrap();
    let setup = Setup::without_targets()
        .with(TOKENS)
        .with("admin.token = 'token-of-admin'");
    let relay = setup.on(&store).start().await;
    let webhook = Webhook::unique();
    let id = relay.accept(&webhook).await;
    let before = relay.api_get("events").await;
    let send = async |editor: &str, flags: &[&str]| {
        let command = ["send", "--event", &id, "--to", &app.url()];
        on_laptop(&relay, laptop.path(), editor, &[&command, flags].concat()).await
    };

    let sent = send("false", &[]).await;
    let printed = sent
        .stderr
        .split_whitespace()
        .find(|word| word.starts_with("whsec_"));
    let got = &app.requests()[0];
    assert!(sent.stdout.starts_with("200") && got.verifies(printed.unwrap()));
    assert_eq!((got.id(), &got.body), (&*webhook.id, &webhook.body));

    let flags = ["--edit", "--secret", LOCAL, "--id", "msg_new"];
    send("sed -i.old -e 's/step 1/édited/'", &flags).await.ok();
    let got = &app.requests()[1];
    assert!(got.verifies(LOCAL) && got.id() == "msg_new");
    assert!(str::from_utf8(&got.body).unwrap().contains("édited of"));

    for (editor, cause) in [
        ("false", "failed"),
        ("no-such-editor", "failed"),
        ("cp /dev/null", "empty"),
    ] {
        let output = send(editor, &flags).await;
        assert!(
            output.code == 1 && output.stderr.contains(cause),
            "{output:?}"
        );
    }
    assert_eq!(app.requests().len(), 2);

    app.reply_with(401);
    let refused = send("false", &["--secret", LOCAL]).await;
    assert!(
        refused.code == 1 && refused.stderr.contains("--secret"),
        "{refused:?}"
    );
    assert_eq!(relay.api_get("events").await, before);
}

#[tokio::test]
async fn a_fixture_of_each_sender_holds_no_secret_and_is_accepted_by_an_app_and_by_another_relay() {
    let app = Receiver::start();
    let laptop = tempfile::tempdir().unwrap();
    // An AO request is a batch, and an event is only one of its records.
    let senders = SENDERS
        .into_iter()
        .filter(|sender| sender.secret() == SHARED_SECRET && sender.kind != "ao");
    let senders: Vec<_> = senders.collect();
    let kinds: Vec<_> = senders.iter().map(|sender| sender.kind).collect();
    let production = setup_for(&Receiver::stopped(), &kinds).start().await;
    let staging_setup = setup_for(&Receiver::stopped(), &kinds);
    let staging = staging_setup.start().await;
    let event_of = async |relay: &Relay, kind: &str| {
        relay.api_get(&format!("events?source={kind}")).await["data"][0].clone()
    };

    for sender in senders {
        let kind = sender.kind;
        let sent = sender.event("e1", production.now());
        sent.accept(&production).await;
        let original = event_of(&production, kind).await;
        let file = laptop.path().join(kind).display().to_string();
        production
            .cli(&["show", original["id"].as_str().unwrap(), "--save", &file])
            .await
            .ok();
        let saved = std::fs::read_to_string(&file).unwrap();
        assert!(!saved.contains(&sent.headers[0].1), "{saved}");

        let to_app = [
            "send",
            "--file",
            &file,
            "--to",
            &app.url(),
            "--secret",
            LOCAL,
        ];
        run(&mut hookhold(laptop.path(), &to_app)).await.ok();
        let got = app.requests().pop().unwrap();
        assert!(
            sender.would_send(&got, LOCAL, "e1", &app.url(), now()),
            "{kind}: {got:?}"
        );
        assert_eq!(got.body, sent.body, "{kind}");

        let url = format!("http://{}/webhooks/{kind}", staging.ingest);
        staging_setup
            .run(&["send", "--file", &file, "--to", &url])
            .await
            .ok();
        let copy = event_of(&staging, kind).await;
        assert_eq!(copy["type"], original["type"], "{kind}");
        assert!(!sender.has_id || copy["webhook_id"] == "e1", "{copy}");
    }
}

#[tokio::test]
async fn show_lists_the_headers_and_check_takes_a_fixture() {
    let setup = setup_for(&Receiver::stopped(), &["stripe", "github"]);
    let relay = setup.start().await;
    let sent = Sender::named("github").event("e1", relay.now());
    sent.accept(&relay).await;
    let shown = relay.cli(&["show", "e1"]).await.ok();
    assert!(
        shown.contains("x-github-event") && shown.contains("content-type"),
        "{shown}"
    );
    assert!(!shown.contains(&sent.headers[0].1), "{shown}");

    relay.cli(&["show", "e1", "--save", "e1.json"]).await.ok();
    let checked = setup.run(&["check", "--event", "e1.json"]).await.ok();
    assert!(
        checked.contains("type thing.done from source github"),
        "{checked}"
    );
    for (args, remedy) in [
        (["e1", "e1.json"], "name a new file"),
        (["e2", "e2.json"], "no stored event"),
        (["e1", "no/e1.json"], "cannot write"),
    ] {
        let output = relay.cli(&["show", args[0], "--save", args[1]]).await;
        assert!(
            output.code == 1 && output.stderr.contains(remedy),
            "{output:?}"
        );
    }
}

#[tokio::test]
async fn a_compressed_body_is_saved_exactly_and_edited_as_text() {
    let app = Receiver::start();
    let laptop = tempfile::tempdir().unwrap();
    let source = "sources.internal = { kind = 'token', secrets = ['production'] }";
    let relay = Setup::without_targets()
        .with(TOKENS)
        .with(source)
        .start()
        .await;
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(b"note=old").unwrap();
    let headers = [
        ("authorization", "production"),
        ("content-encoding", "gzip"),
    ];
    let sent = Signed::new("/webhooks/internal", &headers, gzip.finish().unwrap());
    let id = sent.accept(&relay).await.json()["id"].clone();

    // This editor ends the file with a line break, which must not become part of the form's last field.
    let editor = "printf 'note=new\\n' >";
    let laptop = async |args: &[&str]| on_laptop(&relay, laptop.path(), editor, args).await.ok();
    laptop(&["show", id.as_str().unwrap(), "--save", "f.json"]).await;
    laptop(&["send", "--file", "f.json", "--to", &app.url()]).await;
    laptop(&["send", "--file", "f.json", "--to", &app.url(), "--edit"]).await;
    let got = app.requests();
    assert_eq!(
        (&got[0].body, got[0].header("content-encoding")),
        (&sent.body, Some("gzip"))
    );
    assert_eq!(
        (&got[1].body[..], got[1].header("content-encoding")),
        (&b"note=new"[..], None)
    );
    assert!(
        got[1]
            .header("authorization")
            .unwrap()
            .starts_with("Bearer whsec_")
    );
}

#[tokio::test]
async fn send_says_when_the_relay_took_a_fixture_as_a_duplicate_and_refuses_a_broken_one() {
    let setup = Setup::without_targets();
    let relay = setup.start().await;
    let id = relay.accept(&Webhook::unique()).await;
    relay.cli(&["show", &id, "--save", "saved.json"]).await.ok();
    let saved = std::fs::read_to_string(setup.dir().join("saved.json")).unwrap();
    let url = format!("http://{}/webhooks/omnara", relay.ingest);
    let send = async |text: String| {
        std::fs::write(setup.dir().join("edited.json"), text).unwrap();
        setup
            .run(&[
                "send",
                "--file",
                "edited.json",
                "--to",
                &url,
                "--id",
                "msg_new",
            ])
            .await
    };

    let as_windows_saves_it = format!("\u{feff}{}", saved.replace('\n', "\r\n"));
    let printed = send(as_windows_saves_it).await.stderr;
    assert!(
        printed.contains(&format!("a duplicate of {id}")),
        "{printed}"
    );
    let fresh = setup.run(&["send", "--to", &url]).await;
    assert!(
        fresh.code == 0 && !fresh.stderr.contains("a duplicate of"),
        "{fresh:?}"
    );

    let changed = |key: &str, value: Value| {
        let mut fixture: Value = saved.parse().unwrap();
        fixture[key] = value;
        fixture.to_string()
    };
    for (text, problem) in [
        (saved.replace("\"source\":", "source:"), "is not valid"),
        (changed("hookhold_fixture", 2.into()), "newer version"),
        (changed("body", Value::Null), "must have either"),
        (
            changed("headers", serde_json::json!({ "a b": "c" })),
            "cannot carry",
        ),
    ] {
        let output = send(text).await;
        assert!(
            output.code == 2 && output.stderr.contains(problem),
            "{output:?}"
        );
    }
}
