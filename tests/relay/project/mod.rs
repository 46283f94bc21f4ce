//! The manual, the layout of the source, and the files for deploying.

mod docs_and_deploy;
mod kubernetes;
mod layout;
mod packaging;
