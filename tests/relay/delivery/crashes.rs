//! Killing and stopping the binary under load.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::process::Signal;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use crate::support::http::{BoxError, Connection, get};
use crate::support::{Receiver, Relay, Reply, Setup, Webhook, now, until};

type Acks = Arc<Mutex<HashSet<String>>>;

/// Sends until the relay is gone, or for a bounded number of events.
async fn send_until_stopped(relay: SocketAddr, acks: Acks) -> Result<(), BoxError> {
    let mut connection = Connection::open(relay).await?;
    for _ in 0..2000 {
        let webhook = Webhook::unique();
        if connection.send(webhook.request(now())).await?.status == 200 {
            acks.lock().insert(webhook.id);
        }
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn repeated_kills_under_load_lose_nothing_and_resend_few_events() {
    let app = Receiver::start();
    let acks = Acks::default();
    let mut rng = fastrand::Rng::with_seed(9);
    let setup = Setup::to(&app);
    let mut repeats = 0;
    for _ in 0..10 {
        let relay = setup.start().await;
        let senders: JoinSet<_> = (0..48)
            .map(|_| send_until_stopped(relay.ingest, acks.clone()))
            .collect();
        let enough = acks.lock().len() + rng.usize(1..600);
        until("enough are acknowledged", async || {
            acks.lock().len() >= enough
        })
        .await;
        drop(relay);
        senders.join_all().await;

        let relay = setup.start().await;
        relay.drain().await;
        let arrived = app.delivered_ids();
        assert_eq!(
            acks.lock().difference(&arrived).count(),
            0,
            "acknowledged events were lost"
        );
        let before = std::mem::replace(&mut repeats, app.delivered().len() - arrived.len());
        // A quick app has up to 64 requests in flight, and 160 results may be unrecorded.
        assert!(
            repeats - before <= 64 + 160,
            "one kill repeated {}",
            repeats - before
        );
    }
    let database = rusqlite::Connection::open(setup.database()).unwrap();
    assert_eq!(
        database
            .query_row("PRAGMA integrity_check", [], |row| row.get::<_, String>(0))
            .unwrap(),
        "ok"
    );
}

/// A kill does not discard the kernel's page cache, so only a trace of system calls can show that an ack
/// follows a sync.
#[tokio::test]
#[ignore = "needs strace"]
async fn every_ack_follows_a_sync_of_the_write_that_holds_its_event() {
    let setup = Setup::without_targets();
    setup.write();
    let mut strace = std::process::Command::new("strace");
    strace.args([
        "-D",
        "-f",
        "-y",
        "-s",
        "5000",
        "-o",
        "trace",
        "-e",
        "trace=pwrite64,fsync,fdatasync,write,writev,sendto",
    ]);
    let relay = setup
        .start_as(
            strace
                .args([env!("CARGO_BIN_EXE_hookhold"), "serve"])
                .current_dir(setup.dir()),
        )
        .await;
    let mut events = Vec::new();
    for webhook in std::iter::repeat_with(Webhook::unique).take(20) {
        events.push((relay.accept(&webhook).await, webhook.id));
    }
    relay.stop().await;

    let trace = std::fs::read_to_string(setup.dir().join("trace")).unwrap();
    for (id, webhook_id) in events {
        let before_ack = trace
            .lines()
            .take_while(|call| !(call.contains("200 OK") && call.contains(&id)));
        assert!(
            before_ack.clone().count() < trace.lines().count(),
            "the ack of {id} was not traced"
        );
        let mut since_written = before_ack
            .skip_while(|call| !(call.contains("hookhold.db-wal") && call.contains(&webhook_id)));
        let synced = |call: &str| {
            call.ends_with("= 0")
                && (call.contains("sync resumed")
                    || call.contains("sync(") && call.contains("-wal"))
        };
        assert!(
            since_written.any(synced),
            "{id} was acknowledged before it was synced"
        );
    }
}

/// Starts a relay in which these system calls fail on the database's file.
async fn start_with_failing(setup: &Setup, calls: &str) -> Relay {
    let mut strace = std::process::Command::new("strace");
    strace
        .args(["-D", "-f", "-o", "trace", "-e", &format!("trace={calls}")])
        .args(["-e", &format!("inject={calls}:error=EIO"), "-P"])
        .arg(setup.database())
        .args([env!("CARGO_BIN_EXE_hookhold"), "serve"])
        .current_dir(setup.dir());
    setup.start_as(&mut strace).await
}

/// A quiet relay runs no checkpoint in the background. SQLite's own error is then the first sign of the disk's failure.
#[tokio::test]
#[ignore = "needs strace"]
async fn a_quiet_relay_also_stops_when_its_database_cannot_be_synced() {
    let setup = Setup::without_targets();
    setup.start().await.stop().await;
    let mut relay = start_with_failing(&setup, "pwrite64,fdatasync").await;
    relay.wait_for_exit().await;
    assert!(relay.log().contains("cannot sync"), "{}", relay.log());
}

#[tokio::test]
#[ignore = "needs strace"]
async fn a_failed_sync_of_the_database_stops_the_relay_and_loses_nothing() {
    let mut app = Receiver::stopped();
    let setup = Setup::to(&app);
    setup.start().await.stop().await;
    let last_synced = std::fs::read(setup.database()).unwrap();
    let mut relay = start_with_failing(&setup, "fdatasync").await;
    let acks = Acks::default();
    assert!(
        send_until_stopped(relay.ingest, acks.clone())
            .await
            .is_err()
    );
    relay.wait_for_exit().await;
    assert!(relay.log().contains("cannot sync"), "{}", relay.log());

    std::fs::write(setup.database(), last_synced).unwrap();
    app.listen();
    setup.start().await.drain().await;
    let acks = acks.lock();
    assert!(!acks.is_empty() && acks.is_subset(&app.delivered_ids()));
}

#[tokio::test]
async fn sigterm_during_slow_deliveries_records_them_and_logs_the_backlog() {
    let app = Receiver::start();
    let gate = Arc::new(Semaphore::new(0));
    let reply_gate = gate.clone();
    app.reply(move |_| Reply::from(200).gated_by(&reply_gate));
    let setup = Setup::to(&app);
    let relay = setup.start().await;
    let ids = relay.accept_many(100).await;
    app.wait_for_requests(32).await;

    relay.signal(Signal::TERM);
    until("it waits for what is in flight", async || {
        relay.log().contains("in_flight=32")
    })
    .await;
    gate.add_permits(1000);
    assert!(relay.stop().await.contains("pending=68"));

    setup.start().await.drain().await;
    assert_eq!((app.requests().len(), app.delivered_ids()), (100, ids));
}

#[tokio::test]
async fn sigterm_does_not_wait_for_ever_on_a_target_or_a_sender() {
    let app = Receiver::start();
    let closed_gate = Arc::new(Semaphore::new(0));
    app.reply(move |_| Reply::from(200).gated_by(&closed_gate));
    let relay = Setup::to(&app)
        .with("targets.app.timeout = '1h'")
        .start()
        .await;
    relay.accept_many(1).await;
    app.wait_for_requests(1).await;
    let _silent = tokio::net::TcpStream::connect(relay.ingest).await.unwrap();
    assert!(relay.stop().await.contains("pending=1"));
}

#[tokio::test]
async fn during_the_shutdown_delay_it_is_not_ready_but_still_accepts() {
    let app = Receiver::start();
    let setup = Setup::to(&app).with("ingest.shutdown_delay = '1h'");
    let relay = setup.start().await;
    for listener in [relay.ingest, relay.admin] {
        assert_eq!(get(listener, "/readyz").await.status, 200);
    }
    relay.signal(Signal::TERM);
    for listener in [relay.ingest, relay.admin] {
        until("it is not ready", async || {
            get(listener, "/readyz").await.status == 503
        })
        .await;
        assert_eq!(get(listener, "/healthz").await.status, 200);
    }
    relay.accept_many(1).await;
    // A second signal skips the rest of the delay.
    assert!(relay.stop().await.contains("pending=1"));
    let _relay = setup.start().await;
    app.wait_for_delivered(1).await;
}
