//! Handles one request on the public listener: verifies it, routes it, stores it and acknowledges it.

use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use http::header::{AUTHORIZATION, CONTENT_ENCODING};
use http::request::Parts;
use http::{Method, Request, Response, StatusCode};
use http_body_util::Full;
use hyper::body::Incoming;

use super::handle::{Ingest, STORE_TIMEOUT, Settings};
use super::open_request::{OpenRequest, RequestBody};
use super::rejections::Refused;
use super::response::{self, IngestResponse};
use super::{body, request_head};
use crate::http::Peer;
use crate::http::server::Handler;
use crate::model::{KeptRejection, Rejection, TRACEPARENT};
use crate::signature::standard;
use crate::source::{self, Code, Credentials, Parsed, Protocol, Refusal, Served, Source};
use crate::telemetry;

pub const CONNECTIONS: usize = 2048;
/// A larger body is verified on a blocking thread, as is one that a slow filter reads, so that other requests are not delayed.
const MAX_INLINE_BYTES: usize = 256 << 10;

impl Ingest {
    async fn receive(
        self: &Arc<Self>,
        settings: &Arc<Settings>,
        served: &Served,
        request: &mut OpenRequest,
        peer: &Peer,
    ) -> Result<IngestResponse, Refusal> {
        let head = &request.head.clone();
        let source = served.source(&settings.sources);
        let started = Instant::now();
        if let Some(response) = source.handshake_in_head(head) {
            return response.map(|response| handshake(source, response));
        }
        if !source.takes_method(head) {
            let hint = "the request was not a POST, and had no credentials or a method that this kind of sender does not use: it probably came from a browser or a scanner";
            return self
                .unsigned_handshake(source, request)
                .await
                .ok_or_else(|| Refusal::new(Code::MethodNotAllowed, hint));
        }
        let limit = source.max_body(settings.max_body);
        body::check_declared_length(&request.stream, limit)?;
        let credentials = match source.check_headers(head, request.arrived_at) {
            Ok(credentials) => credentials,
            Err(refusal) => {
                return self
                    .unsigned_handshake(source, request)
                    .await
                    .ok_or(refusal);
            }
        };
        let mut reservation = self
            .budget
            .reserve(settings.request_memory(), &head.headers)?;
        let bytes = request.read(limit, &mut reservation).await?;
        if let Some(response) = source.unsigned_handshake(head, &bytes, true) {
            return Ok(handshake(source, response));
        }

        let compressed = head.headers.contains_key(CONTENT_ENCODING);
        let (parsed, reservation) = if bytes.len() <= MAX_INLINE_BYTES
            && !compressed
            && settings.router.is_quick(&source.name, bytes.len())
        {
            (
                self.verify_and_route(settings, source, head, &credentials, &bytes),
                reservation,
            )
        } else {
            let permit = if compressed {
                self.decompressing.clone().acquire_owned().await.ok()
            } else {
                None
            };
            let ingest = self.clone();
            let settings = settings.clone();
            let (head, served) = (head.clone(), served.clone());
            let work = move || {
                let _permit = permit;
                (
                    ingest.verify_and_route(
                        &settings,
                        served.source(&settings.sources),
                        &head,
                        &credentials,
                        &bytes,
                    ),
                    reservation,
                )
            };
            tokio::task::spawn_blocking(work)
                .await
                .map_err(|_| Refusal::new(Code::Unavailable, "verification stopped"))?
        };
        let (mut new_events, ack, live) = match parsed? {
            Parsed::Handshake(response) => return Ok(handshake(source, response)),
            Parsed::Events { events, ack, live } => (events, ack, live),
        };
        if new_events.iter().any(|new| new.event.verified) {
            peer.mark_authenticated();
        }
        let live = live.zip(new_events.first_mut()).and_then(|(live, new)| {
            self.prepare_live(
                settings,
                source,
                new,
                live,
                (request.arrived_at, started.into()),
            )
        });
        let span = telemetry::tracer().map(|tracer| {
            let parent = head
                .headers
                .get(TRACEPARENT)
                .and_then(|value| value.to_str().ok());
            tracer.start_ingest(parent, request.arrived_at, &mut new_events)
        });
        let accepted = match tokio::time::timeout(
            STORE_TIMEOUT,
            self.insert_unless_closed(new_events),
        )
        .await
        {
            Ok(inserted) => inserted.map_err(|cause| cause.to_string()),
            Err(_) => {
                Err("the store took over 3 s: it is overloaded, locked or unreachable".into())
            }
        };
        match (span, accepted.as_deref()) {
            (Some(span), Ok([first, ..])) => span.stored(&first.public_id, first.duplicate),
            (Some(span), Err(cause)) => span.failed(cause),
            _ => {}
        }
        let mut accepted = accepted.map_err(|cause| Refusal::new(Code::Unavailable, cause))?;
        self.ack_duration.record(started.elapsed());
        let duplicates = accepted.iter().filter(|event| event.duplicate).count();
        self.count_accepted(&source.name, accepted.len() - duplicates);
        if duplicates > 0 {
            metrics::counter!("hookhold_events_duplicate_total", "source" => source.name.clone())
                .increment(duplicates as u64);
        }
        if let Some((live, inserted)) = live.zip(accepted.first_mut()) {
            // Waiting senders have a limit of their own, so that a slow app cannot use up the memory for new requests.
            drop(reservation);
            request.body = RequestBody::Partial;
            if let Some(reply) = Box::pin(self.reply(source, live, inserted)).await {
                return Ok(reply);
            }
        }
        Ok(response::accepted(ack, &accepted))
    }

