//! The delays between the tries of something that keeps failing.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};

/// Any first delay reaches any longest one within this many steps.
const MAX_STEPS: u32 = 64;

#[derive(Clone, Copy)]
pub struct Backoff(ExponentialBuilder);

impl Backoff {
    /// Each delay is twice the one before, up to `longest`.
    pub const fn new(first: Duration, longest: Duration) -> Self {
        Self(
            ExponentialBuilder::new()
                .with_min_delay(first)
                .with_max_delay(longest)
                .without_max_times(),
        )
    }

    pub const fn with_factor(self, factor: f32) -> Self {
        Self(self.0.with_factor(factor))
    }

    /// The delay after this many failures in a row. It is the first delay for one failure.
    pub fn after(self, failures: u32) -> Duration {
        let step = failures.clamp(1, MAX_STEPS) - 1;
        let delay = self.0.build().nth(step as usize).unwrap_or_default();
        // backon multiplies in `f32`, which leaves stray nanoseconds.
        Duration::from_millis((delay.as_secs_f64() * 1000.0).round() as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_grow_to_the_longest_and_stay_there() {
        let backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(1));
        let delays = |backoff: Backoff| {
            [1, 2, 3, 6, u32::MAX].map(|failures| backoff.after(failures).as_millis())
        };
        assert_eq!(delays(backoff), [50, 100, 200, 1000, 1000]);
        assert_eq!(delays(backoff.with_factor(4.0)), [50, 200, 800, 1000, 1000]);
    }
}
