//! Sends a lane's request inside a span for each of its deliveries.

use std::collections::HashMap;
use std::sync::Arc;

use crate::model::{Delivery, SendResult};
use crate::telemetry::Tracer;
use crate::time::Clock;

pub async fn send<F: Future<Output = SendResult>>(
    tracer: &'static Tracer,
    name: &Arc<str>,
    mut deliveries: Vec<Delivery>,
    clock: &Clock,
    send: impl FnOnce(Vec<Delivery>) -> F,
) -> SendResult {
    let now = clock.timestamp();
    let start = |delivery: &mut Delivery| {
        (
            delivery.stored.id,
            tracer.start_attempt(name, delivery, now),
        )
    };
    let mut spans: HashMap<_, _> = deliveries.iter_mut().map(start).collect();
    let sent = send(deliveries).await;
    for result in &sent.results {
        for span in result
            .deliveries
            .iter()
            .filter_map(|delivery| spans.remove(&delivery.stored.id))
        {
            span.finish(&result.attempt, result.outcome);
        }
    }
    sent
}
