//! The settings that reach Omnara's API, which backfill and the tools target share.

use schemars::JsonSchema;
use serde::Deserialize;

use super::project::Project;
use crate::error::Error;
use crate::settings::connection::with_connection_options;
use crate::settings::reader::Reader;
use crate::settings::values::At;

const UNREAD_ID: &str = "unread";
const HOSTED_API: &str = "https://api.omnara.com/v1";

with_connection_options! {
    /// For kind "omnara-tools": how to reach Omnara's API. Each key defaults to the source's `backfill` table.
    #[derive(Clone, Default, Deserialize, JsonSchema)]
    #[serde(deny_unknown_fields)]
    pub struct OmnaraApi {
        pub api_url: Option<At<String>>,
        /// An API key with the operator role in the project.
        pub token: Option<At<String>>,
        pub org: Option<At<String>>,
        pub project: Option<At<String>>,
    }
}

pub fn id(reader: &Reader, written: &At<String>) -> Result<String, Error> {
    let id = reader.resolve_or(written, "this id", UNREAD_ID)?;
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    if id.is_empty() || !id.bytes().all(is_plain) {
        return Err(reader.error_at(
            written,
            "this is not an Omnara id: copy it from Omnara's dashboard",
        ));
    }
    Ok(id)
}

impl OmnaraApi {
    /// Each key that this table lacks comes from `inherited`. Returns `None` if neither has a required one.
    pub fn project(
        &self,
        reader: &Reader,
        inherited: &Self,
        token_name: &'static str,
    ) -> Result<Option<Project>, Error> {
        let key =
            |get: fn(&Self) -> &Option<At<String>>| get(self).as_ref().or(get(inherited).as_ref());
        let (Some(token), Some(org), Some(project)) = (
            key(|api| &api.token),
            key(|api| &api.org),
            key(|api| &api.project),
        ) else {
            return Ok(None);
        };
        let hosted = HOSTED_API.to_owned().into();
        let api_url = key(|api| &api.api_url).unwrap_or(&hosted);
        Ok(Some(Project {
            client: reader.client(
                api_url,
                self.connection().or(inherited.connection()),
                "api_url",
            )?,
            token: reader.token(token, token_name)?,
            token_name,
            org: id(reader, org)?,
            id: id(reader, project)?,
        }))
    }
}
