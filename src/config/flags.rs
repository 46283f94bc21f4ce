//! Settings that come from command-line flags, including the whole config that `serve --forward` implies.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::file;
use crate::error::Error;
use crate::settings::references;
use crate::settings::values::{Address, DEFAULT_INGEST};
use crate::signature::{self, SecretFormat};
use crate::source::OMNARA;

pub const SECRET_VARIABLE: &str = "OMNARA_WEBHOOK_SECRET";
pub const SECRET_FILE: &str = "omnara.secret";
pub const DEFAULT_DIR: &str = "hookhold-data";
const TOKEN_VARIABLE: &str = "HOOKHOLD_ADMIN_TOKEN";

/// Flags that override the config file.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Overrides {
    /// Where to accept webhooks [default: 127.0.0.1:8080]
    #[arg(long, value_name = "ADDRESS")]
    pub listen: Option<Address>,
    /// Where to serve the dashboard, the API and metrics [default: 127.0.0.1:8081]
    #[arg(long, value_name = "ADDRESS")]
    pub admin_listen: Option<Address>,
    /// Where to keep events [default: hookhold-data]
    #[arg(long, value_name = "DIR", value_parser = directory)]
    pub data_dir: Option<PathBuf>,
}

/// A shell does not expand `~` after `=`, and neither does a service manager.
fn directory(written: &str) -> Result<PathBuf, String> {
    references::refuse_unexpanded(written)
        .map_err(|_| "it has a variable that was not expanded: write the full path")?;
    references::resolve_path(written, Path::new("")).map_err(|problem| format!("it {problem}"))
}

/// The equivalent of a file with one Omnara source, `omnara`, and one target, `app`.
///
/// A secret is generated only when `starting`. A new secret at a reload would not match the sender's.
pub fn forwarding(
    url: &str,
    poll: bool,
    overrides: &Overrides,
    starting: bool,
) -> Result<file::File, Error> {
    let from_environment = |name| std::env::var_os(name).map(|_| format!("env:{name}"));
    let secret = from_environment(SECRET_VARIABLE)
        .map_or_else(|| generated_secret(overrides, starting), Ok)?;
    let source = file::Source {
        kind: OMNARA.to_owned().into(),
        secrets: vec![secret.into()],
        poll,
        backfill: poll.then(|| file::Backfill {
            api_url: from_environment("OMNARA_API_URL").map(Into::into),
            token: "env:OMNARA_API_KEY".to_owned().into(),
            org: "env:OMNARA_ORG_ID".to_owned().into(),
            project: "env:OMNARA_PROJECT_ID".to_owned().into(),
            proxy: Some("env".to_owned().into()),
            ..Default::default()
        }),
        ..Default::default()
    };
    let target = file::Target {
        url: Some(url.to_owned().into()),
        ..Default::default()
    };
    Ok(file::File {
        admin: file::Admin {
            token: from_environment(TOKEN_VARIABLE).map(Into::into),
            ..Default::default()
        },
        sources: [("omnara".to_owned().into(), source)].into(),
        targets: [("app".to_owned().into(), target)].into(),
        ..Default::default()
    })
}

fn generated_secret(overrides: &Overrides, starting: bool) -> Result<String, Error> {
    let address = overrides.listen.map_or(DEFAULT_INGEST, |listen| listen.0);
    if !address.ip().is_loopback() {
        return Err(Error::misconfigured(format!(
            "{SECRET_VARIABLE} is not set, and {address} is open to the network: export the subscription's signing \
             secret, or make one with `openssl rand -base64 32`"
        )));
    }
    let dir = overrides
        .data_dir
        .as_deref()
        .unwrap_or(Path::new(DEFAULT_DIR));
    let file = dir.join(SECRET_FILE);
    let generate = || {
        crate::store::create_private_dir(dir)
            .and_then(|()| generate_secret_file(&file, SecretFormat::Base64))
    };
    starting.then(generate).transpose().map_err(|error| {
        Error::failed(format!(
            "cannot write {}: {error}. Choose a --data-dir that this user can write",
            file.display()
        ))
    })?;
    Ok(format!("file:{}", file.display()))
}

/// Writes a random secret to the file, unless the file exists.
pub fn generate_secret_file(file: &Path, format: SecretFormat) -> io::Result<()> {
    let secret = signature::generate(format)
        .ok_or_else(|| io::Error::other("the system has no source of randomness"))?;
    create_secret_file(file, &secret)
}

/// Writes a secret atomically to a file that only its owner can read. An existing file is kept.
pub fn create_secret_file(file: &Path, secret: &str) -> io::Result<()> {
    if !file.exists() {
        let mut temporary = tempfile::NamedTempFile::new_in(file.with_file_name("."))?;
        writeln!(temporary, "{secret}")?;
        temporary.as_file().sync_all()?;
        temporary.persist_noclobber(file)?;
        std::fs::File::open(file.with_file_name("."))?.sync_all()?;
    }
    Ok(())
}
