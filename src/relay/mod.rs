//! Runs the modules as one server: starts them, applies a reloaded config, and stops them in order.

#[cfg(test)]
mod access_tests;
mod admin_listener;
mod reload;
mod workers;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::sync::watch;

use crate::acme::Renewal;
use crate::alert;
use crate::backfill;
use crate::config::Config;
use crate::dashboard::History;
use crate::dispatch;
use crate::error::Error;
use crate::http::server::{self, Server};
use crate::ingest::{self, Ingest};
use crate::maintenance;
use crate::ops::Ops;
use crate::store::{Location, Store};
use crate::telemetry;
use crate::time::Clock;
use admin_listener::AdminRouter;
use reload::Reloadable;
use workers::Workers;

/// The time limit for each of the last two steps of a shutdown: reading the final counts, and closing the
/// store. Acknowledged events are already on disk, so abandoning either step loses nothing.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(4);

/// A running relay. Dropping it ends its work at once, as a crash would; [`Relay::run_until`] stops it cleanly.
pub struct Relay {
    ingest_address: SocketAddr,
    admin_address: SocketAddr,
    store: Store,
    ingest: Arc<Ingest>,
    ops: Arc<Ops>,
    settings: Arc<Reloadable>,
    workers: Workers,
}

impl Relay {
    /// Opens the store, binds both listeners and starts delivering. It needs a multi-threaded Tokio runtime.
    /// Each busy pull target occupies one blocking thread, so keep the runtime's `max_blocking_threads` well above the
    /// number of pull targets.
    pub async fn start(config: Config, clock: Clock) -> Result<Self, Error> {
        telemetry::recorder();
        let store = Store::open(&config.fixed.store, clock.clone())
            .await
            .map_err(Error::failed)?;
        let (ingest_listener, ingest_address) =
            bind(config.fixed.ingest, "--listen, or `listen` under [ingest]")?;
        let (admin_listener, admin_address) = bind(
            config.fixed.admin,
            "--admin-listen, or `listen` under [admin]",
        )?;
        let ingest = Ingest::new(config.ingest, store.clone(), clock.clone());
        let renewal = match (config.acme, &config.fixed.store) {
            (Some(settings), Location::Sqlite(store)) => Some(Arc::new(Renewal::new(
                settings,
                store.dir.clone(),
                clock.clone(),
            ))),
            _ => None,
        };
        let automatic = renewal.as_ref().map(|renewal| renewal.server_config());
        let automatic = automatic.transpose().map_err(Error::failed)?;
        let replaceable = |certificate| Arc::new(ArcSwap::new(certificate));
        let ops = Ops::new(
            config.admin,
            store.clone(),
            ingest.clone(),
            renewal.clone(),
            clock.clone(),
        );
        let settings = Reloadable {
            fixed: config.fixed,
            admin_is_exposed: !admin_address.ip().is_loopback(),
            ops: ops.clone(),
            ingest: ingest.clone(),
            certificate: config.certificate.or(automatic).map(replaceable),
            renewal,
            admin_certificate: config.admin_certificate.map(replaceable),
            lanes: watch::Sender::new(config.lanes),
            backfills: watch::Sender::new(config.backfills),
            retention: watch::Sender::new(config.retention),
            shutdown_delay: Mutex::new(config.shutdown_delay),
            current: Mutex::new(reload::LoadedConfig {
                origin: config.origin,
                outline: config.outline,
            }),
        };
        let mut relay = Self {
            ingest_address,
            admin_address,
            store,
            ingest,
            ops,
            settings: Arc::new(settings),
            workers: Workers::default(),
        };
        relay.start_workers(ingest_listener, admin_listener, clock);
        Ok(relay)
    }

