//! Requests that are too large, too slow or too many.

use std::net::SocketAddr;

use futures_util::future::join_all;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::store::disk::padded;
use crate::support::http::Connection;
use crate::support::{Receiver, Relay, Setup, TEST_TIMEOUT, Webhook, now, until};

fn head(webhook: &Webhook, framing: &str) -> String {
    let headers = webhook
        .request(now())
        .headers()
        .iter()
        .map(|(name, value)| format!("{name}: {}\r\n", value.to_str().unwrap()))
        .collect::<String>();
    format!(
        "POST /webhooks/omnara HTTP/1.1\r\nhost: relay\r\nconnection: close\r\n{headers}{framing}\r\n\r\n"
    )
}

/// Writes everything before it reads anything, as simple senders do.
async fn exchange(relay: SocketAddr, request: &[u8]) -> String {
    let mut stream = TcpStream::connect(relay).await.unwrap();
    let mut answer = String::new();
    stream.write_all(request).await.unwrap();
    tokio::time::timeout(TEST_TIMEOUT, stream.read_to_string(&mut answer))
        .await
        .unwrap()
        .unwrap();
    answer
}

#[tokio::test]
async fn a_body_at_the_limit_is_stored_and_one_byte_more_is_a_readable_413() {
    const LIMIT: usize = 6 << 20;
    let app = Receiver::start();
    let relay = Setup::to(&app)
        .with("ingest.max_body = '6MiB'")
        .start()
        .await;
    for (bytes, expected) in [
        (LIMIT, "\"duplicate\":false"),
        (LIMIT + 1, "payload_too_large"),
        (LIMIT * 3, "payload_too_large"),
    ] {
        let sized = padded(bytes);
        let chunked = padded(bytes);
        let sized = [
            head(&sized, &format!("content-length: {bytes}")).as_bytes(),
            &sized.body,
        ]
        .concat();
        let chunked = [
            (head(&chunked, "transfer-encoding: chunked") + &format!("{bytes:x}\r\n")).as_bytes(),
            &chunked.body,
            b"\r\n0\r\n\r\n",
        ]
        .concat();
        for request in [sized, chunked] {
            let answer = exchange(relay.ingest, &request).await;
            assert!(answer.contains(expected), "{bytes}: {answer}");
        }
    }
    relay.drain().await;
    assert_eq!(
        app.delivered()
            .iter()
            .map(|got| got.body.len())
            .collect::<Vec<_>>(),
        [LIMIT; 2]
    );
}

#[tokio::test]
async fn headers_past_the_limit_get_a_431_and_large_ones_below_it_pass() {
    let relay = Setup::without_targets().start().await;
    for (bytes, status) in [(24 << 10, 200), (200 << 10, 431)] {
        let webhook = Webhook::unique();
        let head = head(
            &webhook,
            &format!(
                "x-padding: {}\r\ncontent-length: {}",
                "x".repeat(bytes),
                webhook.body.len()
            ),
        );
        let answer = exchange(relay.ingest, &[head.as_bytes(), &webhook.body].concat()).await;
        assert!(
            answer.starts_with(&format!("HTTP/1.1 {status}")),
            "{answer}"
        );
    }
}

#[tokio::test]
async fn a_stalled_body_gets_a_408_and_a_stalled_head_is_disconnected() {
    let relay = Setup::without_targets().start().await;
    let stalled_body = head(&Webhook::unique(), "content-length: 100") + "{";
    let stalls = [
        &stalled_body,
        "POST /webhooks/omnara HTTP/1.1\r\nhost: re",
        "",
    ];
    let answers = join_all(stalls.map(|stall| exchange(relay.ingest, stall.as_bytes()))).await;
    assert!(
        answers[0].starts_with("HTTP/1.1 408") && answers[0].contains("request_timeout"),
        "{answers:?}"
    );
    assert_eq!(answers[1..], ["", ""]);
}

/// Ingest may use half of the file descriptors.
async fn start_with_100_connections() -> Relay {
    let setup = Setup::without_targets();
    setup.write();
    let mut limited = std::process::Command::new("sh");
    limited
        .args([
            "-c",
            "ulimit -n 200 && exec \"$0\" serve",
            env!("CARGO_BIN_EXE_hookhold"),
        ])
        .current_dir(setup.dir());
    setup.start_as(&mut limited).await
}

#[tokio::test]
async fn idle_senders_at_the_limit_do_not_make_new_connections_evict_each_other() {
    let relay = start_with_100_connections().await;
    let mut idle = Vec::new();
    for _ in 0..100 {
        let mut connection = Connection::open(relay.ingest).await.unwrap();
        connection
            .send(Webhook::unique().request(now()))
            .await
            .unwrap();
        idle.push(connection);
    }
    // All of them connect before any sends, as senders across a network do.
    let arriving = join_all((0..40).map(|_| Connection::open(relay.ingest))).await;
    until("all are accepted", async || {
        relay.metric("hookhold_connections_evicted_total").await == Some(40.0)
    })
    .await;
    for connection in arriving {
        let response = connection
            .unwrap()
            .send(Webhook::unique().request(now()))
            .await;
        assert_eq!(response.unwrap().status, 200);
    }
    assert!(
        idle[0]
            .send(Webhook::unique().request(now()))
            .await
            .is_err()
    );
    assert!(
        idle[99]
            .send(Webhook::unique().request(now()))
            .await
            .is_ok()
    );
}

