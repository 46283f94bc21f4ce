//! Loads certificates and keys from PEM files.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

pub const KEY_TYPES: &str = "RSA (but not RSA-PSS), P-256, P-384 or Ed25519";

#[derive(Debug, thiserror::Error)]
pub enum SetupError {
    #[error("cannot read {0}: {1}")]
    Unreadable(PathBuf, std::io::Error),
    #[error("{0} holds no certificate: it must be PEM, with BEGIN CERTIFICATE")]
    NoCertificate(PathBuf),
    #[error("{0} holds no private key: it must be PEM, with no passphrase")]
    NoKey(PathBuf),
    #[error("{key} is not a usable key for {cert}: {cause}")]
    UnusableKey {
        key: PathBuf,
        cert: PathBuf,
        cause: String,
    },
    #[error(transparent)]
    Rustls(#[from] rustls::Error),
}

impl SetupError {
    pub(super) fn unusable_key(cert: &Path, key: &Path, cause: impl ToString) -> Self {
        Self::UnusableKey {
            key: key.into(),
            cert: cert.into(),
            cause: cause.to_string(),
        }
    }
}

#[allow(
    deprecated,
    reason = "ring lacks post-quantum key exchange, but is small and builds with a C compiler alone"
)]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

fn read(file: &Path) -> Result<Vec<u8>, SetupError> {
    std::fs::read(file).map_err(|error| SetupError::Unreadable(file.into(), error))
}

/// There is at least one.
pub fn certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>, SetupError> {
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&read(file)?).collect();
    found
        .ok()
        .filter(|found| !found.is_empty())
        .ok_or_else(|| SetupError::NoCertificate(file.into()))
}

pub fn private_key(file: &Path) -> Result<PrivateKeyDer<'static>, SetupError> {
    PrivateKeyDer::from_pem_slice(&read(file)?).map_err(|_| SetupError::NoKey(file.into()))
}
