//! A host and a port to connect to, and the two steps that open a connection to one.

use std::fmt;
use std::sync::Arc;

use http::Uri;
use hyper_util::client::legacy::connect::HttpConnector;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tower_service::Service;

use super::stream::{KeepReading, Stream};
use crate::text;

#[derive(Clone, Debug, PartialEq)]
pub struct Address {
    /// As in a URL, so an IPv6 address has its brackets.
    pub host: String,
    pub port: u16,
    pub uses_tls: bool,
}

/// It tries all the addresses of a name, and both IP versions at once.
pub(super) fn tcp_connector() -> HttpConnector {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp
}

impl Address {
    /// The form in which hyper's connectors take an address, whatever protocol is spoken there.
    pub(super) fn uri(&self) -> Result<Uri, String> {
        let uri = format!("http://{self}").parse();
        uri.map_err(|_| "the URL's host is not valid".into())
    }

    pub(super) async fn connect(&self) -> Result<Stream, String> {
        match tcp_connector().call(self.uri()?).await {
            Ok(socket) => Ok(Box::new(KeepReading(socket.into_inner()))),
            Err(error) => Err(text::causes(&error).replace("tcp connect error: ", "")),
        }
    }

    pub(super) async fn start_tls(
        &self,
        config: &Arc<ClientConfig>,
        stream: Stream,
    ) -> Result<TlsStream<Stream>, String> {
        let name = ServerName::try_from(self.host.trim_matches(['[', ']']).to_owned());
        let name = name.map_err(|_| "the URL's host is not a name that a certificate can have")?;
        let started = TlsConnector::from(config.clone()).connect(name, stream);
        started.await.map_err(|error| text::causes(&error))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}
