//! Validates the keys of the `redis`, `nats` and `amqp` kinds of target, and constructs their senders.

use super::file::{self, TargetKind};
use super::ineffective;
use crate::error::Error;
use crate::http::connector::Options;
use crate::settings::reader::Reader;
use crate::settings::values::At;
use crate::targets::broker::{self, Broker, BrokerSender, BrokerUrl};
use crate::targets::{Forwarding, Transport};
use crate::template::NameTemplate;

/// The template for the stream, the subject or the routing key. It is `None` if the target is not a broker.
pub fn destination(
    reader: &Reader,
    name: &At<String>,
    table: &file::Target,
) -> Result<Option<NameTemplate>, Error> {
    let owners = [
        ("stream", table.stream.is_some(), TargetKind::Redis, "redis"),
        (
            "create_stream",
            table.create_stream.is_some(),
            TargetKind::Redis,
            "redis",
        ),
        ("subject", table.subject.is_some(), TargetKind::Nats, "nats"),
        (
            "credentials",
            table.credentials.is_some(),
            TargetKind::Nats,
            "nats",
        ),
        (
            "exchange",
            table.exchange.is_some(),
            TargetKind::Amqp,
            "amqp",
        ),
        (
            "routing_key",
            table.routing_key.is_some(),
            TargetKind::Amqp,
            "amqp",
        ),
    ];
    if let Some((key, .., kind)) = owners
        .iter()
        .find(|(_, is_set, kind, _)| *is_set && *kind != table.kind)
    {
        return Err(reader.error_at(
            name,
            format!("`{key}` is for a target with kind = \"{kind}\": set that, or remove `{key}`"),
        ));
    }
    let (key, written) = match table.kind {
        TargetKind::Redis => ("stream", &table.stream),
        TargetKind::Nats => ("subject", &table.subject),
        TargetKind::Amqp => ("routing_key", &table.routing_key),
        _ => return Ok(None),
    };
    // An exchange such as a fanout needs no routing key.
    let is_optional = table.exchange.as_ref().is_some_and(|it| !it.is_empty());
    let empty = At::default();
    let written = written.as_ref().unwrap_or(&empty);
    if written.trim().is_empty() && !is_optional {
        return Err(reader.error_at(
            name,
            format!(
                "target \"{}\" has no `{key}`: add one, such as {key} = \"events\"",
                **name
            ),
        ));
    }
    let error = |cause: &str| {
        reader.error_at(
            written,
            format!("`{key}` of target \"{}\": {cause}", **name),
        )
    };
    let template = NameTemplate::new(key, written).map_err(|cause| error(&cause))?;
    if table.kind == TargetKind::Nats {
        check_subject(written).map_err(error)?;
    }
    ineffective::refuse_in_program(reader, written, template.metadata_use(), false)?;
    Ok(Some(template))
}

/// Checks the template's own text. Each `{{ … }}` and `{% … %}` stands for one plain word.
fn check_subject(template: &str) -> Result<(), &'static str> {
    let mut pieces = template.split('{');
    let first = pieces.next().unwrap_or_default();
    let rest = pieces.map(|piece| piece.rsplit_once('}').map_or("", |(_, text)| text));
    let subject = Vec::from_iter([first].into_iter().chain(rest)).join("x");
    if subject.contains(char::is_whitespace) || subject.split('.').any(str::is_empty) {
        return Err("a subject is words with single dots between them, and has no spaces");
    }
    if subject.split('.').any(|word| ["*", ">"].contains(&word)) {
        return Err(
            "a message cannot be published to a wildcard: write a word or {{ hookhold.type }} in its place",
        );
    }
    Ok(())
}

/// A broker target's table, and the parts of it that every kind of target has.
pub struct BrokerTable<'a> {
    pub reader: &'a Reader<'a>,
    pub name: &'a At<String>,
    pub table: &'a file::Target,
    pub destination: NameTemplate,
    pub forwarding: Forwarding,
    pub headers: http::HeaderMap,
}

