//! Records the dashboard's forms, so that each is applied once, and its outcome is shown once, on any replica.

use std::time::Duration;

use super::transaction::Txn;
use crate::store::error::Result;
use crate::store::sql::params;

const KEPT_FOR: Duration = Duration::from_hours(1);

/// Returns whether the form is new. If it is not, its outcome is due to be shown again, because the browser
/// abandoned the first answer when it sent the form again.
///
/// It also forgets old forms, which is what bounds the table.
pub async fn start(txn: &mut Txn<'_>, id: &str) -> Result<bool> {
    let now = txn.now;
    txn.db.execute(
        "DELETE FROM submissions WHERE started_at < $1",
        &params![now - KEPT_FOR],
    )?;
    txn.db.execute(
        "UPDATE submissions SET shown = 0 WHERE id = $1",
        &params![id],
    )?;
    let statement = "INSERT INTO submissions (id, started_at) VALUES ($1, $2) ON CONFLICT DO NOTHING RETURNING id";
    let inserted = txn
        .sql()
        .value::<String>(statement, &params![id, now])
        .await?;
    Ok(inserted.is_some())
}

/// Without an outcome, the form is forgotten, so that it can be sent again.
pub fn finish(txn: &mut Txn, id: &str, outcome: Option<&str>) -> Result<()> {
    match outcome {
        Some(outcome) => txn.db.execute(
            "UPDATE submissions SET outcome = $2 WHERE id = $1",
            &params![id, outcome],
        ),
        None => txn
            .db
            .execute("DELETE FROM submissions WHERE id = $1", &params![id]),
    }
}

pub async fn take_outcome(txn: &mut Txn<'_>, id: &str) -> Result<Option<String>> {
    let statement = "UPDATE submissions SET shown = 1 WHERE id = $1 AND shown = 0 AND outcome IS NOT NULL RETURNING outcome";
    txn.sql().value(statement, &params![id]).await
}
