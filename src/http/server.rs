//! Serves HTTP/1.1 and HTTP/2 on a listener, with a bound on connections, headers and idleness.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use futures_util::FutureExt;
use http::header::CONNECTION;
use http::{HeaderValue, Request, Response, Version};
use hyper::body::{Body, Incoming};
use hyper_util::rt::TokioIo;
use hyper_util::server::conn::auto;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::connections::{ConnectionTable, Peer};
use crate::wake::WhenWoken;

const MAX_HEAD_BYTES: u32 = 32 << 10;
/// This exceeds the 128 requests that Omnara keeps in flight.
const MAX_STREAMS: u32 = 256;
const FIRST_REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// Load balancers keep an idle connection for a minute. If the relay closed it first, a request could be lost.
const IDLE_TIMEOUT: Duration = Duration::from_secs(75);
/// How long a closing connection has to finish the requests that it has begun.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);
/// When the listener stops, a connection that was active within this time may have a request on its way. Closing it would
/// fail that request, so it is left open for the rest of this time, and its next response closes it.
const LINGER: Duration = Duration::from_millis(500);
/// How long the ingest listener stays open for the sake of a slow request. Once it has closed, every other sender waits for that one.
const LONGEST_DRAIN: Duration = Duration::from_secs(10);
const BACKLOG: u32 = 4096;

pub type Certificate = Arc<ArcSwap<rustls::ServerConfig>>;

pub struct Server {
    pub listener: TcpListener,
    pub connections: usize,
    pub certificate: Option<Certificate>,
    /// Whether a response may take longer to send than the idle timeout, as a large export does.
    pub long_answers: bool,
}

pub fn bind(address: SocketAddr) -> io::Result<std::net::TcpListener> {
    let socket = if address.is_ipv4() {
        TcpSocket::new_v4()
    } else {
        TcpSocket::new_v6()
    }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)?.into_std()
}

pub trait Handler: Clone + Send + Sync + 'static {
    type Body: Body<Data: Send, Error: Into<Box<dyn std::error::Error + Send + Sync>>>
        + Send
        + 'static;

    fn handle(
        self,
        request: Request<Incoming>,
        peer: Arc<Peer>,
    ) -> impl Future<Output = Response<Self::Body>> + Send;
}

impl Server {
    /// Returns after `stop`, once the requests that had begun are answered.
    pub async fn serve(self, handler: impl Handler, stop: CancellationToken) {
        self.serve_until_closed(handler, stop, CancellationToken::new())
            .await;
    }

    /// As [`Self::serve`]. It cancels `closed` when it stops accepting connections.
    pub async fn serve_until_closed(
        self,
        handler: impl Handler,
        stop: CancellationToken,
        closed: CancellationToken,
    ) {
        let mut table = ConnectionTable::default();
        let peers = table.peers();
        let mut drained = pin!(async {
            stop.cancelled().await;
            if !self.long_answers {
                peers.outlast_slow_requests(LONGEST_DRAIN).await;
            }
        });
        let _close_if_dropped = closed.clone().drop_guard();
        let connections = TaskTracker::new();
        // Half of the descriptors are left for targets and the store.
        let descriptors = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
        let limit = descriptors
            .and_then(|all| usize::try_from(all / 2).ok())
            .unwrap_or(usize::MAX)
            .min(self.connections);
        let mut serve = |stream: TcpStream, address| {
            let _ = stream.set_nodelay(true);
            let slot = table.insert(address, limit);
            let accepted_connection = Connection {
                handler: handler.clone(),
                peer: slot.peer.clone(),
                stop: closed.child_token(),
                long_answers: self.long_answers,
            };
            let tls = self
                .certificate
                .as_ref()
                .map(|certificate| tokio_rustls::TlsAcceptor::from(certificate.load_full()));
            connections.spawn(async move {
                let serve = async {
                    match tls {
                        None => accepted_connection.run(stream).await,
                        // Without the box, the task of every plain connection would be as large as the TLS state.
                        Some(tls) => Box::pin(accepted_connection.run_with_tls(tls, stream)).await,
                    }
                };
                let evicted = pin!(slot.peer.evicted.cancelled());
                tokio::select! {
                    biased;
                    () = serve => {}
                    () = WhenWoken::new(evicted) => {}
                }
            });
        };
        loop {
            let accepted = tokio::select! {
                biased;
                () = &mut drained => break,
                accepted = self.listener.accept() => accepted,
            };
            match accepted {
                Ok((stream, address)) => serve(stream, address),
                // The usual cause is a lack of file descriptors, which ends when other connections close.
                Err(_) => sleep(Duration::from_millis(20)).await,
            }
        }
        // Closing the socket would reset the connections that the kernel has already made.
        if let Ok(listener) = self.listener.into_std() {
            let waiting = std::iter::from_fn(|| listener.accept().ok());
            for (stream, address) in waiting.take(BACKLOG as usize) {
                if let Ok(stream) = stream
                    .set_nonblocking(true)
                    .and_then(|()| TcpStream::from_std(stream))
                {
                    serve(stream, address);
                }
            }
        }
        closed.cancel();
        connections.close();
        connections.wait().await;
    }
}

