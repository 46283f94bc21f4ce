//! HTTP servers, clients and TLS for the modules that listen or make requests. Nothing here is specific to webhooks.

mod address;
pub mod client;
mod connections;
pub mod connector;
mod endpoint;
mod forwarded;
pub mod otlp;
mod proxy;
pub mod server;
mod session;
pub mod stream;
pub mod tls;
pub mod trust;

pub use address::Address;
pub use connections::Peer;
pub use endpoint::Endpoint;
pub use forwarded::TrustedProxies;
pub use proxy::Proxy;
