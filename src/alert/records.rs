//! What is kept of alerts in the store's metadata.
//!
//! There is a record for each alert that is firing, so that neither a restart nor another replica sends it again.
//! A replica that does not send alerts also has a record, with its diagnostics, because some conditions are its
//! own, such as a failed reload.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use crate::model::random_id;
use crate::ops::views::Diagnostic;
use crate::store::{self, Store};
use crate::time::Uptime;

const PREFIX: &str = "alert ";
const FIRING: &str = "alert firing ";
const REPLICA: &str = "alert replica ";
const PUBLISH_EVERY: Duration = Duration::from_secs(10);
/// A replica whose record has not changed for this long is gone.
const STALE_AFTER: Duration = Duration::from_secs(30);

pub struct Records {
    own_name: String,
    /// The values to write, and `None` for the records to remove. They wait here while the store is away.
    unsaved: BTreeMap<String, Option<String>>,
    /// The keys in this replica's record, and when it was written.
    published: (Vec<String>, Uptime),
    /// Each other replica's record, and when this replica first saw that value. Their clocks may differ.
    replicas: HashMap<String, (String, Uptime)>,
}

impl Records {
    pub fn new() -> Self {
        Self {
            own_name: format!("{REPLICA}{}", random_id("replica")),
            unsaved: BTreeMap::new(),
            published: Default::default(),
            replicas: HashMap::new(),
        }
    }

    pub fn set_firing(&mut self, destination: &str, diagnostic: &Diagnostic, is_firing: bool) {
        let value = serde_json::to_string(diagnostic).ok().filter(|_| is_firing);
        self.unsaved
            .insert(format!("{FIRING}{destination} {}", diagnostic.key), value);
    }

    /// Tells the sending replica about this one's diagnostics. An empty list removes the record.
    pub fn publish(&mut self, diagnostics: &[Diagnostic], now: Uptime) {
        let keys: Vec<_> = diagnostics
            .iter()
            .map(|diagnostic| diagnostic.key.clone())
            .collect();
        let (published, at) = &self.published;
        if keys != *published || !keys.is_empty() && now.since(*at) >= PUBLISH_EVERY {
            let value = serde_json::to_string(&(now.as_millis(), diagnostics)).ok();
            self.unsaved
                .insert(self.own_name.clone(), value.filter(|_| !keys.is_empty()));
            self.published = (keys, now);
        }
    }

    pub async fn save(&mut self, store: &Store) -> store::Result<()> {
        while let Some(entry) = self.unsaved.first_entry() {
            match entry.get() {
                Some(value) => {
                    store
                        .set_metadata(entry.key().clone(), value.clone())
                        .await?
                }
                None => store.remove_metadata(entry.key().clone()).await?,
            }
            entry.remove();
        }
        Ok(())
    }

    /// Reads the records, and returns the alerts that are firing, each with the name of its destination.
    pub async fn load(
        &mut self,
        store: &Store,
        now: Uptime,
    ) -> store::Result<Vec<(String, Diagnostic)>> {
        let mut records = store.metadata_with_prefix(PREFIX).await?;
        records.retain(|(name, _)| *name != self.own_name && !self.unsaved.contains_key(name));
        let mut earlier = std::mem::take(&mut self.replicas);
        let mut firing = Vec::new();
        for (name, value) in records {
            if let Some((destination, _)) = name
                .strip_prefix(FIRING)
                .and_then(|rest| rest.split_once(' '))
            {
                firing.extend(
                    serde_json::from_str(&value)
                        .ok()
                        .map(|record| (destination.to_owned(), record)),
                );
                continue;
            }
            let seen_at = earlier
                .remove(&name)
                .filter(|(old, _)| *old == value)
                .map_or(now, |(_, at)| at);
            if now.since(seen_at) < STALE_AFTER {
                self.replicas.insert(name, (value, seen_at));
            } else {
                self.unsaved.insert(name, None);
            }
        }
        Ok(firing)
    }

    /// The diagnostics of the other replicas, as they were last read.
    pub fn of_other_replicas(&self) -> impl Iterator<Item = Diagnostic> {
        let parse = |(value, _): &(String, Uptime)| {
            serde_json::from_str::<(i64, Vec<Diagnostic>)>(value).ok()
        };
        self.replicas
            .values()
            .filter_map(parse)
            .flat_map(|(_, diagnostics)| diagnostics)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replica_writes_its_record_when_its_conditions_change_or_before_it_goes_stale() {
        let mut records = Records::new();
        let failing = [Diagnostic::default()];
        let mut written = |diagnostics: &[Diagnostic], second: i64| {
            records.publish(diagnostics, Uptime::from_millis(second * 1000));
            records
                .unsaved
                .pop_first()
                .map(|(_, value)| value.is_some())
        };
        assert_eq!(written(&[], 0), None);
        assert_eq!(written(&failing, 1), Some(true));
        assert_eq!(written(&failing, 10), None);
        assert_eq!(written(&failing, 11), Some(true));
        assert_eq!(written(&[], 12), Some(false));
    }
}
