//! What the packages and the systemd unit rely on. `packaging/verify` runs the packages themselves.

use std::os::unix::net::UnixDatagram;

use crate::support::*;

#[tokio::test]
async fn systemd_is_told_of_a_start_only_once_the_relay_listens() {
    let (_port, address) = port::reserve_port();
    let setup = Setup::to(&Receiver::start()).with(&format!("ingest.listen = '{address}'"));
    setup.write();
    let path = setup.dir().join("notify");
    let systemd = UnixDatagram::bind(&path).unwrap();
    systemd.set_nonblocking(true).unwrap();
    let mut serve = hookhold(setup.dir(), &["serve"]);
    serve.env("NOTIFY_SOCKET", &path);
    let mut message = [0; 64];

    let taken = tokio::net::TcpListener::bind(address).await.unwrap();
    assert_eq!(run(&mut serve).await.code, 1);
    assert!(systemd.recv(&mut message).is_err());
    drop(taken);

    let _relay = Process::spawn(&mut serve, setup.dir().join("log"));
    let length = eventually("systemd is told", async || systemd.recv(&mut message).ok()).await;
    assert_eq!(&message[..length], b"READY=1\n");
    assert_eq!(http::get(address, "/readyz").await.status, 200);
}

#[tokio::test]
async fn each_command_has_a_man_page() {
    let dir = tempfile::tempdir().unwrap();
    run(&mut hookhold(dir.path(), &["man-pages", "man1"]))
        .await
        .ok();
    let page = |name| std::fs::read_to_string(dir.path().join("man1").join(name)).unwrap();
    assert!(page("hookhold.1").contains(r"hookhold\-serve(1)"));
    assert!(page("hookhold-serve.1").contains(r"\-\-forward"));

    let refused = run(&mut hookhold(dir.path(), &["man-pages", "man1/hookhold.1"])).await;
    assert!(
        refused.code == 1 && refused.stderr.contains("cannot write to"),
        "{refused:?}"
    );
}
