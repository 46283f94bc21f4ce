//! The filters of a list of events, as they are kept in its URL and offered in its form.

use axum::extract::FromRequestParts;
use http::request::Parts;
use serde::de::DeserializeOwned;

use crate::dashboard::ui::error::PageError;
use crate::dashboard::ui::page::link;
use crate::ops::error::{Error, Result};
use crate::ops::requests::EventQuery;

const PAGING: [&str; 2] = ["cursor", "after"];
const MAX_SUGGESTIONS: usize = 10;

/// The name and the value of each parameter that is not blank. A form also submits its empty fields.
#[derive(Clone)]
pub struct Filters(pub Vec<(String, String)>);

impl<S: Sync> FromRequestParts<S> for Filters {
    type Rejection = PageError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> std::result::Result<Self, PageError> {
        let pairs = url::form_urlencoded::parse(parts.uri.query().unwrap_or_default().as_bytes());
        let pairs = pairs.map(|(name, value)| {
            // In a search of bodies, a space at either end is part of the text.
            let value = if name == "contains" {
                &value
            } else {
                value.trim()
            };
            (name.into_owned(), value.to_owned())
        });
        let filters = Self(
            pairs
                .filter(|(_, value)| !value.trim().is_empty())
                .collect(),
        );
        filters.parse::<EventQuery>()?;
        Ok(filters)
    }
}

impl Filters {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0
            .iter()
            .find(|(key, _)| key == name)
            .map(|(_, value)| &**value)
    }

    pub fn with(&self, name: &str, value: impl ToString) -> Self {
        let mut filters = self.without(&[name]);
        filters.0.push((name.into(), value.to_string()));
        filters
    }

    pub fn without(&self, names: &[&str]) -> Self {
        let mut filters = self.clone();
        filters.0.retain(|(name, _)| !names.contains(&&**name));
        filters
    }

    /// The same filters, on the first page.
    pub fn unpaged(&self) -> Self {
        self.without(&PAGING)
    }

    pub fn link(&self, path: &str) -> String {
        link(path, &self.0)
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        let query = serde_urlencoded::to_string(&self.0).unwrap_or_default();
        serde_urlencoded::from_str(&query).map_err(|error| Error::invalid(error.to_string()))
    }
}

/// A filter with the values that it is known to take.
pub struct Choices {
    pub name: &'static str,
    pub label: &'static str,
    pub values: Vec<String>,
}

impl Choices {
    /// The values that contain `text` in any case. There are none if `text` is itself a value.
    pub fn similar_to(&self, text: &str) -> Vec<&str> {
        if self.values.iter().any(|value| value == text) {
            return Vec::new();
        }
        let text = text.to_lowercase();
        let similar = self
            .values
            .iter()
            .filter(|value| value.to_lowercase().contains(&text));
        similar.map(String::as_str).take(MAX_SUGGESTIONS).collect()
    }
}
