//! With `poll = true`, events are read from Omnara's API, and no webhook is needed.

use std::time::Duration;

use serde_json::{Value, json};

use crate::support::omnara::{Agent, Omnara, TOKEN, id};
use crate::support::*;

on_both_stores!(polling_and_the_webhook_together_deliver_each_event_once);

/// Starts a relay that polls, and waits for its first pass.
async fn start(omnara: &Omnara, setup: Setup) -> Relay {
    let relay = setup
        .with("sources.omnara.poll = true")
        .start_on(&omnara.clock)
        .await;
    relay.api_post("backfill", json!({})).await;
    relay
}

async fn assert_arrived(relay: &Relay, app: &Receiver, expected: &[Value]) {
    app.wait_for_delivered(expected.len()).await;
    relay.drain().await;
    let mut arrived: Vec<_> = app.requests().iter().map(Received::json).collect();
    let mut expected = expected.to_vec();
    arrived.sort_by_cached_key(Value::to_string);
    expected.sort_by_cached_key(Value::to_string);
    assert_eq!(arrived, expected);
}

async fn polling_and_the_webhook_together_deliver_each_event_once(store: Store) {
    let omnara = Omnara::start();
    let app = Receiver::start();
    let relay = start(&omnara, omnara.setup(&app).on(&store)).await;
    let agent = omnara.agent(Agent::default());
    let mut expected = Vec::new();
    for webhook_is_first in [true, false] {
        expected.extend(omnara.add_events(&agent, 4));
        expected.push(omnara.call(&agent, "custom", json!({})));
        expected.push(omnara.ask_permission(&agent));
        if !webhook_is_first {
            app.wait_for_delivered(expected.len()).await;
        }
        omnara.send(Some(&relay)).await;
        relay.api_post("backfill", json!({})).await;
        assert_arrived(&relay, &app, &expected).await;
    }
    relay.stop().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_source_with_no_secret_refuses_webhooks_and_serves_calls_of_any_age() {
    let omnara = Omnara::start();
    let app = Receiver::start();
    let agent = omnara.agent(Agent::default());
    omnara.add_events(&agent, 2);
    let mut expected = vec![omnara.call(&agent, "custom", json!({}))];
    omnara.clock.advance(Duration::from_secs(3600));
    let setup = omnara
        .setup(&app)
        .without("sources.omnara.secrets")
        .without("sources.omnara.events");
    let relay = start(&omnara, setup).await;
    for webhook in [Webhook::unique(), Webhook::unique().unsigned()] {
        assert!((400..500).contains(&relay.post(&webhook).await.status));
    }
    expected.extend(omnara.add_events(&agent, 1));
    assert_arrived(&relay, &app, &expected).await;
    assert_eq!(
        relay.api_get("status").await["sources"]["omnara"]["backfill"]["polling"],
        true
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn in_a_large_project_an_old_agent_that_runs_and_stops_is_read_to_its_end() {
    let omnara = Omnara::start();
    let app = Receiver::start();
    let agents: Vec<_> = (0..3000)
        .map(|_| {
            omnara.agent(Agent {
                idle: true,
                ..Agent::default()
            })
        })
        .collect();
    omnara.clock.advance(Duration::from_secs(3600));
    agents
        .iter()
        .for_each(|agent| drop(omnara.add_events(agent, 1)));
    omnara.clock.advance(Duration::from_secs(3600));
    let relay = start(&omnara, omnara.setup(&app)).await;
    omnara.project().requests.clear();

    omnara.update_agent(&agents[0], |agent| agent.idle = false);
    let mut expected = omnara.add_events(&agents[0], 1);
    assert_arrived(&relay, &app, &expected).await;
    omnara.update_agent(&agents[0], |agent| agent.idle = true);
    expected.extend(omnara.add_events(&agents[0], 2));
    assert_arrived(&relay, &app, &expected).await;
    let pages = omnara
        .project()
        .requests
        .iter()
        .filter(|(_, uri)| uri.contains("cursor="))
        .count();
    assert!(pages < 25, "the events waited for the whole list of agents");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn an_idle_project_uses_under_a_tenth_of_the_rate_limit() {
    let omnara = Omnara::start();
    let app = Receiver::start();
    for number in 0..400 {
        let agent = omnara.agent(Agent {
            idle: true,
            archived: number % 2 == 0,
            ..Agent::default()
        });
        omnara.add_events(&agent, 1);
    }
    omnara.clock.advance(Duration::from_secs(3600));
    let _relay = start(&omnara, omnara.setup(&app)).await;
    omnara.project().requests.clear();
    let started = omnara.clock.now();
    while omnara.project().requests.len() < 400 {
        tokio::time::sleep(Duration::from_millis(5)).await;
        omnara.clock.advance(Duration::from_millis(150));
    }
    let per_hour = 400 * 3_600_000 / (omnara.clock.now() - started);
    assert!(per_hour < 10_000, "{per_hour} requests an hour");
}

#[tokio::test]
async fn serve_polls_with_only_a_url_and_three_variables() {
    let omnara = Omnara::start();
    let app = Receiver::start();
    let call = omnara.call(&omnara.agent(Agent::default()), "custom", json!({}));
    let setup = Setup::without_targets();
    let serve = || {
        let url = app.url();
        let mut command = hookhold(
            setup.dir(),
            &[
                "serve",
                "--forward",
                &url,
                "--poll",
                "--listen",
                "127.0.0.1:0",
                "--admin-listen",
                "127.0.0.1:0",
            ],
        );
        command
            .env(
                "OMNARA_API_URL",
                format!("http://{}/api/v1", omnara.api.address),
            )
            .env("OMNARA_ORG_ID", id("org", 1))
            .env("OMNARA_PROJECT_ID", id("proj", 1));
        command
    };
    let output = run(&mut serve()).await;
    assert!(
        output.code != 0 && output.stderr.contains("OMNARA_API_KEY"),
        "{output:?}"
    );

    let relay = Process::spawn(
        serve().env("OMNARA_API_KEY", TOKEN),
        setup.dir().join("log"),
    );
    assert_eq!(app.wait_for_delivered(1).await[0].json(), call);
    assert!(!relay.log().contains(TOKEN));
}
