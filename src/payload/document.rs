//! Decides what format a body is in, and converts it to JSON text.

use std::borrow::Cow;

use serde_json::Value;

use super::compression::decompress;
use super::error::Error;
use super::form::Form;
use super::media_type::{MediaType, Text};
use crate::json;

const FORM: &str = "application/x-www-form-urlencoded";
const JSON_LINES: [&str; 3] = [
    "application/x-ndjson",
    "application/ndjson",
    "application/jsonl",
];

/// A body as it was sent, with the headers that say how it is encoded.
#[derive(Clone, Copy)]
pub struct Body<'a> {
    pub bytes: &'a [u8],
    pub content_type: Option<&'a str>,
    pub content_encoding: Option<&'a str>,
}

pub struct Document<'a> {
    /// JSON, if the body was JSON or a form, and otherwise the body's own text. It has not been validated.
    pub text: Cow<'a, str>,
    pub is_form: bool,
    /// See [`Text::is_lossy`].
    pub is_lossy: bool,
    /// The form's own fields, if `text` was unwrapped from its `payload` field.
    pub outer_form: Option<Value>,
}

impl<'a> Body<'a> {
    /// The body as it was written, whatever its format.
    fn text(self, media_type: &MediaType) -> Result<Text<'a>, Error> {
        match decompress(self.bytes, self.content_encoding)? {
            Cow::Borrowed(bytes) => media_type.decode(bytes),
            Cow::Owned(bytes) => media_type.decode(&bytes).map(|decoded| Text {
                text: decoded.text.into_owned().into(),
                is_lossy: decoded.is_lossy,
            }),
        }
    }

    pub fn decode(self) -> Result<Document<'a>, Error> {
        let media_type = MediaType::parse(self.content_type);
        if media_type.essence() == "multipart/form-data" {
            let bytes = decompress(self.bytes, self.content_encoding)?;
            return Document::of_form(Form::multipart(
                &bytes,
                self.content_type.unwrap_or_default(),
            )?);
        }
        let Text { mut text, is_lossy } = self.text(&media_type)?;
        if is_form(&text, &media_type) {
            let mut form = Form::urlencoded(&text, &media_type)?;
            form.is_lossy |= is_lossy;
            return Document::of_form(form);
        }
        if JSON_LINES.contains(&media_type.essence()) {
            text = json_lines_to_array(&text).into();
        }
        Ok(Document {
            text,
            is_form: false,
            is_lossy,
            outer_form: None,
        })
    }

    /// The content type without its parameters, for use in messages.
    pub fn media_type(self) -> Option<String> {
        let media_type = MediaType::parse(self.content_type);
        Some(crate::text::line(media_type.essence(), 60)).filter(|essence| !essence.is_empty())
    }
}

impl Document<'_> {
    /// Says where and why the text is not JSON.
    pub fn syntax_error(&self) -> Option<String> {
        let error = json::validate(&self.text).err()?;
        Some(format!("the body is not valid JSON: {error}"))
    }

    /// GitHub, Slack and others send the JSON that they would otherwise post as the field `payload`.
    fn of_form(form: Form) -> Result<Self, Error> {
        let fields = Value::Object(form.fields);
        let payload = fields["payload"]
            .as_str()
            .filter(|payload| starts_like_json(payload));
        if let Some(Err(cause)) = payload.map(json::validate) {
            return Err(Error::InvalidPayloadField(cause.to_string()));
        }
        Ok(match payload.map(String::from) {
            Some(payload) => Self {
                text: payload.into(),
                is_form: true,
                is_lossy: form.is_lossy,
                outer_form: Some(fields),
            },
            None => Self {
                text: fields.to_string().into(),
                is_form: true,
                is_lossy: form.is_lossy,
                outer_form: None,
            },
        })
    }
}

fn starts_like_json(text: &str) -> bool {
    text.trim_start().starts_with(['{', '['])
}

/// The content outweighs the label, because curl labels JSON as a form and some senders label nothing.
fn is_form(text: &str, media_type: &MediaType) -> bool {
    if starts_like_json(text) {
        return false;
    }
    let is_name = |name: &str| {
        !name.is_empty()
            && name
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"_-.%[]".contains(&byte))
    };
    let looks_like_form = || {
        text.split_once('=').is_some_and(|(name, _)| is_name(name))
            && !text.trim_end().contains(char::is_whitespace)
    };
    media_type.essence() == FORM || (media_type.essence() != "text/plain" && looks_like_form())
}

fn json_lines_to_array(text: &str) -> String {
    let mut array = String::from("[");
    for line in text.lines().filter(|line| !line.trim().is_empty()) {
        array.extend([if array.len() > 1 { "," } else { "" }, line]);
    }
    array + "]"
}
