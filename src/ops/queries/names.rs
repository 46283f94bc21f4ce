//! Checks the names in a filter. A mistyped name would match nothing, and so look like success.

use std::collections::BTreeSet;

use crate::ops::error::{Error, Result};
use crate::ops::handle::Ops;
use crate::store::EventFilter;

impl Ops {
    /// A source or a target that was removed from the config is known for as long as the store has its counters.
    pub async fn known_filter(&self, filter: EventFilter) -> Result<EventFilter> {
        let ingest = self.ingest.settings();
        let settings = self.settings.load_full();
        let mut sources: BTreeSet<_> = ingest
            .sources
            .iter()
            .map(|source| source.name.to_string())
            .collect();
        let mut targets: BTreeSet<_> = settings
            .targets
            .iter()
            .map(|target| target.name.to_string())
            .collect();
        let check = |sources: &_, targets: &_| {
            check_name("source", &filter.source, sources).and(check_name(
                "target",
                &filter.target,
                targets,
            ))
        };
        if check(&sources, &targets).is_err() {
            let overview = self.store.admin.overview().await?;
            sources.extend(overview.sources.into_keys());
            targets.extend(overview.targets.into_keys());
            check(&sources, &targets)?;
        }
        Ok(filter)
    }
}

fn check_name(kind: &'static str, given: &Option<String>, known: &BTreeSet<String>) -> Result<()> {
    match given {
        Some(name) if !known.contains(name) => Err(Error::UnknownName {
            kind,
            name: name.clone(),
            known: known.iter().cloned().collect(),
        }),
        _ => Ok(()),
    }
}
