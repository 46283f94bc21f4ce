//! Reads the `headers` of a target or an alert.

use std::collections::BTreeMap;

use http::{HeaderMap, HeaderValue};

use crate::error::Error;
use crate::model::is_credential_name;
use crate::settings::reader::Reader;
use crate::settings::values::At;
use crate::signature::SecretFormat;
use crate::source::is_reserved_header;

pub type HeaderTable = BTreeMap<At<String>, At<String>>;

/// The headers, and the secrets in them.
pub fn read(reader: &Reader, table: &HeaderTable) -> Result<(HeaderMap, Vec<String>), Error> {
    let mut headers = HeaderMap::new();
    let mut redactions = Vec::new();
    for (header, written) in table {
        let parsed = reader.header_name(header)?;
        if is_reserved_header(parsed.as_str()) {
            return Err(
                reader.error_at(header, format!("the relay sets {parsed} itself: remove it"))
            );
        }
        let what = format!("the value of header {parsed}");
        let text = if is_credential_name(parsed.as_str()) {
            reader.credential(written, &what, SecretFormat::Token)?
        } else {
            reader.resolve_or(written, &what, "unread")?
        };
        let mut value = HeaderValue::from_str(&text).map_err(|_| {
            let problem = if text.contains(['\r', '\n']) {
                "must be one line of text"
            } else if text.is_ascii() {
                "has a control character, which a header cannot hold: remove it"
            } else {
                "has a non-ASCII character, which a header cannot hold: remove it, or percent-encode the value"
            };
            reader.error_at(written, format!("{what} {problem}"))
        })?;
        value.set_sensitive(true);
        headers.insert(parsed, value);
        // The credential after a scheme such as `Bearer` can be echoed by itself.
        let credential = text
            .split_once(' ')
            .map(|(_, credential)| credential.to_owned());
        redactions.extend([text].into_iter().chain(credential));
    }
    Ok((headers, redactions))
}
