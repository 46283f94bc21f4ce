//! The conversation in which a running relay passes its sockets and its store to `serve --replace`.
//!
//! It takes place on a Unix socket, between processes of the same user. Each message is one byte:
//!
//! ```text
//! running relay                      new relay
//!   SOCKETS, with its listeners  ─▶
//!                                ◀─  RELEASE       on SQLite only
//!   RELEASED, once it has stopped ─▶
//!                                ◀─  STARTED       or it exits, and the running relay goes on
//! ```

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::Duration;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use rustix::process::geteuid;
use sha2::{Digest, Sha256};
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

/// The socket is named for the store's lock file. A relay on PostgreSQL has none, and is known by its ingest address.
/// It is not in the data directory, where it would trip the programs that copy or read every file.
fn path(config: &Config) -> io::Result<PathBuf> {
    let relay = match &config.fixed.store {
        Location::Sqlite(settings) => {
            let lock = settings.lock_file().metadata()?;
            format!("{}-{}", lock.dev(), lock.ino())
        }
        Location::Postgres(_) if config.fixed.ingest.port() != 0 => config.fixed.ingest.to_string(),
        Location::Postgres(settings) => hex::encode(&Sha256::digest(settings.describe())[..8]),
    };
    // On Linux, a name that starts with NUL needs no file, and ends with its process.
    Ok(match cfg!(target_os = "linux") {
        true => format!("\0hookhold-{relay}").into(),
        false => std::env::temp_dir().join(format!("hookhold-{relay}.sock")),
    })
}

fn require_same_user(stream: &UnixStream) -> io::Result<()> {
    match stream.peer_cred()?.uid() == geteuid().as_raw() {
        true => Ok(()),
        false => Err(io::ErrorKind::PermissionDenied.into()),
    }
}

/// Where the running relay waits for a successor. It has no socket under systemd, which restarts the relay itself.
pub struct Listener(Option<UnixListener>);

impl Listener {
    /// The relay has the store's lock or the ingest address by now, so a file at this path is no longer in use.
    pub fn bind(config: &Config) -> Self {
        if systemd::is_supervising() {
            return Self(None);
        }
        let bound = path(config).and_then(|path| {
            let _ = std::fs::remove_file(&path);
            UnixListener::bind(path)
        });
        Self(
            bound
                .inspect_err(
                    |cause| tracing::info!(%cause, "`serve --replace` will not find this relay"),
                )
                .ok(),
        )
    }

    /// Returns once a new relay needs this one to stop.
    pub async fn next_successor(&self, sockets: &Sockets) -> Successor {
        let Some(listener) = &self.0 else {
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
    let descriptors = [
        sockets.ingest.as_fd(),
        sockets.admin.as_fd(),
        listener.as_fd(),
    ];
    let send = || {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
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
    pub has_started: bool,
}

impl Successor {
    pub async fn release_store(&mut self) {
        let _ = self.stream.write_u8(RELEASED).await;
    }

    /// Returns false if it exits instead.
    pub async fn wait_for_start(&mut self) -> bool {
        self.has_started
            || self
                .stream
                .read_u8()
                .await
                .is_ok_and(|message| message == STARTED)
    }
}

/// The running relay, as the new one sees it.
pub struct Predecessor {
    stream: UnixStream,
    control: UnixListener,
}

impl Predecessor {
    /// Returns `None` if no relay is running. A socket is inherited only if the config still gives its address.
    pub async fn find(config: &Config) -> Result<Option<(Self, Inherited)>, Error> {
        let connect = async {
            let stream = UnixStream::connect(path(config)?).await?;
            require_same_user(&stream)?;
            let sockets = tokio::time::timeout(ANSWERS_WITHIN, receive_sockets(&stream)).await??;
            let [ingest, admin, control] =
                sockets.try_into().map_err(|_| io::ErrorKind::InvalidData)?;
            io::Result::Ok((
                stream,
                [ingest, admin],
                UnixListener::from_std(control.into())?,
            ))
        };
        let (stream, sockets, control) = match connect.await {
            Ok(connected) => connected,
            Err(cause) => {
                let remedy = match cause.kind() {
                    io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => return Ok(None),
                    io::ErrorKind::PermissionDenied => {
                        "Only the user that it runs as can replace it"
                    }

                    _ => "It may be stopping, or another relay may be replacing it: try again",
                };
                return Err(Error::failed(format!(
                    "cannot replace the running relay: {cause}. {remedy}"
                )));
            }
        };
        let mut sockets = sockets.into_iter().map(TcpListener::from);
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
        Ok(Some((Self { stream, control }, inherited)))
    }

    /// Returns once the relay has closed the store, or has exited, which releases the store too.
    pub async fn ask_for_store(&mut self) {
        let _ = self.stream.write_u8(RELEASE).await;
        let _ = self.stream.read_u8().await;
    }

    /// The next successor comes to the same socket.
    pub async fn confirm(mut self) -> Listener {
        let _ = self.stream.write_u8(STARTED).await;
        Listener(Some(self.control))
    }
}

async fn receive_sockets(stream: &UnixStream) -> io::Result<Vec<OwnedFd>> {
    let receive = || {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        recvmsg(
            stream,
            &mut [IoSliceMut::new(&mut [0])],
            &mut control,
            RecvFlags::empty(),
        )?;
        match control.drain().next() {
            Some(RecvAncillaryMessage::ScmRights(descriptors)) => Ok(descriptors.collect()),
            _ => Err(io::ErrorKind::UnexpectedEof.into()),
        }
    };
    stream.async_io(Interest::READABLE, receive).await
}
