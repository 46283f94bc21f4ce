//! A real Redis, NATS or RabbitMQ, and a consumer's view of it.
//!
//! Each one syncs to disk as its own manual says, needs a password, limits a message to 1 MiB, and serves both
//! plain connections and mutual TLS.

use std::collections::HashMap;
use std::net::SocketAddr;

use base64::prelude::*;
use lapin::options::QueueDeclareOptions;
use lapin::types::{AMQPValue, FieldTable};
use serde_json::{Value, json};
use tokio::net::{TcpSocket, TcpStream};

use super::port::reserve_port;
use super::server::{Server, write_certificates};

pub const PASSWORD: &str = "broker/p@ssword";
const ENCODED_PASSWORD: &str = "broker%2Fp%40ssword";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Redis,
    Nats,
    Amqp,
}

pub struct Broker {
    pub kind: Kind,
    pub server: Server,
    pub tls_address: SocketAddr,
    _ports: [TcpSocket; 3],
}

#[derive(Debug)]
pub struct Message {
    pub headers: HashMap<String, String>,
    /// Redis's other fields, or AMQP's properties.
    pub fields: HashMap<String, String>,
    pub body: Vec<u8>,
}

impl Broker {
    pub async fn start(kind: Kind) -> Self {
        Self::start_with(kind, "").await
    }

    /// `more` is added to the server's config file.
    pub async fn start_with(kind: Kind, more: &str) -> Self {
        let server = Server::reserve();
        write_certificates(server.dir());
        let [(tls_port, tls), (epmd_port, epmd), (cluster_port, cluster)] =
            [(); 3].map(|()| reserve_port());
        let address = server.address;
        let dir = server.dir().display().to_string();
        let command = match kind {
            Kind::Redis => {
                server.write("redis.conf", &format!(
                    "bind 127.0.0.1\nport {}\nrequirepass {PASSWORD}\nuser relay on >{PASSWORD} ~* +@all\n\
                     save \"\"\nappendonly yes\nappendfsync always\nproto-max-bulk-len 1mb\n\
                     tls-port {}\ntls-cert-file server.pem\ntls-key-file server.key\ntls-ca-cert-file ca.pem\n{more}",
                    address.port(),
                    tls.port()
                ));
                server.command("redis-server", &["redis.conf"])
            }
            Kind::Nats => {
                server.write("nats.conf", &format!(
                    "listen: {address}\njetstream {{ store_dir: data }}\nmax_payload: 1MB\nallow_non_tls: true\n\
                     tls {{ cert_file: server.pem, key_file: server.key, ca_file: ca.pem, verify: true, timeout: 30 }}\n\
                     authorization {{ timeout: 30, users: [{{ user: relay, password: \"{PASSWORD}\" }}\n{more}] }}"
                ));
                server.command("nats-server", &["-c", "nats.conf"])
            }
            Kind::Amqp => {
                server.write("plugins", "[].");
                server.write("rabbitmq.conf", &format!(
                    "listeners.tcp.1 = {address}\ndefault_user = relay\ndefault_pass = {PASSWORD}\n\
                     max_message_size = 1048576\nlisteners.ssl.1 = {tls}\nssl_options.cacertfile = {dir}/ca.pem\n\
                     ssl_options.certfile = {dir}/server.pem\nssl_options.keyfile = {dir}/server.key\n\
                     ssl_options.verify = verify_peer\nssl_options.fail_if_no_peer_cert = true\n{more}"
                ));
                // Erlang would otherwise start its port mapper as a daemon, which outlives the test.
                let mut command = server.command(
                    "sh",
                    &["-c", "epmd -address 127.0.0.1 & exec rabbitmq-server"],
                );
                command.envs([
                    ("HOME", &*dir),
                    ("ERL_EPMD_PORT", &epmd.port().to_string()),
                    ("RABBITMQ_DIST_PORT", &cluster.port().to_string()),
                    ("RABBITMQ_NODENAME", "rabbit@localhost"),
                    ("RABBITMQ_CONFIG_FILE", &format!("{dir}/rabbitmq.conf")),
                    ("RABBITMQ_ENABLED_PLUGINS_FILE", &format!("{dir}/plugins")),
                    ("RABBITMQ_MNESIA_BASE", &format!("{dir}/data")),
                    ("RABBITMQ_LOG_BASE", &dir),
                    ("RABBITMQ_LOGS", "-"),
                    (
                        "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS",
                        "-kernel inet_dist_use_interface {127,0,0,1}",
                    ),
                ]);
                command
            }
        };
        let server = server.run_command(command).await;
        let tls_address = if kind == Kind::Nats { address } else { tls };
        while TcpStream::connect(tls_address).await.is_err() {
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        }
        Self {
            kind,
            server,
            tls_address,
            _ports: [tls_port, epmd_port, cluster_port],
        }
    }

