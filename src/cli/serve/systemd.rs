//! Takes listening sockets from systemd, and tells it when the relay has started. Elsewhere both do nothing.

use listenfd::ListenFd;

use crate::config::Config;
use crate::error::Error;
use crate::relay::Inherited;
use crate::settings::values::DEFAULT_INGEST;

const NAMES: [&str; 2] = ["ingest", "admin"];

pub fn is_supervising() -> bool {
    std::env::var_os("NOTIFY_SOCKET").is_some()
}

/// A socket with neither of the two names gets the first one that is left.
pub fn sockets(config: &Config) -> Result<Inherited, Error> {
    let names = std::env::var("LISTEN_FDNAMES").unwrap_or_default();
    let mut passed = ListenFd::from_env();
    let names: Vec<_> = names
        .split(':')
        .chain(std::iter::repeat(""))
        .take(passed.len())
        .collect();
    let mut unnamed = (0..names.len()).filter(|&index| !NAMES.contains(&names[index]));
    let [ingest, admin] = NAMES.map(|wanted| {
        names
            .iter()
            .position(|&name| name == wanted)
            .or_else(|| unnamed.next())
    });
    if ingest.iter().chain(&admin).count() < names.len() {
        return Err(Error::misconfigured(format!(
            "systemd passed {} sockets, but the relay takes only one named ingest and one named admin. To replace a ListenStream \
             in a drop-in, put an empty ListenStream= before it",
            names.len()
        )));
    }
    let mut take = |index: Option<usize>| {
        let taken = index.map_or(Ok(None), |index| passed.take_tcp_listener(index));
        taken.map_err(|cause| Error::misconfigured(format!("cannot use a socket from systemd: {cause}. Give its unit a TCP ListenStream, and Accept=no")))
    };
    let inherited = Inherited {
        ingest: take(ingest)?,
        admin: take(admin)?,
    };
    let configured = config.fixed.ingest;
    if let Some(Ok(address)) = inherited.ingest.as_ref().map(|socket| socket.local_addr())
        && ![address, DEFAULT_INGEST].contains(&configured)
        && configured.port() != 0
    {
        let problem = format!(
            "systemd's socket is at {address}, but the config says {configured}. Run `systemctl edit hookhold.socket`, and give it \
             the lines [Socket], ListenStream= and ListenStream={configured}"
        );
        if is_supervising() {
            return Err(Error::misconfigured(problem));
        }
        tracing::warn!("{problem}");
    }
    Ok(inherited)
}

/// This is what `systemctl start` waits for.
pub fn notify_ready() {
    if let Err(cause) = sd_notify::notify(&[sd_notify::NotifyState::Ready]) {
        tracing::warn!("cannot tell systemd at NOTIFY_SOCKET that the relay has started: {cause}");
    }
}
