//! What every case needs: a data directory, targets, and a way to measure one period of load.

use std::io::Result;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::net::TcpSocket;

use crate::load::{Load, Run, Tracker};
use crate::port;
use crate::process::Relay;

/// A data directory, and targets that refuse connections until `with_targets_up` is called.
pub struct Bench {
    pub dir: tempfile::TempDir,
    pub tracker: Tracker,
    /// Where the targets listen.
    pub receiver: SocketAddr,
    /// How long each sync to disk is made to take, in addition to its real time.
    pub sync_delay: Option<Duration>,
    targets: usize,
    config: String,
    closed: Option<TcpSocket>,
    _receiving: Option<tokio_util::task::AbortOnDropHandle<()>>,
}

impl Bench {
    pub fn new(targets: usize) -> Result<Self> {
        let (socket, address) = port::reserve_port();
        let config = (0..targets)
            .map(|target| format!("targets.t{target}.url = 'http://{address}/{target}'\n"))
            .collect();
        // The directory is under `target`, because the usual temporary directory may be in memory.
        let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
        Ok(Self {
            dir,
            tracker: Tracker::default(),
            receiver: address,
            sync_delay: None,
            targets,
            config,
            closed: Some(socket),
            _receiving: None,
        })
    }

    pub fn with_targets_up(mut self) -> Result<Self> {
        self._receiving = self
            .closed
            .take()
            .map(|socket| self.tracker.receive(socket))
            .transpose()?;
        Ok(self)
    }

    pub fn start(&self, more: &str) -> Result<Relay> {
        Relay::start(
            self.dir.path(),
            &format!("{}{more}", self.config),
            self.sync_delay,
        )
    }

    pub async fn measure(&self, label: &str, relays: &[&Relay], load: Load) -> Result<Run> {
        let run = self
            .tracker
            .send(
                &relays.iter().map(|relay| relay.address).collect::<Vec<_>>(),
                load,
            )
            .await?;
        self.tracker.all_arrived(self.targets).await?;
        let acks = run.acks();
        let arrivals = run.arrivals();
        println!(
            "  {label}{:.0} acked/s, {:.0} delivered/s; ack p50 {:.1}, p99 {:.1}, max {:.0} ms; arrival p50 {:.1} ms; peak {:.0} MiB",
            acks.per_second,
            arrivals.per_second,
            acks.ms_at(0.5),
            acks.ms_at(0.99),
            acks.ms_at(1.0),
            arrivals.ms_at(0.5),
            relays[0].memory_mib("VmHWM")?,
        );
        Ok(run)
    }

    pub fn stored_bytes(&self) -> Result<u64> {
        Ok(self
            .dir
            .path()
            .join("hookhold-data/hookhold.db")
            .metadata()?
            .len())
    }
}
