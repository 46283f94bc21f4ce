//! The state of one pass over a project, and how the events that it recovers are stored.

use std::sync::Arc;

use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue};
use tokio::sync::watch;

use super::poll_limiter::PollLimiter;
use super::report::SweepRequest;
use super::settings::Settings;
use crate::omnara::api::Api;
use crate::omnara::project;
use crate::source::{Authentication, Parsed, Request};
use crate::store::{self, ReplicaLease, Store};
use crate::text;
use crate::time::Timestamp;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Api(#[from] project::Error),
    #[error("agent {0}: {1}")]
    Agent(String, project::Error),
    #[error(transparent)]
    Store(#[from] store::Error),
}

impl Error {
    pub fn of_agent(agent: &str, cause: project::Error) -> Self {
        Self::Agent(text::line(agent, 60), cause)
    }
}

pub struct Sweep<'a> {
    pub settings: &'a Settings,
    pub api: Api<'a>,
    pub store: &'a Store,
    pub lease: &'a ReplicaLease,
    pub limiter: &'a PollLimiter,
    /// If this is set, the sweep lists only at the slow rate, until an operator requests a sweep.
    pub slow_until_request: Option<watch::Receiver<SweepRequest>>,
    pub started_at: Timestamp,
    /// Events created before this time are not recovered.
    pub since: Timestamp,
    /// Whether an operator chose `since` for this one sweep.
    pub has_requested_since: bool,
    pub recovered: u64,
    pub skipped_recent: bool,
}

impl Sweep<'_> {
    /// Whether an event is left for a later sweep, because its webhook may still arrive. Without a grace
    /// period none is, even if Omnara's clock is ahead.
    pub fn skips_as_recent(&mut self, created_at: Timestamp) -> bool {
        let grace = self.settings.grace;
        let skips = !grace.is_zero() && created_at > self.started_at - grace;
        self.skipped_recent |= skips;
        skips
    }

    /// Events created by this time must not be recovered, because retention has removed the rows that say
    /// whether they were forwarded. Call this after reading those rows, and not before.
    pub async fn horizon(&self) -> Result<Option<Timestamp>, Error> {
        Ok(self
            .store
            .agents
            .backfill_horizon(self.settings.source.name.clone())
            .await?)
    }

    pub async fn wait_for_slow_request(&mut self) {
        let Some(requests) = &mut self.slow_until_request else {
            return;
        };
        tokio::select! {
            () = self.limiter.wait_for_slow_request() => {}
            _ = requests.changed() => self.slow_until_request = None,
        }
    }

    /// Routes and stores each body exactly as if it had arrived as a signed webhook.
    pub async fn insert(&mut self, bodies: Vec<String>) -> Result<(), Error> {
        let Settings { source, router, .. } = self.settings;
        let headers =
            HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static("application/json"))]);
        let mut new_events = Vec::new();
        for body in bodies {
            let body = body.into();
            let request = Request::new(&headers, None, &body);
            if let Ok(Parsed::Events { events, .. }) =
                source.parse(&request, &Authentication::Trusted)
            {
                new_events.extend(events);
            }
        }
        if new_events.is_empty() {
            return Ok(());
        }
        for new_event in &mut new_events {
            Arc::make_mut(&mut new_event.event).backfilled = true;
            router.route(new_event, self.started_at);
        }
        let inserted = self.store.outbox.insert(new_events).await?;
        let recovered = inserted.iter().filter(|event| !event.duplicate).count() as u64;
        metrics::counter!("hookhold_events_backfilled_total", "source" => source.name.clone())
            .increment(recovered);
        self.recovered += recovered;
        Ok(())
    }
}
