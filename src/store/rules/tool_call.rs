//! The transitions of a delivery that is a tool call.
//!
//! A request is sent only after [`DeliveryRow::start_run`] has been committed, and that counts it in `runs`. The count falls
//! again only if the request is known not to have run the tool. No lease is needed, so any replica can make any transition.

use super::delivery::{AttemptRow, DeliveryRow};
use crate::model::{Attempt, CallStage, DeliveryState, GiveUp, Posted, Run, RunId, Transition};
use crate::time::Timestamp;

/// A run whose start is stored.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StartedRun {
    pub id: RunId,
    pub is_last: bool,
    pub attempt_number: i64,
}

impl DeliveryRow {
    /// Returns `None` if the request must not be sent. Starting the same run again changes nothing.
    pub fn start_run(
        &mut self,
        id: RunId,
        allowed_runs: i64,
        now: Timestamp,
    ) -> Option<StartedRun> {
        if self.is_startable() {
            if self.runs >= allowed_runs {
                self.give_up(GiveUp::NoAnswer, true, now);
                return None;
            }
            self.runs += 1;
            self.state = DeliveryState::Started(Run {
                id,
                is_last: self.runs == allowed_runs,
                heard_at: now,
            });
        }
        self.run(id).map(|run| StartedRun {
            id,
            is_last: run.is_last,
            attempt_number: self.attempts + 1,
        })
    }

    pub fn is_startable(&self) -> bool {
        matches!(
            self.state,
            DeliveryState::Ready | DeliveryState::BackingOff { .. }
        )
    }

    fn run(&self, id: RunId) -> Option<Run> {
        self.state.run().filter(|run| run.id == id)
    }

    pub fn renew_run(&mut self, id: RunId, now: Timestamp) {
        if let Some(run) = self.run(id) {
            self.state = DeliveryState::Started(Run {
                heard_at: now,
                ..run
            });
        }
    }

    /// Lets the call be sent again, because this run is known not to have reached the tool.
    pub fn undo_run(&mut self, id: RunId) {
        if self.run(id).is_some() {
            self.runs -= 1;
            self.await_next_run();
        }
    }

    /// Ends a run that may have done its work. The call fails, unless it is allowed another.
    pub fn end_run_without_result(&mut self, id: RunId, cause: GiveUp, now: Timestamp) {
        match self.run(id) {
            Some(run) if run.is_last => self.give_up(cause, true, now),
            Some(_) => self.await_next_run(),
            None => {}
        }
    }

    fn await_next_run(&mut self) {
        self.state = DeliveryState::Ready;
        self.settle(self.order_key.is_some());
    }

    /// The app has answered this run with 202.
    pub fn accept(&mut self, id: RunId, now: Timestamp) {
        if self.run(id).is_some() {
            self.stage = CallStage::Accepted;
            self.state = DeliveryState::AwaitingResult { heard_at: now };
            self.clear_backoff();
        }
    }

    /// Records that the app is still working, which also starts `max_age` again. Returns whether the call is running.
    pub fn report_progress(&mut self, now: Timestamp) -> bool {
        if let DeliveryState::AwaitingResult { heard_at } = &mut self.state {
            *heard_at = now;
        }
        let is_running = self.state.is_being_worked_on();
        if is_running {
            self.replayed_at = Some(now);
        }
        is_running
    }

    /// Finishes a call that needs no result from this relay. Returns whether it was still waiting to be sent.
    pub fn skip(&mut self, now: Timestamp) -> bool {
        let applies = self.state.awaits_attempt();
        if applies {
            self.stage = CallStage::Skipped;
            self.close(now);
        }
        applies
    }

    /// Returns `None` if an attempt with this number has been recorded.
    pub fn add_attempt(&mut self, number: i64, attempt: Attempt) -> Option<AttemptRow> {
        (number > self.attempts).then(|| {
            self.attempts = number;
            self.attempt_row(attempt)
        })
    }

    /// A result replaces a failure that Omnara has yet to take.
    pub fn takes_result(&self) -> bool {
        self.state.is_pending()
            && self.stage != CallStage::Answered
            && self.gave_up != Some(GiveUp::Erased)
    }

    pub fn set_answered(&mut self) {
        self.stage = CallStage::Answered;
        self.gave_up = None;
        self.clear_backoff();
    }

    /// Makes a pending call fail, and returns whether it did. Only an erase withholds what is about to be posted.
    pub fn fail_call(&mut self, cause: GiveUp, now: Timestamp) -> bool {
        let applies =
            self.state.awaits_target() || self.state.is_pending() && cause == GiveUp::Erased;
        if applies {
            self.give_up(cause, true, now);
        }
        applies
    }

    /// Applies what Omnara did with a post, and returns whether that is still relevant. `gave_up` is the
    /// reason for the failure that was posted, or `None` if the app's answer was.
    pub fn on_posted(&mut self, gave_up: Option<GiveUp>, posted: &Posted, now: Timestamp) -> bool {
        match posted {
            _ if self.state != DeliveryState::AwaitingPost => return false,
            // If an answer was stored while the failure was on its way, the agent has still been told that it failed.
            Posted::Taken if self.gave_up.is_none() => {
                self.gave_up = gave_up;
                self.close(now);
            }
            _ if self.gave_up != gave_up => return false,
            Posted::Taken | Posted::NotNeeded(_) => self.close(now),
            Posted::Refused(_) if gave_up.is_none() => {
                self.give_up(GiveUp::ResultRefused, true, now)
            }
            // Omnara has refused even the failure, and there is no simpler result to post.
            Posted::Refused(_) => self.finish_call(now),
        }
        true
    }

    /// Applies the retry policy's decision about a post that failed.
    pub fn on_post_failed(&mut self, transition: Transition, now: Timestamp) {
        match transition {
            _ if self.state != DeliveryState::AwaitingPost => {}
            Transition::Retry(backoff) => {
                self.backoff = backoff;
                // The app's recovery says nothing about Omnara.
                self.backoff.delayed_at = None;
            }
            _ => {
                self.gave_up.get_or_insert(GiveUp::NotPosted);
                self.finish_call(now);
            }
        }
    }

    fn close(&mut self, now: Timestamp) {
        self.is_closed = true;
        self.finish_call(now);
    }

    fn finish_call(&mut self, now: Timestamp) {
        match self.gave_up {
            None => self.set_delivered(now),
            Some(GiveUp::Canceled | GiveUp::Erased) => self.finish(DeliveryState::Canceled {
                at: now,
                lease: None,
            }),
            Some(_) => self.set_dead(now),
        }
    }
}
