//! What makes a struct the settings of a kind of target.

use schemars::JsonSchema;
use serde::de::DeserializeOwned;

use super::configured::Mode;
use super::context::{Context, ServerKeys, SigningKeys};
use crate::error::Error;
use crate::settings::table::Group;

/// The struct has the keys that are particular to the kind. Its doc comments go into `schema/config.schema.json`.
pub trait Kind: DeserializeOwned + JsonSchema {
    /// The value of `kind` in the config.
    const NAME: &str;
    /// Whether the kind takes [`ServerKeys`].
    const HAS_SERVER: bool = true;

    fn build(self, context: &mut Context) -> Result<Mode, Error>;
}

pub struct Registration {
    pub name: &'static str,
    /// The groups of keys that the kind has, beside those for routing and retries.
    pub groups: fn() -> Vec<Group>,
    pub build: fn(&mut Context) -> Result<Mode, Error>,
}

impl Registration {
    pub(super) const fn of<K: Kind>() -> Self {
        Self {
            name: K::NAME,
            groups: || {
                let mut groups: Vec<Group> = vec![K::json_schema, SigningKeys::json_schema];
                groups.extend(K::HAS_SERVER.then_some(ServerKeys::json_schema as Group));
                groups
            },
            build: |context| context.table.read::<K>()?.build(context),
        }
    }
}
