//! The command-line flags that override a config.

use std::path::{Path, PathBuf};

use anyhow::anyhow;

use crate::settings::references;
use crate::settings::values::Address;

pub const DEFAULT_DIR: &str = "hookhold-data";

/// Flags that override the config file.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Overrides {
    /// Where to accept webhooks [default: 127.0.0.1:8080]
    #[arg(long, value_name = "ADDRESS")]
    pub listen: Option<Address>,
    /// Where to serve the dashboard, the API and metrics [default: 127.0.0.1:8081]
    #[arg(long, value_name = "ADDRESS")]
    pub admin_listen: Option<Address>,
    /// Where to keep events [default: hookhold-data]
    #[arg(long, value_name = "DIR", value_parser = directory)]
    pub data_dir: Option<PathBuf>,
}

/// A shell does not expand `~` after `=`, and neither does a service manager.
fn directory(written: &str) -> anyhow::Result<PathBuf> {
    references::refuse_unexpanded(written)
        .map_err(|_| anyhow!("it has a variable that was not expanded: write the full path"))?;
    references::resolve_path(written, Path::new("")).map_err(|problem| anyhow!("it {problem}"))
}
