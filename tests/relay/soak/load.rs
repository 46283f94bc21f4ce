//! The clients that race each other while a relay runs: senders, a pull worker and an operator.
//!
//! Each has one connection, and ends when that fails. None reconnects, because the port of a relay that has been
//! killed may belong to another test by then.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::Request;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::history::History;
use crate::support::http::{BoxError, Connection};
use crate::support::{Receiver, Relay, Setup, now};

const SENDERS: usize = 4;

#[derive(Clone)]
pub struct Client {
    pub history: Arc<Mutex<History>>,
    pub setup: Setup,
    /// The receiver of the target `plain`.
    pub plain: Arc<Receiver>,
    /// Whether retention may remove an event, after which a repeat of it is not a duplicate.
    pub has_short_retention: bool,
}

pub struct Load {
    senders: JoinSet<Option<()>>,
    others: JoinSet<Option<()>>,
    stop: CancellationToken,
}

fn rng() -> fastrand::Rng {
    fastrand::Rng::with_seed(fastrand::u64(..))
}

impl Load {
    pub async fn only_pulling(client: Client, relay: &Relay) -> Result<Self, BoxError> {
        let mut load = Self {
            senders: JoinSet::new(),
            others: JoinSet::new(),
            stop: CancellationToken::new(),
        };
        let admin = Connection::open(relay.admin).await?;
        let worker = client.pull(admin, rng(), load.stop.clone());
        load.others.spawn(worker);
        Ok(load)
    }

    /// The senders end after about `events` requests.
    pub async fn start(client: Client, relay: &Relay, events: usize) -> Result<Self, BoxError> {
        let mut load = Self::only_pulling(client.clone(), relay).await?;
        let admin = Connection::open(relay.admin).await?;
        let operator = client.clone().operate(admin, rng(), load.stop.clone());
        load.others.spawn(operator);
        for _ in 0..SENDERS {
            let ingest = Connection::open(relay.ingest).await?;
            let sender = client.clone().send(ingest, rng(), events.div_ceil(SENDERS));
            load.senders.spawn(sender);
        }
        Ok(load)
    }

    /// Waits until one sender has ended. The others are then likely to have a request in flight.
    pub async fn wait_for_one_sender(&mut self) {
        self.senders.join_next().await.unwrap().unwrap();
    }

    pub async fn wait_for_senders(&mut self) {
        while let Some(ended) = self.senders.join_next().await {
            ended.unwrap();
        }
    }

    /// Waits for the responses that are on their way, because each of them is a promise too.
    pub async fn finish(mut self) {
        self.stop.cancel();
        self.wait_for_senders().await;
        self.others.join_all().await;
    }
}

/// Posts to the admin API. Returns `None` if the connection fails, and `null` if the store does.
async fn post(admin: &mut Connection, path: &str, body: Value) -> Option<Value> {
    let request = Request::post(format!("/api/v1/{path}"))
        .header(
            "authorization",
            format!("Bearer {}", crate::support::ADMIN_TOKEN),
        )
        .header("content-type", "application/json")
        .body(Bytes::from(body.to_string()));
    let response = admin.send(request.unwrap()).await.ok()?;
    assert!(matches!(response.status, 200 | 500..), "{response:?}");
    Some(if response.status == 200 {
        response.json()
    } else {
        Value::Null
    })
}

impl Client {
    async fn send(
        self,
        mut ingest: Connection,
        mut rng: fastrand::Rng,
        count: usize,
    ) -> Option<()> {
        for _ in 0..count {
            if rng.usize(..10) == 0 && !self.has_short_retention {
                self.repeat_an_event(&mut ingest, &mut rng).await?;
            }
            let webhook = self.history.lock().next_to_send(&mut rng);
            let response = ingest.send(webhook.request(now())).await.ok();
            let mut history = self.history.lock();
            if response
                .as_ref()
                .is_some_and(|response| response.status == 200)
            {
                history.acknowledged.push(webhook.id);
            } else {
                history.unsent.push_front(webhook);
                let response = response?;
                assert_eq!(response.status, 503, "{response:?}");
            }
        }
        Some(())
    }

