//! Refused requests, the audit log, searches of bodies, and erasing.

use std::time::Duration;

use super::on_both_backends;
use super::support::{DEAD, Fixture, HOUR, SOURCE, event, named, replay};
use crate::model::{
    Event, EventId, KeptRejection, RefusalRun, Rejection, RejectionId, State, Transition,
};
use crate::store::{AuditEntry, ContentFilter, EraseRequest, EventFilter};

on_both_backends!(
    a_source_keeps_its_newest_requests_and_junk_goes_first,
    runs_of_refusals_add_up_and_end_after_a_pause,
    the_audit_log_is_bounded_for_each_action_and_is_transferred_once,
    a_search_of_bodies_pages_through_every_match_once,
    an_erased_event_is_canceled_for_good_and_still_deduplicates,
);

fn refused(store: &Fixture, source: &str, number: i64, signed: bool) -> KeptRejection {
    KeptRejection {
        tenant: None,
        rejection: Rejection {
            id: RejectionId(RejectionId::first_at(store.clock.timestamp()).0 + number),
            source: Some(source.into()),
            hint: number.to_string(),
            ..Rejection::default()
        },
        signed,
        head: "/".into(),
        body: "body".into(),
    }
}

async fn kept(store: &Fixture) -> String {
    let listed = store
        .admin
        .rejections(RejectionId::LAST, 100)
        .await
        .unwrap();
    let counted = store.admin.overview().await.unwrap().sources;
    assert_eq!(
        counted.values().map(|counts| counts.rejected).sum::<i64>(),
        listed.len() as i64
    );
    listed
        .into_iter()
        .rev()
        .map(|rejection| rejection.hint)
        .collect()
}

async fn a_source_keeps_its_newest_requests_and_junk_goes_first(store: Fixture) {
    let share = 3 * refused(&store, "a", 0, true).size();
    let keep = async |source: &str, number, signed| {
        let requests = vec![refused(&store, source, number, signed)];
        store
            .admin
            .keep_rejections(source.into(), requests, share)
            .await
            .unwrap()
    };
    keep("b", 0, false).await;
    for (number, signed) in [(1, true), (2, false), (3, true), (4, false)] {
        assert_eq!(keep("a", number, signed).await, 1);
    }
    assert_eq!(kept(&store).await, "0134");
    assert_eq!(
        [
            keep("a", 5, true).await,
            keep("a", 6, false).await,
            keep("a", 7, true).await
        ],
        [1, 0, 1]
    );
    assert_eq!(kept(&store).await, "0357");

    let all = RejectionId::default()..=RejectionId::LAST;
    let loaded = store
        .admin
        .kept_rejections(Some("b".into()), all)
        .await
        .unwrap();
    assert!(loaded == [refused(&store, "b", 0, false)]);
    while store
        .admin
        .trim_rejections(share / 3, &HOUR.into())
        .await
        .unwrap()
    {}
    assert_eq!(kept(&store).await, "07");
    store.clock.advance(2 * HOUR);
    let retention = crate::model::Retention {
        default: HOUR,
        by_source: [("b".into(), 3 * HOUR)].into(),
    };
    while store
        .admin
        .trim_rejections(share, &retention)
        .await
        .unwrap()
    {}
    assert_eq!(kept(&store).await, "0");
}

async fn runs_of_refusals_add_up_and_end_after_a_pause(store: Fixture) {
    let extend = async |requests| {
        let run = RefusalRun {
            source: SOURCE.into(),
            requests,
            last_at: store.clock.timestamp(),
            ..RefusalRun::default()
        };
        store.admin.extend_refusal_runs(vec![run]).await.unwrap();
        let stored = store
            .admin
            .overview()
            .await
            .unwrap()
            .refusals
            .pop()
            .unwrap();
        (stored.run.requests, stored.accepted_before)
    };
    assert_eq!(extend(2).await, (2, 0));
    store.add([event("a"), event("a")]).await;
    assert_eq!(extend(3).await, (5, 2));
    store.clock.advance(HOUR);
    assert_eq!(extend(1).await, (1, 2));
}

