//! Calls the routes of one pull target.

use std::time::Duration;

use anyhow::Result;
use serde::Serialize;

use crate::cli::client::{Api, path_segment};
use crate::cli::stream::retry_temporary;
use crate::ops::requests::{Ack, Extend, Nack, Pull};
use crate::ops::views::{Applied, PulledBatch, PulledDelivery};

const PULL_WAIT: Duration = Duration::from_secs(20);
/// A connection that has given no response after this long is taken to be dead.
const TIMEOUT: Duration = Duration::from_secs(10);

pub struct Leases {
    pub api: Api,
    pub target: String,
    pub duration: Duration,
}

impl Leases {
    /// Finds a wrong address, token, target or duration without leasing anything.
    pub async fn check(&self) -> Result<()> {
        self.extend(Vec::new()).await.map(drop)
    }

    /// Waits for as long as the relay is unavailable.
    pub async fn pull(&self, max: usize) -> Result<Vec<PulledDelivery>> {
        let path = self.path("pull");
        let request = Pull {
            max: Some(max),
            wait_seconds: Some(PULL_WAIT.as_secs_f64()),
            lease_seconds: Some(self.duration.as_secs_f64()),
        };
        let pull = || {
            self.api
                .post_within::<PulledBatch>(&path, &request, PULL_WAIT + TIMEOUT)
        };
        Ok(retry_temporary(Duration::MAX, pull).await?.value.data)
    }

    /// Extends a lease for as long as it is polled. Two extensions in a row can fail before the lease ends.
    pub async fn keep(&self, receipt: &str) -> ! {
        let mut interval = tokio::time::interval(self.duration / 4);
        interval.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        interval.tick().await;
        loop {
            interval.tick().await;
            let extend = self.extend(vec![receipt.into()]);
            let _ = tokio::time::timeout(self.duration / 2, extend).await;
        }
    }

    /// This and [`Self::nack`] wait for as long as the relay is unavailable, and say whether the lease was still running.
    pub async fn ack(&self, receipt: &str) -> Result<bool> {
        let request = Ack {
            receipts: vec![receipt.into()],
        };
        retry_temporary(Duration::MAX, || self.apply("ack", &request)).await
    }

    pub async fn nack(
        &self,
        receipt: &str,
        error: String,
        delay: Option<Duration>,
    ) -> Result<bool> {
        let request = Nack {
            receipts: vec![receipt.into()],
            delay_seconds: delay.map(|delay| delay.as_secs_f64()),
            error: Some(error),
        };
        retry_temporary(Duration::MAX, || self.apply("nack", &request)).await
    }

    async fn extend(&self, receipts: Vec<String>) -> Result<bool> {
        let request = Extend {
            receipts,
            lease_seconds: Some(self.duration.as_secs_f64()),
        };
        self.apply("extend", &request).await
    }

    async fn apply(&self, action: &str, request: &impl Serialize) -> Result<bool> {
        let path = self.path(action);
        let reply = self.api.post_within::<Applied>(&path, request, TIMEOUT);
        Ok(reply.await?.value.applied > 0)
    }

    fn path(&self, action: &str) -> String {
        format!("targets/{}/{action}", path_segment(&self.target))
    }
}
