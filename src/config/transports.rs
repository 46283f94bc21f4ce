//! Constructs the transport of each kind of target. A new kind is registered in [`TargetTable::transport`].

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, HeaderValue};

use super::brokers::BrokerTable;
use super::file::{self, TargetKind};
use super::{batch, omnara, sources, warnings};
use crate::error::Error;
use crate::http::client::Client;
use crate::model::{ao, is_credential_name};
use crate::omnara::ready_call::ServedTools;
use crate::omnara::tool_calls::ToolCalls;
use crate::route::Route;
use crate::settings::reader::Reader;
use crate::settings::secrets;
use crate::settings::values::At;
use crate::signature::{Key, Secret, SecretFormat};
use crate::source::{Source, is_reserved_header};
use crate::targets::{
    AoSender, ArraySender, Forwarding, HttpTools, HttpTransport, Transport, WebhookSender,
};
use crate::template::{NameTemplate, Template};

/// One target's table, and what has been read from the rest of the config.
#[derive(Clone, Copy)]
pub struct TargetTable<'a> {
    pub reader: &'a Reader<'a>,
    pub name: &'a At<String>,
    pub table: &'a file::Target,
    pub route: &'a Route,
    pub template: Option<&'a Template>,
    pub sources: &'a [Source],
    pub source_tables: &'a sources::Tables,
}

