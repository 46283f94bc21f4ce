//! Agents' timelines: gaps, backfill and polling.

mod backfill;
mod gaps;
mod polling;
