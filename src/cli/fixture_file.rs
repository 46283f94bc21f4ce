//! The file that `show --save` writes, and that `send --file` and `check --event` read in place of a plain body.
//!
//! People keep fixtures in their repositories, so every later version must read this format.

use std::io::{Read, Write};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use http::{HeaderName, HeaderValue, Uri};
use serde::{Deserialize, Serialize};

use super::error::usage_error;
use super::fixture::{Fixture, Metadata};
use crate::json;

const FORMAT: u32 = 1;

pub enum Input {
    Body(Bytes),
    Fixture(Box<Fixture>),
}

/// Reads a file, or standard input for `-`. A byte order mark that an editor added is dropped.
pub fn read(file: &Path) -> Result<Input> {
    let mut bytes = Vec::new();
    let read = if file == Path::new("-") {
        std::io::stdin().read_to_end(&mut bytes)
    } else {
        std::fs::File::open(file).and_then(|mut file| file.read_to_end(&mut bytes))
    };
    read.map_err(|error| usage_error(format!("cannot read {}: {error}", file.display())))?;
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    match Fixture::parse(bytes) {
        None => Ok(Input::Body(Bytes::copy_from_slice(bytes))),
        Some(Ok(fixture)) => Ok(Input::Fixture(fixture.into())),
        Some(Err(problem)) => Err(usage_error(format!(
            "the fixture {} {problem}",
            file.display()
        ))),
    }
}

/// Only the owner can read the file, because the event may hold customers' data.
pub fn save(fixture: &Fixture, file: &Path) -> Result<()> {
    ensure!(
        !file.exists(),
        "{} exists already: name a new file, or remove that one",
        file.display()
    );
    let write = || {
        let mut temporary = tempfile::NamedTempFile::new_in(file.with_file_name("."))?;
        temporary.write_all(fixture.to_json()?.as_bytes())?;
        anyhow::Ok(temporary.persist_noclobber(file)?)
    };
    write().with_context(|| format!("cannot write {}", file.display()))?;
    Ok(())
}

#[derive(Deserialize, Serialize)]
struct File {
    hookhold_fixture: u32,
    #[serde(flatten)]
    event: Metadata,
    /// The body if it is UTF-8, so that it can be edited. Any other body is in `body_base64`.
    #[serde(skip_serializing_if = "Option::is_none")]
    body: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    body_base64: Option<String>,
}

impl Fixture {
    /// Returns `None` if the file is not a fixture, and so is a plain body. The error completes "the fixture …".
    pub fn parse(bytes: &[u8]) -> Option<Result<Self>> {
        let text = json::text(bytes);
        let marker = text.trim_start().strip_prefix('{')?.trim_start();
        // The second test finds a fixture that an edit has broken, which must not be sent as a plain body.
        let is_fixture = json::fields(&text, ["hookhold_fixture"]).is_some_and(|[it]| it.is_some())
            || marker.starts_with("\"hookhold_fixture\"");
        is_fixture.then(|| Self::parse_file(bytes))
    }

    fn parse_file(bytes: &[u8]) -> Result<Self> {
        let file: File =
            serde_json::from_slice(bytes).map_err(|cause| anyhow!("is not valid: {cause}"))?;
        if file.hookhold_fixture != FORMAT {
            bail!("was saved by a newer version of hookhold: upgrade this one");
        }
        let body = match (file.body, file.body_base64) {
            (Some(text), None) => text.into_bytes(),
            (None, Some(base64)) => STANDARD
                .decode(base64)
                .map_err(|cause| anyhow!("has a \"body_base64\" that is not base64: {cause}"))?,
            _ => bail!("must have either \"body\" or \"body_base64\""),
        };
        check_sendable(&file.event)?;
        Ok(Self {
            event: file.event,
            body: body.into(),
        })
    }

    pub fn to_json(&self) -> Result<String> {
        let text = str::from_utf8(&self.body).ok();
        let file = File {
            hookhold_fixture: FORMAT,
            event: self.event.clone(),
            body: text.map(Into::into),
            body_base64: text.is_none().then(|| STANDARD.encode(&self.body)),
        };
        Ok(serde_json::to_string_pretty(&file)? + "\n")
    }
}

/// A value that HTTP cannot carry would be left out of the request without a word.
fn check_sendable(event: &Metadata) -> Result<()> {
    let is_value = |value: &str| HeaderValue::from_str(value).is_ok();
    let signing = &event.signing;
    let headers = event.headers.iter().chain(&signing.original_headers);
    let token_header = signing.token_header.iter().map(|name| (name, ""));
    for (name, value) in headers
        .map(|(name, value)| (name, &**value))
        .chain(token_header)
    {
        if name.parse::<HeaderName>().is_err() || !is_value(value) {
            bail!("has the header {name:?}, which HTTP cannot carry");
        }
    }
    if event.webhook_id.is_empty() || !is_value(&event.webhook_id) {
        bail!("has a \"webhook_id\" that HTTP cannot carry: make it one line of text");
    }
    if let Some(query) = &event.query {
        let uri = format!("/?{query}").parse::<Uri>();
        if !uri.is_ok_and(|uri| uri.query() == Some(query)) {
            bail!("has a \"query\" that a URL cannot carry: percent-encode its special characters");
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::Fixture;

    #[test]
    fn a_value_that_could_not_be_sent_is_refused_by_name() {
        let valid = json!({
            "hookhold_fixture": 1, "id": "hh_1", "webhook_id": "msg_1", "source": "app", "type": "push",
            "received_at": "", "verified": true, "headers": {}, "query": "a=b%20c", "signing": {}, "body": "",
        });
        let parse = |file: &Value| {
            Fixture::parse(file.to_string().as_bytes())
                .unwrap()
                .err()
                .map(|error| error.to_string())
        };
        assert_eq!(parse(&valid), None);
        for (field, value, named) in [
            ("query", json!("a=b c"), "query"),
            ("query", json!("a=b#c"), "query"),
            ("query", json!("a\nhost:b"), "query"),
            ("webhook_id", json!(""), "webhook_id"),
            ("webhook_id", json!("a\nb"), "webhook_id"),
            ("signing", json!({ "token_header": "x y" }), "x y"),
            (
                "signing",
                json!({ "original_headers": { "x-sig": "a\nb" } }),
                "x-sig",
            ),
        ] {
            let mut file = valid.clone();
            file[field] = value;
            assert!(parse(&file).unwrap().contains(named), "{file}");
        }
    }
}
