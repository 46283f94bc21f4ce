//! Validates the `[alerts.NAME]` tables.

use std::sync::Arc;
use std::time::Duration;

use crate::config::file;
use crate::error::Error;
use crate::ops::alerts::AlertDestination;
use crate::ops::views::AlertFormat;
use crate::settings::reader::{Reader, duration};
use crate::settings::secrets;
use crate::settings::values::At;
use crate::signature::{Secret, SecretFormat};
use crate::targets::HttpUpstream;

const TIMEOUT: Duration = Duration::from_secs(10);

/// They are sorted by name.
pub fn destinations(
    reader: &Reader,
    file: &file::File,
) -> Result<Vec<Arc<AlertDestination>>, Error> {
    file.alerts
        .iter()
        .map(|(name, table)| destination(reader, name, table).map(Arc::new))
        .collect()
}

fn destination(
    reader: &Reader,
    name: &At<String>,
    table: &file::Alert,
) -> Result<AlertDestination, Error> {
    let name = reader.name(name)?;
    let client = reader.client(
        &table.url,
        table.connection(),
        &format!("the url of alert \"{name}\""),
    )?;
    let secrets = secrets::read(
        reader,
        &table.secrets,
        SecretFormat::Base64,
        &format!("secret of alert \"{name}\""),
    )?;
    let format = match table.format {
        file::AlertFormat::Json => AlertFormat::Json,
        file::AlertFormat::Slack => AlertFormat::Slack,
    };
    if format == AlertFormat::Json && client.endpoint.to_string() == "https://hooks.slack.com" {
        return Err(reader.error_at(
            &table.url,
            "Slack refuses a JSON alert: add format = \"slack\"",
        ));
    }
    Ok(AlertDestination {
        name,
        format,
        after: duration(&table.after, 60),
        upstream: HttpUpstream::new(reader, client, &table.headers, TIMEOUT)?,
        keys: secrets
            .iter()
            .filter_map(Secret::shared_key)
            .cloned()
            .collect(),
    })
}
