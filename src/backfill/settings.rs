//! The validated settings of one source's backfill.

use std::time::Duration;

use crate::omnara::project::Project;
use crate::route::Router;
use crate::source::Source;
use crate::time::Timestamp;

#[derive(Clone)]
pub struct Settings {
    pub source: Source,
    pub router: Router,
    pub project: Project,
    /// Restricts the lists to one agent profile.
    pub profile: Option<String>,
    /// Whether the API is the main way in which events arrive, so that they must be found quickly.
    pub poll: bool,
    /// The most requests to make in a second.
    pub rate_limit: f64,
    pub interval: Duration,
    /// Events newer than this are skipped, because their webhook may still arrive.
    pub grace: Duration,
    /// Older events are never recovered. It defaults to the time when backfill first ran.
    pub since: Option<Timestamp>,
}

impl Settings {
    pub(super) fn within_profile<'a>(
        &'a self,
        filter: &[(&'a str, &'a str)],
    ) -> Vec<(&'a str, &'a str)> {
        let profile = self
            .profile
            .as_deref()
            .map(|profile| ("agent_profile_id", profile));
        filter.iter().copied().chain(profile).collect()
    }

    pub(super) fn has_tools_target_for(&self, tool: &str) -> bool {
        let routes = self
            .router
            .routes
            .iter()
            .filter(|route| route.takes_source(&self.source.name));
        routes
            .filter_map(|route| route.tools.as_ref())
            .any(|tools| tools.includes(tool))
    }
}
