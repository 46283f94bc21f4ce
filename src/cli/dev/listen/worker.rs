//! Consumes a pull target: forwards each delivery to the app as the relay signed it, and then acks or nacks it.
//!
//! Every lease counts as an attempt, so nothing is pulled while the app refuses connections. An outage of the app
//! therefore uses up no attempts, except those of deliveries that were pulled as it began.

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use http::{HeaderValue, Request};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;

use super::app::{App, Outcome};
use super::leases::Leases;
use super::report::{Report, Subject};
use crate::cli::output::sanitize;
use crate::dispatch::LONGEST_RETRY_AFTER;
use crate::model::{Event, KeptRequest};
use crate::ops::views::PulledDelivery;
use crate::targets::Forwarding;

const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(15);

pub struct Worker {
    pub leases: Leases,
    pub app: App,
    pub concurrency: usize,
}

impl Worker {
    /// Runs until SIGINT or SIGTERM, and then finishes the deliveries in flight.
    pub async fn run(self) -> Result<()> {
        self.leases.check().await?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        let mut stop =
            async || tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} };
        writeln!(
            std::io::stderr(),
            "Ready: delivering the target {} from {} to {}. Press Ctrl-C to stop.",
            sanitize(&self.leases.target),
            self.leases.api.endpoint(),
            self.app.endpoint()
        )?;
        let mut in_flight = JoinSet::new();
        tokio::select! {
            failed = Arc::new(self).pull_forever(&mut in_flight) => return failed,
            () = stop() => {}
        }
        writeln!(std::io::stderr(), "Stopping.")?;
        let finish = async {
            while let Some(delivered) = in_flight.join_next().await {
                delivered??;
            }
            anyhow::Ok(())
        };
        tokio::select! {
            biased;
            finished = finish => return finished,
            () = stop() => {}
            () = tokio::time::sleep(SHUTDOWN_TIMEOUT) => {}
        }
        bail!("stopped with deliveries in flight: they are due again when their leases end")
    }

    async fn pull_forever(self: Arc<Self>, in_flight: &mut JoinSet<Result<()>>) -> Result<()> {
        loop {
            if in_flight.len() >= self.concurrency {
                in_flight.join_next().await.transpose()?.transpose()?;
            }
            while let Some(delivered) = in_flight.try_join_next() {
                delivered??;
            }
            self.app.wait_until_up().await;
            for delivery in self.leases.pull(self.concurrency - in_flight.len()).await? {
                in_flight.spawn(self.clone().deliver(delivery));
            }
        }
    }

    async fn deliver(self: Arc<Self>, delivery: PulledDelivery) -> Result<()> {
        let receipt = &delivery.receipt;
        let outcome = match self.request(&delivery) {
            Ok(request) => tokio::select! {
                outcome = self.app.attempt(request) => outcome,
                never = self.leases.keep(receipt) => never,
            },
            Err(cause) => Outcome::not_sent(cause),
        };
        let was_leased = match &outcome.response {
            Ok(response) if response.status.is_success() => self.leases.ack(receipt).await?,
            Ok(response) => {
                let error = format!("the app answered {}: {}", response.status, response.text);
                let delay = response
                    .retry_after
                    .map(|delay| delay.min(LONGEST_RETRY_AFTER));
                self.leases.nack(receipt, error, delay).await?
            }
            Err(cause) => self.leases.nack(receipt, cause.to_string(), None).await?,
        };
        let report = Report {
            event_id: &delivery.event_id,
            source: delivery
                .headers
                .get("hookhold-source")
                .map_or("", String::as_str),
            subject: Subject::Attempt(delivery.attempt),
            outcome: &outcome,
        };
        report.print(self.leases.api.json)?;
        if !was_leased {
            let id = sanitize(&delivery.event_id);
            writeln!(
                std::io::stderr(),
                "warning: the lease of {id} had ended, so it may be delivered again"
            )?;
        }
        Ok(())
    }

    fn request(&self, delivery: &PulledDelivery) -> Result<Request<Bytes>> {
        let mut kept = KeptRequest::default();
        delivery
            .query
            .iter()
            .for_each(|query| kept.set_query(query));
        let event = Event {
            headers: kept.finish(),
            ..Event::default()
        };
        let forwarding = Forwarding {
            forward_query: Some(true),
            ..Forwarding::default()
        };
        let mut request =
            Request::post(forwarding.uri(self.app.endpoint().path_and_query(), &event));
        for (name, value) in &delivery.headers {
            request = request.header(name, HeaderValue::from_bytes(value.as_bytes())?);
        }
        Ok(request.body(STANDARD.decode(&delivery.body_base64)?.into())?)
    }
}
