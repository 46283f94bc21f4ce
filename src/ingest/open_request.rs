//! A request that the listener has yet to answer.

use std::sync::Arc;

use bytes::Bytes;
use http::request::Parts;
use hyper::body::Incoming;

use super::{body, budget};
use crate::source::Refusal;
use crate::time::Timestamp;

/// A request's body, and how much of it has been read. A refused request is kept only with its whole body.
pub enum RequestBody {
    Unread,
    Whole(Bytes),
    Partial,
}

pub struct OpenRequest {
    pub head: Arc<Parts>,
    pub stream: Incoming,
    pub body: RequestBody,
    pub arrived_at: Timestamp,
}

impl OpenRequest {
    pub async fn read(
        &mut self,
        limit: usize,
        reservation: &mut budget::Reservation,
    ) -> Result<Bytes, Refusal> {
        self.body = RequestBody::Partial;
        let bytes = body::read(&mut self.stream, limit, reservation).await?;
        self.body = RequestBody::Whole(bytes.clone());
        Ok(bytes)
    }
}
