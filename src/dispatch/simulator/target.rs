//! The simulated target: what it answers, and how long that takes.

use std::time::Duration;

use fastrand::Rng;

use crate::model::Outcome;
use crate::targets::Connection;

/// How the target treats one event while it is up.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Treatment {
    Accept,
    /// Every request gets this status.
    Fail(u16),
    /// The event is refused for good.
    Refuse,
    /// The first request gets this `Retry-After`, and the next is accepted.
    ThrottleOnce(Duration),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Condition {
    Up,
    Unreachable,
    Answering {
        status: u16,
        retry_after: Option<Duration>,
    },
    /// Requests time out.
    Hanging,
}

#[derive(Clone, Copy, Debug)]
pub struct Response {
    pub outcome: Outcome,
    pub status: Option<u16>,
    pub delay: Duration,
}

pub struct Target {
    pub condition: Condition,
    /// By the index of the event.
    pub treatments: Vec<Treatment>,
    /// The status with which a refusal is answered.
    pub refusal_status: u16,
}

impl Target {
    pub fn respond(
        &mut self,
        events: &[usize],
        connection: Connection,
        random: &mut Rng,
    ) -> Response {
        let delay = Duration::from_millis(random.u64(1..30));
        let unanswered = |outcome, delay| Response {
            outcome,
            status: None,
            delay,
        };
        let (status, retry_after) = match self.condition {
            Condition::Unreachable => return unanswered(Outcome::Unreachable, delay),
            // This is longer than a lane that is stopping waits, in one case out of ten.
            Condition::Hanging if random.u8(..10) == 0 => {
                return unanswered(
                    Outcome::Unavailable { retry_after: None },
                    Duration::from_secs(20),
                );
            }
            Condition::Hanging => {
                return unanswered(
                    Outcome::Unavailable { retry_after: None },
                    Duration::from_secs(2),
                );
            }
            Condition::Answering {
                status,
                retry_after,
            } => (status, retry_after),
            Condition::Up if connection == Connection::Any && random.u8(..30) == 0 => {
                return unanswered(Outcome::ConnectionClosed, delay);
            }
            Condition::Up => self.treat(events),
        };
        let outcome = match status {
            200 => Outcome::Delivered,
            429 | 503 => Outcome::Unavailable { retry_after },
            _ if status == self.refusal_status && events.len() > 1 => Outcome::BatchRejected,
            _ => Outcome::Rejected,
        };
        Response {
            outcome,
            status: Some(status),
            delay,
        }
    }

    /// The first event that is not simply accepted decides the answer for the whole request.
    fn treat(&mut self, events: &[usize]) -> (u16, Option<Duration>) {
        for &event in events {
            match self.treatments[event] {
                Treatment::Accept => {}
                Treatment::Fail(status) => return (status, None),
                Treatment::Refuse => return (self.refusal_status, None),
                Treatment::ThrottleOnce(wait) => {
                    self.treatments[event] = Treatment::Accept;
                    return (429, Some(wait));
                }
            }
        }
        (200, None)
    }
}
