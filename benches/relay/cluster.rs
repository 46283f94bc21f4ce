//! The cases that run replicas on PostgreSQL.

use std::io::Result;
use std::time::Duration;

use crate::bench::Bench;
use crate::load::{Load, Run};
use crate::postgres::Postgres;
use crate::proxy;

const ROUND_TRIP: Duration = Duration::from_millis(5);

/// Runs one load on a new database. `delay` is added to each round trip to it.
async fn measure(
    label: &str,
    replicas: usize,
    delay: Option<Duration>,
    config: &str,
    load: Load,
) -> Result<Run> {
    let server = Postgres::start();
    let address = delay.map_or(server.address(), |delay| {
        proxy::delayed(server.address(), delay)
    });
    let config = format!("store.url = '{}'\n{config}", Postgres::url_at(address));
    let bench = Bench::new(1)?.with_targets_up()?;
    let relays = (0..replicas)
        .map(|_| bench.start(&config))
        .collect::<Result<Vec<_>>>()?;
    bench
        .measure(label, &relays.iter().collect::<Vec<_>>(), load)
        .await
}

pub async fn replicas() -> Result<()> {
    measure("1 replica:  ", 1, None, "", Load::default()).await?;
    measure("3 replicas: ", 3, None, "", Load::default()).await?;
    Ok(())
}

pub async fn distant() -> Result<()> {
    let ordered = "targets.t0.order = 'agent'";
    for (label, fills_gaps, config) in [
        ("light, in order: ", false, ""),
        ("light, filling gaps: ", true, ""),
        ("light, filling gaps, to an ordered target: ", true, ordered),
    ] {
        let load = Load {
            rate: Some(20),
            agents: 10,
            fills_gaps,
            ..Load::default()
        };
        let acks = measure(label, 1, Some(ROUND_TRIP), config, load)
            .await?
            .acks();
        let round_trips = |quantile| acks.ms_at(quantile) / ROUND_TRIP.as_millis() as f64;
        println!(
            "    an ack takes as long as {:.1} round trips (p90 {:.1})",
            round_trips(0.5),
            round_trips(0.9)
        );
    }

    let acks_per_second = async |replicas: usize| {
        let load = Load {
            connections: 8 * replicas,
            ..Load::default()
        };
        let label = format!("{replicas} x 8 connections: ");
        let run = measure(&label, replicas, Some(ROUND_TRIP), "", load).await;
        run.map(|run| run.acks().per_second)
    };
    let one = acks_per_second(1).await?;
    let three = acks_per_second(3).await?;
    println!(
        "    three replicas acknowledge {:.2} times as many as one",
        three / one
    );
    Ok(())
}
