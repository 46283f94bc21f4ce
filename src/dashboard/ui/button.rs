//! A button that posts a form of its own.

use serde::{Deserialize, Serialize};

#[derive(Default, Deserialize, Serialize)]
pub struct Button {
    /// It differs between buttons that do different things, so that a refresh never turns a focused button
    /// into another one.
    pub id: String,
    pub label: String,
    /// What the button acts on. A screen reader says it after the label.
    pub subject: String,
    pub path: String,
    pub fields: Vec<(String, String)>,
    pub primary: bool,
}

impl Button {
    pub fn new(label: &str, subject: &str, path: String) -> Self {
        Self {
            id: format!("{label}-{subject}").replace(' ', "-"),
            label: label.into(),
            subject: subject.into(),
            path,
            ..Self::default()
        }
    }

    pub fn field(mut self, name: &str, value: impl ToString) -> Self {
        self.fields.push((name.into(), value.to_string()));
        self
    }

    pub fn primary_if(self, primary: bool) -> Self {
        Self { primary, ..self }
    }
}
