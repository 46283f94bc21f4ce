//! The conditions of the process itself. None of them needs the store to be readable.

use std::collections::BTreeMap;
use std::time::Duration;

use bytesize::ByteSize;

use super::condition::Condition;
use crate::acme;
use crate::ops::views::{AlertStatus, DiagnosticCode};
use crate::store::{Eviction, Health};
use crate::text::counted;
use crate::time::{Timestamp, format_duration};

/// The key of the condition that the store cannot take events, whatever the cause.
pub const STORE_KEY: &str = "store";

const RELOAD_SPREADS_WITHIN: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct RelaySnapshot {
    pub store: Health,
    /// Why the status could not be read from the store.
    pub read_failure: Option<String>,
    pub ingest_stopped: bool,
    pub stopping: bool,
    pub certificate: Option<acme::Report>,
    pub reload_failure: Option<String>,
    pub needs_restart: Vec<String>,
    pub difference: Option<Difference>,
    pub failed_tasks: BTreeMap<String, String>,
    pub alerts: BTreeMap<String, AlertStatus>,
    pub dropped_log_lines: Option<u64>,
    pub trace_failure: Option<String>,
}

/// The sources and targets that another replica has configured differently.
#[derive(Clone)]
pub struct Difference {
    pub keys: Vec<String>,
    pub since: Timestamp,
}

impl Difference {
    pub fn has_lasted(&self, now: Timestamp) -> bool {
        now.since(self.since) >= RELOAD_SPREADS_WITHIN
    }

    pub fn summary(&self) -> String {
        format!("The replicas' configs differ in {}", self.keys.join(", "))
    }

    pub fn remedy(&self) -> String {
        format!(
            "Give them all the same config, and run `hookhold reload`. {}",
            self.how_to_route()
        )
    }

    pub fn how_to_route(&self) -> String {
        format!(
            "To send each target the events that it has missed meanwhile, run `hookhold replay --missed --since {}`.",
            self.since - RELOAD_SPREADS_WITHIN
        )
    }
}

/// It lasts for a day after the last eviction, or until a reload, which may have raised `max_size`.
pub fn of_eviction(
    eviction: Eviction,
    retention: Duration,
    configured_at: Timestamp,
    now: Timestamp,
) -> Option<Condition> {
    let seconds = |span: Duration| format_duration(span.as_secs() as i64);
    let summary = format!(
        "Finished events are removed early to make room for new ones, so {} of history is left, and not {}",
        seconds(now.since(eviction.through)),
        seconds(retention)
    );
    let remedy = "Raise max_size or free some disk space, or shorten retention to match. No undelivered event is removed.";
    (eviction.at >= configured_at && now.since(eviction.at) < Duration::from_hours(24))
        .then(|| Condition::warning(DiagnosticCode::HistoryShortened, summary, remedy))
}

pub fn of_relay(facts: &RelaySnapshot, now: Timestamp) -> Vec<Condition> {
    let mut conditions = of_store(facts);
    if facts.stopping {
        conditions.push(Condition::warning(
            DiagnosticCode::Stopping,
            "The relay is stopping",
            "Start it again, unless another replica takes its place.",
        ));
    }
    if facts.ingest_stopped {
        conditions.push(Condition::critical(
            DiagnosticCode::IngestStopped,
            "Not accepting events: ingest was stopped by `hookhold drain --stop-ingest`",
            "Restart the relay, or run `hookhold resume --ingest`.",
        ));
    }
    conditions.extend(
        facts
            .certificate
            .as_ref()
            .and_then(|report| of_certificate(report, now)),
    );
    if let Some(cause) = &facts.reload_failure {
        let summary = "The last reload failed, so the previous config is still in use";
        let remedy =
            "Fix the config, and run `hookhold reload`. Until then, a restart would fail too.";
        conditions
            .push(Condition::warning(DiagnosticCode::ReloadFailed, summary, remedy).because(cause));
    }
    if !facts.needs_restart.is_empty() {
        let summary = format!(
            "The config has changes that a reload cannot apply: {}",
            facts.needs_restart.join(", ")
        );
        conditions.push(Condition::warning(
            DiagnosticCode::RestartNeeded,
            summary,
            "Restart the relay, or undo those changes.",
        ));
    }
    if let Some(difference) = facts
        .difference
        .as_ref()
        .filter(|difference| difference.has_lasted(now))
    {
        conditions.push(
            Condition::warning(
                DiagnosticCode::ConfigDiffers,
                difference.summary(),
                difference.remedy(),
            )
            .since(difference.since),
        );
    }
    for (name, alert) in &facts.alerts {
        let Some(cause) = &alert.error else { continue };
        let summary = format!("Alerts to {name} cannot be sent");
        let remedy = format!(
            "Check the settings under [alerts.{name}], and try them with `hookhold alert-test`."
        );
        conditions.push(
            Condition::warning(DiagnosticCode::AlertFailing, summary, remedy)
                .because(cause)
                .about(name),
        );
    }
    if let Some(total) = facts.dropped_log_lines {
        let summary = format!(
            "The log is not being read, so lines are dropped: {} so far",
            counted(total, "line")
        );
        let remedy = "Restart or speed up the program that reads the relay's standard error.";
        conditions.push(Condition::warning(
            DiagnosticCode::LogsDropped,
            summary,
            remedy,
        ));
    }
    if let Some(cause) = &facts.trace_failure {
        let remedy = "Check that OTEL_EXPORTER_OTLP_ENDPOINT is a collector's OTLP port for HTTP. Events are not affected.";
        conditions.push(
            Condition::warning(
                DiagnosticCode::TracesFailing,
                "Traces cannot be exported",
                remedy,
            )
            .because(cause),
        );
    }
    conditions
}

