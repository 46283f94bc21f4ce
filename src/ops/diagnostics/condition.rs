//! A condition as a rule states it, before it is given its start time.

use crate::ops::views::{Diagnostic, DiagnosticCode, Severity};
use crate::text;
use crate::time::Timestamp;

#[derive(Clone, Debug)]
pub struct Condition {
    pub(super) diagnostic: Diagnostic,
    /// Set if the store knows when the condition began. Otherwise it began when this process first saw it.
    pub(super) since: Option<Timestamp>,
}

impl Condition {
    pub(super) fn warning(
        code: DiagnosticCode,
        summary: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Self {
        let summary = summary.into();
        Self {
            diagnostic: Diagnostic {
                key: code.to_string(),
                code,
                severity: Severity::Warning,
                summary_for_log: summary.clone(),
                summary,
                remedy: remedy.into(),
                ..Diagnostic::default()
            },
            since: None,
        }
    }

    pub(super) fn critical(
        code: DiagnosticCode,
        summary: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Self {
        let mut condition = Self::warning(code, summary, remedy);
        condition.diagnostic.severity = Severity::Critical;
        condition
    }

    /// Appends a cause that is in the relay's own words.
    pub(super) fn because(self, cause: &str) -> Self {
        let mut condition = self.quoting(cause);
        condition
            .diagnostic
            .summary_for_log
            .clone_from(&condition.diagnostic.summary);
        condition
    }

    /// Appends a cause that a sender, a target or a worker may have written. It could quote an event, so it is
    /// left out of the log.
    pub(super) fn quoting(mut self, cause: &str) -> Self {
        self.diagnostic.summary += &format!(": {}", text::line(cause, 600));
        self
    }

    pub(super) fn keyed(mut self, key: impl Into<String>) -> Self {
        self.diagnostic.key = key.into();
        self
    }

    pub(super) fn about(self, subject: &str) -> Self {
        let key = format!("{}:{subject}", self.diagnostic.code);
        self.keyed(key)
    }

    pub(super) fn about_target(mut self, name: &str) -> Self {
        self.diagnostic.target = Some(name.into());
        self.about(name)
    }

    pub(super) fn about_source(mut self, name: &str) -> Self {
        self.diagnostic.source = Some(name.into());
        self.about(name)
    }

    pub(super) fn with_event(mut self, id: &str) -> Self {
        self.diagnostic.event = Some(id.into());
        self
    }

    pub(super) fn since(self, since: impl Into<Option<Timestamp>>) -> Self {
        Self {
            since: since.into(),
            ..self
        }
    }
}
