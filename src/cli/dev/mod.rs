//! The commands for a developer's machine.

pub mod demo;
pub mod editor;
pub mod listen;
pub mod local_secret;
pub mod samples;
pub mod send;
