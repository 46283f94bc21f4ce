//! `GET /api/v1/stream`, read as any client of server-sent events would read it.

use std::collections::HashSet;

use base64::prelude::*;
use serde_json::json;

use crate::support::sse::Stream;
use crate::support::*;

on_both_stores!(
    a_stream_starts_now_or_at_a_time_or_after_an_id_and_applies_its_filters,
    concurrent_events_are_streamed_once_each_from_any_replica,
    a_stalled_client_delays_no_ack_delivery_or_other_stream_and_misses_nothing,
);

async fn a_stream_starts_now_or_at_a_time_or_after_an_id_and_applies_its_filters(store: Store) {
    let relay = Setup::without_targets().on(&store).start().await;
    let before = relay.accept(&Webhook::unique()).await;
    let mut all = Stream::open(relay.admin, "", &[]).await;
    let mut calls = Stream::open(relay.admin, "type=tool_call_update", &[]).await;

    let webhook = Webhook::unique();
    let first = relay.accept(&webhook).await;
    assert_eq!(relay.post(&webhook).await.json()["duplicate"], true);
    let call = relay
        .accept(&Webhook::new(tool_call_update("tcl_1", "ready")))
        .await;
    assert_eq!(all.ids(1).await, [&*first]);
    let after_first = all.last_id.clone();
    assert_eq!(all.ids(1).await, [&*call]);
    assert_eq!(calls.ids(1).await, [&*call]);

    let mut since = Stream::open(relay.admin, "since=1h", &[]).await;
    assert_eq!(since.ids(3).await, [before, first, call.clone()]);
    let last_id = [("last-event-id", &*after_first)];
    let mut resumed = Stream::open(relay.admin, "since=0s", &last_id).await;
    assert_eq!(resumed.ids(1).await, [call]);

    assert_eq!(relay.metric("hookhold_streams").await, Some(4.0));
    assert!(
        relay
            .cli(&["status"])
            .await
            .ok()
            .contains("Streams: 4 open")
    );
    drop((all, calls, since, resumed));
    relay.wait_for("/streams", 0).await;
}

async fn concurrent_events_are_streamed_once_each_from_any_replica(store: Store) {
    let setup = Setup::without_targets().on(&store);
    let relay = setup.start().await;
    let replica = match store {
        Store::Sqlite => None,
        Store::Postgres(_) => Some(setup.start().await),
    };
    let other = replica.as_ref().unwrap_or(&relay);
    let mut stream = Stream::open(relay.admin, "", &[]).await;
    let (mut sent, more) = tokio::join!(relay.accept_many(300), other.accept_many(300));
    sent.extend(more);
    let last = other.accept(&Webhook::unique()).await;

    let mut streamed = HashSet::new();
    for index in 0..sent.len() {
        if index == sent.len() / 2 {
            stream = Stream::open(other.admin, "", &[("last-event-id", &stream.last_id)]).await;
        }
        let event = stream.next().await.unwrap();
        streamed.insert(event["webhook_id"].as_str().unwrap().to_owned());
    }
    assert_eq!(streamed, sent);
    assert_eq!(stream.ids(1).await, [last]);
}

async fn a_stalled_client_delays_no_ack_delivery_or_other_stream_and_misses_nothing(store: Store) {
    // Together the bodies are far more than the buffers of a connection hold.
    const COUNT: usize = 300;
    let app = Receiver::start();
    let relay = Setup::to(&app).on(&store).start().await;
    let mut stalled = Stream::open(relay.admin, "content=copies", &[]).await;
    let mut reading = Stream::open(relay.admin, "", &[]).await;
    let body = json!({ "event": "large", "data": { "text": "x".repeat(60_000) } }).to_string();
    let webhooks: Vec<_> = (0..COUNT).map(|_| Webhook::new(body.clone())).collect();
    relay.accept_all(&webhooks).await;
    app.wait_for_delivered(COUNT).await;

    for id in reading.ids(COUNT).await {
        let copy = stalled.next().await.unwrap();
        assert_eq!(copy["id"], id);
        assert_eq!(copy["body_base64"], BASE64_STANDARD.encode(&body));
    }
}

