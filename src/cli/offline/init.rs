//! The `init` command, which writes a config for one kind of sender. The config is valid without editing, because
//! a secret is generated if none is set.

use std::io::Write;

use anyhow::{Context, Result, ensure};

use crate::cli::args::Init;
use crate::cli::output::outln;
use crate::config::generate_secret_file;
use crate::source::{HMAC, Kind, Protocol, TOKEN, find_kind};

const TEMPLATE: &str = include_str!("hookhold.toml");

const OMNARA_KEYS: &str = r#"# The event types of the subscription. Gaps are detected only if it has all four timeline types.
# events = ["agent_input", "model_output", "tool_result", "context_checkpoint", "tool_call_update"]

# Fetch from Omnara's API the events that were missed while the relay was down. It needs `events` above.
# [sources.omnara.backfill]
# token = "env:OMNARA_API_KEY"
# org = "org_..."
# project = "proj_..."
"#;

const HMAC_KEYS: &str = r#"# Describe the sender's scheme. The encoding may also be "base64", and the hash "sha1" or "sha512".
signature = { header = "x-signature", prefix = "sha256=", encoding = "hex", hash = "sha256" }
# timestamp = { header = "x-timestamp", unit = "s" }
# signed = "{timestamp}.{body}"  # default "{body}"; also {id}, {method} and {url}
"#;

const TOKEN_KEYS: &str = r#"token_header = "authorization"   # with or without "Bearer"
# token_query = "token"
"#;

const LOCATOR_KEYS: &str = r#"type = "body.type"               # or "header.NAME"; targets select events by it
# id = "body.event_id"           # likewise; it must be unique to each event, because repeats are dropped
"#;

pub fn run(Init { config, kind }: &Init) -> Result<()> {
    let kind = find_kind(kind).context("this kind of source is not known")?;
    let name = config.display();
    ensure!(
        !config.exists(),
        "{name} exists already: edit it, or name another with --config"
    );
    let secret_kind = if kind.secret_format.is_public_key() {
        "PUBLIC_KEY"
    } else {
        "SECRET"
    };
    let variable = format!(
        "{}_WEBHOOK_{secret_kind}",
        kind.name.to_uppercase().replace('-', "_")
    );
    let secret = if std::env::var_os(&variable).is_some() {
        format!("env:{variable}")
    } else {
        let file_name = format!("{}.secret", kind.name);
        let file = config.with_file_name(&file_name);
        generate_secret_file(&file, kind.secret_format)
            .with_context(|| format!("cannot write {}", file.display()))?;
        outln!("{}", secret_advice(&kind, &file.display().to_string()))?;
        format!("file:{file_name}")
    };
    let ordering = if kind.is_omnara() {
        "order = \"agent\"                # deliver each agent's events one at a time, in sequence order"
    } else {
        "order_by = \"data.customer\"     # deliver events with the same value one at a time, in order of receipt"
    };
    let text = TEMPLATE
        .replace("@KIND@", kind.name)
        .replace("@SECRET@", &secret)
        .replace("@SOURCE_KEYS@\n", &source_keys(&kind))
        .replace(
            "@EVENTS@",
            if kind.is_omnara() {
                "tool_call_update"
            } else {
                "invoice.*"
            },
        )
        .replace("@ORDERING@", ordering);
    let written =
        std::fs::File::create_new(config).and_then(|mut file| file.write_all(text.as_bytes()));
    written.with_context(|| format!("cannot write {name}"))?;
    Ok(outln!(
        "Wrote {name}. Set your app's url in it, then run: hookhold serve --config {name}"
    )?)
}

fn secret_advice(kind: &Kind, file: &str) -> String {
    if kind.is_omnara() {
        format!("The signing secret to give Omnara is in {file}. Keep it out of version control.")
    } else if kind.secret_format.is_public_key() {
        format!(
            "{file} holds a placeholder that verifies nothing. Replace it with the public key from the sender's settings."
        )
    } else {
        format!(
            "{file} holds a new random secret. Give it to the sender, or replace it with the one that the sender issued. \
             Keep it out of version control."
        )
    }
}

fn source_keys(kind: &Kind) -> String {
    match (kind.name, kind.protocol) {
        (HMAC, _) => [HMAC_KEYS, LOCATOR_KEYS].concat(),
        (TOKEN, _) => [TOKEN_KEYS, LOCATOR_KEYS].concat(),
        (_, Protocol::Omnara) => OMNARA_KEYS.into(),
        (_, Protocol::Meta) => {
            let token = hex::encode(fastrand::u128(..).to_be_bytes());
            format!(
                "# Enter this in Meta's webhook settings. It is used only to verify the URL.\nverify_token = \"{token}\"\n"
            )
        }
        (name, _) if kind.signs_url() => format!(
            "# This sender signs the URL, so set this to exactly the URL that it posts to.\n\
             public_url = \"https://hooks.example.com/webhooks/{name}\"\n"
        ),
        _ => "# forward_headers = [\"x-request-id\"]  # in addition to the sender's own\n".into(),
    }
}
