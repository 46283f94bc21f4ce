//! The requests that running a custom tool call needs: fetching the call, and posting its result.
//!
//! None is retried here, because the caller schedules that. While a `Retry-After` lasts, a request fails
//! without being sent.

use bytes::Bytes;
use http::StatusCode;
use parking_lot::Mutex;

use super::api::{Cursor, Page};
use super::project::{Error, Project, Response, path_segment};
use crate::json;
use crate::model::Posted;
use crate::time::{Clock, Timestamp, Uptime};

/// A completed call's result is sought in this many pages of its agent's newest events.
const RESULT_PAGES: usize = 5;

/// Names a call in Omnara's routes.
#[derive(Clone, Debug, PartialEq)]
pub struct CallId {
    pub agent: String,
    pub call: String,
}

impl CallId {
    fn agent_calls_path(&self) -> String {
        format!("agents/{}/tool-calls", path_segment(&self.agent))
    }

    pub fn path(&self) -> String {
        format!("{}/{}", self.agent_calls_path(), path_segment(&self.call))
    }
}

/// A call as Omnara has it now.
pub struct CurrentCall {
    pub state: String,
    pub is_custom: bool,
    pub name: String,
    /// The whole input, as the JSON that Omnara sent.
    pub input: String,
    /// For a completed call: `succeeded`, `failed`, `denied` or `canceled`.
    pub outcome: Option<String>,
    pub created_at: Option<Timestamp>,
    pub completed_at: Option<Timestamp>,
}

impl CurrentCall {
    pub fn parse(item: &str) -> Option<Self> {
        let names = [
            "state",
            "type",
            "name",
            "input",
            "outcome",
            "created_at",
            "completed_at",
        ];
        let [state, kind, name, input, outcome, created_at, completed_at] =
            json::fields(item, names)?;
        let time = |field| Timestamp::parse_rfc3339(&json::string(field)?);
        Some(Self {
            outcome: json::string(outcome).map(Into::into),
            created_at: time(created_at),
            completed_at: time(completed_at),
            state: json::string(state)?.into(),
            is_custom: json::string(kind).is_none_or(|kind| kind == "custom"),
            name: json::string(name).unwrap_or_default().into(),
            input: input.map_or("{}", |input| input.get()).into(),
        })
    }
}

pub struct ToolCalls {
    project: Project,
    /// Omnara limits reads and writes separately, so each has its own `Retry-After`.
    reads_not_before: Mutex<Uptime>,
    writes_not_before: Mutex<Uptime>,
}

impl ToolCalls {
    pub fn new(project: Project) -> Self {
        Self {
            project,
            reads_not_before: Mutex::default(),
            writes_not_before: Mutex::default(),
        }
    }

    pub fn project_id(&self) -> &str {
        &self.project.id
    }

    /// Returns `None` if the project has no such call. The error is `Invalid` or `Refused` only if other requests succeed.
    pub async fn fetch(&self, id: &CallId, clock: &Clock) -> Result<Option<CurrentCall>, Error> {
        match self.get(&id.path(), &[], clock).await {
            Ok(body) => CurrentCall::parse(&json::text(&body))
                .map(Some)
                .ok_or_else(|| Error::unexpected("a tool call")),
            Err(Error::NotFound(_)) => self.find_in_list(id, clock).await,
            Err(error @ (Error::Invalid(_) | Error::Refused(_))) => {
                self.check_project(clock).await.and(Err(error))
            }
            Err(error) => Err(error),
        }
    }

    /// A wrong project or token gets the same answers as a wrong call does, but it gets them for every request.
    async fn check_project(&self, clock: &Clock) -> Result<(), Error> {
        match self.get("agents", &[("limit", "1")], clock).await {
            Err(Error::Invalid(answer)) => {
                Err(Error::Failed(format!("{answer}: check org and project")))
            }
            Err(Error::Refused(answer)) => Err(Error::Failed(answer)),
            agents => agents.map(drop),
        }
    }

