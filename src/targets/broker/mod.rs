//! The kinds of target that publish to a message broker: `redis`, `nats` and `amqp`.
//!
//! [`transport`] does what is the same for all of them. Each broker's file implements [`protocol::Broker`], and is
//! built only with the cargo feature of its name.

#[cfg(feature = "amqp")]
pub mod amqp;
#[cfg(feature = "amqp")]
mod amqp_runtime;
#[cfg(feature = "nats")]
pub mod nats;
mod protocol;
#[cfg(feature = "redis")]
pub mod redis;
mod settings;
mod transport;
mod url;

#[cfg(any(test, feature = "fuzzing"))]
pub use self::url::{BrokerUrl, Scheme};
