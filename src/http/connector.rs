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
use super::proxy::{self, Proxy};
use super::stream::{KeepReading, Stream};
use super::tls::{self, Identity};

pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// How to reach a server, beyond what its URL says.
#[derive(Clone, Default)]
pub struct Options {
    pub ca_file: Option<PathBuf>,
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
}

pub struct Connected {
    pub stream: Stream,
    pub(super) is_http2: bool,
}

impl Options {
    pub fn tls(&self) -> Result<ClientConfig, String> {
        tls::trusting(
            self.ca_file.as_deref(),
            self.ca_file.is_none(),
            self.identity.as_ref(),
        )
    }
}

impl Connector {
    pub fn new(options: Options, protocol: Protocol, uses_tls: bool) -> Result<Self, String> {
        // Loading the system's roots takes a megabyte, which a plain connection has no use for.
        let tls = (uses_tls || options.ca_file.is_some()).then(|| options.tls());
        let mut tls = tls.transpose()?;
        if let (Some(tls), Protocol::Http) = (&mut tls, protocol) {
            tls.alpn_protocols = vec![b"http/1.1".into(), b"h2".into()];
        }
        // A proxy's certificate may come from the system's roots even where the server's comes from `ca_file`.
        let proxy_tls = match &options.route {
            ConnectVia::Proxy(proxy) if proxy.address.uses_tls => {
                Some(tls::trusting(options.ca_file.as_deref(), true, None)?)
            }
            _ => None,
        };
        Ok(Self {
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

    /// The error gives the cause, and the remedy if one is known.
    pub async fn connect(&self, server: &Address, timeout: Duration) -> Result<Connected, String> {
        let deadline = Instant::now() + CONNECT_TIMEOUT.min(timeout);
        let connected = async {
            let stream =
                timeout_at(deadline, self.open(server))
                    .await
                    .map_err(|_| match &self.route {
                        ConnectVia::Proxy(proxy) => format!("timed out, going through {proxy}"),
                        _ => "timed out".into(),
                    })??;
            let secured = timeout_at(deadline, self.secure(server, stream)).await;
            secured.map_err(|_| tls::HANDSHAKE_TIMED_OUT)?
        };
        connected
            .await
            .map_err(|cause| self.explain(server, &cause))
    }

    async fn open(&self, server: &Address) -> Result<Stream, String> {
        let proxy_tls = self.proxy_tls.as_ref();
        Ok(match (&self.route, self.forwarding_proxy(server)) {
            (_, Some(proxy)) => proxy.connect(proxy_tls).await?,
            (ConnectVia::Proxy(proxy), None) => proxy.tunnel(server, proxy_tls).await?,
            (ConnectVia::Socket(path), None) => match UnixStream::connect(path).await {
                Ok(socket) => Box::new(KeepReading(socket)),
                Err(error) => return Err(format!("the socket {}: {error}", path.display())),
            },
            (ConnectVia::Unset | ConnectVia::Direct, None) => server.connect().await?,
        })
    }

    async fn secure(&self, server: &Address, stream: Stream) -> Result<Connected, String> {
        if !server.uses_tls {
            return Ok(Connected {
                stream,
                is_http2: false,
            });
        }
        let config = self
            .tls
            .as_ref()
            .ok_or("TLS is not set up for this server")?;
        let stream = server.start_tls(config, stream).await?;
        Ok(Connected {
            is_http2: stream.get_ref().1.alpn_protocol() == Some(b"h2"),
            stream: Box::new(stream),
        })
    }

    fn explain(&self, server: &Address, cause: &str) -> String {
        let mut message = match self.protocol {
            Protocol::Http => tls::explain(cause, "http://"),
            Protocol::Other => tls::explain(cause, "the scheme without TLS"),
        };
        if let ConnectVia::Unset = self.route
            && let Some((name, _)) = proxy::variable_for(server)
        {
            message += &format!(
                ". {name} is set, but it is used only where the config has proxy = \"env\""
            );
        } else if cause.starts_with("dns error") {
            message +=
                ". Check the host name, or set `proxy` if this network has no direct way out";
        }
        message
    }
}
