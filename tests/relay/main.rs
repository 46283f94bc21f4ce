//! The relay's behaviour, through real sockets, a real database and the real binary.

mod support;

mod ingest;
mod pasted;
mod shipped;
