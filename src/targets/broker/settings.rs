//! Builds a broker target from the keys that all brokers have.

use super::protocol::{Broker, SettingsError};
use super::transport::{BrokerTransport, Publishing};
use super::url::BrokerUrl;
use crate::error::Error;
use crate::http::connector::Options;
use crate::settings::values::At;
use crate::targets::configured::Mode;
use crate::targets::context::Context;
use crate::targets::{headers, signature_warnings};
use crate::template::NameTemplate;

/// The value of the key that names the stream, the subject or the routing key.
pub fn required<'a>(
    context: &Context,
    key: &str,
    written: &'a Option<At<String>>,
) -> Result<&'a At<String>, Error> {
    let written = written.as_ref().filter(|name| !name.trim().is_empty());
    written.ok_or_else(|| {
        context.error(format!(
            "has no `{key}`: add one, such as {key} = \"events\""
        ))
    })
}

/// `destination` is that key with its value.
pub fn build<B: Broker>(
    context: &mut Context,
    (key, destination): (&'static str, &At<String>),
    body: Option<&At<String>>,
    broker: impl FnOnce(&BrokerUrl, Options) -> Result<B, SettingsError>,
) -> Result<Mode, Error> {
    let compile = |source: &str| NameTemplate::new(key, source);
    let destination =
        context.compile(key, destination, false, compile, NameTemplate::metadata_use)?;
    context.refuse_statuses()?;
    signature_warnings::about_sources(context);
    let url = url::<B>(context)?;
    let options = context
        .reader
        .connection_options(context.server.connection(), &url.address)?;
    let broker = broker(&url, options).map_err(|cause| {
        context
            .reader
            .error_at(&context.table.name, format!("{}: {cause}", context.whose()))
    })?;
    let publishing = Publishing {
        url,
        destination,
        forwarding: context.forwarding(body, None)?,
        headers: headers::read(context.reader, &context.server.headers)?.0,
        timeout: context.timeout()?,
        is_rate_limited: context.server.rate_limit.is_some(),
    };
    Ok(Mode::Push(Box::new(BrokerTransport::new(
        broker, publishing,
    ))))
}

fn url<B: Broker>(context: &Context) -> Result<BrokerUrl, Error> {
    let Context { reader, server, .. } = context;
    let [plain, secure] = B::SCHEMES;
    let written = server.url.as_ref().ok_or_else(|| {
        context.error(format!(
            "has no `url`: add one, such as url = \"{}://127.0.0.1\"",
            plain.name
        ))
    })?;
    let what = format!("the url of {}", context.whose());
    let url = reader.resolve_or(written, &what, &format!("{}://unread.invalid", secure.name))?;
    let mut url = BrokerUrl::new(&url, &B::SCHEMES)
        .map_err(|problem| reader.error_at(written, format!("{what} {problem}")))?;
    if !url.address.uses_tls && (server.ca_file.is_some() || server.client_cert.is_some()) {
        if !B::CERTIFICATES_IMPLY_TLS {
            return Err(reader.error_at(
                written,
                format!(
                    "{what} does not use TLS: write {}://, or remove `ca_file` and `client_cert`",
                    secure.name
                ),
            ));
        }
        url.address.uses_tls = true;
    }
    Ok(url)
}
