//! Tells who completed a call that the relay has not run.
//!
//! A call does not say so itself. Omnara's own results have fixed words, which its agent's timeline shows.

use std::time::Duration;

use super::tool_calls::CurrentCall;

/// Omnara's result for a tool with `timeout_seconds: 0`.
const NO_WAIT: &str = "does not wait for a result";
/// Omnara's result for a tool whose `timeout_seconds` have passed.
const TIMED_OUT: &str = "No result was submitted within";
/// No worker is likely to have fetched a call, run it and posted its result this soon after it was made.
const AT_ONCE: Duration = Duration::from_secs(1);
/// Omnara's own result is one short block. A longer one only happens to quote its words.
const LONGEST_OWN_RESULT: usize = 200;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CompletedBy {
    /// A worker gave a result, or a person denied or canceled the call.
    Someone,
    /// The agent has been told that the call was sent, and the tool is still meant to run.
    NotWaiting,
    /// Omnara gave up waiting, or seems to have completed the call by itself.
    Nobody,
}

/// `result` is the content of the call's result, if that could be found.
pub fn completed_by(call: &CurrentCall, result: Option<&str>) -> CompletedBy {
    let says = |words| {
        result.is_some_and(|result| result.len() <= LONGEST_OWN_RESULT && result.contains(words))
    };
    let took_a_while = call
        .completed_at
        .zip(call.created_at)
        .is_some_and(|(end, start)| end.since(start) > AT_ONCE);
    match call.outcome.as_deref() {
        Some("denied" | "canceled") => CompletedBy::Someone,
        Some("succeeded") if says(NO_WAIT) => CompletedBy::NotWaiting,
        Some("failed") if says(TIMED_OUT) => CompletedBy::Nobody,
        Some("failed") => CompletedBy::Someone,
        _ if result.is_some() || took_a_while => CompletedBy::Someone,
        _ => CompletedBy::Nobody,
    }
}

#[cfg(test)]
mod tests {
    use super::CompletedBy::{Nobody, NotWaiting, Someone};
    use super::*;

    #[test]
    fn only_omnaras_own_words_or_an_instant_success_mean_that_no_worker_ran_the_call() {
        let quoted = format!("{NO_WAIT}{}", " and more".repeat(30));
        for (outcome, seconds, result, expected) in [
            (
                "succeeded",
                9,
                Some("Sent. This tool does not wait for a result."),
                NotWaiting,
            ),
            ("succeeded", 0, Some(&*quoted), Someone),
            ("succeeded", 0, Some("shipped"), Someone),
            ("succeeded", 0, None, Nobody),
            ("succeeded", 9, None, Someone),
            (
                "failed",
                9,
                Some("No result was submitted within 9 seconds."),
                Nobody,
            ),
            ("failed", 0, Some("no such order"), Someone),
            ("canceled", 0, None, Someone),
        ] {
            let call = format!(
                r#"{{"state": "completed", "outcome": "{outcome}", "created_at": "2026-01-01T00:00:00Z", "completed_at": "2026-01-01T00:00:0{seconds}Z"}}"#
            );
            assert_eq!(
                completed_by(&CurrentCall::parse(&call).unwrap(), result),
                expected,
                "{call} {result:?}"
            );
        }
    }
}