async fn the_audit_log_is_bounded_for_each_action_and_is_transferred_once(store: Fixture) {
    let store = store.reopen_with_limit(2 << 20).await;
    let entry = |action: &str, count| AuditEntry {
        action: action.into(),
        count: Some(count),
        ..AuditEntry::default()
    };
    store
        .admin
        .append_to_audit(entry("erase", 7))
        .await
        .unwrap();
    for count in 0..60 {
        store
            .admin
            .append_to_audit(entry("download", count))
            .await
            .unwrap();
    }
    let other = Fixture::sqlite().await;
    for _ in 0..2 {
        store.admin.transfer(&other.admin, |_| {}).await.unwrap();
    }
    for store in [&store, &other] {
        let entries: Vec<_> = store
            .admin
            .audit(Default::default(), i64::MAX, 100)
            .await
            .unwrap()
            .into_iter()
            .map(|(_, entry)| entry)
            .collect();
        assert_eq!(
            (entries.len(), &entries[0], &entries[50]),
            (51, &entry("download", 59), &entry("erase", 7))
        );
    }
}

async fn a_search_of_bodies_pages_through_every_match_once(store: Fixture) {
    let numbered = |number: usize| Event {
        body: format!(
            r#"{{"n":{number},"text":"{}"}}"#,
            if number.is_multiple_of(7) {
                r"a\/b"
            } else {
                ""
            }
        )
        .into(),
        ..event(&number.to_string())
    };
    store.add((0..700).map(numbered)).await;
    let filter = EventFilter {
        content: ContentFilter::new(
            crate::store::TextFilter::new(Some("a/b"), None),
            crate::template::Filter::new("n > 100").ok(),
            None,
        ),
        ..EventFilter::default()
    };
    for (limit, time) in [(9, Duration::MAX), (1000, Duration::ZERO)] {
        let mut found = Vec::new();
        let mut rest = Some(EventId::FIRST..=EventId::LAST);
        while let Some(within) = rest {
            let page = store
                .admin
                .events(filter.clone(), within, limit, time)
                .await
                .unwrap();
            found.extend(page.0.into_iter().map(|event| event.webhook_id));
            rest = page.1;
        }
        assert_eq!(
            found,
            (15..100)
                .rev()
                .map(|number| (number * 7).to_string())
                .collect::<Vec<_>>()
        );
    }
    assert_eq!(store.act(replay(), filter).await.events, 85);
}

async fn an_erased_event_is_canceled_for_good_and_still_deduplicates(store: Fixture) {
    let stored = store
        .add([event("dead"), event("in flight"), event("other")])
        .await;
    let due = store.due().await;
    store.finish(&due[..1], DEAD).await;
    let erase = async || {
        let request = EraseRequest {
            router: store.router(),
            filter: named(&[&stored[0].public_id, &stored[1].public_id]),
            within: EventId::FIRST..=EventId::LAST,
            limit: usize::MAX,
            dry_run: false,
            undelivered: true,
        };
        let erased = store.admin.erase(request).await.unwrap();
        (erased.events, erased.deliveries)
    };
    assert_eq!([erase().await, erase().await], [(2, 2), (0, 0)]);
    assert_eq!(store.row("dead").await.state.group(), State::Canceled);

    let mut late = store.completion(&due[1], Transition::Delivered);
    late.attempt.answer = Some("an echo of the event".into());
    store.record(vec![late]).await;
    let record = store
        .admin
        .event(stored[1].public_id.clone())
        .await
        .unwrap()
        .unwrap();
    assert_eq!(record.deliveries[0].attempts[0].attempt.answer, None);

    let content = store
        .admin
        .stored_event(stored[0].id)
        .await
        .unwrap()
        .unwrap()
        .event;
    assert!(content.body.iter().all(|&byte| byte == 0) && content.headers.trim().is_empty());
    assert_eq!(store.act(replay(), EventFilter::default()).await.events, 1);
    assert!(store.add([event("dead")]).await[0].duplicate);

    let other = Fixture::sqlite().await;
    store.admin.transfer(&other.admin, |_| {}).await.unwrap();
    assert_eq!(other.act(replay(), EventFilter::default()).await.events, 1);
}
