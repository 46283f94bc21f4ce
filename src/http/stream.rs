//! The byte stream of an outgoing connection.

use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

pub type Stream = Box<dyn Io>;

/// A socket that discards what is written after the server has closed it.
///
/// A server may answer and close before it has read a whole request. Protocol libraries give up at the first
/// failed write, although the answer is waiting to be read. With this socket they go on to read, and find
/// either the answer or the end of the connection.
pub(super) struct KeepReading<S>(pub S);

fn ignore_closed<T>(
    written: Poll<io::Result<T>>,
    discarded: impl FnOnce() -> T,
) -> Poll<io::Result<T>> {
    written.map(|written| {
        written.or_else(|error| match error.kind() {
            ErrorKind::BrokenPipe | ErrorKind::ConnectionReset | ErrorKind::NotConnected => {
                Ok(discarded())
            }
            _ => Err(error),
        })
    })
}

impl<S: Io> AsyncRead for KeepReading<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(context, buffer)
    }
}

impl<S: Io> AsyncWrite for KeepReading<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        ignore_closed(Pin::new(&mut self.0).poll_write(context, bytes), || {
            bytes.len()
        })
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.0).poll_write_vectored(context, slices);
        ignore_closed(written, || slices.iter().map(|slice| slice.len()).sum())
    }

    fn is_write_vectored(&self) -> bool {
        self.0.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        ignore_closed(Pin::new(&mut self.0).poll_shutdown(context), || ())
    }
}
