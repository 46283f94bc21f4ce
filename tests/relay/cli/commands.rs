//! The commands that inspect and control a relay.

use std::fs::File;
use std::io::Write;
use std::process::Stdio;

use serde_json::{Value, json};

use crate::support::{
    CommandOutput, Receiver, Relay, Reply, Setup, Webhook, run, timeline_event, until,
};

async fn with_dead(app: &Receiver, count: usize) -> Relay {
    app.reply(|_| Reply::from(410).body("this hook is gone"));
    let relay = Setup::to(app)
        .with("targets.app.retry.give_up_on = [410]")
        .start()
        .await;
    relay.accept_many(count).await;
    relay.wait_for("/targets/app/dead", count).await;
    relay
}

#[track_caller]
fn assert_fails(output: CommandOutput, code: i32, message: &str) {
    assert!(
        output.code == code && output.stderr.contains(message),
        "{output:?}"
    );
}

#[tokio::test]
async fn status_lists_problems_first_with_commands_that_fix_them() {
    let app = Receiver::start();
    let relay = with_dead(&app, 2).await;
    relay.cli(&["pause", "app"]).await.ok();
    app.reply_with(200);
    let status = relay.cli(&["status"]).await.ok();
    assert!(
        status.starts_with("! app is paused")
            && status.contains("app has 2 dead events")
            && status.contains("answered 410"),
        "{status}"
    );
    for command in status
        .lines()
        .filter_map(|line| line.split_once("`hookhold ")?.1.split('`').next())
    {
        relay
            .cli(&command.split(' ').collect::<Vec<_>>())
            .await
            .ok();
    }
    assert_eq!(relay.cli(&["drain"]).await.ok(), "Nothing is pending.\n");
    assert_eq!(app.delivered().len(), 2);
    assert!(relay.cli(&["status"]).await.ok().starts_with("All is well"));
}

#[tokio::test]
async fn status_reports_refused_and_unrouted_events_but_not_scanners() {
    let relay = Setup::to(&Receiver::stopped())
        .with("targets.app.events = ['agent_input']")
        .start()
        .await;
    crate::support::http::get(relay.ingest, "/wp-admin").await;
    assert!(relay.cli(&["status"]).await.ok().starts_with("All is well"));
    relay.post(&Webhook::unique().to("omnra")).await;
    relay.accept(&Webhook::unique()).await;
    let status = relay.cli(&["status"]).await.ok();
    assert!(
        status.contains("at /webhooks/omnra, no source is served"),
        "{status}"
    );
    assert!(
        status.contains("No event from omnara has matched a target"),
        "{status}"
    );
}

#[tokio::test]
async fn events_and_show_print_tables_or_what_the_api_returned() {
    let app = Receiver::start();
    let relay = with_dead(&app, 3).await;
    let listed = relay
        .cli(&["events", "--state", "dead", "--since", "2h", "--limit", "2"])
        .await;
    let page = relay.api_get("events?state=dead&limit=2").await;
    let next = format!("--cursor {}\n", page["next_cursor"].as_str().unwrap());
    assert!(listed.stderr.contains(&next), "{listed:?}");
    let table = listed.ok();
    assert_eq!(table.matches("app dead").count(), 2, "{table}");
    assert_eq!(
        relay.cli(&["events", "--until", "2h"]).await.ok(),
        "No stored event matches.\n"
    );

    let id = table.lines().nth(1).unwrap().split(' ').next().unwrap();
    let shown = relay.cli(&["show", id]).await.ok();
    assert!(
        shown.contains("To app: dead") && shown.contains("this hook is gone"),
        "{shown}"
    );
    let body = relay.cli(&["show", id, "--body"]).await.ok();
    assert!(
        app.requests()
            .iter()
            .any(|request| request.body == body && request.header("hookhold-event-id") == Some(id))
    );
    for (command, path) in [
        (&["events", "--json"][..], "events"),
        (&["show", id, "--json"], &format!("events/{id}")),
    ] {
        let printed: Value = serde_json::from_str(&relay.cli(command).await.ok()).unwrap();
        assert_eq!(printed, relay.api_get(path).await);
    }
    assert_fails(
        relay.cli(&["show", "no/such?id"]).await,
        1,
        "no stored event",
    );
    assert_fails(
        relay.cli(&["events", "--since", "teatime"]).await,
        2,
        "such as 2h",
    );
}

