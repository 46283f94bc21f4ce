//! The `ao` kind of target. It gets records in batches, and AO accepts or refuses each batch as a whole.

use async_trait::async_trait;
use bytes::Bytes;
use http::HeaderMap;
use schemars::JsonSchema;
use serde::Deserialize;

use super::ao_record::record;
use super::batch::{refuses_content, split_or_fail};
use super::configured::Mode;
use super::context::Context;
use super::kind::Kind;
use super::transport::{BatchLimit, Connection, Transport, Unsendable, Upstream};
use super::upstream::{Exchange, HttpUpstream};
use crate::error::Error;
use crate::model::{AttemptResult, Delivery, Outcome, SendResult, ao, count_in_list, count_within};
use crate::signature::{self, Key, Message, SecretFormat};
use crate::time::{Clock, Timestamp};
use crate::{json, text};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {}

impl Kind for Settings {
    const NAME: &str = ao::KIND;

    fn build(self, context: &mut Context) -> Result<Mode, Error> {
        let upstream = context.http_upstream()?;
        context.refuse_senders_url()?;
        let keys = context.own_keys(SecretFormat::Text)?.unwrap_or_default();
        let [key] = <[Key; 1]>::try_from(keys).map_err(|_| context.error("needs exactly one secret, its AO Webhook's: add secrets = [\"env:AO_WEBHOOK_SECRET\"]"))?;
        let ao_sources = context
            .taken
            .iter()
            .filter(|source| source.kind.name == ao::KIND);
        Ok(Mode::Push(Box::new(AoTransport {
            upstream,
            key,
            scopes_record_ids: ao_sources.count() > 1,
        })))
    }
}

struct AoTransport {
    upstream: HttpUpstream,
    key: Key,
    /// The target takes several `ao` sources, whose records may have the same ids.
    scopes_record_ids: bool,
}

#[async_trait]
impl Transport for AoTransport {
    fn upstream(&self) -> &dyn Upstream {
        &self.upstream
    }

    fn batch_limit(&self) -> BatchLimit {
        BatchLimit {
            count: ao::MAX_RECORDS,
            bytes: ao::MAX_BODY,
            max_wait: None,
        }
    }

    async fn send(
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
        let mut headers = HeaderMap::new();
        let message = Message {
            body: body.as_bytes(),
            ..Message::default()
        };
        signature::ao::SCHEME.sign([&self.key], message, clock.timestamp(), &mut headers);
        let Exchange {
            mut attempt,
            outcome,
            body,
            ..
        } = self
            .upstream
            .post_json(headers, body.into(), connection, clock)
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
                explanation(&self.upstream.redact(&body)).unwrap_or_default()
            );
        }
        let result = match refuses_content(&attempt) {
            true => split_or_fail(deliveries, attempt),
            false => AttemptResult::of_batch(deliveries, attempt, outcome),
        };
        rest.results.push(result);
        rest
    }

    fn preview(&self, delivery: &Delivery) -> Result<Bytes, Unsendable> {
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
        // Records are built only until the request is full.
        count_within(ao::MAX_RECORD_BYTES, lengths);
        let sizes: Vec<_> = batch.records.iter().map(String::len).collect();
        let count = count_in_list(ao::MAX_RECORD_BYTES, &sizes);
        batch.records.truncate(count);
        batch.rest.unsent = batch.deliveries.drain(count..).chain(waiting).collect();
        batch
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
