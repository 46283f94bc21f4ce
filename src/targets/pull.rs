//! The `pull` kind of target. The relay sends nothing: workers take each request, and answer for it later.

use std::fmt::Write;

use base64::prelude::*;
use http::HeaderMap;
use serde::{Serialize, Serializer};

use super::forwarding::Forwarding;
use crate::json;
use crate::model::{Delivery, Receipt};
use crate::time::Timestamp;

/// An upper bound on the bytes of the members that name a lease.
const LEASE_MEMBERS: usize = 128;

/// What an `http` target would be sent, so that a worker can pass it on to an app that verifies it.
///
/// It is the JSON object that a worker gets, up to the members that name the lease.
pub struct PulledRequest(String);

#[derive(Serialize)]
struct Head<'a> {
    event_id: &'a str,
    #[serde(serialize_with = "as_text")]
    headers: HeaderMap,
    query: Option<&'a str>,
}

/// The values of a header that is repeated are joined with commas.
fn as_text<S: Serializer>(headers: &HeaderMap, serializer: S) -> Result<S::Ok, S::Error> {
    let joined = |name| {
        let values = headers.get_all(name).iter();
        let texts = values.map(|value| json::text(value.as_bytes()));
        texts.reduce(|joined, next| format!("{joined}, {next}").into())
    };
    serializer.collect_map(headers.keys().map(|name| (name.as_str(), joined(name))))
}

impl PulledRequest {
    /// The error says why the target's template failed.
    pub async fn new(
        forwarding: &Forwarding,
        delivery: &Delivery,
        now: Timestamp,
    ) -> Result<Self, String> {
        let body = forwarding.body(&delivery.stored).await?;
        let head = Head {
            event_id: &delivery.stored.public_id,
            headers: forwarding.headers(delivery, &body, now),
            query: forwarding.query(&delivery.stored.event),
        };
        let mut json = serde_json::to_string(&head).map_err(|error| error.to_string())?;
        // The object is reopened. Base64 needs no escaping, and a serializer would search all of it.
        json.pop();
        json.push_str(r#","body_base64":""#);
        json.reserve_exact(body.len().div_ceil(3) * 4 + 1);
        BASE64_STANDARD.encode_string(body, &mut json);
        json.push('"');
        Ok(Self(json))
    }

    /// An upper bound on what [`Self::write`] appends.
    pub fn json_bytes(&self) -> usize {
        self.0.len() + LEASE_MEMBERS
    }

    /// Appends the whole object to `json`.
    pub fn write(&self, receipt: Receipt, json: &mut String) {
        json.push_str(&self.0);
        let _ = write!(
            json,
            r#","receipt":"{receipt}","attempt":{}}}"#,
            receipt.attempt
        );
    }
}
