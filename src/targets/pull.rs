//! The `pull` kind of target. The relay sends nothing: workers take each request, and answer for it later.

use schemars::JsonSchema;
use serde::Deserialize;

use super::configured::Mode;
use super::context::Context;
use super::kind::Kind;
use super::signature_warnings;
use crate::error::Error;
use crate::model::PULL_KIND;
use crate::settings::values::At;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// A minijinja template for the JSON to send. Values render as JSON.
    body: Option<At<String>>,
}

impl Kind for Settings {
    const NAME: &str = PULL_KIND;
    const HAS_SERVER: bool = false;

    fn build(self, context: &mut Context) -> Result<Mode, Error> {
        context.refuse_statuses()?;
        signature_warnings::about_sources(context);
        Ok(Mode::Pull(context.forwarding(self.body.as_ref(), None)?))
    }
}
