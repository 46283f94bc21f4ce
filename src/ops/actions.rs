//! The operations that change a relay: pause, resume, replay, cancel, drain and backfill.

use std::sync::Arc;
use std::time::Duration;

use super::error::{Error, Result};
use super::handle::Ops;
use super::paging::parse_cursor;
use super::requests::{Backfill, Drain, Selection, parse_time};
use super::status;
use super::views::{Backfilled, Drained, Matched, Paused};
use crate::backfill;
use crate::model::EventId;
use crate::store::{Action, ActionRequest};

const DRAIN_POLL_INTERVAL: Duration = Duration::from_millis(100);

impl Ops {
    pub async fn set_paused(&self, target: &str, paused: bool) -> Result<Paused> {
        self.check_target(target)?;
        self.store.set_paused(target.into(), paused).await?;
        tracing::info!(
            target,
            "{} by the operator",
            if paused { "paused" } else { "resumed" }
        );
        Ok(Paused {
            target: target.into(),
            paused,
        })
    }

    fn check_target(&self, name: &str) -> Result<()> {
        let settings = self.settings.load();
        let names = Vec::from_iter(settings.targets.iter().map(|target| &*target.name));
        let unknown = || {
            Error::not_found(format!(
                "there is no target {name:?}; the config has: {}",
                names.join(", ")
            ))
        };
        names.contains(&name).then_some(()).ok_or_else(unknown)
    }

    pub async fn replay(&self, selection: &Selection) -> Result<Matched> {
        // A target that is not in the config has no lane, so deliveries replayed to it would never be sent.
        if let Some(target) = selection.to.as_ref().or(selection.target.as_ref()) {
            self.check_target(target)?;
        }
        let action = Action::Replay {
            new_id: selection.new_id,
            to: selection.to.clone(),
        };
        self.apply("replayed", action, selection).await
    }

    pub async fn cancel(&self, selection: &Selection) -> Result<Matched> {
        if selection.new_id || selection.to.is_some() {
            return Err(Error::invalid(
                "`new_id` and `to` apply only to replay. To cancel the deliveries to one target, use `target`",
            ));
        }
        self.apply("canceled", Action::Cancel, selection).await
    }

    /// Undoes a cancel. `dead` says whether the deliveries were dead, and not pending, when they were canceled.
    pub async fn restore(&self, selection: &Selection, dead: bool) -> Result<Matched> {
        self.apply("restored", Action::Restore { dead }, selection)
            .await
    }

    async fn apply(
        &self,
        verb: &'static str,
        action: Action,
        selection: &Selection,
    ) -> Result<Matched> {
        let dry_run = selection.dry_run;
        let [first, last] = parse_cursor(&selection.cursor)?
            .map_or([EventId::FIRST, EventId::LAST], |ids| ids.map(EventId));
        let request = Arc::new(ActionRequest {
            action,
            filter: selection.checked_filter(self.clock.timestamp())?,
            router: self.ingest.settings().router.clone(),
            within: first..=last,
            limit: selection.limit.unwrap_or(usize::MAX),
            dry_run,
            more_follows: selection.more_follows,
            died_by: selection.died_by,
        });
        if request.limit == 0 {
            return Err(Error::invalid("limit must be at least 1"));
        }
        let store = self.store.clone();
        // The action runs in its own task, so that it still finishes if the client disconnects.
        let task = tokio::spawn(async move {
            let mut applied = store.apply_action(request.clone()).await?;
            store.settle_cancel(&request, &mut applied).await?;
            Ok(applied)
        });
        let applied = task.await.unwrap_or(Err(crate::store::Error::Stopped))?;
        if !dry_run && applied.events > 0 {
            tracing::info!(events = applied.events, "{verb} by the operator");
        }
        let [span, next_cursor] = [applied.span, applied.rest]
            .map(|range| range.map(|it| format!("{}.{}", it.start(), it.end())));
        Ok(Matched {
            matched: applied.events,
            deliveries: applied.deliveries,
            filtered_out: applied.filtered_out,
            span,
            next_cursor,
            coverage: applied.coverage,
        })
    }

    pub async fn drain(&self, request: &Drain) -> Result<Drained> {
        let timeout = Duration::try_from_secs_f64(request.timeout_seconds.unwrap_or(30.0));
        let timeout = timeout.map_err(|_| Error::invalid("timeout_seconds must be 0 or more"))?;
        let started = std::time::Instant::now();
        if request.stop_ingest {
            self.ingest.close().await;
        }
        loop {
            let pending = self
                .store
                .overview()
                .await?
                .targets
                .values()
                .map(|target| target.pending)
                .sum();
            if pending == 0 || started.elapsed() >= timeout {
                return Ok(Drained {
                    drained: pending == 0,
                    pending,
                });
            }
            tokio::time::sleep(DRAIN_POLL_INTERVAL).await;
        }
    }

    pub async fn backfill(&self, request: &Backfill) -> Result<Backfilled> {
        let since = request
            .since
            .as_ref()
            .map(|since| parse_time(since.trim(), self.clock.timestamp()));
        let since = since.transpose().map_err(Error::invalid)?;
        let ingest = self.ingest.settings();
        let mut sweeps = Backfilled {
            sources: Default::default(),
        };
        for source in ingest.sources.iter().filter(|source| source.backfilled) {
            let report = backfill::sweep_now(&self.store, &source.name, since).await?;
            sweeps.sources.insert(
                source.name.to_string(),
                status::sweep_view(source, Some(report)),
            );
        }
        if sweeps.sources.is_empty() {
            return Err(Error::invalid(
                "no source has backfill: add a [sources.<name>.backfill] table to the config",
            ));
        }
        Ok(sweeps)
    }
}
