//! Decides whether a server's certificate is trusted.
//!
//! rustls accepts only certificates in the form that public authorities issue. OpenSSL's usual commands make
//! other forms, which curl accepts: `req -x509` marks a server's certificate as an authority's, `x509 -req`
//! makes one of version 1, and both put the host in the common name alone. Such a certificate is accepted if it
//! is trusted itself, or if a trusted root signed it directly. Its dates, purpose and name are still checked.

use std::net::IpAddr;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, ServerName, TrustAnchor, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use x509_cert::der::oid::db::{rfc4519, rfc5280};
use x509_cert::der::{AnyRef, Decode, Encode, Tag};
use x509_cert::ext::pkix::{ExtendedKeyUsage, SubjectAltName};
use x509_cert::name::Name;
use x509_cert::spki::SubjectPublicKeyInfoOwned;
use x509_cert::{Certificate, TbsCertificate, Version};

#[derive(Debug)]
pub struct Verifier {
    pub roots: RootCertStore,
    /// The certificates in `ca_file`. A server that presents one of them needs no issuer.
    pub named: Vec<CertificateDer<'static>>,
    pub algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    /// A root with name constraints is left to rustls, which enforces them.
    fn is_signed_by(&self, certificate: &Certificate, root: &TrustAnchor) -> Option<bool> {
        let subject: Name = AnyRef::new(Tag::Sequence, &root.subject)
            .and_then(AnyRef::decode_as)
            .ok()?;
        if root.name_constraints.is_some() || subject != certificate.tbs_certificate.issuer {
            return None;
        }
        let key: SubjectPublicKeyInfoOwned =
            AnyRef::new(Tag::Sequence, &root.subject_public_key_info)
                .and_then(AnyRef::decode_as)
                .ok()?;
        let key = key.subject_public_key.raw_bytes();
        let signed = certificate.tbs_certificate.to_der().ok()?;
        let signature = certificate.signature.raw_bytes();
        let mut algorithms = self.algorithms.all.iter();
        Some(algorithms.any(|it| it.verify_signature(key, &signed, signature).is_ok()))
    }

