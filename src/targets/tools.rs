//! The `omnara-tools` kind of target, which runs a custom tool call as one request to the app.
//!
//! A call is first prepared, which runs nothing: Omnara must say that it is still ready, and the app must answer a probe.
//! `dispatch::calls` then stores its start, runs it, stores how it ended, and posts its result.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use http::header::{CONNECTION, CONTENT_ENCODING, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, Method, Request};
use schemars::JsonSchema;
use serde::Deserialize;

use super::configured::Mode;
use super::context::Context;
use super::forwarding::Forwarding;
use super::kind::Kind;
use super::tool_answer::{self, EndedRun};
use super::tool_runner::{PreparedCall, Tools, Unprepared};
use super::transport::{Connection, Upstream};
use super::upstream::{BodyLimit, HttpUpstream};
use crate::error::Error;
use crate::model::{Delivery, GiveUp, Outcome, Posted, TOOLS_KIND, Unreachable};
use crate::omnara::completion::{CompletedBy, completed_by};
use crate::omnara::project::{self, Project};
use crate::omnara::ready_call::{ReadyCall, ServedTools};
use crate::omnara::result::MAX_RESULT_BYTES;
use crate::omnara::settings::OmnaraApi;
use crate::omnara::tool_calls::{CallId, CurrentCall, ToolCalls};
use crate::settings::values::At;
use crate::time::Clock;

/// An app that takes longer than this to answer the probe before a call is taken to be busy, and not down.
const PROBE_PATIENCE: Duration = Duration::from_secs(2);
const CLOSE: HeaderValue = HeaderValue::from_static("close");

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// For kind "omnara-tools": the names of the tools that it serves. `*` is a wildcard. Default: every custom tool.
    tools: Option<At<Vec<String>>>,
    #[serde(default)]
    omnara: OmnaraApi,
    /// For kind "omnara-tools": the tools that may run more than once, or true for all of them. Default false.
    idempotent: Option<Idempotent>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(
    untagged,
    expecting = "write true, false, or a list of tools such as [\"look_up_*\"]"
)]
enum Idempotent {
    All(bool),
    Tools(Vec<String>),
}

impl Kind for Settings {
    const NAME: &str = TOOLS_KIND;

    fn build(self, context: &mut Context) -> Result<Mode, Error> {
        let no_tools = self.tools.clone().filter(|tools| tools.is_empty());
        context.reader.refuse(
            &no_tools,
            "with an empty list this target would take nothing: name some, or remove the line",
        )?;
        Ok(Mode::Tools(Arc::new(HttpTools {
            omnara: ToolCalls::new(self.project(context)?),
            upstream: context.http_upstream()?,
            forwarding: context.forwarding(None, None)?,
            served: ServedTools(self.tools.as_deref().cloned()),
            idempotent: ServedTools(match self.idempotent {
                Some(Idempotent::All(true)) => None,
                Some(Idempotent::Tools(tools)) => Some(tools),
                Some(Idempotent::All(false)) | None => Some(Vec::new()),
            }),
        })))
    }
}

impl Settings {
    /// The project whose calls the target runs.
    fn project(&self, context: &Context) -> Result<Project, Error> {
        let none = OmnaraApi::default();
        let mut projects = Vec::new();
        for source in context
            .taken
            .iter()
            .filter(|source| source.kind.is_omnara())
        {
            let inherited = context.omnara_apis.get(&source.name).unwrap_or(&none);
            let project = self.omnara.project(
                context.reader,
                inherited,
                "the tools target's Omnara token",
            )?;
            projects.push(project.ok_or_else(|| context.error("needs Omnara's API: add omnara = { token = \"env:OMNARA_API_KEY\", org = \"…\", project = \"…\" }, or give its source a backfill table"))?);
        }
        let project = projects.pop().ok_or_else(|| {
            context.error("runs Omnara's tool calls, so it must take a source of kind \"omnara\"")
        })?;
        if context.reader.reads_secrets() && projects.iter().any(|other| other.id != project.id) {
            return Err(context.error(
                "takes sources of several Omnara projects: give each project a target of its own",
            ));
        }
        Ok(project)
    }
}

struct HttpTools {
    upstream: HttpUpstream,
    forwarding: Forwarding,
    omnara: ToolCalls,
    served: ServedTools,
    /// The tools that may run more than once.
    idempotent: ServedTools,
}

#[async_trait]
impl Tools for HttpTools {
    fn upstream(&self) -> &dyn Upstream {
        &self.upstream
    }

    fn served(&self) -> ServedTools {
        self.served.clone()
    }

    fn project_id(&self) -> &str {
        self.omnara.project_id()
    }

    /// Any answer will do, other than those that a proxy gives for an app that is down.
    async fn probe(&self) -> Result<(), Unreachable> {
        let HttpUpstream {
            client,
            headers,
            timeout,
            ..
        } = &self.upstream;
        let mut request = Request::new(Bytes::new());
        *request.method_mut() = Method::OPTIONS;
        *request.uri_mut() = self.upstream.uri().clone();
        *request.headers_mut() = headers.clone();
        request.headers_mut().insert(CONNECTION, CLOSE);
        let response = client.send_once(request, Connection::New, *timeout).await;
        match response
            .map_err(|failure| Unreachable(failure.to_string()))?
            .head
            .status
        {
            status if (502..=504).contains(&status.as_u16()) => Err(Unreachable(format!(
                "answered {status} to an OPTIONS request"
            ))),
            _ => Ok(()),
        }
    }

