//! The Prometheus recorder that collects the counters and histograms served at `/metrics`.

use std::sync::LazyLock;
use std::time::Duration;

use metrics::{describe_counter, describe_gauge, describe_histogram};
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusHandle};

/// Histogram bounds, in seconds, for one request or commit.
const DURATION_BUCKETS: [f64; 13] = [
    0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 3.0, 30.0,
];
/// Histogram bounds, in seconds, for a whole delivery, which can wait out days of retries.
const DELIVERY_LATENCY_BUCKETS: [f64; 13] = [
    0.005, 0.025, 0.1, 0.5, 1.0, 5.0, 15.0, 60.0, 300.0, 1800.0, 7200.0, 86_400.0, 604_800.0,
];

/// Returns the process's one recorder, installing it on first use. It is `None` if a program that embeds the
/// relay has installed its own recorder, which then receives these metrics.
pub fn recorder() -> Option<&'static PrometheusHandle> {
    static RECORDER: LazyLock<Option<PrometheusHandle>> = LazyLock::new(|| {
        let latency = Matcher::Full("hookhold_delivery_latency_seconds".into());
        let builder = PrometheusBuilder::new()
            .set_buckets(&DURATION_BUCKETS)
            .ok()?
            .set_buckets_for_metric(latency, &DELIVERY_LATENCY_BUCKETS)
            .ok()?;
        builder.install_recorder().ok().inspect(|_| describe())
    });
    RECORDER.as_ref()
}

/// Folds histogram samples into their buckets, for as long as it is polled. Without this, the recorder
/// would keep every sample in memory until the next scrape.
pub async fn maintain_recorder() {
    while let Some(recorder) = recorder() {
        tokio::time::sleep(Duration::from_millis(500)).await;
        recorder.run_upkeep();
    }
}

fn describe() {
    describe_counter!(
        "hookhold_tool_result_posts_total",
        "Posts of a tool call's result to Omnara, by outcome."
    );
    describe_counter!(
        "hookhold_handshakes_total",
        "Endpoint checks that the relay answered itself."
    );
    describe_counter!(
        "hookhold_events_accepted_total",
        "New events stored and acknowledged."
    );
    describe_counter!(
        "hookhold_events_duplicate_total",
        "Duplicates that were acknowledged and not forwarded."
    );
    describe_counter!(
        "hookhold_events_backfilled_total",
        "Events recovered from Omnara's API."
    );
    describe_counter!(
        "hookhold_requests_refused_total",
        "Requests refused, by error code."
    );
    describe_counter!(
        "hookhold_admin_requests_refused_total",
        "Requests to the admin listener that had no valid token, or that were not allowed."
    );
    describe_counter!(
        "hookhold_connections_evicted_total",
        "Connections closed to make room for new ones."
    );
    describe_counter!(
        "hookhold_events_recovered_total",
        "Events that `recover` accepted from refused requests."
    );
    describe_counter!(
        "hookhold_alerts_total",
        "Tries to send an alert, by outcome."
    );
    describe_counter!(
        "hookhold_log_lines_dropped_total",
        "Log lines that were dropped because the log was not being read."
    );
    describe_counter!("hookhold_attempts_total", "Delivery attempts, by outcome.");
    describe_gauge!(
        "hookhold_reload_failed",
        "1 if the last reload failed, so the previous config is still in use."
    );
    describe_histogram!(
        "hookhold_ack_duration_seconds",
        "Time from receiving a request's headers to acknowledging it."
    );
    describe_histogram!(
        "hookhold_commit_duration_seconds",
        "Duration of one commit, including the sync to disk."
    );
    describe_histogram!(
        "hookhold_attempt_duration_seconds",
        "Duration of one request to a target."
    );
    describe_histogram!(
        "hookhold_delivery_latency_seconds",
        "Time from receiving an event to delivering it."
    );
}
