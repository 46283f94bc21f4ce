//! The conditions of a search that only an event's body can decide.

use crate::json;
use crate::model::StoredEvent;
use crate::payload::{Body, SearchText};
use crate::template::{self, Fields};

#[derive(Clone, Debug, Default)]
pub struct ContentFilter {
    texts: Vec<SearchText>,
    expression: Option<template::Filter>,
    tool_call: Option<String>,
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
        }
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
                .is_some_and(|it| !it.precheck.is_empty())
    }

    pub fn tests_fields(&self) -> bool {
        self.expression.is_some() || self.tool_call.is_some()
    }

    pub fn may_match(&self, body: Body) -> bool {
        self.texts.iter().all(|text| text.is_in(body))
            && self
                .expression
                .as_ref()
                .is_none_or(|it| !it.precheck.rules_out(body))
    }

    /// An event on which the expression fails does not match, since most events lack the fields of any one type.
    pub fn has_fields(&self, stored: &StoredEvent) -> bool {
        let passes = |expression: &template::Filter| {
            let fields = Fields::new(&stored.event, Some(&stored.public_id), stored.received_at);
            expression.passes(&fields).unwrap_or(false)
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
