//! Validates a table's connection options, and builds the HTTP client for its URL.

use super::connection::ConnectionKeys;
use super::reader::{Reader, UNREAD_URL};
use super::values::At;
use crate::error::Error;
use crate::http::client::Client;
use crate::http::connector::{ConnectVia, Options};
use crate::http::tls::Identity;
use crate::http::{Address, Endpoint, Proxy};

impl Reader<'_> {
    /// `what` names the URL in errors.
    pub fn client(
        &self,
        url: &At<String>,
        keys: ConnectionKeys,
        what: &str,
    ) -> Result<Client, Error> {
        let endpoint = Endpoint::new(&self.resolve_or(url, what, UNREAD_URL)?)
            .map_err(|problem| self.error_at(url, format!("{what} {problem}")))?;
        let options = self.connection_options(keys, &endpoint.address)?;
        Client::with_options(endpoint, options)
            .map_err(|cause| self.error_at(keys.ca_file.unwrap_or(url), cause))
    }

    pub fn connection_options(
        &self,
        keys: ConnectionKeys,
        server: &Address,
    ) -> Result<Options, Error> {
        let ca_file = keys
            .ca_file
            .map(|file| self.path(file, "ca_file"))
            .transpose()?;
        // A proxy may use TLS even if the server does not.
        if let Some(file) = keys
            .ca_file
            .filter(|_| !server.uses_tls && keys.proxy.is_none())
        {
            return Err(self.error_at(file, "ca_file has no effect, because the URL's scheme does not use TLS: correct the URL, or remove it"));
        }
        let mut identity = None;
        if let Some(files) = keys.client_cert {
            if !server.uses_tls {
                return Err(self.error_at(&files.cert, "client_cert has no effect, because the URL's scheme does not use TLS: correct the URL, or remove it"));
            }
            let cert = self.path(&files.cert, "client_cert.cert")?;
            let key = self.path(&files.key, "client_cert.key")?;
            let loaded = self
                .reads_secrets()
                .then(|| Identity::load(&cert, &key))
                .transpose();
            identity = loaded.map_err(|cause| self.error_at(&files.cert, cause))?;
        }
        Ok(Options {
            ca_file: ca_file.filter(|_| self.reads_secrets()),
            identity,
            roots_name: None,
            route: self.route(keys, server)?,
        })
    }

    fn route(&self, keys: ConnectionKeys, server: &Address) -> Result<ConnectVia, Error> {
        let written = match (keys.proxy, keys.socket) {
            (Some(written), None) => written,
            (None, None) => return Ok(ConnectVia::Unset),
            (None, Some(socket)) => return Ok(ConnectVia::Socket(self.path(socket, "socket")?)),
            (Some(_), Some(socket)) => {
                return Err(self.error_at(
                    socket,
                    "a connection goes through `proxy` or to `socket`, but not both: remove one",
                ));
            }
        };
        let proxy = match &*self.resolve_or(written, "the proxy", "")? {
            "" => Ok(None),
            "env" => Proxy::from_environment(server),
            url => Proxy::new(url).map(Some),
        };
        let proxy =
            proxy.map_err(|problem| self.error_at(written, format!("the proxy {problem}")))?;
        Ok(proxy.map_or(ConnectVia::Direct, |proxy| ConnectVia::Proxy(proxy.into())))
    }
}