impl BrokerTable<'_> {
    pub fn transport(self) -> Result<Transport, Error> {
        let Self {
            reader,
            name,
            table,
            ..
        } = self;
        if let Some(status) = table.retry.give_up_on.first() {
            return Err(reader.error_at(
                status,
                "a broker answers with no HTTP status: remove `give_up_on`, or use `max_attempts`",
            ));
        }
        match table.kind {
            #[cfg(feature = "redis")]
            TargetKind::Redis => {
                let creates_stream = table.create_stream.unwrap_or(true);
                self.sender(|url, options| broker::redis::Redis::new(url, options, creates_stream))
            }
            #[cfg(feature = "nats")]
            TargetKind::Nats => {
                if let Some(route) = table.proxy.as_ref().or(table.socket.as_ref()) {
                    return Err(reader.error_at(
                        route,
                        "a nats target can only connect directly: remove `proxy` and `socket`",
                    ));
                }
                let credentials = table
                    .credentials
                    .as_ref()
                    .map(|it| reader.resolve(it, "`credentials`"));
                let credentials = credentials.transpose()?.flatten();
                self.sender(|url, options| {
                    broker::nats::Nats::new(
                        name.as_str().into(),
                        url,
                        &options,
                        credentials.as_deref(),
                    )
                })
            }
            #[cfg(feature = "amqp")]
            TargetKind::Amqp => {
                let exchange = table.exchange.as_ref().map_or("", |it| it.as_str());
                if let Some(written) = table.exchange.as_ref().filter(|it| it.contains("{{")) {
                    return Err(reader.error_at(
                        written,
                        "`exchange` is a fixed name: put the template in `routing_key`",
                    ));
                }
                self.sender(|url, options| broker::amqp::Amqp::new(name, url, options, exchange))
            }
            kind => {
                let feature = format!("{kind:?}").to_lowercase();
                Err(reader.error_at(name, format!(
                    "this hookhold was built without kind = \"{feature}\": build it with `--features {feature}`, or with the default features"
                )))
            }
        }
    }

    fn sender<B: Broker>(
        self,
        broker: impl FnOnce(&BrokerUrl, Options) -> Result<B, String>,
    ) -> Result<Transport, Error> {
        let Self {
            reader,
            name,
            table,
            ..
        } = self;
        let [plain, secure] = B::SCHEMES.map(|scheme| scheme.name);
        let written = table.url.as_ref().ok_or_else(|| {
            reader.error_at(
                name,
                format!(
                    "target \"{}\" has no `url`: add one, such as url = \"{plain}://127.0.0.1\"",
                    **name
                ),
            )
        })?;
        let what = format!("the url of target \"{}\"", **name);
        let url = reader.resolve_or(written, &what, &format!("{secure}://unread.invalid"))?;
        let mut url = BrokerUrl::new(&url, &B::SCHEMES)
            .map_err(|problem| reader.error_at(written, format!("{what} {problem}")))?;
        if !url.address.uses_tls && (table.ca_file.is_some() || table.client_cert.is_some()) {
            // NATS has one port for both, and its own clients take these settings as a request for TLS.
            if table.kind != TargetKind::Nats {
                return Err(reader.error_at(written, format!("{what} does not use TLS: write {secure}://, or remove `ca_file` and `client_cert`")));
            }
            url.address.uses_tls = true;
        }
        let options = reader.connection_options(table.connection(), &url.address)?;
        let broker = broker(&url, options)
            .map_err(|cause| reader.error_at(name, format!("target \"{}\": {cause}", **name)))?;
        let settings = broker::Settings {
            url,
            destination: self.destination,
            forwarding: self.forwarding,
            headers: self.headers,
            timeout: reader.positive(&table.timeout, "timeout", 30)?,
            is_rate_limited: table.rate_limit.is_some(),
        };
        Ok(Transport::Push(Box::new(BrokerSender::new(
            broker, settings,
        ))))
    }
}
