//! Reads what has become of a form that was sent from the dashboard.

use crate::store::error::Result;
use crate::store::sql::{Row, Sql, params};

#[derive(Debug, PartialEq, Eq)]
pub enum Submission {
    /// It has not been started, has failed, or has been forgotten.
    Unknown,
    Running,
    Finished,
}

pub async fn state(sql: &mut Sql, id: &str) -> Result<Submission> {
    let statement = "SELECT outcome FROM submissions WHERE id = $1";
    let read = |row: &mut Row| row.take::<Option<String>>();
    Ok(match sql.one(statement, &params![id], read).await? {
        None => Submission::Unknown,
        Some(None) => Submission::Running,
        Some(Some(_)) => Submission::Finished,
    })
}
