//! Writes the relay's log to standard error, as text or as JSON lines.
//!
//! A thread of its own does the writing, so a reader that stalls cannot stop the relay. Lines that do not fit
//! into that thread's queue are dropped and counted.

use std::io::IsTerminal;
use std::sync::OnceLock;

use tracing::level_filters::LevelFilter;
use tracing_appender::non_blocking::{ErrorCounter, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

const QUEUED_LINES: usize = 4096;

static DROPPED: OnceLock<ErrorCounter> = OnceLock::new();

/// Dropping the guard writes the lines that are still queued, within about a second.
pub fn start_logs(level: LevelFilter, json: bool) -> WorkerGuard {
    let (writer, guard) = NonBlockingBuilder::default()
        .buffered_lines_limit(QUEUED_LINES)
        .thread_name("log-writer")
        .finish(std::io::stderr());
    DROPPED.get_or_init(|| writer.error_counter());
    // Logs from libraries are dropped at every level, because they could contain headers and bodies.
    let logs = tracing_subscriber::registry().with(Targets::new().with_target("hookhold", level));
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(writer)
        .with_target(false)
        .log_internal_errors(false);
    let color = std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    let _ = if json {
        logs.with(lines.json().flatten_event(true)).try_init()
    } else {
        logs.with(lines.with_ansi(color)).try_init()
    };
    guard
}

pub fn dropped_log_lines() -> u64 {
    DROPPED
        .get()
        .map_or(0, |counter| counter.dropped_lines() as u64)
}
