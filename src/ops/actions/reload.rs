//! Asks the relay to read its config again, and remembers how that went.

use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use utoipa::ToSchema;

use super::action::{Action, Summary};
use crate::ops::access::{Caller, Permission};
use crate::ops::audit_log::{Counts, Intent};
use crate::ops::error::{Error, Result};
use crate::ops::handle::{Ops, ReloadReply};
use crate::ops::views::Reloaded;
use crate::store;

#[derive(clap::Args, Clone, Default, Deserialize, Serialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Reload {}

impl Action for Reload {
    const NAME: &str = "reload";
    const ABOUT: &str = "Make a running relay read its config again, and show what changed";
    const PERMISSION: Permission = Permission::Admin;
    type Output = Reloaded;

    async fn run(&self, ops: &Ops, caller: &Caller) -> Result<Reloaded> {
        ops.reload(&caller.name).await
    }

    fn summary(&self, done: &Reloaded) -> Summary {
        let changes = [
            ("added", &done.added),
            ("changed", &done.changed),
            ("removed", &done.removed),
        ];
        let items: Vec<_> = changes
            .iter()
            .flat_map(|(change, keys)| keys.iter().map(move |key| format!("{change} {key}")))
            .collect();
        let sentence = match items.is_empty() {
            true => {
                "Reloaded. Nothing has changed. A running relay does not see changes to its environment variables."
            }
            false => "Reloaded.",
        };
        let restart = (!done.needs_restart.is_empty()).then(|| {
            format!(
                "These take effect only after a restart: {}",
                done.needs_restart.join(", ")
            )
        });
        Summary {
            sentences: vec![sentence.into()],
            items,
            caveats: restart.into_iter().collect(),
            warnings: done.warnings.clone(),
            failure: None,
        }
    }
}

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
            result.map_err(Error::InvalidConfig)
        };
        let count = |reloaded: &Reloaded| {
            Counts::of(reloaded.added.len() + reloaded.changed.len() + reloaded.removed.len())
        };
        self.audit_log
            .run(Intent::new(actor, "reload", ()), reload, count)
            .await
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
