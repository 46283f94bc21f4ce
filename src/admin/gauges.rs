//! `/metrics`. What is in the store is read at each scrape, from its tallies.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::response::IntoResponse;
use metrics::{counter, gauge};

use super::Admin;
use super::views::{LaneState, Status};
use crate::telemetry;

const STATUS_WITHIN: Duration = Duration::from_secs(3);

/// The recorder keeps each histogram sample until this runs.
pub async fn keep_recorder_tidy() {
    while let Some(recorder) = telemetry::recorder() {
        tokio::time::sleep(Duration::from_secs(2)).await;
        recorder.run_upkeep();
    }
}

pub async fn scrape(State(admin): State<Arc<Admin>>) -> impl IntoResponse {
    // With the store away, the rest is worth all the more.
    if let Ok(Ok(status)) = tokio::time::timeout(STATUS_WITHIN, admin.status()).await {
        set_from(&status);
    }
    let store = admin.store_status();
    gauge!("hookhold_ready").set(u8::from(admin.ingest.unready().is_none()));
    gauge!("hookhold_store_bytes").set(store.bytes as f64);
    gauge!("hookhold_store_wal_bytes").set(store.wal_bytes as f64);
    gauge!("hookhold_store_max_bytes").set(store.max_bytes.unwrap_or(0) as f64);
    gauge!("hookhold_store_nearly_full").set(u8::from(store.nearly_full));
    if let Some(free) = store.disk_free_bytes {
        gauge!("hookhold_store_disk_free_bytes").set(free as f64);
    }
    let text = telemetry::recorder().map(|recorder| recorder.render()).unwrap_or_default();
    ([(http::header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text)
}

fn set_from(status: &Status) {
    for (name, target) in &status.targets {
        let labels = [("target", name.clone())];
        gauge!("hookhold_deliveries_pending", &labels).set(target.pending as f64);
        gauge!("hookhold_deliveries_dead", &labels).set(target.dead as f64);
        gauge!("hookhold_oldest_pending_seconds", &labels).set(target.oldest_pending_seconds);
        gauge!("hookhold_target_held_bytes", &labels).set(target.held_bytes as f64);
        for state in [LaneState::Healthy, LaneState::Holding, LaneState::Paused] {
            gauge!("hookhold_lane_state", "target" => name.clone(), "state" => state.name())
                .set(u8::from(target.state == state));
        }
    }
    for (name, source) in &status.sources {
        let labels = [("source", name.clone())];
        // A series that is born at 1 hides its first increase.
        counter!("hookhold_events_accepted_total", &labels).increment(0);
        counter!("hookhold_events_duplicate_total", &labels).increment(0);
        counter!("hookhold_events_backfilled_total", &labels).increment(0);
        for reason in
            ["missing_signature", "bad_signature", "expired_timestamp", "payload_too_large", "unavailable"]
        {
            counter!("hookhold_requests_refused_total", "source" => name.clone(), "reason" => reason)
                .increment(0);
        }
        gauge!("hookhold_events_unrouted", &labels).set(source.unrouted as f64);
        gauge!("hookhold_gaps", &labels).set(source.gaps.unwrap_or(0) as f64);
        gauge!("hookhold_gap_events", &labels).set(source.missing.unwrap_or(0) as f64);
        gauge!("hookhold_backfill_failing", &labels)
            .set(u8::from(source.backfill.as_ref().is_some_and(|it| it.error.is_some())));
    }
    counter!("hookhold_connections_evicted_total").increment(0);
}
