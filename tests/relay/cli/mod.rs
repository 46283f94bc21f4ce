//! The commands.

mod commands;
mod first_run;
mod listen;
mod listen_target;
mod rerun;
mod restart;
