//! Request extractors that reject bad input with the API's JSON error. Axum's own reject it in plain text.

use axum::Json;
use axum::body::HttpBody;
use axum::extract::{FromRequest, FromRequestParts, Path, Request};
use http::StatusCode;
use http::request::Parts;
use serde::de::DeserializeOwned;

use crate::ops::error::{Error, Result};

/// A deserialized query string.
pub struct Query<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Query<T> {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        serde_urlencoded::from_str(parts.uri.query().unwrap_or_default())
            .map(Self)
            .map_err(Error::invalid)
    }
}

/// The one variable in a route's path.
pub struct PathParam(pub String);

impl<S: Send + Sync> FromRequestParts<S> for PathParam {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let path = Path::from_request_parts(parts, state).await;
        path.map(|Path(name)| Self(name))
            .map_err(|rejection| Error::invalid(rejection.body_text()))
    }
}

/// A deserialized request body. It must be a JSON object, because serde would also read a struct from an
/// array.
pub struct JsonBody<T>(pub T);

impl<T: DeserializeOwned, S: Send + Sync> FromRequest<S> for JsonBody<T> {
    type Rejection = Error;

    async fn from_request(request: Request, state: &S) -> Result<Self> {
        let to_error = |rejection: axum::extract::rejection::JsonRejection| {
            let status = Some(rejection.status())
                .filter(|&status| status != StatusCode::UNPROCESSABLE_ENTITY);
            Error::UnreadableBody(
                status.unwrap_or(StatusCode::BAD_REQUEST),
                rejection.body_text(),
            )
        };
        let Json(object) = Json::<serde_json::Map<_, _>>::from_request(request, state)
            .await
            .map_err(to_error)?;
        serde_path_to_error::deserialize(serde_json::Value::from(object))
            .map(Self)
            .map_err(Error::invalid)
    }
}

/// A [`JsonBody`] whose fields all have defaults, so that a request may have no body at all.
pub struct OptionalJsonBody<T>(pub T);

impl<T: DeserializeOwned + Default, S: Send + Sync> FromRequest<S> for OptionalJsonBody<T> {
    type Rejection = Error;

    async fn from_request(request: Request, state: &S) -> Result<Self> {
        if request.body().is_end_stream() {
            return Ok(Self(T::default()));
        }
        Ok(Self(JsonBody::from_request(request, state).await?.0))
    }
}