    async fn prepare(
        &self,
        delivery: &Delivery,
        clock: &Clock,
    ) -> Result<PreparedCall, Unprepared> {
        let call = ReadyCall::of(&delivery.stored.event)
            .ok_or(skipped("the event is not a ready tool call"))?;
        let current = self.confirm(&call, clock).await?;
        // A proxy's 502 does not say whether the tool ran, so no call is sent until the app is known to be up.
        if let Ok(Err(Unreachable(error))) =
            tokio::time::timeout(PROBE_PATIENCE, self.probe()).await
        {
            return Err(Unprepared::Failed {
                outcome: Outcome::Unreachable,
                error,
            });
        }
        Ok(PreparedCall {
            is_idempotent: self.idempotent.includes(&current.name),
            body: call.body_with(&current).into(),
            id: call.id,
        })
    }

    async fn run(&self, delivery: &Delivery, call: PreparedCall, clock: &Clock) -> EndedRun {
        let headers = self.headers(delivery, &call, clock);
        let uri = self
            .forwarding
            .uri(self.upstream.uri(), &delivery.stored.event);
        let body_limit = BodyLimit::Whole {
            bytes: MAX_RESULT_BYTES,
            for_status: tool_answer::is_result,
        };
        // If a reused connection broke, it would not be known whether the app had closed it before or after the request.
        let exchange = self
            .upstream
            .post(uri, headers, call.body, Connection::New, body_limit, clock)
            .await;
        tool_answer::interpret(exchange, &self.upstream.redactions)
    }

    async fn post_result(
        &self,
        call: &CallId,
        result: Bytes,
        clock: &Clock,
    ) -> Result<Posted, project::Error> {
        self.omnara.post_result(call, result, clock).await
    }
}

fn skipped(reason: &'static str) -> Unprepared {
    Unprepared::Skipped {
        reason,
        missed_tool: None,
    }
}

fn failed(cause: GiveUp, error: String) -> Unprepared {
    Unprepared::Failed {
        outcome: Outcome::PermanentFailure(cause),
        error,
    }
}

fn on_api_error(error: project::Error) -> Unprepared {
    match error {
        // Other calls can be read, so only this one backs off.
        project::Error::Refused(_) => Unprepared::Failed {
            outcome: Outcome::Unavailable { retry_after: None },
            error: error.to_string(),
        },
        project::Error::Invalid(_) | project::Error::TooLarge => {
            failed(GiveUp::Permanent, error.to_string())
        }
        _ => Unprepared::Failed {
            outcome: Outcome::DependencyUnavailable,
            error: error.to_string(),
        },
    }
}

impl HttpTools {
    /// Returns the call as Omnara has it now, if this target should run it.
    async fn confirm(&self, call: &ReadyCall, clock: &Clock) -> Result<CurrentCall, Unprepared> {
        let Some(current) = self
            .omnara
            .fetch(&call.id, clock)
            .await
            .map_err(on_api_error)?
        else {
            let own = self.project_id();
            return Err(match call.project().filter(|project| project != own) {
                None => skipped("Omnara has no such call"),
                Some(other) => failed(
                    GiveUp::OtherProject,
                    format!(
                        "the call belongs to the project {other}, but this target reads {own}: correct its `omnara.project`, and replay"
                    ),
                ),
            });
        };
        let is_served = current.is_custom && self.served.includes(&current.name);
        match &*current.state {
            // An older server names no tool in its updates, so each tools target is given all of them.
            _ if !is_served && call.name.is_none() => {
                Err(skipped("this target does not serve the tool"))
            }
            "ready" if is_served => Ok(current),
            "ready" => Err(failed(
                GiveUp::Unserved,
                format!("this target no longer serves the tool {}", current.name),
            )),
            "completed" => {
                self.confirm_completed(call, current, is_served, clock)
                    .await
            }
            _ => Err(skipped("the call is no longer ready")),
        }
    }

    async fn confirm_completed(
        &self,
        call: &ReadyCall,
        current: CurrentCall,
        is_served: bool,
        clock: &Clock,
    ) -> Result<CurrentCall, Unprepared> {
        let result = match self.omnara.find_result(&call.id, clock).await {
            Err(error @ project::Error::Failed(_)) => return Err(on_api_error(error)),
            found => found.ok().flatten(),
        };
        match completed_by(&current, result.as_deref()) {
            CompletedBy::Someone => Err(skipped("the call was completed elsewhere")),
            CompletedBy::NotWaiting if is_served => Ok(current),
            CompletedBy::NotWaiting | CompletedBy::Nobody => Err(Unprepared::Skipped {
                reason: "the call was completed elsewhere, perhaps by Omnara itself",
                missed_tool: Some(current.name),
            }),
        }
    }

    fn headers(&self, delivery: &Delivery, call: &PreparedCall, clock: &Clock) -> HeaderMap {
        let mut headers = self
            .forwarding
            .headers(delivery, &call.body, clock.timestamp());
        headers.remove(CONTENT_ENCODING);
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        headers.insert(CONNECTION, CLOSE);
        if let Ok(key) = HeaderValue::from_str(&call.id.call) {
            headers.insert("idempotency-key", key);
        }
        headers
    }
}
