//! Refuses settings that cannot do what they say: a key with no effect, and a value that can match nothing.

use super::file::{self, TargetKind};
use crate::error::Error;
use crate::model::{self, UNKNOWN_TYPE};
use crate::route::Route;
use crate::settings::reader::Reader;
use crate::settings::values::At;
use crate::source::Source;
use crate::template::{ATTRIBUTES, MetadataUse};
use crate::text;

/// Fails if the value is set although `applies` is false.
fn require<T>(
    reader: &Reader,
    value: &Option<At<T>>,
    applies: bool,
    problem: &str,
) -> Result<(), Error> {
    match value {
        Some(value) if !applies => Err(reader.error_at(value, problem)),
        _ => Ok(()),
    }
}

pub fn refuse_in_source(
    reader: &Reader,
    table: &file::Source,
    source: &Source,
) -> Result<(), Error> {
    let kind = &source.kind;
    require(
        reader,
        &table.events,
        kind.is_omnara(),
        "`events` has no effect on this kind of source: to filter by type, set it on a target",
    )?;
    require(
        reader,
        &table.tolerance,
        kind.has_timestamp(),
        "tolerance has no effect, because this sender's requests have no timestamp: remove it",
    )?;
    require(
        reader,
        &table.public_url,
        kind.signs_url(),
        "public_url has no effect, because this sender does not sign the URL: remove it",
    )?;
    let is_exact = !source.path.contains(['*', '{']) && !source.path.contains("/:");
    require(
        reader,
        &table.path,
        is_exact,
        "path is matched literally, with no wildcards or parameters: write the exact path",
    )
}

pub fn refuse_in_target(
    reader: &Reader,
    table: &file::Target,
    taken: &[&Source],
) -> Result<(), Error> {
    let any_source = |test: fn(&Source) -> bool| taken.iter().any(|source| test(source));
    let patterns = || table.events.iter().flat_map(|events| events.iter());
    let is_one_type = |pattern: &String| {
        !pattern.contains([',', '|', '^', '$'])
            && pattern.trim() == pattern
            && !pattern.starts_with(".*")
    };
    require(
        reader,
        &table.events,
        patterns().all(is_one_type),
        "in `events`, only * is special: list each type separately, with no spaces around it",
    )?;
    let can_match =
        any_source(|source| source.kind.has_fixed_format() || !source.kind.event_type.is_empty())
            || patterns().any(|pattern| text::matches_wildcard(pattern, UNKNOWN_TYPE));
    require(
        reader,
        &table.events,
        can_match,
        "`events` can match nothing, because the events of this target's sources have no type: set `type` on the source",
    )?;
    require(
        reader,
        &table.order,
        any_source(|source| source.kind.is_omnara()),
        "order = \"agent\" has no effect, because only Omnara's events have agents: use order_by",
    )?;
    require(
        reader,
        &table.order_wait,
        table.order.is_some(),
        "order_wait has no effect without order = \"agent\": remove it",
    )?;
    let signs_url = any_source(|source| source.kind.signs_url())
        && table.kind != TargetKind::Ao
        && table.batch.is_none()
        && table.body.is_none();
    require(
        reader,
        &table.signed_url,
        signs_url,
        "signed_url has no effect, because this target gets no signature that covers a URL: remove it",
    )
}

/// `is_routing` is set for an expression that runs before the event is stored.
pub fn refuse_in_program(
    reader: &Reader,
    written: &At<String>,
    used: &MetadataUse,
    is_routing: bool,
) -> Result<(), Error> {
    let mut names = used.headers.iter().chain(&used.parameters);
    let problem = if is_routing
        && used.variables.is_empty()
        && written.trim().starts_with(['"', '\''])
    {
        "this expression reads nothing from the event, so it has one value for all events: remove any quotes around it".into()
    } else if let Some(name) = used
        .attributes
        .iter()
        .find(|name| !ATTRIBUTES.contains(&name.as_str()))
    {
        format!(
            "there is no hookhold.{name}: use one of {}",
            ATTRIBUTES.join(", ")
        )
    } else if is_routing && used.attributes.iter().any(|name| name == "id") {
        "hookhold.id is none here, because an event gets its id after it is routed: use hookhold.webhook_id".into()
    } else if let Some(name) = names.find(|name| model::is_credential_name(name)) {
        format!("hookhold never holds {name:?}, because that name suggests a credential: remove it")
    } else {
        return Ok(());
    };
    Err(reader.error_at(written, problem))
}

/// Two targets with different filters may share a tool. If both filters pass a call, the router gives it to the first.
pub fn refuse_shared_tools(
    reader: &Reader,
    file: &file::File,
    routes: &[Route],
) -> Result<(), Error> {
    let targets: Vec<_> = file.targets.iter().zip(routes).collect();
    for (index, ((name, table), route)) in targets.iter().enumerate() {
        for ((_, other_table), other) in &targets[..index] {
            let have_own_filters = table
                .when
                .as_ref()
                .zip(other_table.when.as_ref())
                .is_some_and(|(own, other)| own.trim() != other.trim());
            if route.shares_tools_with(other) && !have_own_filters {
                return Err(reader.error_at(name, format!(
                    "targets \"{}\" and \"{}\" serve the same tools, so both would run a call: give each its own `tools`",
                    other.target, route.target
                )));
            }
        }
    }
    Ok(())
}
