//! Finds out why a signature did not match, by trying the keys that senders commonly use by mistake.
//!
//! This hashes the body several more times for an unauthenticated request, so it is rate limited.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::signature::{Secret, standard};
use crate::source::{Credentials, Request, Source};

/// The rate limit is a bucket of time that holds [`BURST`]. A diagnosis costs this much, plus the same for each 64 KiB.
const BASE_COST: Duration = Duration::from_millis(50);
const BURST: Duration = Duration::from_secs(2);

pub struct Diagnosis {
    /// When the bucket will be full again.
    refilled_at: Mutex<Instant>,
    /// The latest cause for each source. It is shown when the limit is reached, since refusals usually share a cause.
    latest: Mutex<HashMap<Arc<str>, String>>,
}

impl Default for Diagnosis {
    fn default() -> Self {
        Self {
            refilled_at: Mutex::new(Instant::now()),
            latest: Mutex::default(),
        }
    }
}

impl Diagnosis {
    pub fn explain(
        &self,
        source: &Source,
        all: &[Source],
        credentials: &Credentials,
        request: &Request,
    ) -> String {
        if self.try_spend(request.body.len()) {
            let cause = cause(source, all, credentials, request);
            self.latest
                .lock()
                .insert(source.name.clone(), cause.clone());
            return cause;
        }
        match self.latest.lock().get(&source.name) {
            Some(cause) => format!("too many failures to diagnose each one; the latest cause was: {cause}"),
            None => {
                "the signature matches no secret of this source (too many failures to diagnose each one)".into()
            }
        }
    }

    fn try_spend(&self, bytes: usize) -> bool {
        let mut refilled_at = self.refilled_at.lock();
        let now = Instant::now();
        let allowed = *refilled_at <= now + BURST;
        if allowed {
            *refilled_at = now.max(*refilled_at)
                + BASE_COST * u32::try_from(1 + (bytes >> 16)).unwrap_or(u32::MAX);
        }
        allowed
    }
}

fn cause(source: &Source, all: &[Source], credentials: &Credentials, request: &Request) -> String {
    let signed_with = |secrets: &[Secret]| source.verify(credentials, request, secrets).is_some();
    let undecoded = source
        .shared_keys()
        .filter(|_| source.kind.uses_standard_webhooks())
        .flat_map(standard::undecoded_keys);
    if signed_with(&undecoded.map(Secret::Shared).collect::<Vec<_>>()) {
        return "signed with the secret's text rather than its decoded bytes: the sender must base64-decode \
                the secret, after any whsec_, and use those bytes as the key"
            .into();
    }
    if let Some(other) = all
        .iter()
        .find(|other| other.name != source.name && signed_with(&other.secrets))
    {
        return format!(
            "signed with the secret of another source, \"{}\": send it to {}, or give the sender this source's secret",
            other.name, other.path
        );
    }
    credentials.likely_mistake(source).unwrap_or_else(|| {
        "the signature matches no secret of this source, so the sender has another one: copy the sender's \
         signing secret into this source's `secrets`"
            .into()
    })
}
