//! Times the start of a relay on a format-1 store with a million events, which includes the upgrade.

use std::io::{Error, Result};
use std::time::Instant;

use crate::bench::Bench;
use crate::postgres::Postgres;

/// Adds a million events of 700 bytes to one of the tests' format-1 stores. A tenth of them are pending.
const GROW: &str = "
    CREATE TEMP TABLE numbers AS
    WITH RECURSIVE counted (n) AS (SELECT 100 UNION ALL SELECT n + 1 FROM counted WHERE n < 1000099)
    SELECT n, n % 10 = 0 AS pending FROM counted;
    INSERT INTO events (id, era, source, source_kind, webhook_id, type, received_at, size, verified, backfilled,
                        urgent, unrouted, duplicates)
    SELECT n, n / 4096, source, source_kind, 'msg_' || n, type, received_at, 700, 1, 0, 0, 0, 0
    FROM numbers, events WHERE id = 1;
    INSERT INTO bodies (event, headers, body) SELECT n, '', 'BODY' FROM numbers;
    INSERT INTO deliveries (event, target, state, size, urgent, due_at, round, attempts, finished_at)
    SELECT n, 'app', CASE WHEN pending THEN 'pending' ELSE 'delivered' END, 700, 0, CASE WHEN pending THEN 0 END, 0,
           CASE WHEN pending THEN 0 ELSE 1 END, CASE WHEN NOT pending THEN 1 END
    FROM numbers;
    INSERT INTO attempts (event, target, number, at, duration_ms, status)
    SELECT n, 'app', 1, 1, 1, 200 FROM numbers WHERE NOT pending";

fn body() -> String {
    format!("'{}'", "x".repeat(700))
}

pub fn on_sqlite() -> Result<()> {
    let bench = Bench::new(1)?;
    let dir = bench.dir.path().join("hookhold-data");
    std::fs::create_dir(&dir)?;
    let file = dir.join("hookhold.db");
    std::fs::write(
        &file,
        include_bytes!("../../tests/relay/fixtures/format-1.db"),
    )?;
    let grow = GROW.replace("'BODY'", &format!("CAST({} AS BLOB)", body()));
    let database = rusqlite::Connection::open(file);
    database
        .and_then(|connection| connection.execute_batch(&grow))
        .map_err(Error::other)?;
    time_start(&bench, "")
}

pub fn on_postgres() -> Result<()> {
    let server = Postgres::start();
    server.sql(include_str!("../../tests/relay/fixtures/format-1.sql"));
    server.sql(&GROW.replace("'BODY'", &body()));
    time_start(&Bench::new(1)?, &format!("store.url = '{}'", server.url()))
}

fn time_start(bench: &Bench, config: &str) -> Result<()> {
    let started = Instant::now();
    let _relay = bench.start(config)?;
    println!("  listening after {:.1?}", started.elapsed());
    Ok(())
}
