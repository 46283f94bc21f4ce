//! The reasons why a connection cannot be opened. Each message gives the cause, and the remedy if one is known.

use std::io;
use std::path::PathBuf;

use super::tls;

#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    #[error("the URL's host is not valid")]
    InvalidHost,
    #[error("{0}. Check the host name, or set `proxy` if this network has no direct way out")]
    Dns(String),
    #[error("{0}")]
    Tcp(io::Error),
    #[error("the socket {0}: {1}")]
    Socket(PathBuf, io::Error),
    #[error("timed out")]
    TimedOut,
    #[error(transparent)]
    Tls(#[from] tls::Failure),
    /// The message names the proxy.
    #[error("{0}")]
    Proxy(String),
    /// The server accepted the connection, and then broke it before any request.
    #[error("{0}")]
    Broken(String),
    #[error("{0}. {1} is set, but it is used only where the config has proxy = \"env\"")]
    ProxyUnused(Box<Self>, &'static str),
}

impl ConnectError {
    pub fn tls_fault(&self) -> Option<tls::Fault> {
        match self {
            Self::Tls(failure) => failure.fault,
            Self::ProxyUnused(cause, _) => cause.tls_fault(),
            _ => None,
        }
    }
}
