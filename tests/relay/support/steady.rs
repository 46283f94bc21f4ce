//! A steady load from a sender that never retries.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::http::{BoxError, Connection};
use super::{Webhook, now, until};

const PAUSE: Duration = Duration::from_millis(5);

#[derive(Clone, Default)]
pub struct Sent {
    /// The webhook ids, in the order of their acknowledgements.
    pub acknowledged: Vec<String>,
    pub failures: Vec<String>,
}

pub struct SteadyLoad {
    sent: Arc<Mutex<Sent>>,
    stop: CancellationToken,
    senders: JoinSet<()>,
}

impl SteadyLoad {
    /// Two senders keep their connections alive, and two connect for each request.
    pub async fn start(address: SocketAddr) -> Self {
        let mut load = Self {
            sent: Arc::default(),
            stop: CancellationToken::new(),
            senders: JoinSet::new(),
        };
        for keeps_alive in [true, true, false, false] {
            let (sent, stop) = (load.sent.clone(), load.stop.clone());
            load.senders.spawn(async move {
                let mut kept = None;
                while !stop.is_cancelled() {
                    let webhook = Webhook::unique();
                    match post(address, kept.take(), &webhook).await {
                        Ok(connection) => {
                            kept = connection.filter(|_| keeps_alive);
                            sent.lock().unwrap().acknowledged.push(webhook.id);
                        }
                        Err(cause) => sent.lock().unwrap().failures.push(cause.to_string()),
                    }
                    tokio::time::sleep(PAUSE).await;
                }
            });
        }
        load.wait_for_more(20).await;
        load
    }

    pub fn sent(&self) -> Sent {
        self.sent.lock().unwrap().clone()
    }

    pub async fn wait_for_more(&self, count: usize) {
        let acknowledged = || self.sent.lock().unwrap().acknowledged.len();
        let wanted = acknowledged() + count;
        until("more events are acknowledged", async || {
            acknowledged() >= wanted
        })
        .await;
    }

    pub async fn stop(mut self) -> Sent {
        self.stop.cancel();
        while self
            .senders
            .join_next()
            .await
            .transpose()
            .unwrap()
            .is_some()
        {}
        self.sent()
    }

    /// Asserts that no request has failed, and returns the webhook ids.
    pub async fn finish(self) -> HashSet<String> {
        self.wait_for_more(20).await;
        let sent = self.stop().await;
        assert_eq!(sent.failures, [""; 0]);
        sent.acknowledged.into_iter().collect()
    }
}

/// Returns the connection, unless the response closes it.
async fn post(
    address: SocketAddr,
    kept: Option<Connection>,
    webhook: &Webhook,
) -> Result<Option<Connection>, BoxError> {
    let mut connection = match kept {
        Some(connection) => connection,
        None => Connection::open(address).await?,
    };
    let response = connection.send(webhook.request(now())).await?;
    if response.status != 200 {
        return Err(response.text().into());
    }
    Ok((!response.headers.contains_key("connection")).then_some(connection))
}
