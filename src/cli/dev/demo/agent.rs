//! The demo's sample agent, which posts events as Omnara does.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use bytes::Bytes;
use serde_json::Value;

use crate::cli::dev::{samples, send};
use crate::http::client::Client;
use crate::model::{TOOL_CALL_UPDATE, random_id};
use crate::source::{Source, TestEvent};
use crate::time::Clock;

#[derive(Default)]
pub struct SentEvent {
    pub id: String,
    pub body: Bytes,
}

pub struct Agent {
    pub client: Client,
    pub source: Source,
    pub id: String,
    pub sequence: usize,
    pub acknowledged: HashSet<String>,
    pub duplicates: usize,
}

impl Agent {
    pub async fn emit(&mut self, event_type: &str) -> Result<SentEvent> {
        self.sequence += usize::from(event_type != TOOL_CALL_UPDATE);
        let id = random_id("msg");
        let body = Bytes::from(samples::event(event_type, &self.id, self.sequence));
        self.post(&id, body.clone())
            .await
            .map(|_| SentEvent { id, body })
    }

    /// Announces that a call of this tool is ready.
    pub async fn call_tool(&mut self, name: &str) -> Result<()> {
        let mut event: Value =
            serde_json::from_str(&samples::event(TOOL_CALL_UPDATE, &self.id, 0))?;
        event["data"]["name"] = name.into();
        self.post(&random_id("msg"), event.to_string().into())
            .await
            .map(drop)
    }

    pub async fn post(&mut self, id: &str, body: Bytes) -> Result<String> {
        let (status, response) = send::post(
            &self.client,
            &self.source,
            &TestEvent {
                id,
                event_type: "",
                now: Clock::default().timestamp(),
            },
            body,
        )
        .await?;
        ensure!(
            status.is_success(),
            "the relay answered {status}: {response}"
        );
        self.acknowledged.insert(id.to_owned());
        self.duplicates +=
            usize::from(serde_json::from_str::<Value>(&response)?["duplicate"] == true);
        Ok(response)
    }
}
