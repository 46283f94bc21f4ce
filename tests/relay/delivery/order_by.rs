//! `order_by`: events with the same key are sent one at a time in order of receipt, and other keys do not wait.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::{Value, json};
use tokio::sync::Semaphore;

use crate::support::senders::{FORM, Sender, setup_for};
use crate::support::{Received, Receiver, Relay, Reply, Setup, Store, on_both_stores, until};

on_both_stores!(
    each_key_stays_in_order_through_failures,
    a_failing_event_blocks_only_its_own_key_even_after_a_crash,
    a_replay_is_sent_in_order_of_receipt,
    turning_order_by_on_applies_to_the_backlog,
    a_key_has_one_request_in_flight_whatever_the_encoding,
);

fn setup(app: &Receiver, store: &Store) -> Setup {
    setup_for(app, &["stripe"])
        .on(store)
        .with("targets.app = { order_by = 'data.object.customer', retry = { first_delay = '5ms', max_delay = '20ms' } }")
}

async fn post(relay: &Relay, customer: impl Into<Value>, number: u64) {
    let customer = customer.into();
    let id = format!("evt_{}_{number}", customer.as_str().unwrap_or("other"));
    let body = json!({ "id": id, "type": "invoice.paid", "number": number, "data": { "object": { "customer": customer } } });
    Sender::named("stripe")
        .sign("", relay.now(), body.to_string())
        .accept(relay)
        .await;
}

async fn post_interleaved(relay: &Relay, customers: &[&str], count: u64) {
    for number in 0..count {
        for customer in customers {
            post(relay, *customer, number).await;
        }
    }
}

fn numbers_by_customer(requests: &[Received]) -> BTreeMap<String, Vec<u64>> {
    let mut numbers = BTreeMap::<_, Vec<_>>::new();
    for body in requests.iter().map(Received::json) {
        let customer = body["data"]["object"]["customer"]
            .as_str()
            .unwrap_or("none")
            .to_owned();
        numbers
            .entry(customer)
            .or_default()
            .push(body["number"].as_u64().unwrap());
    }
    numbers
}

/// Checks every attempt, so that an event which was tried before its predecessor succeeded is caught too.
fn assert_in_order(requests: &[Received], customers: usize, count: u64) {
    let numbers = numbers_by_customer(requests);
    assert_eq!(numbers.len(), customers);
    for (customer, mut numbers) in numbers {
        numbers.dedup();
        assert_eq!(numbers, (0..count).collect::<Vec<_>>(), "{customer}");
    }
}

fn fail_at_random(app: &Receiver) {
    let mut random = fastrand::Rng::with_seed(3);
    app.reply(move |_| if random.u8(..3) == 0 { 500 } else { 200 });
}

async fn each_key_stays_in_order_through_failures(store: Store) {
    let app = Receiver::start();
    fail_at_random(&app);
    let relay = setup(&app, &store).start().await;
    post_interleaved(&relay, &["a", "b", "c", "d"], 15).await;
    relay.drain().await;
    assert_in_order(&app.requests(), 4, 15);
}

async fn a_failing_event_blocks_only_its_own_key_even_after_a_crash(store: Store) {
    let app = Receiver::start();
    app.reply(|got| {
        if ["evt_a_0", "evt_other_0"].contains(&got.id()) {
            500
        } else {
            200
        }
    });
    let setup = setup(&app, &store);
    let relay = setup.start().await;
    post_interleaved(&relay, &["a", "b"], 3).await;
    post(&relay, Value::Null, 0).await;
    post(&relay, Value::Null, 1).await;
    Sender::named("stripe")
        .sign("", relay.now(), r#"{"id":"no_data","number":2}"#)
        .accept(&relay)
        .await;
    relay.wait_for("/targets/app/delivered", 5).await;
    drop(relay);

    let before = app.requests().len();
    let relay = setup.start().await;
    post(&relay, "a", 3).await;
    until("the failing event has been retried", async || {
        app.requests()[before..]
            .iter()
            .filter(|got| got.id() == "evt_a_0")
            .count()
            > 2
    })
    .await;
    assert!(
        numbers_by_customer(&app.requests())["a"]
            .iter()
            .all(|number| *number == 0)
    );
    until("the status names the failing event", async || {
        let status = relay.cli(&["status"]).await.ok();
        status.contains("blocks the later events with the same order_by value at app: answered 500")
    })
    .await;
    app.reply_with(200);
    relay.drain().await;
    assert_eq!(numbers_by_customer(&app.delivered())["a"], [0, 1, 2, 3]);
}

async fn a_replay_is_sent_in_order_of_receipt(store: Store) {
    let app = Receiver::start();
    let later = Receiver::start();
    let setup = setup(&app, &store);
    let relay = setup.start().await;
    post_interleaved(&relay, &["a", "b"], 12).await;
    relay.drain().await;
    fail_at_random(&app);
    fail_at_random(&later);
    relay
        .api_post("replay", json!({ "state": "delivered" }))
        .await;
    relay.drain().await;
    assert_in_order(&app.requests()[24..], 2, 12);

    let keys = "order_by = 'data.object.customer', retry.first_delay = '5ms'";
    relay
        .reload(&setup.with(&format!(
            "targets.later = {{ url = '{}', {keys} }}",
            later.url()
        )))
        .await;
    relay.api_post("replay", json!({ "to": "later" })).await;
    relay.drain().await;
    assert_in_order(&later.requests(), 2, 12);
}

async fn turning_order_by_on_applies_to_the_backlog(store: Store) {
    let app = Receiver::start();
    fail_at_random(&app);
    let ordered = setup(&app, &store);
    let relay = ordered
        .clone()
        .without("targets.app.order_by")
        .start()
        .await;
    relay.api_post("targets/app/pause", json!({})).await;
    post_interleaved(&relay, &["a", "b"], 12).await;
    relay.reload(&ordered).await;
    relay.api_post("targets/app/resume", json!({})).await;
    relay.drain().await;
    assert_in_order(&app.requests(), 2, 12);
}

async fn a_key_has_one_request_in_flight_whatever_the_encoding(store: Store) {
    let app = Receiver::start();
    let gate = Arc::new(Semaphore::new(0));
    let held = gate.clone();
    app.reply(move |_| Reply::from(200).gated_by(&held));
    let relay = setup(&app, &store).start().await;
    post(&relay, 7, 0).await;
    let form = Sender::named("stripe").sign("", relay.now(), "id=as_form&data[object][customer]=7");
    form.header("content-type", FORM).accept(&relay).await;
    post(&relay, "b", 0).await;
    let ids = |requests: Vec<Received>| {
        requests
            .iter()
            .map(|got| got.id().to_owned())
            .collect::<Vec<_>>()
    };
    assert!(!ids(app.wait_for_requests(2).await).contains(&"as_form".into()));
    gate.add_permits(3);
    assert_eq!(ids(app.wait_for_requests(3).await)[2], "as_form");
}
