//! The conditions of a search that only an event's body can decide.

use std::sync::{Arc, OnceLock};

use crate::json;
use crate::model::StoredEvent;
use crate::payload::{Body, SearchText};
use crate::template::{self, Fields};

#[derive(Clone, Debug, Default)]
pub struct ContentFilter {
    texts: Vec<SearchText>,
    expression: Option<template::Filter>,
    tool_call: Option<String>,
    /// Clones share this, so that whoever asked for a search can read it afterwards.
    first_failure: Arc<OnceLock<String>>,
}

impl ContentFilter {
    pub fn new(
        contains: Option<&str>,
        expression: Option<template::Filter>,
        tool_call: Option<String>,
    ) -> Self {
        let texts = contains.into_iter().chain(tool_call.as_deref());
        Self {
            texts: texts.map(SearchText::new).collect(),
            expression,
            tool_call,
            first_failure: Arc::default(),
        }
    }

    /// Says why an event was left out, if the expression has failed on one.
    pub fn failure(&self) -> Option<String> {
        self.first_failure.get().cloned()
    }

    pub fn is_empty(&self) -> bool {
        self.texts.is_empty() && self.expression.is_none()
    }

    /// Whether [`Self::may_match`] can rule an event out. It is much cheaper than [`Self::has_fields`].
    pub fn has_quick_test(&self) -> bool {
        !self.texts.is_empty()
            || self
                .expression
                .as_ref()
                .is_some_and(|filter| !filter.precheck.is_empty())
    }

    pub fn tests_fields(&self) -> bool {
        self.expression.is_some() || self.tool_call.is_some()
    }

    pub fn may_match(&self, body: Body) -> bool {
        self.texts.iter().all(|text| text.is_in(body))
            && self
                .expression
                .as_ref()
                .is_none_or(|filter| !filter.precheck.rules_out(body))
    }

    /// An event on which the expression fails does not match. The search goes on, since it meets events of every shape.
    pub fn has_fields(&self, stored: &StoredEvent) -> bool {
        let passes = |expression: &template::Filter| {
            let fields = Fields::new(&stored.event, Some(&stored.public_id), stored.received_at);
            expression.selects(&fields).unwrap_or_else(|cause| {
                let id = &stored.public_id;
                self.first_failure.get_or_init(|| {
                    format!("the events on which `where` fails are left out. On {id}, {cause}")
                });
                false
            })
        };
        let is_about =
            |call: &String| tool_call_id(stored.event.encoded_body()).as_ref() == Some(call);
        self.tool_call.as_ref().is_none_or(is_about) && self.expression.as_ref().is_none_or(passes)
    }
}

/// A call's updates and its result both name it in this field.
fn tool_call_id(body: Body) -> Option<String> {
    let document = body.decode().ok()?;
    let [data] = json::fields(&document.text, ["data"])?;
    let [id] = json::fields(data?.get(), ["tool_call_id"])?;
    json::string(id).map(Into::into)
}
