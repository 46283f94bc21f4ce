//! Turns a failed operation into the API's JSON error response.

use axum::Json;
use axum::response::{IntoResponse, Response};

use crate::ops::error::Error;
use crate::ops::views::{Diagnostic, ErrorBody, ErrorDetail};

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        with_diagnostics(self, Vec::new())
    }
}

pub fn with_diagnostics(error: Error, diagnostics: Vec<Diagnostic>) -> Response {
    let (status, code) = error.status_and_code();
    let error = ErrorDetail {
        code,
        reason: error.reason(),
        message: error.message(),
    };
    (status, Json(ErrorBody { error, diagnostics })).into_response()
}

pub fn wrong_method() -> Error {
    Error::MethodNotAllowed(
        "this route does not accept that method: use GET to read, and POST to change",
    )
}

pub fn no_such_route() -> Error {
    Error::not_found("there is no such route: /api/v1/openapi.json lists them")
}
