//! Automatic certificates, from a Pebble on loopback. No test here contacts any other authority.

use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use hookhold::Clock;
use serde_json::Value;

use crate::support::pebble::Pebble;
use crate::support::*;

const EXPIRY: &str = "hookhold_certificate_expiry_timestamp_seconds";
const FAILING: &str = "hookhold_certificate_failing";

/// Posts an event over HTTPS. Returns the relay's certificate, or `None` if it is not valid for the name.
async fn post(relay: &Relay, name: &str, root: &str) -> Option<Vec<u8>> {
    let request = Webhook::unique().request(relay.now());
    let (response, certificate) = https::send(relay.ingest, name, root, request).await.ok()?;
    assert_eq!(response.status, 200, "{response:?}");
    Some(certificate)
}

async fn wait_for_certificate(relay: &Relay, name: &str, root: &str) -> Vec<u8> {
    eventually("the relay has a certificate", async || {
        post(relay, name, root).await
    })
    .await
}

async fn wait_for_error(relay: &Relay) -> String {
    eventually("the status has an error", async || {
        Some(
            relay.api_get("status").await["certificate"]["error"]
                .as_str()?
                .into(),
        )
    })
    .await
}

fn cached_files(setup: &Setup) -> Vec<std::path::PathBuf> {
    let entries = std::fs::read_dir(setup.dir().join("hookhold-data/acme")).unwrap();
    entries.map(|entry| entry.unwrap().path()).collect()
}

