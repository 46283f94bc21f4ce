//! Stores what an app says about a tool call: its result, or that it is still working.
//!
//! A result is written in the transaction that takes its delivery out of the lane's reach, so a call whose
//! result is stored is never sent to the app again.

use std::sync::Arc;

use futures_util::FutureExt;
use tokio::sync::OwnedMutexGuard;

use super::handle::Agents;
use super::tool_calls;
use crate::model::{CallStage, ResultRecord, ToolResult};
use crate::store::codec::{Encoded, TOOL_RESULTS};
use crate::store::driver::Growth;
use crate::store::error::Result;
use crate::store::rules::delivery::{DeliveryId, DeliveryRow};
use crate::store::sql::params;
use crate::store::tables::deliveries::id_values;
use crate::store::transaction::{Barrier, Change, Txn};

/// A result up to this size may use the space that a full store keeps in reserve.
const SMALL_RESULT: usize = 16 << 10;

/// What became of a result or a report that an app posted to the relay.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Submitted {
    Stored,
    /// The call has a result already, and the first one counts.
    Duplicate,
    /// The call has failed, or was skipped or canceled.
    TooLate,
    UnknownCall,
}

/// A result that is ready to be stored.
pub struct Answer {
    summary: String,
    body: Encoded,
    _turn: Option<OwnedMutexGuard<()>>,
}

pub fn import(
    txn: &mut Txn,
    id: &DeliveryId,
    record: &ResultRecord,
    body: Option<&Encoded>,
) -> Result<()> {
    let codec = TOOL_RESULTS.row(&txn.keyring, &id_values(id));
    let summary = codec.encrypt_optional("summary", record.summary.as_deref())?;
    let note = codec.encrypt_optional("note", record.note.as_deref())?;
    let body = body
        .map(|body| codec.encrypt("body", body.clone()))
        .transpose()?;
    let body = body.as_ref();
    txn.db.execute(
        "INSERT INTO tool_results (event, target, call, stored_at, summary, posted_at, note, body, encoding, failure)
         VALUES ($1, $2, (SELECT $3 WHERE NOT EXISTS (SELECT 1 FROM tool_results WHERE call = $3)), $4, $5, $6, $7, $8, $9, $10)
         ON CONFLICT DO NOTHING",
        &params![id.event, &id.target, record.call.as_ref(), record.stored_at, summary.as_deref(), record.posted_at,
                 note.as_deref(), body.map(|body| &body.bytes), body.and_then(Encoded::stored_encoding), record.failure.as_ref()],
    )
}

/// Stores the result of a call that takes one. An app that has accepted a call can always store a small result.
pub fn store(txn: &mut Txn, row: &mut DeliveryRow, answer: &Answer) -> Result<()> {
    let body_bytes = answer.body.bytes.len();
    if body_bytes > SMALL_RESULT || row.stage != CallStage::Accepted && !txn.db.keeps_history() {
        txn.db.reserve(Growth {
            body_bytes,
            rows: 1,
            ..Growth::default()
        })?;
    }
    save(txn, row, &answer.summary, Some(&answer.body))
}

pub fn save(
    txn: &mut Txn,
    row: &mut DeliveryRow,
    summary: &str,
    body: Option<&Encoded>,
) -> Result<()> {
    row.set_answered();
    let codec = TOOL_RESULTS.row(&txn.keyring, &id_values(&row.id));
    let summary = codec.encrypt_text("summary", summary)?;
    let body = body
        .map(|body| codec.encrypt("body", body.clone()))
        .transpose()?;
    let body = body.as_ref();
    txn.db.execute(
        "INSERT INTO tool_results (event, target, stored_at, summary, body, encoding) VALUES ($1, $2, $3, $4, $5, $6)
         ON CONFLICT (event, target) DO UPDATE SET stored_at = $3, summary = $4, body = $5, encoding = $6",
        &params![row.id.event, &row.id.target, txn.now, &*summary, body.map(|body| &body.bytes), body.and_then(Encoded::stored_encoding)],
    )
}

/// A call, by the dedupe key of its ready event, and the targets that may have it.
struct Call {
    key: String,
    targets: Vec<Arc<str>>,
}

enum Report {
    Result(Answer),
    Progress(Option<String>),
}

async fn submit(txn: &mut Txn<'_>, call: &Call, report: &Report) -> Result<Submitted> {
    let ids = tool_calls::deliveries_by_key(txn.sql(), &call.key, &call.targets).await?;
    let locked = txn.lock_with_queues(&ids).await?;
    let rows: Vec<_> = locked.into_iter().map(|locked| locked.row).collect();
    let open = rows.iter().filter(|row| row.takes_result());
    let submitted = match open.max_by_key(|row| (row.runs, &row.id)) {
        Some(row) => apply(txn, Change::new(row.clone()), report)?,
        None if rows.is_empty() => Submitted::UnknownCall,
        None if rows
            .iter()
            .any(|row| row.stage == CallStage::Answered && row.gave_up.is_none()) =>
        {
            Submitted::Duplicate
        }
        None => Submitted::TooLate,
    };
    txn.advance_queues(Barrier::Keep).await?;
    Ok(submitted)
}

fn apply(txn: &mut Txn<'_>, mut change: Change, report: &Report) -> Result<Submitted> {
    let Change { before, after } = &mut change;
    let submitted = match report {
        Report::Result(answer) => store(txn, after, answer).map(|()| Submitted::Stored)?,
        Report::Progress(_) if !after.report_progress(txn.now) => Submitted::TooLate,
        Report::Progress(message) => {
            let message = TOOL_RESULTS
                .row(&txn.keyring, &id_values(&after.id))
                .encrypt_optional("summary", message.as_deref())?;
            txn.db.execute(
                "INSERT INTO tool_results (event, target, summary) VALUES ($1, $2, $3)
                 ON CONFLICT (event, target) DO UPDATE SET summary = $3",
                &params![after.id.event, &after.id.target, message.as_deref()],
            )?;
            Submitted::Stored
        }
    };
    if before.state.awaits_attempt() {
        txn.invalidate(&before.id);
    }
    txn.update_deliveries(vec![change])?;
    Ok(submitted)
}

impl Agents {
    pub(super) async fn encode_result(&self, result: ToolResult) -> Result<Answer> {
        let body = self.backend.compress(result.body).await?;
        let _turn = match body.bytes.len() > SMALL_RESULT {
            true => Some(self.one_large_result.clone().lock_owned().await),
            false => None,
        };
        Ok(Answer {
            summary: result.summary,
            body,
            _turn,
        })
    }

    /// Stores a result that an app has posted, for the call whose ready event has the dedupe key `key`.
    pub async fn submit_result(
        &self,
        key: String,
        targets: Vec<Arc<str>>,
        result: ToolResult,
    ) -> Result<Submitted> {
        let report = Report::Result(self.encode_result(result).await?);
        self.submit(Call { key, targets }, report).await
    }

    /// Records that an app is still working on the call whose ready event has the dedupe key `key`.
    pub async fn submit_progress(
        &self,
        key: String,
        targets: Vec<Arc<str>>,
        message: Option<String>,
    ) -> Result<Submitted> {
        self.submit(Call { key, targets }, Report::Progress(message))
            .await
    }

    async fn submit(&self, call: Call, report: Report) -> Result<Submitted> {
        let write = self.backend.write((call, report), |txn, (call, report)| {
            submit(txn, call, report).boxed()
        });
        write.await
    }
}
