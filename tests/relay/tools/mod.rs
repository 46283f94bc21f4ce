//! An `omnara-tools` target runs each custom tool call at most once, and its agent always gets a result.

mod at_most_once;
mod never_stranded;
mod replicas;
mod results;
pub mod scene;
