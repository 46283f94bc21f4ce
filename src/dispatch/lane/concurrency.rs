//! Finds how many requests a target can take at once, for `concurrency = "auto"`.
//!
//! The limit is judged after each round, which is as many answers as the limit. It grows while latency holds. It shrinks if the
//! target says that it is overloaded, or if requests are queueing there. A queue delays even the fastest request of a round,
//! while an app that is only slow at random always answers some quickly. If shrinking makes nothing faster, the app itself has
//! become slower, so the limit is restored and the new latency becomes the baseline.

use std::time::Duration;

pub const INITIAL_LIMIT: usize = 32;
pub const HIGHEST_LIMIT: usize = 512;
const LOWEST_LIMIT: usize = 4;
const SHORTEST_ROUND: usize = 32;
/// A smaller delay does no harm, and may be the relay's own.
const TOLERATED_DELAY: Duration = Duration::from_millis(5);
/// With an app this quick, most of a request's time is the relay's own, so the latency says little about the app.
const QUICK: Duration = Duration::from_millis(2);
/// This lets all the deliveries of a commit start at once. More connections to a quick app would only take memory.
const HIGHEST_WHILE_QUICK: usize = 64;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct RoundId(u64);

#[derive(Clone, Copy, Debug)]
struct Latency {
    fastest: Duration,
    mean: Duration,
}

/// The limit and the mean latency before a run of shrinking steps.
#[derive(Clone, Copy, Debug)]
struct BeforeShrinking {
    limit: usize,
    mean: Duration,
}

#[derive(Debug, Default)]
struct Round {
    id: RoundId,
    latencies: Vec<Duration>,
    overloads: usize,
    /// A delivery had to wait for the limit.
    was_limited: bool,
}

#[derive(Debug)]
pub struct AdaptiveLimit {
    limit: usize,
    round: Round,
    /// An overload of a request from before this round has been acted on already.
    lowered_in: RoundId,
    baseline: Option<Latency>,
    shrinking: Option<BeforeShrinking>,
    /// The last limit that was too high. Near it, the limit grows in small steps.
    ceiling: Option<usize>,
}

impl Default for AdaptiveLimit {
    fn default() -> Self {
        Self {
            limit: INITIAL_LIMIT,
            round: Round::default(),
            lowered_in: RoundId::default(),
            baseline: None,
            shrinking: None,
            ceiling: None,
        }
    }
}

impl AdaptiveLimit {
    pub fn limit(&self) -> usize {
        self.limit
    }

    /// The round of a request that is sent now.
    pub fn round(&self) -> RoundId {
        self.round.id
    }

    pub fn on_limited(&mut self) {
        self.round.was_limited = true;
    }

    /// The target has been down or idle, so it may no longer take what it took before.
    pub fn start_again(&mut self) {
        self.limit = self.limit.min(INITIAL_LIMIT);
        self.shrinking = None;
        self.next_round();
    }

    pub fn on_answer(&mut self, sent_in: RoundId, latency: Duration) {
        if sent_in == self.round.id {
            self.round.latencies.push(latency);
            self.judge_if_complete();
        }
    }

    /// A timeout ends long after its round, so it counts in the current one.
    pub fn on_overload(&mut self, sent_in: RoundId) {
        if sent_in.0 >= self.lowered_in.0 {
            self.round.overloads += 1;
            self.judge_if_complete();
        }
    }

    fn next_round(&mut self) -> Round {
        let id = RoundId(self.round.id.0 + 1);
        std::mem::replace(
            &mut self.round,
            Round {
                id,
                ..Round::default()
            },
        )
    }

    fn judge_if_complete(&mut self) {
        let length = self.limit.max(SHORTEST_ROUND);
        if self.round.overloads * 8 > length {
            self.next_round();
            self.shrink(LOWEST_LIMIT);
            (self.lowered_in, self.shrinking) = (self.round.id, None);
        } else if self.round.latencies.len() >= length {
            let round = self.next_round();
            self.judge(round);
        }
    }

    fn judge(&mut self, mut round: Round) {
        round.latencies.sort_unstable();
        let latencies = &round.latencies;
        let median = latencies[latencies.len() / 2];
        let now = Latency {
            fastest: latencies[0],
            mean: latencies.iter().sum::<Duration>() / latencies.len() as u32,
        };
        let baseline = self.baseline.get_or_insert(now);
        baseline.fastest = baseline.fastest.min(now.fastest);
        if self.limit <= INITIAL_LIMIT {
            baseline.mean = (baseline.mean * 3 + now.mean) / 4;
        }
        let (queued_for, usual) = (now.fastest - baseline.fastest, baseline.mean);
        let has_queue = queued_for > TOLERATED_DELAY.max(median / 2);
        // Where some requests pass the queue, only the mean shows it. That is noisy, so it lowers nothing below the initial limit.
        let is_slowed =
            self.limit > INITIAL_LIMIT && now.mean > usual + TOLERATED_DELAY.max(usual / 2);

        if !round.was_limited {
            self.shrinking = None;
            self.limit = self.limit.min(INITIAL_LIMIT.max(self.limit * 7 / 8));
        } else if has_queue || is_slowed {
            let before = *self.shrinking.get_or_insert(BeforeShrinking {
                limit: self.limit,
                mean: now.mean,
            });
            let has_tried = self.limit * 2 <= before.limit || self.limit == LOWEST_LIMIT;
            if has_tried && now.mean > before.mean * 4 / 5 {
                (self.limit, self.baseline, self.shrinking, self.ceiling) =
                    (before.limit, Some(now), None, None);
            } else {
                self.shrinking.take_if(|_| has_tried);
                self.shrink(if has_queue {
                    LOWEST_LIMIT
                } else {
                    INITIAL_LIMIT
                });
            }
        } else {
            self.shrinking = None;
            let is_accepted = round.overloads * 16 <= latencies.len();
            let holds = is_accepted && queued_for <= median / 4 && now.mean <= usual * 5 / 4;
            match baseline.fastest < QUICK && median < TOLERATED_DELAY {
                true if self.limit < INITIAL_LIMIT => self.grow(INITIAL_LIMIT),
                true if is_accepted && self.limit < HIGHEST_WHILE_QUICK => {
                    self.grow(HIGHEST_WHILE_QUICK)
                }
                false if holds => self.grow(HIGHEST_LIMIT),
                _ => {}
            }
        }
    }

