//! Backfill recovers events that never arrived as webhooks, from a mock of Omnara's API.

use std::time::Duration;

use serde_json::{Value, json};

use crate::support::omnara::{Agent, Omnara, TOKEN, id, rfc3339};
use crate::support::*;

on_both_stores!(
    after_an_hour_stopped_every_event_and_pending_call_arrives_once,
    gaps_latest_events_and_unknown_agents_are_recovered_with_their_webhook_bodies,
    nothing_is_forwarded_again_once_retention_has_removed_it,
    events_older_than_since_are_not_recovered,
    a_429_is_obeyed_even_across_a_restart,
    an_approval_is_recovered_once_while_it_is_open,
    an_agent_that_acts_and_is_archived_between_sweeps_is_read,
);

const MINUTE: Duration = Duration::from_secs(60);

/// Starts a relay, and waits out the sweep that it starts with.
async fn start(omnara: &Omnara, setup: &Setup) -> Relay {
    let relay = setup.start_on(&omnara.clock).await;
    sweep(&relay).await;
    relay
}

/// Sweeps run only when the test requests them, and skip no event for being recent.
fn on_demand(omnara: &Omnara, app: &Receiver) -> Setup {
    omnara
        .setup(app)
        .with("sources.omnara.backfill = { interval = '1000d', grace = '0s' }")
}

async fn sweep(relay: &Relay) -> Value {
    relay.api_post("backfill", json!({})).await["sources"]["omnara"].clone()
}

/// Sweeps, and checks that the app has then had just these bodies, once each.
async fn assert_arrived(relay: &Relay, app: &Receiver, expected: &[Value]) {
    assert_eq!(sweep(relay).await["error"], Value::Null);
    relay.drain().await;
    let sorted = |mut bodies: Vec<Value>| {
        bodies.sort_by_cached_key(Value::to_string);
        bodies
    };
    let arrived = sorted(app.requests().iter().map(Received::json).collect());
    assert_eq!(arrived.len(), expected.len());
    assert_eq!(arrived, sorted(expected.to_vec()));
}

fn timelines_read(omnara: &Omnara) -> Vec<String> {
    let requests = std::mem::take(&mut omnara.project().requests);
    requests
        .iter()
        .filter_map(|(_, uri)| Some(uri.split_once("/agents/")?.1.split_once('/')?.0.into()))
        .collect()
}

async fn after_an_hour_stopped_every_event_and_pending_call_arrives_once(store: Store) {
    let omnara = Omnara::start();
    let app = Receiver::start();
    let mut random = fastrand::Rng::with_seed(1);
    let setup = omnara
        .setup(&app)
        .on(&store)
        .with("targets.app = { order = 'agent', order_wait = '1h' }");
    let relay = start(&omnara, &setup).await;
    let mut agents = vec![
        omnara.agent(Agent::default()),
        omnara.agent(Agent::default()),
    ];
    let mut expected = [
        omnara.add_events(&agents[0], 5),
        omnara.add_events(&agents[1], 3),
    ]
    .concat();
    expected.push(omnara.call(&agents[0], "custom", json!({ "asked": "before" })));
    omnara.send(Some(&relay)).await;
    relay.drain().await;
    relay.stop().await;

    let mut given_up = 0;
    for minute in 0..60 {
        if minute % 7 == 0 {
            let subagent = minute % 2 == 0;
            let archived = minute % 3 == 0;
            let hides_activity = minute % 5 == 0;
            agents.push(omnara.agent(Agent {
                subagent,
                archived,
                hides_activity,
                ..Agent::default()
            }));
        }
        let agent = random.choice(&agents).unwrap();
        expected.extend(omnara.add_events(agent, random.usize(1..5)));
        if minute % 4 == 3 {
            expected.push(omnara.call(agent, "custom", json!({ "minute": minute })));
        }
        given_up += omnara.pass(MINUTE, None).await;
    }
    assert!(
        (100..expected.len() - 20).contains(&given_up),
        "most are lost, and some are still retried"
    );

    let relay = setup.start_on(&omnara.clock).await;
    assert_eq!(omnara.pass(11 * MINUTE, Some(&relay)).await, 0);
    assert_arrived(&relay, &app, &expected).await;
    for agent in &agents {
        let own = app
            .requests()
            .into_iter()
            .filter(|request| request.json()["data"]["agent_id"] == *agent);
        let sequences: Vec<_> = own
            .filter_map(|request| request.json()["data"]["sequence"].as_u64())
            .collect();
        assert!(sequences.is_sorted(), "{sequences:?}");
    }
    assert!(
        app.requests()
            .iter()
            .filter(|request| request.header("hookhold-backfilled").is_some())
            .count()
            >= given_up
    );
    assert_eq!(relay.api_get("gaps").await["data"], json!([]));
    relay.stop().await;
}

