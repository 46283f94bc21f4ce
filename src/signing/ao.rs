//! AO Webhooks.

use http::HeaderMap;

use super::{Claim, Key, NoClaim, header, hex_digest, unix_seconds};

pub const TIMESTAMP: &str = "x-ao-timestamp";
pub const SIGNATURE: &str = "x-ao-signature-256";

/// AO counts a malformed header as a missing one.
pub fn claim(headers: &HeaderMap) -> Result<Claim, NoClaim> {
    let signature = header(headers, SIGNATURE).ok_or(NoClaim::Unsigned(SIGNATURE))?;
    let digest = signature.strip_prefix(b"sha256=").and_then(hex_digest);
    let time = header(headers, TIMESTAMP).unwrap_or_default();
    Ok(Claim {
        prefix: [time, b"."].concat(),
        digests: vec![digest.ok_or(NoClaim::Incomplete(SIGNATURE))?],
        timestamp: Some(unix_seconds(time).ok_or(NoClaim::Incomplete(TIMESTAMP))?),
    })
}

pub fn sign(key: &Key, timestamp: i64, body: &[u8]) -> String {
    format!("sha256={}", hex::encode(key.digest(format!("{timestamp}.").as_bytes(), body)))
}
