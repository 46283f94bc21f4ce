//! Splits a batch that its target has refused.

use crate::model::{Attempt, AttemptResult, Delivery, GiveUp, Outcome};

/// Whether this status says that something in the request's body can never be accepted.
pub fn refuses_content(attempt: &Attempt) -> bool {
    matches!(attempt.status, Some(400 | 413 | 422))
}

/// The result of a request that one of its events may have caused to fail.
///
/// The target does not say which event that is. The lane therefore resends each half of the batch at once, until
/// the event is alone, and no other event is charged with a failure.
pub fn split_or_fail(deliveries: Vec<Delivery>, mut attempt: Attempt) -> AttemptResult {
    let outcome = if deliveries.len() > 1 {
        attempt
            .error
            .get_or_insert_default()
            .push_str(". The batch is split and resent");
        Outcome::BatchRejected
    } else if refuses_content(&attempt) {
        Outcome::PermanentFailure(GiveUp::Permanent)
    } else {
        Outcome::Rejected
    };
    AttemptResult::of_batch(deliveries, attempt, outcome)
}
