//! Builds the TLS configuration of a listener.

use std::path::Path;
use std::sync::Arc;

use rustls::ServerConfig;
use rustls::server::ResolvesServerCert;
use rustls::sign::{CertifiedKey, SingleCertAndKey};

use super::pem::{self, SetupError, provider};

pub fn server(cert: &Path, key: &Path) -> Result<Arc<ServerConfig>, SetupError> {
    let certified = CertifiedKey::from_der(
        pem::certificates(cert)?,
        pem::private_key(key)?,
        &provider(),
    );
    let certified = certified.map_err(|cause| SetupError::unusable_key(cert, key, cause))?;
    resolving_server(Arc::new(SingleCertAndKey::from(certified)), None)
}

/// Asks `resolver` for the certificate of each handshake, and accepts `other_protocol` beside HTTP.
pub fn resolving_server(
    resolver: Arc<dyn ResolvesServerCert>,
    other_protocol: Option<&[u8]>,
) -> Result<Arc<ServerConfig>, SetupError> {
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_cert_resolver(resolver);
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    config.alpn_protocols.extend(other_protocol.map(Vec::from));
    Ok(Arc::new(config))
}