    /// The value of `kind` in the config, which is also the scheme of its URL.
    pub fn name(&self) -> String {
        format!("{:?}", self.kind).to_lowercase()
    }

    pub fn url(&self) -> String {
        format!(
            "{}://relay:{ENCODED_PASSWORD}@{}",
            self.name(),
            self.server.address
        )
    }

    pub fn tls_url(&self) -> String {
        let scheme = match self.kind {
            Kind::Redis => "rediss",
            Kind::Nats => "tls",
            Kind::Amqp => "amqps",
        };
        format!("{scheme}://relay:{ENCODED_PASSWORD}@{}", self.tls_address)
    }

    /// The config of a target that publishes to this stream, subject or routing key.
    pub fn target(&self, name: &str, destination: &str) -> String {
        let key = match self.kind {
            Kind::Redis => "create_stream = false\nstream",
            Kind::Nats => "subject",
            Kind::Amqp => "exchange = 'amq.topic'\nrouting_key",
        };
        format!(
            "[targets.{name}]\nkind = '{}'\nurl = '{}'\n{key} = {destination:?}\n",
            self.name(),
            self.url()
        )
    }

    pub async fn redis<T: redis::FromRedisValue>(&self, command: &[&str]) -> T {
        let config = redis::AsyncConnectionConfig::new()
            .set_response_timeout(None)
            .set_connection_timeout(None);
        let client = redis::Client::open(self.url()).unwrap();
        let mut connection = client
            .get_multiplexed_async_connection_with_config(&config)
            .await
            .unwrap();
        redis::cmd(command[0])
            .arg(&command[1..])
            .query_async(&mut connection)
            .await
            .unwrap()
    }

    pub async fn nats(&self) -> async_nats::Client {
        let options =
            async_nats::ConnectOptions::with_user_and_password("relay".into(), PASSWORD.into());
        options
            .connect(self.server.address.to_string())
            .await
            .unwrap()
    }

    pub async fn amqp(&self) -> (lapin::Connection, lapin::Channel) {
        let connection = lapin::Connection::connect(&self.url(), Default::default())
            .await
            .unwrap();
        let channel = connection.create_channel().await.unwrap();
        (connection, channel)
    }

    /// Creates a durable stream or queue for exactly this destination.
    pub async fn create(&self, destination: &str) {
        self.create_limited(destination, None).await;
    }

    /// With a limit, NATS and RabbitMQ refuse any further message.
    pub async fn create_limited(&self, destination: &str, limit: Option<i32>) {
        match self.kind {
            Kind::Redis => {
                self.redis(&["XGROUP", "CREATE", destination, "app", "$", "MKSTREAM"])
                    .await
            }
            Kind::Nats => {
                let config = json!({
                    "name": hex::encode(destination), "subjects": [destination], "max_msgs": limit.unwrap_or(-1), "discard": "new",
                });
                jetstream(&self.nats().await, "CREATE", destination, config).await;
            }
            Kind::Amqp => {
                let (_connection, channel) = self.amqp().await;
                let mut arguments = FieldTable::default();
                if let Some(limit) = limit {
                    arguments.insert("x-max-length".into(), AMQPValue::LongInt(limit));
                    arguments.insert(
                        "x-overflow".into(),
                        AMQPValue::LongString("reject-publish".into()),
                    );
                }
                let name = || destination.into();
                let options = QueueDeclareOptions {
                    durable: true,
                    ..Default::default()
                };
                channel
                    .queue_declare(name(), options, arguments)
                    .await
                    .unwrap();
                let bound = channel.queue_bind(
                    name(),
                    "amq.topic".into(),
                    name(),
                    Default::default(),
                    Default::default(),
                );
                bound.await.unwrap();
            }
        }
    }

