//! What all broker targets share: building messages, keeping one connection, and turning confirmations into attempts.

use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use bytes::Bytes;
use http::{HeaderMap, HeaderValue};
use tokio::sync::Mutex;

use super::protocol::{Broker, Confirmation, ConnectFailure, Failure, Message};
use super::url::BrokerUrl;
use crate::http::connector::CONNECT_TIMEOUT;
use crate::model::{Attempt, AttemptResult, Delivery, Outcome, SendResult, Unreachable};
use crate::targets::forwarding::Forwarding;
use crate::targets::transport::{BatchLimit, Connection, Transport, Unsendable, Upstream};
use crate::template::{Fields, NameTemplate};
use crate::text;
use crate::time::{Clock, Timestamp};

/// Messages that are ready at the same time are written together, and none waits for others.
const PIPELINE: BatchLimit = BatchLimit {
    count: 64,
    bytes: 1 << 20,
    max_wait: Some(Duration::ZERO),
};

pub struct Publishing {
    pub url: BrokerUrl,
    pub destination: NameTemplate,
    pub forwarding: Forwarding,
    pub headers: HeaderMap,
    pub timeout: Duration,
    /// The lane's rate limit counts requests, so each must then be one message.
    pub is_rate_limited: bool,
}

pub struct BrokerTransport<B: Broker> {
    broker: B,
    settings: Arc<Publishing>,
    /// It is opened when it is first needed, and replaced once it has closed.
    connection: Mutex<Option<Arc<B::Connection>>>,
}

#[async_trait]
impl<B: Broker> Upstream for BrokerTransport<B> {
    fn origin(&self) -> String {
        self.settings.url.to_string()
    }

    fn address(&self) -> &str {
        self.settings.url.expose()
    }

    async fn connect(&self) -> Result<(), Unreachable> {
        self.connection().await.map(drop)
    }
}

#[async_trait]
impl<B: Broker> Transport for BrokerTransport<B> {
    fn upstream(&self) -> &dyn Upstream {
        self
    }

    fn batch_limit(&self) -> BatchLimit {
        match self.settings.is_rate_limited {
            true => BatchLimit::ONE,
            false => PIPELINE,
        }
    }

    async fn send(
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
            Err(Unreachable(cause)) => {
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
                    let answer = answer.map(|other| text::line(&other, 300));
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

    fn preview(&self, delivery: &Delivery) -> Result<Bytes, Unsendable> {
        Ok(self
            .settings
            .message(delivery, delivery.stored.received_at)?
            .body)
    }
}

impl<B: Broker> BrokerTransport<B> {
    pub fn new(broker: B, settings: Publishing) -> Self {
        Self {
            broker,
            settings: Arc::new(settings),
            connection: Mutex::default(),
        }
    }

    async fn connection(&self) -> Result<Arc<B::Connection>, Unreachable> {
        let open = async {
            let mut current = self.connection.lock().await;
            current.take_if(|connection| !B::is_open(connection));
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
        let opened = opened.unwrap_or_else(|_| Err(ConnectFailure::TimedOut));
        opened.map_err(|cause| {
            Unreachable(format!(
                "cannot connect: {}",
                self.redact(&cause.to_string())
            ))
        })
    }

    fn redact(&self, cause: &str) -> String {
        text::redact(cause.as_bytes(), &self.settings.url.redactions())
    }

    async fn messages(
        &self,
        deliveries: &[Delivery],
        now: Timestamp,
    ) -> Vec<Result<Message, Unsendable>> {
        let settings = self.settings.clone();
        let build = move |delivery: &Delivery| settings.message(delivery, now);
        let Publishing {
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
            .map(|result| result.unwrap_or_else(timed_out))
            .collect()
    }
}

impl Publishing {
    fn message(&self, delivery: &Delivery, now: Timestamp) -> Result<Message, Unsendable> {
        let stored = &*delivery.stored;
        let fields = || Fields::new(&stored.event, Some(&stored.public_id), stored.received_at);
        let destination = self
            .destination
            .render(fields)
            .map_err(|cause| Unsendable::Template(self.destination.key, cause))?;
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
