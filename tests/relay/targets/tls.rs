//! HTTPS, in and out.

use std::sync::Arc;

use http_body_util::Full;
use hyper_util::rt::{TokioExecutor, TokioIo};
use rcgen::{CertifiedKey, KeyPair};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use crate::support::{Receiver, Relay, Setup, Webhook, hookhold, now};

#[allow(deprecated, reason = "it is the provider that the relay is built with")]
fn ring() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// Also written beside the config, as `<name>.pem` and `<name>.key`.
fn certificate(setup: &Setup, name: &str) -> CertifiedKey<KeyPair> {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    std::fs::write(setup.dir().join(format!("{name}.pem")), made.cert.pem()).unwrap();
    std::fs::write(
        setup.dir().join(format!("{name}.key")),
        made.signing_key.serialize_pem(),
    )
    .unwrap();
    made
}

#[tokio::test]
async fn an_https_target_is_trusted_by_the_systems_roots_or_a_ca_file_and_not_otherwise() {
    let mut app = Receiver::stopped();
    let setup =
        Setup::without_targets().with(&format!("targets.app.url = 'https://{}/'", app.address));
    let made = certificate(&setup, "app");
    let key = PrivatePkcs8KeyDer::from(made.signing_key.serialize_der()).into();
    app.tls = Some(
        Arc::new(
            ServerConfig::builder_with_provider(ring())
                .with_safe_default_protocol_versions()
                .unwrap()
                .with_no_client_auth()
                .with_single_cert(vec![made.cert.der().clone()], key)
                .unwrap(),
        )
        .into(),
    );
    app.listen();

    let relay = setup.start().await;
    relay.accept_many(1).await;
    let status = relay.wait_for("/targets/app/state", "holding").await;
    assert!(
        status["targets"]["app"]["last_error"]
            .as_str()
            .unwrap()
            .contains("certificate"),
        "{status}"
    );
    relay
        .reload(&setup.clone().with("targets.app.ca_file = 'app.pem'"))
        .await;
    assert_eq!(
        app.wait_for_delivered(1).await[0].header("hookhold-attempt"),
        Some("1")
    );
    relay.stop().await;

    setup.write();
    let relay = setup
        .start_as(hookhold(setup.dir(), &["serve"]).env("SSL_CERT_FILE", "app.pem"))
        .await;
    relay.accept_many(1).await;
    app.wait_for_delivered(2).await;
}

/// The status of a post over HTTP/2, if the relay's certificate is this one.
async fn post_trusting(relay: &Relay, trusted: &CertifiedKey<KeyPair>) -> Option<u16> {
    let mut roots = RootCertStore::empty();
    roots.add(trusted.cert.der().clone()).unwrap();
    let mut config = ClientConfig::builder_with_provider(ring())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    let stream = TcpStream::connect(relay.ingest).await.unwrap();
    let stream = TlsConnector::from(Arc::new(config))
        .connect(relay.ingest.ip().into(), stream)
        .await
        .ok()?;
    assert_eq!(stream.get_ref().1.alpn_protocol(), Some(&b"h2"[..]));
    let (mut sender, driver) =
        hyper::client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(stream))
            .await
            .unwrap();
    tokio::spawn(driver);
    let mut request = Webhook::unique().request(now()).map(Full::new);
    *request.uri_mut() = "https://127.0.0.1/webhooks/omnara".parse().unwrap();
    Some(
        sender
            .send_request(request)
            .await
            .unwrap()
            .status()
            .as_u16(),
    )
}

#[tokio::test]
async fn ingest_serves_https_with_either_http_and_takes_a_renewed_certificate_on_sighup() {
    let setup =
        Setup::without_targets().with("ingest.tls = { cert = 'relay.pem', key = 'relay.key' }");
    let first = certificate(&setup, "relay");
    let relay = setup.start().await;
    assert_eq!(post_trusting(&relay, &first).await, Some(200));

    let renewed = certificate(&setup, "relay");
    relay.reload(&setup).await;
    assert_eq!(
        (
            post_trusting(&relay, &first).await,
            post_trusting(&relay, &renewed).await
        ),
        (None, Some(200))
    );
    let url = format!("https://{}/webhooks/omnara", relay.ingest);
    setup
        .run(&["send", "--to", &url, "--ca-file", "relay.pem"])
        .await
        .ok();
    let untrusting = setup.run(&["send", "--to", &url]).await;
    assert!(
        untrusting.code == 1 && untrusting.stderr.contains("its root in --ca-file"),
        "{untrusting:?}"
    );

    certificate(&setup, "other");
    let mismatched = setup
        .with("ingest.tls.key = 'other.key'")
        .run(&["check"])
        .await;
    assert!(
        mismatched.code == 2
            && mismatched
                .stderr
                .contains("other.key is not a usable key for relay.pem"),
        "{mismatched:?}"
    );
}
