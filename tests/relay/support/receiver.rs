//! A mock receiver that records every request, and responds as the test tells it to.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;
use tokio_util::task::AbortOnDropHandle;

use super::{eventually, port::reserve_port};

#[derive(Clone, Debug)]
pub struct Received {
    pub method: http::Method,
    /// The path and the query.
    pub uri: String,
    pub headers: HeaderMap,
    pub body: Bytes,
    /// The client's address, which identifies the connection.
    pub peer: SocketAddr,
    /// The status of the response, which may not have been sent yet.
    pub status: u16,
}

impl Received {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    pub fn id(&self) -> &str {
        self.header("webhook-id").unwrap()
    }

    pub fn json(&self) -> serde_json::Value {
        serde_json::from_slice(&self.body).unwrap()
    }

    /// Verifies the signature with the reference library, which also checks that the timestamp is recent.
    pub fn verifies(&self, secret: &str) -> bool {
        standardwebhooks::Webhook::new(secret)
            .unwrap()
            .verify(&self.body, &self.headers)
            .is_ok()
    }
}

#[derive(Clone, Default)]
pub struct Reply {
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    pub body: String,
    /// If set, the response is delayed until it can consume a permit from this semaphore.
    pub gate: Option<Arc<Semaphore>>,
}

impl From<u16> for Reply {
    fn from(status: u16) -> Self {
        Self {
            status,
            ..Self::default()
        }
    }
}

impl Reply {
    /// Closes the connection without a response.
    pub fn hang_up() -> Self {
        Self::from(0)
    }

    pub fn header(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.push((name, value.to_string()));
        self
    }

    pub fn body(self, body: impl ToString) -> Self {
        Self {
            body: body.to_string(),
            ..self
        }
    }

    pub fn gated_by(self, gate: &Arc<Semaphore>) -> Self {
        Self {
            gate: Some(gate.clone()),
            ..self
        }
    }
}

struct Shared {
    received: Vec<Received>,
    /// An OPTIONS request runs no handler, so it is only counted, and is answered with this status.
    probe_status: u16,
    probes: usize,
    reply: Box<dyn FnMut(&Received) -> Reply + Send>,
}

pub struct Receiver {
    pub address: SocketAddr,
    pub tls: Option<TlsAcceptor>,
    shared: Arc<Mutex<Shared>>,
    serving: Option<AbortOnDropHandle<()>>,
    _port: TcpSocket,
}

impl Receiver {
    /// Starts a receiver that responds with 200 until told otherwise.
    pub fn start() -> Self {
        let mut receiver = Self::stopped();
        receiver.listen();
        receiver
    }

    /// Refuses connections until it is told to [`listen`](Self::listen).
    pub fn stopped() -> Self {
        let (_port, address) = reserve_port();
        let reply = Box::new(|_: &Received| Reply::from(200));
        Self {
            address,
            tls: None,
            shared: Arc::new(Mutex::new(Shared {
                received: Vec::new(),
                probe_status: 405,
                probes: 0,
                reply,
            })),
            serving: None,
            _port,
        }
    }

    pub fn url(&self) -> String {
        format!("http://{}/hook", self.address)
    }

    pub fn listen(&mut self) {
        let socket = TcpSocket::new_v4().unwrap();
        socket.set_reuseaddr(true).unwrap();
        socket.bind(self.address).unwrap();
        let serving = serve(
            socket.listen(1024).unwrap(),
            self.tls.clone(),
            self.shared.clone(),
        );
        self.serving = Some(AbortOnDropHandle::new(tokio::spawn(serving)));
    }

    /// Stops listening, and closes the open connections.
    pub async fn stop(&mut self) {
        if let Some(serving) = self.serving.take() {
            serving.abort();
            let _ = serving.await;
        }
    }

    pub fn reply<R: Into<Reply>>(&self, mut reply: impl FnMut(&Received) -> R + Send + 'static) {
        self.shared.lock().reply = Box::new(move |received| reply(received).into());
    }

    pub fn reply_with(&self, status: u16) {
        self.reply(move |_| status);
    }

    /// Answers every request with this status, as a proxy does for an app that is down.
    pub fn go_down_behind_proxy(&self, status: u16) {
        self.shared.lock().probe_status = status;
        self.reply_with(status);
    }

    pub fn come_back(&self, reply: Reply) {
        self.reply(move |_| reply.clone());
        self.shared.lock().probe_status = 405;
    }

    pub fn probe_count(&self) -> usize {
        self.shared.lock().probes
    }

    /// Every request so far, in order of arrival.
    pub fn requests(&self) -> Vec<Received> {
        self.shared.lock().received.clone()
    }

    pub fn request_count(&self) -> usize {
        self.shared.lock().received.len()
    }

    /// The requests that got a 2xx response.
    pub fn delivered(&self) -> Vec<Received> {
        self.shared
            .lock()
            .received
            .iter()
            .filter(|request| (200..300).contains(&request.status))
            .cloned()
            .collect()
    }

    pub fn delivered_ids(&self) -> HashSet<String> {
        self.delivered()
            .iter()
            .map(|request| request.id().to_owned())
            .collect()
    }

    pub async fn wait_for_requests(&self, count: usize) -> Vec<Received> {
        let enough = async || Some(self.requests()).filter(|requests| requests.len() >= count);
        eventually(
            &format!("the receiver has received {count} requests"),
            enough,
        )
        .await
    }

    pub async fn wait_for_delivered(&self, count: usize) -> Vec<Received> {
        eventually(&format!("the receiver has accepted {count}"), async || {
            Some(self.delivered()).filter(|requests| requests.len() >= count)
        })
        .await
    }
}

async fn serve(listener: TcpListener, tls: Option<TlsAcceptor>, shared: Arc<Mutex<Shared>>) {
    let mut connections = JoinSet::new();
    while let Ok((stream, peer)) = listener.accept().await {
        let shared = shared.clone();
        let tls = tls.clone();
        let http = hyper::server::conn::http1::Builder::new();
        let service =
            hyper::service::service_fn(move |request| handle(request, peer, shared.clone()));
        connections.spawn(async move {
            match tls {
                None => http
                    .serve_connection(TokioIo::new(stream), service)
                    .await
                    .ok(),
                Some(tls) => http
                    .serve_connection(TokioIo::new(tls.accept(stream).await.ok()?), service)
                    .await
                    .ok(),
            }
        });
    }
}

async fn handle(
    request: Request<Incoming>,
    peer: SocketAddr,
    shared: Arc<Mutex<Shared>>,
) -> http::Result<Response<Full<Bytes>>> {
    let (head, body) = request.into_parts();
    let Ok(body) = body.collect().await else {
        return Ok(Response::builder()
            .status(400)
            .body(Full::default())
            .unwrap());
    };
    let received = Received {
        method: head.method,
        uri: head.uri.to_string(),
        headers: head.headers,
        body: body.to_bytes(),
        peer,
        status: 0,
    };
    let reply = if received.method == http::Method::OPTIONS {
        let mut shared = shared.lock();
        shared.probes += 1;
        Reply::from(shared.probe_status)
    } else {
        let mut shared = shared.lock();
        let reply = (shared.reply)(&received);
        shared.received.push(Received {
            status: reply.status,
            ..received
        });
        reply
    };
    if let Some(gate) = &reply.gate {
        gate.acquire().await.unwrap().forget();
    }
    let response = reply
        .headers
        .iter()
        .fold(Response::builder(), |response, (name, value)| {
            response.header(*name, value)
        });
    // An invalid status is an error, on which hyper closes the connection.
    response.status(reply.status).body(reply.body.into())
}
