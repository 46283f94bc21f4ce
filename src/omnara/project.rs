//! An Omnara project, and single requests to its API.

use std::time::Duration;

use bytes::Bytes;
use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE};
use http::{Method, Request, StatusCode};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, PercentEncode, utf8_percent_encode};
use secrecy::{ExposeSecret, SecretString};

use crate::http::client::Client;
use crate::time::{Clock, format_duration};
use crate::{json, text};

/// Every error's message starts with this, so that no reader takes it for a failure of the app.
pub const API_NAME: &str = "Omnara's API";
pub const MAX_RETRY_AFTER: Duration = Duration::from_secs(3600);
const TIMEOUT: Duration = Duration::from_secs(30);
/// This exceeds the largest single event, whose model output can be 64 MiB.
const MAX_RESPONSE_BYTES: usize = 96 << 20;

#[derive(Clone)]
pub struct Project {
    pub client: Client,
    pub token: SecretString,
    /// What messages call the token, such as "the backfill token".
    pub token_name: &'static str,
    pub org: String,
    pub id: String,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The API is up, but it refused this request. Requests for other resources may succeed.
    #[error("{API_NAME} {0}")]
    Refused(String),
    /// The request is malformed, so it will never succeed.
    #[error("{API_NAME} {0}")]
    Invalid(String),
    /// The resource does not exist, the token may not read it, or the server is too old to have the route.
    #[error("{API_NAME} {0}")]
    NotFound(String),
    #[error("{API_NAME} sent a response of over 96 MiB")]
    TooLarge,
    /// The API is unusable for now, so other requests would fail too.
    #[error("{API_NAME} {0}")]
    Failed(String),
}

impl Error {
    /// The error for a request that was not made, because the API has asked for this pause.
    pub fn paused(pause: Duration) -> Self {
        let pause = format_duration(pause.as_secs().max(1) as i64);
        Self::Failed(format!(
            "is rate limited (429) or busy, and asks for a pause of {pause}"
        ))
    }

    pub fn unexpected(expected: &str) -> Self {
        Self::Failed(format!(
            "sent a response that is not {expected}: check api_url"
        ))
    }
}

pub struct Response {
    pub status: StatusCode,
    pub body: Vec<u8>,
    /// It is set only if the request failed.
    pub retry_after: Option<Duration>,
}

/// Escapes an id, so that it stays one segment of a path.
pub fn path_segment(id: &str) -> PercentEncode<'_> {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'_').remove(b'-');
    utf8_percent_encode(id, ESCAPED)
}

impl Project {
    /// Sends a GET to a path under the project, or a POST if there is a body.
    pub async fn request(
        &self,
        path: &str,
        query: &[(&str, &str)],
        body: Option<Bytes>,
        clock: &Clock,
    ) -> Result<Response, Error> {
        let failed = |cause: &dyn std::fmt::Display| {
            Error::Failed(format!("at {}: {cause}", self.client.endpoint))
        };
        let query = serde_urlencoded::to_string(query).unwrap_or_default();
        let uri = format!("/orgs/{}/projects/{}/{path}?{query}", self.org, self.id);
        let mut request = Request::builder()
            .uri(self.client.endpoint.under(uri.trim_end_matches('?')))
            .header(
                AUTHORIZATION,
                format!("Bearer {}", self.token.expose_secret()),
            )
            .header(ACCEPT, "application/json");
        if body.is_some() {
            request = request
                .method(Method::POST)
                .header(CONTENT_TYPE, "application/json");
        }
        let request = request
            .body(body.unwrap_or_default())
            .map_err(|cause| failed(&cause))?;
        let sent = self.client.send(|| request.clone(), TIMEOUT).await;
        let mut answer = sent.map_err(|cause| failed(&cause))?;
        let mut body = Vec::new();
        let read = answer
            .read(&mut body, MAX_RESPONSE_BYTES, TIMEOUT * 2)
            .await;
        if !read.map_err(|cause| failed(&cause))? {
            return Err(Error::TooLarge);
        }
        let status = answer.head.status;
        let retry_after = answer.retry_after(clock.timestamp());
        Ok(Response {
            status,
            body,
            retry_after: retry_after
                .filter(|_| !status.is_success())
                .map(|wait| wait.min(MAX_RETRY_AFTER)),
        })
    }

    /// A field of an error response, which has an `error` and a `code`.
    pub fn error_field(&self, response: &Response, name: &str) -> String {
        let body = text::redact(&response.body, &[self.token.expose_secret()]);
        let value = json::fields(&body, [name]).and_then(|[value]| json::string(value));
        text::line(&value.unwrap_or_default(), 200)
    }

    pub fn error_for(&self, response: &Response) -> Error {
        let status = response.status.as_u16();
        let summary = format!("answered {status} {}", self.error_field(response, "code"));
        let summary = summary.trim_end();
        let token = self.token_name;
        match status {
            400 => Error::Invalid(summary.into()),
            401 => Error::Failed(format!("{summary}: check {token}")),
            403 => Error::Refused(format!("{summary}: check {token}, and its role")),
            404 => Error::NotFound(format!(
                "{summary}: check api_url, org and project, and that the token may read them"
            )),
            429 => Error::Failed(summary.into()),
            _ => Error::Refused(summary.into()),
        }
    }
}