async fn gaps_latest_events_and_unknown_agents_are_recovered_with_their_webhook_bodies(
    store: Store,
) {
    let omnara = Omnara::start();
    let app = Receiver::start();
    let relay = start(&omnara, &on_demand(&omnara, &app).on(&store)).await;
    let agent = omnara.agent(Agent::default());
    let mut expected = omnara.add_events(&agent, 7);
    for at in [1, 4] {
        relay.accept(&Webhook::new(expected[at].to_string())).await;
    }
    for (subagent, archived) in [(true, false), (false, true)] {
        expected.extend(omnara.add_events(
            &omnara.agent(Agent {
                subagent,
                archived,
                ..Agent::default()
            }),
            2,
        ));
    }
    expected.push(omnara.call(&agent, "custom", json!({ "city": "Oslo" })));
    expected.push(omnara.call(&agent, "custom", json!({ "essay": "x".repeat(70_000) })));
    omnara.call(&agent, "built_in", json!({}));
    omnara.complete(&omnara.call(&agent, "custom", json!({})));

    assert_eq!(sweep(&relay).await["recovered"], expected.len() - 2);
    for body in &expected {
        assert_eq!(
            relay.post(&Webhook::new(body.to_string())).await.json()["duplicate"],
            true,
            "{body}"
        );
    }
    assert_arrived(&relay, &app, &expected).await;
    for request in app.requests() {
        let by_webhook = [&expected[1], &expected[4]].contains(&&request.json());
        assert_eq!(
            request.header("hookhold-backfilled"),
            (!by_webhook).then_some("true")
        );
        assert_eq!(request.header("content-type"), Some("application/json"));
        assert!(request.verifies(SECRET));
    }
    assert_eq!(app.delivered_ids().len(), expected.len());
    assert_eq!(relay.api_get("gaps").await["data"], json!([]));
    relay.stop().await;
}

async fn nothing_is_forwarded_again_once_retention_has_removed_it(store: Store) {
    let omnara = Omnara::start();
    let app = Receiver::start();
    let setup = on_demand(&omnara, &app).on(&store);
    let relay = start(&omnara, &setup).await;
    let agent = omnara.agent(Agent::default());
    let mut expected = omnara.add_events(&agent, 3);
    expected.push(omnara.call(&agent, "custom", json!({ "by": "webhook" })));
    omnara.send(Some(&relay)).await;
    expected.extend(omnara.add_events(&agent, 3));
    expected.push(omnara.call(&agent, "custom", json!({ "by": "backfill" })));
    assert_arrived(&relay, &app, &expected).await;
    relay.stop().await;

    for _ in 0..2 {
        omnara.clock.advance(Duration::from_secs(40 * 86_400));
        let relay = start(&omnara, &setup).await;
        relay.wait_for("/sources/omnara/stored", 0).await;
        expected.extend(omnara.add_events(&agent, 1));
        assert_arrived(&relay, &app, &expected).await;
        relay.stop().await;
    }
}

