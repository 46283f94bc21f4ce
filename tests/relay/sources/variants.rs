//! The less common ways in which the named senders authenticate: other headers, hashes, URLs and keys.

use base64::prelude::*;
use ring::signature::KeyPair;
use sha2::{Digest, Sha256};

use crate::support::Receiver;
use crate::support::senders::{ED25519, SHARED_SECRET, Sender, Signed, mac, setup_for};

#[tokio::test]
async fn twilios_variants_are_verified_and_the_query_that_it_signed_is_forwarded() {
    let app = Receiver::start();
    let relay = setup_for(&app, &["twilio"]).start().await;
    let twilio = Sender::named("twilio");
    let json_query = format!("bodySHA256={}", hex::encode(Sha256::digest("{}")));
    let cases = [
        (
            "https://hooks.example.com",
            "tenant=a%20b&token=7",
            "b=2&a=1&a=0",
        ),
        ("https://hooks.example.com:443", "tenant=1", "a=1"),
        ("https://hooks.example.com", &json_query, "{}"),
    ];
    for (index, (origin, query, body)) in cases.into_iter().enumerate() {
        let id = format!("e{index}");
        let url = format!("{origin}/webhooks/twilio?{query}");
        let headers = twilio.headers(SHARED_SECRET, &id, 0, &url, body.as_bytes());
        let request = Signed {
            headers,
            ..Signed::new("/webhooks/twilio", &[], body.to_owned())
        }
        .query(query);
        assert_eq!(
            Signed {
                body: "{ }".into(),
                ..request.clone()
            }
            .post(&relay)
            .await
            .status,
            401
        );
        let response = request.accept(&relay).await;
        assert!(
            response.headers["content-type"] == "text/xml"
                && response.text().ends_with("<Response/>")
        );
        let got = app.wait_for_delivered(index + 1).await.remove(index);
        assert!(
            got.uri == format!("/hook?{query}")
                && twilio.would_send(&got, SHARED_SECRET, &id, &url, relay.now()),
            "{got:?}"
        );
    }
    let sha256 = mac(
        ring::hmac::HMAC_SHA256,
        SHARED_SECRET.as_bytes(),
        &[twilio.public_url().as_bytes(), b"a1"],
    );
    let signature = BASE64_STANDARD.encode(sha256);
    Signed::new(
        "/webhooks/twilio",
        &[("x-twilio-signature", &signature)],
        "a=1",
    )
    .accept(&relay)
    .await;
    assert_eq!(
        app.wait_for_delivered(4).await[3].header("x-twilio-signature"),
        Some(&*signature)
    );
}

#[tokio::test]
async fn the_url_can_come_from_the_request_and_be_signed_anew_for_the_target() {
    let app = Receiver::start();
    let setup = setup_for(&app, &["square"]).without("sources.square.public_url");
    let relay = setup
        .with(&format!("targets.app.signed_url = '{}'", app.url()))
        .start()
        .await;
    let square = Sender::named("square");
    assert_eq!(square.event("e1", 0).post(&relay).await.status, 401);
    let hint = relay.api_get("rejections").await["data"][0]["hint"].to_string();
    assert!(hint.contains("public_url"), "{hint}");
    square
        .event("e1", 0)
        .header("x-forwarded-host", "hooks.example.com")
        .accept(&relay)
        .await;
    assert!(square.would_send(
        &app.wait_for_delivered(1).await[0],
        SHARED_SECRET,
        "e1",
        &app.url(),
        relay.now()
    ));
}

