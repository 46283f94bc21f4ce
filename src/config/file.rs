//! The shape of the config file. `schema/config.schema.json` is generated from it, comments included.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::settings::connection::with_connection_options;
use crate::settings::values::{At, OneOrMore, Size, Span, Time, WrittenAddress};

/// hookhold's settings. `${NAME}` in any string is replaced from the environment. A secret, token, URL, address or
/// header value may also be written `env:NAME` or `file:PATH`.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[schemars(title = "hookhold.toml")]
pub struct File {
    pub ingest: Ingest,
    pub admin: Admin,
    pub store: Store,
    /// Where webhooks come from, by name.
    pub sources: BTreeMap<At<String>, Source>,
    /// Where events go, by name.
    pub targets: BTreeMap<At<String>, Target>,
    /// Where diagnostics are sent, by name.
    pub alerts: BTreeMap<At<String>, Alert>,
}

with_connection_options! {
    #[derive(Deserialize, JsonSchema)]
    #[serde(deny_unknown_fields)]
    pub struct Alert {
        pub url: At<String>,
        #[serde(default)]
        pub format: AlertFormat,
        /// How long a condition lasts before it is sent. Default "1m".
        pub after: Option<At<Span>>,
        /// The secrets to sign alerts with, in the Standard Webhooks format.
        #[serde(default)]
        pub secrets: Vec<At<String>>,
        #[serde(default)]
        pub headers: BTreeMap<At<String>, At<String>>,
    }
}

#[derive(Clone, Copy, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum AlertFormat {
    /// An object with the `type` of the alert, and the diagnostic as `data`.
    #[default]
    Json,
    /// A message for a Slack incoming webhook.
    Slack,
}

/// The public listener.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Ingest {
    /// Default "127.0.0.1:8080".
    pub listen: Option<At<WrittenAddress>>,
    /// The largest request body to accept. Default "32MiB".
    pub max_body: Option<At<Size>>,
    /// The most space for refused requests, which `hookhold recover` can verify again. Default "64MiB"; "0B" keeps none.
    pub keep_rejected: Option<At<Size>>,
    /// How long to keep accepting webhooks after SIGTERM, while reporting not ready. Default "0s".
    pub shutdown_delay: Option<At<Span>>,
    /// The addresses or networks of reverse proxies, such as "10.0.0.0/8". Their X-Forwarded-For names the sender.
    #[serde(default)]
    pub trusted_proxies: Vec<At<String>>,
    pub tls: Option<Tls>,
    pub acme: Option<Acme>,
}

with_connection_options! {
    /// Serve HTTPS with a certificate that the relay obtains and renews. This agrees to the authority's terms.
    #[derive(Deserialize, JsonSchema)]
    #[serde(deny_unknown_fields)]
    pub struct Acme {
        /// The names to certify. Port 443 of each must reach the ingest listener.
        pub domains: At<Vec<At<String>>>,
        /// An email address for the authority's notices.
        pub contact: Option<At<String>>,
        /// The URL of the authority's ACME directory. Default: Let's Encrypt's.
        pub directory: Option<At<String>>,
    }
}

/// Serve HTTPS. Both files are PEM, and are read again on SIGHUP.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    /// The certificate, followed by its chain.
    pub cert: At<String>,
    pub key: At<String>,
}

