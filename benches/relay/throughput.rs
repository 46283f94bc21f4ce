//! The cases that put a steady load on an empty SQLite store.

use std::io::Result;
use std::time::Duration;

use futures_util::future::try_join_all;

use crate::bench::Bench;
use crate::connection::Connection;
use crate::load::Load;

const JUNK_CONNECTIONS: usize = 16;

/// How one run differs from the standard load on a relay with default settings.
#[derive(Clone, Copy, Default)]
pub struct Variant {
    pub load: Load,
    pub extra_targets: usize,
    pub config: &'static str,
    pub sync_delay: Option<Duration>,
}

impl Variant {
    pub fn with_load(change: impl FnOnce(&mut Load)) -> Self {
        let mut variant = Self::default();
        change(&mut variant.load);
        variant
    }

    pub fn with_config(config: &'static str) -> Self {
        Self {
            config,
            ..Self::default()
        }
    }

    /// Returns the events delivered per second.
    pub async fn run(self, label: &str) -> Result<f64> {
        let mut bench = Bench::new(1 + self.extra_targets)?.with_targets_up()?;
        bench.sync_delay = self.sync_delay;
        let relay = bench.start(self.config)?;
        let run = bench.measure(label, &[&relay], self.load).await?;
        let threads = relay.cpu_time_by_thread()?.into_iter();
        let micros = threads.map(|(name, time)| (name, time.as_micros() / run.events() as u128));
        let busy = micros.filter(|&(_, micros)| micros > 0);
        let costs: Vec<_> = busy
            .map(|(name, micros)| format!("{micros} µs on {name}"))
            .collect();
        relay.stop()?;
        println!(
            "    each event: {} bytes on disk, {}",
            bench.stored_bytes()? / run.events() as u64,
            costs.join(", ")
        );
        Ok(run.arrivals().per_second)
    }

    /// A machine's speed drifts, so a variant is compared with standard runs just before and after it.
    pub async fn compare(self) -> Result<()> {
        let standard = Self::with_load(|load| load.seconds = 5);
        let before = standard.run("standard: ").await?;
        let rate = self.run("variant:  ").await?;
        let after = standard.run("standard: ").await?;
        println!(
            "  {:.0}% of the standard rate",
            rate / (before + after) * 200.0
        );
        Ok(())
    }
}

/// Measures genuine events at a fixed rate, alone and then beside as many forged requests as the relay will refuse.
pub async fn junk() -> Result<()> {
    let bench = Bench::new(1)?.with_targets_up()?;
    let relay = bench.start("")?;
    let load = Load {
        rate: Some(500),
        seconds: 5,
        ..Load::default()
    };
    bench.measure("alone:     ", &[&relay], load).await?;
    let refused = std::cell::Cell::new(0);
    let flood = async |_| -> Result<()> {
        let mut connection = Connection::connect(relay.address).await?;
        let forged = crate::load::forged_request();
        while connection
            .exchange(&forged)
            .await?
            .starts_with("HTTP/1.1 401")
        {
            refused.set(refused.get() + 1);
        }
        Err(std::io::Error::other("a forged request was not refused"))
    };
    let relays = [&relay];
    tokio::select! {
        flooded = try_join_all((0..JUNK_CONNECTIONS).map(flood)) => drop(flooded?),
        measured = bench.measure("with junk: ", &relays, load) => drop(measured?),
    }
    println!(
        "  {} forged requests refused per second",
        refused.get() / load.seconds
    );
    Ok(())
}

pub async fn idle() -> Result<()> {
    let bench = Bench::new(1)?.with_targets_up()?;
    let relay = bench.start("")?;
    bench
        .tracker
        .send(
            &[relay.address],
            Load {
                events: 100,
                ..Load::default()
            },
        )
        .await?;
    bench.tracker.all_arrived(1).await?;
    // Idle threads have exited after this long.
    tokio::time::sleep(Duration::from_secs(12)).await;
    let before = relay.cpu_time()?;
    tokio::time::sleep(Duration::from_secs(40)).await;
    println!(
        "  {:.1} MiB, and {:?} of CPU in 40 s",
        relay.memory_mib("VmRSS")?,
        relay.cpu_time()? - before
    );
    Ok(())
}
