//! A table whose keys depend on its `kind`, such as `[targets.app]`.
//!
//! Its keys come in groups, and each group is a struct. A kind lists its groups, and any other key is refused. serde's
//! tagged enums and `flatten` cannot do this, because they lose line numbers and allow unknown keys.

use std::collections::BTreeMap;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::reader::Reader;
use super::values::At;
use crate::error::Error;

/// The `json_schema` function of a group's struct, which also tells its keys.
pub type Group = fn(&mut SchemaGenerator) -> Schema;

pub struct KindKeys {
    pub name: &'static str,
    pub groups: Vec<Group>,
}

fn properties(groups: &[Group], generator: &mut SchemaGenerator) -> Map<String, Value> {
    let of_group = |group: &Group| group(generator).get("properties")?.as_object().cloned();
    groups.iter().filter_map(of_group).flatten().collect()
}

fn keys(groups: &[Group]) -> Vec<String> {
    properties(groups, &mut SchemaGenerator::default())
        .into_iter()
        .map(|(key, _)| key)
        .collect()
}

pub struct Table<'a> {
    pub reader: &'a Reader<'a>,
    pub name: At<String>,
    entries: Spanned<DeTable<'a>>,
}

impl<'a> Table<'a> {
    /// The tables under `section`, in the order of the file.
    pub fn all(
        reader: &'a Reader<'a>,
        document: &Spanned<DeTable<'a>>,
        section: &str,
    ) -> Result<Vec<Self>, Error> {
        let tables = document
            .get_ref()
            .get(section)
            .and_then(|value| value.get_ref().as_table());
        let table = |(name, value): (&Spanned<_>, &Spanned<DeValue<'a>>)| {
            let name = At::of_key(name);
            let Some(entries) = value.get_ref().as_table() else {
                let shown = crate::text::line(&name, 100);
                return Err(reader.error_at(
                    &name,
                    format!(
                        "this must be a table: write [{section}.{shown}], with single brackets"
                    ),
                ));
            };
            Ok(Self {
                reader,
                name,
                entries: Spanned::new(value.span(), entries.clone()),
            })
        };
        let mut tables = tables
            .into_iter()
            .flatten()
            .map(table)
            .collect::<Result<Vec<_>, _>>()?;
        tables.sort_by_key(|table| table.name.offset);
        Ok(tables)
    }

    /// Reads the keys of one group.
    pub fn read<T: DeserializeOwned + JsonSchema>(&self) -> Result<T, Error> {
        let own = keys(&[T::json_schema]);
        let entries = self
            .entries
            .get_ref()
            .iter()
            .filter(|(key, _)| own.iter().any(|own| own == key.get_ref()));
        let entries = entries
            .map(|(key, value)| (key.clone(), value.clone()))
            .collect();
        self.reader
            .deserialize(Spanned::new(self.entries.span(), entries))
    }

    /// Refuses a key that `kind` lacks, and says which of `all` the kinds have it.
    pub fn refuse_other_keys(
        &self,
        kind: &KindKeys,
        all: impl Fn() -> Vec<KindKeys>,
    ) -> Result<(), Error> {
        let own = keys(&kind.groups);
        let written = self.entries.get_ref().keys().map(At::of_key);
        let Some(key) = written.filter(|key| !own.contains(key)).min() else {
            return Ok(());
        };
        let (others, owners): (Vec<_>, Vec<_>) = all()
            .into_iter()
            .partition(|other| !keys(&other.groups).contains(&key));
        let quoted = |kinds: &[KindKeys], between| {
            kinds
                .iter()
                .map(|kind| format!("{:?}", kind.name))
                .collect::<Vec<_>>()
                .join(between)
        };
        let problem = if owners.is_empty() {
            format!(
                "unknown field `{}`, expected one of `{}`",
                crate::text::line(&key, 100),
                own.join("`, `")
            )
        } else {
            let owners = match others.len() {
                1 => ", only to the other kinds".into(),
                count if count < owners.len() => {
                    format!(", only to kinds other than {}", quoted(&others, " and "))
                }
                _ => format!(", only to kind = {}", quoted(&owners, " or ")),
            };
            format!(
                "`{0}` does not apply to kind {1:?}{owners}: remove `{0}`, or change the kind",
                *key, kind.name
            )
        };
        Err(self.reader.error_at(&key, problem))
    }
}

/// The schema of a table that has one of these kinds. Without a `default` kind, `kind` is required.
pub fn schema(
    kinds: &[KindKeys],
    default: Option<&str>,
    generator: &mut SchemaGenerator,
) -> Schema {
    let mut all = Map::new();
    let mut by_keys = BTreeMap::<_, Vec<_>>::new();
    for kind in kinds {
        all.extend(properties(&kind.groups, generator));
        by_keys
            .entry(keys(&kind.groups))
            .or_default()
            .push(kind.name);
    }
    let names: Vec<_> = kinds.iter().map(|kind| kind.name).collect();
    all.insert("kind".into(), json!({ "type": "string", "enum": names }));
    let kind_unless = |is_default: bool| {
        if is_default {
            json!([])
        } else {
            json!(["kind"])
        }
    };
    let rules = by_keys.iter().map(|(keys, names)| {
        let required = kind_unless(default.is_some_and(|name| names.contains(&name)));
        json!({
            "if": { "properties": { "kind": { "enum": names } }, "required": required },
            "then": { "propertyNames": { "enum": keys } },
        })
    });
    json_schema!({
        "type": "object",
        "properties": all,
        "required": kind_unless(default.is_some()),
        "additionalProperties": false,
        "allOf": rules.collect::<Vec<_>>(),
    })
}
