//! How a delivery is stored: as a row of `queue` while it is pending, and as a row of `outcomes` once it has finished.
//!
//! Each column is declared once, below, and every statement that reads or writes whole rows is made from that list.
//! Fields that are rarely set and not indexed share the column [`details`](super::details).

use std::borrow::Cow;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use super::details::Details;
use crate::model::{
    AgentId, Attempt, DeliveryState, EventId, OrderKey, OrderRule, RetryState, Run, WorkerLease,
};
use crate::store::cipher::Keyring;
use crate::store::codec;
use crate::store::error::{Error, Result};
use crate::store::rules::delivery::{DeliveryId, DeliveryRow};
use crate::store::sql::{Column, Named, Param, Row, Value, params};
use crate::time::{Timestamp, millis};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Table {
    Queue,
    Outcomes,
}

/// Selects the pending deliveries of the target `$1`, for a statement that reads them in order of event. The condition on
/// `size` is always true. It is the condition of `queue_by_target`, which PostgreSQL therefore uses for no other statement.
pub const PENDING: &str = "FROM queue WHERE target = $1 AND size >= 0";

const QUEUE: &[Table] = &[Table::Queue];
const OUTCOMES: &[Table] = &[Table::Outcomes];
const BOTH: &[Table] = &Table::ALL;

macro_rules! columns {
    ($($name:ident: $type:ty, in $tables:ident;)*) => {
        /// The values of one row, in the order of [`COLUMNS`].
        struct Columns<'a> { $($name: $type,)* }

        const COLUMNS: &[(&str, &[Table])] = &[$((stringify!($name), $tables),)*];

        impl<'a> Columns<'a> {
            fn read(row: &mut Row<'a>) -> Result<Self> {
                Ok(Self { $($name: row.take()?,)* })
            }

            fn named(self) -> [Named<'a>; COLUMNS.len()] {
                [$((stringify!($name), self.$name.value()),)*]
            }
        }
    };
}

columns! {
    event: EventId, in BOTH;
    target: &'a str, in BOTH;
    state: &'a str, in BOTH;
    size: usize, in BOTH;
    attempts: Option<i64>, in BOTH;
    expires_at: Option<Timestamp>, in BOTH;
    details: Option<&'a str>, in BOTH;
    fair_key: Option<&'a str>, in QUEUE;
    due_at: Option<Timestamp>, in QUEUE;
    delayed_at: Option<Timestamp>, in QUEUE;
    order_key: Option<i64>, in QUEUE;
    sequence: Option<i64>, in QUEUE;
    finished_at: Option<Timestamp>, in OUTCOMES;
    first_at: Option<Timestamp>, in OUTCOMES;
    first_duration_ms: Option<Duration>, in OUTCOMES;
    first_status: Option<u16>, in OUTCOMES;
    first_answer: Option<&'a str>, in OUTCOMES;
}

impl Table {
    pub const ALL: [Self; 2] = [Self::Queue, Self::Outcomes];

    pub fn of(row: &DeliveryRow) -> Self {
        if row.state.is_pending() {
            Self::Queue
        } else {
            Self::Outcomes
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Queue => "queue",
            Self::Outcomes => "outcomes",
        }
    }

    /// The name to select from, for a statement that looks for an event's rows without naming their targets.
    pub fn by_event(self) -> &'static str {
        match self {
            Self::Queue => "queue_by_event",
            Self::Outcomes => "outcomes",
        }
    }

    /// The list to select for [`read`]. It has NULL for each column of the other table.
    pub fn columns(self) -> &'static str {
        static LISTS: LazyLock<[String; 2]> = LazyLock::new(|| {
            Table::ALL.map(|table| {
                let names = COLUMNS.iter().map(|(name, tables)| {
                    if tables.contains(&table) {
                        *name
                    } else {
                        "NULL"
                    }
                });
                names.collect::<Vec<_>>().join(", ")
            })
        });
        &LISTS[self as usize]
    }

    /// The clause that makes an insert replace the whole of a row that exists.
    pub fn replace(self) -> &'static str {
        static CLAUSES: LazyLock<[String; 2]> = LazyLock::new(|| {
            Table::ALL.map(|table| {
                let own = COLUMNS.iter().filter(|(name, tables)| {
                    tables.contains(&table) && !["event", "target"].contains(name)
                });
                let changes: Vec<_> = own
                    .map(|(name, _)| format!("{name} = excluded.{name}"))
                    .collect();
                format!(
                    "ON CONFLICT (event, target) DO UPDATE SET {}",
                    changes.join(", ")
                )
            })
        });
        &CLAUSES[self as usize]
    }
}

