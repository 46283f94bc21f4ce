//! Renders a failed operation as an HTML page, where the API would return JSON.

use askama::Template;
use axum::response::{IntoResponse, Response};
use http::StatusCode;

use super::format;
use super::page::{Layout, render};
use crate::ops::error::Error;

pub type PageResult = Result<Response, PageError>;

pub struct PageError(pub Error);

impl<E: Into<Error>> From<E> for PageError {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

#[derive(Template)]
#[template(path = "error.html")]
struct ErrorPage {
    layout: Layout,
    title: &'static str,
    message: String,
}

impl IntoResponse for PageError {
    fn into_response(self) -> Response {
        let (status, _) = self.0.status_and_code();
        let title = match status {
            StatusCode::FORBIDDEN => "Not allowed",
            StatusCode::NOT_FOUND => "Not found",
            StatusCode::SERVICE_UNAVAILABLE => "The store is unavailable",
            _ => "The request failed",
        };
        let page = ErrorPage {
            layout: Layout::default(),
            title,
            message: format::sentence(&self.0.message()),
        };
        (status, render(&page)).into_response()
    }
}

pub fn wrong_method() -> PageError {
    PageError(Error::MethodNotAllowed(
        "this page does not accept that HTTP method: go back, and use the page's buttons",
    ))
}

pub fn no_such_page() -> PageError {
    PageError(Error::not_found(
        "there is no such page. If this is a webhook, send it to the ingest listener instead",
    ))
}