    fn shrink(&mut self, lowest: usize) {
        self.ceiling = Some(self.limit);
        self.limit = (self.limit * 2 / 3).max(lowest);
    }

    fn grow(&mut self, highest: usize) {
        self.ceiling.take_if(|ceiling| self.limit > *ceiling);
        let step = self.limit / if self.ceiling.is_some() { 16 } else { 2 };
        self.limit = (self.limit + step.max(1)).min(highest);
    }
}

#[cfg(test)]
mod tests {
    use std::cmp::Reverse;
    use std::collections::BinaryHeap;

    use super::*;

    /// An app with this many workers, a queue in front of them, and perhaps a number of requests above which it answers 429.
    struct App {
        workers: usize,
        refuses_above: usize,
        /// It is given the number of the request, and returns milliseconds.
        work: fn(usize, &mut fastrand::Rng) -> f64,
    }

    fn app(workers: usize, work: fn(usize, &mut fastrand::Rng) -> f64) -> App {
        App {
            workers,
            refuses_above: usize::MAX,
            work,
        }
    }

    fn exponential(mean: f64, random: &mut fastrand::Rng) -> f64 {
        -mean * (1.0 - random.f64()).ln()
    }

    /// Drains a backlog. Returns the limit at each answer.
    fn limits(app: &App, seed: u64) -> Vec<usize> {
        let (mut rule, mut random) = (AdaptiveLimit::default(), fastrand::Rng::with_seed(seed));
        let mut free_at: BinaryHeap<_> =
            (0..app.workers).map(|_| Reverse(Duration::ZERO)).collect();
        let (mut in_flight, mut now, mut limits) = (BinaryHeap::new(), Duration::ZERO, Vec::new());
        while limits.len() < 20_000 {
            while in_flight.len() < rule.limit() {
                let is_refused = in_flight.len() >= app.refuses_above;
                let mut ends = now + Duration::from_millis(20);
                if !is_refused {
                    ends = free_at.pop().unwrap().0.max(now)
                        + Duration::from_secs_f64((app.work)(limits.len(), &mut random) / 1000.0);
                    free_at.push(Reverse(ends));
                }
                in_flight.push(Reverse((ends, now, rule.round().0, is_refused)));
            }
            rule.on_limited();
            let Reverse((ends, began, round, is_refused)) = in_flight.pop().unwrap();
            now = ends;
            match is_refused {
                true => rule.on_overload(RoundId(round)),
                false => rule.on_answer(RoundId(round), ends - began),
            }
            limits.push(rule.limit());
        }
        limits
    }

    #[test]
    fn the_limit_settles_where_each_kind_of_app_needs_it() {
        let cases = [
            ("steady", app(1000, |_, _| 50.0), 512..=512, 32),
            ("quick", app(1000, |_, _| 0.3), 64..=64, 32),
            ("four workers", app(4, |_, _| 20.0), 5..=16, 4),
            (
                "four uneven workers",
                app(4, |_, random| exponential(20.0, random)),
                5..=32,
                4,
            ),
            ("a hundred workers", app(100, |_, _| 50.0), 100..=160, 32),
            (
                "slow at random",
                app(1000, |_, random| exponential(50.0, random)),
                64..=512,
                32,
            ),
            (
                "rarely very slow",
                app(
                    1000,
                    |_, random| if random.u8(..20) == 0 { 2000.0 } else { 20.0 },
                ),
                64..=512,
                32,
            ),
            (
                "becomes slower",
                app(1000, |at, _| if at < 5000 { 10.0 } else { 200.0 }),
                256..=512,
                32,
            ),
            (
                "refuses a crowd",
                App {
                    refuses_above: 60,
                    ..app(1000, |_, _| 50.0)
                },
                40..=72,
                28,
            ),
        ];
        let mut wrong = Vec::new();
        for (name, app, settled, lowest) in cases {
            for seed in 0..10 {
                let limits = limits(&app, seed);
                let (mean, least) = (
                    limits[10_000..].iter().sum::<usize>() / 10_000,
                    *limits.iter().min().unwrap(),
                );
                if !settled.contains(&mean) || least < lowest {
                    wrong.push(format!(
                        "{name}, seed {seed}: {mean} on average, and {least} at least"
                    ));
                }
            }
        }
        assert!(wrong.is_empty(), "{wrong:#?}");
    }
}