fn of_store(facts: &RelaySnapshot) -> Vec<Condition> {
    let usage = &facts.store.usage;
    let free_space = &*how_to_free_space(&facts.store);
    let mut conditions = Vec::new();
    if let Some(cause) = facts
        .store
        .problem()
        .as_ref()
        .or(facts.read_failure.as_ref())
    {
        let (code, remedy) = match usage.full {
            Some(_) => (DiagnosticCode::StoreFull, free_space),
            None => (
                DiagnosticCode::StoreFailing,
                "Check the database and its disk. Senders get 503 until it works again.",
            ),
        };
        conditions.push(
            Condition::critical(code, "Not accepting events", remedy)
                .because(cause)
                .keyed(STORE_KEY),
        );
    } else {
        // Every task fails while the store does, and that has just been said.
        for (task, cause) in &facts.failed_tasks {
            let remedy = "Check the database. The relay keeps trying.";
            let condition = Condition::warning(
                DiagnosticCode::TaskFailing,
                format!("The relay cannot {task}"),
                remedy,
            );
            conditions.push(condition.because(cause).about(&task.replace(' ', "_")));
        }
    }
    if facts.store.is_short_of_space() {
        let summary = "The store is nearly full, and has little history to remove. Once it is full, all new events are refused";
        conditions.push(Condition::warning(
            DiagnosticCode::StoreNearlyFull,
            summary,
            free_space,
        ));
    }
    if usage.wal_held {
        let size = ByteSize::b(usage.wal_bytes);
        let summary = format!(
            "A long read is holding the write-ahead log, which has grown to {size} and cannot be reused"
        );
        let remedy = "Close the program that has hookhold.db open, or let the backup finish. The log then shrinks by itself.";
        conditions.push(Condition::warning(DiagnosticCode::WalHeld, summary, remedy));
    }
    conditions
}

/// It names only what would help.
fn how_to_free_space(store: &Health) -> String {
    let usage = &store.usage;
    let is_limit_nearer = usage.usable_bytes.is_some_and(|usable| {
        usage
            .disk_free_bytes
            .is_none_or(|free| usable.saturating_sub(usage.used) <= free)
    });
    let mut remedy = match is_limit_nearer {
        true => "Raise max_size, and run `hookhold reload`.",
        false => "Free some disk space.",
    }
    .to_owned();
    if store.has_backlog {
        remedy += " Or deliver or cancel the pending and dead events.";
    }
    if usage.wal_bytes > usage.used {
        remedy += " Most of the space is the write-ahead log, so close any program that is reading hookhold.db.";
    }
    remedy
}

fn of_certificate(report: &acme::Report, now: Timestamp) -> Option<Condition> {
    let domains = report.domains.join(", ");
    let remedy =
        "Check that port 443 of each domain reaches the ingest listener. The relay keeps trying.";
    let (is_usable, summary, cause) = match (report.expires_at, report.error.as_deref()) {
        (Some(_), None) => return None,
        (None, error) => {
            let summary =
                format!("There is no certificate for {domains} yet, so senders cannot connect");
            (false, summary, error.unwrap_or("it is being ordered"))
        }
        (Some(at), Some(error)) => {
            let expires = if at > now { "expires" } else { "expired" };
            let summary = format!(
                "The certificate for {domains} {expires} {}, and renewing it is failing",
                at.relative_to(now)
            );
            (at > now, summary, error)
        }
    };
    let condition = if is_usable {
        Condition::warning(DiagnosticCode::CertificateFailing, summary, remedy)
    } else {
        Condition::critical(DiagnosticCode::CertificateMissing, summary, remedy)
    };
    Some(condition.because(cause))
}
