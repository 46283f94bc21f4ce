//! The `redis` kind of target, which appends each event to a stream with `XADD`.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};

use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, RedisConnectionInfo, RedisError, Value};
use schemars::JsonSchema;
use serde::{Deserialize, Serializer};
use tokio_util::task::AbortOnDropHandle;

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

/// Redis closes a connection that exceeds a size limit, and no limit can be under 1 MiB. A body over this size
/// therefore gets a connection of its own.
const LARGEST_SHARED_BODY: usize = 900 << 10;
const SIZE_LIMITS: [&str; 2] = ["proto-max-bulk-len", "client-query-buffer-limit"];
const CREDENTIALS: &str =
    "Check the user name and the password in the URL, as in redis://:password@host";

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// For kind "redis": a template for the stream's key.
    stream: Option<At<String>>,
    /// For kind "redis": whether to create a stream that does not exist. Default true.
    create_stream: Option<bool>,
    /// A minijinja template for the JSON to send. Values render as JSON.
    body: Option<At<String>>,
}

impl Kind for Settings {
    const NAME: &str = "redis";

    fn build(self, context: &mut Context) -> Result<Mode, Error> {
        let stream = settings::required(context, "stream", &self.stream)?;
        settings::build(
            context,
            ("stream", stream),
            self.body.as_ref(),
            |url, options| Redis::new(url, options, self.create_stream.unwrap_or(true)),
        )
    }
}

pub struct Redis {
    address: Address,
    connector: Connector,
    login: RedisConnectionInfo,
    creates_stream: bool,
}

pub struct Connection {
    commands: MultiplexedConnection,
    task: AbortOnDropHandle<()>,
    is_retired: AtomicBool,
}

impl Redis {
    pub fn new(
        url: &BrokerUrl,
        options: Options,
        creates_stream: bool,
    ) -> Result<Self, SettingsError> {
        let database = match url.url.path().trim_matches('/') {
            "" => Ok(0),
            number => number.parse::<u32>(),
        };
        let (Ok(database), None) = (database, url.url.query()) else {
            return Err(SettingsError::Invalid(
                "after its host, a Redis URL can have only a database's number, as in redis://host/0",
            ));
        };
        let mut login = RedisConnectionInfo::default()
            .set_db(database.into())
            .set_skip_set_lib_name();
        // As for redis-cli, credentials with no colon are a password.
        login = match (&url.user, &url.password) {
            (Some(user), Some(password)) => login.set_username(user).set_password(password),
            (Some(password), None) | (None, Some(password)) => login.set_password(password),
            (None, None) => login,
        };
        Ok(Self {
            address: url.address.clone(),
            connector: Connector::new(options, Protocol::Other, url.address.uses_tls)?,
            login,
            creates_stream,
        })
    }

    async fn append(
        &self,
        connection: &Connection,
        messages: &[Message],
        results: &mut [Option<Confirmation>],
    ) {
        let mut pipeline = redis::Pipeline::with_capacity(messages.len());
        for message in messages {
            let stored = &message.delivery.stored;
            let mut headers = Vec::with_capacity(512);
            let _ = serde_json::Serializer::new(&mut headers)
                .collect_map(joined_headers(&message.headers));
            pipeline
                .cmd("XADD")
                .arg(&message.destination)
                .arg((!self.creates_stream).then_some("NOMKSTREAM"))
                .arg("*")
                .arg(("id", &stored.public_id))
                .arg(("webhook_id", message.delivery.webhook_id()))
                .arg(("source", &*stored.event.source))
                .arg(("type", &stored.event.event_type))
                .arg(("headers", &*headers))
                .arg(("body", &*message.body));
        }
        let mut commands = connection.commands.clone();
        match commands
            .send_packed_commands(&pipeline, 0, messages.len())
            .await
        {
            Ok(replies) => {
                for ((message, reply), result) in messages.iter().zip(replies).zip(results) {
                    *result = Some(connection.interpret(message, reply));
                }
            }
            Err(error) => {
                connection.retire();
                results.fill(Some(Err(Failure::connection_closed(&error.to_string()))));
            }
        }
    }

    async fn append_large(
        &self,
        message: &[Message; 1],
        result: &mut [Option<Confirmation>],
    ) -> Result<(), Failure> {
        let connection = self
            .connect()
            .await
            .map_err(|cause| Failure::unavailable(cause.to_string()))?;
        // Redis enforces the second limit without saying so. Hosted services may not allow this question.
        for name in SIZE_LIMITS {
            let mut command = redis::cmd("CONFIG");
            let mut commands = connection.commands.clone();
            let settings = command
                .arg("GET")
                .arg(name)
                .query_async(&mut commands)
                .await;
            let settings: HashMap<String, usize> = settings.unwrap_or_default();
            if let Some(limit) = settings
                .get(name)
                .filter(|&&limit| message[0].body.len() + "\r\n".len() > limit)
            {
                return Err(Failure::too_large(
                    &message[0],
                    &format!("{name} = {limit}"),
                ));
            }
        }
        self.append(&connection, message, result).await;
        Ok(())
    }

