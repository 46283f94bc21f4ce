//! How the relay reaches PostgreSQL: libpq's parameters, TLS, several hosts, and a pooler.

use futures_util::future::join_all;
use rcgen::{BasicConstraints, CertificateParams, IsCa, Issuer, KeyPair};
use serde_json::json;

use super::postgres::{connect, on, startup_error};
use crate::support::pgbouncer::PgBouncer;
use crate::support::postgres::Postgres;
use crate::support::{Receiver, Setup, Store, Webhook, hookhold, run};

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn sslmode_checks_as_much_of_the_certificate_as_it_does_for_libpq() {
    let server = Postgres::start();
    let dir = tempfile::tempdir().unwrap();
    let with = |host: &str, query: &str| {
        on(format!(
            "{}?{query}",
            server.url().replace("127.0.0.1", host)
        ))
    };
    let encrypted = async |setup: Setup| {
        let relay = setup.start().await;
        let ssl = server.sql(
            "SELECT ssl FROM pg_stat_ssl JOIN pg_stat_activity USING (pid)
             WHERE application_name = 'hookhold' ORDER BY backend_start DESC LIMIT 1",
        );
        relay.stop().await;
        ssl == "t"
    };
    assert!(
        startup_error(&with("localhost", "sslmode=require"))
            .await
            .contains("does not support TLS")
    );

    let authority = |name: &str| {
        let mut params = CertificateParams::new(["localhost".to_owned()]).unwrap();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params
            .distinguished_name
            .push(rcgen::DnType::CommonName, name);
        let key = KeyPair::generate().unwrap();
        let file = dir.path().join(name).display().to_string();
        std::fs::write(&file, params.self_signed(&key).unwrap().pem()).unwrap();
        (file, params, key)
    };
    let (root, params, root_key) = authority("root");
    let (other, ..) = authority("other");
    let self_signed = (
        std::fs::read_to_string(&root).unwrap(),
        root_key.serialize_pem(),
    );
    let key = KeyPair::generate().unwrap();
    let issued = CertificateParams::new(["localhost".to_owned()]).unwrap();
    let issued = issued
        .signed_by(&key, &Issuer::new(params, root_key))
        .unwrap();

    for (certificate, key) in [self_signed, (issued.pem(), key.serialize_pem())] {
        server.serve_tls(&certificate, &key);
        let ca_file = format!("store.ca_file = '{root}'");
        assert!(!encrypted(with("localhost", "sslmode=disable")).await);
        for accepted in [
            with("127.0.0.1", ""),
            with("127.0.0.1", "sslmode=require"),
            with(
                "127.0.0.1",
                &format!("sslmode=verify-ca&sslrootcert={root}"),
            ),
            with("localhost", "").with(&ca_file),
        ] {
            assert!(encrypted(accepted).await);
        }
        for refused in [
            with("localhost", "sslmode=verify-full"),
            with("localhost", &format!("sslmode=require&sslrootcert={other}")),
            with("127.0.0.1", "").with(&ca_file),
        ] {
            let printed = startup_error(&refused).await;
            assert!(printed.contains("root certificate in ca_file"), "{printed}");
        }
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL and openssl"]
async fn a_version_1_certificate_encrypts_and_must_be_issued_again_to_be_verified() {
    let server = Postgres::start();
    let dir = tempfile::tempdir().unwrap();
    // OpenSSL makes a version 1 certificate when it is given no extensions. Its later versions must be told to.
    let script = "openssl req -new -newkey rsa:2048 -nodes -subj /CN=localhost -keyout key -out request &&
                  { openssl req -x509 -x509v1 -config /dev/null -in request -key key -out certificate ||
                    openssl x509 -req -in request -signkey key -out certificate; } &&
                  openssl x509 -in certificate -noout -text";
    let mut shell = std::process::Command::new("sh");
    let described = run(shell.args(["-c", script]).current_dir(&dir)).await.ok();
    assert!(described.contains("Version: 1"), "{described}");
    let read = |name| std::fs::read_to_string(dir.path().join(name)).unwrap();
    server.serve_tls(&read("certificate"), &read("key"));

    let root = format!("sslrootcert={}", dir.path().join("certificate").display());
    let verifying = format!("sslmode=verify-ca&{root}");
    for query in ["sslmode=require", "ssl=true", "sslmode=prefer"] {
        let relay = on(format!("{}?{query}", server.url())).start().await;
        relay.accept(&Webhook::unique()).await;
        let plain = "SELECT count(*) FROM pg_stat_ssl JOIN pg_stat_activity USING (pid)
                     WHERE application_name = 'hookhold' AND NOT ssl";
        assert_eq!(server.sql(plain), "0", "{query}");
    }
    for query in [
        "sslmode=verify-full",
        &verifying,
        &format!("sslmode=verify-full&{root}"),
    ] {
        let printed = startup_error(&on(format!("{}?{query}", server.url()))).await;
        assert!(
            printed.contains("Issue it again with a subjectAltName"),
            "{printed}"
        );
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn urls_and_variables_mean_what_they_do_to_psql() {
    let server = Postgres::start();
    // The system completes connections to this listener, but nothing ever answers them.
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let hosts = format!("{},{}", silent.local_addr().unwrap(), server.address());
    for url in [
        format!("{}?gssencmode=disable&client_encoding=UTF8", server.url()),
        format!("{}?target_session_attrs=primary", server.url()),
        format!("postgres://relay@{hosts}/postgres"),
    ] {
        on(url).start().await.accept(&Webhook::unique()).await;
    }

    server.sql("ALTER ROLE relay PASSWORD 'the password'");
    server.sql("COPY (SELECT 'host all all all scram-sha-256') TO PROGRAM 'cat > pg_hba.conf'");
    server.control("restart");
    let setup = on(server.url());
    assert!(startup_error(&setup).await.contains("PGPASSWORD"));
    let mut command = hookhold(setup.dir(), &["serve"]);
    command.env("PGPASSWORD", "the password");
    setup.start_as(&mut command).await.stop().await;
    let output = run(command.env("PGSSLMODE", "verify-full")).await;
    assert!(
        output.code == 1 && output.stderr.contains("does not support TLS"),
        "{output:?}"
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL and PgBouncer"]
async fn replicas_share_a_transaction_pooler_with_another_client_and_leave_nothing_on_it() {
    const POOL_SIZE: usize = 3;
    let server = Postgres::start();
    let pooler = PgBouncer::start(&server, POOL_SIZE).await;
    // This describes everything that a client can leave behind on a server connection.
    let session_state = "
        SELECT concat_ws(' ',
            (SELECT string_agg(name, ',') FROM pg_settings
             WHERE source = 'session' AND name NOT IN ('application_name', 'client_encoding')),
            (SELECT string_agg(name, ',') FROM pg_prepared_statements),
            (SELECT string_agg(name, ',') FROM pg_cursors WHERE name <> ''),
            (SELECT string_agg(channel, ',') FROM pg_listening_channels() channel),
            (SELECT string_agg(locktype, ',') FROM pg_locks WHERE pid = pg_backend_pid() AND locktype = 'advisory'))";
    let assert_clean = async |client: &tokio_postgres::Client| {
        let rows = client.query_typed(session_state, &[]).await.unwrap();
        assert_eq!(rows[0].get::<_, &str>(0), "");
    };

    let app = Receiver::start();
    let setup = Setup::to(&app).with("targets.app.order = 'agent'");
    let setup = setup.on(&Store::Postgres(pooler.url.clone()));
    let replicas = [setup.start().await, setup.start().await];
    let load = join_all(replicas.iter().map(|replica| replica.accept_many(300)));
    let other = connect(&pooler.url).await;
    let share = async {
        while app.delivered().len() < 600 {
            assert_clean(&other).await;
        }
    };
    tokio::time::timeout(crate::support::TEST_TIMEOUT, async {
        tokio::join!(load, share)
    })
    .await
    .unwrap();
    replicas[0].drain().await;
    replicas[1]
        .api_post("replay", json!({ "limit": 10, "all": true }))
        .await;
    replicas[0].drain().await;
    replicas[1].cli(&["backup", "backup.db"]).await.ok();
    assert_eq!(
        (app.requests().len(), app.delivered_ids().len()),
        (610, 600)
    );
    join_all(replicas.map(|replica| replica.stop())).await;

    // Each of these transactions keeps one of the server connections, so together they see all of them.
    let clients = join_all((0..POOL_SIZE).map(|_| connect(&pooler.url))).await;
    for client in &clients {
        client.batch_execute("BEGIN").await.unwrap();
        assert_clean(client).await;
    }
}
