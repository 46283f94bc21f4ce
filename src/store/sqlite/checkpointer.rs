//! Copies the write-ahead log into the database on a thread of its own, so that commits do not wait for it.
//!
//! SQLite starts the log again from its beginning only when a write finds all of it checkpointed, and a
//! background checkpoint never catches up with a busy writer. So a checkpoint has two parts. When the log
//! nears its limit, this thread copies what is there. The writer then copies the few frames that it
//! added meanwhile. If the log reaches its limit first, the writer waits for this thread, which bounds the log.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use rusqlite::Connection;

use crate::store::error::{Error, Result};

pub struct Checkpointer {
    pub limit_frames: u64,
    /// The length of the log, which SQLite reports after each commit that writes to it. `after_commit` resets it to 0.
    frames: Arc<AtomicU64>,
    /// The length of the log after the last commit that wrote to it.
    last_frames: u64,
    running: bool,
    /// This is `None` only while the checkpointer is being dropped.
    thread: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
    finished: mpsc::Receiver<()>,
}

/// Returns the number of frames in the log. A checkpoint that fails leaves the log as it was, and the
/// writer's next commit reports the cause.
fn checkpoint(connection: &Connection, statement: &str) -> u64 {
    let frames = connection
        .prepare_cached(statement)
        .and_then(|mut statement| statement.query_row([], |row| row.get::<_, u32>(1)));
    frames.map_or(0, u64::from)
}

const COPY: &str = "PRAGMA wal_checkpoint(PASSIVE)";
const MEASURE: &str = "PRAGMA wal_checkpoint(NOOP)";

/// The length of the log at which a background checkpoint starts. Each checkpoint costs several syncs, so it starts late.
/// It leaves room for eight more commits like the last one, but at least an eighth of the limit and at most half.
fn start_at(limit_frames: u64, last_commit_frames: u64) -> u64 {
    limit_frames - (last_commit_frames * 8).clamp(limit_frames / 8, limit_frames / 2)
}

pub fn frames_in_log(connection: &Connection) -> u64 {
    checkpoint(connection, MEASURE)
}

impl Checkpointer {
    /// The new thread runs its checkpoints on `connection`. `writer` gets a hook that reports the length of the log.
    pub fn start(connection: Connection, writer: &mut Connection) -> Result<Self> {
        let frames = Arc::<AtomicU64>::default();
        let reported = frames.clone();
        // This replaces SQLite's own hook, which would run each checkpoint inside a commit.
        writer.wal_hook(Some(move |_: &mut _, frames: i32| {
            reported.store(frames.unsigned_abs().into(), Relaxed);
            Ok(())
        }))?;
        let (requests, requested) = mpsc::channel();
        let (finish, finished) = mpsc::channel();
        let work = move || {
            for () in requested {
                checkpoint(&connection, COPY);
                let _ = finish.send(());
            }
        };
        let thread = std::thread::Builder::new()
            .name("store-checkpointer".into())
            .spawn(work);
        let thread =
            thread.map_err(|error| Error::Failed(format!("cannot start a thread: {error}")))?;
        Ok(Self {
            limit_frames: u64::MAX,
            frames,
            last_frames: 0,
            running: false,
            thread: Some((requests, thread)),
            finished,
        })
    }

    /// The writer calls this after each commit, with its own connection.
    pub fn after_commit(&mut self, writer: &Connection) {
        let frames = self.frames.swap(0, Relaxed);
        let added = frames.saturating_sub(self.last_frames);
        if frames > 0 {
            self.last_frames = frames;
        }
        if !self.running && frames >= start_at(self.limit_frames, added) {
            self.running = self
                .thread
                .as_ref()
                .is_some_and(|(requests, _)| requests.send(()).is_ok());
        }
        let finished = self.finished.try_recv().is_ok();
        self.running &= !finished;
        if finished || frames >= self.limit_frames {
            self.wait();
            checkpoint(writer, COPY);
        }
    }

    /// Returns once no background checkpoint is running, so that the writer can run one of its own.
    pub fn wait(&mut self) {
        if std::mem::take(&mut self.running) {
            let _ = self.finished.recv();
        }
    }
}

impl Drop for Checkpointer {
    /// The thread's connection must be closed before the data directory is unlocked.
    fn drop(&mut self) {
        if let Some((requests, thread)) = self.thread.take() {
            drop(requests);
            let _ = thread.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checkpoint_starts_earlier_when_commits_are_larger() {
        let starts = [1, 50, 5000].map(|frames| start_at(1600, frames));
        assert_eq!(starts, [1400, 1200, 800]);
    }
}
