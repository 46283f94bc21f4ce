//! Gives up on a target's pending deliveries that are older than its `max_age`, one batch at a time.

use futures_util::FutureExt;

use super::complete::{self, Adjustment};
use super::handle::Outbox;
use super::lanes;
use super::scan::CLOCK_TOLERANCE;
use crate::model::EventId;
use crate::store::backend::Backend;
use crate::store::error::Result;
use crate::store::lease::LaneLease;
use crate::time::Timestamp;

const BATCH: usize = 500;

#[derive(Clone, Copy)]
pub struct Expiry {
    /// A delivery expires if its event was received, and it was last replayed, no later than this.
    pub cutoff: Timestamp,
    /// The deliveries are tool calls, whose agents must be told.
    pub reports_failures: bool,
}

#[derive(Debug, Default, PartialEq)]
pub struct Expired {
    pub count: usize,
    /// The time from which the oldest of the remaining deliveries counts its age.
    pub oldest_left: Option<Timestamp>,
}

pub async fn expire(backend: &Backend, lane: &LaneLease, expiry: Expiry) -> Result<Expired> {
    let now = backend.clock.timestamp();
    let mut expired = Expired::default();
    let mut from = Some(EventId::FIRST);
    while let Some(first) = from {
        let read = backend.read((lane.target.clone(), first), |sql, (target, first)| {
            lanes::pending_with_receipt(sql, target, *first, BATCH).boxed()
        });
        let pending = read.await?;
        from = pending.get(BATCH - 1).map(|(row, _)| row.id.event.next());
        let mut planned = Vec::new();
        for (row, received_at) in pending
            .into_iter()
            .filter(|(row, _)| row.state.awaits_target())
        {
            let mut since = row.replayed_at.unwrap_or(received_at);
            if since > now + CLOCK_TOLERANCE {
                since = now;
                planned.push((row.clone(), Adjustment::RestartAge));
            }
            if since <= expiry.cutoff {
                expired.count += 1;
                let adjustment = Adjustment::Expire {
                    replayed_at: row.replayed_at,
                    reports_failures: expiry.reports_failures,
                };
                planned.push((row, adjustment));
                continue;
            }
            expired.oldest_left = Some(
                expired
                    .oldest_left
                    .map_or(since, |oldest| oldest.min(since)),
            );
            // Later events were received later, unless this one is dated in the future.
            if received_at > expiry.cutoff && received_at <= now {
                from = None;
            }
        }
        if !planned.is_empty() {
            let write = backend.write((lane.lease.clone(), planned), |txn, (lease, planned)| {
                complete::adjust(txn, lease, planned).boxed()
            });
            write.await?;
        }
    }
    Ok(expired)
}

impl Outbox {
    /// Gives up on the lane's pending deliveries that are older than the cutoff.
    pub async fn expire(&self, lane: &LaneLease, expiry: Expiry) -> Result<Expired> {
        expire(&self.backend, lane, expiry).await
    }
}
