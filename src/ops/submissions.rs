//! Records which of the dashboard's forms have been applied, so that any replica applies each one only once.

use std::time::Duration;

use super::error::{Error, Result};
use super::handle::Ops;
use crate::store::Submission;

const POLL_INTERVAL: Duration = Duration::from_millis(50);
const LONGEST_WAIT: Duration = Duration::from_mins(2);

impl Ops {
    /// Returns true if the form must be applied, or false once an earlier copy of it has been.
    pub async fn start_form(&self, id: &str) -> Result<bool> {
        let store = &self.store.admin;
        let wait = async {
            while !store.start_submission(id.into()).await? {
                loop {
                    match store.submission(id.into()).await? {
                        Submission::Finished => return Ok(false),
                        Submission::Unknown => break,
                        Submission::Running => tokio::time::sleep(POLL_INTERVAL).await,
                    }
                }
            }
            Ok(true)
        };
        tokio::time::timeout(LONGEST_WAIT, wait)
            .await
            .unwrap_or(Err(Error::FormRunning))
    }

    /// Without an outcome the form is forgotten, so that it can be sent again.
    pub async fn finish_form(&self, id: &str, outcome: Option<String>) -> Result<()> {
        Ok(self
            .store
            .admin
            .finish_submission(id.into(), outcome)
            .await?)
    }

    /// Gives a form's outcome once.
    pub async fn take_form_outcome(&self, id: &str) -> Result<Option<String>> {
        Ok(self.store.admin.take_outcome(id.into()).await?)
    }

    pub async fn check_store_answers(&self) -> Result<()> {
        Ok(self.store.admin.identity().await.map(drop)?)
    }
}
