//! Validates a target's `retry` table.

use std::time::Duration;

use super::keys::Retry;
use crate::dispatch::RetryPolicy;
use crate::error::Error;
use crate::settings::reader::{Reader, duration};

/// An agent waits for each tool call, so a tools target has limits by default.
pub fn policy(reader: &Reader, table: &Retry, runs_tools: bool) -> Result<RetryPolicy, Error> {
    if let Some(zero) = table.give_up_after.filter(|span| span.duration.is_zero()) {
        reader.warn_at(&zero, "a give_up_after of zero does not mean never. A delivery becomes dead at its first failure");
    }
    if let Some(zero) = table.max_attempts.filter(|attempts| **attempts == 0) {
        return Err(reader.error_at(
            &zero,
            "max_attempts must be at least 1: remove it to have no limit",
        ));
    }
    let max_age = table
        .max_age
        .as_ref()
        .map(|_| reader.positive(&table.max_age, "max_age", 0));
    if let Some(status) = table
        .give_up_on
        .iter()
        .find(|status| !(300..600).contains(&***status))
    {
        return Err(reader.error_at(status, "give_up_on takes HTTP statuses from 300 to 599"));
    }
    let first_delay = reader.positive(&table.first_delay, "first_delay", 1)?;
    let max_delay = reader.positive(&table.max_delay, "max_delay", 600)?;
    if let (Some(first), Some(_), true) = (
        &table.first_delay,
        &table.max_delay,
        first_delay > max_delay,
    ) {
        return Err(reader.error_at(first, "first_delay is longer than max_delay: swap them"));
    }
    Ok(RetryPolicy {
        first_delay,
        max_delay: if table.max_delay.is_some() {
            max_delay
        } else {
            max_delay.max(first_delay)
        },
        give_up_after: duration(&table.give_up_after, 7 * 86_400),
        give_up_on: table.give_up_on.iter().map(|status| **status).collect(),
        max_attempts: table
            .max_attempts
            .map(|attempts| i64::from(*attempts))
            .or(runs_tools.then_some(5)),
        max_age: max_age
            .transpose()?
            .or(runs_tools.then_some(Duration::from_secs(3600))),
        runs_tools,
    })
}
