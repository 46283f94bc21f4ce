//! Parses the config file, and reads the environment variables and files that it refers to.
//!
//! An error gives the line number but never quotes the line, because any line may hold a secret.

use std::cell::RefCell;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::file::File;
use super::mistakes;
use super::values::{At, Span};
use crate::error::Error;
use crate::http::Endpoint;
use crate::text;

pub struct Reader<'a> {
    /// `None` when the settings came from flags.
    path: Option<&'a Path>,
    text: &'a str,
    warnings: RefCell<Vec<String>>,
    notes: RefCell<Vec<String>>,
}

pub fn read_text(path: &Path) -> Result<String, String> {
    let text = std::fs::read_to_string(path).map_err(|error| match error.kind() {
        std::io::ErrorKind::InvalidData => {
            format!("{} is not UTF-8: save it as UTF-8", path.display())
        }
        _ => format!("cannot read {}: {error}", path.display()),
    })?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// A value as it is written, or from `env:NAME` or `file:PATH`. The error completes "the value …".
pub fn resolve(written: &str, base: &Path) -> Result<String, String> {
    let is_a_secret = |text: &str| text.trim().starts_with("whsec_") || text.ends_with('=');
    let value = match written.trim().split_once(':') {
        Some((way @ ("env" | "file"), name)) if is_a_secret(name) => {
            return Err(format!(
                "has the secret itself after {way}:, where a name belongs: remove \"{way}:\""
            ));
        }
        Some(("env", name)) => std::env::var(name.trim()).map_err(|_| {
            format!(
                "is to come from the environment variable {}, which is not set: export it",
                text::line(name.trim(), 80)
            )
        })?,
        Some(("file", path)) => read_text(&base.join(path.trim())).map_err(|cause| {
            let hint =
                mistakes::in_path(path.trim()).map(|mistake| format!(". The path {mistake}"));
            format!(
                "is to come from a file, but {cause}{}",
                hint.unwrap_or_default()
            )
        })?,
        _ => written.to_owned(),
    };
    Ok(value.trim().to_owned())
}

impl<'a> Reader<'a> {
    pub fn of_file(path: &'a Path, text: &'a str) -> Self {
        Self {
            path: Some(path),
            text,
            warnings: RefCell::default(),
            notes: RefCell::default(),
        }
    }

    pub fn of_flags() -> Self {
        Self {
            path: None,
            text: "",
            warnings: RefCell::default(),
            notes: RefCell::default(),
        }
    }

    pub fn parse(&self) -> Result<File, Error> {
        toml::from_str(self.text).map_err(|error| {
            let message =
                match error.message().split_once(": ").zip(error.message().rsplit_once(", expected ")) {
                    // serde quotes the value that it did not expect.
                    Some((("invalid type" | "invalid value", _), (_, expected))) => {
                        format!("this value must be {}", describe_expected(expected))
                    }
                    _ => error.message().to_owned(),
                };
            let offset = error.span().map_or(0, |span| span.start);
            let hint = self.pasted_character(offset).map(|c| {
                let code = u32::from(c);
                format!(". The line has U+{code:04X}, as pasted text can: type a plain space or quote there")
            });
            self.at_offset(offset, text::line(&message, 500) + &hint.unwrap_or_default())
        })
    }

    /// Finds a character on the line that looks like a space or a quote but that TOML does not accept as one.
    fn pasted_character(&self, offset: usize) -> Option<char> {
        let start = self
            .text
            .get(..offset)?
            .rfind('\n')
            .map_or(0, |end| end + 1);
        let lookalike =
            |c: &char| !c.is_ascii() && (c.is_whitespace() || "‘’“”\u{200b}".contains(*c));
        self.text
            .get(start..)?
            .lines()
            .next()?
            .chars()
            .find(lookalike)
    }

    pub fn error_at<T>(&self, at: &At<T>, problem: impl Display) -> Error {
        self.at_offset(at.offset, problem)
    }

    /// Records a setting that is valid, but is probably a mistake.
    pub fn warn_at<T>(&self, at: &At<T>, problem: impl Display) {
        self.warn(self.at_offset(at.offset, problem));
    }

    pub fn warn(&self, problem: impl Display) {
        self.warnings.borrow_mut().push(problem.to_string());
    }

    /// Records a limit that is not the user's mistake.
    pub fn note(&self, note: String) {
        self.notes.borrow_mut().push(note);
    }

    pub fn take_notes(&self) -> Vec<String> {
        self.notes.take()
    }

    pub fn take_warnings(&self) -> Vec<String> {
        self.warnings.take()
    }

    /// An error that belongs to no particular line.
    pub fn error(&self, problem: impl Display) -> Error {
        Error::misconfigured(self.path.map_or_else(
            || problem.to_string(),
            |path| format!("{}: {problem}", path.display()),
        ))
    }

    fn at_offset(&self, offset: usize, problem: impl Display) -> Error {
        let Some(path) = self.path else {
            return self.error(problem);
        };
        let line = self
            .text
            .bytes()
            .take(offset)
            .filter(|&byte| byte == b'\n')
            .count()
            + 1;
        Error::misconfigured(format!("{}:{line}: {problem}", path.display()))
    }

    pub fn base(&self) -> &Path {
        self.path.and_then(Path::parent).unwrap_or(Path::new(""))
    }

    pub fn path(&self, written: &At<String>, key: &str) -> PathBuf {
        if let Some(mistake) = mistakes::in_path(written) {
            self.warn_at(written, format!("{key} {mistake}"));
        }
        self.base().join(&**written)
    }

    pub fn resolve(&self, written: &At<String>, what: &str) -> Result<String, Error> {
        let value = self.resolve_quietly(written, what)?;
        if let Some(mistake) = mistakes::unexpanded_reference(&value) {
            self.warn_at(written, format!("{what} {mistake}"));
        }
        Ok(value)
    }

    /// Resolves a value that the caller will check for mistakes itself.
    pub fn resolve_quietly(&self, written: &At<String>, what: &str) -> Result<String, Error> {
        resolve(written, self.base())
            .map_err(|problem| self.error_at(written, format!("{what} {problem}")))
    }

    pub fn header_name(&self, name: &At<String>) -> Result<http::HeaderName, Error> {
        name.parse().map_err(|_| {
            self.error_at(
                name,
                "this is not a header's name: use letters, digits and \"-\"",
            )
        })
    }

    /// Resolves a URL that a signature covers. It keeps its spelling, but loses its query and fragment.
    pub fn signed_url(&self, written: &At<String>, key: &str) -> Result<String, Error> {
        let url = self.resolve(written, key)?;
        Endpoint::new(&url)
            .map_err(|problem| self.error_at(written, format!("{key} {problem}")))?;
        if url.contains(char::is_whitespace) {
            return Err(self.error_at(
                written,
                format!("{key} must not contain spaces or line breaks"),
            ));
        }
        Ok(url.split(['?', '#']).next().unwrap_or_default().into())
    }

    pub fn duration(&self, span: &Option<At<Span>>, key: &str, default_seconds: u64) -> Duration {
        if let Some(span) = span.as_ref().filter(|span| span.is_ambiguous) {
            self.warn_at(span, format!("in {key}, \"M\" is read as minutes, not months: write \"1m\" for a minute or \"30d\" for a month"));
        }
        span.map_or(Duration::from_secs(default_seconds), |span| span.duration)
    }

    /// Describes where a value comes from, without revealing the value.
    pub fn origin(&self, written: &str) -> String {
        match written.trim().split_once(':') {
            Some(("env", name)) => format!("the environment variable {}", name.trim()),
            Some(("file", path)) => self.base().join(path.trim()).display().to_string(),
            _ => "the config file".into(),
        }
    }

    /// Resolves a secret that is used as text, and warns if it does not seem to be the secret itself.
    pub fn credential(&self, written: &At<String>, what: &str) -> Result<String, Error> {
        let value = self.resolve_quietly(written, what)?;
        if let Some(mistake) = mistakes::in_secret(&value, self.base(), false) {
            self.warn_at(written, format!("{what} {mistake}"));
        }
        Ok(value)
    }

    /// Resolves a value that will be sent as a bearer token.
    pub fn token(&self, written: &At<String>, what: &str) -> Result<secrecy::SecretString, Error> {
        let token = self.credential(written, what)?;
        if token.is_empty()
            || !token
                .bytes()
                .all(|byte| byte.is_ascii_graphic() || byte == b' ')
        {
            return Err(self.error_at(written, format!("{what} is empty, or is not one line of ASCII: give it a value such as `openssl rand -hex 32` prints")));
        }
        Ok(token.into())
    }

    pub fn positive(
        &self,
        span: &Option<At<Span>>,
        key: &str,
        default_seconds: u64,
    ) -> Result<Duration, Error> {
        match span {
            Some(span) if span.duration < Duration::from_millis(1) => {
                Err(self.error_at(span, format!("{key} must be more than zero")))
            }
            span => Ok(self.duration(span, key, default_seconds)),
        }
    }

    pub fn rate(&self, rate: &Option<At<f64>>) -> Result<Option<f64>, Error> {
        match rate {
            Some(rate) if !(0.0001..=1e9).contains(&**rate) => Err(self.error_at(
                rate,
                "rate_limit must be a number of requests a second, above zero",
            )),
            rate => Ok(rate.map(|rate| *rate)),
        }
    }

    /// The characters of a name are restricted because it appears in paths, headers, metrics and commands.
    pub fn name(&self, name: &At<String>) -> Result<std::sync::Arc<str>, Error> {
        let plain = name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        if !plain || !(1..=64).contains(&name.len()) || name.starts_with('-') {
            return Err(self.error_at(
                name,
                "a name must be 1 to 64 letters, digits, \"-\" and \"_\", and not start with \"-\"",
            ));
        }
        Ok(name.as_str().into())
    }
}

fn describe_expected(expected: &str) -> &str {
    match expected {
        "a sequence" => "a list: put it in square brackets",
        "a string" => "text: put it in quotes",
        "a boolean" => "true or false, without quotes",
        "usize" | "u16" => "a whole number that is not negative, without quotes",
        "f64" => "a number, without quotes",
        table if table == "a map" || table.starts_with("struct ") => {
            "a table, such as [targets.app] or { key = \"value\" }"
        }
        other => other,
    }
}