async fn events_older_than_since_are_not_recovered(store: Store) {
    let omnara = Omnara::start();
    let app = Receiver::start();
    let agent = omnara.agent(Agent::default());
    let retired = omnara.agent(Agent::default());
    omnara.add_events(&agent, 2);
    omnara.call(&agent, "custom", json!({}));
    omnara.clock.advance(MINUTE);
    let since = rfc3339(omnara.clock.now());
    let mut older = [omnara.add_events(&agent, 2), omnara.add_events(&retired, 2)].concat();
    older.push(omnara.call(&agent, "custom", json!({})));
    omnara.clock.advance(MINUTE);

    let setup = on_demand(&omnara, &app).on(&store);
    let relay = start(&omnara, &setup).await;
    let newer = omnara.add_events(&agent, 2);
    assert_arrived(&relay, &app, &newer).await;
    assert!(!timelines_read(&omnara).contains(&retired));
    relay.stop().await;

    let relay = start(
        &omnara,
        &setup.with(&format!("sources.omnara.backfill.since = '{since}'")),
    )
    .await;
    assert_arrived(&relay, &app, &[older, newer].concat()).await;
    assert_eq!(relay.api_get("gaps").await["data"], json!([]));
    relay.stop().await;
}

async fn a_429_is_obeyed_even_across_a_restart(store: Store) {
    let omnara = Omnara::start();
    let app = Receiver::start();
    let setup = on_demand(&omnara, &app).on(&store);
    let relay = start(&omnara, &setup).await;
    let expected = omnara.add_events(&omnara.agent(Agent::default()), 2);
    omnara.project().requests.clear();
    omnara.project().throttled_until = omnara.clock.now() + 1_800_000;
    assert!(
        sweep(&relay).await["error"]
            .as_str()
            .unwrap()
            .contains("429")
    );
    relay.stop().await;
    // A sweep starts by asking for three lists at once.
    let requests = omnara.project().requests.len();
    assert!(requests <= 3);

    let relay = start(&omnara, &setup).await;
    assert!(
        sweep(&relay).await["error"]
            .as_str()
            .unwrap()
            .contains("429")
    );
    assert_eq!(omnara.project().requests.len(), requests);
    omnara.clock.advance(31 * MINUTE);
    assert_arrived(&relay, &app, &expected).await;
    relay.stop().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_short_429_and_a_transient_error_are_retried_within_the_sweep() {
    let omnara = Omnara::start();
    let app = Receiver::start();
    let relay = start(&omnara, &on_demand(&omnara, &app)).await;
    let expected = omnara.add_events(&omnara.agent(Agent::default()), 2);
    omnara.project().throttled_until = omnara.clock.now() + 1900;
    assert_arrived(&relay, &app, &expected).await;
    assert!(
        omnara
            .api
            .requests()
            .iter()
            .filter(|request| request.status == 429)
            .count()
            <= 3
    );
    omnara.project().faults = vec![424, 503];
    assert_arrived(&relay, &app, &expected).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn it_sweeps_at_start_and_then_every_interval() {
    let omnara = Omnara::start();
    let app = Receiver::start();
    let since = rfc3339(omnara.clock.now());
    let agent = omnara.agent(Agent::default());
    omnara.add_events(&agent, 1);
    omnara.clock.advance(3 * MINUTE);
    let backfill = format!("sources.omnara.backfill = {{ since = '{since}', interval = '1h' }}");
    let relay = omnara
        .setup(&app)
        .with(&backfill)
        .start_on(&omnara.clock)
        .await;
    relay
        .wait_for("/sources/omnara/backfill/recovered", 1)
        .await;
    omnara.add_events(&agent, 1);
    until("another sweep has run", async || {
        omnara.clock.advance(60 * MINUTE);
        app.delivered().len() == 2
    })
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn events_newer_than_grace_are_skipped() {
    let omnara = Omnara::start();
    let app = Receiver::start();
    let relay = start(&omnara, &omnara.setup(&app)).await;
    let agent = omnara.agent(Agent::default());
    let old = omnara.add_events(&agent, 2);
    omnara.clock.advance(3 * MINUTE);
    let young = [
        omnara.add_events(&agent, 2),
        vec![omnara.call(&agent, "custom", json!({}))],
    ]
    .concat();
    assert_arrived(&relay, &app, &old).await;
    omnara.clock.advance(3 * MINUTE);
    assert_arrived(&relay, &app, &[old, young].concat()).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn only_subscribed_types_are_recovered_and_targets_filter_them_as_usual() {
    let omnara = Omnara::start();
    let app = Receiver::start();
    omnara.project().subscribed = vec!["model_output", "tool_result"];
    let relay = start(
        &omnara,
        &on_demand(&omnara, &app).with("targets.app.events = ['model_output']"),
    )
    .await;
    let agent = omnara.agent(Agent::default());
    let events = omnara.add_events(&agent, 8);
    omnara.call(&agent, "custom", json!({}));
    assert_arrived(&relay, &app, &[events[1].clone(), events[5].clone()]).await;
    let source = &relay.api_get("status").await["sources"]["omnara"];
    assert_eq!(
        (&source["backfilled"], &source["unrouted"]),
        (&json!(4), &json!(2))
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_profile_keeps_other_agents_out() {
    let omnara = Omnara::start();
    let app = Receiver::start();
    let profile = id("aprf", 1);
    let setup =
        on_demand(&omnara, &app).with(&format!("sources.omnara.backfill.profile = '{profile}'"));
    let relay = start(&omnara, &setup).await;
    let mut expected = Vec::new();
    for profile in [None, Some(id("aprf", 2)), Some(profile.clone())] {
        let agent = omnara.agent(Agent {
            profile,
            ..Agent::default()
        });
        expected = [
            vec![omnara.call(&agent, "custom", json!({}))],
            omnara.add_events(&agent, 2),
        ]
        .concat();
    }
    assert_arrived(&relay, &app, &expected).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn an_agent_with_no_new_activity_is_not_read_again() {
    let omnara = Omnara::start();
    let app = Receiver::start();
    let setup = on_demand(&omnara, &app);
    let relay = start(&omnara, &setup).await;
    let [idle, busy] = [(); 2].map(|()| omnara.agent(Agent::default()));
    let hides_activity = omnara.agent(Agent {
        hides_activity: true,
        ..Agent::default()
    });
    let mut expected = [&idle, &busy, &hides_activity]
        .map(|agent| omnara.add_events(agent, 2))
        .concat();
    omnara.clock.advance(MINUTE);
    assert_arrived(&relay, &app, &expected).await;
    relay.stop().await;

    timelines_read(&omnara);
    expected.extend(
        [&busy, &hides_activity]
            .map(|agent| omnara.add_events(agent, 1))
            .concat(),
    );
    assert_arrived(&start(&omnara, &setup).await, &app, &expected).await;
    assert!(!timelines_read(&omnara).contains(&idle));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn every_page_is_read_within_a_tenth_of_the_rate_limit() {
    let omnara = Omnara::start();
    let app = Receiver::start();
    let relay = start(&omnara, &on_demand(&omnara, &app)).await;
    let agents: Vec<_> = (0..210).map(|_| omnara.agent(Agent::default())).collect();
    let mut expected = omnara.add_events(&agents[0], 510);
    for agent in &agents {
        expected.extend(omnara.add_events(agent, 1));
        expected.push(omnara.call(agent, "custom", json!({})));
    }
    let hurry = async {
        loop {
            tokio::time::sleep(Duration::from_millis(20)).await;
            omnara.clock.advance(Duration::from_millis(400));
        }
    };
    tokio::select! {
        () = assert_arrived(&relay, &app, &expected) => {}
        () = hurry => {}
    }
    // A tenth of Omnara's limit is a burst of 100, and one more every 360 ms.
    let requests = omnara.project().requests.clone();
    for (before, (at, _)) in requests.iter().enumerate() {
        assert!(
            (before as i64) < 100 + (at - requests[0].0) / 360,
            "request {before} came too soon"
        );
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn unreadable_agents_are_reported_and_do_not_block_other_agents() {
    let omnara = Omnara::start();
    let app = Receiver::start();
    let relay = start(&omnara, &on_demand(&omnara, &app)).await;
    // The list has the newest first, so the readable agent comes last.
    let faults = [None, Some(500), Some(500), Some(403), Some(500), Some(404)];
    let agents = faults.map(|fault| {
        omnara.agent(Agent {
            fault,
            ..Agent::default()
        })
    });
    let expected = agents
        .each_ref()
        .map(|agent| omnara.add_events(agent, 2))
        .concat();
    let report = sweep(&relay).await;
    assert_eq!(report["recovered"], 2, "{report}");
    assert!(
        report["error"].as_str().unwrap().contains(&agents[5]),
        "{report}"
    );
    omnara.project().clear_agent_faults();
    assert_arrived(&relay, &app, &expected).await;
}

#[tokio::test]
async fn a_bad_token_shows_in_status_harms_nothing_and_is_fixed_by_a_reload() {
    let omnara = Omnara::start();
    let app = Receiver::start();
    let good = on_demand(&omnara, &app);
    let relay = good
        .clone()
        .with("sources.omnara.backfill.token = 'a-revoked-token'")
        .start()
        .await;
    let output = relay.cli(&["backfill"]).await;
    assert!(
        output.code == 1 && output.stderr.contains("401"),
        "{output:?}"
    );
    let status = relay.cli(&["status"]).await.stdout;
    assert!(status.contains("check the backfill token"), "{status}");
    assert_eq!(
        relay
            .metric(r#"hookhold_backfill_failing{source="omnara"}"#)
            .await,
        Some(1.0)
    );

    let agent = omnara.agent(Agent::default());
    omnara.add_events(&agent, 2);
    omnara.lose_webhooks();
    omnara.add_events(&agent, 1);
    omnara.send(Some(&relay)).await;
    app.wait_for_delivered(1).await;
    assert_eq!(http::get(relay.ingest, "/readyz").await.status, 200);

    relay.reload(&good).await;
    app.wait_for_delivered(3).await;
    omnara.add_events(&agent, 1);
    let said = relay.cli(&["backfill"]).await.ok();
    assert!(said.starts_with("omnara: recovered"), "{said}");
    app.wait_for_delivered(4).await;
    assert_eq!(
        relay
            .metric(r#"hookhold_backfill_failing{source="omnara"}"#)
            .await,
        Some(0.0)
    );
    let output = status + &output.stderr + &relay.stop().await;
    assert!(
        !output.contains("a-revoked-token") && !output.contains(TOKEN),
        "{output}"
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn an_api_outage_shows_in_status_and_events_are_recovered_after_it() {
    let mut omnara = Omnara::start();
    let app = Receiver::start();
    omnara.api.stop().await;
    let relay = start(&omnara, &on_demand(&omnara, &app)).await;
    let status = relay.api_get("status").await;
    let error = status["sources"]["omnara"]["backfill"]["error"]
        .as_str()
        .unwrap();
    assert!(
        error.contains(&omnara.api.address.to_string()) && status["ready"] == true,
        "{status}"
    );
    let expected = omnara.add_events(&omnara.agent(Agent::default()), 2);
    omnara.api.listen();
    assert_arrived(&relay, &app, &expected).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_wrong_project_or_a_malformed_response_ends_the_sweep_with_a_cause() {
    let omnara = Omnara::start();
    let app = Receiver::start();
    let wrong = format!("sources.omnara.backfill.project = '{}'", id("proj", 2));
    let relay = start(&omnara, &on_demand(&omnara, &app).with(&wrong)).await;
    let error = async || {
        sweep(&relay).await["error"]
            .as_str()
            .unwrap_or_default()
            .to_owned()
    };
    assert!(error().await.contains("org and project"));

    omnara
        .api
        .reply(|_| Reply::from(200).body("<html>Sign in</html>"));
    assert!(error().await.contains("check api_url"));
    omnara.api.reply(|request| {
        let next = if request.uri.contains("cursor=a") {
            "b"
        } else {
            "a"
        };
        Reply::from(200).body(json!({ "data": [7, null, {}], "next_cursor": next }))
    });
    assert!(error().await.contains("same page twice"));
}

async fn an_approval_is_recovered_once_while_it_is_open(store: Store) {
    let omnara = Omnara::start();
    let app = Receiver::start();
    let relay = start(&omnara, &on_demand(&omnara, &app).on(&store)).await;
    let agent = omnara.agent(Agent {
        subagent: true,
        profile: Some(id("aprf", 1)),
        ..Agent::default()
    });
    let mut expected = omnara.add_events(&agent, 1);
    expected.push(omnara.ask_permission(&agent));
    relay.accept(&Webhook::new(expected[1].to_string())).await;
    expected.push(omnara.ask_permission(&agent));
    omnara.complete(&omnara.ask_permission(&agent));

    assert_arrived(&relay, &app, &expected).await;
    let late = relay.post(&Webhook::new(expected[2].to_string())).await;
    assert_eq!(late.json()["duplicate"], true);
    assert_arrived(&relay, &app, &expected).await;
    relay.stop().await;
}

async fn an_agent_that_acts_and_is_archived_between_sweeps_is_read(store: Store) {
    let omnara = Omnara::start();
    let app = Receiver::start();
    let archived = || {
        omnara.agent(Agent {
            archived: true,
            ..Agent::default()
        })
    };
    let old = omnara.agent(Agent::default());
    (0..1500).for_each(|_| drop(archived()));
    omnara.clock.advance(MINUTE);
    let setup = on_demand(&omnara, &app).on(&store);
    start(&omnara, &setup).await.stop().await;

    let mut expected = omnara.add_events(&old, 2);
    omnara.update_agent(&old, |agent| agent.archived = true);
    expected.extend(omnara.add_events(&archived(), 2));
    omnara.clock.advance(MINUTE);
    let relay = start(&omnara, &setup).await;
    assert_arrived(&relay, &app, &expected).await;
    let requests = sweep(&relay).await["requests"].as_u64().unwrap();
    assert!(
        requests <= 4,
        "listing the archived agents takes 15 requests, and a sweep made {requests}"
    );
    relay.stop().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_ready_call_does_not_wait_for_the_list_of_agents() {
    let omnara = Omnara::start();
    let app = Receiver::start();
    let agent = omnara.agent(Agent::default());
    let since = rfc3339(omnara.clock.now());
    let call = omnara.call(&agent, "custom", json!({}));
    omnara.project().stalls_agent_lists = true;
    let setup =
        on_demand(&omnara, &app).with(&format!("sources.omnara.backfill.since = '{since}'"));
    let _relay = setup.start_on(&omnara.clock).await;
    assert_eq!(app.wait_for_delivered(1).await[0].json(), call);
    let lists = omnara
        .project()
        .requests
        .iter()
        .filter(|(_, uri)| uri.contains("/agents?"))
        .count();
    assert!(
        lists <= 1,
        "the call waited until the first list had timed out"
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_sweep_that_finds_nothing_names_since_and_one_sweep_can_look_further_back() {
    let omnara = Omnara::start();
    let app = Receiver::start();
    let agent = omnara.agent(Agent {
        archived: true,
        ..Agent::default()
    });
    omnara.add_events(&agent, 1);
    omnara.clock.advance(120 * MINUTE);
    let expected = omnara.add_events(&agent, 2);
    omnara.clock.advance(60 * MINUTE);
    let relay = start(&omnara, &on_demand(&omnara, &app)).await;

    let said = relay.cli(&["backfill"]).await.ok();
    assert!(
        said.contains("recovered 0") && said.contains("--since"),
        "{said}"
    );
    let said = relay.cli(&["backfill", "--since", "2h"]).await.ok();
    assert!(
        said.contains("recovered 2") && !said.contains("--since"),
        "{said}"
    );
    assert_arrived(&relay, &app, &expected).await;
}
