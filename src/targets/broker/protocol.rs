//! What each broker implements: opening a connection, and publishing messages with confirmation.

use bytes::Bytes;
use http::HeaderMap;

use super::url::Scheme;
use crate::http::{ConnectError, tls};
use crate::model::{Delivery, GiveUp, Outcome};

/// What an `http` target would be sent, and where in the broker it goes.
pub struct Message {
    pub delivery: Delivery,
    /// The stream, the subject or the routing key.
    pub destination: String,
    pub headers: HeaderMap,
    pub body: Bytes,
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

#[derive(Debug, thiserror::Error)]
pub enum ConnectFailure {
    #[error(transparent)]
    Network(#[from] ConnectError),
    #[error(transparent)]
    Tls(#[from] tls::Failure),
    #[error("timed out. Check the URL's port, and whether the broker expects TLS")]
    TimedOut,
    /// The broker's own words, with the remedy.
    #[error("{0}")]
    Refused(String),
}

#[derive(Debug, thiserror::Error)]
pub enum SettingsError {
    #[error(transparent)]
    Tls(#[from] tls::SetupError),
    #[error("{0}")]
    Invalid(&'static str),
}

pub trait Broker: Send + Sync + 'static {
    /// The URL's scheme without TLS, and with it.
    const SCHEMES: [Scheme; 2];
    /// Whether `ca_file` or `client_cert` turns TLS on, whatever the scheme is.
    const CERTIFICATES_IMPLY_TLS: bool = false;
    /// An open connection, which concurrent calls of `publish` share.
    type Connection: Send + Sync;

    /// Connects and authenticates.
    fn connect(&self) -> impl Future<Output = Result<Self::Connection, ConnectFailure>> + Send;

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
