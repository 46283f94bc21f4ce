//! `schema/openapi.json` is valid OpenAPI, and a running relay behaves as it says.

use std::collections::BTreeSet;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::omnara::{Agent, Omnara, call_id};
use crate::support::*;

const DOCUMENT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/schema/openapi.json");
const HOOKS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/openapi/hooks.py");
const TOKEN: &str = "the-admin-token-of-this-test";
/// Its response never ends. The tests in `stream` cover it.
const STREAM: &str = "GET /api/v1/stream";

async fn assert_succeeds(mut command: Command) {
    let output = tokio::task::spawn_blocking(move || command.output());
    let output = output.await.unwrap().unwrap();
    let printed = [output.stdout, output.stderr].concat();
    let printed = String::from_utf8_lossy(&printed);
    assert!(output.status.success(), "{printed}");
}

#[tokio::test]
#[ignore = "needs openapi-spec-validator"]
async fn the_document_is_valid() {
    let mut command = Command::new("openapi-spec-validator");
    command.arg(DOCUMENT);
    assert_succeeds(command).await;
}

fn operations() -> BTreeSet<String> {
    let document: Value = std::fs::read_to_string(DOCUMENT).unwrap().parse().unwrap();
    let mut operations = BTreeSet::new();
    for (path, methods) in document["paths"].as_object().unwrap() {
        let methods = methods.as_object().unwrap().keys();
        operations.extend(methods.map(|method| format!("{} {path}", method.to_uppercase())));
    }
    operations
}

/// Gives each list an entry, so that its schema is checked too. Returns the id of an open tool call.
async fn fill(relay: &Relay, omnara: &Omnara) -> String {
    let call = omnara.call(&omnara.agent(Agent::default()), "custom", json!({}));
    relay.accept(&Webhook::new(call.to_string())).await;
    for sequence in [1, 5] {
        let event = timeline_event("model_output", "agent_with_gap", sequence);
        relay.accept(&Webhook::new(event)).await;
    }
    relay.post(&Webhook::unique().secret("b3RoZXI=")).await;
    relay.api_post("targets/jobs/resume", json!({})).await;
    relay.wait_for("/targets/app/dead", 3).await;
    for list in ["events", "gaps", "rejections", "audit", "status"] {
        until(&format!("{list} has an entry"), async || {
            let page = relay.api_get(list).await;
            page["data"][0].is_object() || page["diagnostics"][0].is_object()
        })
        .await;
    }
    call_id(&call).to_owned()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs schemathesis"]
async fn the_live_api_conforms_to_the_document() {
    let omnara = Omnara::start();
    let app = Receiver::start();
    app.reply_with(400);
    let other = Receiver::start();
    other.reply_with(202);
    let setup = omnara.setup(&app).with(&format!(
        "admin.token = '{TOKEN}'\n\
         sources.omnara.backfill.interval = '1000d'\n\
         targets.app.retry.give_up_on = [400]\n\
         targets.jobs.kind = 'pull'\n\
         targets.tools = {{ kind = 'omnara-tools', url = '{0}' }}\n\
         alerts.oncall.url = '{0}'",
        other.url()
    ));
    let relay = setup.start().await;
    let call = fill(&relay, &omnara).await;
    let config = setup.dir().join("schemathesis.toml");
    let parameters = format!("[parameters]\n'path.name' = 'jobs'\n'path.id' = '{call}'");
    std::fs::write(&config, parameters).unwrap();

    // Reads go first, while there is something to read.
    for method in ["GET", "POST"] {
        let mut command = Command::new("schemathesis");
        command
            .current_dir(setup.dir())
            .env("SCHEMATHESIS_HOOKS", HOOKS)
            .arg("--config-file")
            .arg(&config)
            .args(["run", DOCUMENT, "--url", &format!("http://{}", relay.admin)])
            .args(["--header", &format!("Authorization: Bearer {TOKEN}")])
            .args(["--include-method", method, "--exclude-name", STREAM])
            .args([
                "--phases",
                "examples,coverage,fuzzing",
                "--max-examples",
                "20",
            ])
            .args([
                "--generation-deterministic",
                "--suppress-health-check",
                "all",
            ])
            .args([
                "--checks",
                "all",
                "--request-timeout",
                "60",
                "--max-response-time",
                "60",
            ])
            // A schema cannot say which strings are times, cursors, expressions or the names of targets.
            .args(["--exclude-checks", "positive_data_acceptance"]);
        assert_succeeds(command).await;
    }

    let succeeded = std::fs::read_to_string(setup.dir().join("succeeded")).unwrap();
    let succeeded: BTreeSet<_> = succeeded
        .lines()
        .chain([STREAM])
        .map(String::from)
        .collect();
    assert_eq!(succeeded, operations());
}
