//! Runs the benchmark cases of `docs/performance.md` against the binary. It requires Linux.
//!
//! `cargo bench -- backlog idle` runs only the named cases. `HOOKHOLD_BENCH_BINARY` selects another build.

mod bench;
#[path = "../../tests/relay/support/broker.rs"]
#[allow(dead_code, reason = "the tests use the rest")]
mod broker;
mod brokers;
mod cluster;
mod connection;
mod load;
#[path = "../../tests/relay/support/port.rs"]
mod port;
#[path = "../../tests/relay/support/postgres.rs"]
#[allow(dead_code, reason = "the tests use the rest")]
mod postgres;
mod process;
#[path = "../../tests/relay/support/proxy.rs"]
mod proxy;
mod pull;
#[path = "../../tests/relay/support/server.rs"]
#[allow(dead_code, reason = "the tests use the rest")]
mod server;

use std::io::Result;
use std::time::{Duration, Instant};

use bench::Bench;
use load::Load;

const SQLITE_CASES: [&str; 13] = [
    "saturated",
    "light",
    "idle",
    "large",
    "random-ids",
    "ordered",
    "many-agents",
    "three-targets",
    "backlog",
    "pull",
    "growth",
    "random-growth",
    "admin",
];
/// These need servers that may not be installed, so they run only when they are named.
const SERVER_CASES: [&str; 3] = ["replicas", "distant", "brokers"];

fn main() -> Result<()> {
    // `cargo test --all-targets` also runs this program, but without `--bench`.
    if !std::env::args().any(|argument| argument == "--bench") {
        return Ok(());
    }
    let requested = Vec::from_iter(
        std::env::args()
            .skip(1)
            .filter(|argument| !argument.starts_with('-')),
    );
    let known = [&SQLITE_CASES[..], &SERVER_CASES].concat();
    if let Some(unknown) = requested
        .iter()
        .find(|case| !known.contains(&case.as_str()))
    {
        return Err(std::io::Error::other(format!(
            "there is no case {unknown}: choose from {known:?}"
        )));
    }
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let cases = match requested.is_empty() {
        true => SQLITE_CASES.to_vec(),
        false => requested.iter().map(String::as_str).collect(),
    };
    for case in cases {
        println!("{case}");
        tokio::task::LocalSet::new().block_on(&runtime, run(case))?;
    }
    Ok(())
}

async fn run(case: &str) -> Result<()> {
    let baseline = Load::default();
    let ordered = "targets.t0.order = 'agent'";
    match case {
        "saturated" => steady("", baseline, 1, "").await.map(drop),
        "light" => steady(
            "",
            Load {
                rate: Some(100),
                ..baseline
            },
            1,
            "",
        )
        .await
        .map(drop),
        "large" => {
            variant(
                Load {
                    body_bytes: 100 << 10,
                    ..baseline
                },
                1,
                "",
            )
            .await
        }
        "random-ids" => {
            variant(
                Load {
                    random_ids: true,
                    ..baseline
                },
                1,
                "",
            )
            .await
        }
        "ordered" => variant(baseline, 1, ordered).await,
        "many-agents" => {
            variant(
                Load {
                    agents: 100_000,
                    first_sequence: 2,
                    events: 200_000,
                    seconds: 120,
                    ..baseline
                },
                1,
                ordered,
            )
            .await
        }
        "three-targets" => variant(baseline, 3, "").await,
        "idle" => idle().await,
        "pull" => pull::compare().await,
        "brokers" => brokers::compare().await,
        "backlog" => backlog().await,
        "growth" => growth(baseline).await,
        "random-growth" => {
            growth(Load {
                random_ids: true,
                ..baseline
            })
            .await
        }
        "admin" => admin().await,
        "replicas" => cluster::replicas().await,
        _ => cluster::distant().await,
    }
}

/// Runs one load, and returns the events delivered per second.
async fn steady(label: &str, load: Load, targets: usize, config: &str) -> Result<f64> {
    let bench = Bench::new(targets)?.with_targets_up()?;
    let relay = bench.start(config)?;
    let run = bench.measure(label, &[&relay], load).await?;
    relay.stop()?;
    println!(
        "    {} bytes on disk for each event",
        bench.stored_bytes()? / run.events() as u64
    );
    Ok(run.arrivals().per_second)
}

/// A machine's speed drifts, so a variant is compared with baseline runs just before and after it.
async fn variant(load: Load, targets: usize, config: &str) -> Result<()> {
    let baseline = || {
        steady(
            "usual:   ",
            Load {
                seconds: 5,
                ..Load::default()
            },
            1,
            "",
        )
    };
    let before = baseline().await?;
    let rate = steady("variant: ", load, targets, config).await?;
    let after = baseline().await?;
    println!(
        "  {:.0}% of the usual rate",
        rate / (before + after) * 200.0
    );
    Ok(())
}

