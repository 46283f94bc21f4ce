//! Compares hookhold with a relay that stores nothing, and with mq-bridge, under the standard load.

use std::io::{Error, Result};
use std::net::SocketAddr;
use std::process::{Command, Stdio};
use std::time::Duration;

use base64::prelude::*;
use tokio::net::TcpStream;

use crate::bench::Bench;
use crate::load::{KEY, Load};
use crate::process::Process;
use crate::{port, storeless};

const ROUNDS: usize = 3;
const FIGURES: [&str; 5] = [
    "delivered/s",
    "ack p50, ms",
    "ack p99, ms",
    "idle MiB",
    "peak MiB",
];
const MQ_BRIDGE: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/benches/relay/mq_bridge_relay.py"
);

type Figures = [f64; FIGURES.len()];

/// The relays take turns, so that a change in the machine's speed affects them alike.
pub async fn compare() -> Result<()> {
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        let mut no_store = Command::new(std::env::current_exe()?);
        no_store.arg(storeless::FLAG);
        let mut mq_bridge = Command::new("python3");
        mq_bridge
            .arg(MQ_BRIDGE)
            .env("SECRET", BASE64_STANDARD.encode(KEY));
        rounds.push([
            hookhold().await?,
            peer(no_store).await?,
            peer(mq_bridge).await?,
        ]);
    }
    println!(
        "  {:12}{:>12}{:>12}{:>12}",
        "median", "hookhold", "no store", "mq-bridge"
    );
    for (figure, name) in FIGURES.iter().enumerate() {
        let medians = [0, 1, 2].map(|relay| {
            let mut values: Vec<_> = rounds.iter().map(|round| round[relay][figure]).collect();
            values.sort_by(f64::total_cmp);
            format!("{:12.1}", values[ROUNDS / 2])
        });
        println!("  {name:12}{}", medians.concat());
    }
    Ok(())
}

async fn hookhold() -> Result<Figures> {
    let bench = Bench::new(1)?.with_targets_up()?;
    let relay = bench.start("")?;
    measure(&bench, relay.address, &relay).await
}

/// `command` is given two more arguments: the address to listen on, and the target's.
async fn peer(mut command: Command) -> Result<Figures> {
    let bench = Bench::new(1)?.with_targets_up()?;
    let (_reserved, address) = port::reserve_port();
    command.args([address.to_string(), bench.receiver.to_string()]);
    let mut process = Process(
        command
            .current_dir(&bench.dir)
            .stdout(Stdio::null())
            .spawn()?,
    );
    while TcpStream::connect(address).await.is_err() {
        if let Some(status) = process.0.try_wait()? {
            return Err(Error::other(format!(
                "{:?} ended with {status}: see docs/performance.md for what it needs",
                command.get_program()
            )));
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    measure(&bench, address, &process).await
}

async fn measure(bench: &Bench, address: SocketAddr, process: &Process) -> Result<Figures> {
    tokio::time::sleep(Duration::from_millis(500)).await;
    let idle = process.memory_mib("VmRSS")?;
    let run = bench.tracker.send(&[address], Load::default()).await?;
    bench.tracker.all_arrived(1).await?;
    let acks = run.acks();
    Ok([
        run.arrivals().per_second,
        acks.ms_at(0.5),
        acks.ms_at(0.99),
        idle,
        process.memory_mib("VmHWM")?,
    ])
}
