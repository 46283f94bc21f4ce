//! What the tests of tools targets share.

use std::sync::Arc;

use serde_json::{Value, json};
use tokio::sync::Semaphore;

use crate::support::omnara::{Agent, Omnara, TOKEN, call_id, id};
use crate::support::*;

pub const MAY_HAVE_RUN: &str = "may have done its work";
pub const NOT_RUN: &str = "was not run";

/// Omnara with one agent, an app, and the config of a relay whose target `app` runs the agent's tools.
pub struct Scene {
    pub omnara: Omnara,
    pub agent: String,
    pub app: Receiver,
    pub setup: Setup,
}

fn target_table(name: &str, omnara: &Omnara) -> String {
    let api = format!(
        "api_url = 'http://{}/api/v1', token = '{TOKEN}', org = '{}', project = '{}'",
        omnara.api.address,
        id("org", 1),
        id("proj", 1)
    );
    format!(
        "[targets.{name}]\nkind = 'omnara-tools'\nomnara = {{ {api} }}\nretry = {{ first_delay = '20ms', max_delay = '50ms' }}"
    )
}

impl Scene {
    pub fn new(store: &Store, more: &str) -> Self {
        let omnara = Omnara::start();
        let app = Receiver::start();
        let target = target_table("app", &omnara);
        Self {
            agent: omnara.agent(Agent::default()),
            setup: Setup::to(&app).on(store).with(&target).with(more),
            omnara,
            app,
        }
    }

    /// The config with a second tools target, for the same app.
    pub fn with_another_target(&self, name: &str, more: &str) -> Setup {
        let table = format!(
            "{}\nurl = '{}'\n{more}",
            target_table(name, &self.omnara),
            self.app.url()
        );
        self.setup.clone().with(&table)
    }

    /// Makes a call and sends its webhook. Returns the webhook's body and the event's id.
    pub async fn call(&self, relay: &Relay, input: Value) -> (Value, String) {
        let call = self.omnara.call(&self.agent, "custom", input);
        let event = relay.accept(&Webhook::new(call.to_string())).await;
        (call, event)
    }

    pub async fn assert_failed(&self, call: &Value, reason: &str) {
        let result = self.omnara.wait_for_result(call).await;
        let text = result["content_blocks"][0]["text"].as_str().unwrap();
        assert!(
            result["outcome"] == "failed" && text.contains(reason),
            "{result}"
        );
    }

    pub async fn assert_answered(&self, call: &Value) {
        assert_eq!(
            self.omnara.wait_for_result(call).await,
            with_text("succeeded", "done")
        );
    }

    /// Makes each tool answer "done" once it can take a permit from the semaphore.
    pub fn gate_answers(&self) -> Arc<Semaphore> {
        let gate = Arc::new(Semaphore::new(0));
        self.app
            .come_back(Reply::from(200).body("done").gated_by(&gate));
        gate
    }

    /// How many requests the app has had for this call.
    pub fn runs(&self, call: &Value) -> usize {
        let requests = self.app.requests();
        requests
            .iter()
            .filter(|request| request.header("idempotency-key") == Some(call_id(call)))
            .count()
    }

    /// How often a result has been posted, whether or not it was taken.
    pub fn posts(&self) -> usize {
        let project = self.omnara.project();
        project
            .requests
            .iter()
            .filter(|(_, uri)| uri.ends_with("/result"))
            .count()
    }
}

pub fn with_text(outcome: &str, text: &str) -> Value {
    json!({ "outcome": outcome, "content_blocks": [{ "type": "text", "text": text }] })
}

pub async fn steps(relay: &Relay, event: &str) -> Vec<String> {
    let event = relay.api_get(&format!("events/{event}")).await;
    let steps = event["deliveries"][0]["steps"].as_array().unwrap();
    steps
        .iter()
        .map(|step| step["name"].as_str().unwrap().to_owned())
        .collect()
}

pub async fn submit(relay: &Relay, call: &str, result: Value) -> http::HttpResponse {
    relay
        .call(
            "POST",
            &format!("/api/v1/tool-calls/{call}/result"),
            Some(result),
        )
        .await
}
