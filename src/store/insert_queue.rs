//! The requests that wait for a group commit, and the limit on how much may wait.

use std::collections::VecDeque;
use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use super::compression;
use super::error::{Error, Result};
use super::sql::DbFuture;
use super::transaction::Txn;
use crate::model::{Delivery, Destination, Event, EventId, NewEvent};
use crate::time::Timestamp;

const QUEUE_KIB: u32 = 256 << 10;
/// Even the smallest request counts as this much, which bounds the queue in number as well as in bytes.
const SMALLEST_REQUEST_KIB: u32 = 8;

/// A commit takes no further request once it has this many, or this many bytes.
const BATCH_REQUESTS: usize = 1024;
const BATCH_BYTES: usize = 8 << 20;

#[derive(Clone, Debug)]
pub struct LiveLease {
    pub delivery: Delivery,
    /// The time on the lane's clock when the lease began.
    pub lane_time: Timestamp,
}

#[derive(Clone, Debug)]
pub struct Inserted {
    /// For a duplicate, both ids are the original's.
    pub id: EventId,
    pub public_id: String,
    pub duplicate: bool,
    /// The event's live delivery, if the caller now holds its lease.
    pub live: Option<Box<LiveLease>>,
}

/// A request that failed. It has the events again, so that trying again needs no copy of them.
pub struct NotInserted {
    pub cause: Error,
    pub events: Vec<NewEvent>,
}

impl From<Error> for NotInserted {
    fn from(cause: Error) -> Self {
        Self {
            cause,
            events: Vec::new(),
        }
    }
}

pub type InsertResult = std::result::Result<Vec<Inserted>, NotInserted>;

/// The operation that stores a batch of events, and returns one result for each.
pub type InsertFn =
    for<'a, 'b> fn(&'a mut Txn<'b>, &'a [&'a NewEvent]) -> DbFuture<'a, Vec<Inserted>>;

/// The events of one HTTP request, which are all stored or all refused.
pub struct InsertRequest {
    events: Vec<NewEvent>,
    bytes: usize,
    reply: oneshot::Sender<InsertResult>,
    _permit: OwnedSemaphorePermit,
}

impl InsertRequest {
    /// The sender has been answered 503 and will retry, so there is no need to store the events.
    fn is_abandoned(&self) -> bool {
        self.reply.is_closed()
    }

    pub fn has_large_body(&self) -> bool {
        self.events
            .iter()
            .any(|new| new.event.body.len() >= compression::SMALLEST_COMPRESSED)
    }

    /// A backend calls this on a blocking thread, so that it delays neither commits nor other requests.
    pub fn compress(&mut self) {
        for new in &mut self.events {
            new.compressed_body = compression::compress(&new.event.body);
        }
    }
}

pub struct InsertLimit(Arc<Semaphore>);

impl Default for InsertLimit {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(QUEUE_KIB as usize)))
    }
}

impl InsertLimit {
    /// Waits for space in the queue, gives the request to `enqueue`, and waits for its answer.
    pub async fn submit(
        &self,
        events: Vec<NewEvent>,
        enqueue: impl FnOnce(InsertRequest),
    ) -> InsertResult {
        let bytes: usize = events.iter().map(|new| new.event.body.len()).sum();
        let kib = u32::try_from(bytes >> 10)
            .unwrap_or(QUEUE_KIB)
            .clamp(SMALLEST_REQUEST_KIB, QUEUE_KIB);
        let permit = self.0.clone().acquire_many_owned(kib).await;
        let _permit = permit.map_err(|_| Error::Stopped)?;
        let (reply, answer) = oneshot::channel();
        enqueue(InsertRequest {
            events,
            bytes,
            reply,
            _permit,
        });
        answer.await.unwrap_or_else(|_| Err(Error::Stopped.into()))
    }
}

/// Inserts the events of all the requests as one batch, and returns a result for each event.
pub async fn insert_requests(
    txn: &mut Txn<'_>,
    insert: InsertFn,
    requests: &[InsertRequest],
) -> Result<Vec<Inserted>> {
    let events: Vec<_> = requests
        .iter()
        .flat_map(|request| &request.events)
        .collect();
    insert(txn, &events).await
}

/// Answers each request with its own results, or all of them with the same error.
pub fn answer_all(requests: Vec<InsertRequest>, results: Result<Vec<Inserted>>) {
    let mut results = results.map(Vec::into_iter);
    for request in requests {
        let result = match &mut results {
            Ok(results) => Ok(results.take(request.events.len()).collect()),
            Err(cause) => Err(cause.clone()),
        };
        let events = request.events;
        let _ = request
            .reply
            .send(result.map_err(|cause| NotInserted { cause, events }));
    }
}

/// Takes in a made-up event, for the caller to roll back. A database can answer queries and still have a
/// table that cannot be written.
pub async fn probe_write(txn: &mut Txn<'_>, insert: InsertFn) -> Result<()> {
    let event = Event {
        agent: Some(String::new()),
        sequence: Some(1),
        verified: true,
        ..Event::default()
    };
    let destination = Destination {
        target: "".into(),
        order: None,
        filter_error: None,
        answers_call: false,
        fair_key: Default::default(),
        live: None,
    };
    let probe = NewEvent {
        event: event.into(),
        destinations: vec![destination],
        ..NewEvent::default()
    };
    match insert(txn, &[&probe]).await {
        // A full store is reported separately.
        Ok(_) | Err(Error::OverMaxSize) => Ok(()),
        Err(error) => Err(error),
    }
}

/// Takes as many requests as fit into one commit, beside those that it has already.
pub fn take_batch(
    waiting: &mut VecDeque<InsertRequest>,
    beside: &[InsertRequest],
) -> Vec<InsertRequest> {
    let mut batch = Vec::new();
    let mut bytes: usize = beside.iter().map(|request| request.bytes).sum();
    while beside.len() + batch.len() < BATCH_REQUESTS
        && bytes < BATCH_BYTES
        && let Some(request) = waiting.pop_front()
    {
        if !request.is_abandoned() {
            bytes += request.bytes;
            batch.push(request);
        }
    }
    batch
}
