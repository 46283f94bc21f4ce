//! The `backup` command, which downloads a copy of a running relay's store.

use std::io::{IsTerminal, Write};

use anyhow::{Context, Result, ensure};
use http::Method;

use crate::cli::args;
use crate::cli::client::{Api, print_json};
use crate::cli::output::{bytes, outln, progress_bar};

pub async fn run(args::Backup { file, remote }: args::Backup) -> Result<()> {
    let api = remote.client()?;
    let to_stdout = file.as_os_str() == "-";
    ensure!(
        !to_stdout || !std::io::stdout().is_terminal(),
        "a backup is not text: redirect standard output, or name a file"
    );
    ensure!(
        !to_stdout || !api.json,
        "--json and the backup cannot both go to standard output: leave --json out, or name a file"
    );
    if to_stdout {
        // The relay has verified the copy, and a container may have nowhere to keep it for a second check.
        return download(&api, &mut std::io::stdout(), "standard output")
            .await
            .map(drop);
    }
    let cannot_write = || format!("cannot write {}", file.display());
    ensure!(
        !file.exists(),
        "{} exists already: name a new file, or remove that one",
        file.display()
    );
    // The file has a temporary name until it is complete, so that a partial backup cannot be mistaken for a
    // good one.
    let mut temporary =
        tempfile::NamedTempFile::new_in(file.with_file_name(".")).with_context(cannot_write)?;
    let written = download(&api, &mut temporary, &file.to_string_lossy()).await?;
    crate::store::verify_backup(temporary.path()).context("no backup was written")?;
    temporary
        .as_file()
        .sync_all()
        .and_then(|()| Ok(temporary.persist_noclobber(&file)?))
        .and_then(|_| std::fs::File::open(file.with_file_name("."))?.sync_all())
        .with_context(cannot_write)?;
    if api.json {
        return Ok(print_json(
            &serde_json::json!({ "file": file.to_string_lossy(), "bytes": written }).to_string(),
        )?);
    }
    Ok(outln!(
        "Wrote {} ({}). To restore it, put it in an empty data directory as hookhold.db, \
         or copy it into PostgreSQL with `hookhold migrate --from`. It holds no config and no secret.",
        file.display(),
        bytes(written)
    )?)
}

/// Returns the size of the backup.
async fn download(api: &Api, to: &mut impl Write, name: &str) -> Result<u64> {
    let cannot_write = || format!("cannot write to {name}");
    let mut response = api.download(Method::POST, "backup").await?;
    let length = response
        .head
        .headers
        .get(http::header::CONTENT_LENGTH)
        .and_then(|value| value.to_str().ok()?.parse().ok());
    let bar = progress_bar("Copying", length.unwrap_or(0), "{bytes}/{total_bytes}");
    while let Some(chunk) = response
        .chunk()
        .await
        .context("the download was interrupted, so there is no usable backup")?
    {
        to.write_all(&chunk).with_context(cannot_write)?;
        bar.inc(chunk.len() as u64);
    }
    let written = bar.position();
    bar.finish_and_clear();
    to.flush().with_context(cannot_write)?;
    Ok(written)
}
