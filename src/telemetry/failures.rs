//! The background tasks that are failing now. Each becomes a diagnostic, so no task fails only in the log.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;

use parking_lot::Mutex;

#[derive(Clone, Default)]
pub struct TaskFailures(Arc<Mutex<BTreeMap<String, String>>>);

/// One task's entry. Dropping it clears the failure, because a task that has ended is no longer failing.
pub struct TaskHealth {
    failures: TaskFailures,
    name: String,
}

impl TaskFailures {
    /// `name` completes the sentence "The relay cannot …", as in "remove old events".
    pub fn task(&self, name: impl Into<String>) -> TaskHealth {
        TaskHealth {
            failures: self.clone(),
            name: name.into(),
        }
    }

    /// The cause of each failure, by the name of its task.
    pub fn current(&self) -> BTreeMap<String, String> {
        self.0.lock().clone()
    }
}

impl TaskHealth {
    pub fn record<T, E: Display>(&self, result: &Result<T, E>) {
        let mut failures = self.failures.0.lock();
        match result {
            Ok(_) => failures.remove(&self.name),
            Err(cause) => failures.insert(self.name.clone(), cause.to_string()),
        };
    }
}

impl Drop for TaskHealth {
    fn drop(&mut self) {
        self.failures.0.lock().remove(&self.name);
    }
}
