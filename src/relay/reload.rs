//! Applies a new config to the running modules, without dropping any request.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;

use crate::acme::Renewal;
use crate::backfill;
use crate::config::{Config, Fixed, Origin, Outline};
use crate::dispatch;
use crate::error::Error;
use crate::http::server::Certificate;
use crate::ingest::Ingest;
use crate::ops::Ops;
use crate::ops::views::Reloaded;
use crate::store::Location;

/// Everything in a relay that a reload changes.
pub struct Reloadable {
    pub fixed: Fixed,
    pub admin_is_exposed: bool,
    pub ops: Arc<Ops>,
    pub ingest: Arc<Ingest>,
    pub certificate: Option<Certificate>,
    pub renewal: Option<Arc<Renewal>>,
    pub admin_certificate: Option<Certificate>,
    pub lanes: watch::Sender<dispatch::Settings>,
    pub backfills: watch::Sender<Vec<Arc<backfill::Settings>>>,
    pub retention: watch::Sender<Duration>,
    pub shutdown_delay: Mutex<Duration>,
    /// The lock also keeps two reloads apart.
    pub current: Mutex<LoadedConfig>,
}

/// Where the config in use came from, and what it held.
pub struct LoadedConfig {
    pub origin: Origin,
    pub outline: Outline,
}

impl Reloadable {
    /// Reads the config again for each request from the API or from a signal.
    pub async fn serve_requests(&self) {
        while let Some(reply) = self.ops.next_reload_request().await {
            let origin = self.current.lock().origin.clone();
            let result = match tokio::task::spawn_blocking(move || origin.load_again()).await {
                Ok(Ok(config)) => Ok(self.apply(config)),
                Ok(Err(error)) => Err(error),
                Err(error) => Err(Error::failed(error)),
            };
            if let Err(cause) = &result {
                self.ops.record_reload(&result);
                tracing::error!("cannot reload, so the previous config is still in use: {cause}");
            }
            let _ = reply.send(result);
        }
    }

    pub fn apply(&self, mut config: Config) -> Reloaded {
        let mut current = self.current.lock();
        let mut reloaded = Reloaded {
            needs_restart: self
                .fixed
                .changed_settings(&config.fixed)
                .into_iter()
                .map(Into::into)
                .collect(),
            warnings: config.warnings,
            ..Reloaded::default()
        };
        current.outline.compare(&config.outline, &mut reloaded);
        *current = LoadedConfig {
            origin: config.origin,
            outline: config.outline,
        };
        // A config without a token is valid only if its admin listener is on loopback. The listener does not
        // move until a restart, so one that is exposed must keep its current tokens.
        if config.admin.tokens.is_empty() && self.admin_is_exposed {
            config.admin.tokens = self.ops.tokens();
        }
        config.admin.https = self.fixed.admin_tls;
        if let Some((renewal, settings)) = self.renewal.as_ref().zip(config.acme) {
            renewal.reconfigure(settings);
        }
        let from_files = self.certificate.as_ref().filter(|_| self.fixed.tls);
        let ingest = from_files.zip(config.certificate);
        let admin = self
            .admin_certificate
            .as_ref()
            .zip(config.admin_certificate);
        for (current, new) in ingest.into_iter().chain(admin) {
            current.store(new);
        }
        self.lanes.send_replace(config.lanes);
        self.ingest.reconfigure(config.ingest);
        self.ops.reconfigure(config.admin);
        self.backfills.send_replace(config.backfills);
        self.retention.send_replace(config.retention);
        *self.shutdown_delay.lock() = config.shutdown_delay;
        self.ops.record_reload(&Ok(reloaded.clone()));
        log(&reloaded);
        reloaded
    }
}

fn log(reloaded: &Reloaded) {
    for warning in &reloaded.warnings {
        tracing::warn!("{warning}");
    }
    for setting in &reloaded.needs_restart {
        tracing::warn!(setting, "this setting has changed, and needs a restart");
    }
    let [added, changed, removed] = [&reloaded.added, &reloaded.changed, &reloaded.removed]
        .map(|keys| (!keys.is_empty()).then(|| keys.join(", ")));
    tracing::info!(added, changed, removed, "reloaded the config");
}

impl Fixed {
    /// The config keys that differ in `new`. None of them can be applied without a restart.
    fn changed_settings(&self, new: &Self) -> Vec<&'static str> {
        let mut changed = vec![
            (self.ingest != new.ingest, "ingest.listen"),
            (self.tls != new.tls, "ingest.tls"),
            (self.acme != new.acme, "ingest.acme"),
            (self.admin != new.admin, "admin.listen"),
            (self.admin_tls != new.admin_tls, "admin.tls"),
        ];
        match (&self.store, &new.store) {
            (Location::Sqlite(old), Location::Sqlite(new)) => {
                changed.extend([
                    (old.dir != new.dir, "store.dir"),
                    (old.max_size != new.max_size, "store.max_size"),
                ]);
            }
            (Location::Postgres(old), Location::Postgres(new)) if old.max_size != new.max_size => {
                changed.push((true, "store.max_size"))
            }
            (old, new) => changed.push((old != new, "store.url")),
        }
        changed
            .into_iter()
            .filter_map(|(changed, setting)| changed.then_some(setting))
            .collect()
    }
}
