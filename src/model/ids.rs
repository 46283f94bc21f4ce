//! The ids of events and agents, and the webhook ids that the relay makes.

use std::fmt::{self, Write};

use sha2::{Digest, Sha256};

use crate::text::parse_hex;
use crate::time::Timestamp;

const LONGEST_WEBHOOK_ID: usize = 256;

/// An event's row in the store. Ids increase in order of receipt, and a store never reuses one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EventId(pub i64);

/// An agent's row in the store. An agent that two sources know has one id for each source.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct AgentId(pub i64);

impl EventId {
    pub const FIRST: Self = Self(1);
    pub const LAST: Self = Self(i64::MAX);

    pub fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }

    pub fn previous(self) -> Self {
        Self(self.0.saturating_sub(1))
    }

    /// The id that users see. The time of receipt makes it unique across stores, and the row's id lets
    /// the store find the event without another index.
    pub fn to_public(self, received_at: Timestamp) -> String {
        let mut id = String::with_capacity(24);
        let _ = write!(id, "hh_{:011x}{:06x}", received_at.as_millis(), self.0);
        id
    }

    /// The row that a public id points to. The caller must still compare the whole id with that row's.
    pub fn from_public(public_id: &str) -> Option<Self> {
        let digits = public_id.strip_prefix("hh_")?.get(11..)?;
        parse_hex(digits).map(Self)
    }

    /// The time of receipt that a public id contains.
    pub fn time_in_public(public_id: &str) -> Option<Timestamp> {
        let digits = public_id.strip_prefix("hh_")?.get(..11)?;
        parse_hex(digits).map(Timestamp::from_millis)
    }
}

impl fmt::Display for EventId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Returns the sender's id unchanged if it can be signed and sent in a header, and a hash of it otherwise.
/// A dot is not allowed, because it would make the signed text `id.timestamp.body` ambiguous.
pub fn usable_webhook_id(id: &[u8]) -> String {
    let plain = id
        .iter()
        .all(|&byte| byte.is_ascii_graphic() && byte != b'.');
    if plain && (1..=LONGEST_WEBHOOK_ID).contains(&id.len()) {
        crate::json::text(id).into_owned()
    } else {
        derived_webhook_id(id)
    }
}

/// A webhook id that is always the same for the same key.
pub fn derived_webhook_id(key: &[u8]) -> String {
    format!("msg_{}", hex::encode(&Sha256::digest(key)[..16]))
}

/// A unique id. It is predictable, so it must not be used as a secret.
pub fn random_id(prefix: &str) -> String {
    format!("{prefix}_{:032x}", fastrand::u128(..))
}
