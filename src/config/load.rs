//! Loads a config, and assembles the settings of every module from its sections.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::changes::Outline;
use super::flags::Overrides;
use super::sections::{acme, alerts, listeners, storage};
use super::{file, forward, ineffective, labels, omnara, sources, targets, warnings};
use crate::backfill;
use crate::dispatch;
use crate::error::Error;
use crate::ingest;
use crate::ops;
use crate::route::Router;
use crate::settings::reader::{Reader, Secrets, duration};
use crate::settings::references::read_text;
use crate::source::{OMNARA, Source};
use crate::store::Location;

/// A relay's settings, checked, with their secrets read.
pub struct Config {
    pub(crate) origin: Origin,
    pub(crate) outline: Outline,
    pub(crate) fixed: Fixed,
    pub(crate) certificate: Option<Arc<rustls::ServerConfig>>,
    pub(crate) acme: Option<crate::acme::Settings>,
    pub(crate) admin_certificate: Option<Arc<rustls::ServerConfig>>,
    pub(crate) shutdown_delay: Duration,
    pub(crate) retention: Duration,
    pub(crate) ingest: ingest::Settings,
    pub(crate) admin: ops::Settings,
    pub(crate) lanes: dispatch::Settings,
    pub(crate) backfills: Vec<Arc<backfill::Settings>>,
    /// For each source, a description of where its secrets come from.
    pub(crate) secret_places: Vec<String>,
    /// Settings that are valid but probably mistakes.
    pub(crate) warnings: Vec<String>,
    /// Limits of the configured senders, which `check` prints.
    pub(crate) notes: Vec<String>,
}

/// The settings that only a restart can change.
#[derive(Clone, PartialEq)]
pub(crate) struct Fixed {
    pub ingest: SocketAddr,
    pub tls: bool,
    pub acme: bool,
    pub admin: SocketAddr,
    pub admin_tls: bool,
    pub store: Location,
}

/// Where a config came from, so that it can be read again.
#[derive(Clone)]
pub(crate) enum Origin {
    File(PathBuf, Overrides),
    Flags {
        url: String,
        poll: bool,
        overrides: Overrides,
    },
}

impl Origin {
    pub fn load_again(&self) -> Result<Config, Error> {
        match self {
            Self::File(path, overrides) => Config::load_with(path, overrides, Secrets::Read),
            Self::Flags {
                url,
                poll,
                overrides,
            } => Config::forwarding(url, *poll, overrides, false),
        }
    }

    fn overrides(&self) -> &Overrides {
        match self {
            Self::File(_, overrides) | Self::Flags { overrides, .. } => overrides,
        }
    }
}

impl Config {
    /// Reads and checks a TOML file. An error gives the line, the cause and the remedy.
    pub fn load(file: impl AsRef<Path>) -> Result<Self, Error> {
        Self::load_with(file.as_ref(), &Overrides::default(), Secrets::Read)
    }

    pub(crate) fn load_with(
        path: &Path,
        overrides: &Overrides,
        secrets: Secrets,
    ) -> Result<Self, Error> {
        let text = read_text(path).map_err(|cause| {
            Error::misconfigured(format!("{cause}. `hookhold init` writes a config"))
        })?;
        Self::parse(path, &text, overrides, secrets)
    }

    pub(super) fn parse(
        path: &Path,
        text: &str,
        overrides: &Overrides,
        secrets: Secrets,
    ) -> Result<Self, Error> {
        let reader = Reader::of_file(path, text, secrets);
        let file = reader.parse()?;
        let mut written = toml::Table::new();
        if reader.reads_secrets() {
            reader.require_variables()?;
            written = reader.parse()?;
        }
        let origin = Origin::File(path.into(), overrides.clone());
        Self::check(&reader, file, origin, Outline::new(&written, reader.base()))
    }

    /// A config with one Omnara source and one target at `url`, for `serve --forward`.
    pub(crate) fn forwarding(
        url: &str,
        poll: bool,
        overrides: &Overrides,
        starting: bool,
    ) -> Result<Self, Error> {
        let file = forward::forwarding(url, poll, overrides, starting)?;
        // Of these settings, only the secret's file can change while the relay runs.
        let secrets = Vec::from_iter(
            file.sources
                .values()
                .flat_map(|it| &it.secrets)
                .map(|it| it.as_str()),
        );
        let outline = Outline::new(
            &toml::toml! { sources.omnara.secrets = secrets },
            Path::new(""),
        );
        let origin = Origin::Flags {
            url: url.into(),
            poll,
            overrides: overrides.clone(),
        };
        Self::check(&Reader::of_flags(), file, origin, outline)
    }

