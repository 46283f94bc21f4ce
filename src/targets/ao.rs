//! The `ao` kind of target. It gets records in batches, and AO accepts or refuses each batch as a whole.

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue};

use super::ao_record::record;
use super::batch::{count_that_fit, refuses_content, split_or_fail};
use super::sender::{BatchLimit, Connection, Sender};
use super::transport::{BodyLimit, Exchange, HttpTransport};
use crate::model::{AttemptResult, Delivery, Outcome, SendResult, ao};
use crate::signature::{self, Key, Message};
use crate::time::{Clock, Timestamp};
use crate::{json, text};

pub struct AoSender {
    pub transport: HttpTransport,
    pub key: Key,
    /// The target takes several `ao` sources, whose records may have the same ids.
    pub scopes_record_ids: bool,
}

impl Sender for AoSender {
    fn kind(&self) -> &'static str {
        ao::KIND
    }

    fn origin(&self) -> String {
        self.transport.client.endpoint.to_string()
    }

    fn address(&self) -> &str {
        self.transport.client.endpoint.expose_url()
    }

    fn batch_limit(&self) -> BatchLimit {
        BatchLimit {
            count: ao::MAX_RECORDS,
            bytes: ao::MAX_BODY,
            max_wait: None,
        }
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
        Ok(ao::envelope([&*record(delivery, self.scopes_record_ids)?]).into())
    }
}

/// The records of one request.
#[derive(Default)]
struct Batch {
    deliveries: Vec<Delivery>,
    records: Vec<String>,
    /// The deliveries whose bodies cannot be read, and those that do not fit.
    rest: SendResult,
}

impl Batch {
    /// A record is larger than its event, so fewer may fit than the lane expects.
    fn fill(deliveries: Vec<Delivery>, scope_ids: bool, now: Timestamp) -> Self {
        let mut batch = Self::default();
        let mut waiting = deliveries.into_iter();
        let lengths = waiting
            .by_ref()
            .filter_map(|delivery| match record(&delivery, scope_ids) {
                Ok(record) => {
                    batch.deliveries.push(delivery);
                    Some(batch.records.push_mut(record).len())
                }
                Err(cause) => {
                    batch
                        .rest
                        .results
                        .push(AttemptResult::unsendable(delivery, now, &cause));
                    None
                }
            });
        let count = count_that_fit(lengths, ao::MAX_RECORD_BYTES);
        batch.records.truncate(count);
        batch.rest.unsent = batch.deliveries.drain(count..).chain(waiting).collect();
        batch
    }
}

impl AoSender {
    async fn send_batch(
        &self,
        deliveries: Vec<Delivery>,
        connection: Connection,
        clock: &Clock,
    ) -> SendResult {
        let (scope_ids, now) = (self.scopes_record_ids, clock.timestamp());
        // A compressed body can take far longer to read than its size suggests.
        let building = deliveries.clone();
        let building = tokio::task::spawn_blocking(move || Batch::fill(building, scope_ids, now));
        let Ok(Batch {
            deliveries,
            records,
            mut rest,
        }) = building.await
        else {
            return SendResult {
                unsent: deliveries,
                ..SendResult::default()
            };
        };
        if deliveries.is_empty() {
            return rest;
        }
        let body = ao::envelope(records.iter().map(String::as_str));
        let headers = self.headers(&body, clock.timestamp());
        let uri = self.transport.uri().clone();
        let Exchange {
            mut attempt,
            outcome,
            body,
            ..
        } = self
            .transport
            .post(
                uri,
                headers,
                body.into(),
                connection,
                BodyLimit::Start,
                clock,
            )
            .await;

        let (outcome, remedy) = match attempt.status {
            Some(401) => (
                Outcome::Denied,
                ". Check this target's secret, and this machine's clock",
            ),
            Some(403) => (
                Outcome::Denied,
                ". The AO Webhook is no longer active: make a new one",
            ),
            Some(404) => (
                Outcome::Denied,
                ". Check the install ID in this target's URL",
            ),
            _ => (outcome, ""),
        };
        if let Some(error) = &mut attempt.error {
            *error = format!(
                "{error}{}{remedy}",
                explanation(&self.transport.redact(&body)).unwrap_or_default()
            );
        }
        let result = match refuses_content(&attempt) {
            true => split_or_fail(deliveries, attempt),
            false => AttemptResult::of_batch(deliveries, attempt, outcome),
        };
        rest.results.push(result);
        rest
    }

    fn headers(&self, body: &str, now: Timestamp) -> HeaderMap {
        let mut headers = HeaderMap::new();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        let message = Message {
            body: body.as_bytes(),
            ..Message::default()
        };
        signature::ao::SCHEME.sign([&self.key], message, now, &mut headers);
        headers
    }
}

/// The code and the message of AO's error response.
fn explanation(body: &str) -> Option<String> {
    let [error] = json::fields(body, ["error"])?;
    let [code, message] = json::fields(error?.get(), ["code", "message"])?.map(json::string);
    Some(text::line(
        &format!(": {}: {}", code?, message.unwrap_or_default()),
        300,
    ))
}