    /// Reads the start of a request that failed authentication, if its sender has a handshake that is not signed.
    async fn unsigned_handshake(
        &self,
        source: &Source,
        request: &mut OpenRequest,
    ) -> Option<IngestResponse> {
        let limit = source.max_unsigned_handshake()?;
        body::check_declared_length(&request.stream, limit).ok()?;
        let mut reservation = self
            .budget
            .reserve(self.settings().request_memory(), &request.head.headers)
            .ok()?;
        let bytes = request.read(limit, &mut reservation).await.ok()?;
        source
            .unsigned_handshake(&request.head, &bytes, false)
            .map(|response| handshake(source, response))
    }

    fn verify_and_route(
        &self,
        settings: &Settings,
        source: &Source,
        head: &Parts,
        credentials: &Credentials,
        body: &Bytes,
    ) -> Result<Parsed, Refusal> {
        let (request, now) = (source.request(head, body), self.clock.timestamp());
        let in_body = source.check_body(credentials, &request, now)?;
        let credentials = in_body.as_ref().unwrap_or(credentials);
        let Some(authentication) = source.verify(credentials, &request, &source.secrets) else {
            let cause = self
                .diagnosis
                .explain(source, &settings.sources, credentials, &request);
            return Err(Refusal::new(Code::BadSignature, cause));
        };
        source.check_body_timestamp(&request, now)?;
        let mut parsed = source.parse(&request, &authentication)?;
        if let Parsed::Events { events, .. } = &mut parsed {
            for new_event in events {
                settings.router.route(new_event, now);
            }
        }
        Ok(parsed)
    }

