//! Loads the events of the deliveries that are about to be sent, within the memory budget.
//!
//! A large event is loaded only once, however many targets are sending it. Such loads take turns, because each needs the event's
//! size several times over for a moment.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use futures_util::FutureExt;

use super::handle::Outbox;
use crate::memory::{self, Account, Charge};
use crate::model::{Attempt, Completion, Delivery, EventId, GiveUp, StoredEvent, Transition};
use crate::payload;
use crate::store::error::{Error, Result};
use crate::store::rules::delivery::DeliveryRow;
use crate::store::sql::{Row, Sql, params};
use crate::store::tables::deliveries::{self, Table};
use crate::store::tables::events::{self, among};
use crate::time::Timestamp;

const LARGE: usize = 256 << 10;

/// The target for which deliveries are loaded.
#[derive(Clone, Default)]
pub struct Holder {
    pub account: Account,
    /// Its requests are made from the decoded body.
    pub makes_copies: bool,
}

#[derive(Default)]
pub struct Loaded {
    pub deliveries: Vec<Delivery>,
    /// For each delivery whose event is damaged, the result that makes it dead, so that it does not block those after it.
    pub unreadable: Vec<Completion>,
    /// How many of the chosen deliveries have been dealt with. There was no memory for the next.
    pub count: usize,
}

/// A delivery that is about to be sent, without its event.
#[derive(Clone, Debug)]
pub struct Chosen {
    pub(super) row: DeliveryRow,
    /// A later event of the same agent has already been delivered.
    pub(super) late: bool,
}

/// Reads those of the deliveries that are pending, in the order given.
pub async fn read_chosen(sql: &mut Sql, target: &str, events: &[EventId]) -> Result<Vec<Chosen>> {
    if events.is_empty() {
        return Ok(Vec::new());
    }
    let statement = format!(
        "SELECT {}, (SELECT passed FROM order_heads h WHERE h.order_key = queue.order_key AND h.target = $1)
         FROM queue WHERE event {} AND target = $1",
        Table::Queue.columns(),
        among(events)
    );
    let read = |row: &mut Row| {
        let delivery = deliveries::read(row)?;
        let late = row.take::<Option<i64>>()? > delivery.sequence;
        Ok((
            delivery.id.event,
            Chosen {
                row: delivery,
                late,
            },
        ))
    };
    let rows = sql.all(&statement, &params![target], read).await?;
    let mut rows: HashMap<_, _> = rows.into_iter().collect();
    Ok(events
        .iter()
        .filter_map(|event| rows.remove(event))
        .collect())
}

impl Chosen {
    fn with_event(&self, stored: Arc<StoredEvent>, charge: Arc<Charge>) -> Delivery {
        let row = &self.row;
        Delivery {
            stored,
            generation: row.generation,
            attempts: row.attempts,
            backoff: row.backoff,
            new_id: row.new_id.clone(),
            order_rule: row.order_rule,
            order_key: row.order_key,
            late: self.late,
            replayed_at: row.replayed_at,
            expires_at: row.expires_at,
            traceparent: None,
            charge: Some(charge),
        }
    }

    fn unreadable(&self, cause: &Error, now: Timestamp) -> Completion {
        let row = &self.row;
        Completion {
            event: row.id.event,
            received_at: None,
            labels: None,
            generation: row.generation,
            order_key: row.order_key,
            attempt_number: row.attempts + 1,
            attempt: Attempt::failed(now, &cause.to_string()),
            transition: Transition::Dead(GiveUp::Permanent),
            completed_at: now,
        }
    }
}

/// Returns a result for each id, so that one damaged event does not fail the others.
async fn read_events(sql: &mut Sql, ids: &[EventId]) -> Result<Vec<Result<StoredEvent>>> {
    let missing = || Error::unexpected("delivery with no event");
    match events::stored(sql, ids).await {
        Err(Error::Damaged(_)) => {}
        all => {
            return all.map(|mut all| {
                ids.iter()
                    .map(|id| all.remove(id).ok_or_else(missing))
                    .collect()
            });
        }
    }
    let mut each = Vec::new();
    for id in ids {
        each.push(match events::stored(sql, &[*id]).await {
            Err(cause @ Error::Damaged(_)) => Err(cause),
            one => one?.remove(id).ok_or_else(missing),
        });
    }
    Ok(each)
}

type Charged = (Result<Arc<StoredEvent>>, Arc<Charge>);

