//! What all broker targets share: building messages, keeping one connection, and turning confirmations into attempts.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::{HeaderMap, HeaderValue};
use tokio::sync::Mutex;

use super::protocol::{Broker, Confirmation, Failure, Message};
use super::url::BrokerUrl;
use crate::http::connector::CONNECT_TIMEOUT;
use crate::model::{Attempt, AttemptResult, Delivery, Outcome, SendResult};
use crate::targets::forwarding::Forwarding;
use crate::targets::sender::{BatchLimit, Connection, Sender};
use crate::targets::transport::redact;
use crate::template::{Fields, NameTemplate};
use crate::text;
use crate::time::{Clock, Timestamp};

/// Messages that are ready at the same time are written together, and none waits for others.
const PIPELINE: BatchLimit = BatchLimit {
    count: 64,
    bytes: 1 << 20,
    max_wait: Some(Duration::ZERO),
};

pub struct Settings {
    pub url: BrokerUrl,
    pub destination: NameTemplate,
    pub forwarding: Forwarding,
    pub headers: HeaderMap,
    pub timeout: Duration,
    /// The lane's rate limit counts requests, so each must then be one message.
    pub is_rate_limited: bool,
}

pub struct BrokerSender<B: Broker> {
    broker: B,
    settings: Arc<Settings>,
    /// It is opened when it is first needed, and replaced once it has closed.
    connection: Mutex<Option<Arc<B::Connection>>>,
}

impl<B: Broker> Sender for BrokerSender<B> {
    fn kind(&self) -> &'static str {
        B::KIND
    }

    fn origin(&self) -> String {
        self.settings.url.to_string()
    }

    fn address(&self) -> &str {
        self.settings.url.expose()
    }

    fn batch_limit(&self) -> BatchLimit {
        match self.settings.is_rate_limited {
            true => BatchLimit::ONE,
            false => PIPELINE,
        }
    }

    fn connect(&self) -> BoxFuture<'_, Result<(), String>> {
        self.connection().map(|opened| opened.map(drop)).boxed()
    }

    fn send<'a>(
        &'a self,
        deliveries: Vec<Delivery>,
        connection: Connection,
        clock: &'a Clock,
    ) -> BoxFuture<'a, SendResult> {
        self.send_all(deliveries, connection, clock).boxed()
    }

    fn preview(&self, delivery: &Delivery) -> Result<Bytes, String> {
        Ok(self
            .settings
            .message(delivery, delivery.stored.received_at)?
            .body)
    }
}

impl<B: Broker> BrokerSender<B> {
    pub fn new(broker: B, settings: Settings) -> Self {
        Self {
            broker,
            settings: Arc::new(settings),
            connection: Mutex::default(),
        }
    }

    async fn connection(&self) -> Result<Arc<B::Connection>, String> {
        let open = async {
            let mut current = self.connection.lock().await;
            current.take_if(|it| !B::is_open(it));
            if let Some(open) = &*current {
                return Ok(open.clone());
            }
            let opened = Box::pin(self.broker.connect()).await?;
            Ok(current.insert(Arc::new(opened)).clone())
        };
        // The extra second lets the connector report its own timeout, which says more.
        let timeout = self
            .settings
            .timeout
            .min(CONNECT_TIMEOUT + Duration::from_secs(1));
        let opened = tokio::time::timeout(timeout, open).await;
        let opened = opened.unwrap_or_else(|_| {
            Err("timed out. Check the URL's port, and whether the broker expects TLS".to_owned())
        });
        opened.map_err(|cause| format!("cannot connect: {}", self.redact(&cause)))
    }

    fn redact(&self, cause: &str) -> String {
        redact(&self.settings.url.redactions(), cause.as_bytes())
    }

