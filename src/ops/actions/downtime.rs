//! Dismisses the record of downtime, once its events have been sent again or given up.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::action::{Action, Summary};
use crate::ops::access::{Caller, Permission};
use crate::ops::audit_log::{Counts, Intent};
use crate::ops::error::Result;
use crate::ops::handle::Ops;
use crate::text::counted;

#[derive(clap::Args, Clone, Default, Deserialize, Serialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct DismissDowntime {}

#[derive(Deserialize, Serialize, ToSchema)]
pub struct DismissedDowntime {
    dismissed: usize,
}

impl Action for DismissDowntime {
    const NAME: &str = "dismiss-downtime";
    const ABOUT: &str = "Forget the times in which the relay was not listening";
    const PERMISSION: Permission = Permission::Operate;
    type Output = DismissedDowntime;

    async fn run(&self, ops: &Arc<Ops>, caller: &Caller) -> Result<DismissedDowntime> {
        let owned = ops.clone();
        let dismiss = async move {
            Ok(DismissedDowntime {
                dismissed: owned.forget_downtime().await?,
            })
        };
        let intent = Intent::new(&caller.name, "dismiss_downtime", ());
        ops.audit_log
            .run(intent, dismiss, |done| Counts::of(done.dismissed))
            .await
    }

    fn summary(&self, output: &DismissedDowntime) -> Summary {
        Summary {
            sentences: vec![format!(
                "Dismissed {} of downtime.",
                counted(output.dismissed, "period")
            )],
            ..Summary::default()
        }
    }
}