async fn idle() -> Result<()> {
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

async fn backlog() -> Result<()> {
    let bench = Bench::new(1)?;
    let relay = bench.start("")?;
    let filled = bench
        .tracker
        .send(
            &[relay.address],
            Load {
                events: 1_000_000,
                seconds: 600,
                ..Load::default()
            },
        )
        .await?;
    println!(
        "  {} filled at {:.0}/s; peak {:.0} MiB",
        filled.events(),
        filled.acks().per_second,
        relay.memory_mib("VmHWM")?
    );

    let killed_at = Instant::now();
    drop(relay);
    let relay = bench.start("")?;
    bench
        .tracker
        .send(
            &[relay.address],
            Load {
                events: 1,
                ..Load::default()
            },
        )
        .await?;
    println!("  first ack {:.0?} after kill -9", killed_at.elapsed());

    let bench = bench.with_targets_up()?;
    let opened_at = Instant::now();
    bench.tracker.all_arrived(1).await?;
    let per_second = filled.events() as f64 / opened_at.elapsed().as_secs_f64();
    println!(
        "  drained at {per_second:.0}/s; peak {:.0} MiB",
        relay.memory_mib("VmHWM")?
    );
    Ok(())
}

/// Each run on the large store is compared with the same load on an empty store.
async fn growth(load: Load) -> Result<()> {
    let bench = Bench::new(1)?.with_targets_up()?;
    let relay = bench.start("")?;
    let filling = bench
        .measure(
            "filling to 2 million: ",
            &[&relay],
            Load {
                events: 2_000_000,
                seconds: 900,
                ..load
            },
        )
        .await?;
    relay.stop()?;
    // Retention sleeps if it finds nothing to remove, so some events are already expired at the start.
    let mut expired = Duration::from_secs(10);
    let mut removed_before = 0;
    for _ in 0..3 {
        let empty = Bench::new(1)?.with_targets_up()?;
        let on_empty = empty
            .measure("empty:    ", &[&empty.start("")?], load)
            .await?;
        // With this retention, the oldest events expire at the rate at which they arrived.
        let retention = filling.started.elapsed() - expired;
        let relay = bench.start(&format!("store.retention = '{}ms'", retention.as_millis()))?;
        let started = Instant::now();
        let on_large = bench.measure("retained: ", &[&relay], load).await?;
        relay.stop()?;
        expired += started.elapsed();
        let share = on_large.arrivals().per_second / on_empty.arrivals().per_second * 100.0;
        let database =
            rusqlite::Connection::open(bench.dir.path().join("hookhold-data/hookhold.db"));
        let ends = database.and_then(|it| {
            it.query_row("SELECT min(id) - 1, count(*) FROM events", [], |row| {
                Ok((row.get(0)?, row.get(1)?))
            })
        });
        let (removed, stored): (i64, i64) = ends.map_err(std::io::Error::other)?;
        if std::mem::replace(&mut removed_before, removed) == removed {
            return Err(std::io::Error::other(
                "retention removed nothing during the run",
            ));
        }
        println!(
            "  {share:.0}% of the empty store's rate; {stored} stored, {removed} removed so far"
        );
    }
    Ok(())
}

async fn admin() -> Result<()> {
    let bench = Bench::new(1)?.with_targets_up()?;
    let long_load = Load {
        seconds: 600,
        ..Load::default()
    };
    let relay = bench.start("")?;
    bench
        .measure(
            "filling to 100,000: ",
            &[&relay],
            Load {
                events: 100_000,
                ..long_load
            },
        )
        .await?;
    relay.call_api("POST", "targets/t0/pause").await?;
    let addresses = [relay.address];
    let steady = Load {
        rate: Some(500),
        seconds: 5,
        ..long_load
    };
    let ((duration, response), meanwhile) = tokio::try_join!(
        relay.call_api("POST", "replay"),
        bench.tracker.send(&addresses, steady)
    )?;
    let acks = meanwhile.acks();
    println!(
        "  replay: {response} in {duration:.1?}; ack p99 {:.1}, max {:.0} ms",
        acks.ms_at(0.99),
        acks.ms_at(1.0)
    );

    bench
        .tracker
        .send(
            &addresses,
            Load {
                events: 900_000,
                ..long_load
            },
        )
        .await?;
    let agent = format!("events?agent={}", load::agent_id(0));
    let common = [
        "status",
        "events",
        "events?state=pending",
        "events?state=dead",
        "events?since=1h",
        &agent,
    ];
    // No event matches these filters, and no index covers them, so each scans the store.
    let unindexed = ["events?type=other", "events?until=1h"];
    for path in common.into_iter().chain(unindexed) {
        println!(
            "  at a million, {path}: {:.1?}",
            relay.call_api("GET", path).await?.0
        );
    }
    Ok(())
}