    async fn send_all(
        &self,
        deliveries: Vec<Delivery>,
        requested: Connection,
        clock: &Clock,
    ) -> SendResult {
        if deliveries.is_empty() {
            return SendResult::default();
        }
        let at = clock.timestamp();
        let started = Instant::now();
        let connection = match self.connection().await {
            Ok(connection) => connection,
            Err(cause) => {
                let attempt = Attempt::failed(at, &cause);
                return AttemptResult::of_batch(deliveries, attempt, Outcome::Unreachable).into();
            }
        };
        let mut results = Vec::with_capacity(deliveries.len());
        let mut messages = Vec::with_capacity(deliveries.len());
        let built = self.messages(&deliveries, at).await;
        for (delivery, message) in deliveries.into_iter().zip(built) {
            match message {
                Ok(message) => messages.push(message),
                Err(cause) => results.push(AttemptResult::unsendable(delivery, at, &cause)),
            }
        }
        let confirmations = self.publish(&connection, &messages).await;
        let duration = started.elapsed();
        for (Message { delivery, .. }, confirmation) in messages.into_iter().zip(confirmations) {
            let (attempt, outcome) = match confirmation {
                Ok(answer) => {
                    let answer = answer.map(|it| text::line(&it, 300));
                    (
                        Attempt {
                            at,
                            answer,
                            ..Attempt::default()
                        },
                        Outcome::Delivered,
                    )
                }
                Err(Failure { outcome, cause }) => {
                    (Attempt::failed(at, &self.redact(&cause)), outcome)
                }
            };
            let outcome = match outcome {
                // It has been resent at once already, and must now back off.
                Outcome::ConnectionClosed if requested == Connection::New => {
                    Outcome::Unavailable { retry_after: None }
                }
                outcome => outcome,
            };
            match results.last_mut() {
                // Deliveries that share a result are resent together, and so stay in order.
                Some(last) if outcome == Outcome::ConnectionClosed && last.outcome == outcome => {
                    last.deliveries.push(delivery)
                }
                _ => results.push(AttemptResult::new(
                    delivery,
                    Attempt {
                        duration,
                        ..attempt
                    },
                    outcome,
                )),
            }
        }
        SendResult {
            results,
            ..SendResult::default()
        }
    }

    async fn messages(
        &self,
        deliveries: &[Delivery],
        now: Timestamp,
    ) -> Vec<Result<Message, String>> {
        let settings = self.settings.clone();
        let build = move |delivery: &Delivery| settings.message(delivery, now);
        let Settings {
            forwarding,
            destination,
            ..
        } = &*self.settings;
        if forwarding.template.is_none() && !destination.reads_body() {
            return deliveries.iter().map(build).collect();
        }
        forwarding.build_all(deliveries, build).await
    }

    async fn publish(&self, connection: &B::Connection, messages: &[Message]) -> Vec<Confirmation> {
        let timeout = self.settings.timeout;
        let mut results = vec![None; messages.len()];
        let _ = tokio::time::timeout(
            timeout,
            self.broker.publish(connection, messages, &mut results),
        )
        .await;
        let timed_out = || {
            let timeout = humantime::format_duration(timeout);
            let remedy = B::on_timeout(connection);
            Err(Failure::unavailable(format!(
                "timed out: no confirmation in {timeout}. {remedy}"
            )))
        };
        results
            .into_iter()
            .map(|it| it.unwrap_or_else(timed_out))
            .collect()
    }
}

impl Settings {
    /// The error says why the delivery can never be sent.
    fn message(&self, delivery: &Delivery, now: Timestamp) -> Result<Message, String> {
        let stored = &*delivery.stored;
        let fields = || Fields::new(&stored.event, Some(&stored.public_id), stored.received_at);
        let destination = self.destination.render(fields)?;
        let body = self.forwarding.preview(stored)?;
        let mut headers = self.forwarding.headers(delivery, &body, now);
        if let Some(Ok(query)) = self
            .forwarding
            .query(&stored.event)
            .map(HeaderValue::from_str)
        {
            headers.insert("hookhold-query", query);
        }
        for (name, value) in &self.headers {
            headers.insert(name, value.clone());
        }
        Ok(Message {
            delivery: delivery.clone(),
            destination,
            headers,
            body,
        })
    }
}
