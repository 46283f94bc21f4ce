//! What each kind of target implements.

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;

use crate::model::{Delivery, SendResult};
use crate::time::Clock;

pub use crate::http::client::Connection;

/// How much one request can carry. A single delivery may exceed `bytes`.
#[derive(Clone, Copy, Debug)]
pub struct BatchLimit {
    pub count: usize,
    pub bytes: usize,
    /// How long a delivery waits for others to fill its request. `None` waits until no request is in flight.
    pub max_wait: Option<Duration>,
}

impl BatchLimit {
    pub const ONE: Self = Self {
        count: 1,
        bytes: usize::MAX,
        max_wait: None,
    };
}

pub trait Sender: Send + Sync {
    /// The value of `kind` in the config.
    fn kind(&self) -> &'static str;

    /// Where deliveries go, for people to read. It must contain no secret.
    fn origin(&self) -> String;

    /// The whole address, which may contain secrets. It is only compared, to tell whether a reload changed it.
    fn address(&self) -> &str;

    fn batch_limit(&self) -> BatchLimit {
        BatchLimit::ONE
    }

    /// Finds out whether the target can be reached, without sending anything. The error says why not.
    fn connect(&self) -> BoxFuture<'_, Result<(), String>>;

    /// Makes at most one request. Every delivery must be in the result exactly once.
    fn send<'a>(
        &'a self,
        deliveries: Vec<Delivery>,
        connection: Connection,
        clock: &'a Clock,
    ) -> BoxFuture<'a, SendResult>;

    /// The body that would be sent for this delivery, for `hookhold check`.
    fn preview(&self, delivery: &Delivery) -> Result<Bytes, String>;
}