impl Outbox {
    pub async fn load_chosen(&self, chosen: &[Chosen], holder: &Holder) -> Result<Loaded> {
        let mut loaded = Loaded::default();
        for run in chosen.chunk_by(|one, next| one.row.size.max(next.row.size) < LARGE) {
            let events = match run {
                [only] if only.row.size >= LARGE => self
                    .load_large(&only.row, holder)
                    .await?
                    .into_iter()
                    .collect(),
                _ => self.load_small(run, holder).await?,
            };
            let end = loaded.count + run.len();
            for (chosen, (stored, charge)) in run.iter().zip(events) {
                match stored {
                    Err(cause) => loaded
                        .unreadable
                        .push(chosen.unreadable(&cause, self.backend.clock.timestamp())),
                    // It has been erased since it was chosen.
                    Ok(stored) if stored.event.body.is_empty() && chosen.row.size > 0 => {}
                    Ok(stored) => match self.charge_decoded(&stored, charge, holder).await? {
                        Some(charge) => loaded.deliveries.push(chosen.with_event(stored, charge)),
                        None => break,
                    },
                }
                loaded.count += 1;
            }
            if loaded.count < end {
                break;
            }
        }
        Ok(loaded)
    }

    async fn load_small(&self, run: &[Chosen], holder: &Holder) -> Result<Vec<Charged>> {
        let charge = |Chosen { row, .. }: &Chosen| {
            Some((
                row.id.event,
                holder
                    .account
                    .try_charge(row.size + memory::beside_body(row.size, holder.makes_copies))?,
            ))
        };
        let (ids, charges): (Vec<_>, Vec<_>) = run.iter().map_while(charge).unzip();
        let events = self
            .backend
            .read(ids, |sql, ids| read_events(sql, ids).boxed())
            .await?;
        Ok(events
            .into_iter()
            .map(|stored| stored.map(Arc::new))
            .zip(charges)
            .collect())
    }

    async fn load_large(&self, row: &DeliveryRow, holder: &Holder) -> Result<Option<Charged>> {
        let (id, beside) = (
            row.id.event,
            memory::beside_body(row.size, holder.makes_copies),
        );
        let mut in_memory = self.large_events.lock().await;
        in_memory.retain(|_, stored| stored.strong_count() > 0);
        if let Some(stored) = in_memory.get(&id).and_then(Weak::upgrade) {
            // A standby that is promoted while it lags reuses ids.
            let times = self
                .backend
                .read([id], |sql, ids| events::times_of_receipt(sql, ids).boxed())
                .await?;
            if times.get(&id) == Some(&stored.received_at) {
                return Ok(holder
                    .account
                    .try_charge(beside)
                    .map(|charge| (Ok(stored), charge)));
            }
        }
        let Some(reserved) = holder.account.try_charge(row.size + beside) else {
            return Ok(None);
        };
        let read = self
            .backend
            .read([id], |sql, ids| read_events(sql, ids).boxed())
            .await?;
        // The body is counted for as long as any target has it, and the rest for as long as this one does.
        let charge = holder
            .account
            .charge(reserved.bytes().saturating_sub(row.size))
            .into();
        let share = |mut stored: StoredEvent| {
            let event = Arc::make_mut(&mut stored.event);
            event.body = holder.account.track(std::mem::take(&mut event.body));
            let stored = Arc::new(stored);
            in_memory.insert(id, Arc::downgrade(&stored));
            stored
        };
        Ok(read
            .into_iter()
            .next()
            .map(|stored| (stored.map(share), charge)))
    }

    /// The size of a body that its sender compressed is known only now. Returns `None` if it does not fit.
    async fn charge_decoded(
        &self,
        stored: &Arc<StoredEvent>,
        charge: Arc<Charge>,
        holder: &Holder,
    ) -> Result<Option<Arc<Charge>>> {
        if !holder.makes_copies
            || !payload::is_compressed(stored.event.encoded_body().content_encoding)
        {
            return Ok(Some(charge));
        }
        let (_turn, event) = (self.large_events.lock().await, stored.event.clone());
        let measure = move || {
            payload::decompress(&event.body, event.encoded_body().content_encoding)
                .map_or(0, |decoded| decoded.len())
        };
        let decoded = self.backend.compute(measure).await?;
        let before = charge.bytes();
        drop(charge);
        Ok(holder
            .account
            .try_charge(before + memory::beside_body(decoded, true)))
    }
}
