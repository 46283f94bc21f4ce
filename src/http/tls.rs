//! Builds rustls configurations for clients and servers, from PEM files or the system's root certificates.

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use rustls::client::danger::ServerCertVerifier;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::ResolvesServerCert;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, ConfigBuilder, RootCertStore, ServerConfig, WantsVerifier};
use x509_cert::Certificate;
use x509_cert::der::{Decode, Encode};

use super::trust::Verifier;

pub(super) const HANDSHAKE_TIMED_OUT: &str = "timed out in the TLS handshake";
const HTTP_PROTOCOLS: [&[u8]; 2] = [b"h2", b"http/1.1"];

const NEEDS_CLIENT_CERT: &str =
    "The server needs a client certificate that it trusts: check `client_cert`";
pub const VERSION_1_REMEDY: &str = "The server's certificate is of X.509 version 1, and an intermediate signed it. \
    Name that intermediate in `ca_file`, or issue a certificate with a subjectAltName";
const KEY_TYPES: &str = "RSA (but not RSA-PSS), P-256, P-384 or Ed25519";

#[allow(
    deprecated,
    reason = "ring lacks post-quantum key exchange, but is small and builds with a C compiler alone"
)]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

fn read(file: &Path) -> Result<Vec<u8>, String> {
    std::fs::read(file).map_err(|error| format!("cannot read {}: {error}", file.display()))
}

pub fn certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    let found = CertificateDer::pem_slice_iter(&read(file)?)
        .collect::<Result<Vec<_>, _>>()
        .unwrap_or_default();
    if found.is_empty() {
        return Err(format!(
            "{} holds no certificate: it must be PEM, with BEGIN CERTIFICATE",
            file.display()
        ));
    }
    Ok(found)
}

fn private_key(file: &Path) -> Result<PrivateKeyDer<'static>, String> {
    PrivateKeyDer::from_pem_slice(&read(file)?).map_err(|_| {
        format!(
            "{} holds no private key: it must be PEM, with no passphrase",
            file.display()
        )
    })
}

/// A client's certificate, with its key.
#[derive(Clone)]
pub struct Identity(Arc<SingleCertAndKey>);

impl Identity {
    pub fn load(cert: &Path, key: &Path) -> Result<Self, String> {
        let unusable = |cause: &dyn Display| {
            format!(
                "{} is not a usable key for {}: {cause}",
                key.display(),
                cert.display()
            )
        };
        let chain = certificates(cert)?;
        let signer = provider().key_provider.load_private_key(private_key(key)?);
        let signer = signer.map_err(|_| unusable(&format!("it must be {KEY_TYPES}")))?;
        // rustls's own comparison cannot read the version 1 certificates that `openssl x509 -req` makes.
        let certified = Certificate::from_der(&chain[0])
            .and_then(|it| it.tbs_certificate.subject_public_key_info.to_der());
        if certified.map_err(|error| unusable(&error))?
            != signer.public_key().as_deref().unwrap_or_default()
        {
            return Err(unusable(&"the certificate is for another key"));
        }
        Ok(Self(Arc::new(CertifiedKey::new(chain, signer).into())))
    }
}

/// A client with no certificate of its own, which leaves the server's to `verifier`.
pub fn client(verifier: Arc<dyn ServerCertVerifier>) -> Result<ClientConfig, String> {
    let builder = client_builder()?.dangerous();
    Ok(builder
        .with_custom_certificate_verifier(verifier)
        .with_no_client_auth())
}

/// Trusts the certificates in `ca_file`, and perhaps the system's, by the rules of [`super::trust`].
pub(super) fn trusting(
    ca_file: Option<&Path>,
    system_roots: bool,
    identity: Option<&Identity>,
) -> Result<ClientConfig, String> {
    let verifier = Arc::new(verifier(ca_file, system_roots)?);
    let builder = client_builder()?
        .dangerous()
        .with_custom_certificate_verifier(verifier);
    Ok(match identity {
        Some(Identity(certificate)) => builder.with_client_cert_resolver(certificate.clone()),
        None => builder.with_no_client_auth(),
    })
}

