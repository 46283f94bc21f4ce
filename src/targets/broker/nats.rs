//! The `nats` kind of target, which publishes each event to JetStream and waits for the stream's acknowledgement.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use async_nats::client::RequestErrorKind;
use async_nats::{
    Client, ConnectErrorKind, ConnectOptions, Event, HeaderMap, HeaderName, HeaderValue,
    ServerError,
};
use futures_util::stream::FuturesUnordered;
use futures_util::{Stream, StreamExt};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;
use tokio::sync::{OnceCell, broadcast};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::protocol::{Broker, Confirmation, ConnectFailure, Failure, Message, SettingsError};
use super::settings;
use super::url::{BrokerUrl, Scheme};
use crate::error::Error;
use crate::http::connector::Options;
use crate::http::tls;
use crate::settings::values::At;
use crate::targets::configured::Mode;
use crate::targets::context::Context;
use crate::targets::kind::Kind;
use crate::text;

/// NATS sends no reply for a subject that is forbidden, or that has only ordinary subscribers. After this long
/// without one, the relay looks for the reason.
const DIAGNOSE_AFTER: Duration = Duration::from_secs(1);
const PING_INTERVAL: Duration = Duration::from_secs(10);
/// JetStream's error codes for a message, and for headers, that are too large.
const MESSAGE_TOO_LARGE: u64 = 10054;
const HEADERS_TOO_LARGE: u64 = 10097;
/// The refusals that pass, although their status is under 500: the account is full, a message with this id is still
/// being replicated, and the stream has too many messages waiting.
const TEMPORARY: [u64; 3] = [10002, 10158, 10167];
const NOT_ENABLED_FOR_ACCOUNT: u64 = 10039;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// For kind "nats": a template for the subject, which a JetStream stream must take.
    subject: Option<At<String>>,
    /// For kind "nats": the text of a .creds file, or an NKey seed.
    credentials: Option<At<String>>,
    /// A minijinja template for the JSON to send. Values render as JSON.
    body: Option<At<String>>,
}

impl Kind for Settings {
    const NAME: &str = "nats";

    fn build(self, context: &mut Context) -> Result<Mode, Error> {
        let reader = context.reader;
        for route in [&context.server.proxy, &context.server.socket] {
            reader.refuse(
                route,
                "a nats target can only connect directly: remove `proxy` and `socket`",
            )?;
        }
        let subject = settings::required(context, "subject", &self.subject)?;
        let credentials = self
            .credentials
            .map(|written| reader.resolve(&written, "`credentials`"));
        let credentials = credentials.transpose()?.flatten();
        let name = context.table.name.as_str().into();
        let mode = settings::build(
            context,
            ("subject", subject),
            self.body.as_ref(),
            |url, options| Nats::new(name, url, &options, credentials.as_deref()),
        )?;
        match mistake_in_subject(subject) {
            Some(mistake) => Err(reader.error_at(
                subject,
                format!("`subject` of {}: {mistake}", context.whose()),
            )),
            None => Ok(mode),
        }
    }
}

/// Checks the template's own text. Each `{{ … }}` and `{% … %}` stands for one plain word.
fn mistake_in_subject(template: &str) -> Option<&'static str> {
    let mut pieces = template.split('{');
    let first = pieces.next().unwrap_or_default();
    let rest = pieces.map(|piece| piece.rsplit_once('}').map_or("", |(_, text)| text));
    let subject = [first]
        .into_iter()
        .chain(rest)
        .collect::<Vec<_>>()
        .join("x");
    if subject.contains(char::is_whitespace) || subject.split('.').any(str::is_empty) {
        return Some("a subject is words with single dots between them, and has no spaces");
    }
    if subject.split('.').any(|word| ["*", ">"].contains(&word)) {
        return Some(
            "a message cannot be published to a wildcard: write a word or {{ hookhold.type }} in its place",
        );
    }
    None
}

pub struct Nats {
    /// The target's name.
    target: Arc<str>,
    server: String,
    options: ConnectOptions,
}

