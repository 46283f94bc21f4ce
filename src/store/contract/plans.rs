//! What PostgreSQL's planner does with the statements that run for every event.

use futures_util::FutureExt;
use futures_util::future::join_all;

use super::support::{BY_AGENT, Fixture, step};

/// A part of the text of each statement that allocates ids or looks rows up by key.
const LOOKUPS: [&str; 6] = [
    "nextval('event_ids')",
    "wanted.agent_index, gap.*",
    "original.*",
    "locked.*",
    "nth - 1, head, passed",
    "nth - 1, found.*",
];

/// The statements that have used a generic plan on one of the store's connections.
async fn with_generic_plans(store: &Fixture) -> Vec<String> {
    let statement = "SELECT statement FROM pg_prepared_statements WHERE generic_plans > 0";
    let read = store.backend.read(statement, |sql, statement| {
        sql.column(statement, &[]).boxed()
    });
    read.await.unwrap()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL"]
async fn lookups_for_a_single_event_are_not_planned_at_every_call() {
    let mut store = Fixture::postgres().await;
    store.route.ordering = BY_AGENT;
    let mut missing = LOOKUPS.to_vec();
    // The server makes a generic plan only after several calls on the same connection.
    for sequence in 1..=200 {
        store.add([step("a", sequence)]).await;
        assert_eq!(store.drain().await, [format!("a{sequence}")]);
        // Concurrent reads use different connections.
        let reads = join_all((0..3).map(|_| with_generic_plans(&store)));
        let statements = reads.await.concat();
        missing.retain(|part| !statements.iter().any(|text| text.contains(part)));
        if missing.is_empty() {
            return;
        }
    }
    panic!("these lookups never used a generic plan: {missing:?}");
}
