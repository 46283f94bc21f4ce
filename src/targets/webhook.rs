//! The `http` kind of target. It gets each event's original body and id, with a fresh signature.

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::forwarding::Forwarding;
use super::sender::{Connection, Sender};
use super::transport::{BodyLimit, Exchange, HttpTransport};
use crate::model::{AttemptResult, Delivery, Outcome, SendResult};
use crate::time::Clock;

pub struct WebhookSender {
    pub transport: HttpTransport,
    pub forwarding: Forwarding,
}

impl Sender for WebhookSender {
    fn kind(&self) -> &'static str {
        "http"
    }

    fn origin(&self) -> String {
        self.transport.client.endpoint.to_string()
    }

    fn address(&self) -> &str {
        self.transport.client.endpoint.expose_url()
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
        SendResult::of_first(deliveries, move |first| {
            self.send_one(first, connection, clock)
        })
        .boxed()
    }

    fn preview(&self, delivery: &Delivery) -> Result<Bytes, String> {
        self.forwarding.preview(&delivery.stored)
    }
}

impl WebhookSender {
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
        let uri = self.forwarding.uri(self.transport.uri(), event);
        let headers = self.forwarding.headers(&delivery, &body, clock.timestamp());
        let Exchange {
            mut attempt,
            outcome,
            ..
        } = self
            .transport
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
