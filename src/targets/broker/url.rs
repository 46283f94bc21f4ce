//! A broker's URL, kept so that its credentials cannot be printed by accident.

use std::fmt;

use percent_encoding::percent_decode_str;
use url::{Position, Url};

use crate::http::{Address, UrlError};

pub struct Scheme {
    pub name: &'static str,
    pub default_port: u16,
    pub uses_tls: bool,
}

/// It is displayed as its scheme, host and port.
#[derive(Clone)]
pub struct BrokerUrl {
    pub address: Address,
    pub(super) user: Option<String>,
    pub(super) password: Option<String>,
    pub(super) url: Url,
}

impl BrokerUrl {
    /// `schemes` are the broker's without TLS and with it.
    pub fn new(text: &str, schemes: &[Scheme; 2]) -> Result<Self, UrlError> {
        let [plain, secure] = schemes;
        let example = format!(
            "write it like {}://user:password@127.0.0.1:{}",
            plain.name, plain.default_port
        );
        let (written, _) = text.split_once("://").unwrap_or_default();
        let Some(scheme) = schemes
            .iter()
            .find(|scheme| written.eq_ignore_ascii_case(scheme.name))
        else {
            let schemes = format!("{}:// or {}://", plain.name, secure.name);
            return Err(UrlError::Scheme { schemes, example });
        };
        let unreadable = |cause: &dyn fmt::Display| UrlError::Unreadable {
            cause: cause.to_string(),
            example: format!("{example}, with one host, and percent-encode the password"),
        };
        let url = Url::parse(text).map_err(|error| unreadable(&error))?;
        let host = url
            .host_str()
            .ok_or_else(|| unreadable(&"it has no host"))?;
        // A password with a slash would otherwise be read, and shown, as a host and a path.
        if url[Position::BeforePath..].contains('@') || host.contains(',') {
            return Err(unreadable(&"it is ambiguous"));
        }
        let decode = |part| percent_decode_str(part).decode_utf8_lossy().into_owned();
        Ok(Self {
            address: Address {
                host: host.into(),
                port: url.port().unwrap_or(scheme.default_port),
                uses_tls: scheme.uses_tls,
            },
            user: Some(url.username())
                .filter(|user| !user.is_empty())
                .map(decode),
            password: url.password().map(decode),
            url,
        })
    }

    /// The whole URL, with its credentials. It must never be shown.
    pub(super) fn expose(&self) -> &str {
        self.url.as_str()
    }

    /// In a URL with no password, the user name is a token.
    pub(super) fn redactions(&self) -> Vec<String> {
        self.password
            .clone()
            .or(self.user.clone())
            .into_iter()
            .collect::<Vec<_>>()
    }
}

impl fmt::Display for BrokerUrl {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}://{}", self.url.scheme(), self.address)
    }
}
