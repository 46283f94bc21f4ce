//! `serve`: the relay as a process, with its signals and its first words.

use std::io::Write;
use std::path::Path;

use anyhow::Result;
use rustix::process::{Resource, Signal, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};

use super::Logged;
use super::args::{DEFAULT_CONFIG, LogFormat, Serve};
use crate::source::OMNARA;
use crate::store::Location;
use crate::{Clock, Config, Error, Relay, telemetry};

pub async fn run(args: Serve) -> Result<()> {
    let json = args.log_format == LogFormat::Json;
    telemetry::start_logs(args.log_level, json);
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    let _ = setrlimit(Resource::Nofile, limit);

    let mut signals = Signals::listen()?;
    let served = async {
        let config = load(&args)?;
        let greeting = Greeting::of(&config);
        let relay = Relay::start(config, Clock::default()).await?;
        greeting.print(&relay, json);
        let stop = async {
            signals.until_stop(|| reload(&relay, &args)).await;
            // A second signal ends the delay.
            tokio::select! {
                () = relay.linger() => {}
                () = signals.until_stop(|| {}) => {}
            }
        };
        relay.run_then_stop(stop).await
    };
    served.await.map_err(|error| {
        if json {
            tracing::error!("{error}");
            return Logged(error).into();
        }
        error.into()
    })
}

fn load(args: &Serve) -> Result<Config, Error> {
    let config = match (&args.forward, &args.config) {
        (Some(url), _) => Config::forwarding(url, &args.overrides),
        (None, None) if !Path::new(DEFAULT_CONFIG).exists() => Err(Error::misconfigured(
            "there is no hookhold.toml here. Give --forward URL to run without one, or write one with `hookhold init`",
        )),
        (None, file) => {
            Config::load_with(file.as_deref().unwrap_or(Path::new(DEFAULT_CONFIG)), &args.overrides)
        }
    }?;
    config.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    Ok(config)
}

fn reload(relay: &Relay, args: &Serve) {
    match load(args) {
        Ok(config) => {
            relay.reload(config);
            tracing::info!("reloaded the config");
        }
        Err(error) => tracing::error!("cannot reload, so the old config stays in force: {error}"),
    }
}

struct Signals {
    terminate: tokio::signal::unix::Signal,
    interrupt: tokio::signal::unix::Signal,
    hangup: tokio::signal::unix::Signal,
}

impl Signals {
    fn listen() -> std::io::Result<Self> {
        // Unhandled, a write past the file size limit would kill the process rather than fail.
        drop(signal(SignalKind::from_raw(Signal::XFSZ.as_raw()))?);
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
            hangup: signal(SignalKind::hangup())?,
        })
    }

    async fn until_stop(&mut self, reload: impl Fn()) {
        loop {
            tokio::select! {
                _ = self.terminate.recv() => return,
                _ = self.interrupt.recv() => return,
                _ = self.hangup.recv() => reload(),
            }
        }
    }
}

/// Where things are, and what to do next.
pub struct Greeting {
    scheme: &'static str,
    /// Each source's name and kind, its path, and where its secrets are.
    sources: Vec<(String, String, String)>,
    targets: Vec<String>,
    data: String,
    /// The path and the secret of the first Omnara source.
    omnara: Option<(String, String)>,
}

impl Greeting {
    pub fn of(config: &Config) -> Self {
        let sources = config.ingest.sources.iter().zip(&config.secret_places);
        let secret =
            |place: &String| if place.is_empty() { "no secret".into() } else { format!("secret in {place}") };
        let omnara =
            sources.clone().find(|(source, place)| source.kind.name == OMNARA.name && !place.is_empty());
        Self {
            scheme: if config.fixed.tls { "https" } else { "http" },
            omnara: omnara.map(|(source, place)| (source.path.clone(), place.clone())),
            sources: sources
                .map(|(source, place)| (source.name.to_string(), source.path.clone(), secret(place)))
                .collect(),
            targets: config.admin.targets.iter().map(|it| format!("{} at {}", it.name, it.origin)).collect(),
            data: match &config.fixed.store {
                Location::Sqlite(settings) => std::path::absolute(settings.file())
                    .unwrap_or_else(|_| settings.file())
                    .display()
                    .to_string(),
                Location::Postgres(settings) => settings.place(),
            },
        }
    }

    pub fn lines(&self, ingest: std::net::SocketAddr, admin: std::net::SocketAddr) -> String {
        let sources = self.sources.iter().map(|(name, path, secret)| {
            format!("  source     {name} at {}://{ingest}{path}, {secret}", self.scheme)
        });
        let targets = self.targets.iter().map(|target| format!("  target     {target}"));
        let rest = [format!("  data       {}", self.data), format!("  dashboard  http://{admin}/")];
        Vec::from_iter(sources.chain(targets).chain(rest)).join("\n")
    }

    fn print(&self, relay: &Relay, json: bool) {
        let (version, ingest, admin) =
            (env!("CARGO_PKG_VERSION"), relay.ingest_address(), relay.admin_address());
        if json {
            return tracing::info!(version, %ingest, %admin, data = self.data, "listening");
        }
        let next = self.omnara.as_ref().map(|(path, secret)| {
            format!(
                "In Omnara, add a webhook whose URL is https://<a public name for this listener>{path},\n\
                 and whose signing secret is the value in {secret}.\nTo try it now: hookhold send\n"
            )
        });
        let greeting = format!(
            "hookhold {version} is listening\n{}\n{}",
            self.lines(ingest, admin),
            next.unwrap_or_default()
        );
        let _ = std::io::stderr().write_all(greeting.as_bytes());
    }
}
