//! Reads the values of a config file, with their line numbers and references. Each module that owns a table uses it.

pub mod clients;
pub mod connection;
pub mod reader;
pub mod references;
pub mod secrets;
pub mod table;
pub mod values;
