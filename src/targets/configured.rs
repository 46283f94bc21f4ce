//! A configured target: its kind's sender, and the checks that every kind makes before it sends.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use sha2::{Digest, Sha256};

use super::forwarding::Forwarding;
use super::pull::PulledRequest;
use super::sender::{BatchLimit, Connection, Sender};
use super::tools::Tools;
use crate::model::{
    Attempt, AttemptResult, Delivery, GiveUp, Outcome, PULL_KIND, SendResult, TOOLS_KIND,
};
use crate::time::{Clock, Timestamp};

const UNVERIFIED: &str = "the event is unverified, and this target does not set accept_unverified";

/// Whether the relay sends a target's deliveries, runs them as tool calls, or lets workers take them.
pub enum Transport {
    Push(Box<dyn Sender>),
    Tools(Arc<dyn Tools>),
    Pull(Forwarding),
}

pub struct Target {
    pub transport: Transport,
    pub accept_unverified: bool,
    pub max_age: Option<Duration>,
}

impl Target {
    pub fn tools(&self) -> Option<&Arc<dyn Tools>> {
        match &self.transport {
            Transport::Tools(tools) => Some(tools),
            _ => None,
        }
    }

    pub fn is_pulled(&self) -> bool {
        matches!(self.transport, Transport::Pull(_))
    }

    pub fn kind(&self) -> &'static str {
        match &self.transport {
            Transport::Push(sender) => sender.kind(),
            Transport::Tools(_) => TOOLS_KIND,
            Transport::Pull(_) => PULL_KIND,
        }
    }

    pub fn origin(&self) -> String {
        match &self.transport {
            Transport::Push(sender) => sender.origin(),
            Transport::Tools(tools) => tools.origin(),
            Transport::Pull(_) => "workers that pull".into(),
        }
    }

    fn address(&self) -> &str {
        match &self.transport {
            Transport::Push(sender) => sender.address(),
            Transport::Tools(tools) => tools.address(),
            Transport::Pull(_) => "",
        }
    }

    pub fn batch_limit(&self) -> BatchLimit {
        match &self.transport {
            Transport::Push(sender) => sender.batch_limit(),
            _ => BatchLimit::ONE,
        }
    }

    pub fn has_same_address(&self, other: &Self) -> bool {
        self.address() == other.address()
    }

    /// Four hex digits, which tell two addresses apart but are too few to reveal a secret in one.
    pub fn address_digest(&self) -> String {
        hex::encode(&Sha256::digest(self.address())[..2])
    }

    pub async fn connect(&self) -> Result<(), String> {
        match &self.transport {
            Transport::Push(sender) => sender.connect().await,
            Transport::Tools(tools) => tools.probe().await,
            Transport::Pull(_) => Ok(()),
        }
    }

    /// Builds what a worker is given. The error says why the delivery can never be sent.
    pub async fn prepare_pull(
        &self,
        delivery: &Delivery,
        now: Timestamp,
    ) -> Result<PulledRequest, (GiveUp, String)> {
        let Transport::Pull(forwarding) = &self.transport else {
            return Err((GiveUp::Permanent, "the target is not a pull target".into()));
        };
        if let Some((cause, error)) = self.refusal(delivery, now) {
            return Err((cause, error.into()));
        }
        let request = PulledRequest::new(forwarding, delivery, now).await;
        request.map_err(|error| (GiveUp::Permanent, error))
    }

    pub async fn send(
        &self,
        mut deliveries: Vec<Delivery>,
        connection: Connection,
        clock: &Clock,
    ) -> SendResult {
        let Transport::Push(sender) = &self.transport else {
            return SendResult {
                unsent: deliveries,
                ..SendResult::default()
            };
        };
        let now = clock.timestamp();
        let mut refused = Vec::new();
        deliveries.retain(|delivery| {
            let Some((cause, error)) = self.refusal(delivery, now) else {
                return true;
            };
            let outcome = Outcome::PermanentFailure(cause);
            refused.push(AttemptResult::new(
                delivery.clone(),
                Attempt::failed(now, error),
                outcome,
            ));
            false
        });
        let mut result = sender.send(deliveries, connection, clock).await;
        result.results.extend(refused);
        result
    }

    /// `accept_unverified` is checked again here, because it may have changed since the event was routed.
    pub fn refusal(&self, delivery: &Delivery, now: Timestamp) -> Option<(GiveUp, &'static str)> {
        if !delivery.stored.event.verified && !self.accept_unverified {
            return Some((GiveUp::Permanent, UNVERIFIED));
        }
        let expired = self
            .max_age
            .is_some_and(|age| now.since(delivery.queued_at()) >= age);
        expired.then_some((
            GiveUp::MaxAge,
            "it was not sent, because it is older than max_age",
        ))
    }

    pub fn preview(&self, delivery: &Delivery) -> Result<Bytes, String> {
        match &self.transport {
            Transport::Push(sender) => sender.preview(delivery),
            Transport::Tools(_) => Ok(delivery.stored.event.body.clone()),
            Transport::Pull(forwarding) => forwarding.preview(&delivery.stored),
        }
    }
}
