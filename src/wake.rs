//! Keeps a future that seldom has work, such as a stop signal, from being polled each time that its busy task wakes up.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};

use futures_util::task::AtomicWaker;

/// Polls its future the first time, and afterwards only if that future's waker has been called.
pub struct WhenWoken<F> {
    future: F,
    signal: Arc<Signal>,
}

struct Signal {
    is_woken: AtomicBool,
    task: AtomicWaker,
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.is_woken.store(true, Ordering::Release);
        self.task.wake();
    }
}

impl<F> WhenWoken<F> {
    pub fn new(future: F) -> Self {
        let signal = Arc::new(Signal {
            is_woken: true.into(),
            task: AtomicWaker::new(),
        });
        Self { future, signal }
    }
}

impl<F: Future + Unpin> Future for WhenWoken<F> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<F::Output> {
        self.signal.task.register(context.waker());
        if !self.signal.is_woken.swap(false, Ordering::Acquire) {
            return Poll::Pending;
        }
        let waker = Waker::from(self.signal.clone());
        Pin::new(&mut self.future).poll(&mut Context::from_waker(&waker))
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use futures_util::FutureExt;
    use tokio::sync::oneshot;

    use super::*;

    #[test]
    fn the_future_is_polled_only_when_it_has_woken_the_task_that_polled_it_last() {
        let (send, mut receive) = oneshot::channel();
        let polls = Cell::new(0);
        let mut future = WhenWoken::new(std::future::poll_fn(|context| {
            polls.set(polls.get() + 1);
            receive.poll_unpin(context)
        }));
        assert!((&mut future).now_or_never().is_none());
        let task = Arc::new(Signal {
            is_woken: false.into(),
            task: AtomicWaker::new(),
        });
        let waker = Waker::from(task.clone());
        assert!(
            future
                .poll_unpin(&mut Context::from_waker(&waker))
                .is_pending()
        );
        assert_eq!(polls.get(), 1);

        send.send(7).unwrap();
        assert!(task.is_woken.load(Ordering::Acquire));
        assert_eq!(future.now_or_never(), Some(Ok(7)));
    }
}
