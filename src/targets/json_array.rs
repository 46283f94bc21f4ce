//! An `http` target with `batch`. It gets the bodies of many events as one JSON array, in one signed request.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue};
use sha2::{Digest, Sha256};

use super::batch::{count_that_fit, split_or_fail};
use super::forwarding::Forwarding;
use super::sender::{BatchLimit, Connection, Sender};
use super::transport::{BodyLimit, Exchange, HttpTransport};
use crate::json;
use crate::model::{Attempt, AttemptResult, Delivery, Outcome, SendResult};
use crate::signature::{Key, Message, standard};
use crate::time::{Clock, Timestamp};

pub struct ArraySender {
    pub transport: HttpTransport,
    pub forwarding: Arc<Forwarding>,
    pub keys: Vec<Key>,
    pub limit: BatchLimit,
    /// Whether the last request succeeded, not counting those that were split to find the cause of a 403, 502 or 504.
    pub is_accepting: AtomicBool,
}

impl Sender for ArraySender {
    fn kind(&self) -> &'static str {
        "http"
    }

    fn origin(&self) -> String {
        self.transport.client.endpoint.to_string()
    }

    fn address(&self) -> &str {
        self.transport.client.endpoint.expose_url()
    }

    fn batch_limit(&self) -> BatchLimit {
        self.limit
    }

    fn connect(&self) -> BoxFuture<'_, Result<(), String>> {
        self.transport.connect().boxed()
    }

    fn send<'a>(
        &'a self,
        deliveries: Vec<Delivery>,
        connection: Connection,
        clock: &'a Clock,
    ) -> BoxFuture<'a, SendResult> {
        self.send_batch(deliveries, connection, clock).boxed()
    }

    fn preview(&self, delivery: &Delivery) -> Result<Bytes, String> {
        Ok(array(&[element(&self.forwarding, delivery)?]))
    }
}

impl ArraySender {
    async fn send_batch(
        &self,
        deliveries: Vec<Delivery>,
        connection: Connection,
        clock: &Clock,
    ) -> SendResult {
        // A signature would vouch for unverified events, so they go in requests of their own.
        let verified = deliveries
            .first()
            .is_some_and(|it| it.stored.event.verified);
        let (alike, mut unsent): (Vec<_>, _) = deliveries
            .into_iter()
            .partition(|it| it.stored.event.verified == verified);
        let mut results = Vec::new();
        let mut deliveries = Vec::new();
        let mut elements = Vec::new();
        let built = self.elements(&alike).await;
        let mut alike = alike.into_iter();
        for (element, delivery) in built.into_iter().zip(alike.by_ref()) {
            match element {
                Ok(element) => {
                    deliveries.push(delivery);
                    elements.push(element);
                }
                Err(cause) => results.push(AttemptResult::unsendable(
                    delivery,
                    clock.timestamp(),
                    &cause,
                )),
            }
        }
        let count = count_that_fit(
            elements.iter().map(Bytes::len),
            self.limit.bytes.saturating_sub("[]".len()),
        );
        unsent.splice(..0, deliveries.drain(count..).chain(alike));
        if count > 0 {
            let body = array(&elements[..count]);
            drop(elements);
            let headers = self.headers(&deliveries, &body, verified, clock.timestamp());
            let uri = self.transport.uri().clone();
            let posted =
                self.transport
                    .post(uri, headers, body, connection, BodyLimit::Start, clock);
            let Exchange {
                attempt, outcome, ..
            } = posted.await;
            results.push(self.interpret(deliveries, attempt, outcome));
        }
        SendResult {
            results,
            unsent,
            stale: Vec::new(),
        }
    }

