//! Each kind of target, and the networks on the way to it.

mod ao;
mod batches;
#[cfg(all(feature = "amqp", feature = "nats", feature = "redis"))]
mod brokers;
mod networks;
mod pull;
mod tls;
