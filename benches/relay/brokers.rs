//! Compares an HTTP target with each broker: how fast each drains a backlog, and how fast
//! it delivers under the standard load.

use std::io::{Error, Result};
use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt, stream};
use lapin::BasicProperties;
use serde_json::Value;

use crate::bench::Bench;
use crate::broker::{Broker, Kind};
use crate::load::Load;
use crate::process::Relay;

const BACKLOG: usize = 100_000;
const DESTINATION: &str = "events.model_output";

/// Events delivered per second.
#[derive(Clone, Copy)]
struct Rates {
    backlog: f64,
    steady: f64,
}

/// Each broker is compared with the HTTP runs just before and just after it.
pub async fn compare() -> Result<()> {
    let mut before = to_http().await?;
    for kind in [Kind::Redis, Kind::Nats, Kind::Amqp] {
        let rates = to_broker(kind).await?;
        let after = to_http().await?;
        println!(
            "  {kind:?} drains {:.2} times as fast as HTTP, and delivers the standard load {:.2} times as fast",
            rates.backlog * 2.0 / (before.backlog + after.backlog),
            rates.steady * 2.0 / (before.steady + after.steady),
        );
        before = after;
    }
    let alone = rabbitmq_alone().await.map_err(Error::other)?;
    println!(
        "  with no relay, RabbitMQ takes {alone:.0}/s, which is {:.2} times the rate at which HTTP drains",
        alone / before.backlog
    );
    Ok(())
}

/// The rate at which RabbitMQ confirms persistent messages from a publisher that does nothing else.
async fn rabbitmq_alone() -> lapin::Result<f64> {
    const UNCONFIRMED: usize = 2048;
    const PERSISTENT: u8 = 2;
    let broker = Broker::start(Kind::Amqp).await;
    broker.create(DESTINATION).await;
    let (_connection, channel) = broker.amqp().await;
    channel.confirm_select(Default::default()).await?;
    let body = vec![b'x'; Load::default().body_bytes];
    let publish = async |_| {
        let properties = BasicProperties::default().with_delivery_mode(PERSISTENT);
        let published = channel.basic_publish(
            "amq.topic".into(),
            DESTINATION.into(),
            Default::default(),
            &body,
            properties,
        );
        published.await?.await.map(drop)
    };
    let started = Instant::now();
    let confirms = stream::iter(0..BACKLOG)
        .map(publish)
        .buffer_unordered(UNCONFIRMED);
    confirms.try_collect::<()>().await?;
    let rate = BACKLOG as f64 / started.elapsed().as_secs_f64();
    assert_eq!(broker.count(DESTINATION).await, BACKLOG);
    Ok(rate)
}

async fn to_http() -> Result<Rates> {
    let bench = Bench::new(1)?.with_targets_up()?;
    let (rates, _) = measure("HTTP", &bench, &bench.start("")?).await?;
    bench.tracker.all_arrived(1).await?;
    Ok(rates)
}

async fn to_broker(kind: Kind) -> Result<Rates> {
    // The tests make Redis sync each write. Here every broker keeps its default durability.
    let defaults = if kind == Kind::Redis {
        "appendonly no"
    } else {
        ""
    };
    let broker = Broker::start_with(kind, defaults).await;
    broker.create(DESTINATION).await;
    let bench = Bench::new(0)?;
    let relay = bench.start(&broker.target("t0", "events.{{ hookhold.type }}"))?;
    let (rates, events) = measure(&format!("{kind:?}"), &bench, &relay).await?;
    match broker.count(DESTINATION).await {
        stored if stored == events => Ok(rates),
        stored => Err(Error::other(format!(
            "{stored} messages for {events} events"
        ))),
    }
}

/// Also returns how many events were sent.
async fn measure(label: &str, bench: &Bench, relay: &Relay) -> Result<(Rates, usize)> {
    relay.call_api("POST", "targets/t0/pause").await?;
    let load = Load {
        events: BACKLOG,
        seconds: 600,
        ..Load::default()
    };
    let backlog = bench.tracker.send(&[relay.address], load).await?.events();
    let started = Instant::now();
    let cpu_before = relay.cpu_time()?;
    relay.call_api("POST", "targets/t0/resume").await?;
    drained(relay).await?;
    let drain = started.elapsed();
    let cpu = (relay.cpu_time()? - cpu_before) / backlog as u32;

    let run = bench
        .tracker
        .send(&[relay.address], Load::default())
        .await?;
    drained(relay).await?;
    let rates = Rates {
        backlog: backlog as f64 / drain.as_secs_f64(),
        steady: run.events() as f64 / run.started.elapsed().as_secs_f64(),
    };
    println!(
        "  {label}: backlog {:.0}/s with {cpu:.0?} of the relay's CPU each, standard load {:.0}/s; peak {:.0} MiB",
        rates.backlog,
        rates.steady,
        relay.memory_mib("VmHWM")?
    );
    Ok((rates, backlog + run.events()))
}

async fn drained(relay: &Relay) -> Result<()> {
    let deadline = Instant::now() + Duration::from_mins(5);
    while Instant::now() < deadline {
        let status: Value = serde_json::from_str(&relay.call_api("GET", "status").await?.1)?;
        if status["targets"]["t0"]["pending"] == 0 {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    Err(Error::other("the backlog did not drain"))
}
