//! The commands that work on files, with no relay running.

pub mod check;
pub mod init;
pub mod migrate;
pub mod salvage;
