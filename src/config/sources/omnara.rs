//! The keys of kind "omnara": what its subscription sends, and how to read the rest from its API.

use schemars::JsonSchema;
use serde::Deserialize;

use crate::backfill;
use crate::config::warnings;
use crate::error::Error;
use crate::model::{TIMELINE_TYPES, TOOL_CALL_UPDATE};
use crate::omnara::settings::{self, OmnaraApi};
use crate::route::Router;
use crate::settings::connection::with_connection_options;
use crate::settings::reader::{Reader, duration};
use crate::settings::values::{At, Span, Time};
use crate::source::Source;

#[derive(Deserialize, JsonSchema)]
pub struct Omnara {
    /// The types that the Omnara subscription sends. Gap detection and backfill require it.
    pub events: Option<At<Vec<String>>>,
    pub backfill: Option<Backfill>,
    /// Read events from Omnara's API as they happen, so that no webhook is needed. It needs `backfill`.
    #[serde(default)]
    pub poll: bool,
}

with_connection_options! {
    /// Fetch events from Omnara's API that did not arrive as webhooks.
    #[derive(Deserialize, JsonSchema)]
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

impl Backfill {
    pub fn api(&self) -> OmnaraApi {
        let connection = self.connection();
        OmnaraApi {
            api_url: self.api_url.clone(),
            token: Some(self.token.clone()),
            org: Some(self.org.clone()),
            project: Some(self.project.clone()),
            ca_file: connection.ca_file.cloned(),
            client_cert: connection.client_cert.cloned(),
            proxy: connection.proxy.cloned(),
            socket: connection.socket.cloned(),
        }
    }
}

impl Omnara {
    pub fn apply(&self, reader: &Reader, source: &mut Source) {
        let every_type = || {
            TIMELINE_TYPES
                .into_iter()
                .chain([TOOL_CALL_UPDATE])
                .map(Into::into)
                .collect()
        };
        source.events = self
            .events
            .as_deref()
            .cloned()
            .or_else(|| self.poll.then(every_type));
        source.backfilled = self.backfill.is_some();
        source.polled = self.poll;
        if let Some(events) = &self.events {
            warnings::about_omnara_types(reader, &format!("source \"{}\"", source.name), events);
        }
    }

    pub fn backfill(
        &self,
        reader: &Reader,
        name: &At<String>,
        source: &Source,
        router: &Router,
    ) -> Result<Option<backfill::Settings>, Error> {
        let refuse = |problem: &str| Err(reader.error_at(name, problem));
        let api = self
            .backfill
            .as_ref()
            .map(Backfill::api)
            .unwrap_or_default();
        let project = api.project(reader, &OmnaraApi::default(), "the backfill token")?;
        let Some((keys, project)) = self.backfill.as_ref().zip(project) else {
            return match self.poll {
                true => refuse(&format!(
                    "poll reads Omnara's API: add a [sources.{}.backfill] table with token, org and project",
                    source.name
                )),
                false => Ok(None),
            };
        };
        if source.events.as_ref().is_none_or(Vec::is_empty) {
            return refuse(
                "backfill must know what the subscription sends: add events = [...] to this source",
            );
        }
        if source.secrets.is_empty() && source.allow_unsigned {
            return refuse(
                "backfill would repeat every unverified event: turn signing on, and add secrets",
            );
        }
        let interval_seconds = if self.poll { 1 } else { 60 };
        let grace_seconds = if self.poll { 0 } else { 120 };
        let requests_per_second = if self.poll { 20.0 } else { 2.5 };
        Ok(Some(backfill::Settings {
            source: source.clone(),
            router: router.clone(),
            project,
            profile: keys
                .profile
                .as_ref()
                .map(|profile| settings::id(reader, profile))
                .transpose()?,
            poll: self.poll,
            rate_limit: reader
                .rate(&keys.rate_limit)?
                .unwrap_or(requests_per_second),
            interval: reader.positive(&keys.interval, "interval", interval_seconds)?,
            grace: duration(&keys.grace, grace_seconds),
            since: keys.since.map(|since| since.0),
        }))
    }
}
