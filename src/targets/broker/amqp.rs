//! The `amqp` kind of target, which publishes each event to RabbitMQ as a persistent, mandatory message, and
//! waits for the publisher confirm.
//!
//! Two things in AMQP do not say which message they concern. The broker confirms an unroutable message too, after
//! returning it, and lapin attaches the return to whichever confirm comes next. And the broker reports a message
//! that it refuses by closing the whole channel. Each group of messages therefore has a channel to itself until
//! all are confirmed, and returns are matched to messages by their ids.

use std::collections::HashSet;
use std::sync::atomic::{AtomicUsize, Ordering};

use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use lapin::options::{BasicPublishOptions, ConfirmSelectOptions};
use lapin::protocol::{AMQPErrorKind, AMQPSoftError};
use lapin::types::{AMQPValue, FieldTable, ShortString};
use lapin::uri::AMQPUri;
use lapin::{BasicProperties, Channel, ConnectionProperties, ErrorKind};
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::Deserialize;

use super::amqp_runtime::handshake;
use super::protocol::{Broker, Confirmation, ConnectFailure, Failure, Message, SettingsError};
use super::settings;
use super::url::{BrokerUrl, Scheme};
use crate::error::Error;
use crate::http::connector::{CONNECT_TIMEOUT, Connector, Options, Protocol};
use crate::http::{Address, tls};
use crate::settings::values::At;
use crate::targets::configured::Mode;
use crate::targets::context::Context;
use crate::targets::forwarding::joined_headers;
use crate::targets::kind::Kind;

const PERSISTENT: u8 = 2;
const BLOCKED: &str =
    "RabbitMQ has blocked publishers, because it is short of memory or disk: clear its alarm";

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// For kind "amqp": the exchange. Default: the default exchange, whose routing keys are the names of queues.
    exchange: Option<At<String>>,
    /// For kind "amqp": a template for the routing key.
    routing_key: Option<At<String>>,
    /// A minijinja template for the JSON to send. Values render as JSON.
    body: Option<At<String>>,
}

impl Kind for Settings {
    const NAME: &str = "amqp";

    fn build(self, context: &mut Context) -> Result<Mode, Error> {
        let exchange = self.exchange.unwrap_or_default();
        if exchange.contains("{{") {
            return Err(context.reader.error_at(
                &exchange,
                "`exchange` is a fixed name: put the template in `routing_key`",
            ));
        }
        // An exchange such as a fanout needs no routing key.
        if exchange.is_empty() {
            settings::required(context, "routing_key", &self.routing_key)?;
        }
        let name = &context.table.name;
        settings::build(
            context,
            ("routing_key", &self.routing_key.unwrap_or_default()),
            self.body.as_ref(),
            |url, options| Amqp::new(name, url, options, &exchange),
        )
    }
}

pub struct Amqp {
    /// What RabbitMQ's management pages call the connection.
    name: String,
    address: Address,
    connector: Connector,
    uri: AMQPUri,
    exchange: ShortString,
}

pub struct Connection {
    connection: lapin::Connection,
    idle: Mutex<Vec<Channel>>,
    /// The broker does not announce its size limit. A body larger than any that it has taken is published
    /// alone, so that its refusal leaves no other message in doubt.
    largest_confirmed: AtomicUsize,
}

fn short(text: &str) -> Option<ShortString> {
    (text.len() <= usize::from(u8::MAX)).then(|| text.into())
}

impl Amqp {
    pub fn new(
        target: &str,
        url: &BrokerUrl,
        options: Options,
        exchange: &str,
    ) -> Result<Self, SettingsError> {
        let mut uri: AMQPUri = url.expose().parse().map_err(|_| {
            SettingsError::Invalid("the URL's virtual host or query is not valid: write it like amqp://host/vhost?heartbeat=30")
        })?;
        // By the standard, a final slash names an empty virtual host, which no one means.
        if uri.vhost.is_empty() {
            uri.vhost = "/".into();
        }
        Ok(Self {
            name: format!("hookhold {target}"),
            address: url.address.clone(),
            connector: Connector::new(options, Protocol::Other, url.address.uses_tls)?,
            uri,
            exchange: short(exchange).ok_or(SettingsError::Invalid(
                "`exchange` is longer than AMQP's 255 bytes",
            ))?,
        })
    }

