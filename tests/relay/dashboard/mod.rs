//! The dashboard's pages and forms, as a browser with no script would use them.

mod actions;
mod agent;
mod event;
mod lists;
mod on_call;
mod pages;
