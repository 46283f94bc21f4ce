//! Outgoing proxies: which one applies to an address, and opening a connection through it.

use std::fmt;
use std::sync::Arc;

use base64::prelude::*;
use bytes::Bytes;
use http::header::{HOST, PROXY_AUTHORIZATION};
use http::{HeaderValue, Request, StatusCode};
use http_body_util::Empty;
use hyper_util::client::legacy::connect::proxy::SocksV5;
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::TokioIo;
use percent_encoding::percent_decode_str;
use rustls::ClientConfig;
use tower_service::Service;
use url::Url;

use super::address::{Address, tcp_connector};
use super::connect_error::ConnectError;
use super::endpoint::UrlError;
use super::stream::{KeepReading, Stream};
use super::tls;
use crate::text;

const EXAMPLE: &str = "write it like http://proxy.internal:3128 or socks5://proxy.internal:1080";

/// It is displayed without its credentials.
#[derive(Clone)]
pub struct Proxy {
    pub(super) address: Address,
    protocol: Protocol,
    credentials: Option<(String, String)>,
    /// The `Proxy-Authorization` header for the credentials.
    pub(super) authorization: Option<HeaderValue>,
}

#[derive(Clone, Copy, PartialEq)]
enum Protocol {
    Http,
    Socks { resolves_names: bool },
}

