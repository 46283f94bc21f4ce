//! Trades the admin token for a cookie.

use askama::Template;
use axum::extract::State;
use axum::response::{IntoResponse, Redirect, Response};
use http::StatusCode;
use http::header::SET_COOKIE;
use serde::Deserialize;

use super::page::{Asked, Shared, render};
use crate::admin::Admin;

#[derive(Template)]
#[template(path = "login.html")]
struct Login {
    refused: bool,
}

#[derive(Deserialize)]
pub struct Offer {
    token: String,
}

pub async fn show(State(admin): Shared) -> Response {
    if !admin.has_token() {
        return Redirect::to("/").into_response();
    }
    render(&Login { refused: false })
}

pub async fn enter(State(admin): Shared, Asked(offer): Asked<Offer>) -> Response {
    if !admin.has_token() {
        Redirect::to("/").into_response()
    } else if admin.is_token(&offer.token) {
        ([(SET_COOKIE, admin.login_cookie())], Redirect::to("/")).into_response()
    } else {
        (StatusCode::UNAUTHORIZED, render(&Login { refused: true })).into_response()
    }
}

pub async fn leave() -> impl IntoResponse {
    ([(SET_COOKIE, Admin::logout_cookie())], Redirect::to("/login"))
}