    fn explain(&self, error: &RedisError) -> ConnectFailure {
        let cause = tls::Failure::new(error.to_string(), "redis://", tls::CA_FILE);
        let is_login = error.kind() == redis::ErrorKind::AuthenticationFailed
            || matches!(error.code(), Some("NOAUTH" | "WRONGPASS"));
        if is_login {
            ConnectFailure::Refused(format!("{cause}. {CREDENTIALS}"))
        } else if error.code().is_none() && !self.address.uses_tls {
            ConnectFailure::Refused(format!("{cause}. If the server expects TLS, use rediss://"))
        } else {
            cause.into()
        }
    }
}

impl Connection {
    fn retire(&self) {
        self.is_retired.store(true, Ordering::Relaxed);
    }

    fn interpret(&self, message: &Message, reply: Value) -> Confirmation {
        let stream = &message.destination;
        let error = match reply {
            Value::BulkString(id) => {
                return Ok(Some(format!("{stream} {}", String::from_utf8_lossy(&id))));
            }
            Value::ServerError(error) => error,
            _ => {
                return Err(Failure::rejected(format!(
                    "there is no stream \"{stream}\": create it, or remove `create_stream`"
                )));
            }
        };
        let details = error.details().unwrap_or_default();
        let cause = format!(
            "Redis refused XADD to \"{stream}\": {} {details}",
            error.code()
        );
        Err(match error.code() {
            "ERR" if details.contains("invalid bulk length") => {
                Failure::too_large(message, SIZE_LIMITS[0])
            }
            "WRONGTYPE" => Failure::rejected(format!(
                "{cause}. That key is not a stream: choose another `stream`"
            )),
            "ERR" | "NOPERM" => Failure::rejected(cause),
            "MOVED" | "ASK" => Failure::denied(format!(
                "{cause}. Cluster redirects are not followed: put that node in `url`"
            )),
            // After a failover, a new connection to the same name may reach the new primary.
            "READONLY" | "NOAUTH" => {
                self.retire();
                Failure::unavailable(cause)
            }
            _ => Failure::unavailable(cause),
        })
    }
}

impl Broker for Redis {
    const SCHEMES: [Scheme; 2] = [
        Scheme {
            name: "redis",
            default_port: 6379,
            uses_tls: false,
        },
        Scheme {
            name: "rediss",
            default_port: 6379,
            uses_tls: true,
        },
    ];
    type Connection = Connection;

    async fn connect(&self) -> Result<Connection, ConnectFailure> {
        let connected = self
            .connector
            .connect(&self.address, CONNECT_TIMEOUT)
            .await?;
        let config = AsyncConnectionConfig::new().set_response_timeout(None);
        let started =
            MultiplexedConnection::new_with_config(&self.login, connected.stream, config).await;
        let (mut commands, task) = started.map_err(|error| self.explain(&error))?;
        let task = AbortOnDropHandle::new(tokio::spawn(task));
        // This finds a missing password, or a server that is still loading, before any delivery is charged for it.
        match redis::cmd("PING").exec_async(&mut commands).await {
            Err(error) if error.code() != Some("NOPERM") => Err(self.explain(&error)),
            _ => Ok(Connection {
                commands,
                task,
                is_retired: AtomicBool::new(false),
            }),
        }
    }

    fn is_open(connection: &Connection) -> bool {
        !connection.task.is_finished() && !connection.is_retired.load(Ordering::Relaxed)
    }

    async fn publish(
        &self,
        connection: &Connection,
        messages: &[Message],
        mut results: &mut [Option<Confirmation>],
    ) {
        let is_large = |message: &Message| message.body.len() > LARGEST_SHARED_BODY;
        for run in messages.chunk_by(|a, b| !is_large(a) && !is_large(b)) {
            let results = results.split_off_mut(..run.len()).unwrap_or_default();
            match run.as_array().filter(|[message]| is_large(message)) {
                None => self.append(connection, run, results).await,
                Some(large) => {
                    if let Err(failure) = self.append_large(large, results).await {
                        results.fill(Some(Err(failure)));
                    }
                }
            }
        }
    }

    /// Redis has no heartbeat, so a timeout is the only sign of a connection that the network has dropped.
    fn on_timeout(connection: &Connection) -> &'static str {
        connection.retire();
        "Check the network, and whether Redis is busy or paused"
    }
}
