//! A SQLite store whose disk is full, or that is locked or failing.

use std::collections::HashSet;
use std::os::unix::fs::PermissionsExt;

use rusqlite::Connection;
use serde_json::json;

use crate::support::http::get;
use crate::support::{Receiver, Relay, Setup, Webhook, until};

/// Text that is stored at nearly its full size, because it is too varied to compress well.
pub fn noise(bytes: usize) -> String {
    let mut random = fastrand::Rng::with_seed(1);
    let mut text = String::with_capacity(bytes);
    while text.len() < bytes {
        text.push(match random.u8(..2) {
            0 if text.len() + 3 <= bytes => random.char('\u{80}'..='\u{d7ff}'),
            _ => random.char(']'..='~'),
        });
    }
    text
}

pub fn padded(bytes: usize) -> Webhook {
    let head = r#"{"event":"agent_input","data":{"text":""#;
    let tail = r#""}}"#;
    Webhook::new([head, &noise(bytes - head.len() - tail.len()), tail].concat())
}

pub fn bytes_on_disk(setup: &Setup, prefix: &str) -> u64 {
    let files = std::fs::read_dir(setup.dir().join("hookhold-data"))
        .unwrap()
        .flatten();
    files
        .filter(|file| file.file_name().to_string_lossy().starts_with(prefix))
        .filter_map(|file| Some(file.metadata().ok()?.len()))
        .sum()
}

/// Posts events until the store is full. Returns the ids that were acknowledged, and the event that was
/// refused.
pub async fn fill(relay: &Relay) -> (HashSet<String>, Webhook) {
    let mut acknowledged = HashSet::new();
    for webhook in std::iter::repeat_with(|| padded(50_000)).take(1000) {
        let response = relay.post(&webhook).await;
        if response.status != 200 {
            assert_eq!(response.status_and_code(), (503, "unavailable".into()));
            assert!(response.headers.contains_key("retry-after"));
            return (acknowledged, webhook);
        }
        acknowledged.insert(webhook.id);
    }
    panic!("the store never became full");
}

pub async fn is_ready(relay: &Relay) -> bool {
    get(relay.ingest, "/readyz").await.status == 200
}

