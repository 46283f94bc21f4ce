//! The result of the latest sweep, and requests for a new one.
//!
//! Both go through the store, because the replica that an operator talks to may not be the one that sweeps.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::store::{self, Store};
use crate::time::Timestamp;

const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// The result of one sweep. It is stored as JSON, so the serialized field names must not change.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct Report {
    pub finished_at: Timestamp,
    pub requests: u64,
    pub recovered: u64,
    pub error: Option<String>,
    /// Events created before this time were skipped.
    pub since: Option<Timestamp>,
    /// Whether something was skipped because it is newer than `grace`.
    pub skipped_recent: bool,
    /// How many sweeps had been requested when this one began.
    #[serde(rename = "asked")]
    pub(super) sweeps_requested: i64,
    /// The end of Omnara's `Retry-After`. It is stored so that it is still obeyed after a restart or a reload.
    #[serde(rename = "quiet_until")]
    pub(super) not_before: Timestamp,
}

impl Report {
    /// Adds up the reports of the parts of a sweep.
    pub(super) fn combine<'a>(parts: impl IntoIterator<Item = &'a Self>) -> Self {
        let sum = parts.into_iter().cloned().reduce(|sum, part| Self {
            finished_at: sum.finished_at.max(part.finished_at),
            requests: sum.requests + part.requests,
            recovered: sum.recovered + part.recovered,
            error: sum.error.or(part.error),
            since: sum.since.or(part.since),
            skipped_recent: sum.skipped_recent || part.skipped_recent,
            sweeps_requested: sum.sweeps_requested.min(part.sweeps_requested),
            not_before: sum.not_before.max(part.not_before),
        });
        sum.unwrap_or_default()
    }
}

/// An operator's request for a sweep. It is stored as JSON if it has a `since`.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct SweepRequest {
    pub number: i64,
    /// Replaces the configured `since` for this sweep.
    pub since: Option<Timestamp>,
}

/// The name of a source's lease and of its sweep requests. It also prefixes the source's metadata keys.
pub fn subject(source: &str) -> String {
    format!("backfill {source}")
}

async fn load<T: for<'de> Deserialize<'de>>(
    store: &Store,
    source: &str,
    name: &str,
) -> store::Result<Option<T>> {
    let json = store
        .metadata(format!("{} {name}", subject(source)))
        .await?;
    Ok(json.and_then(|json| serde_json::from_str(&json).ok()))
}

async fn store_json(
    store: &Store,
    source: &str,
    name: &str,
    value: &impl Serialize,
) -> store::Result<()> {
    let json = serde_json::to_string(value).unwrap_or_default();
    store
        .set_metadata(format!("{} {name}", subject(source)), json)
        .await
}

pub async fn last_report(store: &Store, source: &str) -> store::Result<Option<Report>> {
    load(store, source, "report").await
}

pub async fn save(store: &Store, source: &str, report: &Report) -> store::Result<()> {
    store_json(store, source, "report", report).await
}

/// A requested sweep's report is kept apart, so that the next regular sweep cannot replace it before it is read.
pub async fn save_answer(store: &Store, source: &str, report: &Report) -> store::Result<()> {
    store_json(store, source, "answer", report).await
}

pub async fn requests_served(store: &Store, source: &str) -> store::Result<i64> {
    let answer: Option<Report> = load(store, source, "answer").await?;
    Ok(answer.map_or(0, |report| report.sweeps_requested))
}

/// Combines the requests that have been made since the one with the number `known`.
pub async fn next_request(
    store: &Store,
    source: &str,
    known: i64,
) -> store::Result<Option<SweepRequest>> {
    let number = store.agents.sweep_requests(subject(source).into()).await?;
    if number <= known {
        return Ok(None);
    }
    let with_since: Option<SweepRequest> = load(store, source, "since").await?;
    let since = with_since
        .filter(|request| request.number > known)
        .and_then(|request| request.since);
    Ok(Some(SweepRequest { number, since }))
}

/// Asks the replica that holds the lease to sweep now, and waits for a sweep that began after the request.
pub async fn sweep_now(
    store: &Store,
    source: &str,
    since: Option<Timestamp>,
) -> store::Result<Report> {
    if since.is_some() {
        let number = store.agents.sweep_requests(subject(source).into()).await? + 1;
        store_json(store, source, "since", &SweepRequest { number, since }).await?;
    }
    let requested = store.agents.request_sweep(subject(source).into()).await?;
    loop {
        let answer: Option<Report> = load(store, source, "answer").await?;
        if let Some(report) = answer.filter(|report| report.sweeps_requested >= requested) {
            return Ok(report);
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_counts_as_served_only_once_every_part_of_the_sweep_has_seen_it() {
        let part = |sweeps_requested, error: Option<&str>| Report {
            recovered: 2,
            sweeps_requested,
            error: error.map(Into::into),
            not_before: Timestamp::from_millis(sweeps_requested),
            ..Report::default()
        };
        let sum = Report::combine(&[part(7, None), part(6, Some("refused"))]);
        assert_eq!(
            (
                sum.recovered,
                sum.sweeps_requested,
                sum.not_before.as_millis()
            ),
            (4, 6, 7)
        );
        assert_eq!(sum.error.as_deref(), Some("refused"));
    }
}
