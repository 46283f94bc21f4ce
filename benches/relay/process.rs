//! The real binary, and what Linux says of it.

use std::io::{self, BufRead, BufReader};
use std::net::SocketAddr;
use std::path::Path;
use std::process::{Child, ChildStderr, Command, Stdio};
use std::time::Duration;

use base64::prelude::*;
use rustix::process::{Pid, Signal, kill_process};

/// Dropping it is `kill -9`.
pub struct Relay {
    pub address: SocketAddr,
    child: Child,
    _log: BufReader<ChildStderr>,
}

impl Relay {
    /// With the defaults, but for `config`, which is dotted keys.
    pub fn start(dir: &Path, config: &str) -> io::Result<Self> {
        let secret = BASE64_STANDARD.encode(crate::load::KEY);
        let listeners = "ingest.listen = '127.0.0.1:0'\nadmin.listen = '127.0.0.1:0'";
        let config =
            format!("{listeners}\nsources.omnara = {{ kind = 'omnara', secrets = ['{secret}'] }}\n{config}");
        std::fs::write(dir.join("hookhold.toml"), config)?;
        let mut command = Command::new(env!("CARGO_BIN_EXE_hookhold"));
        let mut child = command
            .args(["serve", "--log-format", "json"])
            .current_dir(dir)
            .stderr(Stdio::piped())
            .spawn()?;
        let (mut log, mut said) =
            (BufReader::new(child.stderr.take().ok_or(io::ErrorKind::BrokenPipe)?), String::new());
        while log.read_line(&mut said)? > 0 {
            if let Some(address) =
                said.split_once("\"ingest\":\"").and_then(|(_, rest)| rest.split('"').next()?.parse().ok())
            {
                return Ok(Self { address, child, _log: log });
            }
        }
        Err(io::Error::other(format!("the relay did not start: {said}")))
    }

    pub fn stop(mut self) -> io::Result<()> {
        kill_process(Pid::from_child(&self.child), Signal::TERM)?;
        self.child.wait().map(drop)
    }

    /// `VmRSS` for now, `VmHWM` for the peak.
    pub fn memory_mib(&self, field: &str) -> io::Result<f64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id()))?;
        let kib =
            status.split(field).nth(1).and_then(|rest| rest.split_whitespace().nth(1)?.parse::<f64>().ok());
        Ok(kib.ok_or(io::ErrorKind::InvalidData)? / 1024.0)
    }

    /// Of the threads that it has now.
    pub fn cpu_time(&self) -> io::Result<Duration> {
        let mut nanoseconds = 0;
        for thread in std::fs::read_dir(format!("/proc/{}/task", self.child.id()))? {
            let stat = std::fs::read_to_string(thread?.path().join("schedstat"))?;
            nanoseconds += stat
                .split(' ')
                .next()
                .and_then(|it| it.parse::<u64>().ok())
                .ok_or(io::ErrorKind::InvalidData)?;
        }
        Ok(Duration::from_nanos(nanoseconds))
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
