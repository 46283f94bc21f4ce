//! Keeps the account's key and the certificate in files that only the relay's user can read.
//!
//! A file's name depends on the authority, and a certificate's on its domains too. A certificate from a staging
//! authority, or for other domains, is therefore never mistaken for the configured one.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use instant_acme::Key;
use rustls::pki_types::PrivatePkcs8KeyDer;
use sha2::{Digest, Sha256};

use super::certificate::Certificate;
use super::settings::Settings;

#[derive(Clone, PartialEq)]
pub struct Cache {
    dir: PathBuf,
    account: PathBuf,
    certificate: PathBuf,
}

impl Cache {
    pub fn new(data_dir: &Path, settings: &Settings) -> Self {
        let hash = |text: &str| hex::encode(&Sha256::digest(text)[..8]);
        let authority = settings.directory.endpoint.expose_url();
        let domains: BTreeSet<_> = settings.domains.iter().map(String::as_str).collect();
        let order = format!(
            "{authority} {}",
            domains.into_iter().collect::<Vec<_>>().join(" ")
        );
        let dir = data_dir.join("acme");
        Self {
            account: dir.join(format!("account-{}.der", hash(authority))),
            certificate: dir.join(format!("certificate-{}.pem", hash(&order))),
            dir,
        }
    }

    /// A file that is missing or damaged is the same as no certificate, and the next order replaces it.
    pub fn certificate(&self) -> Option<Certificate> {
        Certificate::parse(std::fs::read_to_string(&self.certificate).ok()?)
    }

    pub fn save_certificate(&self, certificate: &Certificate) -> Result<()> {
        self.write(&self.certificate, certificate.pem.as_bytes())
    }

    /// Makes and saves a key if there is no usable one.
    pub fn account_key(&self) -> Result<(Key, PrivatePkcs8KeyDer<'static>)> {
        let saved = PrivatePkcs8KeyDer::from(std::fs::read(&self.account).unwrap_or_default());
        if let Ok(key) = Key::from_pkcs8_der(saved.clone_key()) {
            return Ok((key, saved));
        }
        let (key, der) = Key::generate_pkcs8()?;
        self.write(&self.account, der.secret_pkcs8_der())?;
        Ok((key, der))
    }

    fn write(&self, file: &Path, bytes: &[u8]) -> Result<()> {
        let write = || {
            crate::store::create_private_dir(&self.dir)?;
            let mut temporary = tempfile::NamedTempFile::new_in(&self.dir)?;
            temporary.write_all(bytes)?;
            temporary.as_file().sync_all()?;
            temporary.persist(file)?;
            std::fs::File::open(&self.dir)?.sync_all()
        };
        write().with_context(|| {
            format!(
                "cannot write {}, so check its disk and permissions",
                file.display()
            )
        })
    }
}
