//! The `check` command, which validates a config and can test an event against it. It sends and stores
//! nothing.

use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue};
use serde::Serialize;

use crate::cli::args::Check;
use crate::cli::banner::Banner;
use crate::cli::error::usage_error;
use crate::cli::fixture_file::{self, Input};
use crate::cli::output::{outln, sanitize, sanitize_lines};
use crate::config::{Config, Overrides, Secrets};
use crate::model::{Delivery, Event, EventId, StoredEvent, UNKNOWN_TYPE};
use crate::route::Route;
use crate::settings::values::DEFAULT_INGEST;
use crate::source::{Authentication, Parsed, Request, guess_content_type};
use crate::time::Clock;

pub fn run(args: &Check) -> Result<()> {
    let secrets = if args.no_secrets {
        Secrets::Skipped
    } else {
        Secrets::Read
    };
    let config = Config::load_with(&args.config, &Overrides::default(), secrets)?;
    for warning in &config.warnings {
        writeln!(std::io::stderr(), "warning: {warning}")?;
    }
    let Some(file) = &args.event else {
        for note in &config.notes {
            writeln!(std::io::stderr(), "note: {note}")?;
        }
        if args.no_secrets {
            outln!(
                "{} is valid. Its secrets were not read.",
                args.config.display()
            )?;
            // The Debian package gives its socket this address.
            if config.fixed.ingest != DEFAULT_INGEST {
                outln!("It accepts webhooks at {}", config.fixed.ingest)?;
            }
            return Ok(());
        }
        let summary = Banner::new(&config).summary(config.fixed.ingest, config.fixed.admin);
        return Ok(outln!("{} is valid\n{summary}", args.config.display())?);
    };
    let mut failures = 0;
    for mut event in parse_events(&config, file, args.source.as_deref())? {
        event.event_type = args.event_type.clone().unwrap_or(event.event_type);
        if event.event_type == UNKNOWN_TYPE {
            writeln!(
                std::io::stderr(),
                "note: the body does not contain the event type. Give one with --type"
            )?;
        }
        let preview = Preview::of(&config, event);
        failures += preview
            .targets
            .iter()
            .filter(|target| matches!(target.result, Outcome::Dead { .. }))
            .count();
        if args.json {
            outln!("{}", serde_json::to_string(&preview)?)?;
        } else {
            preview.print()?;
        }
    }
    ensure!(
        failures == 0,
        "a filter or a template failed, so the event would be dead for that target"
    );
    Ok(())
}

fn parse_events(config: &Config, file: &Path, source: Option<&str>) -> Result<Vec<Event>> {
    let input = fixture_file::read(file)?;
    let mut source = source;
    let (body, headers, query) = match &input {
        Input::Body(body) => {
            let content_type = HeaderValue::from_static(guess_content_type(body));
            (
                body,
                HeaderMap::from_iter([(CONTENT_TYPE, content_type)]),
                None,
            )
        }
        Input::Fixture(fixture) => {
            let mut names = config.ingest.sources.iter().map(|source| &*source.name);
            source = source.or(names.find(|name| *name == fixture.event.source));
            (
                &fixture.body,
                fixture.header_map(),
                fixture.event.query.as_deref(),
            )
        }
    };
    let mut sources: Vec<_> = config
        .ingest
        .sources
        .iter()
        .filter(|other| source.is_none_or(|name| name == &*other.name))
        .collect();
    // Most kinds of source accept any body, so the kinds that recognize their own events are tried first.
    sources.sort_by_key(|source| !source.kind.has_fixed_format());
    let mut refusals = Vec::new();
    for source in sources {
        match source.parse(
            &Request::new(&headers, query, body),
            &Authentication::Trusted,
        ) {
            Ok(Parsed::Events {
                events: new_events, ..
            }) => {
                return Ok(new_events
                    .into_iter()
                    .map(|new_event| Arc::unwrap_or_clone(new_event.event))
                    .collect());
            }
            Ok(Parsed::Handshake(_)) => refusals.push(format!(
                "source {} would answer it as a handshake",
                source.name
            )),
            Err(refusal) => refusals.push(format!(
                "source {} would refuse it: {}",
                source.name, refusal.hint
            )),
        }
    }
    Err(usage_error(if refusals.is_empty() {
        let known: Vec<_> = config
            .ingest
            .sources
            .iter()
            .map(|source| &*source.name)
            .collect();
        format!(
            "--source names no source in the config, which has {}",
            known.join(", ")
        )
    } else {
        refusals.join("; ")
    }))
}

/// What each target would receive for one event.
#[derive(Serialize)]
struct Preview {
    source: String,
    #[serde(rename = "type")]
    event_type: String,
    targets: Vec<TargetPreview>,
}

#[derive(Serialize)]
struct TargetPreview {
    target: String,
    #[serde(flatten)]
    result: Outcome,
}

#[derive(Serialize)]
#[serde(tag = "result", rename_all = "lowercase")]
enum Outcome {
    Sent {
        body: String,
        unchanged: bool,
    },
    /// `by` is the setting that keeps the event from the target.
    Skipped {
        by: &'static str,
    },
    Dead {
        error: String,
    },
}

impl Preview {
    fn of(config: &Config, event: Event) -> Self {
        let router = &config.ingest.router;
        let now = Clock::default().timestamp();
        let destinations = router.destinations(&event, now);
        let delivery = Delivery::new(Arc::new(StoredEvent {
            id: EventId::FIRST,
            public_id: EventId::FIRST.to_public(now),
            received_at: now,
            superseded_at: None,
            series_began_at: None,
            event: event.into(),
        }));
        let event = &delivery.stored.event;
        let preview = |route: &Route| {
            let target = &config.lanes.get(&route.target)?.target;
            let destination = destinations
                .iter()
                .find(|destination| destination.target == route.target);
            let body = destination.map(|destination| {
                destination.filter_error.clone().map_or_else(
                    || target.preview(&delivery).map_err(|cause| cause.to_string()),
                    Err,
                )
            });
            let result = match body {
                None => Outcome::Skipped {
                    by: route.excluded_by(event).unwrap_or("when"),
                },
                Some(Ok(body)) => Outcome::Sent {
                    unchanged: body == event.body,
                    body: String::from_utf8_lossy(&body).into(),
                },
                Some(Err(error)) => Outcome::Dead { error },
            };
            Some(TargetPreview {
                target: route.target.to_string(),
                result,
            })
        };
        Self {
            source: event.source.to_string(),
            event_type: event.event_type.clone(),
            targets: router.routes.iter().filter_map(preview).collect(),
        }
    }

    fn print(&self) -> Result<()> {
        outln!(
            "An event of type {} from source {}:",
            sanitize(&self.event_type),
            self.source
        )?;
        for TargetPreview { target, result } in &self.targets {
            match result {
                Outcome::Skipped { by } => outln!("\n{target}: skipped by its `{by}`")?,
                Outcome::Sent {
                    unchanged: true, ..
                } => outln!("\n{target}: matches, and is sent the body unchanged")?,
                Outcome::Sent { body, .. } => {
                    outln!("\n{target}: matches, and is sent\n{}", sanitize_lines(body))?
                }
                Outcome::Dead { error } => outln!("\n{target}: dead, because {}", sanitize(error))?,
            }
        }
        if self
            .targets
            .iter()
            .all(|target| matches!(target.result, Outcome::Skipped { .. }))
        {
            outln!("\nNo target matches. The event would be stored as unrouted.")?;
        }
        Ok(())
    }
}
