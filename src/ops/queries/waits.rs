//! Explains why a pending delivery has not been sent.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::model::{DeliveryState, PULL_KIND};
use crate::ops::error::Result;
use crate::ops::handle::Ops;
use crate::ops::views::{LaneState, Status, TargetStatus};
use crate::store::DeliveryRecord;
use crate::time::Timestamp;

/// The first thing that must change before a delivery can finish.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    ResultUnposted,
    CallStarted,
    CallRunning,
    Omnara,
    Leased,
    TargetRemoved,
    TargetPaused,
    RetryAfter(Timestamp),
    TargetDown,
    EarlierEvent,
    /// It is the next in order, and waits until this time for earlier events that have not arrived.
    Gap(Timestamp),
    Backoff(Timestamp),
    Worker,
    /// Nothing holds it but the deliveries that are ahead of it.
    Queued,
}

impl Ops {
    /// Why each of an event's pending deliveries is waiting, by target.
    pub async fn waits(&self, event: &str, status: &Status) -> Result<BTreeMap<Arc<str>, Wait>> {
        let now = self.clock.timestamp();
        let wait = |delivery: &DeliveryRecord| {
            let target = &delivery.row.id.target;
            Some((
                target.clone(),
                Wait::of(delivery, status.targets.get(&**target), now)?,
            ))
        };
        Ok(self
            .record(event)
            .await?
            .deliveries
            .iter()
            .filter_map(wait)
            .collect())
    }
}

impl Wait {
    /// Returns `None` unless the delivery is pending.
    fn of(
        delivery: &DeliveryRecord,
        target: Option<&TargetStatus>,
        now: Timestamp,
    ) -> Option<Self> {
        let row = &delivery.row;
        let is_pulled = target.is_some_and(|target| target.kind.as_deref() == Some(PULL_KIND));
        Some(match (Self::of_target(target), &row.state) {
            (_, state) if !state.is_pending() => return None,
            (Some(Self::TargetRemoved), _) => Self::TargetRemoved,
            (_, DeliveryState::AwaitingPost) => Self::ResultUnposted,
            (_, DeliveryState::Started(_)) => Self::CallStarted,
            (_, DeliveryState::AwaitingResult { .. }) => Self::CallRunning,
            (_, DeliveryState::Leased(lease)) if lease.until > now => Self::Leased,
            (Some(wait), _) => wait,
            (_, DeliveryState::Blocked) => Self::EarlierEvent,
            (_, &DeliveryState::BackingOff { until }) if until > now => {
                match Some(until) > row.backoff.retry_at {
                    true => Self::Gap(until),
                    false => Self::Backoff(until),
                }
            }
            _ if is_pulled => Self::Worker,
            _ => Self::Queued,
        })
    }

    /// What holds all the deliveries of a target, if anything does.
    pub fn of_target(target: Option<&TargetStatus>) -> Option<Self> {
        let Some(target) = target.filter(|target| target.configured) else {
            return Some(Self::TargetRemoved);
        };
        match target.state {
            LaneState::Paused => Some(Self::TargetPaused),
            LaneState::Holding if target.waits_for_omnara() => Some(Self::Omnara),
            LaneState::Holding => Some(
                target
                    .quiet_until
                    .map_or(Self::TargetDown, |at| Self::RetryAfter(*at)),
            ),
            LaneState::Healthy => None,
        }
    }

    /// A clause that completes "It is waiting, because …".
    pub fn reason(self, target: &str, now: Timestamp) -> String {
        match self {
            Self::ResultUnposted => "Omnara has yet to take the call's result".into(),
            Self::CallStarted => "the tool is running".into(),
            Self::Omnara => "Omnara's API is failing, so the call cannot be confirmed. The overview has its error".into(),
            Self::CallRunning => {
                "the app has accepted the call, and has yet to post its result".into()
            }
            Self::Leased => "a worker holds it, and has yet to answer".into(),
            Self::TargetRemoved => format!("{target} is no longer in the config"),
            Self::TargetPaused => format!("{target} is paused"),
            Self::RetryAfter(at) => {
                format!(
                    "{target} sent Retry-After, and is next tried {}",
                    at.relative_to(now)
                )
            }
            Self::TargetDown => {
                format!("{target} is down. Its backlog is sent as soon as it answers")
            }
            Self::EarlierEvent => {
                "an earlier event must be delivered first, to keep the order".into()
            }
            Self::Gap(at) => format!(
                "earlier events of its agent are missing. It is sent without them {}",
                at.relative_to(now)
            ),
            Self::Backoff(at) => format!(
                "its last attempt failed. The next is due {}",
                at.relative_to(now)
            ),
            Self::Worker => format!("no worker has pulled it from {target} yet"),
            Self::Queued => format!("it is being sent, or {target} has other events to take first"),
        }
    }
}
