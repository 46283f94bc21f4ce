//! What an operator can see and do, independent of how it is presented.
//!
//! The admin API and the dashboard both call the methods of [`Ops`], and the CLI shares its request and
//! view types, so the three cannot disagree. The methods are grouped by file:
//!
//! | File | Contents |
//! |---|---|
//! | [`status`] | The state of each target, each source and the store |
//! | [`diagnostics`] | The problems that a status shows, each with a remedy |
//! | [`queries`] | Events, rejections and gaps |
//! | [`event_list`] | A page of events with a total, read within a time limit |
//! | [`waits`] | Why a pending delivery has not been sent |
//! | [`gaps`] | Dismissing lost gaps |
//! | [`stream`] | Events as they are stored. [`copies`] adds what is needed to repeat their requests |
//! | [`actions`] | Pause, replay, cancel, drain and backfill |
//! | [`tool_calls`] | The steps of a tool call, and results that apps post later |
//! | [`session`] | Who the caller is, by token or session cookie. [`access`] has the roles |
//! | [`route`] | Declares a route of the admin listener, with the permission that it needs |

pub mod access;
mod actions;
mod copies;
pub mod diagnostics;
pub mod error;
pub mod event_list;
mod gaps;
mod handle;
mod open_streams;
mod paging;
mod pull;
pub mod queries;
pub mod requests;
pub mod route;
mod session;
mod status;
pub mod stream;
mod tool_calls;
pub mod views;
pub mod waits;

pub use crate::omnara::result::MAX_RESULT_BYTES;
pub use handle::{Ops, Settings, TargetLabel};
