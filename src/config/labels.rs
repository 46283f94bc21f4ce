//! Describes each target for operators, without any part of its URL that may be secret.

use std::time::Duration;

use super::file;
use crate::dispatch;
use crate::model::TOOLS_KIND;
use crate::ops::TargetLabel;

/// A delivery that could be sent is normally taken within milliseconds.
const SLOW_AFTER: Duration = Duration::from_secs(10);
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

pub fn labels(file: &file::File, lanes: &dispatch::Settings) -> Vec<TargetLabel> {
    let label = |(name, lane): (
        &std::sync::Arc<str>,
        &std::sync::Arc<dispatch::LaneSettings>,
    )| {
        let target = &lane.target;
        let origin = target.origin();
        let is_shared = lanes
            .values()
            .any(|it| it.target.origin() == origin && !it.target.has_same_address(target));
        // A tool may rightly take all of its timeout.
        let table = file
            .targets
            .iter()
            .find(|(written, _)| written.as_str() == &**name);
        let timeout = table
            .and_then(|(_, table)| table.timeout)
            .map_or(DEFAULT_TIMEOUT, |span| span.duration);
        TargetLabel {
            name: name.clone(),
            kind: target.kind(),
            address: if is_shared {
                format!("{origin}/…#{}", target.address_digest())
            } else {
                origin.clone()
            },
            origin,
            overdue_after: (timeout * 2).min(lane.retry.max_age.unwrap_or(Duration::MAX) / 2),
            slow_after: SLOW_AFTER
                + target.batch_limit().max_wait.unwrap_or_default()
                + if target.kind() == TOOLS_KIND {
                    timeout
                } else {
                    Duration::ZERO
                },
        }
    };
    lanes.iter().map(label).collect()
}
