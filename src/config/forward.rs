//! The config that `serve --forward` implies.

use std::path::Path;

use super::flags::{DEFAULT_DIR, Overrides};
use super::secret_file::generate_secret_file;
use crate::error::Error;
use crate::settings::values::DEFAULT_INGEST;
use crate::signature::SecretFormat;
use crate::source::OMNARA;

pub const SECRET_VARIABLE: &str = "OMNARA_WEBHOOK_SECRET";
pub const SECRET_FILE: &str = "omnara.secret";
const TOKEN_VARIABLE: &str = "HOOKHOLD_ADMIN_TOKEN";
const POLLING: &str = "poll = true
[sources.omnara.backfill]
token = 'env:OMNARA_API_KEY'
org = 'env:OMNARA_ORG_ID'
project = 'env:OMNARA_PROJECT_ID'
proxy = 'env'
";

/// The text of a file with one Omnara source, `omnara`, and one target, `app`.
///
/// A secret is generated only when `starting`. A new secret at a reload would not match the sender's.
pub fn forwarding(
    url: &str,
    poll: bool,
    overrides: &Overrides,
    starting: bool,
) -> Result<String, Error> {
    let is_set = |name| std::env::var_os(name).is_some();
    let secret = match is_set(SECRET_VARIABLE) {
        true => format!("env:{SECRET_VARIABLE}"),
        false => generated_secret(overrides, starting)?,
    };
    let mut text = format!("targets.app.url = {}\n", toml::Value::from(url));
    if is_set(TOKEN_VARIABLE) {
        text += &format!("admin.token = 'env:{TOKEN_VARIABLE}'\n");
    }
    text += &omnara_source(&secret);
    if poll {
        text += POLLING;
        if is_set("OMNARA_API_URL") {
            text += "api_url = 'env:OMNARA_API_URL'\n";
        }
    }
    Ok(text)
}

pub fn omnara_source(secret: &str) -> String {
    format!(
        "[sources.omnara]\nkind = '{OMNARA}'\nsecrets = [{}]\n",
        toml::Value::from(secret)
    )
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
