//! The `http` kind of target. It gets each event's original body and id, with a fresh signature.

use async_trait::async_trait;
use bytes::Bytes;
use schemars::JsonSchema;
use serde::Deserialize;

use super::configured::Mode;
use super::context::Context;
use super::forwarding::Forwarding;
use super::json_array::Batch;
use super::kind::Kind;
use super::signature_warnings;
use super::transport::{Connection, Transport, Unsendable, Upstream};
use super::upstream::{BodyLimit, Exchange, HttpUpstream};
use crate::error::Error;
use crate::model::{AttemptResult, Delivery, Outcome, SendResult};
use crate::settings::values::At;
use crate::time::Clock;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// A minijinja template for the JSON to send. Values render as JSON.
    body: Option<At<String>>,
    batch: Option<Batch>,
}

impl Kind for Settings {
    const NAME: &str = "http";

    fn build(self, context: &mut Context) -> Result<Mode, Error> {
        if let Some(batch) = self.batch {
            return Ok(Mode::Push(Box::new(
                batch.transport(self.body.as_ref(), context)?,
            )));
        }
        signature_warnings::about_sources(context);
        let upstream = context.http_upstream()?;
        let forwarding = context.forwarding(self.body.as_ref(), upstream.uri().query())?;
        Ok(Mode::Push(Box::new(WebhookTransport {
            upstream,
            forwarding,
        })))
    }
}

struct WebhookTransport {
    upstream: HttpUpstream,
    forwarding: Forwarding,
}

#[async_trait]
impl Transport for WebhookTransport {
    fn upstream(&self) -> &dyn Upstream {
        &self.upstream
    }

    async fn send(
        &self,
        deliveries: Vec<Delivery>,
        connection: Connection,
        clock: &Clock,
    ) -> SendResult {
        SendResult::of_first(deliveries, |first| self.send_one(first, connection, clock)).await
    }

    fn preview(&self, delivery: &Delivery) -> Result<Bytes, Unsendable> {
        self.forwarding.preview(&delivery.stored)
    }
}

impl WebhookTransport {
    async fn send_one(
        &self,
        delivery: Delivery,
        connection: Connection,
        clock: &Clock,
    ) -> AttemptResult {
        let event = &delivery.stored.event;
        let body = match self.forwarding.body(&delivery.stored).await {
            Ok(body) => body,
            Err(cause) => return AttemptResult::unsendable(delivery, clock.timestamp(), &cause),
        };
        let uri = self.forwarding.uri(self.upstream.uri(), event);
        let headers = self.forwarding.headers(&delivery, &body, clock.timestamp());
        let Exchange {
            mut attempt,
            outcome,
            ..
        } = self
            .upstream
            .post(uri, headers, body, connection, BodyLimit::Start, clock)
            .await;
        if let (Outcome::Rejected, Some(error)) = (outcome, &mut attempt.error)
            && self.forwarding.lacks_secrets_of(event)
        {
            *error += &format!(
                ". It was sent without a current signature, because source \"{}\" is no longer in the config: put that back, or give the target secrets",
                event.source
            );
        }
        AttemptResult::new(delivery, attempt, outcome)
    }
}
