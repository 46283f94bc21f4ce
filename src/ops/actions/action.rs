//! An action that is declared once, and from that gets its API route, its command and its form in the dashboard.

use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use utoipa::ToSchema;

use crate::ops::access::{Caller, Permission};
use crate::ops::error::Result;
use crate::ops::handle::Ops;

/// The struct is the request. Its doc comments are the text of `--help`, and appear in `schema/openapi.json`.
pub trait Action:
    clap::Args + Default + DeserializeOwned + Serialize + ToSchema + Clone + Send + Sync + 'static
{
    /// The action is `hookhold NAME`, `POST /api/v1/NAME`, and the dashboard's `POST /actions/NAME`.
    const NAME: &str;
    const ABOUT: &str;
    /// Each is the arguments of one example in `--help`.
    const EXAMPLES: &[&str] = &[""];
    const PERMISSION: Permission;
    const HAS_FIELDS: bool = size_of::<Self>() > 0;

    type Output: DeserializeOwned + Serialize + ToSchema + Send;

    fn run(
        &self,
        ops: &Arc<Ops>,
        caller: &Caller,
    ) -> impl Future<Output = Result<Self::Output>> + Send;

    fn summary(&self, output: &Self::Output) -> Summary;
}

/// What an action has done, in words.
#[derive(Default)]
pub struct Summary {
    pub sentences: Vec<String>,
    /// A list that follows the sentences.
    pub items: Vec<String>,
    /// Sentences about what the user would have expected, and did not get.
    pub caveats: Vec<String>,
    /// Problems that are not the action's own.
    pub warnings: Vec<String>,
    /// With this, the command exits with 1.
    pub failure: Option<String>,
}

pub trait Visitor {
    fn visit<A: Action>(&mut self);
}