/// The stored values `gap_wait_ms` and `order_expression`.
pub fn encode_order_rule(rule: Option<OrderRule>) -> (Option<i64>, Option<u32>) {
    match rule {
        Some(OrderRule::Agent { gap_wait }) => (Some(millis(gap_wait)), None),
        Some(OrderRule::Expression { fingerprint }) => (None, Some(fingerprint)),
        None => (None, None),
    }
}

pub fn decode_order_rule(gap_wait_ms: Option<i64>, fingerprint: Option<u32>) -> Option<OrderRule> {
    let by_agent = gap_wait_ms.map(|millis| OrderRule::Agent {
        gap_wait: Duration::from_millis(millis.unsigned_abs()),
    });
    by_agent.or(fingerprint.map(|fingerprint| OrderRule::Expression { fingerprint }))
}

/// A delivery that is about to be written. It owns the JSON and the encrypted answer that [`Self::values`] borrows.
pub struct EncodedDelivery<'a> {
    row: &'a DeliveryRow,
    details: Option<String>,
    first_answer: Option<Cow<'a, str>>,
}

impl<'a> EncodedDelivery<'a> {
    pub fn new(row: &'a DeliveryRow, keyring: &Keyring) -> Result<Self> {
        let first_attempt = row.state.first_attempt();
        let answer = first_attempt.and_then(|attempt| attempt.answer.as_deref());
        let encrypt = |answer| {
            codec::OUTCOMES
                .row(keyring, &id_values(&row.id))
                .encrypt_text("first_answer", answer)
        };
        Ok(Self {
            row,
            details: details_of(row).to_json()?,
            first_answer: answer.map(encrypt).transpose()?,
        })
    }

    pub fn values(&self) -> [Named<'_>; COLUMNS.len()] {
        let (row, state) = (self.row, &self.row.state);
        let first = state.first_attempt();
        let columns = Columns {
            event: row.id.event,
            target: &row.id.target,
            state: state_name(row),
            size: row.size,
            attempts: (row.attempts != 0).then_some(row.attempts),
            expires_at: row.expires_at,
            details: self.details.as_deref(),
            // Calls that have run are read oldest first, so they all have one key.
            fair_key: state.is_pending().then_some(match state {
                DeliveryState::AwaitingResult { .. } | DeliveryState::AwaitingPost => "",
                _ => &row.fair_key,
            }),
            due_at: match state {
                DeliveryState::AwaitingPost => row.backoff.retry_at,
                DeliveryState::Leased(lease) => Some(lease.until),
                _ => state.next_attempt_at(),
            },
            delayed_at: row.backoff.delayed_at,
            order_key: row.order_key.and_then(|key| i64::read(key.value())),
            sequence: row.sequence,
            finished_at: state.finished_at().or(state.died_at()),
            first_at: first.map(|attempt| attempt.at),
            first_duration_ms: first.map(|attempt| attempt.duration),
            first_status: first.and_then(|attempt| attempt.status),
            first_answer: self.first_answer.as_deref(),
        };
        columns.named()
    }
}

fn state_name(row: &DeliveryRow) -> &'static str {
    match row.state {
        DeliveryState::Blocked => "blocked",
        // Urgent deliveries are fetched first, so they have a part of the index to themselves.
        DeliveryState::Ready if row.urgent => "urgent",
        DeliveryState::Ready => "ready",
        DeliveryState::BackingOff { .. } => "backing_off",
        DeliveryState::Leased(_) => "leased",
        DeliveryState::Started(_) => "started",
        DeliveryState::AwaitingResult { .. } => "awaiting_result",
        DeliveryState::AwaitingPost => "awaiting_post",
        DeliveryState::Delivered { .. } => "delivered",
        DeliveryState::Dead { .. } => "dead",
        DeliveryState::Canceled { .. } => "canceled",
    }
}

