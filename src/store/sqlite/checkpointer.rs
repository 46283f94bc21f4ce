//! Copies the write-ahead log into the database on a thread of its own, so that commits do not wait for it.
//!
//! SQLite starts the log again from its beginning only when a write finds all of it checkpointed, and a
//! background checkpoint never catches up with a busy writer. So this thread copies the log in passes as it grows.
//! After the last pass, the writer copies the few frames that it added meanwhile. If the log reaches its limit first, the
//! writer waits for this thread, which bounds the log.
//!
//! Each pass syncs what it has copied. SQLite would leave that to the writer's checkpoint, which delays every sender.
//!
//! SQLite never copies a frame twice, and a system may drop the pages that it failed to write. After such a sync has failed,
//! only the log is sure to have those pages. So no checkpoint may follow, and the next start copies the whole log again.

use std::fs::File;
use std::io;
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
    /// How many passes have begun since the log started again. A pass that was skipped counts too.
    passes: u64,
    running: bool,
    /// This is `None` only while the checkpointer is being dropped.
    thread: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
    /// It gets the result of each pass's sync.
    finished: mpsc::Receiver<io::Result<()>>,
    file: Arc<File>,
    /// It is set, and never cleared, once a sync of copied frames has failed.
    pub failure: Option<Error>,
}

#[derive(Clone, Copy)]
pub enum Mode {
    /// It only reports the progress.
    Noop,
    Passive,
    Restart,
    Truncate,
}

/// What a checkpoint reports.
pub struct Progress {
    is_busy: bool,
    pub frames: i64,
    pub copied: i64,
}

pub fn checkpoint(connection: &Connection, mode: Mode) -> rusqlite::Result<Progress> {
    let mut statement = connection.prepare_cached(match mode {
        Mode::Noop => "PRAGMA wal_checkpoint(NOOP)",
        Mode::Passive => "PRAGMA wal_checkpoint(PASSIVE)",
        Mode::Restart => "PRAGMA wal_checkpoint(RESTART)",
        Mode::Truncate => "PRAGMA wal_checkpoint(TRUNCATE)",
    })?;
    statement.query_row([], |row| {
        Ok(Progress {
            is_busy: row.get(0)?,
            frames: row.get(1)?,
            copied: row.get(2)?,
        })
    })
}

/// How many passes are due at this length of the log. The last one starts late, because each checkpoint costs several syncs.
/// It leaves room for eight more commits like the last one, but at least an eighth of the limit and at most half.
fn passes_due(frames: u64, limit_frames: u64, last_commit_frames: u64) -> u64 {
    let room = (last_commit_frames * 8).clamp(limit_frames / 8, limit_frames / 2);
    frames * PASSES / (limit_frames - room).max(1)
}

pub fn frames_in_log(connection: &Connection) -> u64 {
    checkpoint(connection, Mode::Noop).map_or(0, |log| log.frames.try_into().unwrap_or(0))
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
        let synced = file.clone();
        let work = move || {
            for () in requested {
                // A pass that fails marks no frame as copied, so a later checkpoint does its work.
                let _ = checkpoint(&connection, Mode::Passive);
                let _ = finish.send(synced.sync_data());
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
            file,
            failure: None,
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
        let synced = self.finished.try_recv().ok();
        let finished = synced.is_some();
        if let Some(synced) = synced {
            self.running = false;
            self.on_synced(synced);
        }
        if finished && self.passes >= PASSES || frames >= self.limit_frames {
            let _ = self.run(writer, Mode::Passive);
        } else if !self.running && due > self.passes && self.failure.is_none() {
            self.passes = due;
            self.running = self
                .thread
                .as_ref()
                .is_some_and(|(requests, _)| requests.send(()).is_ok());
        }
    }

    /// Waits for any background pass, and then runs a checkpoint on the writer's connection. Returns whether the database's
    /// file now holds all of the log.
    pub fn run(&mut self, writer: &Connection, mode: Mode) -> Result<bool> {
        self.wait();
        self.passes = 0;
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        let before = checkpoint(writer, Mode::Noop)?;
        let after = checkpoint(writer, mode);
        // SQLite syncs the file only if no reader kept it from copying the whole log. If the checkpoint has failed, this sync
        // tells whether the file has lost pages, because the system reports that once on each descriptor.
        let is_synced =
            |after: &Progress| after.copied <= before.copied || after.copied == after.frames;
        if !after.as_ref().is_ok_and(is_synced) {
            self.on_synced(self.file.sync_data());
        }
        let after = after?;
        Ok(!after.is_busy && after.copied == after.frames)
    }

    fn on_synced(&mut self, synced: io::Result<()>) {
        if let Err(error) = synced {
            self.failure = Some(Error::Failed(format!(
                "cannot sync the database's file ({error}): check the disk, and start the relay again. No event is lost, because the write-ahead log is kept"
            )));
        }
    }

    /// Returns once no background pass is running, and the result of the last one is known.
    pub fn wait(&mut self) {
        if std::mem::take(&mut self.running)
            && let Ok(synced) = self.finished.recv()
        {
            self.on_synced(synced);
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
