//! Standard Webhooks, which Omnara and many other senders use, and in which the relay signs for itself.

use std::sync::LazyLock;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::{HeaderMap, HeaderName, HeaderValue};

use super::field::Field;
use super::key::Key;
use super::message::{Message, Part, SignedContent};
use super::scheme::{Algorithm, Encoding, Scheme};
use super::secret::Secret;
use crate::time::Timestamp;

const ID: &str = "webhook-id";
const TIMESTAMP: &str = "webhook-timestamp";
pub const CHALLENGE: HeaderName = HeaderName::from_static("webhook-challenge");
pub const CHALLENGE_RESPONSE: HeaderName = HeaderName::from_static("webhook-challenge-response");

pub static SCHEME: LazyLock<Scheme> =
    LazyLock::new(|| under_names(ID, TIMESTAMP, "webhook-signature"));
/// The same scheme under the header names that Svix used before the specification.
pub static SVIX: LazyLock<Scheme> =
    LazyLock::new(|| under_names("svix-id", "svix-timestamp", "svix-signature"));

fn under_names(id: &'static str, timestamp: &'static str, signature: &'static str) -> Scheme {
    Scheme {
        signed: SignedContent::parse("{id}.{timestamp}.{body}"),
        encoding: Encoding::Base64,
        timestamp: Some(Field::new(timestamp, "")),
        id_header: Some(HeaderName::from_static(id)),
        separator: " ",
        allows_many: true,
        ..Scheme::hmac(Field::new(signature, "v1,"))
    }
}

/// Sets the id, the time and a signature for each key. With no key, it sets only an id and a time that are missing,
/// because those that are there may be covered by the sender's own signature.
pub fn add_headers<'k>(
    headers: &mut HeaderMap,
    keys: impl Iterator<Item = &'k Key>,
    id: &str,
    body: &[u8],
    now: Timestamp,
) {
    let mut keys = keys.peekable();
    if keys.peek().is_none() {
        if let Ok(id) = HeaderValue::from_str(id) {
            headers
                .entry(const { HeaderName::from_static(ID) })
                .or_insert(id);
        }
        headers
            .entry(const { HeaderName::from_static(TIMESTAMP) })
            .or_insert(now.unix_seconds().into());
        return;
    }
    for name in SCHEME.headers() {
        headers.remove(name);
    }
    let message = Message {
        id: id.as_bytes(),
        body,
        ..Message::default()
    };
    SCHEME.sign(keys, message, now, headers);
}

/// The `v1a` variant of `scheme`, which signs the same content with Ed25519.
pub fn v1a(scheme: &Scheme) -> Scheme {
    let mut scheme = Scheme {
        algorithm: Algorithm::Ed25519,
        ..scheme.clone()
    };
    scheme.signature.prefix = "v1a,".into();
    scheme
}

/// The `v2a` variant, which also signs the endpoint's id because one key pair may serve many endpoints.
pub fn v2a(endpoint_id: &str) -> Scheme {
    let mut scheme = Scheme {
        algorithm: Algorithm::Ed25519OfSha256,
        ..SCHEME.clone()
    };
    scheme.signature.prefix = "v2a,".into();
    scheme
        .signed
        .0
        .insert(0, Part::Text(format!("{endpoint_id}.")));
    scheme
}

/// The id that a request states, under either name. It is not verified.
pub fn id(headers: &HeaderMap) -> Option<&[u8]> {
    let values = [&SCHEME, &SVIX]
        .into_iter()
        .filter_map(|scheme| headers.get(scheme.id_header.as_ref()?));
    values.map(|id| id.as_bytes()).find(|id| !id.is_empty())
}

/// The response to an endpoint verification challenge. It is made with a derived key, so answering an
/// unauthenticated challenge does not let anyone sign a webhook.
pub fn challenge_response(
    secret: &Secret,
    endpoint_id: Option<&str>,
    challenge: &[u8],
) -> Option<String> {
    let (version, endpoint_key) = match secret {
        Secret::Shared(key) => ("v1", key.clone()),
        Secret::Ed25519(key) => (
            "v2a",
            Key::new(&[key, &b"."[..], endpoint_id?.as_bytes()].concat()),
        ),
        Secret::P256(_) | Secret::Token(_) => return None,
    };
    let verification_key = Key::new(&endpoint_key.digest(b"wev-v1", b""));
    Some(format!(
        "{version},{}",
        STANDARD.encode(verification_key.digest(challenge, b""))
    ))
}

/// The keys of a sender that used the secret's base64 text in place of its bytes. They only explain a refusal.
pub fn undecoded_keys(key: &Key) -> Vec<Key> {
    let padded = STANDARD.encode(key.expose());
    let mut texts = vec![&*padded, padded.trim_end_matches('=')];
    texts.dedup();
    let spellings = texts
        .into_iter()
        .flat_map(|text| [text.to_owned(), format!("whsec_{text}")]);
    spellings.map(|text| Key::new(text.as_bytes())).collect()
}
