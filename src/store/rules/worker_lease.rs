//! The transitions of a delivery that a worker of a pull target leases.
//!
//! A leased delivery is due when its lease ends, so no fetch returns it before then.

use std::time::Duration;

use super::delivery::DeliveryRow;
use crate::model::{LeaseAction, LeaseCandidate, Receipt, WorkerLease};
use crate::time::Timestamp;

impl DeliveryRow {
    /// Leases the delivery, if it is still due and has not changed since it was read as `read`.
    pub fn take_lease(
        &mut self,
        read: &LeaseCandidate,
        duration: Duration,
        now: Timestamp,
    ) -> Option<Receipt> {
        let is_free = self.lease.is_none() && self.due_at.is_some_and(|at| at <= now);
        let is_unchanged = self.attempts == read.attempts
            && self.generation == read.generation
            && self.order_key == read.order_key;
        if !(is_free && is_unchanged) {
            return None;
        }
        self.lease = Some(WorkerLease {
            taken_at: now,
            until: now,
        });
        self.extend_lease(duration, now);
        self.receipt()
    }

    fn receipt(&self) -> Option<Receipt> {
        self.lease.map(|lease| Receipt {
            event: self.id.event,
            attempt: self.attempts + 1,
            taken_at: lease.taken_at,
        })
    }

    /// A lease is over when its time has passed, whether or not that has been recorded yet.
    pub fn takes_lease_action(
        &self,
        receipt: &Receipt,
        action: &LeaseAction,
        now: Timestamp,
    ) -> bool {
        let has_expired = self.lease.is_some_and(|lease| lease.until <= now);
        self.receipt() == Some(*receipt) && has_expired == matches!(action, LeaseAction::Expire)
    }

    pub fn extend_lease(&mut self, duration: Duration, now: Timestamp) {
        if let Some(lease) = &mut self.lease {
            lease.until = now + duration;
            self.scheduled_at = Some(now);
            self.apply_backoff();
        }
    }
}
