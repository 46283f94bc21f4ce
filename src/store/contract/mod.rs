//! The store's contract: every operation, called directly, must behave the same on both backends.

mod actions;
mod backlog;
mod dashboard;
mod insert;
mod lanes;
mod order;
mod plans;
#[path = "../../../tests/relay/support/port.rs"]
mod port;
#[path = "../../../tests/relay/support/postgres.rs"]
#[allow(dead_code, reason = "the integration tests use the rest")]
mod postgres;
mod prune;
mod queries;
mod records;
mod support;
mod tool_calls;
mod worker_leases;

/// Makes two tests of each `async fn name(store: Fixture)`.
macro_rules! on_both_backends {
    ($($name:ident),* $(,)?) => {
        mod on_sqlite {
            $(#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            async fn $name() {
                super::$name(super::Fixture::sqlite().await).await;
            })*
        }

        mod on_postgres {
            $(#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            #[ignore = "needs PostgreSQL"]
            async fn $name() {
                super::$name(super::Fixture::postgres().await).await;
            })*
        }
    };
}
use on_both_backends;
