//! HTTPS on the admin listener, and what the commands do to protect a token.

use ::http::Request;

use crate::support::listener::Listener;
use crate::support::*;

const CONFIG: &str =
    "admin = { token = 'token-of-admin', tls = { cert = 'cert.pem', key = 'key.pem' } }";

/// Returns the certificate as PEM.
fn write_certificate(setup: &Setup) -> String {
    let pair = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    std::fs::write(setup.dir().join("cert.pem"), pair.cert.pem()).unwrap();
    std::fs::write(
        setup.dir().join("key.pem"),
        pair.signing_key.serialize_pem(),
    )
    .unwrap();
    pair.cert.pem()
}

#[tokio::test]
async fn commands_trust_the_ca_file_and_a_reload_takes_a_renewed_certificate() {
    let setup = Setup::without_targets().with(CONFIG);
    write_certificate(&setup);
    let relay = setup.start().await;
    let url = format!("https://{}", relay.admin);
    assert!(relay.log().contains(&url));
    let trusting = ["status", "--admin", &url, "--ca-file", "cert.pem"];
    let output = relay.cli(&trusting).await;
    assert_eq!((output.code, &*output.stderr), (0, ""));

    let plain_listener = format!("https://{}", relay.ingest);
    for (args, remedy) in [
        (&trusting[..3], "--ca-file"),
        (&["send", "--to", &url, "--secret", "c2VjcmV0"], "--ca-file"),
        (&["status"], "use https://"),
        (&["status", "--admin", &plain_listener], "Use http://"),
        (
            &["status", "--admin", &url, "--ca-file", "key.pem"],
            "holds no certificate",
        ),
    ] {
        let output = relay.cli(args).await;
        assert!(
            output.code != 0 && output.stderr.matches(remedy).count() == 1,
            "{output:?}"
        );
        assert!(!output.stderr.contains("`ca_file`"), "{output:?}");
    }
    let listen = [&["listen", "--forward", &url], &trusting[1..]].concat();
    let listener = Listener::start(&mut relay.command(&listen)).await;
    relay.accept(&Webhook::unique()).await;
    listener.wait_for_message("the system's trust store").await;
    drop(listener);

    write_certificate(&setup);
    assert_eq!(relay.cli(&trusting).await.code, 1);
    relay.reload(&setup).await;
    relay.cli(&trusting).await.ok();
}

#[tokio::test]
async fn listen_and_send_work_over_https_with_the_ca_file_in_a_variable() {
    let app = Receiver::start();
    let setup = Setup::without_targets().with(CONFIG);
    write_certificate(&setup);
    let relay = setup.start().await;
    let command = |args: &[&str]| {
        let mut command = relay.command(args);
        command.env("HOOKHOLD_ADMIN", format!("https://{}", relay.admin));
        command.env("HOOKHOLD_CA_FILE", "cert.pem");
        command
    };
    let listener = Listener::start(&mut command(&["listen", "--forward", &app.url()])).await;
    let id = relay.accept(&Webhook::unique()).await;
    listener.lines(1).await;
    run(&mut command(&["send", "--event", &id, "--to", &app.url()]))
        .await
        .ok();
    assert_eq!(app.delivered().len(), 2);
}

#[tokio::test]
async fn the_cookie_is_secure_until_a_restart_turns_tls_off() {
    let setup = Setup::without_targets().with(CONFIG);
    let root = write_certificate(&setup);
    let relay = setup.start().await;
    relay.reload(&setup.without("admin.tls")).await;
    assert!(relay.log().contains("admin.tls"));
    let login = Request::post("/login").header("content-type", "application/x-www-form-urlencoded");
    let login = login.body("token=token-of-admin".into()).unwrap();
    let (response, _) = https::send(relay.admin, "127.0.0.1", &root, login)
        .await
        .unwrap();
    assert!(
        response.headers["set-cookie"]
            .to_str()
            .unwrap()
            .ends_with("; Secure")
    );
}

#[tokio::test]
async fn a_command_warns_before_it_sends_a_token_over_plain_http_to_another_machine() {
    let dir = tempfile::tempdir().unwrap();
    for (admin, token, warns) in [
        ("http://relay.invalid:8081", "a-token", true),
        ("192.0.2.1:8081", "a-token", true),
        ("http://localhost.invalid", "a-token", true),
        ("http://relay.invalid:8081", "", false),
        ("https://relay.invalid:8081", "a-token", false),
        ("http://LOCALHOST:8081", "a-token", false),
        ("http://127.0.0.2:8081", "a-token", false),
        ("http://[::1]:8081", "a-token", false),
    ] {
        // The backup's file exists, so the command stops before it looks up or connects to anything.
        let mut command = hookhold(dir.path(), &["backup", ".", "--admin", admin]);
        let output = run(command.env("HOOKHOLD_ADMIN_TOKEN", token)).await;
        assert!(output.stderr.contains("exists already"), "{output:?}");
        assert_eq!(output.stderr.contains("plain HTTP"), warns, "{admin}");
        assert!(!output.stderr.contains("a-token"));
    }
}
