//! Makes every replica read its config again.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::action::{Action, Summary};
use crate::ops::access::{Caller, Permission};
use crate::ops::audit_log::{Counts, Intent};
use crate::ops::error::Result;
use crate::ops::handle::Ops;
use crate::ops::views::Reloaded;
use crate::text::counted;

#[derive(clap::Args, Clone, Default, Deserialize, Serialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Reload {}

impl Action for Reload {
    const NAME: &str = "reload";
    const ABOUT: &str = "Make a running relay read its config again, and show what changed";
    const PERMISSION: Permission = Permission::Admin;
    type Output = Reloaded;

    async fn run(&self, ops: &Arc<Ops>, caller: &Caller) -> Result<Reloaded> {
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
        let others = done.other_replicas.filter(|&count| count > 0);
        let others =
            others.map(|count| format!("{} reloaded too.", counted(count, "other replica")));
        Summary {
            sentences: [sentence.into()].into_iter().chain(others).collect(),
            items,
            caveats: restart.into_iter().collect(),
            warnings: done.warnings.clone(),
            failure: None,
        }
    }
}

impl Ops {
    /// `actor` is a token's name, or the signal that asked.
    pub async fn reload(self: &Arc<Self>, actor: &str) -> Result<Reloaded> {
        let ops = self.clone();
        let reload = async move {
            let mut reloaded = ops.reload_this_replica().await?;
            if ops.store.is_shared()
                && let Err(cause) = ops.reload_other_replicas(&mut reloaded).await
            {
                reloaded.warnings.push(format!(
                    "the other replicas may not have reloaded: {}",
                    cause.message()
                ));
            }
            Ok(reloaded)
        };
        let count = |reloaded: &Reloaded| {
            Counts::of(reloaded.added.len() + reloaded.changed.len() + reloaded.removed.len())
        };
        self.audit_log
            .run(Intent::new(actor, "reload", ()), reload, count)
            .await
    }
}