pub struct Connection {
    client: Client,
    closed: CancellationToken,
    /// The errors that the server sends on its own, and not as replies.
    errors: broadcast::Sender<String>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Reply {
    Refused {
        error: ApiError,
    },
    Stored {
        stream: String,
        seq: u64,
        #[serde(default)]
        duplicate: bool,
    },
}

#[derive(Deserialize)]
struct ApiError {
    code: u16,
    #[serde(default)]
    err_code: u64,
    #[serde(default)]
    description: String,
}

impl Nats {
    /// `credentials` is the text of a `.creds` file, or an NKey seed.
    pub fn new(
        target: Arc<str>,
        url: &BrokerUrl,
        connection: &Options,
        credentials: Option<&str>,
    ) -> Result<Self, SettingsError> {
        // The lane decides when to connect again. The library's smallest limit is one try.
        let mut options = ConnectOptions::new()
            .name(format!("hookhold {target}"))
            .max_reconnects(1)
            .ignore_discovered_servers()
            .ping_interval(PING_INTERVAL)
            .request_timeout(None);
        if url.address.uses_tls {
            options = options
                .require_tls(true)
                .tls_client_config(connection.tls()?);
        }
        options = match (url.user.clone(), url.password.clone()) {
            (Some(user), Some(password)) => options.user_and_password(user, password),
            (Some(token), None) | (None, Some(token)) => options.token(token),
            (None, None) => options,
        };
        options = match credentials {
            None => options,
            Some(seed) if seed.starts_with("SU") => options.nkey(seed.into()),
            // The parser needs the final line break, which the config's reader removes.
            Some(file) => options.credentials(&format!("{file}\n")).map_err(|_| {
                SettingsError::Invalid("`credentials` is neither the text of a .creds file nor an NKey seed: write it like \"file:relay.creds\"")
            })?,
        };
        Ok(Self {
            target,
            server: format!("nats://{}", url.address),
            options,
        })
    }

    /// JetStream drops a message whose id it has seen, which removes the copies that a retry can make. A replay
    /// is meant to be a new message, and so is the same event from another target.
    fn message_id(&self, message: &Message) -> String {
        let delivery = &message.delivery;
        format!(
            "{}:{}:{}",
            delivery.stored.public_id, self.target, delivery.generation
        )
    }

    fn headers(&self, message: &Message) -> HeaderMap {
        let mut headers = HeaderMap::new();
        // Headers with this prefix are instructions to the server, such as to purge the stream.
        for (name, value) in message
            .headers
            .iter()
            .filter(|(name, _)| !name.as_str().starts_with("nats-"))
        {
            if let Ok(name) = name.as_str().parse::<HeaderName>() {
                headers.append(
                    name,
                    HeaderValue::from_lossy(&String::from_utf8_lossy(value.as_bytes())),
                );
            }
        }
        headers.insert(
            async_nats::header::NATS_MESSAGE_ID,
            HeaderValue::from_lossy(&self.message_id(message)),
        );
        headers
    }

    async fn store_all(
        &self,
        connection: &Connection,
        messages: &[Message],
        results: &mut [Option<Confirmation>],
    ) {
        let mut reported = connection.errors.subscribe();
        let absences: HashMap<_, _> = messages
            .iter()
            .map(|message| (&message.destination, OnceCell::new()))
            .collect();
        let mut replies = FuturesUnordered::new();
        for (index, message) in messages.iter().enumerate() {
            let absence = &absences[&message.destination];
            replies.push(async move { (index, self.store(connection, message, absence).await) });
        }
        if timeout(DIAGNOSE_AFTER, collect(&mut replies, results))
            .await
            .is_ok()
        {
            return;
        }
        let errors: Vec<_> = (0..reported.len())
            .filter_map(|_| reported.try_recv().ok())
            .collect();
        let mut reasons = HashMap::new();
        for (message, result) in messages.iter().zip(results.iter_mut()) {
            if result.is_some() {
                continue;
            }
            let subject = &*message.destination;
            let reason = match reasons.remove(subject) {
                Some(reason) => reason,
                None => connection.diagnose(subject, &errors).await,
            };
            *result = reason.clone().map(Err);
            reasons.insert(subject, reason);
            // A slow server must not be asked about every subject while its replies wait to be read.
            if result.is_none() {
                break;
            }
        }
        collect(&mut replies, results).await;
    }

