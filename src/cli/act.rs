//! `pause`, `resume`, `replay`, `cancel`, `drain`, `backup` and `backfill`.

use std::io::{IsTerminal, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use http::Method;

use super::args::{self, Bulk, Filters};
use super::client::{Api, print_json, segment};
use super::output::{COUNTED, bytes, progress, say, tame};
use super::usage;
use crate::admin::requests::{self, Selection};
use crate::admin::views::{Backfilled, Drained, Matched, Paused, Status};
use crate::event::text::counted;

/// Events to a request, so that the progress bar moves.
const STEP: usize = 2000;

pub async fn pause(args::Pause { target, remote }: args::Pause) -> Result<()> {
    let api = remote.client()?;
    if api
        .unless_json(api.post::<Paused>(&format!("targets/{}/pause", segment(&target)), &()).await?)?
        .is_some()
    {
        say!("Paused {target}. Its events are held, across restarts, until `hookhold resume {target}`.")?;
    }
    Ok(())
}

pub async fn resume(args::Resume { target, remote, .. }: args::Resume) -> Result<()> {
    let api = remote.client()?;
    let done = match &target {
        Some(target) => api
            .unless_json(api.post::<Paused>(&format!("targets/{}/resume", segment(target)), &()).await?)?
            .is_some(),
        None => api.unless_json(api.post::<Status>("ingest/resume", &()).await?)?.is_some(),
    };
    if done {
        say!("Resumed {}.", target.as_deref().unwrap_or("intake"))?;
    }
    Ok(())
}

/// A bulk action, counted and ready to run.
struct Job {
    api: Api,
    route: &'static str,
    selection: Selection,
    found: Matched,
}

impl Job {
    async fn count(route: &'static str, bulk: Bulk, new_id: bool, to: Option<String>) -> Result<Self> {
        let narrowed = bulk.filters.any() || to.is_some();
        let Filters { source, event_type, agent, target, state, since, until } = bulk.filters;
        if !narrowed && bulk.ids.is_empty() && !bulk.all && !bulk.dry_run {
            return Err(usage(format!(
                "say what to {route}: give ids, or a filter such as --state dead, or --all"
            )));
        }
        let ids = Some(bulk.ids).filter(|ids| !ids.is_empty());
        let selection = Selection {
            source,
            event_type,
            agent,
            target,
            state,
            since,
            until,
            ids,
            dry_run: bulk.dry_run,
            new_id,
            to,
            limit: None,
            cursor: None,
        };
        let api = bulk.remote.client()?;
        let found = api.post(route, &Selection { dry_run: true, ..selection.clone() }).await?.value;
        Ok(Self { api, route, selection, found })
    }

    async fn run(mut self, doing: &'static str, done: &str) -> Result<()> {
        let named = self.selection.ids.is_some();
        if !self.selection.dry_run {
            // No more than were counted, and so agreed to.
            let (counted, bar) = (self.found.matched, progress(doing, self.found.matched as u64, COUNTED));
            self.found = Matched { matched: 0, deliveries: 0, next_cursor: None };
            while self.found.matched < counted {
                self.selection.limit = Some(STEP.min(counted - self.found.matched));
                let step = self.api.post::<Matched>(self.route, &self.selection).await?.value;
                self.found.matched += step.matched;
                self.found.deliveries += step.deliveries;
                bar.inc(step.matched as u64);
                self.selection.cursor = step.next_cursor;
                if self.selection.cursor.is_none() {
                    break;
                }
            }
        }
        match (self.api.json, counted(self.found.matched, "event")) {
            (true, _) => print_json(&serde_json::to_string(&self.found)?)?,
            (false, events) if self.selection.dry_run => say!("Would {} {events}.", self.route)?,
            (false, events) => say!("{done} {events}.")?,
        }
        ensure!(
            !named || self.selection.dry_run || self.found.matched > 0,
            "there is nothing to {} under that id: see `hookhold show ID`",
            self.route
        );
        Ok(())
    }
}

pub async fn replay(args::Replay { new_id, to, bulk }: args::Replay) -> Result<()> {
    Job::count("replay", bulk, new_id, to).await?.run("Replaying", "Replayed").await
}

pub async fn cancel(args::Cancel { yes, bulk }: args::Cancel) -> Result<()> {
    let job = Job::count("cancel", bulk, false, None).await?;
    if job.found.matched > 1 && !yes && !job.selection.dry_run {
        write!(
            std::io::stderr(),
            "Cancel {}? They will not be delivered unless replayed. [y/N] ",
            counted(job.found.matched, "event")
        )?;
        let answer = std::io::stdin().lines().next().transpose()?.unwrap_or_default();
        if !std::io::stdin().is_terminal() {
            // No echo has ended the question's line.
            writeln!(std::io::stderr())?;
        }
        ensure!(
            ["y", "yes"].contains(&&*answer.trim().to_lowercase()),
            "nothing was canceled. Answer y, or pass --yes"
        );
    }
    job.run("Canceling", "Canceled").await
}

pub async fn drain(args::Drain { timeout, stop_ingest, remote }: args::Drain) -> Result<()> {
    let (api, started, bar) = (remote.client()?, Instant::now(), progress("Draining", 0, COUNTED));
    loop {
        let left = timeout.map_or(Duration::MAX, |timeout| timeout.saturating_sub(started.elapsed()));
        let request = requests::Drain { timeout_seconds: Some(left.as_secs_f64().min(0.5)), stop_ingest };
        let got = api.post::<Drained>("drain", &request).await?;
        let pending = got.value.pending.cast_unsigned();
        if got.value.drained || left.is_zero() {
            bar.finish_and_clear();
            let shown = api.unless_json(got)?.is_some();
            ensure!(pending == 0, "the time is up, with {pending} still pending. `hookhold status` says why");
            if shown {
                say!("Nothing is pending.")?;
            }
            return Ok(());
        }
        bar.set_length(bar.length().unwrap_or(0).max(pending));
        bar.set_position(bar.length().unwrap_or(0) - pending);
    }
}

pub async fn backup(args::Backup { file, remote }: args::Backup) -> Result<()> {
    let (api, cannot_write) = (remote.client()?, || format!("cannot write {}", file.display()));
    ensure!(!file.exists(), "{} exists already: name a new file, or remove that one", file.display());
    // Under another name until it is whole, so that half a backup is never taken for one.
    let mut draft = tempfile::NamedTempFile::new_in(file.with_file_name(".")).with_context(cannot_write)?;
    let mut answer = api.download(Method::POST, "backup").await?;
    let length =
        answer.head.headers.get(http::header::CONTENT_LENGTH).and_then(|it| it.to_str().ok()?.parse().ok());
    let bar = progress("Copying", length.unwrap_or(0), "{bytes}/{total_bytes}");
    while let Some(chunk) = answer.chunk().await.context("the copy is not whole, and was not kept")? {
        draft.write_all(&chunk).with_context(cannot_write)?;
        bar.inc(chunk.len() as u64);
    }
    let written = bar.position();
    bar.finish_and_clear();
    draft
        .as_file()
        .sync_all()
        .and_then(|()| Ok(draft.persist_noclobber(&file)?))
        .and_then(|_| std::fs::File::open(file.with_file_name("."))?.sync_all())
        .with_context(cannot_write)?;
    if api.json {
        return Ok(print_json(
            &serde_json::json!({ "file": file.to_string_lossy(), "bytes": written }).to_string(),
        )?);
    }
    Ok(say!(
        "Wrote {} ({}). To restore it, put it in an empty data directory as hookhold.db.",
        file.display(),
        bytes(written)
    )?)
}

pub async fn backfill(api: &Api) -> Result<()> {
    let spinner = indicatif::ProgressBar::new_spinner().with_message("Reading Omnara's API");
    spinner.enable_steady_tick(Duration::from_millis(100));
    let got = api.post::<Backfilled>("backfill", &()).await;
    spinner.finish_and_clear();
    let got = got?;
    let failure = got
        .value
        .sources
        .iter()
        .find_map(|(name, it)| Some(format!("backfill of {name} failed: {}", it.error.as_ref()?)));
    for (name, it) in api.unless_json(got)?.iter().flat_map(|swept| &swept.sources) {
        say!(
            "{}: recovered {} in {}.",
            tame(name),
            counted(it.recovered, "event"),
            counted(it.requests, "request")
        )?;
    }
    if let Some(failure) = failure {
        bail!(tame(&failure));
    }
    Ok(())
}
