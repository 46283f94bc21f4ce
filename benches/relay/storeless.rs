//! A relay that verifies, acknowledges, signs and forwards on one thread, and stores nothing. Its rate is about
//! the most that a relay built on hyper can reach on a machine.

use std::io::{Error, Result};
use std::sync::Arc;

use base64::prelude::*;
use bytes::Bytes;
use hmac::{Hmac, KeyInit, Mac};
use http::header::{CONTENT_TYPE, HOST};
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;

/// The benchmark's program becomes this relay when it is given this flag and two addresses.
pub const FLAG: &str = "--storeless";
const WAITING_PER_CONNECTION: usize = 16;

type Key = Arc<Hmac<sha2::Sha256>>;
type Queue = mpsc::Sender<(HeaderMap, Bytes)>;

pub fn serve(listen: &str, target: &str) -> Result<()> {
    let key = Key::new(Hmac::new_from_slice(crate::load::KEY).map_err(Error::other)?);
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_io()
        .build()?;
    runtime.block_on(async {
        let listener = TcpListener::bind(listen).await?;
        loop {
            let inbound = listener.accept().await?.0;
            let outbound = TcpStream::connect(target).await?;
            tokio::spawn(relay(inbound, outbound, key.clone()));
        }
    })
}

/// Forwards the events of one sender's connection over one connection to the target.
async fn relay(inbound: TcpStream, outbound: TcpStream, key: Key) -> Result<()> {
    inbound.set_nodelay(true)?;
    outbound.set_nodelay(true)?;
    let (queue, mut waiting) = mpsc::channel(WAITING_PER_CONNECTION);
    let verifying_key = key.clone();
    let service = service_fn(move |request| accept(request, verifying_key.clone(), queue.clone()));
    let server = hyper::server::conn::http1::Builder::new();
    tokio::spawn(server.serve_connection(TokioIo::new(inbound), service));

    let handshake = hyper::client::conn::http1::handshake(TokioIo::new(outbound));
    let (mut target, connection) = handshake.await.map_err(Error::other)?;
    tokio::spawn(connection);
    while let Some((mut headers, body)) = waiting.recv().await {
        let signature = sign(&key, &headers, &body).ok_or(Error::other("no signature"))?;
        headers.insert("webhook-signature", signature);
        headers.insert(HOST, HeaderValue::from_static("target"));
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        let mut request = Request::post("/0")
            .body(Full::new(body))
            .map_err(Error::other)?;
        *request.headers_mut() = headers;
        target.ready().await.map_err(Error::other)?;
        target.send_request(request).await.map_err(Error::other)?;
    }
    Ok(())
}

async fn accept(
    request: Request<Incoming>,
    key: Key,
    queue: Queue,
) -> Result<Response<Full<Bytes>>> {
    let (head, body) = request.into_parts();
    let body = body.collect().await.map_err(Error::other)?.to_bytes();
    let mut response = Response::default();
    match sign(&key, &head.headers, &body) {
        Some(expected) if head.headers.get("webhook-signature") == Some(&expected) => {
            queue
                .send((head.headers, body))
                .await
                .map_err(Error::other)?;
        }
        _ => *response.status_mut() = StatusCode::UNAUTHORIZED,
    }
    Ok(response)
}

fn sign(key: &Key, headers: &HeaderMap, body: &[u8]) -> Option<HeaderValue> {
    let mut mac = Hmac::clone(key);
    for name in ["webhook-id", "webhook-timestamp"] {
        mac.update(headers.get(name)?.as_bytes());
        mac.update(b".");
    }
    mac.update(body);
    let encoded = BASE64_STANDARD.encode(mac.finalize().into_bytes());
    format!("v1,{encoded}").try_into().ok()
}
