//! Keeps the promise of a tools target: unless it is idempotent, a tool runs at most once, and every call gets a result.
//!
//! | File | Job |
//! |---|---|
//! | `runs` | Stores a call's start, sends it, and stores how it ended, even after its lane has stopped |
//! | `abandoned` | Ends the runs of a process that has died |
//! | `poster` | Posts results and failures until Omnara has taken them |
//! | `answers` | Runs those two for a target |
//! | `retired` | Fails the calls of a target that has left the config |

mod abandoned;
mod answers;
mod poster;
mod retired;
mod runs;
mod tasks;

pub use answers::{answer_agents, lane_lease};
pub use poster::last_error as last_posting_error;
pub use retired::run as serve_retired_targets;
pub use runs::Runs;
