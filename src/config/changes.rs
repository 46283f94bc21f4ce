//! Tells which keys differ between two configs, so that a reload can say what it changed.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use sha2::{Digest, Sha256};

use crate::ops::views::Reloaded;
use crate::settings::references::{resolve, resolve_path};

/// The keys whose values name a file that is read.
const FILE_KEYS: [&str; 3] = ["ca_file", "cert", "key"];
/// A section, such as `[ingest]`, exists whether or not the file has it. What is in one can be added or removed.
const SECTION_DEPTH: usize = 1;

/// A config's keys, with a digest in place of each value. A value that is read from a variable or a file counts
/// with its content, so that a rotated secret shows as a change.
#[derive(Clone, PartialEq)]
pub enum Outline {
    Table(BTreeMap<String, Outline>),
    Value([u8; 32]),
}

impl Outline {
    pub fn new(table: &toml::Table, base: &Path) -> Self {
        let entry = |(key, value): (&String, &toml::Value)| {
            let outline = match value {
                toml::Value::Table(table) => Self::new(table, base),
                _ => Self::Value(Sha256::digest(content(key, value, base)).into()),
            };
            (key.clone(), outline)
        };
        Self::Table(table.iter().map(entry).collect())
    }

    /// Adds the dotted keys in which `new` differs from this outline.
    pub fn compare(&self, new: &Self, changes: &mut Reloaded) {
        compare(&mut Vec::new(), Some(self), Some(new), changes);
    }

    /// A short digest of each source and each target, by which replicas notice that they differ. It is stored in the
    /// database, so it is too short to confirm a guess at a secret.
    pub fn fingerprints(&self) -> BTreeMap<String, String> {
        let sections = ["sources", "targets"]
            .map(|section| (section, self.entries().find(|(key, _)| *key == section)));
        let mut fingerprints = BTreeMap::new();
        for (section, found) in sections {
            for (name, outline) in found.into_iter().flat_map(|(_, tables)| tables.entries()) {
                fingerprints.insert(
                    format!("{section}.{name}"),
                    hex::encode(&outline.digest()[..2]),
                );
            }
        }
        fingerprints
    }

    fn entries(&self) -> impl Iterator<Item = (&String, &Self)> {
        let table = match self {
            Self::Table(table) => Some(table),
            Self::Value(_) => None,
        };
        table.into_iter().flatten()
    }

    fn digest(&self) -> [u8; 32] {
        let add = |hasher: Sha256, (key, value): (&String, &Self)| {
            hasher.chain_update(key).chain_update(value.digest())
        };
        match self {
            Self::Value(digest) => *digest,
            Self::Table(_) => self.entries().fold(Sha256::new(), add).finalize().into(),
        }
    }
}

fn content(key: &str, value: &toml::Value, base: &Path) -> Vec<u8> {
    let read = match value {
        toml::Value::Array(items) => items
            .iter()
            .flat_map(|item| content(key, item, base))
            .collect(),
        toml::Value::String(path) if FILE_KEYS.contains(&key) => {
            std::fs::read(resolve_path(path, base).unwrap_or_default()).unwrap_or_default()
        }
        toml::Value::String(written) => resolve(written, base).unwrap_or_default().into_bytes(),
        _ => Vec::new(),
    };
    [value.to_string().into_bytes(), read].concat()
}

fn compare<'a>(
    path: &mut Vec<&'a str>,
    old: Option<&'a Outline>,
    new: Option<&'a Outline>,
    changes: &mut Reloaded,
) {
    let table = |outline: Option<&'a Outline>| match outline {
        Some(Outline::Table(table)) => Some(table),
        _ => None,
    };
    let tables = [table(old), table(new)];
    if path.len() <= SECTION_DEPTH || tables.iter().all(Option::is_some) {
        let keys = tables
            .into_iter()
            .flatten()
            .flat_map(BTreeMap::keys)
            .collect::<BTreeSet<_>>();
        for key in keys {
            let [old, new] = tables.map(|table| table?.get(key));
            path.push(key);
            compare(path, old, new, changes);
            path.pop();
        }
        return;
    }
    let list = match (old, new) {
        _ if old == new => return,
        (None, _) => &mut changes.added,
        (_, None) => &mut changes.removed,
        _ => &mut changes.changed,
    };
    list.push(path.join("."));
}