fn client_builder() -> Result<ConfigBuilder<ClientConfig, WantsVerifier>, String> {
    ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(|error| error.to_string())
}

pub fn verifier(ca_file: Option<&Path>, system_roots: bool) -> Result<Verifier, String> {
    let named = ca_file.map(certificates).transpose()?.unwrap_or_default();
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(named.iter().cloned());
    if system_roots {
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    }
    Ok(Verifier {
        roots,
        named,
        algorithms: provider().signature_verification_algorithms,
    })
}

/// Whether this error is a server's refusal of the client's certificate. In TLS 1.3 that arrives after the
/// handshake, as the answer to the first request, which the server has then not read.
pub(super) fn is_refusal_of_client(cause: &str) -> bool {
    let alert = cause.split_once("received fatal alert: ");
    alert.is_some_and(|(_, alert)| {
        ["Certificate", "UnknownCA", "AccessDenied", "DecryptError"]
            .iter()
            .any(|it| alert.contains(it))
    })
}

/// Adds the remedy to the message of a TLS error. `plain_scheme` is what a URL has for a server without TLS.
///
/// It works on text, because HTTP/2 and the NATS client pass these errors on as text.
pub fn explain(cause: &str, plain_scheme: &str) -> String {
    let has = |texts: &[&str]| texts.iter().any(|text| cause.contains(text));
    let remedy = if has(&["corrupt message"]) {
        return format!(
            "this port does not speak TLS. Use {plain_scheme}, or the server's TLS port ({cause})"
        );
    } else if has(&["handshake eof", HANDSHAKE_TIMED_OUT]) {
        &format!("If this port does not speak TLS, use {plain_scheme}")
    } else if is_refusal_of_client(cause) {
        NEEDS_CLIENT_CERT
    } else if has(&[
        "HandshakeFailure",
        "ProtocolVersion",
        "peer is incompatible",
    ]) {
        &format!(
            "The server may need `client_cert`, or may lack TLS 1.2 or 1.3 with ECDHE and AES-GCM or ChaCha20. Its key must be {KEY_TYPES}"
        )
    } else if has(&["UnknownIssuer", "BadSignature"]) {
        "Name the server's certificate or its root in `ca_file`, and check that the server sends its whole chain"
    } else if has(&["not valid for name"]) {
        "Use a host name from the certificate in the URL, or add this one to its subjectAltName"
    } else if has(&["certificate expired", "not valid yet"]) {
        "Renew the certificate, or check this machine's clock"
    } else if has(&["UnsupportedCertVersion"]) {
        VERSION_1_REMEDY
    } else if has(&["CaUsedAsEndEntity"]) {
        return "the server's certificate is marked as an authority's. Name it in `ca_file`, or issue a new one for server authentication".into();
    } else if has(&["invalid peer certificate"]) {
        "Name the server's own certificate in `ca_file`, or issue a new one for server authentication"
    } else {
        return cause.into();
    };
    format!("{cause}. {remedy}")
}

pub fn server(cert: &Path, key: &Path) -> Result<Arc<ServerConfig>, String> {
    let chain = certificates(cert)?;
    let private = private_key(key)?;
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .and_then(|builder| {
            builder
                .with_no_client_auth()
                .with_single_cert(chain, private)
        })
        .map_err(|error| {
            format!(
                "{} is not a usable key for {}: {error}",
                key.display(),
                cert.display()
            )
        })?;
    config.alpn_protocols = HTTP_PROTOCOLS.map(Vec::from).into();
    Ok(Arc::new(config))
}

/// Asks `resolver` for the certificate of each handshake, and accepts one more protocol than HTTP.
pub fn resolving_server(
    resolver: Arc<dyn ResolvesServerCert>,
    protocol: &[u8],
) -> Result<Arc<ServerConfig>, String> {
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(|error| error.to_string())?
        .with_no_client_auth()
        .with_cert_resolver(resolver);
    config.alpn_protocols = HTTP_PROTOCOLS.map(Vec::from).into();
    config.alpn_protocols.push(protocol.into());
    Ok(Arc::new(config))
}
