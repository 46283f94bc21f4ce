//! Reads a PostgreSQL URL and the `PG*` environment variables into parameters, by libpq's rules.

use std::collections::BTreeMap;

use percent_encoding::percent_decode_str;

/// The variables that supply a parameter that the URL leaves out.
const VARIABLES: [(&str, &str); 25] = [
    ("application_name", "PGAPPNAME"),
    ("channel_binding", "PGCHANNELBINDING"),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("dbname", "PGDATABASE"),
    ("gssencmode", "PGGSSENCMODE"),
    ("host", "PGHOST"),
    ("hostaddr", "PGHOSTADDR"),
    ("load_balance_hosts", "PGLOADBALANCEHOSTS"),
    ("options", "PGOPTIONS"),
    ("password", "PGPASSWORD"),
    ("port", "PGPORT"),
    ("require_auth", "PGREQUIREAUTH"),
    ("requirepeer", "PGREQUIREPEER"),
    ("requiressl", "PGREQUIRESSL"),
    ("service", "PGSERVICE"),
    ("ssl_min_protocol_version", "PGSSLMINPROTOCOLVERSION"),
    ("sslcert", "PGSSLCERT"),
    ("sslcrl", "PGSSLCRL"),
    ("sslcrldir", "PGSSLCRLDIR"),
    ("sslkey", "PGSSLKEY"),
    ("sslmode", "PGSSLMODE"),
    ("sslnegotiation", "PGSSLNEGOTIATION"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("target_session_attrs", "PGTARGETSESSIONATTRS"),
    ("user", "PGUSER"),
];

/// Each message completes the sentence "the URL …", and never quotes a value.
#[derive(Debug, thiserror::Error)]
pub enum UrlError {
    #[error(
        "is not a PostgreSQL URL: write postgres://user:password@host/database, with special characters percent-encoded"
    )]
    Unreadable,
    #[error(
        "can be read in two ways: in a user or a password, write @ as %40, / as %2F and ? as %3F"
    )]
    Ambiguous,
    #[error("has a parameter with no value: write each as name=value")]
    NoValue,
    #[error(
        "names no host: write postgres://user:password@host/database, or add ?host=/socket/directory"
    )]
    NoHost,
    #[error(
        "has lists of different lengths in host, hostaddr and port: give one of each for every host"
    )]
    UnevenLists,
    #[error("has a port or a hostaddr that is not valid")]
    InvalidAddress,
    #[error("has the parameter {name}, {why}")]
    Parameter { name: String, why: &'static str },
    #[error("gets the parameter {name} from {variable}, {why}")]
    Variable {
        name: String,
        variable: &'static str,
        why: &'static str,
    },
    #[error("has sslmode=disable, so ca_file has no effect: remove one")]
    UnusedCaFile,
    #[error(
        "has an unknown sslmode, or PGSSLMODE has: use disable, prefer, require, verify-ca or verify-full"
    )]
    UnknownSslMode,
}

pub struct Parameter {
    pub value: String,
    /// The environment variable that gave the value, if the URL did not.
    pub variable: Option<&'static str>,
}

#[derive(Default)]
pub struct Parameters(pub BTreeMap<String, Parameter>);

impl Parameters {
    pub fn parse(
        url: &str,
        environment: &dyn Fn(&str) -> Option<String>,
    ) -> Result<Self, UrlError> {
        let rest = ["postgres://", "postgresql://"]
            .into_iter()
            .find_map(|scheme| url.strip_prefix(scheme));
        let rest = rest.ok_or(UrlError::Unreadable)?;
        let (location, query) = rest.split_once('?').unwrap_or((rest, ""));
        let misplaced = rest
            .split_once('@')
            .is_some_and(|(before, _)| before.contains(['/', '?']));
        if misplaced || location.matches('@').count() > 1 {
            // Part of a password could be read as the host, and so be shown in a message.
            return Err(UrlError::Ambiguous);
        }
        let (credentials, location) = location.split_once('@').unwrap_or(("", location));
        let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
        let (addresses, dbname) = location.split_once('/').unwrap_or((location, ""));
        let (hosts, ports): (Vec<_>, Vec<_>) = addresses.split(',').map(split_address).unzip();
        let [hosts, ports] = [hosts, ports].map(|list| {
            if list.concat().is_empty() {
                String::new()
            } else {
                list.join(",")
            }
        });

        let mut parameters = Self::default();
        let positional = [
            ("user", user),
            ("password", password),
            ("host", &hosts),
            ("port", &ports),
            ("dbname", dbname),
        ];
        for (name, value) in positional {
            parameters.set(name, value)?;
        }
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            match pair.split_once('=').ok_or(UrlError::NoValue)? {
                // libpq accepts this for the sake of URLs that were written for JDBC.
                ("ssl", "true") => parameters.set("sslmode", "require")?,
                (name, value) => parameters.set(name, value)?,
            }
        }
        for (name, variable) in VARIABLES {
            if let Some(value) = environment(variable).filter(|value| !value.is_empty()) {
                parameters.0.entry(name.into()).or_insert(Parameter {
                    value,
                    variable: Some(variable),
                });
            }
        }
        Ok(parameters)
    }

    fn set(&mut self, name: &str, value: &str) -> Result<(), UrlError> {
        let decode = |text| {
            percent_decode_str(text)
                .decode_utf8()
                .map_err(|_| UrlError::Unreadable)
        };
        if !value.is_empty() {
            self.0.insert(
                decode(name)?.into(),
                Parameter {
                    value: decode(value)?.into(),
                    variable: None,
                },
            );
        }
        Ok(())
    }

    pub fn take(&mut self, name: &str) -> Option<String> {
        self.0.remove(name).map(|parameter| parameter.value)
    }
}

/// Splits `host:port` or `[IPv6 address]:port`. The port may be missing.
fn split_address(address: &str) -> (&str, &str) {
    match address
        .strip_prefix('[')
        .and_then(|rest| rest.split_once(']'))
    {
        Some((host, rest)) => (host, rest.trim_start_matches(':')),
        None => address.split_once(':').unwrap_or((address, "")),
    }
}
