//! TLS for clients and servers, on rustls.

mod client;
mod failure;
mod pem;
mod server;
mod verifier;

pub use client::{Identity, client};
pub use failure::{CA_FILE, Failure, Fault, VERSION_1_REMEDY};
pub use pem::{SetupError, provider};
pub use server::{resolving_server, server};
pub use verifier::Verifier;
