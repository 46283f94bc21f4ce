//! Sends requests to the local app, and waits for the app while it restarts.

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use bytes::Bytes;
use http::{Request, StatusCode};

use crate::backoff::Backoff;
use crate::cli::error::usage_error;
use crate::cli::output::sanitize;
use crate::http::Endpoint;
use crate::http::client::{Client, Failure};
use crate::source::SignError;
use crate::text;
use crate::time::Clock;

/// This is long, because the app may be stopped at a breakpoint.
const TIMEOUT: Duration = Duration::from_mins(5);
const LARGEST_RESPONSE: usize = 64 << 10;
const RESPONSE_BODY_TIMEOUT: Duration = Duration::from_secs(1);
const RETRY: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_millis(500));
/// A development proxy answers 502, 503 or 504 while the app behind it restarts. The app may mean those
/// itself, so they are retried only for this long.
const RETRY_GATEWAY_ERRORS_FOR: Duration = Duration::from_secs(10);
/// A leased delivery waits this long for the app to restart. Its signature ages meanwhile, and another worker's app
/// may be up, so it is then given back.
const HOLD_DELIVERY_FOR: Duration = Duration::from_secs(30);
const LONGEST_RESPONSE_KEPT: usize = 200;
/// Where an HTTPS app's root certificate must be, because `--ca-file` applies only to the relay.
const TRUST_STORE: &str = "the system's trust store";

pub struct App {
    client: Client,
    /// Whether the last try to connect succeeded.
    is_up: AtomicBool,
}

/// What came of one event.
pub struct Outcome {
    /// The app's response, or why there was none.
    pub response: Result<Response>,
    pub duration: Duration,
}

pub struct Response {
    pub status: StatusCode,
    /// The start of the body, without any secret of the app's URL.
    pub text: String,
    pub retry_after: Option<Duration>,
}

impl Outcome {
    pub fn not_sent(cause: impl std::fmt::Display) -> Self {
        Self {
            response: Err(anyhow!("not sent: {cause}")),
            duration: Duration::ZERO,
        }
    }
}

impl App {
    pub fn new(url: &str) -> Result<Self> {
        let endpoint = Endpoint::new(url.trim())
            .map_err(|problem| usage_error(format!("--forward {problem}")))?;
        let client = Client::new(endpoint, None, TRUST_STORE).map_err(usage_error)?;
        Ok(Self {
            client,
            is_up: AtomicBool::new(false),
        })
    }

    pub fn endpoint(&self) -> &Endpoint {
        &self.client.endpoint
    }

    /// Sends until the app answers, however long it is down. `build` is called for each try, so that a signature
    /// is always current. A request that times out is not sent again, because the app may still be working on it.
    pub async fn forward(&self, build: impl Fn() -> Result<Request<Bytes>, SignError>) -> Outcome {
        let mut failures = 0;
        let mut first_gateway_error = None;
        loop {
            let request = match build() {
                Ok(request) => request,
                Err(cause) => return Outcome::not_sent(cause),
            };
            let started = Instant::now();
            let outcome = |response| Outcome {
                response,
                duration: started.elapsed(),
            };
            let cause = match self.send(request).await {
                Ok(response)
                    if (502..=504).contains(&response.status.as_u16())
                        && first_gateway_error.get_or_insert(started).elapsed()
                            < RETRY_GATEWAY_ERRORS_FOR =>
                {
                    format!("it answered {}", response.status)
                }
                Ok(response) => return outcome(Ok(response)),
                Err(failure) if started.elapsed() >= TIMEOUT => {
                    return outcome(Err(failure.into()));
                }
                Err(failure) => failure.to_string(),
            };
            self.back_off(&mut failures, &cause).await;
        }
    }

    /// Makes one attempt of a leased delivery. It is repeated only while the request could not be sent at all.
    pub async fn attempt(&self, request: Request<Bytes>) -> Outcome {
        let mut failures = 0;
        let leased = Instant::now();
        loop {
            let started = Instant::now();
            let response = self.send(request.clone()).await;
            self.is_up.store(
                !matches!(response, Err(Failure::NotSent(_))),
                Ordering::Relaxed,
            );
            match response {
                Err(cause @ Failure::NotSent(_)) if leased.elapsed() < HOLD_DELIVERY_FOR => {
                    self.back_off(&mut failures, &cause.to_string()).await
                }
                response => {
                    return Outcome {
                        response: response.map_err(Into::into),
                        duration: started.elapsed(),
                    };
                }
            }
        }
    }

    /// Returns at once if the app took the last connection.
    pub async fn wait_until_up(&self) {
        let mut failures = 0;
        while !self.is_up.load(Ordering::Relaxed) {
            // The connection is not kept, because an idle one would block an app that has a single thread.
            let probe = self.client.with_endpoint(self.endpoint().clone());
            match probe.connect_idle(TIMEOUT).await {
                Ok(()) => self.is_up.store(true, Ordering::Relaxed),
                Err(failure) => self.back_off(&mut failures, &failure.to_string()).await,
            }
        }
    }

    async fn back_off(&self, failures: &mut u32, cause: &str) {
        *failures += 1;
        if *failures == 1 {
            let app = self.endpoint();
            let cause = sanitize(cause);
            let _ = writeln!(std::io::stderr(), "Waiting for the app at {app}: {cause}");
        }
        tokio::time::sleep(RETRY.after(*failures)).await;
    }

    /// Makes one try.
    async fn send(&self, request: Request<Bytes>) -> Result<Response, Failure> {
        let mut response = self.client.send(|| request.clone(), TIMEOUT).await?;
        let mut body = Vec::new();
        // The status is the app's answer, even if the rest of the response does not arrive.
        let read = response.read(&mut body, LARGEST_RESPONSE, RESPONSE_BODY_TIMEOUT);
        let _ = read.await;
        let body = text::redact(&body, &self.endpoint().redactions());
        Ok(Response {
            status: response.head.status,
            text: text::line(body.trim(), LONGEST_RESPONSE_KEPT),
            retry_after: response.retry_after(Clock::default().timestamp()),
        })
    }
}