struct Connection<H> {
    handler: H,
    peer: Arc<Peer>,
    stop: CancellationToken,
    long_answers: bool,
}

impl<H: Handler> Connection<H> {
    async fn run_with_tls(self, tls: tokio_rustls::TlsAcceptor, stream: TcpStream) {
        let handshake = timeout(FIRST_REQUEST_TIMEOUT, tls.accept(stream));
        let finished = tokio::select! {
            finished = handshake => finished,
            () = self.stop.cancelled().then(|()| sleep(LINGER)) => return,
        };
        if let Ok(Ok(stream)) = finished {
            self.peer.mark_active();
            self.run(stream).await;
        }
    }

    async fn run(self, stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
        let handler = self.handler;
        let peer = self.peer.clone();
        let service = hyper::service::service_fn(move |request: Request<Incoming>| {
            let in_progress = peer.begin_request();
            let is_http_1 = request.version() < Version::HTTP_2;
            // The handler's future is large. Creating it inside the block keeps it from being stored twice.
            let (handler, peer) = (handler.clone(), peer.clone());
            async move {
                let mut response = handler.handle(request, peer).await;
                if is_http_1 && in_progress.is_last() {
                    response
                        .headers_mut()
                        .insert(CONNECTION, HeaderValue::from_static("close"));
                }
                Ok::<_, Infallible>(response)
            }
        });
        let mut builder = auto::Builder::new(StreamExecutor(self.peer.clone()));
        // hyper's own header timeout would also close idle connections, and HTTP/2 has none. `idle` does both jobs.
        builder
            .http1()
            .header_read_timeout(None)
            // A response to a sender is tiny, so copying it into one buffer is cheaper than a vectored write.
            .writev(self.long_answers)
            .max_buf_size(MAX_HEAD_BYTES as usize);
        builder
            .http2()
            .max_concurrent_streams(MAX_STREAMS)
            .max_header_list_size(MAX_HEAD_BYTES);
        let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
        let should_close = pin!(async {
            self.stop.run_until_cancelled(idle(&self.peer)).await;
            self.peer.mark_closing();
            sleep_until(self.peer.activity().active_at + LINGER).await;
        });
        tokio::select! {
            biased;
            _ = connection.as_mut() => return,
            () = WhenWoken::new(should_close) => connection.as_mut().graceful_shutdown(),
        }
        let has_sent_request = self.peer.activity().has_sent_request;
        if self.long_answers
            && has_sent_request
            && self
                .stop
                .run_until_cancelled(connection.as_mut())
                .await
                .is_some()
        {
            return;
        }
        if has_sent_request {
            let _ = timeout(SHUTDOWN_TIMEOUT, connection).await;
        }
    }
}

/// Runs each HTTP/2 request in a task. An evicted connection still hands over those that it has read, and they are dropped.
#[derive(Clone)]
struct StreamExecutor(Arc<Peer>);

impl<F: Future<Output: Send> + Send + 'static> hyper::rt::Executor<F> for StreamExecutor {
    fn execute(&self, request: F) {
        if !self.0.evicted.is_cancelled() {
            tokio::spawn(request);
        }
    }
}

/// Resolves when the peer has gone too long without a whole request head.
async fn idle(peer: &Peer) {
    loop {
        let activity = peer.activity();
        let allowed = if activity.has_sent_request {
            IDLE_TIMEOUT
        } else {
            FIRST_REQUEST_TIMEOUT
        };
        let deadline = if activity.in_progress > 0 {
            Instant::now()
        } else {
            activity.active_at
        } + allowed;
        if deadline <= Instant::now() {
            return;
        }
        sleep_until(deadline).await;
    }
}
