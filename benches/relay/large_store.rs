//! The cases that fill a store with a million events or more.

use std::io::Result;
use std::time::{Duration, Instant};

use crate::bench::Bench;
use crate::load::Load;

pub async fn backlog() -> Result<()> {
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
pub async fn growth(load: Load) -> Result<()> {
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
        let ends = database.and_then(|connection| {
            connection.query_row("SELECT min(id) - 1, count(*) FROM events", [], |row| {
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
