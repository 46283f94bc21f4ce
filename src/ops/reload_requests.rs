//! Asks the relay to read its config again, and remembers how that went.

use tokio::sync::oneshot;

use super::error::{Error, Result};
use super::handle::{Ops, ReloadReply};
use super::views::Reloaded;
use crate::store;

impl Ops {
    pub(super) async fn reload_this_replica(&self) -> Result<Reloaded> {
        let (reply, answer) = oneshot::channel();
        let _ = self.reload_requests.send(reply).await;
        let result = answer
            .await
            .map_err(|_| Error::from(store::Error::Stopped))?;
        result.map_err(Error::InvalidConfig)
    }

    /// The relay calls this in a loop, and answers each request.
    pub async fn next_reload_request(&self) -> Option<ReloadReply> {
        self.waiting_reloads.lock().await.recv().await
    }

    pub fn record_reload(&self, result: &std::result::Result<Reloaded, crate::error::Error>) {
        metrics::gauge!("hookhold_reload_failed").set(u8::from(result.is_err()));
        let mut state = self.config_state.lock();
        state.failure = result.as_ref().err().map(ToString::to_string);
        if let Ok(reloaded) = result {
            state.loaded_at = self.clock.timestamp();
            state.needs_restart.clone_from(&reloaded.needs_restart);
        }
    }
}
