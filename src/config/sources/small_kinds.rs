//! The kinds of source that have only a key or two of their own.

use schemars::JsonSchema;
use secrecy::ExposeSecret;
use serde::Deserialize;

use crate::error::Error;
use crate::settings::reader::Reader;
use crate::settings::values::At;
use crate::signature::{Key, standard};
use crate::source::{Source, TokenLocation};

#[derive(Deserialize, JsonSchema)]
pub struct TokenKeys {
    /// For kind "token": the header that holds the token, with or without "Bearer". Default "authorization".
    pub token_header: Option<At<String>>,
    /// For kind "token": the query parameter that holds the token.
    pub token_query: Option<At<String>>,
}

impl TokenKeys {
    pub fn location(&self, reader: &Reader) -> Result<TokenLocation, Error> {
        if let Some(name) = self
            .token_query
            .as_ref()
            .filter(|name| name.is_empty() || name.contains(['?', '=', '&']))
        {
            return Err(reader.error_at(
                name,
                "token_query must be the name of a query parameter, such as \"token\"",
            ));
        }
        let header = self
            .token_header
            .as_ref()
            .map(|name| reader.header_name(name))
            .transpose()?;
        Ok(TokenLocation {
            header: header.or(self
                .token_query
                .is_none()
                .then_some(http::header::AUTHORIZATION)),
            query: self.token_query.as_deref().cloned(),
        })
    }
}

#[derive(Deserialize, JsonSchema)]
pub struct Meta {
    /// For kinds "meta" and "whatsapp": the token that Meta presents when it verifies the URL.
    pub verify_token: Option<At<String>>,
}

impl Meta {
    pub fn apply(
        &self,
        reader: &Reader,
        name: &At<String>,
        source: &mut Source,
    ) -> Result<(), Error> {
        match &self.verify_token {
Some(written) => source.verify_token = Some(Key::new(reader.token(written, "verify_token")?.expose_secret().as_bytes())),
None => reader.warn_at(name, format!("source \"{}\" has no verify_token, so Meta cannot verify its URL: set it to the one in Meta's webhook settings", source.name)),
}
        Ok(())
    }
}

#[derive(Deserialize, JsonSchema)]
pub struct StandardWebhooks {
    /// For a Standard Webhooks sender with a whpk_ public key: the endpoint id that v2a signatures cover.
    pub endpoint_id: Option<At<String>>,
}

impl StandardWebhooks {
    pub fn apply(&self, reader: &Reader, source: &mut Source) -> Result<(), Error> {
        let Some(id) = &self.endpoint_id else {
            return Ok(());
        };
        if id.is_empty() || id.contains('.') {
            return Err(reader.error_at(
                id,
                "endpoint_id must not be empty or contain a dot: copy it from the sender",
            ));
        }
        source.kind.schemes.push(standard::v2a(id));
        source.endpoint_id = Some(id.to_string());
        Ok(())
    }
}
