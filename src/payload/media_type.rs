//! Reads a `Content-Type`, and decodes text in the character set that it names.

use std::borrow::Cow;

use encoding_rs::{Encoding, UTF_8};
use mime::Mime;

use super::error::Error;
use crate::text;

pub struct Text<'a> {
    pub text: Cow<'a, str>,
    /// Whether some bytes were not valid in the character set, and so were replaced.
    pub is_lossy: bool,
}

/// A type that is missing or malformed counts as none.
pub struct MediaType(Option<Mime>);

impl MediaType {
    pub fn parse(content_type: Option<&str>) -> Self {
        // `mime` refuses a whole header for one space or one irregular parameter, so it gets only the two parts that matter.
        let mut parts = content_type
            .unwrap_or_default()
            .split(';')
            .map(|part| part.replace([' ', '\t'], ""));
        let essence = parts.next().unwrap_or_default();
        let charset = parts.find(|part| part.to_ascii_lowercase().starts_with("charset="));
        let with_charset = charset.and_then(|charset| format!("{essence};{charset}").parse().ok());
        Self(with_charset.or_else(|| essence.parse().ok()))
    }

    /// The type without its parameters, in lower case.
    pub fn essence(&self) -> &str {
        self.0.as_ref().map_or("", Mime::essence_str)
    }

    fn charset(&self) -> Option<&str> {
        Some(self.0.as_ref()?.get_param(mime::CHARSET)?.as_str())
    }

    fn encoding(&self) -> Option<&'static Encoding> {
        self.charset().map_or(Some(UTF_8), |label| {
            Encoding::for_label_no_replacement(label.as_bytes())
        })
    }

    /// A byte order mark overrides the declared character set. An unknown one is read as UTF-8.
    pub fn decode<'a>(&self, bytes: &'a [u8]) -> Result<Text<'a>, Error> {
        let (text, _, is_lossy) = self.encoding().unwrap_or(UTF_8).decode(bytes);
        if is_lossy && self.encoding().is_none() {
            let label = text::line(self.charset().unwrap_or_default(), 30);
            return Err(Error::UnknownCharset(label));
        }
        Ok(Text { text, is_lossy })
    }

    /// The character set of the bytes that a form's percent signs stand for.
    pub fn form_encoding(&self) -> &'static Encoding {
        self.encoding().unwrap_or(UTF_8).output_encoding()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_irregular_parameter_hides_neither_the_type_nor_the_charset() {
        for parameters in [
            "; charset=iso-8859-1; profile=https://a.example/x",
            "; odata; Charset = \"latin1\"",
            ";; charset=iso-8859-1;",
        ] {
            let parsed = MediaType::parse(Some(&format!("Application/JSON{parameters}")));
            assert_eq!(
                (parsed.essence(), &*parsed.decode(b"caf\xe9").unwrap().text),
                ("application/json", "café"),
                "{parameters}"
            );
        }
        assert_eq!(
            MediaType::parse(Some("text/plain; charset=")).essence(),
            "text/plain"
        );
    }
}
