//! What the public listener accepts, refuses and keeps.

mod acme;
mod dedupe;
mod encodings;
mod handshakes;
mod limits;
mod recover;
mod rejections;
mod requests;
