//! Checks as much of the server's certificate as `sslmode` asks for. By itself, rustls checks all of it.

use std::path::PathBuf;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::WebPkiSupportedAlgorithms;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::http::tls;
use crate::http::trust::{verify_tls12_signature, verify_tls13_signature};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Check {
    Nothing,
    Issuer,
    IssuerAndName,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Trust {
    pub check: Check,
    /// The file of trusted certificates, or `None` for the system's.
    pub roots: Option<PathBuf>,
}

impl Trust {
    pub fn connector(&self) -> Result<MakeRustlsConnect, String> {
        let mut config = tls::client(self.roots.as_deref())?;
        // PostgreSQL 17 needs this of a client that starts with TLS, and older ones ignore it.
        config.alpn_protocols = vec![b"postgresql".to_vec()];
        if self.check == Check::Nothing || self.roots.is_some() {
            let named = self
                .roots
                .as_deref()
                .map(tls::certificates)
                .transpose()?
                .unwrap_or_default();
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(named.iter().cloned());
            let algorithms = config.crypto_provider().signature_verification_algorithms;
            let verifier = Verifier {
                check: self.check,
                named,
                roots,
                algorithms,
            };
            config
                .dangerous()
                .set_certificate_verifier(Arc::new(verifier));
        }
        Ok(MakeRustlsConnect::new(config))
    }
}

#[derive(Debug)]
struct Verifier {
    check: Check,
    named: Vec<CertificateDer<'static>>,
    roots: RootCertStore,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        chain: &[CertificateDer],
        name: &ServerName,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let parsed = || ParsedCertificate::try_from(certificate);
        // `openssl req -x509` marks a self-signed certificate as an authority, which rustls would refuse for a
        // server. A certificate that the operator has named needs no issuer.
        if self.check != Check::Nothing && !self.named.iter().any(|named| named == certificate) {
            verify_server_cert_signed_by_trust_anchor(
                &parsed()?,
                &self.roots,
                chain,
                now,
                self.algorithms.all,
            )?;
        }
        if self.check == Check::IssuerAndName {
            verify_server_name(&parsed()?, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