#[tokio::test]
#[ignore = "needs unshare, and leave to mount"]
async fn on_a_full_disk_it_refuses_events_keeps_delivering_and_recovers() {
    let mut app = Receiver::stopped();
    let setup = Setup::to(&app);
    let relay = setup
        .start_with_mounts("mkdir hookhold-data && mount -t tmpfs -o size=24m small hookhold-data")
        .await;
    let mut acknowledged = relay.accept_many(300).await;
    let filler = format!("/proc/{}/cwd/hookhold-data/filler", relay.pid());
    assert_eq!(
        std::fs::write(&filler, vec![1; 24 << 20])
            .unwrap_err()
            .kind(),
        std::io::ErrorKind::StorageFull
    );

    let (more, refused) = fill(&relay).await;
    acknowledged.extend(more);
    assert!(!is_ready(&relay).await);
    app.listen();
    relay.drain().await;
    assert_eq!(app.delivered_ids(), acknowledged);
    assert!(!is_ready(&relay).await && relay.post(&refused).await.status == 503);

    std::fs::remove_file(filler).unwrap();
    until("it is ready", async || is_ready(&relay).await).await;
    relay.accept(&refused).await;
    relay.drain().await;
    assert_eq!(app.requests().len(), acknowledged.len() + 1);
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn while_every_write_fails_it_refuses_events_keeps_delivering_and_recovers() {
    use rustix::process::{Resource, Rlimit, prlimit};
    let mut app = Receiver::stopped();
    let relay = Setup::to(&app).start().await;
    let acknowledged = relay.accept_many(500).await;
    let limit_files = |current| {
        prlimit(
            Some(relay.pid()),
            Resource::Fsize,
            Rlimit {
                current,
                maximum: None,
            },
        )
        .unwrap()
    };

    limit_files(Some(1));
    let (none, refused) = fill(&relay).await;
    assert!(none.is_empty() && !is_ready(&relay).await);
    app.listen();
    app.wait_for_delivered(500).await;

    limit_files(None);
    until("it is ready", async || is_ready(&relay).await).await;
    relay.drain().await;
    assert_eq!(
        (app.requests().len(), app.delivered_ids()),
        (500, acknowledged)
    );
    relay.accept(&refused).await;
}

#[tokio::test]
async fn under_another_programs_write_lock_nothing_is_acknowledged_and_a_resent_copy_is_delivered()
{
    let app = Receiver::start();
    let setup = Setup::to(&app);
    let relay = setup.start().await;
    let known = Webhook::unique();
    let new = Webhook::unique();
    relay.accept(&known).await;
    let other = Connection::open(setup.database()).unwrap();
    other.execute_batch("BEGIN IMMEDIATE").unwrap();
    let (new_response, known_response) = tokio::join!(relay.post(&new), relay.post(&known));
    assert_eq!((new_response.status, known_response.status), (503, 503));
    assert!(!is_ready(&relay).await);

    other.execute_batch("ROLLBACK").unwrap();
    until("it is ready", async || is_ready(&relay).await).await;
    assert_eq!(relay.post(&new).await.status, 200);
    relay.drain().await;
    assert_eq!(
        (app.requests().len(), app.delivered_ids()),
        (2, [known.id, new.id].into())
    );
}

#[tokio::test]
async fn a_write_that_fails_halfway_leaves_no_key_and_affects_no_other_event() {
    let app = Receiver::start();
    let setup = Setup::to(&app);
    let relay = setup.start().await;
    let other = Connection::open(setup.database()).unwrap();
    other.execute_batch("CREATE TRIGGER fault BEFORE INSERT ON queue WHEN new.size = 777 BEGIN SELECT RAISE(ABORT, 'fault'); END").unwrap();
    let failing = padded(777);
    let failures =
        futures_util::future::join_all((0..20).map(async |_| relay.post(&failing).await.status));
    let (failures, mut ids) = tokio::join!(failures, relay.accept_many(200));
    assert_eq!(failures, [503; 20]);

    other.execute_batch("DROP TRIGGER fault").unwrap();
    relay.accept(&failing).await;
    ids.insert(failing.id);
    relay.drain().await;
    assert_eq!(app.delivered_ids(), ids);
}

#[tokio::test]
async fn the_wal_is_bounded_and_shrinks_again_after_another_programs_long_read() {
    let setup = Setup::without_targets();
    let relay = setup.start().await;
    let burst = || (0..200).map(|_| padded(100_000)).collect::<Vec<_>>();
    relay.accept_all(&burst()).await;
    assert!(bytes_on_disk(&setup, "hookhold.db-wal") < 12 << 20);

    let other = Connection::open(setup.database()).unwrap();
    other.execute_batch("BEGIN").unwrap();
    other
        .query_row("SELECT count(*) FROM events", [], |_| Ok(()))
        .unwrap();
    relay.accept_all(&burst()).await;
    relay.accept_all(&burst()).await;
    assert!(bytes_on_disk(&setup, "hookhold.db-wal") > 20_000_000);
    other.execute_batch("COMMIT").unwrap();
    until("the WAL has shrunk", async || {
        bytes_on_disk(&setup, "hookhold.db-wal") < 1 << 20
    })
    .await;
}

#[tokio::test]
async fn once_its_database_is_deleted_or_replaced_it_acknowledges_nothing() {
    for (name, replaced) in [
        ("hookhold.db", false),
        ("hookhold.db", true),
        ("hookhold.db-wal", false),
    ] {
        let setup = Setup::without_targets();
        let relay = setup.start().await;
        let file = setup.database().with_file_name(name);
        relay.accept_many(1).await;
        relay.cli(&["backup", "copy.db"]).await.ok();
        std::fs::remove_file(&file).unwrap();
        if replaced {
            std::fs::rename(setup.dir().join("copy.db"), &file).unwrap();
        } else if name == "hookhold.db" {
            assert_eq!(relay.cli(&["backup", "empty.db"]).await.code, 1);
        }
        assert_eq!(relay.post(&Webhook::unique()).await.status, 503, "{name}");
        assert!(!is_ready(&relay).await, "{name}");
        until("the cause is logged", async || {
            relay.log().contains("deleted, moved or replaced")
        })
        .await;
    }
}

#[tokio::test]
async fn while_one_table_fails_it_stays_unready_though_the_rest_can_be_written() {
    let setup = Setup::without_targets();
    let relay = setup.start().await;
    let other = Connection::open(setup.database()).unwrap();
    let fault =
        "CREATE TRIGGER fault BEFORE INSERT ON contents BEGIN SELECT RAISE(ABORT, 'fault'); END";
    other.execute_batch(fault).unwrap();
    assert_eq!(relay.post(&Webhook::unique()).await.status, 503);
    let version = || {
        other
            .query_row("PRAGMA data_version", [], |row| row.get::<_, i64>(0))
            .unwrap()
    };
    for _ in 0..4 {
        let before = version();
        until("it has probed again", async || version() != before).await;
    }
    assert!(!is_ready(&relay).await && !relay.log().contains("storing events again"));

    other.execute_batch("DROP TRIGGER fault").unwrap();
    until("it is ready", async || is_ready(&relay).await).await;
    assert_eq!(relay.api_get("events").await["data"], json!([]));
}

#[tokio::test]
async fn a_directory_that_cannot_be_used_is_refused_with_the_reason_and_left_as_it_was() {
    let setup = Setup::without_targets();
    let refusal = async || {
        let output = setup.run(&["serve"]).await;
        assert_eq!(output.code, 1);
        output.stderr
    };
    let first = setup.start().await;
    assert!(
        refusal()
            .await
            .contains("another hookhold is already running")
    );
    first.accept_many(1).await;
    first.stop().await;

    Connection::open(setup.database())
        .unwrap()
        .execute_batch("PRAGMA user_version = 99")
        .unwrap();
    assert!(refusal().await.contains("newer version of hookhold"));

    std::fs::write(setup.database(), [7; 5000]).unwrap();
    assert!(refusal().await.contains("restore a backup"));
    assert_eq!(std::fs::read(setup.database()).unwrap(), [7; 5000]);
}

#[tokio::test]
async fn data_files_are_private_to_their_owner() {
    let setup = Setup::without_targets();
    let relay = setup.start().await;
    relay.accept_many(1).await;
    let dir = setup.dir().join("hookhold-data");
    let paths: Vec<_> = std::fs::read_dir(&dir)
        .unwrap()
        .map(|file| file.unwrap().path())
        .chain([dir])
        .collect();
    assert!(paths.len() > 3);
    for path in paths {
        assert_eq!(
            path.metadata().unwrap().permissions().mode() & 0o077,
            0,
            "{path:?}"
        );
    }
}