    /// Publishes the messages on one channel. After an error, those with no result may or may not be stored.
    async fn publish_group(
        &self,
        connection: &Connection,
        messages: &[Message],
        results: &mut [Option<Confirmation>],
    ) -> lapin::Result<()> {
        let channel = connection.channel().await?;
        let options = BasicPublishOptions {
            mandatory: true,
            immediate: false,
        };
        // Each future queues its frames when it is first polled, so the messages are written in order.
        let confirms = messages.iter().map(|message| {
            let key = message.destination.as_str().into();
            let published = channel.basic_publish(
                self.exchange.clone(),
                key,
                options,
                &message.body,
                properties(message),
            );
            async { published.await?.await }
        });
        let mut returned = HashSet::new();
        let mut acks = Vec::with_capacity(messages.len());
        for confirm in futures_util::future::join_all(confirms).await {
            acks.push(confirm.map(|confirm| {
                let is_ack = confirm.is_ack();
                let id = confirm
                    .take_message()
                    .and_then(|message| message.properties.message_id().clone());
                returned.extend(id.map(|id| id.to_string()));
                is_ack
            }));
        }
        // The broker's own reason is more useful than that the channel was already closed.
        let errors = acks.iter().filter_map(|ack| ack.as_ref().err());
        let error = errors
            .max_by_key(|error| matches!(error.kind(), ErrorKind::ProtocolError(_)))
            .cloned();
        // If a confirm failed, a return may have been lost with it.
        if error.is_none() || returned.is_empty() {
            for ((message, ack), result) in messages.iter().zip(acks).zip(results) {
                let Ok(is_ack) = ack else { continue };
                connection
                    .largest_confirmed
                    .fetch_max(message.body.len(), Ordering::Relaxed);
                *result = Some(self.interpret(message, is_ack, &returned));
            }
        }
        error.map_or(Ok(()), Err)?;
        connection.idle.lock().push(channel);
        Ok(())
    }

    fn interpret(
        &self,
        message: &Message,
        is_ack: bool,
        returned: &HashSet<String>,
    ) -> Confirmation {
        if returned.contains(&message.delivery.stored.public_id) {
            return Err(Failure::rejected(format!(
                "no queue takes the routing key \"{}\" on the exchange \"{}\", so the message is unroutable: bind one",
                message.destination, self.exchange
            )));
        }
        is_ack.then_some(None).ok_or_else(|| {
            Failure::unavailable(
                "RabbitMQ refused the message (nack): a queue is full or unavailable".into(),
            )
        })
    }

    /// If the broker closes the channel over one message, the unconfirmed ones are published alone to find it.
    async fn publish_run(
        &self,
        connection: &Connection,
        messages: &[Message],
        results: &mut [Option<Confirmation>],
    ) {
        let Err(error) = self.publish_group(connection, messages, results).await else {
            return;
        };
        let concerns_all = messages.len() == 1
            || !Self::is_open(connection)
            || soft_error(&error) == Some(&AMQPSoftError::NOTFOUND);
        for (message, result) in messages
            .chunks(1)
            .zip(results.chunks_mut(1))
            .filter(|(_, result)| result[0].is_none())
        {
            let published = match concerns_all {
                true => Err(error.clone()),
                false => self.publish_group(connection, message, result).await,
            };
            if let Err(error) = published {
                result[0] = Some(Err(self.failure(&message[0], &error)));
            }
        }
    }

    fn failure(&self, message: &Message, error: &lapin::Error) -> Failure {
        let cause = describe(error);
        match soft_error(error) {
            _ if cause.contains("is larger than") => {
                Failure::too_large(message, &format!("max_message_size ({cause})"))
            }
            Some(AMQPSoftError::NOTFOUND) => Failure::denied(format!(
                "{cause}. Declare the exchange, or correct `exchange`"
            )),
            Some(_) => Failure::rejected(format!("RabbitMQ refused the message: {cause}")),
            None => Failure::connection_closed(&cause),
        }
    }
}

/// An error with which the broker closes a channel, and not the connection.
fn soft_error(error: &lapin::Error) -> Option<&AMQPSoftError> {
    match error.kind() {
        ErrorKind::ProtocolError(error) => match error.kind() {
            AMQPErrorKind::Soft(error) => Some(error),
            _ => None,
        },
        _ => None,
    }
}

fn describe(error: &lapin::Error) -> String {
    match error.kind() {
        ErrorKind::ProtocolError(error) => error.get_message().to_string(),
        _ => error.to_string(),
    }
}

/// An upper bound on the size of the frame that holds a message's [`properties`].
fn header_frame_bytes(message: &Message) -> usize {
    const FIXED_FIELDS: usize = 64;
    const PER_HEADER: usize = 6;
    let stored = &message.delivery.stored;
    // The content type and the encoding are properties as well as headers.
    let copies = |name: &str| 1 + usize::from(name.starts_with("content-"));
    let headers = joined_headers(&message.headers)
        .into_iter()
        .map(|(name, value)| PER_HEADER + name.len() + value.len() * copies(name));
    FIXED_FIELDS + stored.public_id.len() + stored.event.event_type.len() + headers.sum::<usize>()
}

