//! The `recover`, `reload` and `alert-test` commands.

use std::io::Write;

use anyhow::{Result, bail};

use crate::cli::args::{self, Remote};
use crate::cli::output::{outln, sanitize, spinner};
use crate::ops::requests::Recover;
use crate::ops::views::{AlertsTested, Recovered, Reloaded};
use crate::text::counted;

pub async fn recover(
    args::Recover {
        source,
        since,
        dry_run,
        remote,
    }: args::Recover,
) -> Result<()> {
    let api = remote.client()?;
    let spinner = spinner("Verifying the refused requests");
    let reply = api
        .post::<Recovered>(
            "recover",
            &Recover {
                until: None,
                source,
                since,
                dry_run,
            },
        )
        .await;
    drop(spinner);
    let Some(it) = api.unless_json(reply?)? else {
        return Ok(());
    };
    let verb = if dry_run {
        "Would recover"
    } else {
        "Recovered"
    };
    match it.duplicates {
        0 => outln!("{verb} {}.", counted(it.recovered, "event"))?,
        duplicates => outln!(
            "{verb} {}, without {}.",
            counted(it.recovered, "event"),
            counted(duplicates, "duplicate")
        )?,
    }
    if it.still_refused > 0 {
        outln!(
            "Still refused and kept: {}. `hookhold rejections` says why. After a change to the config, run `hookhold reload` first.",
            counted(it.still_refused, "request")
        )?;
    } else if it.recovered + it.duplicates == 0 {
        outln!(
            "No kept request matches. Refused requests are kept within `keep_rejected`, and for as long as `retention`."
        )?;
    }
    Ok(())
}

pub async fn reload(remote: Remote) -> Result<()> {
    let api = remote.client()?;
    // The config is at fault and not the command line, so this is no usage error.
    let reply = api
        .post::<Reloaded>("reload", &())
        .await
        .map_err(|error| anyhow::anyhow!("{error}"))?;
    let Some(it) = api.unless_json(reply)? else {
        return Ok(());
    };
    let changes = [
        ("added", &it.added),
        ("changed", &it.changed),
        ("removed", &it.removed),
    ];
    if changes.iter().all(|(_, keys)| keys.is_empty()) {
        outln!(
            "Reloaded. Nothing has changed. A running relay does not see changes to its environment variables."
        )?;
    } else {
        outln!("Reloaded.")?;
    }
    for (change, keys) in changes {
        keys.iter()
            .try_for_each(|key| outln!("  {change} {}", sanitize(key)))?;
    }
    if !it.needs_restart.is_empty() {
        outln!(
            "These take effect only after a restart: {}",
            sanitize(&it.needs_restart.join(", "))
        )?;
    }
    for warning in &it.warnings {
        writeln!(std::io::stderr(), "warning: {}", sanitize(warning))?;
    }
    Ok(())
}

pub async fn alert_test(remote: Remote) -> Result<()> {
    let api = remote.client()?;
    let reply = api.post::<AlertsTested>("alert-test", &()).await?;
    let failures = Vec::from_iter(
        reply
            .value
            .failed
            .iter()
            .map(|(name, cause)| format!("{name}: {cause}")),
    );
    for name in api.unless_json(reply)?.iter().flat_map(|it| &it.sent) {
        outln!("Sent a test alert to {}.", sanitize(name))?;
    }
    if !failures.is_empty() {
        bail!(
            "cannot send an alert to {}",
            sanitize(&failures.join("; nor to "))
        );
    }
    Ok(())
}
