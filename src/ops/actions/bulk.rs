//! The operations that change a relay: pause, resume, replay, cancel, drain and backfill.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;

use crate::backfill;
use crate::model::EventId;
use crate::ops::access::Caller;
use crate::ops::audit_log::{Counts, Intent};
use crate::ops::error::{Error, Result};
use crate::ops::handle::Ops;
use crate::ops::queries::status;
use crate::ops::requests::{Backfill, Drain, Selection, parse_time, refuse_blank};
use crate::ops::views::{Backfilled, Drained, Matched, Paused};
use crate::store::{Action, ActionRequest, EventFilter};

const DRAIN_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Formats a range of events as the cursor of a bulk action.
pub(super) fn format_range(range: RangeInclusive<EventId>) -> String {
    format!("{}.{}", range.start(), range.end())
}

/// Whether a replay was asked to include the deliveries that have succeeded, if any match. A dry run counts them.
fn may_resend(selection: &Selection) -> bool {
    selection.all || selection.dry_run || selection.ids.is_some() || selection.state.is_some()
}

impl Ops {
    pub async fn set_paused(&self, caller: &Caller, target: &str, paused: bool) -> Result<Paused> {
        self.check_target(target)?;
        let action = if paused { "pause" } else { "resume" };
        let intent = Intent::new(&caller.name, action, json!({ "target": target }));
        let store = self.store.clone();
        let target = target.to_owned();
        let set = async move {
            store
                .admin
                .set_paused(target.as_str().into(), paused)
                .await?;
            Ok(Paused { target, paused })
        };
        self.audit_log.run(intent, set, |_| Counts::default()).await
    }

