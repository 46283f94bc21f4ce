//! The secret that signs the events that are sent to a local app.
//!
//! It is generated once for each user and saved, so that the local app needs to be configured only once. Its
//! form, `whsec_` and base64, is valid for every sender's scheme.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::cli::error::usage_error;
use crate::config;
use crate::signature::{self, SecretFormat};

/// Returns the secret that the user gave, or else the saved one, which it prints.
pub fn find(given: Option<&str>) -> Result<String> {
    if let Some(given) = given {
        return read_flag(given);
    }
    let random = signature::generate(SecretFormat::Base64);
    let random = random.context("the system has no source of randomness: give --secret")?;
    let new = format!("whsec_{random}");
    let saved = saved_file().context("HOME is not set");
    let saved = saved.and_then(|file| Ok((read_or_create(&file, &new)?, file)));
    let (secret, kept) = match saved {
        Ok((secret, file)) => (secret, format!("saved in {}", file.display())),
        Err(cause) => (new, format!("new for this run, because {cause}")),
    };
    writeln!(
        std::io::stderr(),
        "Give your app this local signing secret ({kept}):\n  {secret}"
    )?;
    Ok(secret)
}

pub fn read_flag(written: &str) -> Result<String> {
    let secret = config::resolve(written, Path::new(""))
        .map_err(|problem| usage_error(format!("--secret {problem}")))?;
    if secret.is_empty() {
        return Err(usage_error(
            "--secret is empty: give it a value, or leave it out to use a generated one",
        ));
    }
    Ok(secret)
}

fn saved_file() -> Option<PathBuf> {
    let directory = |name| {
        let path = PathBuf::from(std::env::var_os(name)?);
        path.is_absolute().then_some(path)
    };
    let base = directory("XDG_CONFIG_HOME").or_else(|| Some(directory("HOME")?.join(".config")));
    Some(base?.join("hookhold/local.secret"))
}

fn read_or_create(file: &Path, new: &str) -> Result<String> {
    let created = crate::store::create_private_dir(file.parent().unwrap_or(file))
        .and_then(|()| config::create_secret_file(file, new));
    // If another command has just created the file, its secret is the one to use.
    if let Err(cause) = created
        && !file.exists()
    {
        anyhow::bail!("{} cannot be written: {cause}", file.display());
    }
    let text = config::read_text(file).map_err(usage_error)?;
    let secret = text.trim();
    anyhow::ensure!(!secret.is_empty(), "{} is empty", file.display());
    Ok(secret.into())
}
