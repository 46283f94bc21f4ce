//! Extracts a request's parameters, and rejects invalid ones with an error page.

use axum::extract::{FromRequest, Request};
use serde::de::DeserializeOwned;

use super::error::PageError;
use crate::ops::error::Error;

/// The query of a GET, or the form of a POST.
pub struct Params<T>(pub T);

impl<T: DeserializeOwned, S: Send + Sync> FromRequest<S> for Params<T> {
    type Rejection = PageError;

    async fn from_request(request: Request, state: &S) -> Result<Self, PageError> {
        let params = if request.method().is_safe() {
            serde_urlencoded::from_str(request.uri().query().unwrap_or_default())
                .map_err(|error| error.to_string())
        } else {
            axum::Form::<T>::from_request(request, state)
                .await
                .map(|form| form.0)
                .map_err(|rejection| rejection.body_text())
        };
        params
            .map(Self)
            .map_err(|message| PageError(Error::invalid(message)))
    }
}
