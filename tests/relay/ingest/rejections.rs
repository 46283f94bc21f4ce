//! The list of refused requests, and the cause that it gives for each.

use std::collections::HashSet;

use serde_json::json;

use crate::admin::queries::column;
use crate::support::{Receiver, Setup, Webhook, until};

#[tokio::test]
async fn a_rejection_is_explained_to_the_operator_and_not_to_the_sender() {
    const OTHER: &str = "YW5vdGhlciBzb3VyY2UgaGFzIHRoaXMgc2VjcmV0ISE=";
    let setup = Setup::to(&Receiver::stopped()).with(&format!(
        "sources.staging = {{ kind = 'omnara', secrets = ['{OTHER}'] }}\ntargets.app.sources = ['omnara']"
    ));
    let relay = setup.start().await;
    let undecoded = Webhook {
        key: Some(crate::support::SECRET.into()),
        ..Webhook::unique()
    };
    let stale = Webhook {
        timestamp: Some(relay.now() - 4000),
        ..Webhook::unique()
    };
    for (webhook, code, cause) in [
        (
            Webhook::unique().unsigned(),
            "missing_signature",
            "signing is off in Omnara",
        ),
        (
            undecoded,
            "bad_signature",
            "text rather than its decoded bytes",
        ),
        (
            Webhook::unique().secret(OTHER),
            "bad_signature",
            "another source, \"staging\"",
        ),
        (stale, "expired_timestamp", "clock off by 40"),
    ] {
        let response = relay.post(&webhook).await;
        assert_eq!(response.status_and_code(), (401, code.into()));
        assert!(
            !response.json()["error"]["message"]
                .as_str()
                .unwrap()
                .contains(cause)
        );
        let latest = &relay.api_get("rejections").await["data"][0];
        assert_eq!(
            [&latest["code"], &latest["webhook_id"]],
            [code, &webhook.id]
        );
        assert!(latest["hint"].as_str().unwrap().contains(cause), "{latest}");
        assert!(
            relay
                .cli(&["rejections", "--limit", "1"])
                .await
                .ok()
                .contains(cause)
        );
        assert!(relay.cli(&["status"]).await.ok().contains(cause));
    }
    assert_eq!(relay.api_get("events").await["data"], json!([]));
}

#[tokio::test]
async fn diagnosis_of_rejections_is_rate_limited_and_status_still_shows_the_cause() {
    let relay = Setup::to(&Receiver::stopped()).start().await;
    let undecoded = Webhook {
        key: Some(crate::support::SECRET.into()),
        ..crate::store::disk::padded(4 << 20)
    };
    until("diagnosis is rate limited", async || {
        relay.post(&undecoded).await;
        column(&relay.api_get("rejections").await, "hint")[0].starts_with("too many failures")
    })
    .await;
    assert!(
        relay
            .cli(&["status"])
            .await
            .ok()
            .contains("text rather than its decoded bytes")
    );
}

#[tokio::test]
async fn rejections_are_bounded_and_many_of_one_kind_do_not_evict_another() {
    let relay = Setup::to(&Receiver::stopped()).start().await;
    relay.post(&Webhook::unique().unsigned()).await;
    for _ in 0..120 {
        relay.post(&Webhook::unique().to("nowhere")).await;
    }
    let first = relay.api_get("rejections?limit=40").await;
    let rest = relay
        .api_get(&format!(
            "rejections?cursor={}",
            first["next_cursor"].as_str().unwrap()
        ))
        .await;
    let ids: HashSet<_> = [&first, &rest]
        .into_iter()
        .flat_map(|page| column(page, "webhook_id"))
        .collect();
    assert_eq!((ids.len(), rest["next_cursor"].is_null()), (51, true));
    assert_eq!(column(&rest, "code").last().unwrap(), "missing_signature");
}