/// The first of these variables that has a value, with that value.
fn variable(names: &[&'static str]) -> Option<(&'static str, String)> {
    names.iter().find_map(|&name| {
        let value = std::env::var(name).ok()?;
        (!value.trim().is_empty()).then(|| (name, value.trim().to_owned()))
    })
}

/// The environment variable that names a proxy for this address, with its value.
pub(super) fn variable_for(address: &Address) -> Option<(&'static str, String)> {
    let found = variable(match address.uses_tls {
        true => &["https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"],
        false => &["http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"],
    })?;
    let (_, exempt) = variable(&["no_proxy", "NO_PROXY"]).unwrap_or_default();
    // The matcher is used only for the rules of NO_PROXY. It applies `*` to names but not to IP addresses.
    let matcher = Matcher::builder().all("proxy").no(&exempt).build();
    let applies = exempt != "*" && matcher.intercept(&address.uri().ok()?).is_some();
    applies.then_some(found)
}

impl Proxy {
    /// As in curl, a URL with no scheme is an HTTP proxy's.
    pub fn new(text: &str) -> Result<Self, UrlError> {
        let unreadable = |cause: &dyn fmt::Display| UrlError::Unreadable {
            cause: cause.to_string(),
            example: format!("{EXAMPLE}, and percent-encode any password"),
        };
        let scheme = if text.contains("://") { "" } else { "http://" };
        let url = Url::parse(&format!("{scheme}{text}")).map_err(|error| unreadable(&error))?;
        let protocol = match url.scheme() {
            "http" | "https" => Protocol::Http,
            "socks5" => Protocol::Socks {
                resolves_names: false,
            },
            "socks5h" => Protocol::Socks {
                resolves_names: true,
            },
            _ => {
                return Err(UrlError::Scheme {
                    schemes: "http://, https://, socks5:// or socks5h://".into(),
                    example: EXAMPLE.into(),
                });
            }
        };
        let host = url
            .host_str()
            .ok_or_else(|| unreadable(&"it has no host"))?;
        if url[url::Position::BeforePath..].contains('@') {
            return Err(unreadable(&"its password has a character such as / or #"));
        }
        let decode = |part| percent_decode_str(part).decode_utf8_lossy().into_owned();
        let credentials = (!url.username().is_empty() || url.password().is_some()).then(|| {
            (
                decode(url.username()),
                decode(url.password().unwrap_or_default()),
            )
        });
        let authorization = credentials.as_ref().and_then(|(user, password)| {
            let pair = BASE64_STANDARD.encode(format!("{user}:{password}"));
            format!("Basic {pair}").parse().ok()
        });
        Ok(Self {
            address: Address {
                host: host.into(),
                port: url.port_or_known_default().unwrap_or(1080),
                uses_tls: url.scheme() == "https",
            },
            protocol,
            credentials,
            authorization,
        })
    }

    /// The proxy that the environment names for this address, if there is one.
    pub fn from_environment(address: &Address) -> Result<Option<Self>, UrlError> {
        let parse = |(name, value): (_, String)| {
            Self::new(&value).map_err(|problem| UrlError::InVariable(name, problem.into()))
        };
        variable_for(address).map(parse).transpose()
    }

    pub(super) fn speaks_http(&self) -> bool {
        self.protocol == Protocol::Http
    }

    /// The secrets that the proxy's error pages might echo.
    pub(super) fn redactions(&self) -> impl Iterator<Item = String> {
        let header = self.authorization.iter();
        let encoded = header.filter_map(|value| value.to_str().ok()?.strip_prefix("Basic "));
        let password = self.credentials.iter().map(|(_, password)| &**password);
        encoded.chain(password).map(String::from)
    }

    /// Opens a connection to the proxy itself.
    pub(super) async fn connect(
        &self,
        tls: Option<&Arc<ClientConfig>>,
    ) -> Result<Stream, ConnectError> {
        let failed = |cause: &dyn fmt::Display| {
            ConnectError::Proxy(format!("{self} cannot be reached: {cause}"))
        };
        let stream = self
            .address
            .connect()
            .await
            .map_err(|cause| failed(&cause))?;
        let Some(tls) = tls else { return Ok(stream) };
        match self.address.start_tls(tls, stream).await {
            Ok(stream) => Ok(Box::new(stream)),
            Err(error) => Err(failed(&tls::Failure::new(
                text::causes(&error),
                "http://",
                tls::CA_FILE,
            ))),
        }
    }

    /// Opens a connection to `server`, whose bytes the proxy passes on unchanged.
    pub(super) async fn tunnel(
        &self,
        server: &Address,
        tls: Option<&Arc<ClientConfig>>,
    ) -> Result<Stream, ConnectError> {
        let failed = |error: &dyn std::error::Error| {
            ConnectError::Proxy(format!(
                "{self} did not connect to {server}: {}",
                text::causes(error)
            ))
        };
        if let Protocol::Socks { resolves_names } = self.protocol {
            let mut socks =
                SocksV5::new(self.address.uri()?, tcp_connector()).local_dns(!resolves_names);
            if let Some((user, password)) = self.credentials.clone() {
                socks = socks.with_auth(user, password);
            }
            let socket = socks
                .call(server.uri()?)
                .await
                .map_err(|error| failed(&error))?;
            return Ok(Box::new(KeepReading(socket.into_inner())));
        }
        let mut request = Request::connect(server.to_string()).header(HOST, server.to_string());
        if let Some(authorization) = &self.authorization {
            request = request.header(PROXY_AUTHORIZATION, authorization);
        }
        let request = request
            .body(Empty::<Bytes>::new())
            .map_err(|error| failed(&error))?;
        let stream = TokioIo::new(self.connect(tls).await?);
        let handshake = hyper::client::conn::http1::handshake(stream).await;
        let (mut requests, connection) = handshake.map_err(|error| failed(&error))?;
        let _task =
            tokio_util::task::AbortOnDropHandle::new(tokio::spawn(connection.with_upgrades()));
        let response = requests
            .send_request(request)
            .await
            .map_err(|error| failed(&error))?;
        if !response.status().is_success() {
            return Err(ConnectError::Proxy(self.refusal(response.status(), server)));
        }
        let tunnel = hyper::upgrade::on(response)
            .await
            .map_err(|error| failed(&error))?;
        Ok(Box::new(TokioIo::new(tunnel)))
    }

    pub(super) fn refusal(&self, status: StatusCode, server: &Address) -> String {
        let remedy = match status.as_u16() {
            401 | 407 if self.credentials.is_some() => {
                "Check the user name and the password in the proxy's URL"
            }
            401 | 407 => {
                "Put the credentials in the proxy's URL, as in http://user:password@proxy.internal:3128"
            }
            403 | 405 => "Have the proxy allow that host and port",
            _ => "Check that the proxy can reach that host and port",
        };
        format!("{self} answered {status} for {server}. {remedy}")
    }
}

/// How far a request got before a forwarding proxy answered it.
#[derive(Debug, PartialEq)]
pub(super) enum Reach {
    NotSent,
    MaybeSent,
}

/// Returns `None` unless a forwarding proxy made this response itself, about itself or the way to the server.
pub(super) fn own_answer(response: &http::response::Parts) -> Option<Reach> {
    if response.status == StatusCode::PROXY_AUTHENTICATION_REQUIRED {
        return Some(Reach::NotSent);
    }
    // Each proxy on the way adds a member to this header, and the nearest adds the last.
    let members = response
        .headers
        .get_all("proxy-status")
        .iter()
        .next_back()?;
    let (_, error) = members
        .to_str()
        .ok()?
        .rsplit(',')
        .next()?
        .split_once("error=")?;
    let before_sending = ["dns_", "destination_", "connection_refused"];
    match response.status.as_u16() {
        401 | 403 | 405 => Some(Reach::NotSent),
        500.. if before_sending.iter().any(|start| error.starts_with(start)) => {
            Some(Reach::NotSent)
        }
        500.. => Some(Reach::MaybeSent),
        _ => None,
    }
}

impl fmt::Display for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "the proxy at {}", self.address)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proxys_own_answer_is_told_from_the_servers() {
        let standard = |members| vec![("proxy-status", members)];
        for (status, headers, expected) in [
            (503, vec![], None),
            (407, vec![], Some(Reach::NotSent)),
            (
                403,
                standard("egress; error=http_request_denied"),
                Some(Reach::NotSent),
            ),
            (
                503,
                standard("egress; error=connection_refused"),
                Some(Reach::NotSent),
            ),
            (
                504,
                standard("egress; error=http_response_timeout"),
                Some(Reach::MaybeSent),
            ),
            (
                502,
                standard("egress; error=dns_timeout"),
                Some(Reach::NotSent),
            ),
            (
                502,
                standard("egress; error=connection_terminated"),
                Some(Reach::MaybeSent),
            ),
            (502, standard("cdn; error=connection_refused, egress"), None),
            (200, standard("egress"), None),
        ] {
            let mut response = http::Response::builder().status(status);
            for &(name, value) in &headers {
                response = response.header(name, value);
            }
            let (head, ()) = response.body(()).unwrap().into_parts();
            assert_eq!(own_answer(&head), expected, "{status} {headers:?}");
        }
    }
}