    /// Workers are stopped in the order in which they are spawned. Ingest is first, so that no new work
    /// arrives, and the admin listener is last, so that the operator can watch the shutdown.
    fn start_workers(&mut self, ingest: TcpListener, admin: TcpListener, clock: Clock) {
        let workers = &mut self.workers;
        let store = &self.store;
        let ingest_server = Server {
            listener: ingest,
            connections: ingest::CONNECTIONS,
            certificate: self.settings.certificate.clone(),
            long_answers: false,
        };
        workers.spawn("ingest", |stop| {
            ingest_server.serve(self.ingest.clone(), stop)
        });
        let ingest = self.ingest.clone();
        workers.spawn("keeping refused requests", |stop| async move {
            ingest.keep_rejections(stop).await
        });
        // A shutdown can take a while, and its conditions must not be sent as alerts.
        workers.spawn("alerts", |stop| {
            alert::run(self.ops.clone(), store.clone(), stop)
        });
        if let Some(renewal) = self.settings.renewal.clone() {
            workers.spawn("certificate renewal", |stop| async move {
                _ = stop.run_until_cancelled(renewal.run()).await
            });
        }
        workers.spawn("backfill", |stop| {
            backfill::run(
                store.clone(),
                clock.clone(),
                self.settings.backfills.subscribe(),
                stop,
            )
        });
        workers.spawn("delivery", |stop| {
            dispatch::run(
                store.clone(),
                clock.clone(),
                self.settings.lanes.subscribe(),
                stop,
            )
        });
        workers.spawn("retention", |stop| {
            maintenance::run(
                store.clone(),
                clock.clone(),
                self.settings.retention.subscribe(),
                stop,
            )
        });
        let watched_store = store.clone();
        workers.spawn("the store", |stop| async move {
            _ = stop.run_until_cancelled(watched_store.stopped()).await
        });
        let history = Arc::new(History::default());
        let scheme = self
            .settings
            .certificate
            .as_ref()
            .map_or("http", |_| "https");
        let routes = admin_listener::routes(
            history.clone(),
            format!("{scheme}://{}", self.ingest_address),
        );
        let router = AdminRouter::new(self.ops.clone(), routes);
        let ops = self.ops.clone();
        workers.spawn("monitoring", |stop| async move {
            let work = async {
                tokio::join!(
                    telemetry::maintain_recorder(),
                    history.sample(&ops),
                    ops.monitor()
                )
            };
            _ = stop.run_until_cancelled(work).await
        });
        let ops = self.ops.clone();
        workers.spawn(
            "streaming",
            |stop| async move { ops.serve_streams(stop).await },
        );
        let admin_server = Server {
            listener: admin,
            connections: admin_listener::MAX_CONNECTIONS,
            certificate: self.settings.admin_certificate.clone(),
            long_answers: true,
        };
        let stopping = self.ops.stopping.clone();
        let settings = self.settings.clone();
        workers.spawn("admin", |stop| async move {
            let relay_stop = async {
                stop.cancelled().await;
                stopping.cancel();
            };
            tokio::join!(
                admin_server.serve(router, stopping.clone()),
                stopping.run_until_cancelled(settings.serve_requests()),
                relay_stop
            );
        });
    }

    /// The address of the listener that accepts webhooks. If the config gives port 0, this has the port that
    /// the system chose.
    pub fn ingest_address(&self) -> SocketAddr {
        self.ingest_address
    }

    /// The address of the listener that serves the dashboard, the API and metrics.
    pub fn admin_address(&self) -> SocketAddr {
        self.admin_address
    }

    /// Applies new settings without dropping any request. A changed setting that needs a restart is logged
    /// and ignored.
    pub fn reload(&self, config: Config) {
        self.settings.apply(config);
    }

    /// Reads the config again from where it came from, in the background.
    pub(crate) fn reload_on_signal(&self) {
        let ops = self.ops.clone();
        tokio::spawn(async move { ops.reload("SIGHUP").await });
    }

    /// Runs until `shutdown` resolves, then finishes and records the requests in flight, within a time limit.
    /// It returns an error at once if a worker dies, so that a broken relay does not appear to be running.
    pub async fn run_until(&self, shutdown: impl Future<Output = ()>) -> Result<(), Error> {
        self.run_then_stop(shutdown.then(|()| self.wait_shutdown_delay()))
            .await
    }

    /// Reports that the relay is not ready, but keeps accepting events for the shutdown delay, so that load
    /// balancers have time to stop sending to it.
    pub(crate) async fn wait_shutdown_delay(&self) {
        self.ingest.announce_leaving();
        let delay = *self.settings.shutdown_delay.lock();
        tracing::info!(delay = %humantime::format_duration(delay), "stopping");
        tokio::time::sleep(delay).await;
    }

    pub(crate) async fn run_then_stop(&self, until: impl Future<Output = ()>) -> Result<(), Error> {
        self.workers.watch_until(until).await?;
        self.workers.stop_in_order().await;
        self.log_stopped().await;
        let _ = tokio::time::timeout(CLOSE_TIMEOUT, self.store.close()).await;
        Ok(())
    }

    async fn log_stopped(&self) {
        let Ok(Ok(overview)) =
            tokio::time::timeout(CLOSE_TIMEOUT, self.store.admin.overview()).await
        else {
            return;
        };
        let mut backlogs = overview.targets;
        backlogs.retain(|_, counts| counts.pending > 0);
        let pending: i64 = backlogs.values().map(|counts| counts.pending).sum();
        if pending == 0 {
            return tracing::info!(pending, "stopped");
        }
        let targets = backlogs
            .iter()
            .map(|(name, counts)| format!("{name}: {}", counts.pending));
        tracing::info!(
            pending,
            targets = targets.collect::<Vec<_>>().join(", "),
            "stopped; pending deliveries are stored, and will be sent after the next start"
        );
    }
}

/// `setting` names the flag and the config key that the error tells the user to change.
fn bind(address: SocketAddr, setting: &str) -> Result<(TcpListener, SocketAddr), Error> {
    let bound = server::bind(address)
        .and_then(|listener| listener.local_addr().map(|address| (listener, address)));
    bound.map_err(|error| {
        Error::failed(format!(
            "cannot listen on {address}: {error}. Free it, or choose another with {setting}"
        ))
    })
}
