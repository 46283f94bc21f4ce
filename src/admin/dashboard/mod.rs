//! Pages for people.

use std::sync::Arc;

use axum::Router;

use super::Admin;

#[derive(Default)]
pub struct Dashboard {}

pub fn routes() -> Router<Arc<Admin>> {
    Router::new()
}

pub fn open_routes() -> Router<Arc<Admin>> {
    Router::new()
}

pub async fn sample(_: &Admin) {}
