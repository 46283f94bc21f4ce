//! The demo's stand-in for Omnara's API, which has one tool call and takes its result.

use std::sync::Arc;

use anyhow::Result;
use bytes::Bytes;
use http::{Method, Request, Response, StatusCode};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use serde_json::json;
use tokio::sync::watch;

use crate::http::Peer;
use crate::http::server::Handler;

#[derive(Clone)]
pub struct Omnara {
    tool: &'static str,
    result: watch::Sender<Option<String>>,
}

impl Omnara {
    pub fn new(tool: &'static str) -> Self {
        Self {
            tool,
            result: watch::Sender::default(),
        }
    }

    pub async fn wait_for_result(&self) -> Result<String> {
        let mut result = self.result.subscribe();
        let posted = result.wait_for(Option::is_some).await?;
        Ok(posted.clone().unwrap_or_default())
    }
}

impl Handler for Omnara {
    type Body = Full<Bytes>;

    async fn handle(self, request: Request<Incoming>, _: Arc<Peer>) -> Response<Self::Body> {
        if request.method() == Method::GET {
            let state = if self.result.borrow().is_some() {
                "completed"
            } else {
                "ready"
            };
            let call = json!({ "type": "custom", "state": state, "name": self.tool, "input": { "order": 1042 } });
            return Response::new(call.to_string().into());
        }
        let body = request.collect().await.unwrap_or_default().to_bytes();
        self.result
            .send_replace(Some(String::from_utf8_lossy(&body).into()));
        let mut response = Response::default();
        *response.status_mut() = StatusCode::CREATED;
        response
    }
}
