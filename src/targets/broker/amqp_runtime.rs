//! Lets lapin use a connection that the relay has opened, so that AMQP gets the same TLS, proxies and sockets as HTTP.
//!
//! lapin takes the type of its stream from its reactor. This one is tokio's, but for that type.

use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use async_rs::traits::Reactor;
use async_rs::util::RuntimeParts;
use async_rs::{Runtime, Tokio};
use futures_util::io::{AsyncRead, AsyncWrite};
use lapin::uri::AMQPUri;
use lapin::{AsyncTcpStream, ConnectionProperties};
use parking_lot::Mutex;
use tokio_util::compat::{Compat, TokioAsyncReadCompatExt};

use crate::http::stream::Stream;

/// Starts an AMQP connection on `stream`. The URI gives the credentials and the virtual host.
pub(super) async fn handshake(
    stream: Stream,
    uri: AMQPUri,
    properties: ConnectionProperties,
) -> lapin::Result<lapin::Connection> {
    let runtime = Runtime::new(RuntimeParts::new(
        Tokio::current(),
        StreamReactor(Tokio::current()),
    ));
    let stream = Mutex::new(Some(stream));
    let connect = async move |_, _| {
        let stream = stream
            .lock()
            .take()
            .ok_or(io::Error::from(io::ErrorKind::NotConnected))?;
        Ok(AsyncTcpStream::Plain(stream.compat()))
    };
    lapin::Connection::connector(uri, runtime, connect, properties).await
}

#[derive(Clone, Debug)]
struct StreamReactor(Tokio);

impl Reactor for StreamReactor {
    type TcpStream = Compat<Stream>;
    type Sleep = tokio::time::Sleep;

    fn register<H: Read + Write + AsFd + Send + 'static>(
        &self,
        _: H,
    ) -> io::Result<impl AsyncRead + AsyncWrite + Send + Unpin + 'static> {
        Err::<Self::TcpStream, _>(io::ErrorKind::Unsupported.into())
    }

    fn sleep(&self, duration: Duration) -> Self::Sleep {
        self.0.sleep(duration)
    }

    fn interval(
        &self,
        duration: Duration,
    ) -> impl futures_util::Stream<Item = Instant> + Send + 'static {
        self.0.interval(duration)
    }

    fn tcp_connect_addr(
        &self,
        _: SocketAddr,
    ) -> impl Future<Output = io::Result<Self::TcpStream>> + Send + 'static {
        std::future::ready(Err(io::ErrorKind::Unsupported.into()))
    }
}