fn details_of(row: &DeliveryRow) -> Details {
    // No field is left out of this pattern, so a new one does not compile until it is stored. The fields that are
    // ignored here have columns of their own.
    let &DeliveryRow {
        id: _,
        ref state,
        size: _,
        urgent,
        routing,
        generation,
        attempts: _,
        ref new_id,
        stage,
        gave_up,
        runs,
        is_closed,
        replayed_at,
        expires_at: _,
        backoff:
            RetryState {
                failures,
                failing_since,
                retry_at,
                not_before,
                delayed_at: _,
                early_retry,
                was_unavailable,
            },
        scheduled_at,
        order_rule,
        order_key: _,
        sequence: _,
        fair_key: _,
    } = row;
    let (gap_wait_ms, order_expression) = encode_order_rule(order_rule);
    Details {
        urgent,
        routing,
        generation,
        new_id: new_id.clone(),
        replayed_at,
        scheduled_at,
        failures,
        failing_since,
        retry_at,
        not_before,
        early_retry,
        was_unavailable,
        gave_up,
        gap_wait_ms,
        order_expression,
        leased_at: state.lease().map(|lease| lease.taken_at),
        leased_until: state.lease().map(|lease| lease.until),
        stage,
        runs,
        is_closed,
        run_id: state.run().map(|run| run.id),
        is_last_run: state.run().is_some_and(|run| run.is_last),
        heard_at: match *state {
            DeliveryState::Started(Run { heard_at, .. })
            | DeliveryState::AwaitingResult { heard_at } => Some(heard_at),
            _ => None,
        },
    }
}

impl Columns<'_> {
    fn state(&self, details: &Details, answer: Option<String>) -> Option<DeliveryState> {
        let lease = details
            .leased_at
            .zip(details.leased_until)
            .map(|(taken_at, until)| WorkerLease { taken_at, until });
        let first_attempt = self.first_at.map(|at| Attempt {
            at,
            duration: self.first_duration_ms.unwrap_or_default(),
            status: self.first_status,
            answer,
            ..Attempt::default()
        });
        Some(match self.state {
            "blocked" => DeliveryState::Blocked,
            "urgent" | "ready" => DeliveryState::Ready,
            "backing_off" => DeliveryState::BackingOff {
                until: self.due_at?,
            },
            "leased" => DeliveryState::Leased(lease?),
            "started" => DeliveryState::Started(Run {
                id: details.run_id?,
                is_last: details.is_last_run,
                heard_at: details.heard_at?,
            }),
            "awaiting_result" => DeliveryState::AwaitingResult {
                heard_at: details.heard_at?,
            },
            "awaiting_post" => DeliveryState::AwaitingPost,
            "delivered" => DeliveryState::Delivered {
                at: self.finished_at?,
                first_attempt,
            },
            "dead" => DeliveryState::Dead {
                at: self.finished_at?,
                lease,
            },
            "canceled" => DeliveryState::Canceled {
                at: self.finished_at?,
                lease,
            },
            _ => return None,
        })
    }
}

/// Reads [`Table::columns`].
pub fn read(row: &mut Row) -> Result<DeliveryRow> {
    let columns = Columns::read(row)?;
    let details = Details::read(columns.details.value())
        .ok_or_else(|| Error::unexpected("detail of a delivery"))?;
    let decrypt = |stored| {
        codec::OUTCOMES
            .row(row.keyring, &params![columns.event, columns.target])
            .decrypt_text("first_answer", stored)
    };
    let first_answer = columns.first_answer.map(decrypt).transpose()?;
    Ok(DeliveryRow {
        id: DeliveryId {
            event: columns.event,
            target: Arc::from(columns.target),
        },
        state: columns
            .state(&details, first_answer)
            .ok_or_else(|| Error::unexpected("state of a delivery"))?,
        size: columns.size,
        urgent: details.urgent,
        routing: details.routing,
        generation: details.generation,
        attempts: columns.attempts.unwrap_or_default(),
        new_id: details.new_id,
        stage: details.stage,
        gave_up: details.gave_up,
        runs: details.runs,
        is_closed: details.is_closed,
        replayed_at: details.replayed_at,
        expires_at: columns.expires_at,
        backoff: RetryState {
            failures: details.failures,
            failing_since: details.failing_since,
            retry_at: details.retry_at,
            not_before: details.not_before,
            delayed_at: columns.delayed_at,
            early_retry: details.early_retry,
            was_unavailable: details.was_unavailable,
        },
        scheduled_at: details.scheduled_at,
        order_rule: decode_order_rule(details.gap_wait_ms, details.order_expression),
        order_key: columns.order_key.map(|number| match details.gap_wait_ms {
            Some(_) => OrderKey::Agent(AgentId(number)),
            None => OrderKey::Value(number),
        }),
        sequence: columns.sequence,
        fair_key: columns.fair_key.map(Arc::from).unwrap_or_default(),
    })
}

pub fn id_values(id: &DeliveryId) -> [Value<'_>; 2] {
    [id.event.value(), id.target.as_ref().value()]
}
