//! Asks the relay to read its config again, and remembers how that went.

use tokio::sync::oneshot;

use crate::ops::audit_log::{Counts, Intent};
use crate::ops::error::{Error, Result};
use crate::ops::handle::{Ops, ReloadReply};
use crate::ops::views::Reloaded;
use crate::store;

impl Ops {
    /// `actor` is a token's name, or the signal that asked.
    pub async fn reload(&self, actor: &str) -> Result<Reloaded> {
        let (reply, answer) = oneshot::channel();
        let sent = self.reload_requests.send(reply).await;
        sent.map_err(|_| Error::from(store::Error::Stopped))?;
        let reload = async move {
            let result = answer
                .await
                .map_err(|_| Error::from(store::Error::Stopped))?;
            result.map_err(|cause| {
                Error::invalid(format!(
                    "cannot reload, so the previous config is still in use: {cause}"
                ))
            })
        };
        let count =
            |it: &Reloaded| Counts::of(it.added.len() + it.changed.len() + it.removed.len());
        self.audit_log
            .run(Intent::new(actor, "reload", ()), reload, count)
            .await
    }

    /// The relay calls this in a loop, and answers each request.
    pub async fn next_reload_request(&self) -> Option<ReloadReply> {
        self.waiting_reloads.lock().await.recv().await
    }

    pub fn record_reload(&self, result: &std::result::Result<Reloaded, String>) {
        metrics::gauge!("hookhold_reload_failed").set(u8::from(result.is_err()));
        let mut state = self.config_state.lock();
        state.failure = result.as_ref().err().cloned();
        if let Ok(reloaded) = result {
            state.loaded_at = self.clock.timestamp();
            state.needs_restart.clone_from(&reloaded.needs_restart);
        }
    }
}
