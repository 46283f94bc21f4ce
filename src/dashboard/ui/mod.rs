//! What the pages are made of: the layout, forms, notices, and the formatting of values.

pub mod body;
pub mod button;
pub mod error;
pub mod form;
pub mod format;
pub mod notice;
pub mod page;
pub mod pager;
pub mod params;
pub mod prose;
