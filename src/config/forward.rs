//! The config that `serve --forward` implies.

use std::path::Path;

use super::file;
use super::flags::{DEFAULT_DIR, Overrides};
use super::secret_file::generate_secret_file;
use crate::error::Error;
use crate::settings::values::DEFAULT_INGEST;
use crate::signature::SecretFormat;
use crate::source::OMNARA;

pub const SECRET_VARIABLE: &str = "OMNARA_WEBHOOK_SECRET";
pub const SECRET_FILE: &str = "omnara.secret";
const TOKEN_VARIABLE: &str = "HOOKHOLD_ADMIN_TOKEN";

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
