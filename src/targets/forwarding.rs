//! Builds the request that forwards an event: its body, query, headers and signatures.
//!
//! The aim is that an app which used to receive the sender's webhooks directly needs no change. It gets the
//! sender's bytes and headers, with a signature in the sender's scheme that is current for every attempt.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Uri};

use super::transport::Unsendable;
use crate::model::{Delivery, Event, StoredEvent, TRACEPARENT, TRACESTATE};
use crate::signature::{Key, standard};
use crate::source::Source;
use crate::template::{Fields, Template};
use crate::time::Timestamp;
use crate::{json, text};

#[derive(Default)]
pub struct Forwarding {
    pub sources: Arc<HashMap<Arc<str>, Box<Source>>>,
    /// The keys for the relay's Standard Webhooks signature. `None` uses the source's, if they are of that kind.
    pub own_keys: Option<Vec<Key>>,
    pub template: Option<Template>,
    /// `None` forwards the query only if the sender's signature covers it, or if it is all that the request says.
    pub forward_query: Option<bool>,
    /// The URL that the target verifies against, if it is not the one that the sender signed.
    pub signed_url: Option<String>,
}

impl Forwarding {
    /// Whether the event goes without a current signature because its source is no longer in the config.
    pub fn lacks_secrets_of(&self, event: &Event) -> bool {
        self.own_keys.is_none() && !self.sources.contains_key(&event.source)
    }

    fn forwards_query(&self, event: &Event) -> bool {
        self.forward_query
            .unwrap_or_else(|| event.signed_url().is_some() || event.body.is_empty())
    }

    /// A template makes a new request, which is always posted.
    pub fn method(&self, event: &Event) -> Method {
        self.template
            .as_ref()
            .map_or_else(|| event.method(), |_| Method::POST)
    }

    /// A template is rendered on a blocking thread, so that it delays neither acknowledgements nor other targets.
    pub async fn body(&self, stored: &Arc<StoredEvent>) -> Result<Bytes, Unsendable> {
        let Some(template) = self.template.clone() else {
            return Ok(stored.event.body.clone());
        };
        let permit = template.acquire_render_permit().await;
        let stored = stored.clone();
        let rendering = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            render(&template, &stored)
        });
        rendering.await.unwrap_or(Err(Unsendable::Stopped))
    }

    /// Calls `build` for each delivery on one blocking thread, for work that renders templates or parses bodies.
    pub async fn build_all<T: Send + 'static>(
        &self,
        deliveries: &[Delivery],
        mut build: impl FnMut(&Delivery) -> Result<T, Unsendable> + Send + 'static,
    ) -> Vec<Result<T, Unsendable>> {
        let permit = match &self.template {
            Some(template) => template.acquire_render_permit().await,
            None => None,
        };
        let owned = deliveries.to_vec();
        let building = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            owned.iter().map(&mut build).collect()
        });
        let stopped = |_| Err(Unsendable::Stopped);
        building
            .await
            .unwrap_or_else(|_| deliveries.iter().map(stopped).collect())
    }

    /// The same as [`Self::body`], on the caller's thread.
    pub fn preview(&self, stored: &StoredEvent) -> Result<Bytes, Unsendable> {
        self.template.as_ref().map_or_else(
            || Ok(stored.event.body.clone()),
            |template| render(template, stored),
        )
    }

    /// The query to forward. Twilio's signature covers a JSON body only through `bodySHA256`, so that is always kept.
    pub fn query<'a>(&self, event: &'a Event) -> Option<&'a str> {
        let query = event.query()?;
        if self.forwards_query(event) {
            return Some(query);
        }
        event.signed_url()?;
        query
            .split('&')
            .find(|pair| pair.starts_with("bodySHA256="))
    }

    pub fn uri(&self, target: &Uri, event: &Event) -> Uri {
        let Some(query) = self.query(event) else {
            return target.clone();
        };
        let merged = append_query(target.path(), target.query().unwrap_or_default(), query);
        merged.parse().unwrap_or_else(|_| target.clone())
    }

    pub fn headers(&self, delivery: &Delivery, body: &Bytes, now: Timestamp) -> HeaderMap {
        let event = &*delivery.stored.event;
        let source = self
            .sources
            .get(&event.source)
            .map(|source| source.for_event(event));
        let source = source.as_deref();
        let mut headers = event.forwarded_headers();
        if self.template.is_some() {
            // The sender's own headers describe and sign a body that has been replaced.
            let listed = headers.iter().filter(|(name, _)| {
                let name = name.as_str();
                let is_listed = source.is_some_and(|source| source.forwards_header(name));
                [TRACEPARENT, TRACESTATE].contains(&name)
                    || is_listed && !name.starts_with("content-")
            });
            headers = listed
                .map(|(name, value)| (name.clone(), value.clone()))
                .collect();
            headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        }
        if let Some((source, new_id)) = source.zip(delivery.new_id.as_ref()) {
            source.renew_ids(new_id, &mut headers);
        }
        // The sender's signature would vouch for a template's output, which anyone could then send to the relay.
        if let Some(source) = source.filter(|_| self.template.is_none()) {
            source.resign(
                event,
                body,
                || self.url_to_sign(source, event),
                now,
                &mut headers,
            );
        }
        self.sign_as_relay(source, delivery, body, now, &mut headers);
        add_metadata(delivery, &mut headers);
        headers
    }

    fn url_to_sign(&self, source: &Source, event: &Event) -> String {
        let original = event
            .signed_url()
            .or(source.public_url.as_deref())
            .unwrap_or_default();
        if self.signed_url.is_none() && self.forwards_query(event) {
            return original.into();
        }
        let without_query = original.split('?').next().unwrap_or_default();
        let url = self.signed_url.as_deref().unwrap_or(without_query);
        let (base, own) = url.split_once('?').unwrap_or((url, ""));
        self.query(event)
            .map_or_else(|| url.into(), |query| append_query(base, own, query))
    }

    fn sign_as_relay(
        &self,
        source: Option<&Source>,
        delivery: &Delivery,
        body: &[u8],
        now: Timestamp,
        headers: &mut HeaderMap,
    ) {
        // A signature would vouch for an event that nobody verified.
        let verified = delivery.stored.event.verified;
        let inherited =
            source.filter(|source| self.own_keys.is_none() && source.kind.uses_standard_webhooks());
        let own_keys = self.own_keys.iter().flatten();
        let keys = own_keys.chain(inherited.into_iter().flat_map(Source::shared_keys));
        let mut keys = keys.filter(|_| verified).peekable();
        let is_signed = keys.peek().is_some();
        standard::add_headers(headers, keys, delivery.webhook_id(), body, now);
        if is_signed && source.is_some_and(Source::needs_svix_headers) {
            for (name, svix_name) in standard::SCHEME.headers().zip(standard::SVIX.headers()) {
                if let Some(value) = headers.get(name).cloned() {
                    headers.insert(svix_name, value);
                }
            }
        }
    }
}

