//! A client for the lists in Omnara's API.
//!
//! The user's own application shares Omnara's rate limit with the relay, so the client uses a small part of
//! it and always obeys `Retry-After`. It retries server errors a few times and leaves longer outages to the caller.

use std::collections::HashSet;
use std::time::Duration;

use http::StatusCode;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::project::{Error, MAX_RETRY_AFTER, Project};
use crate::backoff::Backoff;
use crate::json;
use crate::time::{Clock, Timestamp, Uptime};

/// This stays under a tenth of Omnara's burst of 1,000.
const BURST: f64 = 90.0;
const MAX_TRIES: u32 = 3;
const RETRY: Backoff = Backoff::new(Duration::from_millis(500), MAX_WAIT);
/// A request that would have to wait longer than this fails instead, so that the operator sees the delay.
const MAX_WAIT: Duration = Duration::from_secs(30);

/// One page of a list.
#[derive(Deserialize)]
pub struct Page {
    pub data: Vec<Box<RawValue>>,
    next_cursor: Option<String>,
    #[serde(default)]
    pub has_more: bool,
}

impl Page {
    pub fn parse(body: &[u8]) -> Result<Self, Error> {
        serde_json::from_str(&json::text(body)).map_err(|_| Error::unexpected("a list"))
    }
}

/// A position in a list that is paged by cursor.
#[derive(Default)]
pub struct Cursor {
    next: Option<String>,
    /// A cursor that repeats is an error, because following it would never end.
    seen: HashSet<String>,
}

impl Cursor {
    pub fn has_more(&self) -> bool {
        self.next.is_some()
    }

    /// The query for the next page of the items that match the filter.
    pub fn query<'a>(&'a self, filter: &[(&'a str, &'a str)]) -> Vec<(&'a str, &'a str)> {
        let mut query = Vec::from(filter);
        query.push(("limit", "100"));
        query.extend(self.next.as_deref().map(|cursor| ("cursor", cursor)));
        query
    }

    pub fn advance(&mut self, page: &Page) -> Result<(), Error> {
        self.next = page.next_cursor.clone();
        match &self.next {
            Some(next) if !self.seen.insert(next.clone()) => {
                Err(Error::Failed("returned the same page twice".into()))
            }
            _ => Ok(()),
        }
    }
}

/// The rate limit and the `Retry-After` that all the clients of one project share.
pub struct Throttle {
    clock: Clock,
    millis_per_request: f64,
    /// When the rate limit's bucket will be full again, in fractional milliseconds of uptime.
    bucket_full_at: Mutex<f64>,
    not_before: Mutex<Uptime>,
}

impl Throttle {
    /// `not_before` is the value that [`Self::not_before`] returned for an earlier throttle.
    pub fn new(requests_per_second: f64, clock: &Clock, not_before: Timestamp) -> Self {
        let pause = not_before.since(clock.timestamp()).min(MAX_RETRY_AFTER);
        Self {
            clock: clock.clone(),
            millis_per_request: 1000.0 / requests_per_second,
            bucket_full_at: Mutex::new(0.0),
            not_before: Mutex::new(clock.uptime() + pause),
        }
    }

    /// The earliest time for the next request, on the wall clock so that it can outlive this process.
    pub fn not_before(&self) -> Timestamp {
        self.clock.timestamp() + self.pause()
    }

    fn pause(&self) -> Duration {
        self.not_before.lock().since(self.clock.uptime())
    }

    /// Takes one request from the bucket, and returns when it may be made.
    fn reserve(&self) -> Uptime {
        let mut full_at = self.bucket_full_at.lock();
        *full_at = full_at.max(self.clock.uptime().as_millis() as f64) + self.millis_per_request;
        Uptime::from_millis((*full_at - BURST * self.millis_per_request) as i64)
    }

    async fn wait(&self) -> Result<(), Error> {
        let mut allowed_at = None;
        // Another client can get a `Retry-After` while this one waits.
        loop {
            let pause = self.pause();
            if pause > MAX_WAIT {
                return Err(Error::paused(pause));
            }
            let now = self.clock.uptime();
            let until = (now + pause).max(*allowed_at.get_or_insert_with(|| self.reserve()));
            if until <= now {
                return Ok(());
            }
            self.clock.sleep_until(until).await;
        }
    }
}

pub struct Api<'a> {
    project: &'a Project,
    throttle: &'a Throttle,
    /// After a refusal the next request is not retried. If every request is refused, retries only add load.
    last_was_refused: bool,
    pub requests: u64,
}

impl<'a> Api<'a> {
    pub fn new(project: &'a Project, throttle: &'a Throttle) -> Self {
        Self {
            project,
            throttle,
            last_was_refused: false,
            requests: 0,
        }
    }

    /// Fetches the next page of a list that is paged by cursor.
    pub async fn list(
        &mut self,
        path: &str,
        filter: &[(&str, &str)],
        cursor: &mut Cursor,
    ) -> Result<Page, Error> {
        self.last_was_refused = false;
        let page = self.get(path, &cursor.query(filter)).await?;
        cursor.advance(&page).map(|()| page)
    }

    pub async fn get(&mut self, path: &str, query: &[(&str, &str)]) -> Result<Page, Error> {
        Page::parse(&self.get_bytes(path, query).await?)
    }

    pub async fn get_bytes(
        &mut self,
        path: &str,
        query: &[(&str, &str)],
    ) -> Result<Vec<u8>, Error> {
        let max_tries = if self.last_was_refused { 1 } else { MAX_TRIES };
        let body = self.get_with_retries(max_tries, path, query).await;
        self.last_was_refused = matches!(
            body,
            Err(Error::Refused(_) | Error::Invalid(_) | Error::NotFound(_))
        );
        body
    }

    async fn get_with_retries(
        &mut self,
        max_tries: u32,
        path: &str,
        query: &[(&str, &str)],
    ) -> Result<Vec<u8>, Error> {
        let clock = &self.throttle.clock;
        let mut tries = 0;
        loop {
            self.throttle.wait().await?;
            tries += 1;
            self.requests += 1;
            let failure = match self.project.request(path, query, None, clock).await {
                Ok(response) if response.status.is_success() => return Ok(response.body),
                Ok(response) => {
                    if let Some(wait) = response.retry_after {
                        *self.throttle.not_before.lock() = clock.uptime() + wait;
                    }
                    let error = self.project.error_for(&response);
                    if !is_retryable(response.status) {
                        return Err(error);
                    }
                    error
                }
                Err(Error::TooLarge) => return Err(Error::TooLarge),
                Err(failure) => failure,
            };
            if tries == max_tries {
                return Err(failure);
            }
            if self.throttle.pause().is_zero() {
                clock.sleep(RETRY.after(tries)).await;
            }
        }
    }
}

fn is_retryable(status: StatusCode) -> bool {
    status.is_server_error()
        || matches!(
            status,
            StatusCode::FAILED_DEPENDENCY | StatusCode::TOO_MANY_REQUESTS
        )
}
