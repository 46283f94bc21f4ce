//! A shared secret's bytes, and the HMACs that they make.

use std::fmt;
use std::sync::Arc;

use hmac::{EagerHash, Hmac, KeyInit, Mac};
use serde::{Deserialize, Serialize};
use sha1::Sha1;
use sha2::{Digest, Sha256, Sha512};
use subtle::ConstantTimeEq;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Hash {
    Sha1,
    Sha256,
    Sha512,
}

impl Hash {
    pub fn output_len(self) -> usize {
        match self {
            Self::Sha1 => Sha1::output_size(),
            Self::Sha256 => Sha256::output_size(),
            Self::Sha512 => Sha512::output_size(),
        }
    }
}

fn keyed<H: EagerHash>(key: &[u8]) -> Hmac<H> {
    Hmac::new_from_slice(key).expect("HMAC takes a key of any length")
}

#[derive(Clone)]
pub struct Key {
    bytes: Arc<[u8]>,
    /// Almost every scheme uses SHA-256, so its key schedule is computed once.
    sha256: Arc<Hmac<Sha256>>,
}

impl Key {
    pub fn new(bytes: &[u8]) -> Self {
        Self {
            bytes: bytes.into(),
            sha256: keyed(bytes).into(),
        }
    }

    pub fn expose(&self) -> &[u8] {
        &self.bytes
    }

    /// The HMAC of all that `write` passes to its argument, or `None` if `write` gives up.
    pub(super) fn mac(
        &self,
        hash: Hash,
        write: impl FnOnce(&mut dyn FnMut(&[u8])) -> Option<()>,
    ) -> Option<Vec<u8>> {
        fn run(
            mut mac: impl Mac,
            write: impl FnOnce(&mut dyn FnMut(&[u8])) -> Option<()>,
        ) -> Option<Vec<u8>> {
            write(&mut |bytes| mac.update(bytes))?;
            Some(mac.finalize().into_bytes().to_vec())
        }
        match hash {
            Hash::Sha1 => run(keyed::<Sha1>(&self.bytes), write),
            Hash::Sha256 => run(Hmac::clone(&self.sha256), write),
            Hash::Sha512 => run(keyed::<Sha512>(&self.bytes), write),
        }
    }

    /// The HMAC-SHA256 of `prefix` followed by `body`.
    pub fn digest(&self, prefix: &[u8], body: &[u8]) -> [u8; 32] {
        let mac = Hmac::clone(&self.sha256)
            .chain_update(prefix)
            .chain_update(body);
        mac.finalize().into_bytes().into()
    }

    /// Compares digests in constant time, so that the timing reveals neither the key nor its length.
    pub fn equals(&self, candidate: &[u8]) -> bool {
        self.digest(b"", candidate)
            .ct_eq(&self.digest(b"", &self.bytes))
            .into()
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Key(hidden)")
    }
}
