//! Copies the write-ahead log into the database on a thread of its own, so that commits do not wait for it.
//!
//! SQLite starts the log again from its beginning only when a write finds all of it checkpointed, and a
//! background checkpoint never catches up with a busy writer. So this thread copies the log in passes as it grows.
//! After the last pass, the writer copies the few frames that it added meanwhile. If the log reaches its limit first, the
//! writer waits for this thread, which bounds the log.
//!
//! Each pass syncs what it has copied. SQLite would leave that to the writer's checkpoint, for which every sender waits.

use std::fs::File;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use rusqlite::Connection;

use crate::store::error::{Error, Result};

/// More passes would make each sync shorter, but each pass writes the last pages of every table again.
const PASSES: u64 = 2;

pub struct Checkpointer {
    pub limit_frames: u64,
    /// The length of the log, which SQLite reports after each commit that writes to it. `after_commit` resets it to 0.
    frames: Arc<AtomicU64>,
    /// The length of the log after the last commit that wrote to it.
    last_frames: u64,
    /// How many passes have been due since the log started again, as of the last one that began.
    passes: u64,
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

/// How many passes are due at this length of the log. The last one starts late, because each checkpoint costs several syncs.
/// It leaves room for eight more commits like the last one, but at least an eighth of the limit and at most half.
fn passes_due(frames: u64, limit_frames: u64, last_commit_frames: u64) -> u64 {
    let room = (last_commit_frames * 8).clamp(limit_frames / 8, limit_frames / 2);
    frames * PASSES / (limit_frames - room).max(1)
}

pub fn frames_in_log(connection: &Connection) -> u64 {
    checkpoint(connection, MEASURE)
}

impl Checkpointer {
    /// The new thread runs its checkpoints on `connection`, and syncs `file`, which is the database's.
    /// `writer` gets a hook that reports the length of the log.
    pub fn start(connection: Connection, file: Arc<File>, writer: &mut Connection) -> Result<Self> {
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
                // Linux reports a failed write through every descriptor of a file, so SQLite's own sync fails too. Another
                // system may report it only here, and SQLite would then discard a log whose pages never reached the disk.
                if cfg!(target_os = "linux") {
                    let _ = file.sync_data();
                }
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
            passes: 0,
            running: false,
            thread: Some((requests, thread)),
            finished,
        })
    }

    /// The writer calls this after each commit, with its own connection.
    pub fn after_commit(&mut self, writer: &Connection) {
        let frames = self.frames.swap(0, Relaxed);
        if (1..self.last_frames).contains(&frames) {
            self.passes = 0;
        }
        let added = frames.saturating_sub(self.last_frames);
        if frames > 0 {
            self.last_frames = frames;
        }
        let due = passes_due(frames, self.limit_frames, added);
        let finished = self.finished.try_recv().is_ok();
        self.running &= !finished;
        if finished && self.passes >= PASSES || frames >= self.limit_frames {
            self.wait();
            checkpoint(writer, COPY);
            self.passes = 0;
        } else if !self.running && due > self.passes {
            self.passes = due;
            self.running = self
                .thread
                .as_ref()
                .is_some_and(|(requests, _)| requests.send(()).is_ok());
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
    fn the_passes_start_earlier_when_commits_are_larger() {
        let starts = [1, 50, 5000].map(|commit| {
            [1, 2].map(|pass| {
                (0..1600)
                    .find(|&frames| passes_due(frames, 1600, commit) == pass)
                    .unwrap()
            })
        });
        assert_eq!(starts, [[700, 1400], [600, 1200], [400, 800]]);
    }
}
