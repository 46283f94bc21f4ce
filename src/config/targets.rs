//! Validates the `[targets.*]` sections: which events each target gets, and how they are retried.

use std::sync::Arc;
use std::time::Duration;

use super::file::{self, TargetKind};
use super::transports::TargetTable;
use super::{brokers, ineffective, warnings};
use crate::dispatch::{self, LaneSettings, RetryPolicy};
use crate::error::Error;
use crate::omnara::ready_call::ServedTools;
use crate::route::{Ordering, Route};
use crate::settings::reader::{Reader, duration};
use crate::settings::values::At;
use crate::source::Source;
use crate::targets::{Target, Transport};
use crate::template::{Filter, NameTemplate, Template};
use crate::text;

const MAX_CONCURRENCY: usize = 1024;

pub struct Targets {
    pub routes: Vec<Route>,
    pub lanes: dispatch::Settings,
}

pub fn targets(
    reader: &Reader,
    file: &file::File,
    sources: &mut [Source],
) -> Result<Targets, Error> {
    let mut routes = Vec::new();
    let mut lanes = dispatch::Settings::new();
    for (name, table) in &file.targets {
        let route = route(reader, name, table, sources)?;
        if let Some(concurrency) = table
            .concurrency
            .filter(|it| !(1..=MAX_CONCURRENCY).contains(&**it))
        {
            return Err(reader.error_at(
                &concurrency,
                format!("concurrency must be from 1 to {MAX_CONCURRENCY}"),
            ));
        }
        let taken: Vec<_> = sources
            .iter()
            .filter(|source| route.takes_source(&source.name))
            .collect();
        ineffective::refuse_in_target(reader, table, &taken)?;
        warnings::about_target(reader, name, table, &taken);
        let template = template(reader, name, table)?;
        let destination = brokers::destination(reader, name, table)?;
        keep_what_target_reads(
            table,
            &route,
            template.as_ref(),
            destination.as_ref(),
            sources,
        );
        let transport = TargetTable {
            reader,
            name,
            table,
            route: &route,
            template: template.as_ref(),
            sources,
            source_tables: &file.sources,
        }
        .transport(destination)?;
        let retry = retry(reader, table)?;
        let concurrency = match transport {
            Transport::Push(_) | Transport::Tools(_) => table.concurrency.map_or(32, |it| *it),
            Transport::Pull(_) => 0,
        };
        let lane = LaneSettings {
            target: Target {
                transport,
                max_age: retry.max_age,
                accept_unverified: table.accept_unverified,
            },
            route: route.clone(),
            concurrency,
            rate_limit: reader.rate(&table.rate_limit)?,
            retry,
        };
        lanes.insert(route.target.clone(), Arc::new(lane));
        routes.push(route);
    }
    Ok(Targets { routes, lanes })
}

fn route(
    reader: &Reader,
    name: &At<String>,
    table: &file::Target,
    sources: &[Source],
) -> Result<Route, Error> {
    let target = reader.name(name)?;
    let known = Vec::from_iter(sources.iter().map(|source| source.name.to_string()));
    let taken = match &table.sources {
        None if known.len() > 1 => {
            return Err(reader.error_at(name, format!("there are several sources, so target \"{target}\" must say which it takes: add sources = {known:?}")));
        }
        None => known,
        Some(listed) => match listed.iter().find(|pattern| {
            !known
                .iter()
                .any(|name| text::matches_wildcard(pattern, name))
        }) {
            Some(unknown) => {
                return Err(reader.error_at(
                    listed,
                    format!("there is no source {unknown:?}: the config has {known:?}"),
                ));
            }
            None => known
                .iter()
                .filter(|name| {
                    listed
                        .iter()
                        .any(|pattern| text::matches_wildcard(pattern, name))
                })
                .cloned()
                .collect(),
        },
    };
    if let Some(empty) = [&table.sources, &table.events, &table.tools]
        .into_iter()
        .flatten()
        .find(|list| list.is_empty())
    {
        return Err(reader.error_at(
            empty,
            "with an empty list this target would take nothing: name some, or remove the line",
        ));
    }
    let when = |when: &At<String>| {
        Filter::new(when).map_err(|cause| {
            reader.error_at(when, format!("`when` of target \"{target}\": {cause}"))
        })
    };
    let when = table.when.as_ref().map(when).transpose()?;
    if let Some((written, filter)) = table.when.as_ref().zip(when.as_ref()) {
        ineffective::refuse_in_program(reader, written, filter.metadata_use(), true)?;
    }
    Ok(Route {
        ordering: ordering(reader, name, table)?,
        sources: taken,
        events: table.events.as_deref().cloned(),
        accept_unverified: table.accept_unverified,
        when,
        tools: served_tools(reader, name, table)?,
        target,
    })
}

