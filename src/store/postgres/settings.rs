//! The settings of a PostgreSQL store.
//!
//! Each of libpq's parameters either has the effect that it has for `psql`, or is refused by name. One that
//! asks for a security check is never ignored.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio_postgres::Config;
use tokio_postgres::config::{Host, SslMode, TargetSessionAttrs};

use super::trust::{Check, Trust};
use super::url::{Parameter, Parameters, UrlError};
use crate::text;

/// `Config` hides its password when it is printed.
#[derive(Clone, Debug, PartialEq)]
pub struct PostgresSettings {
    /// One for each host, in the order in which they are tried. There is at least one.
    pub hosts: Vec<Config>,
    pub(super) random_order: bool,
    /// How long connecting to one host may take, including TLS and authentication.
    pub(super) connect_timeout: Duration,
    pub(super) trust: Trust,
    pub max_size: Option<u64>,
}

/// What to do with a parameter that is not about hosts or TLS verification.
enum Handling {
    /// tokio-postgres implements it, under this name.
    PassOn(&'static str),
    /// It has no effect on a client such as hookhold.
    Ignore,
    Refuse(&'static str),
}

fn handling(name: &str, value: &str) -> Handling {
    const PASSED_ON: [&str; 13] = [
        "application_name",
        "channel_binding",
        "connect_timeout",
        "dbname",
        "keepalives",
        "keepalives_idle",
        "keepalives_interval",
        "keepalives_retries",
        "options",
        "password",
        "sslnegotiation",
        "tcp_user_timeout",
        "user",
    ];
    match (name, value) {
        ("keepalives_count", _) => Handling::PassOn("keepalives_retries"),
        ("target_session_attrs", "any" | "read-write" | "primary")
        | ("gssencmode", "disable" | "prefer")
        | ("sslcertmode", "disable" | "allow")
        | ("ssl_min_protocol_version", "TLSv1" | "TLSv1.1" | "TLSv1.2")
        | ("ssl_max_protocol_version", "TLSv1.3")
        | ("sslsni", "1")
        // hookhold always talks UTF-8 to the server, and has no terminal to convert text for.
        | ("client_encoding" | "fallback_application_name" | "sslcompression", _)
        | ("krbsrvname" | "gsslib" | "gssdelegation", _) => Handling::Ignore,
        ("target_session_attrs", _) => Handling::Refuse("but hookhold must write: use primary or read-write"),
        ("gssencmode", _) => Handling::Refuse("but hookhold has no GSSAPI: use sslmode=verify-full instead"),
        ("sslcert" | "sslkey" | "sslpassword" | "sslcertmode", _) => {
            Handling::Refuse("but hookhold cannot present a client certificate: use a password instead")
        }
        ("passfile" | "service", _) => {
            Handling::Refuse("but hookhold does not read that file: put its values in the URL instead")
        }
        _ => match PASSED_ON.into_iter().find(|known| *known == name) {
            Some(name) => Handling::PassOn(name),
            None => Handling::Refuse("which hookhold does not support: remove it"),
        },
    }
}

/// Formats one pair of libpq's `name='value'` syntax.
fn pair(name: &str, value: &str) -> String {
    format!(
        " {name}='{}'",
        value.replace('\\', r"\\").replace('\'', r"\'")
    )
}

impl PostgresSettings {
    pub fn new(url: &str, ca_file: Option<PathBuf>) -> Result<Self, UrlError> {
        Self::with_environment(url, ca_file, &|name| std::env::var(name).ok())
    }

    pub fn with_environment(
        url: &str,
        ca_file: Option<PathBuf>,
        environment: &dyn Fn(&str) -> Option<String>,
    ) -> Result<Self, UrlError> {
        let mut parameters = Parameters::parse(url, environment)?;
        let default_root =
            environment("HOME").map(|home| Path::new(&home).join(".postgresql/root.crt"));
        let default_root = default_root.filter(|file| file.exists());
        let is_remote = names_another_machine(&parameters);
        let (ssl_mode, trust) = tls(&mut parameters, ca_file, default_root, is_remote)?;
        let addresses = addresses(&mut parameters)?;
        let random_order = parameters
            .take("load_balance_hosts")
            .is_some_and(|value| value == "random");
        // With a second @, what was read as a parameter may be part of a password, so it must not be named.
        let is_ambiguous = url.matches('@').count() > 1;
        let common = client_parameters(parameters).map_err(|error| {
            if is_ambiguous {
                UrlError::Ambiguous
            } else {
                error
            }
        })?;

        let several = addresses.len() > 1;
        let mut connect_timeout = Duration::from_secs(if several { 2 } else { 10 });
        let mut hosts = Vec::new();
        for address in addresses {
            let config = format!("{address}{common}").parse::<Config>();
            let mut config = config.map_err(|_| UrlError::InvalidAddress)?;
            config.ssl_mode(ssl_mode);
            // A single name can lead to a standby too, and a connection to it would outlast the failover.
            config.target_session_attrs(TargetSessionAttrs::ReadWrite);
            if config.get_application_name().is_none() {
                config.application_name("hookhold");
            }
            match config.get_connect_timeout() {
                Some(&chosen) => connect_timeout = chosen,
                None => _ = config.connect_timeout(Duration::from_secs(2)),
            }
            if config.get_tcp_user_timeout().is_none() {
                config.tcp_user_timeout(Duration::from_secs(10));
            }
            if !common.contains(" keepalives_idle=") {
                config.keepalives_idle(Duration::from_secs(15));
            }
            hosts.push(config);
        }
        Ok(Self {
            hosts,
            random_order,
            connect_timeout,
            trust,
            max_size: None,
        })
    }

    /// Says what and where the store is, without credentials.
    pub fn describe(&self) -> String {
        format!("PostgreSQL at {}", self.address())
    }

    pub(super) fn address(&self) -> String {
        let hosts = self
            .hosts
            .iter()
            .map(host_and_port)
            .collect::<Vec<_>>()
            .join(",");
        let dbname = self.hosts.first().and_then(Config::get_dbname);
        format!("{hosts}/{}", dbname.unwrap_or_default())
    }
}

/// The connection goes to `hostaddr` if there is one, and otherwise to `host`.
fn names_another_machine(parameters: &Parameters) -> bool {
    let is_local = |host: &str| {
        host.starts_with(['/', '@'])
            || host.eq_ignore_ascii_case("localhost")
            || host
                .parse()
                .is_ok_and(|ip: IpAddr| ip.to_canonical().is_loopback())
    };
    let hosts = parameters.0.get("hostaddr").or(parameters.0.get("host"));
    hosts.is_some_and(|hosts| !hosts.value.split(',').all(is_local))
}

pub fn host_and_port(config: &Config) -> String {
    let host = config
        .get_hosts()
        .first()
        .map_or_else(String::new, |host| match host {
            Host::Tcp(name) => name.clone(),
            Host::Unix(dir) => dir.display().to_string(),
        });
    format!("{host}:{}", config.get_ports().first().unwrap_or(&5432))
}

/// The parameters of each host.
fn addresses(parameters: &mut Parameters) -> Result<Vec<String>, UrlError> {
    let mut list = |name| {
        let values = parameters.take(name);
        values
            .iter()
            .flat_map(|list| list.split(','))
            .map(String::from)
            .collect::<Vec<_>>()
    };
    let [hosts, ip_addresses, ports] = ["host", "hostaddr", "port"].map(&mut list);
    let hosts = if hosts.is_empty() {
        &ip_addresses
    } else {
        &hosts
    };
    if hosts.is_empty() || hosts.iter().any(String::is_empty) {
        return Err(UrlError::NoHost);
    }
    if ![0, 1, hosts.len()].contains(&ports.len())
        || ![0, hosts.len()].contains(&ip_addresses.len())
    {
        return Err(UrlError::UnevenLists);
    }
    let address = |(at, host): (usize, &String)| {
        let port = ports
            .get(at)
            .or(ports.first())
            .map(|port| pair("port", port));
        let ip_address = ip_addresses
            .get(at)
            .map(|address| pair("hostaddr", address));
        pair("host", host) + &port.unwrap_or_default() + &ip_address.unwrap_or_default()
    };
    Ok(hosts.iter().enumerate().map(address).collect())
}

/// Formats the remaining parameters for tokio-postgres.
fn client_parameters(parameters: Parameters) -> Result<String, UrlError> {
    let mut formatted = String::new();
    for (name, Parameter { value, variable }) in parameters.0 {
        let refuse = |why| {
            let name = text::line(&name, 40);
            match variable {
                Some(variable) => UrlError::Variable {
                    name,
                    variable,
                    why,
                },
                None => UrlError::Parameter { name, why },
            }
        };
        match handling(&name, &value) {
            Handling::PassOn(name) if pair(name, &value).parse::<Config>().is_ok() => {
                formatted += &pair(name, &value)
            }
            Handling::PassOn(_) => {
                return Err(refuse(
                    "with a value that is not valid: correct it or remove it",
                ));
            }
            Handling::Ignore => {}
            Handling::Refuse(why) => return Err(refuse(why)),
        }
    }
    Ok(formatted)
}

fn tls(
    parameters: &mut Parameters,
    ca_file: Option<PathBuf>,
    default_root: Option<PathBuf>,
    is_remote: bool,
) -> Result<(SslMode, Trust), UrlError> {
    let root = parameters.take("sslrootcert");
    let system_roots = root.as_deref() == Some("system");
    // Naming a root in hookhold's own way asks for the strictest mode, which the environment cannot weaken.
    let strict = ca_file.is_some() || system_roots;
    let mode = parameters
        .0
        .remove("sslmode")
        .filter(|parameter| !strict || parameter.variable.is_none());
    let default_mode = match parameters.take("requiressl") {
        _ if strict => "verify-full",
        Some(required) if required == "1" => "require",
        // libpq would send the password and every event to whoever answers.
        _ if is_remote => "verify-full",
        _ => "prefer",
    };
    let mode = mode
        .as_ref()
        .map_or(default_mode, |parameter| &parameter.value);
    if mode == "disable" && ca_file.is_some() {
        return Err(UrlError::UnusedCaFile);
    }
    // libpq also tries the default root in the weaker modes, but there it goes on without TLS if that fails.
    let default_root = default_root.filter(|_| !["allow", "prefer"].contains(&mode));
    let roots = ca_file.or(root
        .map(PathBuf::from)
        .or(default_root)
        .filter(|_| !system_roots));
    let if_rooted = if strict || roots.is_some() {
        Check::Issuer
    } else {
        Check::Nothing
    };
    let (mode, check) = match mode {
        "disable" => (SslMode::Disable, Check::Nothing),
        "allow" | "prefer" => (SslMode::Prefer, if_rooted),
        "require" => (SslMode::Require, if_rooted),
        "verify-ca" => (SslMode::Require, Check::Issuer),
        "verify-full" => (SslMode::Require, Check::IssuerAndName),
        _ => {
            return Err(UrlError::UnknownSslMode);
        }
    };
    // The system's roots vouch for anyone's server, so they prove nothing unless the name is checked too.
    let check = if check == Check::Issuer && roots.is_none() {
        Check::IssuerAndName
    } else {
        check
    };
    Ok((mode, Trust { check, roots }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(rest: &str, variables: &[(&str, &str)]) -> Result<PostgresSettings, String> {
        let environment = |name: &str| {
            variables
                .iter()
                .find(|pair| pair.0 == name)
                .map(|pair| pair.1.to_owned())
        };
        PostgresSettings::with_environment(&format!("postgres://{rest}"), None, &environment)
            .map_err(|error| error.to_string())
    }

    #[test]
    fn a_password_is_neither_read_as_parameters_nor_shown() {
        let settings = parse("me:hid%3Fsslmode='disable@db/hooks", &[]).unwrap();
        assert_eq!(
            settings.hosts[0].get_password(),
            Some(&b"hid?sslmode='disable"[..])
        );
        assert_eq!(settings.hosts[0].get_ssl_mode(), SslMode::Require);
        for rest in [
            "me:hid@den@db/hooks",
            "db/hooks?user=me@corp&password=hid",
            "db?password=hid@den",
            "me:p@ss?hid=den@db/hooks",
        ] {
            assert!(parse(rest, &[]).unwrap_err().contains("%40"));
        }
        for rest in ["me:hid%40den@db/hooks", "me@db/hooks?password=hid"] {
            assert_eq!(
                parse(rest, &[]).unwrap().describe(),
                "PostgreSQL at db:5432/hooks"
            );
        }
    }

    #[test]
    fn another_machine_is_verified_unless_the_url_chooses_otherwise() {
        let verified = (SslMode::Require, Check::IssuerAndName);
        let unverified = (SslMode::Prefer, Check::Nothing);
        for (rest, expected) in [
            ("db/hooks", verified),
            ("localhost,10.0.0.1/hooks", verified),
            ("localhost/hooks?hostaddr=10.0.0.1", verified),
            ("db/hooks?sslmode=prefer", unverified),
            ("localhost,127.0.0.2,[::1]/hooks", unverified),
            ("/hooks?host=/run/pg", unverified),
        ] {
            let settings = parse(rest, &[]).unwrap();
            assert_eq!(
                (settings.hosts[0].get_ssl_mode(), settings.trust.check),
                expected,
                "{rest}"
            );
        }
    }

    #[test]
    fn the_systems_roots_are_never_trusted_without_the_name() {
        for query in [
            "sslmode=verify-ca",
            "sslrootcert=system",
            "sslmode=require&sslrootcert=system",
            "ssl%6Dode=verify%2Dfull",
        ] {
            let settings = parse(&format!("db/hooks?{query}"), &[]).unwrap();
            assert_eq!(
                settings.trust,
                Trust {
                    check: Check::IssuerAndName,
                    roots: None
                }
            );
        }
    }

    #[test]
    fn the_environment_supplies_what_the_url_leaves_out() {
        let variables = [
            ("PGPASSWORD", "hidden"),
            ("PGSSLMODE", "verify-full"),
            ("PGUSER", "other"),
            ("PGPORT", "6"),
        ];
        let settings = parse("me@db/hooks", &variables).unwrap();
        let config = &settings.hosts[0];
        assert_eq!(
            (config.get_user(), config.get_password()),
            (Some("me"), Some(&b"hidden"[..]))
        );
        assert_eq!(
            (config.get_ports(), settings.trust.check),
            (&[6][..], Check::IssuerAndName)
        );
        assert_eq!(
            parse("db?sslmode=require", &variables).unwrap().trust.check,
            Check::Nothing
        );
        let weakened = parse("db?sslrootcert=system", &[("PGSSLMODE", "disable")]).unwrap();
        assert_eq!(weakened.trust.check, Check::IssuerAndName);
    }

    #[test]
    fn parameters_that_psql_takes_are_accepted() {
        let query = "ssl=true&gssencmode=disable&client_encoding=LATIN1&target_session_attrs=primary&keepalives_count=3";
        let settings = parse(&format!("one:1,[::1],three/hooks?{query}"), &[]).unwrap();
        assert_eq!(settings.address(), "one:1,::1:5432,three:5432/hooks");
        assert_eq!(settings.hosts[2].get_ssl_mode(), SslMode::Require);
        assert_eq!(
            settings.hosts[2].get_target_session_attrs(),
            TargetSessionAttrs::ReadWrite
        );
        assert_eq!(
            parse("/hooks?host=/run/pg", &[]).unwrap().address(),
            "/run/pg:5432/hooks"
        );
    }

    #[test]
    fn a_parameter_that_cannot_be_honoured_is_refused_by_name() {
        for parameter in [
            "gssencmode=require",
            "sslcrl=revoked.pem",
            "requirepeer=postgres",
            "require_auth=scram-sha-256",
            "sslcert=me.pem",
            "target_session_attrs=standby",
            "ssl_min_protocol_version=TLSv1.3",
            "keepalives=maybe",
            "pgbouncer=true",
        ] {
            let (name, value) = parameter.split_once('=').unwrap();
            let error = parse(&format!("db/hooks?{parameter}"), &[]).unwrap_err();
            assert!(
                error.contains(name) && !error.contains(&format!("={value}")),
                "{error}"
            );
        }
        assert!(
            parse("db", &[("PGSSLCRL", "revoked.pem")])
                .unwrap_err()
                .contains("PGSSLCRL")
        );
    }
}
