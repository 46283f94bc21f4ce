//! What PostgreSQL's planner does with the statements that run for every event.

use std::collections::BTreeSet;

use futures_util::FutureExt;
use futures_util::future::join_all;

use super::support::{BY_AGENT, Fixture, step};

/// The lookups by key that have used a kept plan on one of the store's connections.
async fn lookups_with_kept_plans(store: &Fixture) -> Vec<String> {
    let statement = "SELECT statement FROM pg_prepared_statements
                     WHERE statement LIKE '%LATERAL%' AND generic_plans > 0";
    let read = store.backend.read(statement, |sql, statement| {
        sql.column(statement, &[]).boxed()
    });
    read.await.unwrap()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL"]
async fn lookups_for_a_single_event_are_not_planned_at_every_call() {
    // They find gaps, originals, deliveries, order heads, and the deliveries at those heads.
    const LOOKUPS: usize = 5;
    let mut store = Fixture::postgres().await;
    store.route.ordering = BY_AGENT;
    let mut seen = BTreeSet::new();
    // The server keeps a plan only after several calls on the same connection.
    for sequence in 1..=200 {
        store.add([step("a", sequence)]).await;
        assert_eq!(store.drain().await, [format!("a{sequence}")]);
        // Concurrent reads use different connections.
        let reads = join_all((0..3).map(|_| lookups_with_kept_plans(&store)));
        seen.extend(reads.await.concat());
        if seen.len() == LOOKUPS {
            return;
        }
    }
    panic!("only these lookups used a kept plan: {seen:#?}");
}