fn served_tools(
    reader: &Reader,
    name: &At<String>,
    table: &file::Target,
) -> Result<Option<ServedTools>, Error> {
    if table.kind == TargetKind::OmnaraTools {
        return Ok(Some(ServedTools(table.tools.as_deref().cloned())));
    }
    if table.tools.is_some() || table.omnara.is_some() || table.idempotent.is_some() {
        let problem = "`tools`, `omnara` and `idempotent` are for a target that runs tool calls: add kind = \"omnara-tools\", or remove them";
        return Err(reader.error_at(name, problem));
    }
    Ok(None)
}

fn ordering(
    reader: &Reader,
    name: &At<String>,
    table: &file::Target,
) -> Result<Option<Ordering>, Error> {
    let Some(written) = &table.order_by else {
        return Ok(table.order.as_ref().map(|_| Ordering::ByAgent {
            gap_wait: duration(&table.order_wait, 10),
        }));
    };
    if table.order.is_some() {
        return Err(reader.error_at(
            written,
            "a target can have `order` or `order_by`, but not both: remove one",
        ));
    }
    let ordering = Ordering::by_expression(written).map_err(|cause| {
        reader.error_at(
            written,
            format!("`order_by` of target \"{}\": {cause}", **name),
        )
    })?;
    if let Some(used) = ordering.metadata_use() {
        ineffective::refuse_in_program(reader, written, used, true)?;
    }
    Ok(Some(ordering))
}

fn template(
    reader: &Reader,
    name: &At<String>,
    table: &file::Target,
) -> Result<Option<Template>, Error> {
    let Some(written) = &table.body else {
        return Ok(None);
    };
    let template = Template::new(written).map_err(|cause| {
        reader.error_at(written, format!("`body` of target \"{}\": {cause}", **name))
    })?;
    ineffective::refuse_in_program(reader, written, template.metadata_use(), false)?;
    Ok(Some(template))
}

/// A source stores little of a request by default, so it must be told what else its targets need.
fn keep_what_target_reads(
    table: &file::Target,
    route: &Route,
    template: Option<&Template>,
    destination: Option<&NameTemplate>,
    sources: &mut [Source],
) {
    let uses = [
        route.when.as_ref().map(Filter::metadata_use),
        route.ordering.as_ref().and_then(Ordering::metadata_use),
        template.map(Template::metadata_use),
        destination.map(NameTemplate::metadata_use),
    ];
    for source in sources
        .iter_mut()
        .filter(|source| route.takes_source(&source.name))
    {
        source
            .headers_read
            .extend(uses.iter().flatten().flat_map(|used| used.headers.clone()));
        source.query_is_forwarded |= table.forward_query.unwrap_or(source.kind.signs_url());
    }
}

/// An agent waits for each tool call, so a tools target has limits by default.
fn retry(reader: &Reader, target: &file::Target) -> Result<RetryPolicy, Error> {
    let runs_tools = target.kind == TargetKind::OmnaraTools;
    let table = &target.retry;
    if let Some(zero) = table.max_attempts.filter(|it| **it == 0) {
        return Err(reader.error_at(
            &zero,
            "max_attempts must be at least 1: remove it to have no limit",
        ));
    }
    let max_age = table
        .max_age
        .as_ref()
        .map(|_| reader.positive(&table.max_age, "max_age", 0));
    if let Some(status) = table
        .give_up_on
        .iter()
        .find(|status| !(300..600).contains(&***status))
    {
        return Err(reader.error_at(status, "give_up_on takes HTTP statuses from 300 to 599"));
    }
    let first_delay = reader.positive(&table.first_delay, "first_delay", 1)?;
    let max_delay = reader.positive(&table.max_delay, "max_delay", 600)?;
    if let (Some(first), Some(_), true) = (
        &table.first_delay,
        &table.max_delay,
        first_delay > max_delay,
    ) {
        return Err(reader.error_at(first, "first_delay is longer than max_delay: swap them"));
    }
    Ok(RetryPolicy {
        first_delay,
        max_delay: if table.max_delay.is_some() {
            max_delay
        } else {
            max_delay.max(first_delay)
        },
        give_up_after: duration(&table.give_up_after, 7 * 86_400),
        give_up_on: table.give_up_on.iter().map(|status| **status).collect(),
        max_attempts: table
            .max_attempts
            .map(|it| i64::from(*it))
            .or(runs_tools.then_some(5)),
        max_age: max_age
            .transpose()?
            .or(runs_tools.then_some(Duration::from_secs(3600))),
        runs_tools,
    })
}