#[tokio::test]
async fn cancel_asks_before_it_cancels_several_events() {
    let app = Receiver::start();
    let dir = tempfile::tempdir().unwrap();
    let relay = with_dead(&app, 3).await;
    let cancel_with_input = async |response: &str| {
        let typed = dir.path().join("typed");
        std::fs::write(&typed, response).unwrap();
        run(relay
            .command(&["cancel", "--state", "dead"])
            .stdin(File::open(typed).unwrap()))
        .await
    };
    assert_fails(relay.cli(&["cancel"]).await, 2, "say what to cancel");
    assert_fails(
        relay.cli(&["cancel", "--target", "ap"]).await,
        1,
        "the relay knows [\"app\"]",
    );
    assert_fails(
        relay.cli(&["replay", "--source", "omnra"]).await,
        1,
        "no source",
    );
    assert_fails(cancel_with_input("").await, 1, "--yes");
    assert_fails(cancel_with_input("n\n").await, 1, "Cancel 3 events?");
    assert_eq!(
        relay.cli(&["cancel", "--all", "--dry-run"]).await.ok(),
        "Would cancel 3 events.\n"
    );
    let one = app.requests()[0].id().to_owned();
    let output = relay.cli(&["cancel", &one, "mistyped"]).await;
    assert!(
        output.stderr.starts_with("1 of the ids matched nothing"),
        "{output:?}"
    );
    assert_eq!(output.ok(), "Canceled 1 event.\n");
    assert_fails(relay.cli(&["cancel", &one]).await, 1, "nothing to cancel");
    assert_eq!(cancel_with_input("y\n").await.ok(), "Canceled 2 events.\n");
    assert_eq!(
        relay.api_get("status").await["targets"]["app"]["canceled"],
        3
    );
}

#[tokio::test]
async fn cancel_excludes_events_that_arrive_during_its_prompt() {
    let app = Receiver::start();
    let dir = tempfile::tempdir().unwrap();
    let relay = Setup::to(&app).start().await;
    let prompt = dir.path().join("asked");
    relay.cli(&["pause", "app"]).await.ok();
    relay.accept_many(3).await;
    let mut command = relay.command(&["cancel", "--state", "pending"]);
    command
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(File::create(&prompt).unwrap());
    let mut cancel = command.spawn().unwrap();
    until("it asks", async || {
        std::fs::read_to_string(&prompt)
            .unwrap()
            .contains("Cancel 3 events?")
    })
    .await;
    for command in [&["resume", "app"][..], &["drain"], &["pause", "app"]] {
        relay.cli(command).await.ok();
    }
    relay.accept_many(3).await;
    cancel.stdin.take().unwrap().write_all(b"y\n").unwrap();
    assert!(cancel.wait().unwrap().success());
    assert_eq!(
        relay.api_get("status").await["targets"]["app"]["pending"],
        3
    );
}

#[tokio::test]
async fn drain_fails_while_a_delivery_is_pending_and_can_stop_ingest() {
    let mut app = Receiver::stopped();
    let relay = Setup::to(&app).start().await;
    relay.accept(&Webhook::unique()).await;
    assert_fails(
        relay.cli(&["drain", "--timeout", "100ms"]).await,
        1,
        "1 still pending",
    );
    app.listen();
    let drained = relay.cli(&["drain", "--stop-ingest"]).await;
    assert!(
        drained.code == 0 && drained.stderr.contains("resume --ingest"),
        "{drained:?}"
    );
    assert_eq!(relay.post(&Webhook::unique()).await.status, 503);
    assert_eq!(relay.call("GET", "/readyz", None).await.status, 503);
    assert!(
        relay
            .cli(&["status"])
            .await
            .ok()
            .contains("resume --ingest")
    );
    relay.cli(&["resume", "--ingest"]).await.ok();
    relay.accept(&Webhook::unique()).await;
}

#[tokio::test]
async fn tail_prints_each_matching_event_once_and_in_order() {
    let app = Receiver::start();
    let dir = tempfile::tempdir().unwrap();
    let relay = Setup::to(&app).start().await;
    let post = async |agent, sequence| {
        relay
            .accept(&Webhook::new(timeline_event(
                "model_output",
                agent,
                sequence,
            )))
            .await
    };
    let printed = dir.path().join("printed");
    let mut expected = vec![post("watched", 1).await];
    let mut command = relay.command(&["tail", "--agent", "watched", "--json"]);
    let mut tail = command
        .stdout(File::create(&printed).unwrap())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let text = || std::fs::read_to_string(&printed).unwrap();
    for sequence in [2, 4, 6] {
        until("tail has caught up", async || {
            text().matches('\n').count() >= expected.len()
        })
        .await;
        post("other", sequence).await;
        expected.extend([
            post("watched", sequence).await,
            post("watched", sequence + 1).await,
        ]);
    }
    until("tail has caught up", async || {
        text().matches('\n').count() >= expected.len()
    })
    .await;
    drop(relay);
    assert_eq!(tail.wait().unwrap().code(), Some(1));
    let ids = text()
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap()["id"].clone())
        .collect();
    assert_eq!(Value::Array(ids), json!(expected));
}

