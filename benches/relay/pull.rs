//! Compares how fast one backlog drains to an HTTP target, and to one worker that pulls.

use std::collections::HashSet;
use std::io::{Error, Result};
use std::time::Instant;

use base64::prelude::*;
use serde::Deserialize;
use serde_json::json;

use crate::bench::Bench;
use crate::connection::Connection;
use crate::load::Load;
use crate::postgres::Postgres;
use crate::process::Relay;

const EVENTS: usize = 60_000;
const ROUNDS: usize = 9;

#[derive(Deserialize)]
struct Batch {
    data: Vec<Delivery>,
}

#[derive(Deserialize)]
struct Delivery {
    receipt: String,
    event_id: String,
    body_base64: String,
}

async fn fill(bench: &Bench, relay: &Relay) -> Result<usize> {
    relay.call_api("POST", "targets/t0/pause").await?;
    let load = Load {
        events: EVENTS,
        seconds: 600,
        ..Load::default()
    };
    let filled = bench.tracker.send(&[relay.address], load).await?;
    relay.call_api("POST", "targets/t0/resume").await?;
    Ok(filled.events())
}

pub async fn on_sqlite() -> Result<()> {
    compare(String::new).await
}

pub async fn on_postgres() -> Result<()> {
    let server = Postgres::start();
    compare(|| {
        server.sql("DROP SCHEMA IF EXISTS hookhold CASCADE; CHECKPOINT");
        format!("store.url = '{}'\n", server.url())
    })
    .await
}

/// A machine's speed drifts, so the three take turns, and each worker is compared with the HTTP target of its round.
/// `empty_store` returns the config of a store that has no events.
async fn compare(empty_store: impl Fn() -> String) -> Result<()> {
    let mut waiting = Vec::new();
    let mut overlapping = Vec::new();
    for _ in 0..ROUNDS {
        let waits = to_worker(&empty_store(), false).await?;
        let pushed = to_http(&empty_store()).await?;
        let overlaps = to_worker(&empty_store(), true).await?;
        println!("  HTTP {pushed:.0}/s, workers {waits:.0}/s and {overlaps:.0}/s");
        waiting.push(waits / pushed);
        overlapping.push(overlaps / pushed);
    }
    for (label, mut ratios) in [
        ("waits for each ack", waiting),
        ("pulls while it acks", overlapping),
    ] {
        ratios.sort_by(f64::total_cmp);
        println!(
            "  a worker that {label}: a median of {:.2} times HTTP's rate",
            ratios[ROUNDS / 2]
        );
    }
    Ok(())
}

async fn to_http(store: &str) -> Result<f64> {
    let bench = Bench::new(1)?.with_targets_up()?;
    let relay = bench.start(store)?;
    let events = fill(&bench, &relay).await?;
    let started = Instant::now();
    bench.tracker.all_arrived(1).await?;
    let ended = bench.tracker.last_arrival().unwrap_or(started);
    Ok(events as f64 / (ended - started).as_secs_f64())
}

async fn to_worker(store: &str, overlaps: bool) -> Result<f64> {
    let bench = Bench::new(0)?;
    let relay = bench.start(&format!("{store}targets.t0.kind = 'pull'"))?;
    let events = fill(&bench, &relay).await?;
    let started = Instant::now();
    work(&relay, events, overlaps).await?;
    Ok(events as f64 / started.elapsed().as_secs_f64())
}

/// Pulls 100 deliveries at a time, decodes them and acknowledges them. With `overlaps`, it pulls the next batch
/// while the ack of the last is on its way.
async fn work(relay: &Relay, events: usize, overlaps: bool) -> Result<()> {
    let mut pulling = Connection::connect(relay.admin).await?;
    let mut acking = Connection::connect(relay.admin).await?;
    let mut seen = HashSet::new();
    let mut receipts = pull(&mut pulling, &mut seen).await?;
    while seen.len() < events {
        receipts = if overlaps {
            tokio::try_join!(ack(&mut acking, &receipts), pull(&mut pulling, &mut seen))?.1
        } else {
            ack(&mut acking, &receipts).await?;
            pull(&mut pulling, &mut seen).await?
        };
    }
    ack(&mut acking, &receipts).await
}

/// Returns the batch's receipts.
async fn pull(connection: &mut Connection, seen: &mut HashSet<String>) -> Result<Vec<String>> {
    let batch = connection
        .call_api("POST", "targets/t0/pull", r#"{"max": 100}"#)
        .await?;
    let batch: Batch = serde_json::from_str(batch)?;
    let expected = seen.len() + batch.data.len().max(1);
    let mut receipts = Vec::new();
    for delivery in batch.data {
        BASE64_STANDARD
            .decode(delivery.body_base64)
            .map_err(Error::other)?;
        seen.insert(delivery.event_id);
        receipts.push(delivery.receipt);
    }
    if seen.len() != expected {
        return Err(Error::other("an event came twice, or never came"));
    }
    Ok(receipts)
}

async fn ack(connection: &mut Connection, receipts: &[String]) -> Result<()> {
    let request = json!({ "receipts": receipts }).to_string();
    let response = connection
        .call_api("POST", "targets/t0/ack", &request)
        .await?;
    if serde_json::from_str::<serde_json::Value>(response)?["applied"] != receipts.len() {
        return Err(Error::other(format!("an ack did not apply: {response}")));
    }
    Ok(())
}