    /// The elements of the first deliveries. Decompressing or a template can make one far larger than its event,
    /// so no more are built once the request is full.
    async fn elements(&self, deliveries: &[Delivery]) -> Vec<Result<Bytes, String>> {
        let forwarding = self.forwarding.clone();
        let limit = self.limit.bytes;
        let mut bytes = 0;
        let build = move |delivery: &Delivery| {
            if bytes > limit {
                return Ok(None);
            }
            let element = element(&forwarding, delivery)?;
            bytes += element.len();
            Ok(Some(element))
        };
        let built = self.forwarding.build_all(deliveries, build).await;
        built.into_iter().map_while(Result::transpose).collect()
    }

    fn interpret(
        &self,
        deliveries: Vec<Delivery>,
        attempt: Attempt,
        outcome: Outcome,
    ) -> AttemptResult {
        // One failure may be the target's own trouble, and splitting would then send it twice as many requests as events.
        let has_failed_before = deliveries.iter().any(|it| it.backoff.failures > 0);
        let may_be_one_event = matches!(attempt.status, Some(403 | 502 | 504))
            && !matches!(
                outcome,
                Outcome::Unavailable {
                    retry_after: Some(_)
                }
            );
        let splits =
            may_be_one_event && has_failed_before && self.is_accepting.load(Ordering::Relaxed);
        if !splits || deliveries.len() == 1 {
            self.is_accepting
                .store(outcome == Outcome::Delivered, Ordering::Relaxed);
        }
        match (outcome, attempt.status) {
            _ if splits => split_or_fail(deliveries, attempt),
            (Outcome::Rejected, Some(300..=399 | 401 | 403..=405)) => {
                AttemptResult::of_batch(deliveries, attempt, Outcome::Denied)
            }
            (Outcome::Rejected, Some(status)) if status < 500 || has_failed_before => {
                split_or_fail(deliveries, attempt)
            }
            _ => AttemptResult::of_batch(deliveries, attempt, outcome),
        }
    }

    fn headers(
        &self,
        deliveries: &[Delivery],
        body: &[u8],
        verified: bool,
        now: Timestamp,
    ) -> HeaderMap {
        let mut headers = HeaderMap::new();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        headers.insert("hookhold-batch-size", deliveries.len().into());
        let id = batch_id(deliveries);
        if verified && !self.keys.is_empty() {
            let message = Message {
                id: id.as_bytes(),
                body,
                ..Message::default()
            };
            standard::SCHEME.sign(&self.keys, message, now, &mut headers);
            return headers;
        }
        if let Ok(id) = HeaderValue::from_str(&id) {
            headers.insert("webhook-id", id);
        }
        headers.insert("webhook-timestamp", now.unix_seconds().into());
        if !verified {
            headers.insert("hookhold-unverified", HeaderValue::from_static("true"));
        }
        headers
    }
}

/// The id is the same only for the same deliveries, so a receiver that deduplicates by it drops no event.
fn batch_id(deliveries: &[Delivery]) -> String {
    let mut hash = Sha256::new();
    for delivery in deliveries {
        hash.update(&delivery.stored.public_id);
        hash.update(delivery.generation.to_be_bytes());
    }
    format!("batch_{}", hex::encode(&hash.finalize()[..16]))
}

/// One JSON value. It is validated, because a body such as `1, 2` would otherwise add elements to the array.
fn element(forwarding: &Forwarding, delivery: &Delivery) -> Result<Bytes, String> {
    if forwarding.template.is_some() {
        return forwarding.preview(&delivery.stored);
    }
    let document = delivery.stored.event.encoded_body().decode()?;
    json::validate(&document.text).map_err(|error| {
        format!("the body is not JSON or a form ({error}), so it cannot be in a batch: give the target body = \"{{{{ hookhold.body }}}}\" to send its text")
    })?;
    Ok(document.text.into_owned().into())
}

fn array(elements: &[Bytes]) -> Bytes {
    let mut array = Vec::with_capacity(elements.iter().map(|it| it.len() + 1).sum::<usize>() + 1);
    for (index, element) in elements.iter().enumerate() {
        array.push(if index == 0 { b'[' } else { b',' });
        array.extend_from_slice(element);
    }
    array.push(b']');
    array.into()
}
