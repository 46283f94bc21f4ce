//! Validates `ingest.acme`. Nothing here contacts the authority.

use std::net::SocketAddr;

use url::Host;

use crate::acme::Settings;
use crate::config::file;
use crate::error::Error;
use crate::settings::reader::Reader;
use crate::settings::values::At;

const LETS_ENCRYPT: &str = "https://acme-v02.api.letsencrypt.org/directory";

pub fn settings(
    reader: &Reader,
    file: &file::File,
    listener: SocketAddr,
) -> Result<Option<Settings>, Error> {
    let Some(table) = &file.ingest.acme else {
        return Ok(None);
    };
    let refuse = |problem| Err(reader.error_at(&table.domains, problem));
    if file.ingest.tls.is_some() {
        return refuse("[ingest] has both acme and tls: keep one");
    }
    if file.store.url.is_some() {
        return refuse(
            "acme cannot be used with store.url, because replicas do not share a certificate or its challenges: \
             end TLS at your load balancer, or give each replica the same `tls` files",
        );
    }
    if table.domains.is_empty() {
        return refuse(
            "acme needs a name to certify: add one, as in domains = [\"hooks.example.com\"]",
        );
    }
    let mut domains = Vec::new();
    for written in table.domains.iter() {
        let domain = domain(written).map_err(|problem| reader.error_at(written, problem))?;
        if !domains.contains(&domain) {
            domains.push(domain);
        }
    }
    let url = table
        .directory
        .clone()
        .unwrap_or_else(|| LETS_ENCRYPT.to_owned().into());
    let directory = reader.client(&url, table.connection(), "the ACME directory")?;
    if !directory.endpoint.is_https() {
        return Err(reader.error_at(&url, "the ACME directory must start with https://"));
    }
    if listener.port() != 443 || listener.ip().is_loopback() {
        reader.note(format!(
            "The certificate authority connects to port 443 of {}, which must be forwarded to {listener}.",
            domains.join(" and ")
        ));
    }
    let contact = table.contact.as_ref().map(|email| contact(reader, email));
    Ok(Some(Settings {
        domains,
        contact: contact.transpose()?,
        directory,
    }))
}

#[derive(Debug, thiserror::Error)]
pub enum DomainError {
    #[error("acme cannot obtain a wildcard certificate: list each name, or use `tls`")]
    Wildcard,
    #[error(
        "this is not a domain name: write it like \"hooks.example.com\", with no scheme, port or path"
    )]
    NotAName,
}

/// Returns the name as a certificate has it: in lower case and ASCII, with no final dot.
pub fn domain(written: &str) -> Result<String, DomainError> {
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    };
    match Host::parse(written.trim().trim_end_matches('.')) {
        _ if written.contains('*') => Err(DomainError::Wildcard),
        Ok(Host::Domain(name)) if name.split('.').all(is_label) => Ok(name),
        _ => Err(DomainError::NotAName),
    }
}

fn contact(reader: &Reader, written: &At<String>) -> Result<String, Error> {
    let contact = reader.resolve_or(written, "the contact", "unread@example.com")?;
    let address = contact.strip_prefix("mailto:").unwrap_or(&contact);
    match address.split_once('@') {
        Some((user, host)) if !user.is_empty() && !user.contains(' ') && domain(host).is_ok() => {
            Ok(address.into())
        }
        _ => Err(reader.error_at(
            written,
            "the contact must be one email address, such as \"ops@example.com\"",
        )),
    }
}