/// The headers as text, for a worker or a broker that takes each name once.
pub fn joined_headers(headers: &HeaderMap) -> BTreeMap<&str, Cow<'_, str>> {
    text::join_headers(
        headers
            .iter()
            .map(|(name, value)| (name.as_str(), json::text(value.as_bytes()))),
    )
}

/// A sender cannot override a parameter that the target's own query sets.
fn append_query(base: &str, own: &str, forwarded: &str) -> String {
    let name = |pair: &str| {
        url::form_urlencoded::parse(pair.as_bytes())
            .next()
            .map(|(name, _)| name.into_owned())
    };
    let own = own.split('&').filter(|pair| !pair.is_empty());
    let own_names: Vec<_> = own.clone().map(name).collect();
    let pairs = own.chain(
        forwarded
            .split('&')
            .filter(|pair| !own_names.contains(&name(pair))),
    );
    format!("{base}?{}", pairs.collect::<Vec<_>>().join("&"))
}

fn render(template: &Template, stored: &StoredEvent) -> Result<Bytes, Unsendable> {
    let fields = Fields::new(&stored.event, Some(&stored.public_id), stored.received_at);
    template
        .render(&fields)
        .map(Bytes::from)
        .map_err(|cause| Unsendable::Template("body", cause))
}

fn add_metadata(delivery: &Delivery, headers: &mut HeaderMap) {
    let stored = &*delivery.stored;
    let text = |value: &str| HeaderValue::from_str(value).ok();
    let flag = |applies: bool| applies.then_some(HeaderValue::from_static("true"));
    macro_rules! set {
        ($name:literal, $value:expr) => {
            if let Some(value) = $value {
                headers.append(const { HeaderName::from_static($name) }, value);
            }
        };
    }
    set!("hookhold-event-id", text(&stored.public_id));
    set!("hookhold-source", text(&stored.event.source));
    set!(
        "hookhold-attempt",
        Some(HeaderValue::from(delivery.attempts + 1))
    );
    set!(
        "hookhold-received-at",
        text(&stored.received_at.to_string())
    );
    let method = Some(stored.event.method()).filter(|method| method != Method::POST);
    set!(
        "hookhold-method",
        method.and_then(|method| text(method.as_str()))
    );
    set!(
        "hookhold-tenant",
        stored
            .event
            .tenant
            .as_ref()
            .and_then(|tenant| text(tenant.name()))
    );
    set!("hookhold-path", stored.event.path().and_then(text));
    set!("hookhold-replay", flag(delivery.generation > 0));
    set!("hookhold-backfilled", flag(stored.event.backfilled));
    set!("hookhold-late", flag(delivery.late));
    if let Some(traceparent) = delivery.traceparent.as_deref().and_then(text) {
        headers.insert(TRACEPARENT, traceparent);
    }
    set!("hookhold-unverified", flag(!stored.event.verified));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sender_cannot_override_a_parameter_of_the_target_however_it_spells_the_name() {
        assert_eq!(
            append_query("/hook", "key=own", "%6Bey=forged&a=1&a=2"),
            "/hook?key=own&a=1&a=2"
        );
        assert_eq!(append_query("/hook", "", "a=1"), "/hook?a=1");
    }
}