impl TargetTable<'_> {
    pub fn transport(&self, destination: Option<NameTemplate>) -> Result<Transport, Error> {
        match (&self.table.batch, self.table.kind) {
            (Some(batch), TargetKind::Http) => {
                return Ok(Transport::Push(Box::new(self.array_sender(batch)?)));
            }
            (Some(_), _) => {
                return Err(self.reader.error_at(
                    self.name,
                    "only a target of kind \"http\" can have `batch`: remove it",
                ));
            }
            (None, _) => {}
        }
        if let Some(destination) = destination {
            return self.broker(destination);
        }
        Ok(match self.table.kind {
            TargetKind::Ao => Transport::Push(Box::new(self.ao_sender()?)),
            TargetKind::OmnaraTools => Transport::Tools(Arc::new(self.tools()?)),
            TargetKind::Pull => {
                self.refuse_request_settings()?;
                self.warn_about_signatures();
                Transport::Pull(self.forwarding(None)?)
            }
            _ => Transport::Push(Box::new(self.webhook_sender()?)),
        })
    }

    fn broker(&self, destination: NameTemplate) -> Result<Transport, Error> {
        self.warn_about_signatures();
        let (headers, _) = headers(self.reader, &self.table.headers)?;
        let table = BrokerTable {
            reader: self.reader,
            name: self.name,
            table: self.table,
            destination,
            forwarding: self.forwarding(None)?,
            headers,
        };
        table.transport()
    }

    fn array_sender(&self, batch: &file::Batch) -> Result<ArraySender, Error> {
        if self.table.forward_query == Some(true) {
            return Err(self.reader.error_at(
                self.name,
                "a batch has many events in one request: remove `forward_query`",
            ));
        }
        let forwarding = self.forwarding(None)?;
        let keys = forwarding
            .own_keys
            .clone()
            .or_else(|| self.keys_of_only_source());
        if keys.is_none() {
            self.reader.warn_at(self.name, format!(
                "target \"{}\" gets unsigned requests, because no source's secret can sign a batch: give it `secrets`, or secrets = [] if it needs no signature",
                **self.name
            ));
        }
        Ok(ArraySender {
            is_accepting: false.into(),
            transport: http_transport(self.reader, self.name, self.table)?,
            forwarding: forwarding.into(),
            keys: keys.unwrap_or_default(),
            limit: batch::limit(self.reader, batch)?,
        })
    }

    /// One source's secret must not vouch for another's events.
    fn keys_of_only_source(&self) -> Option<Vec<Key>> {
        let [source] = Vec::from_iter(self.taken_sources())[..] else {
            return None;
        };
        let keys = Vec::from_iter(source.shared_keys().cloned());
        (source.kind.uses_standard_webhooks() && !keys.is_empty()).then_some(keys)
    }

    fn webhook_sender(&self) -> Result<WebhookSender, Error> {
        self.warn_about_signatures();
        let transport = http_transport(self.reader, self.name, self.table)?;
        Ok(WebhookSender {
            forwarding: self.forwarding(transport.uri().query())?,
            transport,
        })
    }

    fn ao_sender(&self) -> Result<AoSender, Error> {
        let error = |problem: &str| self.reader.error_at(self.name, problem);
        let transport = http_transport(self.reader, self.name, self.table)?;
        self.refuse_body("an ao target sends AO's own records: remove `body`")?;
        if self.table.forward_query == Some(true) {
            return Err(error(
                "an ao target sends many events in one request: remove `forward_query`",
            ));
        }
        let keys = self.own_keys(SecretFormat::Text)?.unwrap_or_default();
        let [key] = <[Key; 1]>::try_from(keys).map_err(|_| {
            error("an ao target needs exactly one secret, its AO Webhook's: add secrets = [\"env:AO_WEBHOOK_SECRET\"]")
        })?;
        Ok(AoSender {
            transport,
            key,
            scopes_record_ids: self
                .taken_sources()
                .filter(|it| it.kind.name == ao::KIND)
                .count()
                > 1,
        })
    }

    fn tools(&self) -> Result<HttpTools, Error> {
        let Self {
            reader,
            name,
            table,
            route,
            ..
        } = *self;
        self.refuse_body("a tools target is sent the call itself: remove `body`")?;
        let project = omnara::project_of_tools(reader, name, table, route, self.source_tables)?;
        Ok(HttpTools {
            transport: http_transport(self.reader, self.name, self.table)?,
            forwarding: self.forwarding(None)?,
            omnara: ToolCalls::new(project),
            served: ServedTools(table.tools.as_deref().cloned()),
            idempotent: ServedTools(match table.idempotent.as_deref() {
                Some(file::Idempotent::All(true)) => None,
                Some(file::Idempotent::Tools(tools)) => Some(tools.clone()),
                Some(file::Idempotent::All(false)) | None => Some(Vec::new()),
            }),
        })
    }

    fn taken_sources(&self) -> impl Iterator<Item = &Source> {
        self.sources
            .iter()
            .filter(|it| self.route.takes_source(&it.name))
    }

    fn warn_about_signatures(&self) {
        for source in self.taken_sources() {
            warnings::about_signature(self.reader, self.name, self.table, source);
        }
    }

    fn refuse_body(&self, problem: &str) -> Result<(), Error> {
        self.table
            .body
            .as_ref()
            .map_or(Ok(()), |body| Err(self.reader.error_at(body, problem)))
    }

    /// A pull target makes no request, so the settings of requests would do nothing.
    fn refuse_request_settings(&self) -> Result<(), Error> {
        let Self {
            reader,
            name,
            table,
            ..
        } = *self;
        let written = [
            ("url", table.url.is_some()),
            ("ca_file", table.ca_file.is_some()),
            ("client_cert", table.client_cert.is_some()),
            ("proxy", table.proxy.is_some()),
            ("socket", table.socket.is_some()),
            ("headers", !table.headers.is_empty()),
            ("concurrency", table.concurrency.is_some()),
            ("timeout", table.timeout.is_some()),
            ("rate_limit", table.rate_limit.is_some()),
            ("retry.give_up_on", !table.retry.give_up_on.is_empty()),
        ];
        match written.into_iter().find(|&(_, is_set)| is_set) {
        Some((key, _)) => Err(reader.error_at(name, format!("workers take the events of a pull target, so the relay has no use for `{key}`: remove it"))),
        None => Ok(()),
    }
    }

    fn own_keys(&self, format: SecretFormat) -> Result<Option<Vec<Key>>, Error> {
        let Some(written) = &self.table.secrets else {
            return Ok(None);
        };
        let what = format!("secret of target \"{}\"", **self.name);
        let secrets = secrets::read(self.reader, written, format, &what)?;
        Ok(Some(
            secrets
                .iter()
                .filter_map(Secret::shared_key)
                .cloned()
                .collect(),
        ))
    }

    /// `own_query` is the query of the target's URL. An app that verifies against `signed_url` sees it too.
    fn forwarding(&self, own_query: Option<&str>) -> Result<Forwarding, Error> {
        let signed_url = self.table.signed_url.as_ref();
        let signed_url = signed_url
            .map(|url| self.reader.signed_url(url, "signed_url"))
            .transpose()?;
        Ok(Forwarding {
            sources: self
                .sources
                .iter()
                .map(|source| (source.name.clone(), source.clone()))
                .collect(),
            own_keys: self.own_keys(SecretFormat::Base64)?,
            template: self.template.cloned(),
            forward_query: self.table.forward_query,
            signed_url: signed_url.map(|url| match own_query {
                Some(query) if !url.contains('?') => format!("{url}?{query}"),
                _ => url,
            }),
        })
    }
}