    fn pick_stored_event(&self, rng: &mut fastrand::Rng) -> Option<String> {
        let history = self.history.lock();
        let id = rng.choice(&history.acknowledged)?;
        (!history.removed.contains(id)).then(|| id.clone())
    }

    async fn repeat_an_event(
        &self,
        ingest: &mut Connection,
        rng: &mut fastrand::Rng,
    ) -> Option<()> {
        if let Some(id) = self.pick_stored_event(rng) {
            let request = self.history.lock().events[&id].request(now());
            let response = ingest.send(request).await.ok()?;
            assert!(
                response.status == 503 || response.json()["duplicate"] == true,
                "the repeat of {id} is not a duplicate: {response:?}"
            );
        }
        Some(())
    }

    async fn pull(
        self,
        mut admin: Connection,
        mut rng: fastrand::Rng,
        stop: CancellationToken,
    ) -> Option<()> {
        loop {
            let request = json!({ "max": 20, "lease_seconds": 1 });
            let pulling = post(&mut admin, "targets/jobs/pull", request);
            let batch = stop.run_until_cancelled(pulling).await??;
            let batch = batch["data"].as_array().cloned().unwrap_or_default();
            if batch.is_empty() {
                continue;
            }
            let text = |value: &Value| value.as_str().unwrap().to_owned();
            let event_ids: Vec<_> = batch
                .iter()
                .map(|delivery| text(&delivery["event_id"]))
                .collect();
            for id in &event_ids {
                let was_acked = self.history.lock().pull_acks.contains(id);
                assert!(!was_acked, "{id} was pulled again after its ack");
            }
            let receipts: Value = batch
                .iter()
                .map(|delivery| delivery["receipt"].clone())
                .collect();
            if rng.usize(..8) == 0 {
                let request = json!({ "receipts": receipts, "delay_seconds": 0 });
                post(&mut admin, "targets/jobs/nack", request).await?;
                continue;
            }
            let webhook_ids = batch
                .iter()
                .map(|delivery| text(&delivery["headers"]["webhook-id"]));
            self.history.lock().pulled.extend(webhook_ids);
            let request = json!({ "receipts": receipts });
            if post(&mut admin, "targets/jobs/ack", request).await?["applied"] == batch.len() {
                self.history.lock().pull_acks.extend(event_ids);
            }
        }
    }

    async fn operate(
        self,
        mut admin: Connection,
        mut rng: fastrand::Rng,
        stop: CancellationToken,
    ) -> Option<()> {
        loop {
            match rng.usize(..6) {
                0 => self.reload(&mut admin, &mut rng).await?,
                1 => _ = post(&mut admin, "replay", json!({ "state": "dead" })).await?,
                _ => self.replay(&mut admin, &mut rng).await?,
            }
            let pause = tokio::time::sleep(Duration::from_millis(rng.u64(..20)));
            stop.run_until_cancelled(pause).await?;
        }
    }

    /// Turning a target's order on or off makes the relay rearrange that target's pending deliveries.
    async fn reload(&self, admin: &mut Connection, rng: &mut fastrand::Rng) -> Option<()> {
        let mut changes = String::new();
        for target in ["plain", "ordered", "tools"] {
            changes += &format!("targets.{target}.concurrency = {}\n", rng.usize(1..16));
        }
        if rng.bool() {
            changes += "targets.plain.order = 'agent'";
        }
        self.setup.clone().with(&changes).write();
        let reloaded = post(admin, "reload", json!({})).await?;
        self.history.lock().reloads += usize::from(!reloaded.is_null());
        Some(())
    }

    async fn replay(&self, admin: &mut Connection, rng: &mut fastrand::Rng) -> Option<()> {
        let Some(id) = self.pick_stored_event(rng) else {
            return Some(());
        };
        let target = rng.choice(["plain", "plain", "ordered", "tools"])?;
        let requests_before = self.plain.request_count();
        let request = json!({ "ids": [id], "target": target, "state": "delivered" });
        if post(admin, "replay", request).await?["matched"] == 1 && target == "plain" {
            self.history.lock().replays.push((id, requests_before));
        }
        Some(())
    }
}