    /// `absence` says why nothing listens on the message's subject. It is found out once for all such messages.
    async fn store(
        &self,
        connection: &Connection,
        message: &Message,
        absence: &OnceCell<Failure>,
    ) -> Confirmation {
        let (client, subject) = (&connection.client, &message.destination);
        let reply = client.request_with_headers(
            subject.clone(),
            self.headers(message),
            message.body.clone(),
        );
        let error = match reply.await {
            Ok(reply) => return confirmation(&reply.payload, message),
            Err(error) => error,
        };
        Err(match error.kind() {
            RequestErrorKind::NoResponders => absence
                .get_or_init(|| connection.explain_absence(subject))
                .await
                .clone(),
            RequestErrorKind::MaxPayloadExceeded => {
                Failure::too_large(message, &format!("max_payload = {}", client.max_payload()))
            }
            RequestErrorKind::InvalidSubject => Failure::rejected(format!(
                "\"{subject}\" is not a valid subject: correct `subject`"
            )),
            _ => Failure::connection_closed(&error.to_string()),
        })
    }
}

fn confirmation(reply: &[u8], message: &Message) -> Confirmation {
    let subject = &message.destination;
    match serde_json::from_slice(reply) {
        // A clustered NATS 2.10 remembers the id of a message that it refused, and calls the retry a duplicate.
        Ok(Reply::Stored { stream, seq: 0, .. }) => Err(Failure::unavailable(format!(
            "the stream {stream} has not stored the message, but remembers its id from a try that it refused or has not \
             finished. It takes the message once it has room and its duplicate window has passed"
        ))),
        Ok(Reply::Stored {
            stream,
            seq,
            duplicate,
        }) => Ok(Some(format!(
            "{stream} {seq}{}",
            if duplicate { ", stored earlier" } else { "" }
        ))),
        Ok(Reply::Refused { error }) => {
            let cause = format!(
                "JetStream refused the message for \"{subject}\": {}",
                error.description
            );
            Err(match error.err_code {
                MESSAGE_TOO_LARGE => Failure::too_large(message, "the stream's max_msg_size"),
                HEADERS_TOO_LARGE => Failure::too_large(message, "64 KiB of headers"),
                code if TEMPORARY.contains(&code) || error.code >= 500 => {
                    Failure::unavailable(cause)
                }
                _ => Failure::rejected(cause),
            })
        }
        Err(_) => Err(Failure::rejected(format!(
            "a subscriber, and not a stream, answered on the subject \"{subject}\": use a subject that only a stream answers"
        ))),
    }
}

fn no_stream(subject: &str) -> Failure {
    Failure::rejected(format!(
        "no stream takes the subject \"{subject}\": create one, or add the subject to one"
    ))
}

impl Connection {
    /// Why a message to this subject will get no reply, if a reason can be found.
    async fn diagnose(&self, subject: &str, errors: &[String]) -> Option<Failure> {
        let quoted = format!("\"{}\"", subject.to_ascii_lowercase());
        if let Some(error) = errors
            .iter()
            .find(|line| line.contains(&quoted) || line.contains("for subscription"))
        {
            return Some(Failure::rejected(format!(
                "NATS reports a {error}. Let the user publish to the subject, and subscribe to _INBOX.>"
            )));
        }
        self.lacks_stream(subject).await.then(|| no_stream(subject))
    }

    /// A stream that is electing a leader does not listen either.
    async fn explain_absence(&self, subject: &str) -> Failure {
        if self.lacks_stream(subject).await {
            return no_stream(subject);
        }
        Failure::unavailable(format!(
            "no stream answers on the subject \"{subject}\". Its stream may be electing a leader. If this lasts, check \
             that the stream exists and has a quorum"
        ))
    }

