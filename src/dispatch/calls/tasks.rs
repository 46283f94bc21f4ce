//! Runs futures side by side without spawning them, so that they end with their owner and the simulator can poll them.

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::mpsc::UnboundedReceiver;

/// Returns once the channel is closed and every task has ended.
pub async fn run_all(mut new_tasks: UnboundedReceiver<impl Future<Output = ()>>) {
    let mut tasks = FuturesUnordered::new();
    loop {
        tokio::select! {
            biased;
            Some(task) = new_tasks.recv() => tasks.push(task),
            Some(()) = tasks.next() => {}
            else => return,
        }
    }
}