    async fn respond(self: &Arc<Self>, request: Request<Incoming>, peer: &Peer) -> IngestResponse {
        let (head, stream) = request.into_parts();
        let settings = self.settings();
        let is_read = head.method == Method::GET || head.method == Method::HEAD;
        if let Some(response) = self.probe(head.uri.path()).filter(|_| is_read) {
            return response;
        }
        let served = source::source_at(&settings.sources, head.uri.path());
        let mut request = OpenRequest {
            head: Arc::new(head),
            stream,
            body: RequestBody::Unread,
            arrived_at: self.clock.timestamp(),
        };
        let received = match &served {
            Some(served) => self.receive(&settings, served, &mut request, peer).await,
            None => Err(Refusal::new(
                Code::NotFound,
                "no source is served at this path: check the URL that the sender has",
            )),
        };
        let mut refusal = match received {
            Ok(response) => {
                if request.head.headers.contains_key(standard::CHALLENGE) {
                    self.discard(request);
                }
                return response;
            }
            Err(refusal) => refusal,
        };
        let source = served
            .as_ref()
            .map(|served| served.source(&settings.sources));
        if let Some(problem) = source
            .and_then(|source| source.tenant_problem.as_ref())
            .filter(|_| refusal.code == Code::BadSignature)
        {
            refusal.hint = problem.clone();
        }
        let refused = Refused {
            source,
            all_sources: &settings.sources,
            head: &request.head,
            from: settings
                .trusted_proxies
                .client(peer.address.ip(), &request.head.headers),
            arrived_at: request.arrived_at,
            refusal: &refusal,
        };
        let rejection = self.refused.rejections.add(&self.clock, &refused);
        match &served {
            Some(served) if refusal.code.is_recoverable() => {
                self.keep(settings.clone(), served.clone(), request, rejection)
            }
            _ if refusal.code == Code::RequestTimeout => {}
            _ => self.discard(request),
        }
        let mut response = response::refused(
            source.map_or(Protocol::Plain, |source| source.kind.protocol),
            &refusal,
        );
        let token_header = source.and_then(|source| source.kind.token.as_ref()?.header.as_ref());
        if response.status() == StatusCode::UNAUTHORIZED && token_header == Some(&AUTHORIZATION) {
            response::ask_for_credentials(&mut response);
        }
        response
    }

    fn discard(&self, request: OpenRequest) {
        body::discard(
            request.stream,
            &request.head,
            &self.budget,
            self.settings().request_memory(),
        );
    }

    /// Keeps a refused request for `recover`. It is read, if it has not been, and prepared after the response.
    fn keep(
        self: &Arc<Self>,
        settings: Arc<Settings>,
        served: Served,
        mut request: OpenRequest,
        rejection: Rejection,
    ) {
        let source = served.source(&settings.sources);
        let limit = self
            .refused
            .room_for(&source.name)
            .min(source.max_body(settings.max_body));
        let fits = limit > 0 && body::check_declared_length(&request.stream, limit).is_ok();
        let reserve = || {
            self.budget
                .reserve(settings.request_memory(), &request.head.headers)
                .ok()
        };
        let Some(mut reservation) = fits.then(reserve).flatten() else {
            self.refused.drop_request(&rejection);
            return self.discard(request);
        };
        let ingest = self.clone();
        tokio::spawn(async move {
            if let RequestBody::Unread = request.body {
                let _ = request.read(limit, &mut reservation).await;
            }
            let RequestBody::Whole(body) = request.body else {
                ingest.refused.drop_request(&rejection);
                return ingest.discard(request);
            };
            let source = served.source(&settings.sources);
            let (uri, headers) = source.without_tokens(&request.head);
            let mark = if source.tenant_problem.is_some() {
                KeptRejection::UNKNOWN_TENANT
            } else {
                ""
            };
            ingest.refused.keep(KeptRejection {
                tenant: source
                    .tenant
                    .as_ref()
                    .map(|tenant| format!("{mark}{}", tenant.name())),
                signed: rejection.code != Code::MissingSignature.name(),
                rejection,
                head: request_head::encode(&request.head.method, uri, &headers),
                body,
            });
        });
    }
}

fn handshake(source: &Source, response: IngestResponse) -> IngestResponse {
    metrics::counter!("hookhold_handshakes_total", "source" => source.name.clone()).increment(1);
    response
}

impl Handler for Arc<Ingest> {
    type Body = Full<Bytes>;

    async fn handle(self, request: Request<Incoming>, peer: Arc<Peer>) -> Response<Self::Body> {
        self.respond(request, &peer)
            .await
            .map(|body| Full::new(peer.track_unsent(body)))
    }
}
