//! The handle. Each of its operations is in the file of its feature.

use std::sync::Arc;

use crate::store::backend::Backend;

/// Agents' timelines, their gaps, and their tool calls.
#[derive(Clone)]
pub struct Agents {
    pub(in crate::store) backend: Arc<Backend>,
    /// On PostgreSQL, concurrent writes would each find the same space free, and together pass `max_size`.
    pub(super) one_large_result: Arc<tokio::sync::Mutex<()>>,
}

impl Agents {
    pub(in crate::store) fn new(backend: Arc<Backend>) -> Self {
        Self {
            backend,
            one_large_result: Arc::default(),
        }
    }
}
