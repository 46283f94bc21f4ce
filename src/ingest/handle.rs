//! The state that all requests to the public listener share, and whether the relay is ready to accept events.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::rejection_writer::{KeepPolicy, RejectionWriter};
use super::response::{self, IngestResponse};
use super::{budget, diagnosis};
use crate::dispatch::{self, Replies};
use crate::http::TrustedProxies;
use crate::model::{NewEvent, Rejection, RejectionId};
use crate::route::Router;
use crate::source::Source;
use crate::store::{self, Inserted, Store};
use crate::time::Clock;

/// Omnara times out after five seconds, which include connecting and sending. The response must come before that.
pub(super) const STORE_TIMEOUT: Duration = Duration::from_secs(3);
/// A small compressed body can expand to many megabytes, which the memory budget does not see.
const MAX_CONCURRENT_DECOMPRESSIONS: usize = 2;
const CLOSED: &str = "ingest was stopped by `hookhold drain --stop-ingest`: restart, or run `hookhold resume --ingest`";

#[derive(Clone)]
pub struct Settings {
    pub sources: Arc<[Source]>,
    pub router: Router,
    /// A live delivery is sent from here, and not by its lane.
    pub lanes: dispatch::Settings,
    pub max_body: usize,
    /// `limits.memory`, which ingest and delivery share.
    pub memory: usize,
    pub trusted_proxies: TrustedProxies,
    pub keep_rejected: KeepPolicy,
}

impl Settings {
    /// What the requests in progress may take together. There is always room for one of the largest size.
    pub(super) fn request_memory(&self) -> usize {
        crate::memory::ingest_share(self.memory).max(self.max_body + (4 << 20))
    }
}

pub struct Ingest {
    settings: ArcSwap<Settings>,
    pub(super) store: Store,
    pub(super) clock: Clock,
    pub replies: Replies,
    pub(super) budget: budget::RequestBudget,
    pub(super) diagnosis: diagnosis::Diagnosis,
    pub(super) refused: RejectionWriter,
    /// Set during the shutdown delay, when the relay still accepts events but reports that it is not ready.
    stopping: AtomicBool,
    /// Set while the operator has stopped ingest in order to drain.
    closed: AtomicBool,
    /// Each request holds this for reading while it is stored, so that [`Self::close`] can wait for all of them.
    storing: tokio::sync::RwLock<()>,
    pub(super) decompressing: Arc<tokio::sync::Semaphore>,
    pub(super) ack_duration: metrics::Histogram,
    /// Each source's counter is kept, because the recorder allocates for each lookup.
    accepted: Mutex<BTreeMap<Arc<str>, metrics::Counter>>,
}

impl Ingest {
    pub fn new(settings: Settings, store: Store, clock: Clock) -> Arc<Self> {
        store.outbox.memory().set_limit(settings.memory);
        Arc::new(Self {
            refused: RejectionWriter::new(
                settings.keep_rejected.clone(),
                store.clone(),
                clock.clone(),
            ),
            settings: ArcSwap::from_pointee(settings),
            replies: Replies::new(store.clone(), clock.clone()),
            store,
            clock,
            budget: Default::default(),
            diagnosis: Default::default(),
            stopping: false.into(),
            closed: false.into(),
            storing: Default::default(),
            decompressing: tokio::sync::Semaphore::new(MAX_CONCURRENT_DECOMPRESSIONS).into(),
            ack_duration: metrics::histogram!("hookhold_ack_duration_seconds"),
            accepted: Default::default(),
        })
    }

    pub fn settings(&self) -> Arc<Settings> {
        self.settings.load_full()
    }

    /// Requests that have begun finish under the settings that they began with.
    pub fn reconfigure(&self, settings: Settings) {
        self.store.outbox.memory().set_limit(settings.memory);
        self.refused.reconfigure(settings.keep_rejected.clone());
        self.settings.store(Arc::new(settings));
    }

    pub fn announce_leaving(&self) {
        self.stopping.store(true, Ordering::Relaxed);
    }

    /// Refuses events from now on. It waits for the inserts in progress, so that a drain counts their deliveries.
    pub async fn close(&self) {
        self.closed.store(true, Ordering::Relaxed);
        drop(self.storing.write().await);
    }

    pub fn reopen(&self) {
        self.closed.store(false, Ordering::Relaxed);
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::Relaxed)
    }

    pub fn is_closed(&self) -> bool {
        self.closed.load(Ordering::Relaxed)
    }

    /// The reason why the relay is not ready to accept events, if there is one.
    pub fn unready(&self) -> Option<String> {
        let stopping = self
            .is_stopping()
            .then(|| "the relay is stopping".to_owned());
        stopping
            .or_else(|| self.is_closed().then(|| CLOSED.to_owned()))
            .or_else(|| self.store.health().problem())
    }

    /// The requests that this process refused last, in no particular order.
    pub fn recent_rejections(&self) -> Vec<Rejection> {
        self.refused.rejections.recent()
    }

    pub fn last_rejection(&self) -> RejectionId {
        self.refused.rejections.last_id()
    }

    /// Brings the store's counts of refusals up to date.
    pub async fn save_refusal_counts(&self) {
        self.refused.flush_counts().await;
    }

    /// Writes refused requests to the store until `stop`, and then those that are still queued.
    pub async fn keep_rejections(&self, stop: CancellationToken) {
        let flush = async {
            stop.cancelled().await;
            let last_writes = async {
                (
                    self.refused.flush_requests().await,
                    self.refused.flush_counts().await,
                )
            };
            let _ = tokio::time::timeout(STORE_TIMEOUT, last_writes).await;
        };
        tokio::select! {
            () = self.refused.run() => {}
            () = flush => {}
        }
    }

    /// The response for `/healthz` or `/readyz`. The process exits if a worker dies, so any response proves liveness.
    pub fn probe(&self, path: &str) -> Option<IngestResponse> {
        match path {
            "/healthz" => Some(response::probe(true)),
            "/readyz" => Some(response::probe(self.unready().is_none())),
            _ => None,
        }
    }

    pub(super) fn count_accepted(&self, source: &Arc<str>, events: usize) {
        let register =
            || metrics::counter!("hookhold_events_accepted_total", "source" => source.clone());
        let mut counters = self.accepted.lock();
        let counter = counters.entry(source.clone()).or_insert_with(register);
        counter.increment(events as u64);
    }

    pub(super) async fn insert_unless_closed(
        &self,
        events: Vec<NewEvent>,
    ) -> store::Result<Vec<Inserted>> {
        let _storing = self.storing.read().await;
        if self.is_closed() {
            return Err(store::Error::Unavailable(CLOSED.into()));
        }
        self.store.outbox.insert(events).await
    }
}
