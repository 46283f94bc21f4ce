//! The relay's behaviour, through real sockets, a real database and the real binary.

mod admin;
mod agents;
mod cli;
mod config;
mod delivery;
mod ingest;
mod project;
mod sources;
mod store;
mod support;
mod targets;

mod browser;
mod dashboard;
mod soak;
mod tools;