#[tokio::test]
async fn a_standard_webhooks_public_key_verifies_both_versions_and_the_signature_is_forwarded() {
    let app = Receiver::start();
    let key = format!("whpk_{}", BASE64_STANDARD.encode(ED25519.public_key()));
    let relay = setup_for(&app, &["standard-webhooks"])
        .with(&format!(
            "sources.standard-webhooks = {{ secrets = ['{key}'], endpoint_id = 'ep_1' }}"
        ))
        .start()
        .await;
    let time = (relay.now() - 100).to_string();
    let request = |id: &str, version: &str, signed: &[u8]| {
        let signature = format!("{version},{}", BASE64_STANDARD.encode(ED25519.sign(signed)));
        let headers = [
            ("webhook-id", id),
            ("webhook-timestamp", &time),
            ("webhook-signature", &signature),
        ];
        Signed::new("/webhooks/standard-webhooks", &headers, "{}")
    };
    let other_endpoint = request("e0", "v2a", &Sha256::digest(format!("ep_2.e0.{time}.{{}}")));
    assert_eq!(other_endpoint.post(&relay).await.status, 401);
    let versions = [
        request("e1", "v1a", format!("e1.{time}.{{}}").as_bytes()),
        request("e2", "v2a", &Sha256::digest(format!("ep_1.e2.{time}.{{}}"))),
    ];
    for (index, sent) in versions.iter().enumerate() {
        sent.accept(&relay).await;
        let got = app.wait_for_delivered(index + 1).await.remove(index);
        assert!(
            sent.headers
                .iter()
                .all(|(name, value)| got.header(name) == Some(value)),
            "{got:?}"
        );
    }
}

#[tokio::test]
async fn shopifys_newer_header_names_and_gitlabs_plain_token_are_accepted() {
    let app = Receiver::start();
    let relay = setup_for(&app, &["shopify", "gitlab"])
        .with("sources.gitlab.secrets = ['plain-token-1']")
        .start()
        .await;
    let mut shopify = Sender::named("shopify").event("e1", 0);
    shopify
        .headers
        .iter_mut()
        .for_each(|(name, _)| *name = name.trim_start_matches("x-"));
    shopify.accept(&relay).await;
    let got = app.wait_for_delivered(1).await.remove(0);
    assert!(
        got.id() == "e1"
            && shopify
                .headers
                .iter()
                .all(|(name, value)| got.header(name) == Some(value)),
        "{got:?}"
    );

    let gitlab = Signed::new(
        "/webhooks/gitlab",
        &[("x-gitlab-event", "Push Hook"), ("idempotency-key", "e2")],
        "{}",
    );
    assert_eq!(
        gitlab
            .clone()
            .header("x-gitlab-token", "plain-token-2")
            .post(&relay)
            .await
            .status,
        401
    );
    gitlab
        .header("x-gitlab-token", "plain-token-1")
        .accept(&relay)
        .await;
    let got = app.wait_for_delivered(2).await.remove(1);
    assert_eq!(
        (
            got.id(),
            got.header("x-gitlab-event"),
            got.header("x-gitlab-token")
        ),
        ("e2", Some("Push Hook"), None)
    );
}

#[tokio::test]
async fn the_signed_url_has_the_query_that_the_app_is_sent() {
    let app = Receiver::start();
    let twilio = Sender::named("twilio");
    let hash = format!("bodySHA256={}", hex::encode(Sha256::digest("{}")));
    let query = format!("a=b&{hash}");
    for (index, (forward_query, expected)) in
        [(true, &query), (false, &hash)].into_iter().enumerate()
    {
        let url = app.url();
        let target = format!(
            "targets.app = {{ url = '{url}?tenant=1', signed_url = '{url}', forward_query = {forward_query} }}"
        );
        let relay = setup_for(&app, &["twilio"]).with(&target).start().await;
        let public_url = format!("{}?{query}", twilio.public_url());
        let headers = twilio.headers(SHARED_SECRET, "e1", 0, &public_url, b"{}");
        Signed {
            headers,
            ..Signed::new("/webhooks/twilio", &[], "{}")
        }
        .query(&query)
        .accept(&relay)
        .await;
        let got = app.wait_for_delivered(index + 1).await.remove(index);
        assert_eq!(got.uri, format!("/hook?tenant=1&{expected}"));
        assert!(
            twilio.would_send(
                &got,
                SHARED_SECRET,
                "e1",
                &format!("{url}?tenant=1&{expected}"),
                0
            ),
            "{got:?}"
        );
    }
}
