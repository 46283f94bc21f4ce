//! The connection options, which every table that names a server takes: `ca_file`, `client_cert`, `proxy` and `socket`.

use schemars::JsonSchema;
use serde::Deserialize;

use super::values::At;

/// The certificate to present to a server that asks for one. Both files are PEM, and are read again on SIGHUP.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ClientCert {
    /// The certificate, followed by its chain.
    pub cert: At<String>,
    pub key: At<String>,
}

/// The connection options of one table, as they are written.
#[derive(Clone, Copy, Default)]
pub struct ConnectionKeys<'a> {
    pub ca_file: Option<&'a At<String>>,
    pub client_cert: Option<&'a ClientCert>,
    pub proxy: Option<&'a At<String>>,
    pub socket: Option<&'a At<String>>,
}

impl ConnectionKeys<'_> {
    /// Takes what is not set from `other`. Because `proxy` and `socket` exclude each other, they go together.
    pub fn or(self, other: Self) -> Self {
        let has_route = self.proxy.or(self.socket).is_some();
        let route = if has_route { self } else { other };
        Self {
            ca_file: self.ca_file.or(other.ca_file),
            client_cert: self.client_cert.or(other.client_cert),
            ..route
        }
    }
}

/// Declares a table that has the connection options after its own keys, and gives it a method `connection`.
/// serde's `flatten` cannot do this, because it loses line numbers and allows unknown keys.
macro_rules! with_connection_options {
    ($(#[$attribute:meta])* pub struct $name:ident { $($fields:tt)* }) => {
        $(#[$attribute])*
        pub struct $name {
            $($fields)*
            /// The root certificates to trust in place of the system's, or the server's own certificate.
            pub ca_file: Option<At<String>>,
            pub client_cert: Option<$crate::settings::connection::ClientCert>,
            /// The URL of an HTTP or SOCKS5 proxy, or "env" to follow HTTPS_PROXY, HTTP_PROXY and NO_PROXY.
            pub proxy: Option<At<String>>,
            /// A Unix socket to connect to, instead of the URL's host.
            pub socket: Option<At<String>>,
        }

        impl $name {
            pub fn connection(&self) -> $crate::settings::connection::ConnectionKeys<'_> {
                $crate::settings::connection::ConnectionKeys {
                    ca_file: self.ca_file.as_ref(),
                    client_cert: self.client_cert.as_ref(),
                    proxy: self.proxy.as_ref(),
                    socket: self.socket.as_ref(),
                }
            }
        }
    };
}
pub(crate) use with_connection_options;
