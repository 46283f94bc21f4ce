//! The dashboard's pages and forms, as a browser with no script would use them.

mod actions;
mod agent;
mod event;
mod incidents;
mod lists;
mod pages;