    pub async fn count(&self, destination: &str) -> usize {
        match self.kind {
            Kind::Redis => self.redis(&["XLEN", destination]).await,
            Kind::Nats => {
                let info = jetstream(&self.nats().await, "INFO", destination, json!({})).await;
                info["state"]["messages"].as_u64().unwrap() as usize
            }
            Kind::Amqp => {
                let (_connection, channel) = self.amqp().await;
                let options = QueueDeclareOptions {
                    passive: true,
                    ..Default::default()
                };
                let queue = channel.queue_declare(destination.into(), options, Default::default());
                queue.await.unwrap().message_count() as usize
            }
        }
    }

    /// Every message, in the broker's order. RabbitMQ gives each one only once.
    pub async fn read(&self, destination: &str) -> Vec<Message> {
        match self.kind {
            Kind::Redis => self.read_redis(destination).await,
            Kind::Nats => self.read_nats(destination).await,
            Kind::Amqp => self.read_amqp(destination).await,
        }
    }

    async fn read_redis(&self, stream: &str) -> Vec<Message> {
        let entries: Vec<(String, HashMap<String, Vec<u8>>)> =
            self.redis(&["XRANGE", stream, "-", "+"]).await;
        let message = |(_, mut fields): (_, HashMap<String, Vec<u8>>)| Message {
            body: fields.remove("body").unwrap(),
            headers: serde_json::from_slice(&fields.remove("headers").unwrap()).unwrap(),
            fields: fields
                .into_iter()
                .map(|(name, value)| (name, String::from_utf8(value).unwrap()))
                .collect(),
        };
        entries.into_iter().map(message).collect()
    }

    async fn read_nats(&self, subject: &str) -> Vec<Message> {
        let client = self.nats().await;
        let mut messages = Vec::new();
        for sequence in 1..=self.count(subject).await {
            let stored = jetstream(&client, "MSG.GET", subject, json!({ "seq": sequence })).await;
            let decode = |field| {
                BASE64_STANDARD
                    .decode(stored["message"][field].as_str().unwrap_or_default())
                    .unwrap()
            };
            let head = String::from_utf8(decode("hdrs")).unwrap();
            let mut headers = HashMap::<String, String>::new();
            for (name, value) in head.lines().filter_map(|line| line.split_once(": ")) {
                let all = headers.entry(name.into()).or_default();
                all.extend([if all.is_empty() { "" } else { ", " }, value]);
            }
            messages.push(Message {
                headers,
                fields: HashMap::new(),
                body: decode("data"),
            });
        }
        messages
    }

    async fn read_amqp(&self, queue: &str) -> Vec<Message> {
        let (_connection, channel) = self.amqp().await;
        let options = lapin::options::BasicGetOptions { no_ack: true };
        let mut messages = Vec::new();
        while let Some(message) = channel.basic_get(queue.into(), options).await.unwrap() {
            let properties = &message.properties;
            let headers = properties.headers().as_ref().unwrap().inner().iter();
            let fields = [
                (
                    "message_id",
                    properties
                        .message_id()
                        .as_ref()
                        .map(|text| text.to_string()),
                ),
                (
                    "type",
                    properties.kind().as_ref().map(|text| text.to_string()),
                ),
                (
                    "content_type",
                    properties
                        .content_type()
                        .as_ref()
                        .map(|text| text.to_string()),
                ),
                (
                    "delivery_mode",
                    properties.delivery_mode().map(|mode| mode.to_string()),
                ),
            ];
            messages.push(Message {
                headers: headers
                    .map(|(name, value)| {
                        (
                            name.to_string(),
                            value.as_long_string().unwrap().to_string(),
                        )
                    })
                    .collect(),
                fields: fields
                    .into_iter()
                    .filter_map(|(name, value)| Some((name.into(), value?)))
                    .collect(),
                body: message.data.clone(),
            });
        }
        messages
    }
}

/// Calls JetStream's API for the stream that [`Broker::create`] makes for this subject.
pub async fn jetstream(
    client: &async_nats::Client,
    operation: &str,
    subject: &str,
    request: Value,
) -> Value {
    let api = format!("$JS.API.STREAM.{operation}.{}", hex::encode(subject));
    let reply = client
        .request(api, request.to_string().into())
        .await
        .unwrap();
    let reply: Value = serde_json::from_slice(&reply.payload).unwrap();
    assert!(reply["error"].is_null(), "{reply}");
    reply
}
