//! Prints one line for each event, with the app's status and the time that the app took.

use std::io;

use serde_json::json;

use super::app::Outcome;
use crate::cli::client::print_json;
use crate::cli::output::{outln, sanitize};
use crate::text;
use crate::time::{Clock, millis};

/// A copy has the event's type. A pulled delivery does not, but it has the number of its attempt.
pub enum Subject<'a> {
    Type(&'a str),
    Attempt(i64),
}

pub struct Report<'a> {
    pub event_id: &'a str,
    pub source: &'a str,
    pub subject: Subject<'a>,
    pub outcome: &'a Outcome,
}

impl Report<'_> {
    pub fn print(&self, as_json: bool) -> io::Result<()> {
        let Self {
            event_id,
            source,
            subject,
            outcome,
        } = self;
        let at = Clock::default().timestamp().to_string();
        let duration = millis(outcome.duration);
        let response = outcome.response.as_ref();
        let status = response.ok().map(|response| response.status.as_u16());
        let error = match response {
            Ok(response) if response.status.is_success() => None,
            Ok(response) => Some(response.text.clone()),
            Err(cause) => Some(cause.to_string()),
        };
        let (key, value, shown) = match subject {
            Subject::Type(name) => ("type", json!(name), text::line(name, 60)),
            Subject::Attempt(number) => ("attempt", json!(number), format!("attempt {number}")),
        };
        if as_json {
            let line = json!({
                "at": at, "id": event_id, "source": source, key: value,
                "status": status, "duration_ms": duration, "error": error,
            });
            return print_json(&line.to_string());
        }
        let status = status.map_or("---".into(), |status| status.to_string());
        let error = error.unwrap_or_default();
        let line =
            format!("{at}  {status}  {duration:>4} ms  {event_id}  {source}  {shown}  {error}");
        outln!("{}", sanitize(line.trim_end()))
    }
}
