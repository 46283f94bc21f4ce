//! The URLs of PostgreSQL and of the brokers. The input is read in three ways: as a whole URL, as lines with a
//! user, a password and a database to be escaped, and as a password that its owner forgot to escape.

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use crate::json;
use crate::store::PostgresSettings;
use crate::targets::broker::{BrokerUrl, Scheme};

/// This is put into a password, to find the password in a message.
const MARKER: &str = "hidden";

pub fn check(input: &[u8]) {
    let text = json::text(input);
    if let Ok(settings) = postgres(&text) {
        assert!(!settings.hosts.is_empty());
        assert!(
            settings
                .hosts
                .iter()
                .all(|config| config.get_hosts().len() == 1)
        );
    }
    if let Ok(url) = broker(&text) {
        assert_eq!(broker(&url.to_string()).unwrap().address, url.address);
    }
    if let [user, password, database] = text.splitn(3, '\n').collect::<Vec<_>>()[..] {
        escaped_values_are_read_exactly(user, password, database);
    }
    an_unescaped_password_is_not_shown(&text.replace('\n', MARKER));
}

fn postgres(url: &str) -> Result<PostgresSettings, String> {
    PostgresSettings::with_environment(url, None, &|_| None).map_err(|error| error.to_string())
}

fn broker(url: &str) -> Result<BrokerUrl, String> {
    let schemes = [("redis", false), ("rediss", true)].map(|(name, uses_tls)| Scheme {
        name,
        default_port: 6379,
        uses_tls,
    });
    BrokerUrl::new(url, &schemes).map_err(|error| error.to_string())
}

fn escaped_values_are_read_exactly(user: &str, password: &str, database: &str) {
    let values = [user, password, database];
    let [user, password, database] =
        values.map(|value| utf8_percent_encode(value, NON_ALPHANUMERIC));
    for url in [
        format!("postgres://{user}:{password}@db/{database}"),
        format!("postgres://db?user={user}&password={password}&dbname={database}"),
    ] {
        let settings = postgres(&url).unwrap();
        let config = &settings.hosts[0];
        let password = config
            .get_password()
            .map(|bytes| str::from_utf8(bytes).unwrap());
        let read = [config.get_user(), password, config.get_dbname()];
        assert_eq!(read.map(Option::unwrap_or_default), values);
        assert_eq!(
            config.get_hosts(),
            postgres("postgres://db").unwrap().hosts[0].get_hosts()
        );
    }
}

fn an_unescaped_password_is_not_shown(password: &str) {
    // Some such URLs are also valid with another meaning, and those cannot be refused.
    if let Err(message) = postgres(&format!("postgres://me:{password}@db/hooks")) {
        assert!(!message.contains(MARKER), "{message}");
    }
    let shown = match broker(&format!("redis://me:{password}@cache")) {
        Ok(url) => url.to_string(),
        Err(message) => message,
    };
    assert!(!shown.contains(MARKER), "{shown}");
}
