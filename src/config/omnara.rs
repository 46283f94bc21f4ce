//! Validates the settings that reach Omnara's API: a source's `backfill` table, and a tools target's `omnara`.

use std::sync::Arc;

use super::file;
use super::sources::Tables;
use crate::backfill;
use crate::error::Error;
use crate::omnara::project::Project;
use crate::route::{Route, Router};
use crate::settings::reader::{Reader, duration};
use crate::settings::values::At;
use crate::source::{OMNARA, Source};

const UNREAD_ID: &str = "unread";
const HOSTED_API: &str = "https://api.omnara.com/v1";

fn id(reader: &Reader, written: &At<String>) -> Result<String, Error> {
    let id = reader.resolve_or(written, "this id", UNREAD_ID)?;
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    if id.is_empty() || !id.bytes().all(is_plain) {
        return Err(reader.error_at(
            written,
            "this is not an Omnara id: copy it from Omnara's dashboard",
        ));
    }
    Ok(id)
}

/// Each key comes from `own`, or else from `backfill`. Returns `None` if neither has a required one.
fn project(
    reader: &Reader,
    own: &file::OmnaraApi,
    backfill: Option<&file::Backfill>,
    token_name: &'static str,
) -> Result<Option<Project>, Error> {
    let token = own.token.as_ref().or(backfill.map(|it| &it.token));
    let org = own.org.as_ref().or(backfill.map(|it| &it.org));
    let project = own.project.as_ref().or(backfill.map(|it| &it.project));
    let (Some(token), Some(org), Some(project)) = (token, org, project) else {
        return Ok(None);
    };
    let api_url = own.api_url.clone().or_else(|| backfill?.api_url.clone());
    let api_url = api_url.unwrap_or_else(|| HOSTED_API.to_owned().into());
    let inherited = backfill.map(file::Backfill::connection).unwrap_or_default();
    Ok(Some(Project {
        client: reader.client(&api_url, own.connection().or(inherited), "api_url")?,
        token: reader.token(token, token_name)?,
        token_name,
        org: id(reader, org)?,
        id: id(reader, project)?,
    }))
}

/// The project whose calls a tools target runs.
pub fn project_of_tools(
    reader: &Reader,
    name: &At<String>,
    table: &file::Target,
    route: &Route,
    sources: &Tables,
) -> Result<Project, Error> {
    let error = |problem: &str| reader.error_at(name, format!("target \"{}\" {problem}", **name));
    let taken = sources
        .iter()
        .filter(|(source, it)| *it.kind == OMNARA && route.sources.contains(source));
    let default = file::OmnaraApi::default();
    let own = table.omnara.as_ref().unwrap_or(&default);
    let mut projects = Vec::new();
    for (_, source) in taken {
        let project = project(
            reader,
            own,
            source.backfill.as_ref(),
            "the tools target's Omnara token",
        )?;
        projects.push(project.ok_or_else(|| {
            error("needs Omnara's API: add omnara = { token = \"env:OMNARA_API_KEY\", org = \"…\", project = \"…\" }, or give its source a backfill table")
        })?);
    }
    let first = projects.pop().ok_or_else(|| {
        error("runs Omnara's tool calls, so it must take a source of kind \"omnara\"")
    })?;
    if reader.reads_secrets() && projects.iter().any(|other| other.id != first.id) {
        return Err(error(
            "takes sources of several Omnara projects: give each project a target of its own",
        ));
    }
    Ok(first)
}

pub fn backfills(
    reader: &Reader,
    tables: &Tables,
    sources: &[Source],
    router: &Router,
) -> Result<Vec<Arc<backfill::Settings>>, Error> {
    let mut all = Vec::new();
    for ((name, table), source) in tables.iter().zip(sources) {
        let refuse = |problem: &str| Err(reader.error_at(name, problem));
        if (table.poll || table.backfill.is_some()) && !source.kind.is_omnara() {
            return Err(reader.error_at(
                &table.kind,
                "only a source of kind \"omnara\" can have backfill or poll",
            ));
        }
        let backfill = table.backfill.as_ref();
        let project = project(
            reader,
            &file::OmnaraApi::default(),
            backfill,
            "the backfill token",
        )?;
        let Some((it, project)) = backfill.zip(project) else {
            if table.poll {
                return refuse(&format!(
                    "poll reads Omnara's API: add a [sources.{}.backfill] table with token, org and project",
                    source.name
                ));
            }
            continue;
        };
        if source.events.as_ref().is_none_or(Vec::is_empty) {
            return refuse(
                "backfill must know what the subscription sends: add events = [...] to this source",
            );
        }
        if source.secrets.is_empty() && source.allow_unsigned {
            return refuse(
                "backfill would repeat every unverified event: turn signing on, and add secrets",
            );
        }
        let interval_seconds = if table.poll { 1 } else { 60 };
        let grace_seconds = if table.poll { 0 } else { 120 };
        let requests_per_second = if table.poll { 20.0 } else { 2.5 };
        all.push(Arc::new(backfill::Settings {
            source: source.clone(),
            router: router.clone(),
            project,
            profile: it
                .profile
                .as_ref()
                .map(|profile| id(reader, profile))
                .transpose()?,
            poll: table.poll,
            rate_limit: reader.rate(&it.rate_limit)?.unwrap_or(requests_per_second),
            interval: reader.positive(&it.interval, "interval", interval_seconds)?,
            grace: duration(&it.grace, grace_seconds),
            since: it.since.map(|since| since.0),
        }));
    }
    Ok(all)
}
