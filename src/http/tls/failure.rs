//! Classifies a failed handshake, and gives its remedy.

use std::fmt;

use super::pem::KEY_TYPES;

/// Where the relay's own clients get their root certificates.
pub const CA_FILE: &str = "`ca_file`";
pub const VERSION_1_REMEDY: &str = "The server's certificate is of X.509 version 1. Issue it again with a subjectAltName: \
    add -extfile <(echo subjectAltName=DNS:HOST) to `openssl x509 -req`";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    NotTls,
    NoHandshake,
    /// In TLS 1.3 this arrives after the handshake, as the answer to the first request, which the server has not read.
    ClientRefused,
    Incompatible,
    UnknownIssuer,
    WrongName,
    OutOfDate,
    Version1,
    MarkedAsAuthority,
    OtherCertificate,
}

/// The first that matches decides. These are texts, because h2 and the brokers' clients keep only the text of an error.
const SYMPTOMS: [(Fault, &[&str]); 10] = [
    (Fault::NotTls, &["corrupt message"]),
    (Fault::NoHandshake, &["handshake eof"]),
    (
        Fault::ClientRefused,
        &[
            "alert: Certificate",
            "alert: BadCertificate",
            "alert: UnsupportedCertificate",
            "alert: UnknownCA",
            "alert: AccessDenied",
            "alert: DecryptError",
        ],
    ),
    (
        Fault::Incompatible,
        &[
            "HandshakeFailure",
            "ProtocolVersion",
            "peer is incompatible",
        ],
    ),
    (Fault::UnknownIssuer, &["UnknownIssuer", "BadSignature"]),
    (Fault::WrongName, &["not valid for name"]),
    (Fault::OutOfDate, &["certificate expired", "not valid yet"]),
    (Fault::Version1, &["UnsupportedCertVersion"]),
    (Fault::MarkedAsAuthority, &["CaUsedAsEndEntity"]),
    (Fault::OtherCertificate, &["invalid peer certificate"]),
];

#[derive(Debug, thiserror::Error)]
pub struct Failure {
    pub fault: Option<Fault>,
    cause: String,
    /// What a URL has for a server without TLS.
    plain_scheme: &'static str,
    /// Where this client gets its root certificates, such as `--ca-file`.
    roots: &'static str,
}

impl Failure {
    /// `cause` is a library's message.
    pub fn new(cause: String, plain_scheme: &'static str, roots: &'static str) -> Self {
        let found = SYMPTOMS
            .iter()
            .find(|(_, texts)| texts.iter().any(|text| cause.contains(text)));
        Self {
            fault: found.map(|&(fault, _)| fault),
            cause,
            plain_scheme,
            roots,
        }
    }

    pub fn timed_out(plain_scheme: &'static str) -> Self {
        Self {
            fault: Some(Fault::NoHandshake),
            cause: "timed out in the TLS handshake".into(),
            plain_scheme,
            roots: CA_FILE,
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self {
            cause,
            plain_scheme,
            roots,
            ..
        } = self;
        match self.fault {
            None => f.write_str(cause),
            Some(Fault::NotTls) => write!(
                f,
                "this port does not speak TLS. Use {plain_scheme}, or the server's TLS port ({cause})"
            ),
            Some(Fault::NoHandshake) => write!(
                f,
                "{cause}. If this port does not speak TLS, use {plain_scheme}"
            ),
            Some(Fault::ClientRefused) => write!(
                f,
                "{cause}. The server needs a client certificate that it trusts: check `client_cert`"
            ),
            Some(Fault::Incompatible) => write!(
                f,
                "{cause}. The server may need `client_cert`, or may lack TLS 1.2 or 1.3 with ECDHE and AES-GCM or ChaCha20. Its key must be {KEY_TYPES}"
            ),
            Some(Fault::UnknownIssuer) => write!(
                f,
                "{cause}. Name the server's certificate or its root in {roots}, and check that the server sends its whole chain"
            ),
            Some(Fault::WrongName) => write!(
                f,
                "{cause}. Use a host name from the certificate in the URL, or add this one to its subjectAltName"
            ),
            Some(Fault::OutOfDate) => write!(
                f,
                "{cause}. Renew the certificate, or check this machine's clock"
            ),
            Some(Fault::Version1) => write!(f, "{cause}. {VERSION_1_REMEDY}"),
            Some(Fault::MarkedAsAuthority) => write!(
                f,
                "the server's certificate is marked as an authority's. Name it in {roots}, or issue a new one for server authentication"
            ),
            Some(Fault::OtherCertificate) => write!(
                f,
                "{cause}. Name the server's own certificate in {roots}, or issue a new one for server authentication"
            ),
        }
    }
}
