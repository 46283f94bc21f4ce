//! Formats, signs and posts one alert.

use bytes::Bytes;
use http::HeaderMap;
use serde_json::json;

use super::alerts::AlertDestination;
use super::handle::Ops;
use super::views::{AlertFormat, Diagnostic, Severity, Time};
use crate::model::{Outcome, random_id};
use crate::signature::standard;
use crate::targets::Connection;

pub struct Alert {
    /// The `webhook-id`, which is the same for each try.
    id: String,
    pub is_resolved: bool,
    pub diagnostic: Diagnostic,
}

/// Why a destination did not take an alert.
pub struct NotTaken(pub String);

impl Alert {
    pub fn new(diagnostic: Diagnostic, is_resolved: bool) -> Self {
        Self {
            id: random_id("msg"),
            is_resolved,
            diagnostic,
        }
    }

    fn body(&self, format: AlertFormat) -> Bytes {
        let Diagnostic {
            summary,
            remedy,
            since,
            severity,
            ..
        } = &self.diagnostic;
        let text = match (self.is_resolved, severity) {
            (true, _) => format!("hookhold resolved: {summary}"),
            (false, Severity::Critical) => {
                format!("hookhold critical: {summary}\nSince {since}. {remedy}")
            }
            (false, Severity::Warning) => {
                format!("hookhold warning: {summary}\nSince {since}. {remedy}")
            }
        };
        let kind = if self.is_resolved {
            "alert.resolved"
        } else {
            "alert.firing"
        };
        let body = match format {
            AlertFormat::Json => json!({ "type": kind, "data": self.diagnostic }),
            AlertFormat::Slack => {
                json!({ "text": plain_slack_text(&text), "mrkdwn": false, "unfurl_links": false, "unfurl_media": false })
            }
        };
        body.to_string().into()
    }

    pub async fn send(&self, to: &AlertDestination, ops: &Ops) -> Result<(), NotTaken> {
        let body = self.body(to.format);
        let mut headers = HeaderMap::new();
        standard::add_headers(
            &mut headers,
            to.keys.iter(),
            &self.id,
            &body,
            ops.clock.timestamp(),
        );
        let exchange = to
            .upstream
            .post_json(headers, body, Connection::New, &ops.clock)
            .await;
        let is_sent = exchange.outcome == Outcome::Delivered;
        let outcome = if is_sent { "sent" } else { "failed" };
        metrics::counter!("hookhold_alerts_total", "alert" => to.name.clone(), "outcome" => outcome).increment(1);
        if !is_sent {
            return Err(NotTaken(exchange.attempt.error.unwrap_or_default()));
        }
        ops.alert_states.update(&to.name, |status| {
            status.last_sent_at = Some(Time(ops.clock.timestamp()))
        });
        Ok(())
    }
}

/// Slack makes a mention or a link only from `<…>`. Services that copy its format also act on a bare `@channel`, so
/// a zero-width space follows each `@`.
fn plain_slack_text(text: &str) -> String {
    text.replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('@', "@\u{200b}")
}
