//! A target's settings, as its lane uses them.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::lane::{Policy, RetryPolicy};
use crate::route::Route;
use crate::targets::Target;

pub struct LaneSettings {
    pub target: Target,
    pub route: Route,
    pub concurrency: usize,
    /// Requests a second.
    pub rate_limit: Option<f64>,
    pub retry: RetryPolicy,
}

/// The settings of every target, by its name.
pub type Settings = BTreeMap<Arc<str>, Arc<LaneSettings>>;

impl LaneSettings {
    pub(super) fn policy(&self) -> Policy {
        Policy {
            concurrency: self.concurrency,
            rate_limit: self.rate_limit,
            retry: self.retry.clone(),
            batch: self.target.batch_limit(),
            order_rule: self.route.order_rule(),
        }
    }
}