    fn check(
        reader: &Reader,
        file: file::File,
        origin: Origin,
        outline: Outline,
    ) -> Result<Self, Error> {
        let overrides = origin.overrides();
        let mut sources = sources::sources(reader, &file.sources)?;
        let targets::Targets { routes, lanes } = targets::targets(reader, &file, &mut sources)?;
        warnings::about_routing(reader, &sources, &routes);
        ineffective::refuse_shared_tools(reader, &file, &routes)?;
        storage::warn_of_abandoned_directory(reader, &file.store);
        let router = Router { routes };
        let backfills = omnara::backfills(reader, &file.sources, &sources, &router)?;
        let listeners::Admin {
            address: admin_address,
            tokens,
        } = listeners::admin(reader, &file, overrides)?;
        let ingest_address =
            listeners::ingest_address(reader, &file.ingest, overrides, admin_address)?;
        let acme = acme::settings(reader, &file, ingest_address)?;
        let certificate = listeners::certificate(reader, file.ingest.tls.as_ref())?;
        let admin_certificate = listeners::certificate(reader, file.admin.tls.as_ref())?;
        let retention = storage::retention(reader, &file.store);
        Ok(Self {
            fixed: Fixed {
                ingest: ingest_address,
                tls: certificate.is_some(),
                acme: acme.is_some(),
                admin: admin_address,
                admin_tls: admin_certificate.is_some(),
                store: storage::location(reader, &file.store, overrides)?,
            },
            certificate,
            acme,
            admin_certificate,
            shutdown_delay: duration(&file.ingest.shutdown_delay, 0),
            retention,
            admin: ops::Settings {
                tokens,
                https: file.admin.tls.is_some(),
                targets: labels::labels(&file, &lanes),
                alerts: alerts::destinations(reader, &file)?,
                pull_queues: dispatch::pull_queues(&lanes),
            },
            ingest: ingest::Settings {
                keep_rejected: ingest::KeepPolicy {
                    bytes: listeners::keep_rejected(reader, &file.ingest),
                    sources: sources.len(),
                    retention,
                },
                sources,
                router,
                max_body: listeners::max_body(reader, &file.ingest)?,
                trusted_proxies: listeners::trusted_proxies(reader, &file.ingest)?,
            },
            lanes,
            backfills,
            secret_places: sources::secret_origins(reader, &file.sources),
            warnings: reader.take_warnings(),
            notes: reader.take_notes(),
            origin,
            outline,
        })
    }
}

/// What `send` needs in order to post a test event.
pub struct SenderSettings {
    pub source: Source,
    pub url: String,
}

impl SenderSettings {
    /// The settings of the relay that `serve --forward` runs with this secret.
    pub fn of_omnara_secret(secret: &str) -> Result<Self, Error> {
        let table = file::Source {
            kind: OMNARA.to_owned().into(),
            secrets: vec![secret.to_owned().into()],
            ..Default::default()
        };
        let source = sources::source(&Reader::of_flags(), &OMNARA.to_owned().into(), &table)?;
        Ok(Self {
            url: format!(
                "http://{}{}",
                crate::settings::values::DEFAULT_INGEST,
                source.path
            ),
            source,
        })
    }
}

/// Reads one source, so that the secrets of other sources and of targets need not be available. Without a
/// `name`, it is the first Omnara source, or else the only source.
pub fn sender_settings(path: &Path, name: Option<&str>) -> Result<SenderSettings, Error> {
    let text = read_text(path).map_err(Error::misconfigured)?;
    let reader = Reader::of_file(path, &text, Secrets::Read);
    let file: file::File = reader.parse()?;
    let mut tables = file.sources.iter();
    let found = match name {
        Some(wanted) => tables.find(|(name, _)| ***name == wanted),
        None => tables.find(|(_, table)| *table.kind == OMNARA || file.sources.len() == 1),
    };
    let (name, table) = found.ok_or_else(|| {
        let known = Vec::from_iter(file.sources.keys().map(|name| name.as_str())).join(", ");
        reader.error(format!("--source must name one of its sources: {known}"))
    })?;
    let source = sources::source(&reader, name, table)?;
    let mut address = reader
        .address(file.ingest.listen.as_ref())?
        .map_or(crate::settings::values::DEFAULT_INGEST, |listen| listen.0);
    if address.ip().is_unspecified() {
        address.set_ip(std::net::Ipv4Addr::LOCALHOST.into());
    }
    let domain = file
        .ingest
        .acme
        .as_ref()
        .and_then(|it| acme::domain(it.domains.first()?).ok());
    let origin = match domain {
        Some(domain) => format!("https://{domain}"),
        None if file.ingest.tls.is_some() => format!("https://{address}"),
        None => format!("http://{address}"),
    };
    Ok(SenderSettings {
        url: format!("{origin}{}", source.path),
        source,
    })
}