pub fn http_transport(
    reader: &Reader,
    name: &At<String>,
    table: &file::Target,
) -> Result<HttpTransport, Error> {
    let url = table.url.as_ref().ok_or_else(|| {
        reader.error_at(name, format!("target \"{}\" has no `url`: add one, or add kind = \"pull\" if workers take its events", **name))
    })?;
    let client = reader.client(
        url,
        table.connection(),
        &format!("the url of target \"{}\"", **name),
    )?;
    with_headers(
        reader,
        client,
        &table.headers,
        reader.positive(&table.timeout, "timeout", 30)?,
    )
}

type HeaderTable = BTreeMap<At<String>, At<String>>;

/// A transport that adds the configured headers to each request.
pub fn with_headers(
    reader: &Reader,
    client: Client,
    table: &HeaderTable,
    timeout: Duration,
) -> Result<HttpTransport, Error> {
    let (headers, secrets) = headers(reader, table)?;
    Ok(HttpTransport {
        redactions: [client.redactions(), secrets].concat(),
        client,
        headers,
        timeout,
    })
}

/// The `headers` of a target or an alert, and the secrets in them.
fn headers(reader: &Reader, table: &HeaderTable) -> Result<(HeaderMap, Vec<String>), Error> {
    let mut headers = HeaderMap::new();
    let mut redactions = Vec::new();
    for (header, written) in table {
        let parsed = reader.header_name(header)?;
        if is_reserved_header(parsed.as_str()) {
            return Err(
                reader.error_at(header, format!("the relay sets {parsed} itself: remove it"))
            );
        }
        let what = format!("the value of header {parsed}");
        let text = if is_credential_name(parsed.as_str()) {
            reader.credential(written, &what, SecretFormat::Token)?
        } else {
            reader.resolve_or(written, &what, "unread")?
        };
        let mut value = HeaderValue::from_str(&text).map_err(|_| {
            let problem = if text.contains(['\r', '\n']) {
                "must be one line of text"
            } else if text.is_ascii() {
                "has a control character, which a header cannot hold: remove it"
            } else {
                "has a non-ASCII character, which a header cannot hold: remove it, or percent-encode the value"
            };
            reader.error_at(written, format!("{what} {problem}"))
        })?;
        value.set_sensitive(true);
        headers.insert(parsed, value);
        // The credential after a scheme such as `Bearer` can be echoed by itself.
        let credential = text
            .split_once(' ')
            .map(|(_, credential)| credential.to_owned());
        redactions.extend([text].into_iter().chain(credential));
    }
    Ok((headers, redactions))
}
