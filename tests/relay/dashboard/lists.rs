//! The lists of events, gaps and agents, and the search box.

use std::time::Duration;

use hookhold::Clock;
use serde_json::json;

use crate::support::pages::*;
use crate::support::*;

on_both_stores!(
    events_are_counted_and_paged_in_both_directions,
    a_type_or_an_agent_is_offered_and_may_be_typed_in_part,
    lost_gaps_are_dismissed_and_an_emptied_page_does_not_deny_the_rest,
);

fn row_ids(html: &str) -> Vec<&str> {
    html.split("<tr id=\"")
        .skip(1)
        .map(|row| row.split_once('"').unwrap().0)
        .collect()
}

async fn events_are_counted_and_paged_in_both_directions(store: Store) {
    let relay = Setup::without_targets().on(&store).start().await;
    relay.accept_many(160).await;
    relay
        .accept(&Webhook::new(tool_call_update("tcl_1", "ready")))
        .await;
    assert_text_in_order(&page(&relay, "/events").await, &["161 events"]);

    let filtered = "/events?state=&target=&source=omnara&type=model_output&agent=&since=1h&until=";
    let mut pages = vec![patient_page(&relay, filtered).await];
    while let Some(older) = attribute(pages.last().unwrap(), "Older", "href") {
        pages.push(patient_page(&relay, &older).await);
    }
    assert_eq!(
        pages
            .iter()
            .map(|html| row_ids(html).len())
            .collect::<Vec<_>>(),
        [50, 50, 50, 10]
    );
    assert!(!pages[0].contains("Newer"));
    for [newer, older] in pages.array_windows() {
        assert_text_in_order(older, &["160 events"]);
        let back = patient_page(&relay, &attribute(older, "Newer", "href").unwrap()).await;
        assert_eq!(row_ids(&back), row_ids(newer));
    }
    assert_text_in_order(
        &page(&relay, "/events?state=dead").await,
        &["Nothing matches"],
    );
    assert_text_in_order(
        &page(&relay, "/events?cursor=1").await,
        &["161 events", "This page is empty"],
    );
}

#[tokio::test]
async fn a_filtered_row_describes_the_delivery_that_matched() {
    let [app, other] = [(); 2].map(|()| Receiver::start());
    other.reply_with(422);
    let config = format!(
        "targets.other = {{ url = '{}', retry.give_up_on = [422] }}",
        other.url()
    );
    let relay = Setup::to(&app).with(&config).start().await;
    let webhook = event("", json!({}));
    relay.accept(&webhook).await;
    relay.drain().await;

    for filter in ["target=app", "state=delivered"] {
        let html = page(&relay, &format!("/events?{filter}")).await;
        let row = html.split_once("<tbody>").unwrap().1;
        assert_text_in_order(row, &[&webhook.id, "deliveredapp"]);
        assert!(
            !row.contains("dead") && !row.contains("answered"),
            "{filter}"
        );
    }
    for path in ["/events", "/events?target=other", "/dead"] {
        assert_text_in_order(
            &page(&relay, path).await,
            &["(no type)", "deadother: answered 422"],
        );
    }
}