    fn trusts_directly(&self, der: &CertificateDer, certificate: &Certificate) -> bool {
        let mut roots = self.roots.roots.iter();
        self.named.contains(der)
            || roots.any(|root| self.is_signed_by(certificate, root) == Some(true))
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        der: &CertificateDer,
        chain: &[CertificateDer],
        name: &ServerName,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let strict = ParsedCertificate::try_from(der).and_then(|parsed| {
            let algorithms = self.algorithms.all;
            verify_server_cert_signed_by_trust_anchor(
                &parsed,
                &self.roots,
                chain,
                now,
                algorithms,
            )?;
            verify_server_name(&parsed, name)
        });
        if let Err(error) = strict {
            let Ok(certificate) = Certificate::from_der(der) else {
                return Err(error);
            };
            let fields = &certificate.tbs_certificate;
            if !self.trusts_directly(der, &certificate) {
                // rustls objects to the form first, which would hide that the issuer is the problem.
                let is_about_form =
                    matches!(error, Error::InvalidCertificate(CertificateError::Other(_)));
                return Err(
                    match is_about_form && (chain.is_empty() || fields.issuer == fields.subject) {
                        true => CertificateError::UnknownIssuer.into(),
                        false => error,
                    },
                );
            }
            check_dates(fields, now)?;
            check_purpose(fields)?;
            check_name(der, fields, name)?;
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

fn check_dates(fields: &TbsCertificate, time: UnixTime) -> Result<(), CertificateError> {
    let not_before = UnixTime::since_unix_epoch(fields.validity.not_before.to_unix_duration());
    let not_after = UnixTime::since_unix_epoch(fields.validity.not_after.to_unix_duration());
    if time < not_before {
        return Err(CertificateError::NotValidYetContext { time, not_before });
    }
    if time > not_after {
        return Err(CertificateError::ExpiredContext { time, not_after });
    }
    Ok(())
}

fn check_purpose(fields: &TbsCertificate) -> Result<(), CertificateError> {
    match fields.get::<ExtendedKeyUsage>() {
        Ok(None) => Ok(()),
        Ok(Some((_, usage))) if usage.0.contains(&rfc5280::ID_KP_SERVER_AUTH) => Ok(()),
        _ => Err(CertificateError::InvalidPurpose),
    }
}

/// As in curl, the common name counts only if the certificate has no `subjectAltName`.
fn check_name(
    der: &CertificateDer,
    fields: &TbsCertificate,
    name: &ServerName,
) -> Result<(), Error> {
    if fields.version != Version::V1 {
        // Parsing also refuses a critical extension that is not understood.
        let parsed = ParsedCertificate::try_from(der)?;
        if !matches!(fields.get::<SubjectAltName>(), Ok(None)) {
            return verify_server_name(&parsed, name);
        }
    }
    let attributes = fields.subject.0.iter().flat_map(|it| it.0.iter());
    let common_name = attributes.rev().find(|it| it.oid == rfc4519::CN);
    let common_name = common_name.map(|it| String::from_utf8_lossy(it.value.value()).into_owned());
    if common_name
        .as_ref()
        .is_some_and(|it| matches_name(it, name))
    {
        return Ok(());
    }
    Err(CertificateError::NotValidForNameContext {
        expected: name.to_owned(),
        presented: Vec::from_iter(common_name),
    }
    .into())
}

fn matches_name(common_name: &str, name: &ServerName) -> bool {
    if let ServerName::IpAddress(address) = name {
        return common_name.parse() == Ok(IpAddr::from(*address));
    }
    let name = name.to_str();
    match common_name.strip_prefix("*.").filter(|it| it.contains('.')) {
        Some(parent) => name
            .split_once('.')
            .is_some_and(|(_, rest)| rest.eq_ignore_ascii_case(parent)),
        None => name.eq_ignore_ascii_case(common_name),
    }
}

/// As rustls's function of this name, but it also accepts the key of a version 1 certificate.
fn verify_tls12_signature(
    message: &[u8],
    certificate: &CertificateDer,
    signature: &DigitallySignedStruct,
    algorithms: &WebPkiSupportedAlgorithms,
) -> Result<HandshakeSignatureValid, Error> {
    crypto::verify_tls12_signature(message, certificate, signature, algorithms).or_else(|error| {
        verify_with_version_1(message, certificate, signature, algorithms).ok_or(error)
    })
}

/// As rustls's function of this name, but it also accepts the key of a version 1 certificate.
fn verify_tls13_signature(
    message: &[u8],
    certificate: &CertificateDer,
    signature: &DigitallySignedStruct,
    algorithms: &WebPkiSupportedAlgorithms,
) -> Result<HandshakeSignatureValid, Error> {
    crypto::verify_tls13_signature(message, certificate, signature, algorithms).or_else(|error| {
        verify_with_version_1(message, certificate, signature, algorithms).ok_or(error)
    })
}

fn verify_with_version_1(
    message: &[u8],
    certificate: &CertificateDer,
    signed: &DigitallySignedStruct,
    algorithms: &WebPkiSupportedAlgorithms,
) -> Option<HandshakeSignatureValid> {
    let fields = Certificate::from_der(certificate).ok()?.tbs_certificate;
    let key = fields
        .subject_public_key_info
        .subject_public_key
        .raw_bytes();
    let (_, algorithms) = algorithms
        .mapping
        .iter()
        .find(|(scheme, _)| *scheme == signed.scheme)?;
    let valid = algorithms.iter().any(|it| {
        it.verify_signature(key, message, signed.signature())
            .is_ok()
    });
    (valid && fields.version == Version::V1).then(HandshakeSignatureValid::assertion)
}
