//! Decides when to order a certificate, and reports the outcome to the status.
//!
//! Authorities limit both failed orders and issued certificates. A failure is therefore retried with a steep
//! backoff, and a certificate that was issued is never ordered again merely because it could not be saved. The
//! listener keeps the certificate that it has until there is a new one.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::cache::Cache;
use super::certificate::Certificate;
use super::order::{order, renewal_window};
use super::resolver::{CHALLENGE_PROTOCOL, Resolver};
use super::settings::Settings;
use crate::backoff::Backoff;
use crate::http::tls;
use crate::text;
use crate::time::{Clock, Timestamp};

const RETRY: Backoff =
    Backoff::new(Duration::from_secs(5), Duration::from_hours(24)).with_factor(4.0);
/// The bounds on how often the authority is asked when to renew, and how often if it does not say.
const ASK_EVERY: RangeInclusive<Duration> = Duration::from_mins(1)..=Duration::from_hours(24);
const ASK_AGAIN_AFTER: Duration = Duration::from_hours(6);
/// The relay also wakes this often to read the wall clock, which may have been stepped.
const LONGEST_WAIT: Duration = Duration::from_hours(1);
const SHORTEST_WAIT: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
pub struct Report {
    pub domains: Vec<String>,
    /// Of the certificate that is being served, if there is one.
    pub expires_at: Option<Timestamp>,
    pub renews_at: Option<Timestamp>,
    pub error: Option<String>,
}

pub struct Renewal {
    settings: watch::Sender<Settings>,
    data_dir: PathBuf,
    resolver: Arc<Resolver>,
    report: Mutex<Report>,
    clock: Clock,
}

impl Renewal {
    /// A cached certificate is served from the first connection.
    pub fn new(settings: Settings, data_dir: PathBuf, clock: Clock) -> Self {
        let cached = Cache::new(&data_dir, &settings).certificate();
        let renewal = Self {
            report: Mutex::new(Report {
                domains: settings.domains.clone(),
                ..Report::default()
            }),
            settings: watch::Sender::new(settings),
            data_dir,
            resolver: Arc::default(),
            clock,
        };
        cached.inspect(|certificate| renewal.serve(certificate));
        renewal
    }

    pub fn server_config(&self) -> Result<Arc<rustls::ServerConfig>, tls::SetupError> {
        tls::resolving_server(self.resolver.clone(), Some(CHALLENGE_PROTOCOL))
    }

    pub fn report(&self) -> Report {
        self.report.lock().clone()
    }

    pub fn settings(&self) -> Settings {
        self.settings.borrow().clone()
    }

    /// This also retries a failed order at once. An order in progress is finished first.
    pub fn reconfigure(&self, settings: Settings) {
        self.settings.send_replace(settings);
    }

    /// Runs for as long as it is polled.
    pub async fn run(&self) {
        let mut changes = self.settings.subscribe();
        let mut current = None;
        let mut failures = 0;
        loop {
            let settings = changes.borrow_and_update().clone();
            self.report.lock().domains.clone_from(&settings.domains);
            let renewed = self.renew_if_due(&settings, &mut current).await;
            let certificate = current.as_ref().map(|(_, certificate)| certificate);
            // A certificate that lasts only minutes must still get several tries.
            let share = certificate
                .map_or(Duration::MAX, |certificate| certificate.lifetime / 20)
                .max(SHORTEST_WAIT);
            let error = renewed
                .err()
                .map(|cause| text::line(&format!("{cause:#}"), 1000));
            let mut wait = share.min(LONGEST_WAIT);
            if let Some(cause) = &error {
                tracing::error!(cause, "cannot obtain or save a certificate");
                failures += 1;
                wait = RETRY.after(failures).min(share);
            } else {
                failures = 0;
            }
            let deadline = self.clock.uptime() + wait;
            self.report.lock().error = error;
            tokio::select! {
                () = self.clock.sleep_until(deadline) => {}
                _ = changes.changed() => {}
            }
        }
    }

    /// `current` is the certificate for the settings, with the cache that it belongs in.
    async fn renew_if_due(
        &self,
        settings: &Settings,
        current: &mut Option<(Cache, Certificate)>,
    ) -> Result<()> {
        let cache = Cache::new(&self.data_dir, settings);
        if current.as_ref().is_none_or(|(own, _)| *own != cache) {
            let cached = cache
                .certificate()
                .inspect(|certificate| self.serve(certificate));
            *current = cached.map(|certificate| (cache.clone(), certificate));
        }
        if let Some((_, certificate)) = current {
            self.ask_when_to_renew(settings, &cache, certificate).await;
        }
        let certificate = match current {
            Some((_, certificate)) if certificate.renews_at > self.clock.timestamp() => certificate,
            _ => {
                let replaces = current
                    .as_ref()
                    .and_then(|(_, certificate)| certificate.id.clone());
                let ordered = order(settings, &cache, &self.resolver, replaces).await;
                self.resolver.clear_challenges();
                let (_, certificate) = current.insert((cache.clone(), ordered?));
                tracing::info!(expires_at = %certificate.expires_at, "obtained a certificate");
                self.serve(certificate);
                certificate
            }
        };
        if cache
            .certificate()
            .is_none_or(|saved| saved.pem != certificate.pem)
        {
            cache.save_certificate(certificate)?;
        }
        Ok(())
    }

    /// An authority that is about to revoke a certificate moves its window into the past.
    async fn ask_when_to_renew(
        &self,
        settings: &Settings,
        cache: &Cache,
        certificate: &mut Certificate,
    ) {
        let now = self.clock.timestamp();
        let is_due = (certificate.asks_at..certificate.expires_at).contains(&now);
        let Some(id) = certificate.id.as_ref().filter(|_| is_due) else {
            return;
        };
        certificate.asks_at = now
            + match renewal_window(settings, cache, id).await {
                Ok((window, holds_for)) => {
                    certificate.renew_within(window);
                    self.serve(certificate);
                    holds_for.clamp(*ASK_EVERY.start(), *ASK_EVERY.end())
                }
                Err(cause) => {
                    tracing::debug!(
                        cause = text::line(&format!("{cause:#}"), 1000),
                        "the authority did not say when to renew"
                    );
                    ASK_AGAIN_AFTER
                }
            };
    }

    fn serve(&self, certificate: &Certificate) {
        self.resolver.issued.store(Some(certificate.key.clone()));
        let mut report = self.report.lock();
        report.expires_at = Some(certificate.expires_at);
        report.renews_at = Some(certificate.renews_at);
    }
}
