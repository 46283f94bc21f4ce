//! The message that reports the outcome of an action.
//!
//! It is kept in the store, and the redirect's URL only names it. A crafted link therefore cannot make the
//! dashboard say anything, any replica can show it, and it does not return on a reload or on Back.

use serde::{Deserialize, Serialize};

use super::button::Button;
use super::format;
use crate::ops::Ops;
use crate::ops::actions::Summary;
use crate::ops::error::Result;

/// The query parameter that names a notice.
pub const PARAMETER: &str = "notice";
/// Follows a notice's id if its form was sent again, and so was not applied this time.
pub const REPEATED: &str = "-repeated";

#[derive(Deserialize, Serialize)]
pub struct Notice {
    pub text: String,
    /// Set if the action did less than the user would expect.
    pub is_warning: bool,
    pub undo: Option<Button>,
}

impl Notice {
    pub fn of(summary: Summary) -> Self {
        let items = Some(summary.items.join(", ")).filter(|items| !items.is_empty());
        let problems: Vec<_> = summary
            .caveats
            .into_iter()
            .chain(summary.warnings)
            .chain(summary.failure)
            .collect();
        let is_warning = !problems.is_empty();
        let parts = summary.sentences.into_iter().chain(items).chain(problems);
        let sentences: Vec<_> = parts
            .map(|part| format::sentence(&format::line(&part)))
            .collect();
        Self {
            is_warning,
            ..Self::done(sentences.join(" "))
        }
    }

    pub fn followed_by(mut self, sentences: Vec<String>) -> Self {
        self.text = [vec![self.text], sentences].concat().join(" ");
        self
    }

    pub fn done(text: impl Into<String>) -> Self {
        Self {
            text: text.into(),
            is_warning: false,
            undo: None,
        }
    }

    pub fn warning(text: impl Into<String>) -> Self {
        Self {
            is_warning: true,
            ..Self::done(text)
        }
    }

    /// Saves this as the outcome of a submission that has been started.
    pub async fn save(&self, ops: &Ops, id: &str) -> Result<()> {
        let outcome = serde_json::to_string(self).ok();
        ops.finish_form(id, outcome).await
    }

    pub async fn take(ops: &Ops, id: &str) -> Option<Self> {
        let repeated = id.strip_suffix(REPEATED);
        let outcome = ops.take_form_outcome(repeated.unwrap_or(id)).await.ok()??;
        let mut notice: Self = serde_json::from_str(&outcome).ok()?;
        if repeated.is_some() {
            notice.text += " That was done by an earlier click on the same button, so this click changed nothing.";
        }
        Some(notice)
    }
}

/// Adds a notice to a page's URL. The URL's fragment, or else the notice itself, gets the focus.
pub fn link_to(page: &str, id: &str) -> String {
    let (page, fragment) = page.split_once('#').unwrap_or((page, "notice"));
    let (path, query) = page.split_once('?').unwrap_or((page, ""));
    let notice = format!("{PARAMETER}={id}");
    let pairs = query
        .split('&')
        .filter(|pair| !pair.is_empty() && id_in(pair).is_none());
    let query = pairs.chain([&*notice]).collect::<Vec<_>>().join("&");
    format!("{path}?{query}#{fragment}")
}

/// The id in one `name=value` pair of a query, if that pair names a notice.
pub fn id_in(pair: &str) -> Option<&str> {
    pair.strip_prefix(PARAMETER)?.strip_prefix('=')
}
