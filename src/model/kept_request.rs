//! What an event keeps of its request besides the body, and who may see each part.
//!
//! It is stored as lines of `name:value` in [`Event::headers`]. A mark that no header name can contain gives
//! a line its purpose, and a line without a mark is an ordinary forwarded header.

use std::borrow::Cow;
use std::collections::BTreeMap;

use http::{HeaderMap, HeaderValue, Method};

use super::event::Event;
use crate::payload::Body;
use crate::text;

const CREDENTIAL_MARK: &str = "(credential)";
const LOCAL_MARK: &str = "(local)";
const QUERY: &str = "(query)";
const METHOD: &str = "(method)";
const PATH: &str = "(path)";
const SIGNED_URL: &str = "(url)";
const INGEST_SPAN: &str = "(span)";

pub const TRACEPARENT: &str = "traceparent";
pub const TRACESTATE: &str = "tracestate";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeaderUse {
    /// Sent to targets, and visible to filters, templates and the dashboard.
    Forwarded,
    /// Sent to targets, and never shown.
    Credential,
    /// Kept only because a filter or a template reads it.
    Local,
}

pub struct KeptHeader<'a> {
    pub name: &'a str,
    pub value: &'a str,
    pub usage: HeaderUse,
}

/// Builds the value of [`Event::headers`]. No value can contain a line break, because HTTP does not allow one.
#[derive(Clone, Default)]
pub struct KeptRequest(String);

impl KeptRequest {
    pub fn add_header(&mut self, KeptHeader { name, value, usage }: KeptHeader) {
        let mark = match usage {
            HeaderUse::Forwarded => "",
            HeaderUse::Credential => CREDENTIAL_MARK,
            HeaderUse::Local => LOCAL_MARK,
        };
        self.0.reserve(mark.len() + name.len() + value.len() + 2);
        self.0.extend([mark, name, ":", value, "\n"]);
    }

    pub fn set_query(&mut self, query: &str) {
        self.0.extend([QUERY, ":", query, "\n"]);
    }

    /// A POST needs this only if it has no body. The query then tells it from other requests.
    pub fn set_method(&mut self, method: &str) {
        self.0.extend([METHOD, ":", method, "\n"]);
    }

    pub fn set_path(&mut self, path: &str) {
        self.0.extend([PATH, ":", path, "\n"]);
    }

    pub fn set_signed_url(&mut self, url: &str) {
        self.0.extend([SIGNED_URL, ":", url, "\n"]);
    }

    pub fn finish(self) -> String {
        self.0
    }
}

/// Whether a header or a query parameter with this name is likely to hold a secret or a signature.
pub fn is_credential_name(name: &str) -> bool {
    const ANYWHERE: [&str; 14] = [
        "accesskey",
        "apikey",
        "authentication",
        "authkey",
        "authorization",
        "cookie",
        "credential",
        "hmac",
        "oidc",
        "passw",
        "privatekey",
        "secret",
        "signature",
        "token",
    ];
    const LAST_WORDS: [&str; 5] = ["auth", "jwt", "pass", "pwd", "sig"];
    let name = name.to_ascii_lowercase();
    let letters = name.replace(['-', '_'], "");
    let last_word = name.rsplit(['-', '_']).next().unwrap_or_default();
    !letters.contains("idempotency")
        && !name.ends_with("_tokens")
        && (["code", "key"].contains(&&*name)
            || LAST_WORDS.contains(&last_word)
            || ANYWHERE.iter().any(|word| letters.contains(word)))
}

fn lines(headers: &str) -> impl Iterator<Item = (&str, &str)> {
    headers.lines().filter_map(|line| line.split_once(':'))
}

fn line<'a>(headers: &'a str, wanted: &str) -> Option<&'a str> {
    let value = |line: &'a str| line.strip_prefix(wanted)?.strip_prefix(':');
    headers.lines().find_map(value)
}

/// A stored body with the headers that say how to read it.
pub fn encoded_body<'a>(headers: &'a str, bytes: &'a [u8]) -> Body<'a> {
    Body {
        bytes,
        content_type: line(headers, "content-type"),
        content_encoding: line(headers, "content-encoding"),
    }
}