/// The listener for the dashboard, the API and metrics.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Admin {
    /// Default "127.0.0.1:8081". Any other interface requires a token.
    pub listen: Option<At<WrittenAddress>>,
    /// A token with the name "admin" and the role "admin".
    pub token: Option<At<String>>,
    /// More tokens, by name.
    #[serde(default)]
    pub tokens: BTreeMap<At<String>, Token>,
    pub tls: Option<Tls>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Token {
    pub token: At<String>,
    pub role: At<Role>,
    /// For role "worker": the targets that it works on.
    pub targets: Option<At<Vec<String>>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// May see the status and the events, with their bodies.
    Read,
    /// May also pause, resume, replay, cancel, drain, backfill and recover.
    Operate,
    /// May do everything.
    Admin,
    /// May only work on the deliveries of its `targets`.
    Worker,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Store {
    /// The directory for the SQLite database, hookhold.db. Default "hookhold-data".
    pub dir: Option<At<String>>,
    /// A PostgreSQL URL, in place of `dir`, for several replicas to share.
    pub url: Option<At<String>>,
    /// With `url`: the root certificates to trust in place of the system's.
    pub ca_file: Option<At<String>>,
    /// How long finished events are kept, which is also how long duplicates are detected. Default "7d".
    pub retention: Option<At<Span>>,
    /// The most space that the store may use. On SQLite this covers the database, its write-ahead log and its
    /// reserve file. On PostgreSQL it limits an estimate of the live data.
    pub max_size: Option<At<Size>>,
    /// Allow a `dir` on NFS or SMB, where events can be lost.
    #[serde(default)]
    pub allow_network_filesystem: bool,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Source {
    #[schemars(extend("enum" = crate::source::kind_names()))]
    pub kind: At<String>,
    /// Default "/webhooks/<name>".
    pub path: Option<At<String>>,
    /// The secrets that verify requests. Any one may match, so list the new and the old during a rotation.
    /// For a sender that signs with a private key, this holds the public key.
    #[serde(default)]
    pub secrets: Vec<At<String>>,
    /// How far a signed timestamp may be from this machine's clock. Default: the kind's own, which is "5m" for most.
    pub tolerance: Option<At<Span>>,
    /// Accept requests that have no signature, and mark them unverified. A wrong signature is still refused.
    #[serde(default)]
    pub allow_unsigned: bool,
    /// The types that the Omnara subscription sends. Gap detection and backfill require it.
    pub events: Option<At<Vec<String>>>,
    pub backfill: Option<Backfill>,
    /// Read events from Omnara's API as they happen, so that no webhook is needed. It needs `backfill`.
    #[serde(default)]
    pub poll: bool,
    /// For kind "hmac": where the signature is, and how it is made.
    pub signature: Option<Signature>,
    /// For kind "hmac": where the time of signing is.
    pub timestamp: Option<SignedTime>,
    /// For kind "hmac": what is signed, using {body}, {timestamp}, {id}, {method} and {url}. Default "{body}".
    pub signed: Option<At<String>>,
    /// Where the sender's id for an event is, as "header.NAME" or "body.PATH", or a list of places that together
    /// identify it. Default: the kind's own.
    pub id: Option<At<OneOrMore>>,
    /// Where the event's type is, as "header.NAME" or "body.PATH". Default: the kind's own.
    #[serde(rename = "type")]
    pub event_type: Option<At<String>>,
    /// The URL that the sender posts to, for a scheme that signs it. Default: taken from each request.
    pub public_url: Option<At<String>>,
    /// Headers to forward in addition to the kind's own. `*` matches any run of characters.
    #[serde(default)]
    pub forward_headers: Vec<At<String>>,
    /// For kind "token": the header that holds the token, with or without "Bearer". Default "authorization".
    pub token_header: Option<At<String>>,
    /// For kind "token": the query parameter that holds the token.
    pub token_query: Option<At<String>>,
    /// For kinds "meta" and "whatsapp": the token that Meta presents when it verifies the URL.
    pub verify_token: Option<At<String>>,
    /// For a Standard Webhooks sender with a whpk_ public key: the endpoint id that v2a signatures cover.
    pub endpoint_id: Option<At<String>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Signature {
    /// The header that holds the signature. It is split on commas, semicolons and spaces.
    pub header: At<String>,
    /// The text before the signature, such as "sha256=". Every entry that starts with it is tried.
    #[serde(default)]
    pub prefix: String,
    #[serde(default)]
    pub encoding: Encoding,
    #[serde(default)]
    pub hash: Hash,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Encoding {
    #[default]
    Hex,
    Base64,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Hash {
    Sha1,
    #[default]
    Sha256,
    Sha512,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SignedTime {
    /// The header that holds the Unix time. It may be the signature's header.
    pub header: At<String>,
    /// The text before the time, such as "t=".
    #[serde(default)]
    pub prefix: String,
    #[serde(default)]
    pub unit: TimeUnit,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum TimeUnit {
    #[default]
    S,
    Ms,
}

with_connection_options! {
    /// Fetch events from Omnara's API that did not arrive as webhooks.
    #[derive(Default, Deserialize, JsonSchema)]
    #[serde(deny_unknown_fields)]
    pub struct Backfill {
        /// Default "https://api.omnara.com/v1".
        pub api_url: Option<At<String>>,
        /// An API key that may read the project.
        pub token: At<String>,
        pub org: At<String>,
        pub project: At<String>,
        /// The agent profile of a subscription with profile scope.
        pub profile: Option<At<String>>,
        /// The time between sweeps. Default "60s", or "1s" with `poll`.
        pub interval: Option<At<Span>>,
        /// Skip events newer than this, because their webhooks may still arrive. Default "2m", or "0s" with `poll`.
        pub grace: Option<At<Span>>,
        /// Skip events created before this time. Default: when backfill first ran.
        pub since: Option<Time>,
        /// The most API requests to make in a second. Default 2.5, which is under a tenth of Omnara's limit, or 20 with `poll`.
        pub rate_limit: Option<At<f64>>,
    }
}

with_connection_options! {
    #[derive(Default, Deserialize, JsonSchema)]
    #[serde(deny_unknown_fields)]
    pub struct Target {
        #[serde(default)]
        pub kind: TargetKind,
        /// Required, except for kind "pull".
        pub url: Option<At<String>>,
        /// The sources whose events this target gets. Required if there is more than one source. `*` is a wildcard.
        pub sources: Option<At<Vec<String>>>,
        /// The event types that this target gets. `*` is a wildcard. Default: all.
        pub events: Option<At<Vec<String>>>,
        /// Also send events that arrived without a signature. They are forwarded unsigned.
        #[serde(default)]
        pub accept_unverified: bool,
        /// The secrets to sign requests with. They are in the Standard Webhooks format. Default: each source's own, in its sender's scheme.
        pub secrets: Option<At<Vec<At<String>>>>,
        #[serde(default)]
        pub headers: BTreeMap<At<String>, At<String>>,
        /// The most requests in flight at once. Default 32.
        pub concurrency: Option<At<usize>>,
        /// The time limit for one request. Default "30s".
        pub timeout: Option<At<Span>>,
        /// The most requests to send in a second.
        pub rate_limit: Option<At<f64>>,
        #[serde(default)]
        pub retry: Retry,
        pub order: Option<At<Order>>,
        /// An expression. Events for which it has the same value are sent one at a time, in order of receipt.
        pub order_by: Option<At<String>>,
        /// Append the request's query string to `url`. Default false, except for a sender that signs the URL.
        pub forward_query: Option<bool>,
        /// For a sender that signs the URL: the URL that this target verifies against. Default: the one that the sender signed.
        pub signed_url: Option<At<String>>,
        /// How long an ordered target waits for a missing event. Default "10s".
        pub order_wait: Option<At<Span>>,
        /// A minijinja expression over the body's top-level fields and `hookhold`. The target takes events for which it is true.
        pub when: Option<At<String>>,
        /// A minijinja template for the JSON to send. Values render as JSON.
        pub body: Option<At<String>>,
        /// For kind "omnara-tools": the names of the tools that it serves. `*` is a wildcard. Default: every custom tool.
        pub tools: Option<At<Vec<String>>>,
        pub omnara: Option<OmnaraApi>,
        /// For kind "omnara-tools": the tools that may run more than once, or true for all of them. Default false.
        pub idempotent: Option<At<Idempotent>>,
        pub batch: Option<Batch>,
        /// For kind "redis": a template for the stream's key.
        pub stream: Option<At<String>>,
        /// For kind "redis": whether to create a stream that does not exist. Default true.
        pub create_stream: Option<bool>,
        /// For kind "nats": a template for the subject, which a JetStream stream must take.
        pub subject: Option<At<String>>,
        /// For kind "nats": the text of a .creds file, or an NKey seed.
        pub credentials: Option<At<String>>,
        /// For kind "amqp": the exchange. Default: the default exchange, whose routing keys are the names of queues.
        pub exchange: Option<At<String>>,
        /// For kind "amqp": a template for the routing key.
        pub routing_key: Option<At<String>>,
    }
}

with_connection_options! {
    /// For kind "omnara-tools": how to reach Omnara's API. Each key defaults to the source's `backfill` table.
    #[derive(Default, Deserialize, JsonSchema)]
    #[serde(deny_unknown_fields)]
    pub struct OmnaraApi {
        pub api_url: Option<At<String>>,
        /// An API key with the operator role in the project.
        pub token: Option<At<String>>,
        pub org: Option<At<String>>,
        pub project: Option<At<String>>,
    }
}

/// For kind "http": send the bodies of many events as one JSON array.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Batch {
    /// The most events in one request. Default 500.
    pub max_events: Option<At<usize>>,
    /// The largest request body, unless one event is larger by itself. Default "1MiB".
    pub max_bytes: Option<At<Size>>,
    /// How long an event waits for others to fill its request. Default "1s".
    pub max_wait: Option<At<Span>>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema, PartialEq)]
#[serde(rename_all = "kebab-case")]
pub enum TargetKind {
    #[default]
    Http,
    Ao,
    OmnaraTools,
    Pull,
    Redis,
    Nats,
    Amqp,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Order {
    /// Each agent's timeline events are sent one at a time, in sequence order.
    Agent,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Retry {
    /// The delay before the first retry. It doubles with each failure. Default "1s".
    pub first_delay: Option<At<Span>>,
    /// The longest delay between retries. Default "10m".
    pub max_delay: Option<At<Span>>,
    /// How long to retry, counted from the first failure. Time spent paused or holding is not counted. Default "7d".
    pub give_up_after: Option<At<Span>>,
    /// Statuses that make a delivery dead at once.
    #[serde(default)]
    pub give_up_on: Vec<At<u16>>,
    /// How many failed attempts make a delivery dead. Those made while the target is down are not counted. Default: no limit, or 5 for kind "omnara-tools".
    pub max_attempts: Option<At<u32>>,
    /// How long after its event was received, or replayed, a pending delivery becomes dead. Default: no limit, or "1h" for kind "omnara-tools".
    pub max_age: Option<At<Span>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(
    untagged,
    expecting = "write true, false, or a list of tools such as [\"look_up_*\"]"
)]
pub enum Idempotent {
    All(bool),
    Tools(Vec<String>),
}
