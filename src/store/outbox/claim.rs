//! Leases the deliveries that are due to a worker of a pull target, in one transaction.
//!
//! Any replica can claim, so a claim does not need the lane's lease. Claims for one target take turns. `SKIP LOCKED`
//! cannot be used in place of that, because a delivery's order queue must be locked before the delivery is.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::{mpsc, watch};

use super::cursor::{Cursor, Position};
use super::due::{self, Due, Limit};
use super::handle::Outbox;
use super::lanes;
use super::load::{self, Chosen};
use super::query::DueQuery;
use crate::model::{EventId, OrderRule, Receipt};
use crate::store::error::Result;
use crate::store::rules::delivery::DeliveryId;
use crate::store::transaction::{Barrier, Change, Txn};
use crate::time::Timestamp;

pub struct ClaimRequest {
    pub target: Arc<str>,
    pub order_rule: Option<OrderRule>,
    pub limit: Limit,
    pub duration: Duration,
    /// Gets the deliveries before their leases are written, so that their events can be loaded during the commit. A
    /// transaction may be tried again, so only the last list counts.
    pub chosen: mpsc::UnboundedSender<Vec<Chosen>>,
}

#[derive(Debug, PartialEq)]
pub enum Claim {
    /// The receipts are in the order in which the deliveries should be sent.
    Leased(Vec<Receipt>),
    NothingDue {
        next_due: Option<Timestamp>,
    },
    /// Leases have expired. Their ends must be recorded first, which makes their deliveries due.
    LeasesExpired,
    /// These due deliveries were stored under another order rule, by requests that began before a reload.
    Misordered {
        from: EventId,
        through: EventId,
    },
}

async fn claim(
    txn: &mut Txn<'_>,
    request: &ClaimRequest,
    cursor: &Cursor,
) -> Result<(Claim, Position)> {
    let target = &request.target;
    txn.db.lock_claims(target)?;
    let lane = lanes::one(txn.sql(), target).await?;
    if lane.control.paused || !lane.state.is_ordered_by(request.order_rule) {
        return Ok((Claim::NothingDue { next_due: None }, Position::default()));
    }
    let query = DueQuery {
        target,
        count: request.limit.count,
        in_lane: &HashSet::new(),
        is_postgres: cursor.is_postgres,
        last_keys: &cursor.last_keys,
        expects_urgent: false,
        ordered_lease: request.order_rule.and(Some(request.duration)),
        now: txn.now,
    };
    let mut due = due::due(txn.sql(), query, cursor.backlog.clone()).await?;
    Ok((lease(txn, request, &mut due).await?, due.position))
}

async fn lease(txn: &mut Txn<'_>, request: &ClaimRequest, due: &mut Due) -> Result<Claim> {
    let (target, now) = (&request.target, txn.now);
    if due.has_expired_leases {
        return Ok(Claim::LeasesExpired);
    }
    let events = due.first_within(request.limit);
    if events.is_empty() {
        return Ok(Claim::NothingDue {
            next_due: due.next_due,
        });
    }
    let ids: BTreeSet<_> = events
        .iter()
        .map(|&event| DeliveryId {
            event,
            target: target.clone(),
        })
        .collect();
    let locked = match request.order_rule {
        Some(_) => txn.lock_with_queues(&ids).await?,
        None => txn.db.lock_deliveries(&ids).await?,
    };
    let rows = locked.iter().map(|locked| &locked.row);
    let misordered = rows
        .filter(|row| row.state.is_pending() && row.order_rule != request.order_rule)
        .map(|row| row.id.event);
    if let Some((from, through)) = misordered.clone().min().zip(misordered.max()) {
        txn.advance_queues(Barrier::Keep).await?;
        return Ok(Claim::Misordered { from, through });
    }
    let mut rows: BTreeMap<_, _> = locked
        .into_iter()
        .map(|locked| (locked.row.id.event, locked.row))
        .collect();
    let rows = events.iter().filter_map(|event| rows.remove(event));
    let mut changes: Vec<_> = rows
        .filter(|row| row.state.is_due(now))
        .map(Change::new)
        .collect();
    due.position
        .after(changes.iter().map(|change| &change.before));
    let chosen = match request.order_rule {
        Some(_) => {
            let events: Vec<_> = changes
                .iter()
                .map(|change| change.before.id.event)
                .collect();
            load::read_chosen(txn.sql(), target, &events).await?
        }
        None => changes
            .iter()
            .map(|change| Chosen {
                row: change.before.clone(),
                late: false,
            })
            .collect(),
    };
    let _ = request.chosen.send(chosen);
    let lease = |change: &mut Change| change.after.take_lease(request.duration, now);
    let receipts = changes.iter_mut().filter_map(lease).collect();
    txn.update_deliveries(changes)?;
    txn.advance_queues(Barrier::Keep).await?;
    Ok(Claim::Leased(receipts))
}

impl Outbox {
    pub async fn claim(&self, request: ClaimRequest) -> Result<Claim> {
        let target = request.target.clone();
        let write = self
            .backend
            .write((request, self.cursor(&target)), |txn, (request, cursor)| {
                claim(txn, request, cursor).boxed()
            });
        let (claim, position) = write.await?;
        self.move_cursor(target, position);
        Ok(claim)
    }

    /// Changes whenever a delivery of this target may have become due, on any replica.
    pub fn watch_due(&self, target: Arc<str>) -> watch::Receiver<()> {
        self.backend.notifier.watch(target)
    }
}
