//! Opens connections to a server: directly, through a proxy or over a Unix socket, and with or without TLS.
//!
//! Every outgoing HTTP client uses it, and so do the Redis and AMQP targets.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use rustls::ClientConfig;
use tokio::net::UnixStream;
use tokio::time::{Instant, timeout_at};

use super::address::Address;
use super::connect_error::ConnectError;
use super::proxy::{self, Proxy};
use super::stream::{KeepReading, Stream};
use super::tls::{self, Identity, SetupError, Verifier};
use crate::text;

pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// How to reach a server, beyond what its URL says.
#[derive(Clone, Default)]
pub struct Options {
    pub ca_file: Option<PathBuf>,
    /// What messages call the source of root certificates, if that is not the config key `ca_file`.
    pub roots_name: Option<&'static str>,
    pub identity: Option<Identity>,
    pub route: ConnectVia,
}

#[derive(Clone, Default)]
pub enum ConnectVia {
    /// Direct, because nothing else was asked for.
    #[default]
    Unset,
    /// Direct, because the environment names no proxy for the server.
    Direct,
    Proxy(Box<Proxy>),
    Socket(PathBuf),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Protocol {
    Http,
    Other,
}

#[derive(Clone)]
pub struct Connector {
    route: ConnectVia,
    protocol: Protocol,
    tls: Option<Arc<ClientConfig>>,
    proxy_tls: Option<Arc<ClientConfig>>,
    roots_name: &'static str,
}

pub struct Connected {
    pub stream: Stream,
    pub(super) is_http2: bool,
}

impl Options {
    pub fn tls(&self) -> Result<ClientConfig, SetupError> {
        let verifier = Verifier::new(self.ca_file.as_deref(), self.ca_file.is_none())?;
        tls::client(verifier, self.identity.as_ref())
    }
}

impl Connector {
    pub fn new(options: Options, protocol: Protocol, uses_tls: bool) -> Result<Self, SetupError> {
        // Loading the system's roots takes a megabyte, which a plain connection has no use for.
        let tls = (uses_tls || options.ca_file.is_some()).then(|| options.tls());
        let mut tls = tls.transpose()?;
        if let (Some(tls), Protocol::Http) = (&mut tls, protocol) {
            tls.alpn_protocols = vec![b"http/1.1".into(), b"h2".into()];
        }
        // A proxy's certificate may come from the system's roots even where the server's comes from `ca_file`.
        let proxy_tls = match &options.route {
            ConnectVia::Proxy(proxy) if proxy.address.uses_tls => Some(tls::client(
                Verifier::new(options.ca_file.as_deref(), true)?,
                None,
            )?),
            _ => None,
        };
        Ok(Self {
            roots_name: options.roots_name.unwrap_or(tls::CA_FILE),
            route: options.route,
            protocol,
            tls: tls.map(Arc::new),
            proxy_tls: proxy_tls.map(Arc::new),
        })
    }

    /// The proxy that is sent plain HTTP requests to forward. Many allow tunnels only to port 443.
    pub(super) fn forwarding_proxy(&self, server: &Address) -> Option<&Proxy> {
        match &self.route {
            ConnectVia::Proxy(proxy)
                if proxy.speaks_http() && self.protocol == Protocol::Http && !server.uses_tls =>
            {
                Some(proxy)
            }
            _ => None,
        }
    }

    /// The secrets that an error page might echo.
    pub(super) fn redactions(&self) -> Vec<String> {
        match &self.route {
            ConnectVia::Proxy(proxy) => proxy.redactions().collect(),
            _ => Vec::new(),
        }
    }

    pub async fn connect(
        &self,
        server: &Address,
        timeout: Duration,
    ) -> Result<Connected, ConnectError> {
        let deadline = Instant::now() + CONNECT_TIMEOUT.min(timeout);
        let timed_out = |_| match &self.route {
            ConnectVia::Proxy(proxy) => {
                ConnectError::Proxy(format!("timed out, going through {proxy}"))
            }
            _ => ConnectError::TimedOut,
        };
        let connected = async {
            let stream = timeout_at(deadline, self.open(server))
                .await
                .map_err(timed_out)??;
            let secured = timeout_at(deadline, self.secure(server, stream)).await;
            secured.map_err(|_| tls::Failure::timed_out(self.plain_scheme()))?
        };
        connected
            .await
            .map_err(|error| match (&self.route, proxy::variable_for(server)) {
                (ConnectVia::Unset, Some((variable, _))) => {
                    ConnectError::ProxyUnused(error.into(), variable)
                }
                _ => error,
            })
    }

    async fn open(&self, server: &Address) -> Result<Stream, ConnectError> {
        let proxy_tls = self.proxy_tls.as_ref();
        match (&self.route, self.forwarding_proxy(server)) {
            (_, Some(proxy)) => proxy.connect(proxy_tls).await,
            (ConnectVia::Proxy(proxy), None) => proxy.tunnel(server, proxy_tls).await,
            (ConnectVia::Socket(path), None) => match UnixStream::connect(path).await {
                Ok(socket) => Ok(Box::new(KeepReading(socket))),
                Err(error) => Err(ConnectError::Socket(path.clone(), error)),
            },
            (ConnectVia::Unset | ConnectVia::Direct, None) => server.connect().await,
        }
    }

    async fn secure(&self, server: &Address, stream: Stream) -> Result<Connected, ConnectError> {
        if !server.uses_tls {
            return Ok(Connected {
                stream,
                is_http2: false,
            });
        }
        let config = self
            .tls
            .as_ref()
            .ok_or_else(|| self.tls_failure("TLS is not set up for this server".into()))?;
        let started = server.start_tls(config, stream).await;
        let stream = started.map_err(|error| self.tls_failure(text::causes(&error)))?;
        Ok(Connected {
            is_http2: stream.get_ref().1.alpn_protocol() == Some(b"h2"),
            stream: Box::new(stream),
        })
    }

    pub(super) fn tls_failure(&self, cause: String) -> tls::Failure {
        tls::Failure::new(cause, self.plain_scheme(), self.roots_name)
    }

    fn plain_scheme(&self) -> &'static str {
        match self.protocol {
            Protocol::Http => "http://",
            Protocol::Other => "the scheme without TLS",
        }
    }
}
