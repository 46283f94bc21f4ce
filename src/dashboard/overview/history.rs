//! Samples the store's counters for the overview's charts.
//!
//! The samples are kept only in memory, so the charts start empty after a restart. The counters belong to the
//! store, so they include the work of every replica.

use std::collections::VecDeque;
use std::time::Duration;

use parking_lot::Mutex;

use crate::ops::Ops;
use crate::ops::views::Status;
use crate::time::Uptime;

pub const SAMPLE_INTERVAL: Duration = Duration::from_secs(5);
pub const MAX_AGE: Duration = Duration::from_mins(15);

#[derive(Clone, Copy)]
pub struct Sample {
    pub at: Uptime,
    pub accepted: i64,
    pub delivered: i64,
    pub pending: i64,
}

impl Sample {
    pub fn of(status: &Status, at: Uptime) -> Self {
        Self {
            at,
            accepted: status.sources.values().map(|source| source.accepted).sum(),
            delivered: status
                .targets
                .values()
                .map(|target| target.delivered_total)
                .sum(),
            pending: status.targets.values().map(|target| target.pending).sum(),
        }
    }
}

/// The samples of the last [`MAX_AGE`], oldest first.
#[derive(Default)]
pub struct History(Mutex<VecDeque<Sample>>);

impl History {
    /// Takes a sample every [`SAMPLE_INTERVAL`], for as long as it is polled.
    pub async fn sample(&self, ops: &Ops) {
        loop {
            if let Ok(status) = ops.status().await {
                self.add(Sample::of(&status, ops.clock.uptime()));
            }
            ops.clock.sleep(SAMPLE_INTERVAL).await;
        }
    }

    pub(super) fn add(&self, sample: Sample) {
        let mut samples = self.0.lock();
        samples.retain(|other| sample.at.since(other.at) <= MAX_AGE);
        samples.push_back(sample);
    }

    pub(super) fn samples(&self) -> Vec<Sample> {
        self.0.lock().iter().copied().collect()
    }
}
