//! An issued certificate with its private key, and when it is due for renewal.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use instant_acme::CertificateIdentifier;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use x509_cert::der::Decode;
use x509_cert::ext::pkix::AuthorityKeyIdentifier;

use crate::http::tls;
use crate::time::Timestamp;

pub struct Certificate {
    pub key: Arc<CertifiedKey>,
    /// The private key, followed by the chain.
    pub pem: String,
    pub expires_at: Timestamp,
    pub lifetime: Duration,
    /// How the authority knows it, for renewal information (RFC 9773).
    pub id: Option<CertificateIdentifier<'static>>,
    pub renews_at: Timestamp,
    /// The authority's latest window for renewing it, and when to ask for that again.
    window: Option<Range<Timestamp>>,
    pub asks_at: Timestamp,
}

impl Certificate {
    /// Returns `None` unless the text holds a certificate and the key that belongs to it.
    pub fn parse(pem: String) -> Option<Self> {
        let chain = CertificateDer::pem_slice_iter(pem.as_bytes());
        let chain = chain.collect::<Result<Vec<_>, _>>().ok()?;
        let leaf = x509_cert::Certificate::from_der(chain.first()?).ok()?;
        let validity = leaf.tbs_certificate.validity;
        let starts_at = Timestamp::EPOCH + validity.not_before.to_unix_duration();
        let expires_at = Timestamp::EPOCH + validity.not_after.to_unix_duration();
        let private = PrivateKeyDer::from_pem_slice(pem.as_bytes()).ok()?;
        let lifetime = expires_at.since(starts_at);
        let authority = leaf
            .tbs_certificate
            .get::<AuthorityKeyIdentifier>()
            .ok()
            .flatten();
        let id = authority
            .and_then(|(_, authority)| authority.key_identifier)
            .map(|key| {
                CertificateIdentifier::new(
                    key.as_bytes().into(),
                    leaf.tbs_certificate.serial_number.as_bytes().into(),
                )
            });
        Some(Self {
            key: CertifiedKey::from_der(chain, private, &tls::provider())
                .ok()?
                .into(),
            pem,
            expires_at,
            lifetime,
            id,
            // Unless the authority says otherwise, a third of the lifetime is left for fixing a renewal that fails.
            renews_at: expires_at - lifetime / 3,
            window: None,
            asks_at: Timestamp::EPOCH,
        })
    }

    /// Chooses a random time in the window, and keeps it for as long as the window stays the same.
    pub fn renew_within(&mut self, window: Range<Timestamp>) {
        if window.start < window.end && self.window.as_ref() != Some(&window) {
            let chosen = window.start + window.end.since(window.start).mul_f64(fastrand::f64());
            self.renews_at = chosen.min(self.expires_at - self.lifetime / 10);
            self.window = Some(window);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// It has the key identifier and the serial number of the example in RFC 9773.
    fn example() -> Certificate {
        let key = rcgen::KeyPair::generate().unwrap();
        let mut params = rcgen::CertificateParams::default();
        params.serial_number = Some(0x8765_4321.into());
        params.use_authority_key_identifier_extension = true;
        params.key_identifier_method = rcgen::KeyIdMethod::PreSpecified(
            hex::decode("69885b6b87464041e1b37b847ba0ae2cde01c8d4").unwrap(),
        );
        Certificate::parse(key.serialize_pem() + &params.self_signed(&key).unwrap().pem()).unwrap()
    }

    #[test]
    fn its_id_is_the_one_that_the_authority_expects() {
        assert_eq!(
            example().id.unwrap().to_string(),
            "aYhba4dGQEHhs3uEe6CuLN4ByNQ.AIdlQyE"
        );
    }

    #[test]
    fn a_time_in_the_window_is_chosen_once_and_is_never_after_the_expiry() {
        let mut certificate = example();
        let window = Timestamp::from_millis(1 << 40)..Timestamp::from_millis(1 << 41);
        certificate.renew_within(window.clone());
        let chosen = certificate.renews_at;
        certificate.renew_within(window.clone());
        certificate.renew_within(window.end..window.start);
        assert!(window.contains(&chosen) && certificate.renews_at == chosen);
        certificate
            .renew_within(certificate.expires_at..certificate.expires_at + certificate.lifetime);
        assert!(certificate.renews_at < certificate.expires_at);
    }
}