    pub async fn resume_ingest(&self, caller: &Caller) {
        self.ingest.reopen();
        self.audit_log
            .record(Intent::new(&caller.name, "resume_ingest", ()), None)
            .await;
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

    pub async fn replay(&self, caller: &Caller, selection: &Selection) -> Result<Matched> {
        // A target that is not in the config has no lane, so deliveries replayed to it would never be sent.
        if let Some(target) = selection.to.as_ref().or(selection.target.as_ref()) {
            self.check_target(target)?;
        }
        selection.refuse_unrestricted("replay")?;
        let action = Action::Replay {
            new_id: selection.new_id,
            to: selection.to.clone(),
        };
        if !may_resend(selection) && selection.to.is_none() {
            let preview = Selection {
                dry_run: true,
                ..selection.clone()
            };
            let request = self.action_request(action.clone(), &preview).await?;
            if let resent @ 1.. = self.store.admin.apply_action(request).await?.resent {
                return Err(Error::invalid(format!(
                    "nothing was replayed, because {resent} of these deliveries have succeeded. To send those again too, \
                     set \"all\": true. To leave them out, give a `state`"
                )));
            }
        }
        let mut replayed = self
            .apply(
                Intent::new(&caller.name, "replay", selection),
                action,
                selection,
            )
            .await?;
        if selection.new_id {
            let ingest = self.ingest.settings();
            let sources = ingest.sources.iter().filter(|source| {
                source.keeps_own_id() && replayed.coverage.sources.contains(&source.name)
            });
            replayed.sender_id_kept = sources.map(|source| source.name.to_string()).collect();
        }
        Ok(replayed)
    }

    pub async fn cancel(&self, caller: &Caller, selection: &Selection) -> Result<Matched> {
        selection.refuse_replay_fields("cancel")?;
        selection.refuse_unrestricted("cancel")?;
        self.apply(
            Intent::new(&caller.name, "cancel", selection),
            Action::Cancel,
            selection,
        )
        .await
    }

    /// Undoes a cancel. `dead` says whether the deliveries were dead, and not pending, when they were canceled.
    pub async fn restore(
        &self,
        caller: &Caller,
        selection: &Selection,
        dead: bool,
    ) -> Result<Matched> {
        self.apply(
            Intent::new(&caller.name, "undo_cancel", selection),
            Action::Restore { dead },
            selection,
        )
        .await
    }

    async fn action_request(
        &self,
        action: Action,
        selection: &Selection,
    ) -> Result<Arc<ActionRequest>> {
        Ok(Arc::new(ActionRequest {
            action,
            filter: self
                .known_filter(selection.checked_filter(self.clock.timestamp())?)
                .await?,
            router: self.ingest.settings().router.clone(),
            within: selection.range()?,
            limit: selection.checked_limit()?,
            dry_run: selection.dry_run,
            more_follows: selection.more_follows,
            bulk_id: selection.bulk_id(),
            resend: may_resend(selection),
            died_by: selection.died_by,
        }))
    }

    async fn apply(
        &self,
        intent: Intent,
        action: Action,
        selection: &Selection,
    ) -> Result<Matched> {
        let request = self.action_request(action, selection).await?;
        let store = self.store.clone();
        let apply = async move {
            let mut applied = store.admin.apply_action(request.clone()).await?;
            store.admin.settle_cancel(&request, &mut applied).await?;
            Ok(Matched {
                matched: applied.events,
                deliveries: applied.deliveries,
                filtered_out: applied.filtered_out,
                canceled: applied.excluded,
                resent: applied.resent,
                calls_failed: applied.calls_failed,
                calls_left: applied.calls_left,
                where_error: request.filter.content.failure(),
                targets: applied.coverage.totals(),
                coverage: applied.coverage,

                span: applied.span.map(format_range),
                next_cursor: applied.rest.map(format_range),
                ..Matched::default()
            })
        };
        let counts = |applied: &Matched| Counts {
            count: Some(applied.matched),
            canceled: Some(applied.canceled).filter(|&count| count > 0),
        };
        self.audit_log.run(intent, apply, counts).await
    }

    pub async fn drain(&self, caller: &Caller, request: &Drain) -> Result<Drained> {
        let timeout = Duration::try_from_secs_f64(request.timeout_seconds.unwrap_or(30.0));
        let timeout = timeout.map_err(|_| Error::invalid("timeout_seconds must be 0 or more"))?;
        refuse_blank([&request.target])?;
        let filter = EventFilter {
            target: request.target.clone(),
            ..EventFilter::default()
        };
        let wanted = self.known_filter(filter).await?.target;
        let started = std::time::Instant::now();
        if request.stop_ingest {
            self.ingest.close().await;
            let intent = Intent::new(&caller.name, "drain", json!({ "stop_ingest": true }));
            self.audit_log.record(intent, None).await;
        }
        loop {
            let mut targets = self.store.admin.overview().await?.targets;
            targets.retain(|name, _| wanted.as_ref().is_none_or(|wanted| wanted == name));
            let pending = targets.values().map(|target| target.pending).sum();
            if pending == 0 || started.elapsed() >= timeout {
                targets.retain(|_, target| target.pending > 0 && target.lane.control.paused);
                return Ok(Drained {
                    drained: pending == 0,
                    pending,
                    paused: targets.into_keys().collect(),
                });
            }
            tokio::time::sleep(DRAIN_POLL_INTERVAL).await;
        }
    }

    pub async fn backfill(&self, caller: &Caller, request: &Backfill) -> Result<Backfilled> {
        let since = request
            .since
            .as_ref()
            .map(|since| parse_time(since.trim(), self.clock.timestamp()));
        let since = since.transpose().map_err(Error::invalid)?;
        let ingest = self.ingest.settings();
        if !ingest.sources.iter().any(|source| source.backfilled) {
            return Err(Error::invalid(
                "no source has backfill: add a [sources.<name>.backfill] table to the config",
            ));
        }
        let store = self.store.clone();
        let sweep = async move {
            let mut sources = std::collections::BTreeMap::new();
            for source in ingest.sources.iter().filter(|source| source.backfilled) {
                let report = backfill::sweep_now(&store, &source.name, since).await?;
                sources.insert(
                    source.name.to_string(),
                    status::sweep_view(source, Some(report)),
                );
            }
            Ok(Backfilled { sources })
        };
        let recovered = |swept: &Backfilled| {
            Counts::of(
                swept
                    .sources
                    .values()
                    .map(|sweep| sweep.recovered as usize)
                    .sum(),
            )
        };
        self.audit_log
            .run(
                Intent::new(&caller.name, "backfill", request),
                sweep,
                recovered,
            )
            .await
    }
}
