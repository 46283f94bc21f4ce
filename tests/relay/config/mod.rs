//! Reading and reloading the config.

mod reload;
mod saved_files;
mod values;