/// What tells two requests with the same body apart. It is `None` for a POST to the source's own path.
pub fn request_line(headers: &str) -> Option<String> {
    let (method, path) = (line(headers, METHOD), line(headers, PATH));
    let query = || line(headers, QUERY).filter(|_| method.is_some());
    method.or(path).map(|_| {
        [method, path, query()]
            .map(Option::unwrap_or_default)
            .join(" ")
    })
}

impl Event {
    pub fn method(&self) -> Method {
        line(&self.headers, METHOD)
            .and_then(|name| name.parse().ok())
            .unwrap_or(Method::POST)
    }

    /// What the `*` in the source's path matched, as it was sent.
    pub fn path(&self) -> Option<&str> {
        line(&self.headers, PATH)
    }

    pub fn kept_headers(&self) -> impl Iterator<Item = KeptHeader<'_>> {
        lines(&self.headers).filter_map(|(name, value)| {
            let (name, usage) = match (
                name.strip_prefix(CREDENTIAL_MARK),
                name.strip_prefix(LOCAL_MARK),
            ) {
                (Some(name), _) => (name, HeaderUse::Credential),
                (_, Some(name)) => (name, HeaderUse::Local),
                _ if name.starts_with('(') => return None,
                _ => (name, HeaderUse::Forwarded),
            };
            Some(KeptHeader { name, value, usage })
        })
    }

    pub fn forwarded_headers(&self) -> HeaderMap {
        let mut headers = HeaderMap::with_capacity(12);
        for header in self
            .kept_headers()
            .filter(|header| header.usage != HeaderUse::Local)
        {
            if let (Ok(name), Ok(value)) = (
                header.name.parse::<http::HeaderName>(),
                HeaderValue::from_bytes(header.value.as_bytes()),
            ) {
                headers.append(name, value);
            }
        }
        headers
    }

    /// The headers that may be shown. The name is checked too, because a stored credential may lack its mark.
    pub fn visible_headers(&self) -> impl Iterator<Item = KeptHeader<'_>> {
        self.kept_headers().filter(|header| {
            header.usage != HeaderUse::Credential && !is_credential_name(header.name)
        })
    }

    /// The headers that may be shown, each name once.
    pub fn joined_visible_headers(&self) -> BTreeMap<String, String> {
        let joined = text::join_headers(
            self.visible_headers()
                .map(|header| (header.name, header.value)),
        );
        joined
            .into_iter()
            .map(|(name, value)| (name.into(), value.into()))
            .collect()
    }

    /// The visible headers, with the `webhook-id` that targets get. That one is stored with the event, and not with its headers.
    pub fn shown_headers(&self) -> BTreeMap<String, String> {
        let mut headers = self.joined_visible_headers();
        headers.insert("webhook-id".into(), self.webhook_id.clone());
        headers
    }

    /// The query string as it was sent, except for the source's token.
    pub fn query(&self) -> Option<&str> {
        line(&self.headers, QUERY)
    }

    /// The decoded query parameters that may be shown.
    pub fn visible_query(&self) -> impl Iterator<Item = (Cow<'_, str>, Cow<'_, str>)> {
        self.visible_parameters()
            .flat_map(|parameter| url::form_urlencoded::parse(parameter.as_bytes()))
    }

    /// The parts of [`Self::visible_query`], as the sender wrote them.
    pub fn visible_parameters(&self) -> impl Iterator<Item = &str> {
        let is_visible = |parameter: &&str| {
            url::form_urlencoded::parse(parameter.as_bytes())
                .any(|(name, _)| !is_credential_name(&name))
        };
        self.query()
            .unwrap_or_default()
            .split('&')
            .filter(is_visible)
    }

    /// The URL that the sender's signature covers, for schemes that sign one.
    pub fn signed_url(&self) -> Option<&str> {
        line(&self.headers, SIGNED_URL)
    }

    /// The trace context that attempts continue: the relay's own ingest span if it made one, or else the sender's.
    pub fn traceparent(&self) -> Option<&str> {
        line(&self.headers, INGEST_SPAN).or_else(|| line(&self.headers, TRACEPARENT))
    }

    pub fn set_ingest_span(&mut self, traceparent: &str) {
        self.headers.extend([INGEST_SPAN, ":", traceparent, "\n"]);
    }

    pub fn encoded_body(&self) -> Body<'_> {
        encoded_body(&self.headers, &self.body)
    }
}
