//! Supervises the relay's long-running tasks.
//!
//! A worker must run until it is told to stop. One that ends earlier has hit a bug or a failing disk, so the whole
//! relay fails instead of running without it.

use futures_util::future::select_all;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::error::Error;

#[derive(Default)]
pub struct Workers(Vec<Worker>);

struct Worker {
    name: &'static str,
    stop: CancellationToken,
    ended: CancellationToken,
    _task: AbortOnDropHandle<()>,
}

impl Workers {
    pub fn spawn<F: Future<Output = ()> + Send + 'static>(
        &mut self,
        name: &'static str,
        work: impl FnOnce(CancellationToken) -> F,
    ) {
        let stop = CancellationToken::new();
        let ended = CancellationToken::new();
        let work = work(stop.clone());
        let on_exit = ended.clone().drop_guard();
        let task = tokio::spawn(async move {
            let _on_exit = on_exit;
            work.await;
        });
        self.0.push(Worker {
            name,
            stop,
            ended,
            _task: AbortOnDropHandle::new(task),
        });
    }

    pub async fn watch_until<T>(&self, until: impl Future<Output = T>) -> Result<T, Error> {
        let first_to_end = select_all(
            self.0
                .iter()
                .map(|worker| Box::pin(worker.ended.cancelled())),
        );
        tokio::select! {
            reason = until => Ok(reason),
            ((), index, _) = first_to_end => Err(Error::failed(format!(
                "{} stopped unexpectedly, which is a bug unless the log names a cause. Every acknowledged event is stored: start the relay again",
                self.0[index].name
            ))),
        }
    }

    pub async fn stop_together(&self) {
        self.0.iter().for_each(|worker| worker.stop.cancel());
        self.stop_in_order().await;
    }

    pub async fn stop_in_order(&self) {
        for worker in &self.0 {
            worker.stop.cancel();
            worker.ended.cancelled().await;
        }
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.0.iter().for_each(|worker| worker.stop.cancel());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_worker_that_panics_ends_the_relay_with_an_error_that_names_it() {
        let mut workers = Workers::default();
        workers.spawn("ingest", CancellationToken::cancelled_owned);
        workers.spawn("delivery", |_| async { panic!("a bug") });
        let error = workers
            .watch_until(std::future::pending::<()>())
            .await
            .unwrap_err();
        assert!(
            error
                .to_string()
                .starts_with("delivery stopped unexpectedly"),
            "{error}"
        );
        assert!(!error.is_misconfiguration());
    }
}
