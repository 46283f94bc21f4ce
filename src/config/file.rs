//! The shape of the config file. `schema/config.schema.json` is generated from it, comments included.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

use super::values::{Address, At, Size, Span, Time};

/// hookhold's settings. A secret, token, URL or header value may be written `env:NAME` or `file:PATH`.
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
}

/// The public listener.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Ingest {
    /// Default "127.0.0.1:8080".
    pub listen: Option<At<Address>>,
    /// The largest body. Default "32MiB".
    pub max_body: Option<At<Size>>,
    /// Keep accepting this long after SIGTERM, while not ready. Default "0s".
    pub shutdown_delay: Option<Span>,
    pub tls: Option<Tls>,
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
    pub listen: Option<At<Address>>,
    pub token: Option<At<String>>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Store {
    /// Holds hookhold.db. Default "hookhold-data".
    pub dir: Option<At<String>>,
    /// A PostgreSQL URL, in place of `dir`, for several replicas to share.
    pub url: Option<At<String>>,
    /// With `url`: the root certificates to trust in place of the system's.
    pub ca_file: Option<At<String>>,
    /// How long finished events are kept, and so how long repeats are recognised. Default "7d".
    pub retention: Option<Span>,
    /// A bound on the database, its log and its reserve together.
    pub max_size: Option<At<Size>>,
    /// Use a `dir` on NFS or SMB, where events can be lost.
    #[serde(default)]
    pub allow_network_filesystem: bool,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Source {
    #[schemars(extend("enum" = crate::source::KINDS.map(|kind| kind.name)))]
    pub kind: At<String>,
    /// Default "/webhooks/<name>".
    pub path: Option<At<String>>,
    /// Any one of them verifies a request, so list both during a rotation.
    #[serde(default)]
    pub secrets: Vec<At<String>>,
    /// How far a signed timestamp may be from this machine's clock. Default "5m".
    pub tolerance: Option<At<Span>>,
    /// Admit requests with no signature, as unverified. A wrong signature is still refused.
    #[serde(default)]
    pub allow_unsigned: bool,
    /// The types that the Omnara subscription sends. Gaps and backfill need it.
    pub events: Option<At<Vec<String>>>,
    pub backfill: Option<Backfill>,
}

/// Read from Omnara's API what the webhook did not bring.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Backfill {
    /// Default "https://api.omnara.com/v1".
    pub api_url: Option<At<String>>,
    /// The root certificates to trust in place of the system's.
    pub ca_file: Option<At<String>>,
    /// An API key that may read the project.
    pub token: At<String>,
    pub org: At<String>,
    pub project: At<String>,
    /// The agent profile of a subscription with profile scope.
    pub profile: Option<At<String>>,
    /// Default "60s".
    pub interval: Option<At<Span>>,
    /// Leave to the webhook what was made less than this ago. Default "2m".
    pub grace: Option<Span>,
    /// Recover nothing made before this. Default: when backfill first ran.
    pub since: Option<Time>,
    /// Requests a second. Default 2.5, which is under a tenth of Omnara's limit.
    pub rate_limit: Option<At<f64>>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Target {
    #[serde(default)]
    pub kind: TargetKind,
    pub url: At<String>,
    /// The root certificates to trust in place of the system's.
    pub ca_file: Option<At<String>>,
    /// The sources that it takes. Required once there are several.
    pub sources: Option<At<Vec<String>>>,
    /// The event types that it takes. Default: all.
    pub events: Option<At<Vec<String>>>,
    /// Also take events that came with no signature. They are never signed.
    #[serde(default)]
    pub accept_unverified: bool,
    /// What to sign with. Default: the secrets of an omnara or standard-webhooks source, else unsigned.
    pub secrets: Option<At<Vec<At<String>>>>,
    #[serde(default)]
    pub headers: BTreeMap<At<String>, At<String>>,
    /// Requests in flight. Default 32.
    pub concurrency: Option<At<usize>>,
    /// For one request. Default "30s".
    pub timeout: Option<At<Span>>,
    /// Requests a second.
    pub rate_limit: Option<At<f64>>,
    #[serde(default)]
    pub retry: Retry,
    pub order: Option<Order>,
    /// How long an ordered target waits at a hole. Default "10s".
    pub order_wait: Option<Span>,
    /// A minijinja expression over the body's top-level fields. The target takes events for which it is true.
    pub when: Option<At<String>>,
    /// A minijinja template for the JSON to send. Values render as JSON.
    pub body: Option<At<String>>,
}

#[derive(Default, Deserialize, JsonSchema, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum TargetKind {
    #[default]
    Http,
    Ao,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Order {
    /// One agent's timeline events go one at a time, by sequence.
    Agent,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Retry {
    /// Doubles with each failure. Default "1s".
    pub first_delay: Option<At<Span>>,
    /// Default "10m".
    pub max_delay: Option<At<Span>>,
    /// Counted from the first failure, less time paused or holding. Default "7d".
    pub give_up_after: Option<Span>,
    /// Statuses that make a delivery dead at once.
    #[serde(default)]
    pub give_up_on: Vec<At<u16>>,
}
