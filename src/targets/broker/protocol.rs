//! What each broker implements: opening a connection, and publishing messages with confirmation.

use std::borrow::Cow;

use bytes::Bytes;
use http::HeaderMap;

use super::url::Scheme;
use crate::model::{Delivery, GiveUp, Outcome};

/// What an `http` target would be sent, and where in the broker it goes.
pub struct Message {
    pub delivery: Delivery,
    /// The stream, the subject or the routing key.
    pub destination: String,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Message {
    /// Each header once. The values of a repeated one are joined with commas, as HTTP allows.
    pub fn joined_headers(&self) -> impl Iterator<Item = (&str, Cow<'_, str>)> {
        self.headers.keys().map(|name| {
            let values = self.headers.get_all(name).iter();
            let values = values.map(|it| String::from_utf8_lossy(it.as_bytes()));
            let joined = values.reduce(|all, next| format!("{all}, {next}").into());
            (name.as_str(), joined.unwrap_or_default())
        })
    }
}

/// On success, this has the broker's name for the stored message, if it gives one.
pub type Confirmation = Result<Option<String>, Failure>;

#[derive(Clone)]
pub struct Failure {
    pub outcome: Outcome,
    pub cause: String,
}

impl Failure {
    /// The broker refused this message, and may take others.
    pub fn rejected(cause: String) -> Self {
        Self {
            outcome: Outcome::Rejected,
            cause,
        }
    }

    /// The broker cannot take messages now.
    pub fn unavailable(cause: String) -> Self {
        Self {
            outcome: Outcome::Unavailable { retry_after: None },
            cause,
        }
    }

    /// The target's settings must change before the broker takes any message.
    pub fn denied(cause: String) -> Self {
        Self {
            outcome: Outcome::Denied,
            cause,
        }
    }

    /// The broker may or may not have stored the message.
    pub fn connection_closed(cause: &str) -> Self {
        Self {
            outcome: Outcome::ConnectionClosed,
            cause: format!(
                "the connection closed before the broker confirmed the message: {cause}"
            ),
        }
    }

    /// `limit` names the broker's setting.
    pub fn too_large(message: &Message, limit: &str) -> Self {
        Self {
            outcome: Outcome::PermanentFailure(GiveUp::Permanent),
            cause: format!(
                "the message is too large: with its body of {} bytes, it is over the broker's limit, {limit}. Raise that and replay, or send less with `body`",
                message.body.len()
            ),
        }
    }
}

pub trait Broker: Send + Sync + 'static {
    /// The value of `kind` in the config.
    const KIND: &'static str;
    /// The URL's scheme without TLS, and with it.
    const SCHEMES: [Scheme; 2];
    /// An open connection, which concurrent calls of `publish` share.
    type Connection: Send + Sync;

    /// Connects and authenticates. The error gives the cause, and the remedy if one is known.
    fn connect(&self) -> impl Future<Output = Result<Self::Connection, String>> + Send;

    fn is_open(connection: &Self::Connection) -> bool;

    /// Publishes the messages in order, and fills in the result of each as it arrives. A success means that
    /// the broker has stored the message. The future is dropped when the target's timeout passes.
    fn publish(
        &self,
        connection: &Self::Connection,
        messages: &[Message],
        results: &mut [Option<Confirmation>],
    ) -> impl Future<Output = ()> + Send;

    /// Is told that `publish` timed out, and returns what the operator should check.
    fn on_timeout(connection: &Self::Connection) -> &'static str;
}
