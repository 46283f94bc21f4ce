//! A source of every kind, for the targets to send requests to.

use std::sync::LazyLock;
use std::time::Duration;

use crate::signature::{Key, Secret};
use crate::source::{Signing, Source, kind_names};
use crate::time::Timestamp;

/// The fuzzer cannot compute a signature with this secret, and it is no source's token.
pub const SECRET: &str = "YSBzZWNyZXQgdGhhdCBubyBpbnB1dCBrbm93cw==";
pub const NOW: Timestamp = Timestamp::from_millis(1_700_000_000_000);

pub static SOURCES: LazyLock<Vec<Source>> = LazyLock::new(|| {
    let source = |name: &str| {
        let mut signing = Signing::default();
        signing.kind = name.into();
        Source {
            secrets: vec![
                Secret::Shared(Key::new(SECRET.as_bytes())),
                Secret::Ed25519(vec![7; 32]),
            ],
            tolerance: Duration::from_secs(300),
            ..signing.local_source(name, SECRET).unwrap()
        }
    };
    kind_names().into_iter().map(source).collect()
});
