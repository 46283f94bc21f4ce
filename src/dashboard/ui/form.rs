//! Applies a form once, however often it is sent, and redirects to its outcome.
//!
//! Each page has a random nonce, which its forms carry. A form that comes again with the same nonce and the same
//! fields, as it does after a double click, gets the outcome of the first. A form with no nonce is always applied.

use std::sync::Arc;

use axum::extract::{FromRequest, Request};
use axum::response::{IntoResponse, Redirect};
use bytes::Bytes;
use futures_util::FutureExt;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

use super::error::{PageError, PageResult};
use super::notice::{self, Notice};
use super::page::{local_path, new_nonce};
use crate::ops::Ops;
use crate::ops::error::{Error, Result};
use crate::store;

/// A refresh between two clicks can change these fields, although the user means the same action.
const CHANGING_FIELDS: [&str; 2] = ["state", "back"];

pub struct Form<T = NoFields>(pub Submit, pub T);

#[derive(Deserialize)]
pub struct NoFields {}

#[derive(Deserialize)]
struct CommonFields {
    nonce: Option<String>,
    back: Option<String>,
}

/// The right to apply one form.
pub struct Submit {
    ops: Arc<Ops>,
    id: String,
    /// The page to return to, if the form names one.
    back: Option<String>,
}

impl<T: DeserializeOwned> FromRequest<Arc<Ops>> for Form<T> {
    type Rejection = PageError;

    async fn from_request(
        request: Request,
        ops: &Arc<Ops>,
    ) -> std::result::Result<Self, PageError> {
        let uri = request.uri().to_string();
        let body = Bytes::from_request(request, ops).await;
        let body = body.map_err(|rejection| Error::invalid(rejection.body_text()))?;
        let invalid = |error: serde_urlencoded::de::Error| Error::invalid(error.to_string());
        let common: CommonFields = serde_urlencoded::from_bytes(&body).map_err(invalid)?;
        let mut identity: Vec<_> = url::form_urlencoded::parse(&body).collect();
        identity.retain(|(name, _)| !CHANGING_FIELDS.contains(&&**name));
        let submit = Submit {
            ops: ops.clone(),
            id: match common.nonce {
                Some(_) => hex::encode(&Sha256::digest(format!("{uri} {identity:?}"))[..16]),
                None => new_nonce(),
            },
            back: common.back.map(|path| local_path(&path).into()),
        };
        Ok(Self(
            submit,
            serde_urlencoded::from_bytes(&body).map_err(invalid)?,
        ))
    }
}

impl Submit {
    /// As [`Self::apply`], but returns to the page `confirmation` if more would be changed than it showed.
    pub async fn apply_previewed(
        self,
        back: &str,
        confirmation: &str,
        action: impl Future<Output = Result<Notice>> + Send + 'static,
    ) -> PageResult {
        match self.apply(back, action).await {
            Err(PageError(Error::PreviewOutdated)) => {
                Ok(Redirect::to(confirmation).into_response())
            }
            result => result,
        }
    }

    /// Runs `action`, unless this form has been sent before, and redirects to `back` with its notice.
    ///
    /// The action has its own task, because a second click closes the connection of the first. One that fails
    /// is forgotten, so that it can be tried again.
    pub async fn apply(
        self,
        back: &str,
        action: impl Future<Output = Result<Notice>> + Send + 'static,
    ) -> PageResult {
        let back = self.back.clone().unwrap_or(back.into());
        let action = action.boxed();
        let task = tokio::spawn(async move {
            if !self.ops.start_form(&self.id).await? {
                return Ok(self.id + notice::REPEATED);
            }
            // The action's own result matters more than a failure to record it.
            match action.await {
                Ok(notice) => _ = notice.save(&self.ops, &self.id).await,
                Err(error) => {
                    _ = self.ops.finish_form(&self.id, None).await;
                    return Err(error);
                }
            }
            Ok(self.id)
        });
        let notice = task.await.unwrap_or(Err(store::Error::Stopped.into()))?;
        Ok(Redirect::to(&notice::link_to(&back, &notice)).into_response())
    }
}
