//! The threads on which SQLite is read.
//!
//! They are apart from the runtime's blocking threads, which multiply under a burst, each with memory of its own.

use std::time::Duration;

use tokio::runtime::{Builder, Runtime};

use crate::store::error::{Error, Result};

const READ_THREADS: usize = 8;
/// The pool gives work to its idle threads in turn. With a long timeout, a few reads a second would keep every thread
/// alive, and each thread holds memory.
const IDLE_THREAD_ENDS_AFTER: Duration = Duration::from_millis(50);

/// It is `None` only while it is being dropped.
pub struct ReadThreads(Option<Runtime>);

impl ReadThreads {
    pub fn new() -> Result<Self> {
        let runtime = Builder::new_current_thread()
            .max_blocking_threads(READ_THREADS)
            .thread_keep_alive(IDLE_THREAD_ENDS_AFTER)
            .thread_name("store-reader")
            .build()
            .map_err(|error| Error::Failed(format!("cannot start a thread: {error}")))?;
        Ok(Self(Some(runtime)))
    }

    pub async fn run<T: Send + 'static>(
        &self,
        read: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let runtime = self.0.as_ref().ok_or(Error::Stopped)?;
        runtime
            .spawn_blocking(read)
            .await
            .unwrap_or(Err(Error::Stopped))
    }
}

impl Drop for ReadThreads {
    fn drop(&mut self) {
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}
