//! Makes the OpenTelemetry spans of an event: its ingest, its wait for each target, and each attempt.
//!
//! The context of the ingest span is stored with the event, and every later span is its child. One trace
//! therefore goes on across restarts and replicas. While no collector is set, [`tracer`] is `None` and nothing
//! else here runs.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{
    Span as _, SpanBuilder, SpanContext, SpanId, SpanKind, Status, TraceContextExt, TraceFlags,
    TraceId, TraceState, TracerProvider,
};
use opentelemetry::{Context, KeyValue};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider, Span, SpanExporter};
use sha2::{Digest, Sha256};

use crate::model::{Attempt, Delivery, NewEvent, Outcome, StoredEvent, TRACEPARENT};
use crate::time::Timestamp;

const LAST_EXPORT_TIMEOUT: Duration = Duration::from_secs(2);

static TRACER: OnceLock<Tracer> = OnceLock::new();

pub struct Tracer {
    provider: SdkTracerProvider,
    spans: SdkTracer,
}

pub fn tracer() -> Option<&'static Tracer> {
    TRACER.get()
}

/// The SDK reads the standard variables for the sampler, the batches and the resource. It exports from a thread
/// of its own, and drops spans while its queue is full.
pub fn start_traces(exporter: impl SpanExporter + 'static) {
    let mut resource = Resource::builder()
        .with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")));
    let name = Resource::builder().build().get(&"service.name".into());
    if name.is_none_or(|name| name.as_str().starts_with("unknown_service")) {
        resource = resource.with_service_name("hookhold");
    }
    let provider = SdkTracerProvider::builder()
        .with_resource(resource.build())
        .with_batch_exporter(exporter)
        .build();
    let spans = provider.tracer("hookhold");
    let _ = TRACER.set(Tracer { provider, spans });
}

fn system_time(time: Timestamp) -> SystemTime {
    SystemTime::UNIX_EPOCH + time.since(Timestamp::EPOCH)
}

/// The context has no span if `traceparent` is absent or malformed, and a span that is started in it begins a trace.
fn parse(traceparent: Option<&str>) -> Context {
    let headers: HashMap<String, String> = traceparent
        .map(|value| (TRACEPARENT.into(), value.into()))
        .into_iter()
        .collect();
    TraceContextPropagator::new().extract_with_context(&Context::new(), &headers)
}

fn traceparent_of(span: &Span) -> String {
    let context = span.span_context();
    format!(
        "00-{}-{}-{:02x}",
        context.trace_id(),
        context.span_id(),
        context.trace_flags()
    )
}

/// An event that has no stored context, such as a backfilled one, gets a trace that is derived from its id.
fn context_of(stored: &StoredEvent) -> Context {
    let context = parse(stored.event.traceparent());
    if context.has_active_span() {
        return context;
    }
    let digest: [u8; 32] = Sha256::digest(&stored.public_id).into();
    let trace = TraceId::from_bytes(std::array::from_fn(|at| digest[at]));
    let span = SpanId::from_bytes(std::array::from_fn(|at| digest[16 + at]));
    context.with_remote_span_context(SpanContext::new(
        trace,
        span,
        TraceFlags::SAMPLED,
        true,
        TraceState::NONE,
    ))
}

impl Tracer {
    /// Exports the spans that are still queued. It blocks.
    pub fn stop(&self) {
        let _ = self.provider.shutdown_with_timeout(LAST_EXPORT_TIMEOUT);
    }

    /// Starts the span of a verified request, and adds its context to the request's events.
    pub fn start_ingest(
        &self,
        traceparent: Option<&str>,
        arrived_at: Timestamp,
        events: &mut [NewEvent],
    ) -> IngestSpan {
        let mut attributes = vec![KeyValue::new("hookhold.events", events.len() as i64)];
        if let Some(NewEvent { event, .. }) = events.first() {
            attributes.extend([
                KeyValue::new("hookhold.source", event.source.clone()),
                KeyValue::new("hookhold.type", event.event_type.clone()),
                KeyValue::new("hookhold.webhook_id", event.webhook_id.clone()),
            ]);
        }
        let span = SpanBuilder::from_name("ingest")
            .with_kind(SpanKind::Server)
            .with_start_time(system_time(arrived_at))
            .with_attributes(attributes)
            .start_with_context(&self.spans, &parse(traceparent));
        let traceparent = traceparent_of(&span);
        for new in events {
            Arc::make_mut(&mut new.event).set_ingest_span(&traceparent);
        }
        IngestSpan(span)
    }

    /// Starts the span of an attempt, and makes the delivery carry its context to the target.
    pub fn start_attempt(
        &'static self,
        target: &Arc<str>,
        delivery: &mut Delivery,
        now: Timestamp,
    ) -> AttemptSpan {
        let parent = context_of(&delivery.stored);
        let attributes = [
            KeyValue::new("hookhold.target", target.clone()),
            KeyValue::new("hookhold.event_id", delivery.stored.public_id.clone()),
        ];
        let span = |name, at| {
            SpanBuilder::from_name(name)
                .with_start_time(system_time(at))
                .with_attributes(attributes.clone())
        };
        let mut attempt = span("attempt", now)
            .with_kind(SpanKind::Client)
            .start_with_context(&self.spans, &parent);
        attempt.set_attribute(KeyValue::new("hookhold.attempt", delivery.attempts + 1));
        delivery.traceparent = Some(traceparent_of(&attempt).into());
        let is_first = delivery.attempts == 0
            || delivery.replayed_at.is_some() && delivery.backoff.failures == 0;
        AttemptSpan {
            tracer: self,
            wait: is_first.then(|| span("wait", delivery.queued_at().min(now))),
            attempt,
            parent,
            started_at: now,
        }
    }
}

/// It ends when it is dropped.
pub struct IngestSpan(Span);

impl IngestSpan {
    pub fn stored(mut self, event_id: &str, duplicate: bool) {
        self.0.set_attributes([
            KeyValue::new("hookhold.event_id", event_id.to_owned()),
            KeyValue::new("hookhold.duplicate", duplicate),
        ]);
    }

    pub fn failed(mut self, cause: &str) {
        self.0.set_status(Status::error(cause.to_owned()));
    }
}

/// It ends when it is dropped.
pub struct AttemptSpan {
    tracer: &'static Tracer,
    attempt: Span,
    /// The time before the first attempt. It is recorded only once a request has reached the target.
    wait: Option<SpanBuilder>,
    parent: Context,
    started_at: Timestamp,
}

impl AttemptSpan {
    /// Only the status of a response is recorded, because its body could echo the event's.
    pub fn finish(mut self, attempt: &Attempt, outcome: Outcome) {
        let status = attempt
            .status
            .map(|status| KeyValue::new("http.response.status_code", i64::from(status)));
        self.attempt.set_attributes(status);
        if let Some(error) = &attempt.error {
            let description = attempt
                .status
                .map_or_else(|| error.clone(), |status| format!("answered {status}"));
            self.attempt.set_status(Status::error(description));
        }
        if outcome != Outcome::Unreachable {
            self.end_wait();
        }
    }

    /// Ends the span of a delivery that a worker has taken. The worker's own spans are its children.
    pub fn leased(mut self) {
        self.attempt
            .set_attribute(KeyValue::new("hookhold.leased", true));
        self.end_wait();
    }

    fn end_wait(&mut self) {
        if let Some(wait) = self.wait.take() {
            let mut wait = wait.start_with_context(&self.tracer.spans, &self.parent);
            wait.end_with_timestamp(system_time(self.started_at));
        }
    }
}