#[tokio::test]
async fn idle_connections_past_the_limit_are_evicted_for_a_real_sender() {
    let relay = start_with_100_connections().await;
    let mut authenticated = Connection::open(relay.ingest).await.unwrap();
    assert_eq!(
        authenticated
            .send(Webhook::unique().request(now()))
            .await
            .unwrap()
            .status,
        200
    );

    let _idle = join_all((0..300).map(|_| TcpStream::connect(relay.ingest))).await;
    relay.accept_many(1).await;
    assert!(relay.metric("hookhold_connections_evicted_total").await > Some(0.0));
    assert_eq!(
        authenticated
            .send(Webhook::unique().request(now()))
            .await
            .unwrap()
            .status,
        200
    );
}

#[tokio::test]
async fn unauthenticated_peers_that_leave_responses_unread_are_disconnected() {
    let relay = Setup::without_targets().start().await;
    let mut unread = Vec::new();
    let mut connections = Vec::new();
    for window in [0, 1].repeat(10) {
        let stream = TcpStream::connect(relay.ingest).await.unwrap();
        stream.set_nodelay(true).unwrap();
        let mut builder = hyper::client::conn::http2::Builder::new(TokioExecutor::new());
        let handshake = builder
            .initial_stream_window_size(window)
            .handshake(TokioIo::new(stream));
        let (mut sender, driver) = handshake.await.unwrap();
        tokio::spawn(driver);
        for _ in 0..200 {
            let request = http::Request::post(format!("http://{}/webhooks/omnara", relay.ingest));
            let Ok(answer) = sender
                .send_request(request.body(String::new()).unwrap())
                .await
            else {
                break;
            };
            unread.push(answer);
        }
        connections.push(sender);
    }
    let open = connections
        .iter()
        .filter(|sender| !sender.is_closed())
        .count();
    assert!(
        (10..=12).contains(&open),
        "{open} connections hold {} answers",
        unread.len()
    );
    relay.accept_many(1).await;
}

#[cfg(target_os = "linux")]
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_flood_uses_bounded_memory_log_and_disk_and_does_not_block_acks() {
    let setup = Setup::without_targets().with("ingest.keep_rejected = '100KB'");
    let relay = setup.start().await;
    let written = || {
        ["", "-wal"].map(|suffix| {
            std::fs::metadata(format!("{}{suffix}", setup.database().display()))
                .unwrap()
                .len()
        })
    };
    until("the store is at rest", async || written()[1] == 0).await;
    let before = written();
    let lines_before = relay.log().lines().count();

    // 600 MiB of bodies that look signed and never end, and a thousand requests that are plainly wrong.
    let forged = head(&Webhook::unique(), "content-length: 6000000");
    let most_of_a_body = vec![b' '; 5 << 20];
    let stalled = join_all((0..120).map(async |_| {
        let mut stream = TcpStream::connect(relay.ingest).await.unwrap();
        stream.write_all(forged.as_bytes()).await.unwrap();
        let _ = stream.write_all(&most_of_a_body).await;
        stream
    }))
    .await;
    for _ in 0..25 {
        let wrong = (0..40).map(|n| {
            if n % 2 == 0 {
                Webhook::unique().unsigned()
            } else {
                Webhook::unique().secret("d3Jvbmc=")
            }
        });
        assert_eq!(
            join_all(wrong.map(async |webhook| relay.post(&webhook).await.status)).await,
            [401; 40]
        );
    }
    until("the store is at rest", async || written()[1] == 0).await;
    assert!(written()[0] < before[0] + 150_000, "{:?}", written());
    assert!(
        relay.log().lines().count() < lines_before + 12,
        "{}",
        relay.log()
    );

    relay.accept_many(50).await;
    relay.accept(&padded(4 << 20)).await;
    let peak_kib = peak_kib(&relay);
    assert!(peak_kib < 300 << 10, "{peak_kib} KiB");
    drop(stalled);
}

#[cfg(target_os = "linux")]
fn peak_kib(relay: &Relay) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", relay.pid())).unwrap();
    status
        .split("VmHWM:")
        .nth(1)
        .unwrap()
        .split_whitespace()
        .next()
        .unwrap()
        .parse()
        .unwrap()
}

#[cfg(target_os = "linux")]
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn thousands_of_stalled_bodies_take_less_than_twice_the_budget() {
    use rustix::process::{Resource, getrlimit, setrlimit};
    let mut descriptors = getrlimit(Resource::Nofile);
    descriptors.current = descriptors.maximum;
    setrlimit(Resource::Nofile, descriptors).unwrap();

    let relay = Setup::without_targets().start().await;
    relay.accept_many(1).await;
    let before = peak_kib(&relay);
    let request = head(&Webhook::unique(), "content-length: 1000000") + &" ".repeat(70_000);
    let mut stalled = Vec::new();
    for _ in 0..3000 {
        let mut stream = TcpStream::connect(relay.ingest).await.unwrap();
        let _ = stream.write_all(request.as_bytes()).await;
        stalled.push(stream);
    }
    relay.accept_many(50).await;
    let growth_mib = (peak_kib(&relay) - before) >> 10;
    assert!(growth_mib < 192, "{growth_mib} MiB");
}