#[tokio::test]
async fn an_id_from_another_store_resumes_at_its_time() {
    let old = Setup::without_targets().start().await;
    let mut stream = Stream::open(old.admin, "", &[]).await;
    old.accept_many(2).await;
    stream.ids(2).await;

    let new = Setup::without_targets().start().await;
    let mut ids = Vec::new();
    // The old id is first beyond the new store's rows, and then it is the row of another event.
    for count in [1, 2] {
        for _ in 0..count {
            ids.push(new.accept(&Webhook::unique()).await);
        }
        let mut resumed = Stream::open(new.admin, "", &[("last-event-id", &stream.last_id)]).await;
        assert_eq!(resumed.ids(ids.len()).await, ids);
    }
}

#[tokio::test]
async fn a_stream_ends_when_its_token_is_revoked_and_when_the_relay_stops() {
    let setup = Setup::without_targets().with(
        "admin.token = 'token-of-admin'
         admin.tokens.dev = { token = 'token-of-dev', role = 'read' }",
    );
    let relay = setup.start().await;
    let mut dev = Stream::open(relay.admin, "", &[("authorization", "Bearer token-of-dev")]).await;
    let mut admin = Stream::open(
        relay.admin,
        "",
        &[("authorization", "Bearer token-of-admin")],
    )
    .await;
    relay.reload(&setup.without("admin.tokens.dev")).await;
    let id = relay.accept(&Webhook::unique()).await;
    assert_eq!(dev.next().await, None);
    assert_eq!(admin.ids(1).await, [id]);
    relay.stop().await;
    assert_eq!(admin.next().await, None);
}

#[tokio::test]
async fn a_bad_request_and_a_stream_beyond_the_limit_are_refused() {
    let relay = Setup::without_targets().start().await;
    for query in [
        "after=x",
        "after=-1",
        "after=hh_%C3%A9",
        "content=x",
        "state=x",
        "typ=x",
    ] {
        assert_eq!(
            Stream::open(relay.admin, query, &[]).await.status,
            400,
            "{query}"
        );
    }
    let mut streams = Vec::new();
    for _ in 0..128 {
        streams.push(Stream::open(relay.admin, "", &[]).await);
    }
    assert_eq!(Stream::open(relay.admin, "", &[]).await.status, 503);
    let id = relay.accept(&Webhook::unique()).await;
    for stream in &mut streams {
        assert_eq!(stream.ids(1).await, [&*id]);
    }
}

#[tokio::test]
async fn the_dashboards_stream_reports_a_change_that_stores_nothing() {
    let relay = Setup::without_targets().start().await;
    let mut changes = Stream::open(relay.admin, "content=changes", &[]).await;
    assert_eq!(changes.next().await, Some(json!({})));
    assert_eq!(relay.post(&Webhook::unique().unsigned()).await.status, 401);
    assert_eq!(changes.next().await, Some(json!({})));
}

#[tokio::test]
async fn a_stalled_stream_is_closed_when_its_token_is_revoked() {
    let setup = Setup::without_targets().with("admin.token = 'the-first-token'");
    let relay = setup.start().await;
    let token = [("authorization", "Bearer the-first-token")];
    let _stalled = Stream::open(relay.admin, "content=copies", &token).await;
    let body = json!({ "event": "large", "data": { "text": "x".repeat(60_000) } }).to_string();
    relay
        .accept_all(
            &(0..300)
                .map(|_| Webhook::new(body.clone()))
                .collect::<Vec<_>>(),
        )
        .await;
    relay
        .reload(&setup.with("admin.token = 'the-second-token'"))
        .await;
    until("the stream is closed", async || {
        relay.metric("hookhold_streams").await == Some(0.0)
    })
    .await;
}