fn properties(message: &Message) -> BasicProperties {
    let stored = &message.delivery.stored;
    // RabbitMQ routes by the headers `CC` and `BCC`. A sender cannot set them, because these names are in lower case.
    let mut headers = FieldTable::default();
    for (name, value) in joined_headers(&message.headers) {
        if let Some(name) = short(name) {
            headers.insert(name, AMQPValue::LongString(value.as_bytes().into()));
        }
    }
    let mut properties = BasicProperties::default()
        .with_delivery_mode(PERSISTENT)
        .with_message_id(stored.public_id.as_str().into())
        .with_timestamp(stored.received_at.unix_seconds().cast_unsigned())
        .with_headers(headers);
    let header = |name| short(message.headers.get(name)?.to_str().ok()?);
    if let Some(content_type) = header(CONTENT_TYPE) {
        properties = properties.with_content_type(content_type);
    }
    if let Some(encoding) = header(CONTENT_ENCODING) {
        properties = properties.with_content_encoding(encoding);
    }
    match short(&stored.event.event_type) {
        Some(event_type) => properties.with_type(event_type),
        None => properties,
    }
}

impl Connection {
    async fn channel(&self) -> lapin::Result<Channel> {
        let idle = self.idle.lock().pop();
        if let Some(channel) = idle.filter(|channel| channel.status().connected()) {
            return Ok(channel);
        }
        let channel = self.connection.create_channel().await?;
        channel
            .confirm_select(ConfirmSelectOptions::default())
            .await?;
        Ok(channel)
    }
}

impl Broker for Amqp {
    const SCHEMES: [Scheme; 2] = [
        Scheme {
            name: "amqp",
            default_port: 5672,
            uses_tls: false,
        },
        Scheme {
            name: "amqps",
            default_port: 5671,
            uses_tls: true,
        },
    ];
    type Connection = Connection;

    async fn connect(&self) -> Result<Connection, ConnectFailure> {
        let connected = self
            .connector
            .connect(&self.address, CONNECT_TIMEOUT)
            .await?;
        let properties =
            ConnectionProperties::default().with_connection_name(self.name.as_str().into());
        let connection = handshake(connected.stream, self.uri.clone(), properties).await;
        let connection = connection.map_err(|error| {
            let cause = describe(&error);
            match error.kind() {
                ErrorKind::ProtocolError(_) => ConnectFailure::Refused(format!(
                    "{cause}. Check the user name, the password and the virtual host in the URL"
                )),
                _ if self.address.uses_tls => {
                    tls::Failure::new(cause, "amqp://", tls::CA_FILE).into()
                }
                _ => ConnectFailure::Refused(format!(
                    "{cause}. If the server expects TLS, use amqps://"
                )),
            }
        })?;
        Ok(Connection {
            connection,
            idle: Mutex::default(),
            largest_confirmed: AtomicUsize::new(0),
        })
    }

    fn is_open(connection: &Connection) -> bool {
        connection.connection.status().connected()
    }

    async fn publish(
        &self,
        connection: &Connection,
        mut messages: &[Message],
        mut results: &mut [Option<Confirmation>],
    ) {
        if connection.connection.status().blocked() {
            return results.fill(Some(Err(Failure::unavailable(BLOCKED.into()))));
        }
        // AMQP sends all of a message's headers in one frame. A larger frame would close the connection.
        let frame_max = connection.connection.configuration().frame_max() as usize;
        let fits_frame = |message: &Message| header_frame_bytes(message) <= frame_max;
        while let Some(first) = messages.first() {
            if !fits_frame(first) {
                let limit = format!("frame_max = {frame_max}, which its headers must fit into");
                results[0] = Some(Err(Failure::too_large(first, &limit)));
                messages = &messages[1..];
                results = &mut results[1..];
                continue;
            }
            let largest = connection.largest_confirmed.load(Ordering::Relaxed);
            let known_to_fit = messages
                .iter()
                .take_while(|message| message.body.len() <= largest && fits_frame(message));
            let length = known_to_fit.count().max(1);
            let run = messages.split_off(..length).unwrap_or_default();
            let results = results.split_off_mut(..length).unwrap_or_default();
            self.publish_run(connection, run, results).await;
        }
    }

    fn on_timeout(connection: &Connection) -> &'static str {
        match connection.connection.status().blocked() {
            true => BLOCKED,
            false => "Check the network, and whether the queues are available",
        }
    }
}