    /// Whether the server says that no stream takes the subject.
    async fn lacks_stream(&self, subject: &str) -> bool {
        let question = json!({ "subject": subject }).to_string();
        let reply = self.client.request("$JS.API.STREAM.NAMES", question.into());
        match timeout(DIAGNOSE_AFTER, reply).await {
            Ok(Ok(reply)) => {
                let names: serde_json::Value =
                    serde_json::from_slice(&reply.payload).unwrap_or_default();
                (names["total"] == 0 && names["error"].is_null())
                    || names["error"]["err_code"] == NOT_ENABLED_FOR_ACCOUNT
            }
            // The server has no JetStream at all.
            Ok(Err(error)) => error.kind() == RequestErrorKind::NoResponders,
            Err(_) => false,
        }
    }
}

/// Records replies, each with its message's index, until every message has a result.
async fn collect(
    replies: &mut (impl Stream<Item = (usize, Confirmation)> + Unpin),
    results: &mut [Option<Confirmation>],
) {
    // If tokio made one message yield before it was queued, the next would overtake it.
    while results.iter().any(Option::is_none)
        && let Some((index, confirmation)) = tokio::task::unconstrained(replies.next()).await
    {
        results[index] = Some(confirmation);
    }
}

impl Broker for Nats {
    const SCHEMES: [Scheme; 2] = [
        Scheme {
            name: "nats",
            default_port: 4222,
            uses_tls: false,
        },
        Scheme {
            name: "tls",
            default_port: 4222,
            uses_tls: true,
        },
    ];
    /// NATS has one port for both, and its own clients take these settings as a request for TLS.
    const CERTIFICATES_IMPLY_TLS: bool = true;
    type Connection = Connection;

    async fn connect(&self) -> Result<Connection, ConnectFailure> {
        let closed = CancellationToken::new();
        let errors = broadcast::Sender::new(256);
        let on_event = {
            let closed = closed.clone();
            let errors = errors.clone();
            move |event| {
                match event {
                    Event::Disconnected | Event::Closed => closed.cancel(),
                    Event::ServerError(ServerError::Other(error)) => {
                        _ = errors.send(error.to_ascii_lowercase())
                    }
                    _ => {}
                }
                std::future::ready(())
            }
        };
        let connected = self
            .options
            .clone()
            .event_callback(on_event)
            .connect(&self.server)
            .await;
        let client = connected.map_err(|error| {
            let cause = text::causes(&error);
            match error.kind() {
                ConnectErrorKind::Authentication | ConnectErrorKind::AuthorizationViolation => {
                    ConnectFailure::Refused(format!("{cause}. Check the user name and the password in the URL, or `credentials`"))
}
_ if cause.contains("does not offer it") => ConnectFailure::Refused("the server does not offer TLS. Use nats://, and remove `ca_file` and `client_cert`".into()),
_ => tls::Failure::new(cause, "nats://", tls::CA_FILE).into(),
}
        })?;
        Ok(Connection {
            client,
            closed,
            errors,
        })
    }

    fn is_open(connection: &Connection) -> bool {
        !connection.closed.is_cancelled()
    }

    async fn publish(
        &self,
        connection: &Connection,
        messages: &[Message],
        results: &mut [Option<Confirmation>],
    ) {
        let all = self.store_all(connection, messages, results);
        if connection.closed.run_until_cancelled(all).await.is_none() {
            for result in results {
                result.get_or_insert_with(|| Err(Failure::connection_closed("NATS disconnected")));
            }
        }
    }

    fn on_timeout(_: &Connection) -> &'static str {
        "Check that a stream takes the subject, and that the user may publish to it and subscribe to _INBOX.>"
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Delivery, Outcome};

    #[test]
    fn only_an_answer_with_a_sequence_confirms_a_message() {
        let message = Message {
            delivery: Delivery::new(Arc::default()),
            destination: "events".into(),
            headers: Default::default(),
            body: Default::default(),
        };
        let outcome = |reply: &str| {
            confirmation(reply.as_bytes(), &message)
                .map_or_else(|failure| failure.outcome, |_| Outcome::Delivered)
        };
        assert_eq!(
            outcome(r#"{"stream":"S","seq":7,"duplicate":true}"#),
            Outcome::Delivered
        );
        for reply in [
            r#"{"stream":"S", "seq":0,"duplicate": true}"#,
            r#"{"error":{"code":503,"err_code":10077},"stream":"S","seq":0}"#,
            r#"{"error":{"code":409,"err_code":10158},"stream":"S","seq":0}"#,
            r#"{"error":{"code":429,"err_code":10167},"stream":"S","seq":0}"#,
            r#"{"error":{"code":400,"err_code":10002},"stream":"S","seq":0}"#,
        ] {
            assert_eq!(
                outcome(reply),
                Outcome::Unavailable { retry_after: None },
                "{reply}"
            );
        }
    }
}