async fn a_type_or_an_agent_is_offered_and_may_be_typed_in_part(store: Store) {
    let relay = Setup::without_targets().on(&store).start().await;
    for (event_type, agent) in [("tool_result", "agt_alpha"), ("model_output", "agt_beta")] {
        relay
            .accept(&Webhook::new(timeline_event(event_type, agent, 7)))
            .await;
    }
    let html = page(&relay, "/events").await;
    for choice in ["tool_result", "model_output", "agt_alpha", "agt_beta"] {
        assert!(
            html.contains(&format!("<option value=\"{choice}\"")),
            "{choice}"
        );
    }
    let typed = "/events?type=RESULT&agent=alp";
    assert!(row_ids(&patient_page(&relay, typed).await).is_empty());
    let completed = eventually("the search finishes in time", async || {
        Some(page(&relay, typed).await).filter(|html| row_ids(html).len() == 1)
    })
    .await;
    assert!(
        attribute(&completed, "id=\"content\"", "data-refresh")
            .unwrap()
            .contains("type=tool_result")
    );
    assert_eq!(
        attribute(&completed, "name=\"type\"", "value").unwrap(),
        "tool_result"
    );
    assert_text_in_order(
        &patient_page(&relay, "/events?agent=agt").await,
        &["Did you mean agt_beta, agt_alpha?", "Nothing matches"],
    );

    assert_text_in_order(
        &page(&relay, "/agents").await,
        &["agt_beta #7", "agt_alpha #7"],
    );
    assert_eq!(row_ids(&page(&relay, "/agents?name=ALPHA").await).len(), 1);
}

async fn lost_gaps_are_dismissed_and_an_emptied_page_does_not_deny_the_rest(store: Store) {
    let clock = Clock::default();
    let relay = Setup::without_targets()
        .with(ALL_TIMELINE_TYPES)
        .on(&store)
        .start_on(&clock)
        .await;
    for sequence in [1, 3, 5, 7, 9, 11] {
        relay.accept(&model_output(sequence)).await;
    }
    assert!(!page(&relay, "/gaps").await.contains("Dismiss<"));
    clock.advance(Duration::from_secs(11 * 60));
    relay.accept(&model_output(13)).await;

    let first = page(&relay, "/gaps?limit=2").await;
    let second = open_link(&relay, &first, "Older").await;
    let third = open_link(&relay, &second, "Older").await;
    assert_eq!(
        row_ids(&open_link(&relay, &third, "Newer").await),
        row_ids(&second)
    );
    let emptied = press(&relay, &third, "Dismiss the 2 lost gaps on this page").await;
    assert_text_in_order(
        &emptied,
        &[
            "Dismissed 2 gaps",
            "4 open gaps",
            "This page is empty",
            "Newer",
        ],
    );
    assert_text_in_order(
        &press(&relay, &first, "Dismiss").await,
        &[
            "Dismissed 1 gap",
            "3 open gaps",
            "#12 may still arrive",
            "#8 lost",
        ],
    );
    relay.wait_for("/sources/omnara/missing", 3).await;
    assert_text_in_order(
        &page(&relay, "/agent?id=agt_1").await,
        &["#2 not in the store", "#6 lost"],
    );
}

#[tokio::test]
async fn the_search_box_takes_any_id() {
    let relay = Setup::without_targets().start().await;
    let call = Webhook::new(tool_call_update("tcl_1", "ready"));
    let id = relay.accept(&call).await;
    for (query, page) in [
        (format!("q=+{id}+"), format!("/events/{id}")),
        (format!("q=%22{}%22,", call.id), format!("/events/{id}")),
        (format!("q={}", call.id), format!("/events/{id}")),
        ("q=agt_caller".into(), "/agent?id=agt_caller".into()),
    ] {
        assert_eq!(
            location(&visit(&relay, &format!("/find?{query}"), "").await),
            page
        );
    }
}

#[tokio::test]
async fn an_id_that_two_sources_share_leads_to_both() {
    let second = format!("sources.second = {{ kind = 'omnara', secrets = ['{SECRET}'] }}");
    let relay = Setup::without_targets().with(&second).start().await;
    let webhook = model_output(1);
    let first = relay.accept(&webhook).await;
    relay.accept(&webhook.clone().to("second")).await;
    let found = follow(
        &relay,
        &visit(&relay, &format!("/find?q={}", webhook.id), "").await,
    )
    .await;
    assert_text_in_order(
        &open_link(&relay, &found, "from omnara").await,
        &[&first, "from second"],
    );
    assert_text_in_order(
        &page(&relay, "/agent?id=agt_1").await,
        &["also has a timeline in omnara"],
    );
}
