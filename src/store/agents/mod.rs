//! Agents' timelines, their gaps, backfill's progress, and the results of tool calls.

pub mod backfill;
pub mod gaps;
pub mod handle;
pub mod id_buckets;
pub mod missed_calls;
pub mod timeline_page;
pub mod timelines;
pub mod tool_calls;
pub mod tool_posts;
pub mod tool_results;
pub mod tool_runs;