    /// The content blocks of a completed call's result, as JSON, if that is among its agent's newest events.
    pub async fn find_result(&self, id: &CallId, clock: &Clock) -> Result<Option<String>, Error> {
        let path = format!("agents/{}/events", path_segment(&id.agent));
        let mut before = 0;
        for _ in 0..RESULT_PAGES {
            let query = [("before_sequence", &*before.to_string()), ("limit", "100")];
            let page = Page::parse(&self.get(&path, &query, clock).await?)?;
            for event in page.data.iter().rev() {
                let names = ["event_kind", "tool_call_id", "content_blocks", "sequence"];
                let [kind, call, blocks, sequence] =
                    json::fields(event.get(), names).unwrap_or_default();
                if json::string(kind).as_deref() == Some("tool_result")
                    && json::string(call).as_deref() == Some(&id.call)
                {
                    return Ok(Some(blocks.map_or("[]", |blocks| blocks.get()).into()));
                }
                before = json::integer(sequence).unwrap_or(before);
            }
            if !page.has_more {
                break;
            }
        }
        Ok(None)
    }

    /// Older servers have no route for one call.
    async fn find_in_list(&self, id: &CallId, clock: &Clock) -> Result<Option<CurrentCall>, Error> {
        let mut cursor = Cursor::default();
        loop {
            let query = cursor.query(&[("type", "custom")]);
            let page = match self.get(&id.agent_calls_path(), &query, clock).await {
                Err(Error::NotFound(_)) => return self.check_project(clock).await.map(|()| None),
                body => Page::parse(&body?)?,
            };
            let is_wanted = |item: &&str| {
                json::fields(item, ["id"])
                    .and_then(|[it]| json::string(it))
                    .as_deref()
                    == Some(&id.call)
            };
            let found = page.data.iter().map(|item| item.get()).find(is_wanted);
            cursor.advance(&page)?;
            if found.is_some() || !cursor.has_more() {
                return Ok(found.and_then(CurrentCall::parse));
            }
        }
    }

    /// An error means that the same result should be posted again later.
    pub async fn post_result(
        &self,
        id: &CallId,
        result: Bytes,
        clock: &Clock,
    ) -> Result<Posted, Error> {
        let path = format!("{}/result", id.path());
        let response = self.request(&path, &[], Some(result), clock).await?;
        let field = |name| self.project.error_field(&response, name);
        let completed = || Posted::NotNeeded("Omnara had a result for the call already".into());
        match response.status.as_u16() {
            200..300 => Ok(Posted::Taken),
            409 if field("code") == "tool_call_already_completed" => Ok(completed()),
            // Older servers answer `conflict` for a completed call too, so only the call itself can tell.
            404 | 409 => match self.fetch(id, clock).await? {
                None => Ok(Posted::NotNeeded("Omnara no longer has the call".into())),
                Some(call) if call.state == "completed" => Ok(completed()),
                Some(call) if !call.is_custom => {
                    Ok(Posted::NotNeeded("Omnara runs this tool itself".into()))
                }
                Some(_) => Err(self.project.error_for(&response)),
            },
            status @ (400 | 413 | 422) => Ok(Posted::Refused(format!(
                "Omnara refused the result with {status} {}: {}",
                field("code"),
                field("error")
            ))),
            403 => Err(Error::Failed(
                "answered 403 to a tool result: its token needs the operator role".into(),
            )),
            _ => Err(self.project.error_for(&response)),
        }
    }

    async fn get(
        &self,
        path: &str,
        query: &[(&str, &str)],
        clock: &Clock,
    ) -> Result<Vec<u8>, Error> {
        let response = self.request(path, query, None, clock).await?;
        match response.status {
            StatusCode::OK => Ok(response.body),
            _ => Err(self.project.error_for(&response)),
        }
    }

    async fn request(
        &self,
        path: &str,
        query: &[(&str, &str)],
        body: Option<Bytes>,
        clock: &Clock,
    ) -> Result<Response, Error> {
        let not_before = match body {
            Some(_) => &self.writes_not_before,
            None => &self.reads_not_before,
        };
        let pause = not_before.lock().since(clock.uptime());
        if !pause.is_zero() {
            return Err(Error::paused(pause));
        }
        let response = self.project.request(path, query, body, clock).await?;
        if let Some(wait) = response.retry_after {
            *not_before.lock() = clock.uptime() + wait;
        }
        Ok(response)
    }
}