#[tokio::test]
async fn control_characters_from_senders_and_targets_never_reach_the_terminal() {
    const CONTROL_TEXT: &str = "wild\u{1b}[2J\u{9b}31m\u{7}\u{7f}\r\u{202e}";
    let app = Receiver::start();
    app.reply(|_| Reply::from(410).body(CONTROL_TEXT));
    let relay = Setup::to(&app)
        .with("targets.app.retry.give_up_on = [410]")
        .start()
        .await;
    let id = relay
        .accept(&Webhook::new(timeline_event(CONTROL_TEXT, CONTROL_TEXT, 1)))
        .await;
    let mut unsigned = Webhook::unique().unsigned().request(relay.now());
    let control_id = http::HeaderValue::from_bytes("wild\u{9b}2J".as_bytes()).unwrap();
    unsigned.headers_mut().insert("webhook-id", control_id);
    crate::support::http::send(relay.ingest, unsigned).await;
    relay
        .post(&Webhook::new(
            json!({ "event": "x", "data": CONTROL_TEXT }).to_string(),
        ))
        .await;
    relay.wait_for("/targets/app/dead", 1).await;
    let mut outputs = vec![relay.log(), relay.cli(&["show", CONTROL_TEXT]).await.stderr];
    for command in [
        &["status"][..],
        &["events"],
        &["show", &id],
        &["rejections"],
    ] {
        outputs.push(relay.cli(command).await.ok());
        outputs.push(relay.cli(&[command, &["--json"]].concat()).await.ok());
    }
    assert!(
        outputs
            .iter()
            .filter(|output| output.contains("wild"))
            .count()
            >= 5
    );
    for output in outputs {
        assert!(
            !output.contains(|c: char| c != '\n' && c.is_control() || c == '\u{202e}'),
            "{output:?}"
        );
    }
}

#[tokio::test]
async fn a_command_that_finds_no_relay_says_what_to_do() {
    let stopped = Receiver::stopped();
    let other = Receiver::start();
    let relay = Setup::to(&other).start().await;
    for (address, message) in [
        (stopped.address, "Start one with `hookhold serve`"),
        (relay.ingest, "is the listener for webhooks"),
        (other.address, "not as hookhold's admin API does"),
    ] {
        let address = address.to_string();
        for command in [
            &["status"][..],
            &["pause", "app"],
            &["backup", "copy.db"],
            &["show", "id", "--body"],
        ] {
            assert_fails(
                relay.cli(&[command, &["--admin", &address]].concat()).await,
                1,
                message,
            );
        }
    }
    assert_fails(relay.cli(&["pause", "ap"]).await, 1, "the config has: app");
}

#[tokio::test]
async fn help_has_examples_and_completions_list_the_commands() {
    let setup = Setup::without_targets();
    let script = setup.run(&["completions", "bash"]).await.ok();
    for command in
        "status events show tail rejections gaps pause resume replay cancel drain backup migrate"
            .split(' ')
    {
        assert!(
            setup
                .run(&[command, "--help"])
                .await
                .ok()
                .contains(&format!("Examples:\n  hookhold {command}"))
        );
        assert!(script.contains(command));
    }
}

#[tokio::test]
async fn a_command_that_a_relay_of_another_version_cannot_serve_names_both_versions() {
    let other = Receiver::start();
    let dir = tempfile::tempdir().unwrap();
    for (status, body) in [
        (200, "{}"),
        (
            404,
            r#"{"error":{"code":"not_found","message":"no route"}}"#,
        ),
    ] {
        other.reply(move |_| {
            crate::support::Reply::from(status)
                .header("hookhold-version", "9.0.0")
                .body(body)
        });
        let output = crate::support::run(&mut crate::support::hookhold(
            dir.path(),
            &["status", "--admin", &other.address.to_string()],
        ))
        .await;
        assert!(
            output.code == 1
                && output.stderr.contains("9.0.0")
                && output.stderr.contains(env!("CARGO_PKG_VERSION")),
            "{output:?}"
        );
    }
}
