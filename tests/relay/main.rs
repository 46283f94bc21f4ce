//! The relay's behaviour, through real sockets, a real database and the real binary.

mod support;

mod ao_source;
mod ao_target;
mod browser;
mod dashboard;
mod ingest;
mod pasted;
mod providers;
mod shipped;
mod templates;