#[tokio::test]
#[ignore = "needs Pebble"]
async fn a_certificate_is_issued_cached_privately_and_ordered_again_for_a_new_domain() {
    let mut pebble = Pebble::start().await;
    let root = pebble.root().await;
    let setup = Setup::without_targets().with(&pebble.config());
    let relay = setup.start().await;
    let first = wait_for_certificate(&relay, "hooks.test", &root).await;
    assert_eq!(post(&relay, "other.test", &root).await, None);
    assert!(relay.metric(EXPIRY).await.unwrap() > relay.now() as f64);
    assert!(
        relay
            .cli(&["status"])
            .await
            .ok()
            .contains("Certificate: hooks.test, valid until 2")
    );
    assert!(
        relay
            .call("GET", "/", None)
            .await
            .text()
            .contains("hooks.test")
    );

    let setup = setup.with("ingest.acme.domains = ['hooks.test', ' Other.TEST. ']");
    relay.reload(&setup).await;
    let second = wait_for_certificate(&relay, "other.test", &root).await;
    assert_ne!(first, second);
    assert!(!relay.stop().await.contains("PRIVATE KEY"));
    for file in cached_files(&setup) {
        assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }

    pebble.stop();
    let relay = setup.start().await;
    assert_eq!(post(&relay, "hooks.test", &root).await, Some(second));
    assert_eq!(relay.metric(FAILING).await, Some(0.0));
    relay.stop().await;

    for file in cached_files(&setup) {
        std::fs::write(file, "damaged").unwrap();
    }
    pebble.resume().await;
    wait_for_certificate(&setup.start().await, "hooks.test", &pebble.root().await).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Pebble"]
async fn a_failed_renewal_shows_long_before_expiry_and_is_retried_without_a_restart() {
    let mut pebble = Pebble::start().await;
    let root = pebble.root().await;
    let clock = Clock::default();
    let relay = Setup::without_targets()
        .with(&pebble.config())
        .start_on(&clock)
        .await;
    let first = wait_for_certificate(&relay, "hooks.test", &root).await;
    let lifetime =
        Duration::from_secs_f64(relay.metric(EXPIRY).await.unwrap() - relay.now() as f64);

    pebble.stop();
    clock.advance(lifetime.mul_f64(0.7));
    let error = eventually("the renewal fails", async || {
        clock.advance(Duration::from_hours(1));
        let status = relay.api_get("status").await;
        Some(status["certificate"]["error"].as_str()?.to_owned())
    })
    .await;
    assert!(error.contains("cannot reach"), "{error}");
    let status = relay.cli(&["status"]).await.ok();
    assert!(
        status.contains("! The certificate for hooks.test expires in"),
        "{status}"
    );
    assert_eq!(relay.metric(FAILING).await, Some(1.0));
    assert_eq!(post(&relay, "hooks.test", &root).await, Some(first));

    pebble.resume().await;
    let new_root = pebble.root().await;
    eventually("the certificate is renewed", async || {
        clock.advance(Duration::from_hours(1));
        post(&relay, "hooks.test", &new_root).await
    })
    .await;
    relay.wait_for("/certificate/error", Value::Null).await;
}

#[tokio::test]
#[ignore = "needs Pebble"]
async fn each_reason_for_having_no_certificate_is_in_the_status_with_its_remedy() {
    let pebble = Pebble::start().await;
    let good = || Setup::without_targets().with(&pebble.config());
    let unwritable = good();
    std::fs::create_dir(unwritable.dir().join("hookhold-data")).unwrap();
    std::fs::write(unwritable.dir().join("hookhold-data/acme"), "").unwrap();
    for (setup, remedy) in [
        (good().with("ingest.listen = '127.0.0.1:0'"), "port 443"),
        (good().without("ingest.acme.ca_file"), "`ca_file`"),
        (
            good().with(&pebble.config().replace("/dir'", "/other'")),
            "check `directory`",
        ),
        (unwritable, "cannot write"),
    ] {
        let relay = setup.start().await;
        let error = wait_for_error(&relay).await;
        assert!(error.contains(remedy), "{error}");
        let status = relay.cli(&["status"]).await.ok();
        assert!(status.contains("no certificate for hooks.test"), "{status}");
    }
}

#[tokio::test]
#[ignore = "needs Pebble and nginx"]
async fn a_certificate_is_renewed_early_when_the_authority_asks() {
    let pebble = Pebble::start().await;
    let root = pebble.root().await;
    let (authority, config) = pebble.wanting_renewals().await;
    let setup = Setup::without_targets().with(&config);
    let relay = setup.start().await;
    let first = wait_for_certificate(&relay, "hooks.test", &root).await;
    relay.reload(&setup).await;
    until("it is renewed", async || {
        post(&relay, "hooks.test", &root).await.unwrap() != first
    })
    .await;
    let asked = std::fs::read_to_string(authority.dir().join("asked.log")).unwrap();
    assert_eq!(asked.matches("GET /renewal-info/").count(), 1, "{asked}");
}

#[tokio::test]
async fn a_mistake_in_the_settings_is_refused_with_its_remedy() {
    let acme = "ingest.acme = { domains = ['hooks.test'], directory = 'https://127.0.0.1:1/' }";
    let setup = Setup::without_targets().with(acme);
    let checked = setup.run(&["check"]).await;
    assert!(
        checked.code == 0 && checked.stderr.contains("port 443"),
        "{checked:?}"
    );
    for (mistake, remedy) in [
        (
            "store.url = 'postgres://relay@127.0.0.1:1/relay'",
            "load balancer",
        ),
        ("ingest.tls = { cert = 'a', key = 'b' }", "keep one"),
        ("ingest.acme.domains = []", "add one"),
        ("ingest.acme.domains = 'hooks.test'", "square brackets"),
        ("ingest.acme.domains = ['*.hooks.test']", "wildcard"),
        ("ingest.acme.domains = ['https://hooks.test']", "no scheme"),
        ("ingest.acme.domains = ['hooks.test:443']", "no scheme"),
        ("ingest.acme.domains = ['127.0.0.1']", "not a domain"),
        ("ingest.acme.domains = ['']", "not a domain"),
        ("ingest.acme.contact = 'ops'", "email address"),
        ("ingest.acme.directory = 'http://127.0.0.1:1/'", "https://"),
    ] {
        let output = setup.clone().with(mistake).run(&["check"]).await;
        assert!(
            output.code == 2 && output.stderr.contains(remedy),
            "{output:?}"
        );
    }
}
