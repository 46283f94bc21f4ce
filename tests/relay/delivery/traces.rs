//! OpenTelemetry traces, decoded from the OTLP that the relay sends.

use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::trace::v1::Span;
use prost::Message;
use serde_json::json;

use crate::support::{Receiver, Relay, Setup, Store, Webhook, hookhold, http, now, on_both_stores};

const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
const SENDERS_SPAN: &str = "00f067aa0ba902b7";

on_both_stores!(one_trace_covers_ingest_the_wait_and_each_attempt_across_a_restart);

async fn start(setup: &Setup, collector: &Receiver) -> Relay {
    setup.write();
    let mut command = hookhold(setup.dir(), &["serve"]);
    command.env(
        "OTEL_EXPORTER_OTLP_ENDPOINT",
        format!("http://{}", collector.address),
    );
    setup
        .start_as(command.env("OTEL_BSP_SCHEDULE_DELAY", "50"))
        .await
}

async fn post(relay: &Relay, traceparent: &str) {
    let mut request = Webhook::unique().request(now());
    request
        .headers_mut()
        .insert("traceparent", traceparent.parse().unwrap());
    request
        .headers_mut()
        .insert("tracestate", "vendor=1".parse().unwrap());
    assert_eq!(http::send(relay.ingest, request).await.status, 200);
}

fn spans(collector: &Receiver) -> Vec<Span> {
    let mut spans = Vec::new();
    for request in collector.requests() {
        assert_eq!(
            (&*request.uri, request.header("content-type")),
            ("/v1/traces", Some("application/x-protobuf"))
        );
        for exported in ExportTraceServiceRequest::decode(request.body)
            .unwrap()
            .resource_spans
        {
            assert!(format!("{:?}", exported.resource).contains("\"hookhold\""));
            spans.extend(
                exported
                    .scope_spans
                    .into_iter()
                    .flat_map(|scope| scope.spans),
            );
        }
    }
    spans.sort_by_key(|span| (span.name.clone(), span.start_time_unix_nano));
    spans
}

async fn one_trace_covers_ingest_the_wait_and_each_attempt_across_a_restart(store: Store) {
    let app = Receiver::start();
    let collector = Receiver::start();
    let setup = Setup::to(&app).on(&store);
    let relay = start(&setup, &collector).await;
    relay.api_post("targets/app/pause", json!({})).await;
    post(&relay, &format!("00-{TRACE}-{SENDERS_SPAN}-01")).await;
    relay.stop().await;

    let relay = start(&setup, &collector).await;
    app.reply(|request| {
        if request.header("hookhold-attempt") == Some("1") {
            500
        } else {
            200
        }
    });
    relay.api_post("targets/app/resume", json!({})).await;
    relay.drain().await;
    relay.stop().await;

    let spans = spans(&collector);
    let [first, second, ingest, wait] = &spans[..] else {
        panic!("{spans:#?}")
    };
    assert_eq!(
        [first, second, ingest, wait].map(|span| &*span.name),
        ["attempt", "attempt", "ingest", "wait"]
    );
    assert!(
        spans
            .iter()
            .all(|span| hex::encode(&span.trace_id) == TRACE)
    );
    assert_eq!(hex::encode(&ingest.parent_span_id), SENDERS_SPAN);
    assert!(
        [first, second, wait]
            .iter()
            .all(|span| span.parent_span_id == ingest.span_id)
    );
    assert_eq!(wait.end_time_unix_nano, first.start_time_unix_nano);
    assert_eq!(first.status.as_ref().unwrap().message, "answered 500");
    for (request, span) in app.requests().iter().zip([first, second]) {
        let traceparent = format!("00-{TRACE}-{}-01", hex::encode(&span.span_id));
        assert_eq!(
            (request.header("traceparent"), request.header("tracestate")),
            (Some(&*traceparent), Some("vendor=1"))
        );
    }
}

#[tokio::test]
async fn the_senders_context_is_passed_on_while_traces_are_off() {
    let app = Receiver::start();
    let relay = Setup::to(&app)
        .with("targets.app.body = '{}'")
        .start()
        .await;
    let traceparent = format!("00-{TRACE}-{SENDERS_SPAN}-01");
    post(&relay, &traceparent).await;
    assert_eq!(
        app.wait_for_requests(1).await[0].header("traceparent"),
        Some(&*traceparent)
    );
}

#[tokio::test]
async fn an_unsampled_trace_is_not_exported_and_a_malformed_context_starts_a_new_one() {
    let app = Receiver::start();
    let collector = Receiver::start();
    let relay = start(&Setup::to(&app), &collector).await;
    post(&relay, &format!("00-{TRACE}-{SENDERS_SPAN}-00")).await;
    post(&relay, "nonsense").await;
    relay.drain().await;
    relay.stop().await;
    let spans = spans(&collector);
    assert_eq!(spans.len(), 3);
    assert!(
        spans
            .iter()
            .all(|span| span.trace_id == spans[0].trace_id && hex::encode(&span.trace_id) != TRACE)
    );
}

#[tokio::test]
async fn a_collector_that_is_down_is_reported_and_harms_nothing() {
    let app = Receiver::start();
    let mut collector = Receiver::stopped();
    let relay = start(&Setup::to(&app), &collector).await;
    let ids = relay.accept_many(50).await;
    relay.drain().await;
    assert_eq!(app.delivered_ids(), ids);
    relay.diagnostic("traces_failing").await;
    collector.listen();
    relay.accept_many(1).await;
    relay.wait_until_well().await;
}
