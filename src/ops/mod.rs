//! What an operator can see and do, independent of how it is presented.
//!
//! The admin API and the dashboard both call the methods of [`Ops`], and the CLI shares its request and
//! view types, so the three cannot disagree. The methods are grouped by file:
//!
//! | File | Contents |
//! |---|---|
//! | [`status`] | The state of each target, each source and the store |
//! | [`event_list`] | A page of events with a total, read within a time limit |
//! | [`waits`] | Why a pending delivery has not been sent |
//! | [`gaps`] | Dismissing lost gaps |
//! | [`diagnostics`] | The problems that a status shows, each with a remedy. [`monitor`] checks them each second |
//! | [`queries`] | Events, gaps and the audit log |
//! | [`rejections`] | Refused requests, and recovering them |
//! | [`stream`] | Events as they are stored. [`copies`] adds what is needed to repeat their requests |
//! | [`actions`] | Pause, replay, cancel, drain and backfill. [`erase`] and [`reload`] have a file each |
//! | [`audit_log`] | Runs an action, and records who asked for it |
//! | [`tool_calls`] | The steps of a tool call, and results that apps post later |
//! | [`session`] | Who the caller is, by token or session cookie. [`access`] has the roles |
//! | [`route`] | Declares a route of the admin listener, with the permission that it needs |

pub mod access;
mod actions;
pub mod alerts;
mod audit_log;
pub mod diagnostics;
pub mod error;
mod handle;
mod monitor;
mod open_streams;
pub mod paging;
pub mod queries;
pub mod requests;
pub mod route;
mod session;
pub mod stream;
pub mod views;
mod work;

pub use crate::omnara::result::MAX_RESULT_BYTES;
pub use audit_log::Intent;
pub use diagnostics::debounce::{Change, Debouncer, Delays};
pub use handle::{Check, Ops, Settings, TargetLabel};
