//! The conversation in which a running relay passes its sockets and its store to `serve --replace`.
//!
//! It takes place on a Unix socket, between processes of the same user. Each message is one byte:
//!
//! ```text
//! running relay                      new relay
//!   SOCKETS, with both listeners ─▶
//!                                ◀─  RELEASE       on SQLite only
//!   RELEASED, once it has stopped ─▶
//!                                ◀─  STARTED       or it exits, and the running relay goes on
//! ```

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::Duration;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use rustix::process::geteuid;
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::{UnixListener, UnixStream};

use super::systemd;
use crate::config::Config;
use crate::error::Error;
use crate::relay::{Inherited, Sockets};
use crate::store::Location;

const SOCKETS: u8 = 1;
const RELEASE: u8 = 2;
const RELEASED: u8 = 3;
const STARTED: u8 = 4;
const ANSWERS_WITHIN: Duration = Duration::from_secs(5);

/// A relay on PostgreSQL has no data directory, so it is known by its ingest address.
fn path(config: &Config) -> Option<PathBuf> {
    match (&config.fixed.store, config.fixed.ingest) {
        (Location::Sqlite(settings), _) => Some(settings.dir.join("hookhold.sock")),
        (Location::Postgres(_), address) if address.port() == 0 => None,
        (Location::Postgres(_), address) => Some(
            std::env::temp_dir().join(format!("hookhold-{}-{address}.sock", geteuid().as_raw())),
        ),
    }
}

fn require_same_user(stream: &UnixStream) -> io::Result<()> {
    match stream.peer_cred()?.uid() == geteuid().as_raw() {
        true => Ok(()),
        false => Err(io::ErrorKind::PermissionDenied.into()),
    }
}

/// Where the running relay waits for a successor. It has no socket under systemd, which restarts the relay itself.
pub struct Listener(Option<(UnixListener, PathBuf)>);

impl Listener {
    /// The relay has the store's lock or the ingest address by now, so a socket at this path is no longer in use.
    pub fn bind(config: &Config) -> Self {
        let bind = |path: PathBuf| {
            let _ = std::fs::remove_file(&path);
            let bound = UnixListener::bind(&path).and_then(|listener| {
                std::fs::set_permissions(&path, PermissionsExt::from_mode(0o600)).map(|()| listener)
            });
            let listener = bound.inspect_err(|cause| tracing::info!(%cause, path = %path.display(), "`serve --replace` will not work, because its socket cannot be made"));
            Some((listener.ok()?, path))
        };
        Self(
            path(config)
                .filter(|_| !systemd::is_supervising())
                .and_then(bind),
        )
    }

    pub fn remove(self) {
        if let Some((_, path)) = self.0 {
            let _ = std::fs::remove_file(path);
        }
    }

    /// Returns once a new relay needs this one to stop.
    pub async fn next_successor(&self, sockets: &Sockets) -> Successor {
        let Some((listener, _)) = &self.0 else {
            return std::future::pending().await;
        };
        loop {
            match greet(listener, sockets).await {
                Ok(successor) => return successor,
                Err(cause) => {
                    tracing::warn!(%cause, "a new relay did not take over, so this one goes on")
                }
            }
            // A failure to accept may last, as a lack of file descriptors does.
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }
}

async fn greet(listener: &UnixListener, sockets: &Sockets) -> io::Result<Successor> {
    let (mut stream, _) = listener.accept().await?;
    require_same_user(&stream)?;
    let descriptors = [sockets.ingest.as_fd(), sockets.admin.as_fd()];
    let send = || {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&descriptors));
        Ok(sendmsg(
            &stream,
            &[IoSlice::new(&[SOCKETS])],
            &mut control,
            SendFlags::empty(),
        )?)
    };
    stream.async_io(Interest::WRITABLE, send).await?;
    match stream.read_u8().await? {
        message @ (RELEASE | STARTED) => Ok(Successor {
            stream,
            has_started: message == STARTED,
        }),
        _ => Err(io::ErrorKind::InvalidData.into()),
    }
}

/// The new relay, as the running one sees it.
pub struct Successor {
    stream: UnixStream,
    has_started: bool,
}

impl Successor {
    pub async fn release_store(&mut self) {
        let _ = self.stream.write_u8(RELEASED).await;
    }

    /// Waits until it has started, or has exited.
    pub async fn has_started(&mut self) -> bool {
        self.has_started
            || self
                .stream
                .read_u8()
                .await
                .is_ok_and(|message| message == STARTED)
    }
}

/// The running relay, as the new one sees it.
pub struct Predecessor(UnixStream);

impl Predecessor {
    /// Returns `None` if no relay is running. A socket is inherited only if the config still gives its address.
    pub async fn find(config: &Config) -> Result<Option<(Self, Inherited)>, Error> {
        let Some(path) = path(config) else {
            return Err(Error::misconfigured(
                "--replace finds a relay on PostgreSQL by its ingest address, so that cannot have port 0",
            ));
        };
        let connect = async {
            let stream = UnixStream::connect(&path).await?;
            require_same_user(&stream)?;
            let sockets = tokio::time::timeout(ANSWERS_WITHIN, receive_sockets(&stream)).await??;
            io::Result::Ok((stream, sockets))
        };
        let (stream, sockets) = match connect.await {
            Ok(connected) => connected,
            Err(cause) => {
                let remedy = match cause.kind() {
                    io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => return Ok(None),
                    io::ErrorKind::PermissionDenied => {
                        "Only the user that it runs as can replace it"
                    }
                    io::ErrorKind::InvalidInput => "Give the data directory a shorter path",
                    _ => "It may be stopping, or another relay may be replacing it: try again",
                };
                return Err(Error::failed(format!(
                    "cannot replace the relay at {}: {cause}. {remedy}",
                    path.display()
                )));
            }
        };
        let mut sockets = sockets.into_iter();
        let mut next_if_at = |wanted: SocketAddr| {
            let is_wanted = |address: SocketAddr| {
                address.ip() == wanted.ip() && [0, address.port()].contains(&wanted.port())
            };
            sockets
                .next()
                .filter(|socket| socket.local_addr().is_ok_and(is_wanted))
        };
        let inherited = Inherited {
            ingest: next_if_at(config.fixed.ingest),
            admin: next_if_at(config.fixed.admin),
        };
        Ok(Some((Self(stream), inherited)))
    }

    /// Returns once the relay has closed the store, or has exited, which releases the store too.
    pub async fn ask_for_store(&mut self) {
        let _ = self.0.write_u8(RELEASE).await;
        let _ = self.0.read_u8().await;
    }

    pub async fn confirm(mut self) {
        let _ = self.0.write_u8(STARTED).await;
    }
}

async fn receive_sockets(stream: &UnixStream) -> io::Result<Vec<TcpListener>> {
    let receive = || {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        recvmsg(
            stream,
            &mut [IoSliceMut::new(&mut [0])],
            &mut control,
            RecvFlags::empty(),
        )?;
        match control.drain().next() {
            Some(RecvAncillaryMessage::ScmRights(descriptors)) => {
                Ok(descriptors.map(TcpListener::from).collect())
            }
            _ => Err(io::ErrorKind::UnexpectedEof.into()),
        }
    };
    stream.async_io(Interest::READABLE, receive).await
}
