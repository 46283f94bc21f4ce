//! The writing connection's transactions and maintenance: begin, commit, checkpoint, and give space back.

use std::collections::BTreeSet;
use std::fs::File;
use std::mem::ManuallyDrop;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rusqlite::OpenFlags;

use super::checkpointer::{Checkpointer, Mode, checkpoint, frames_in_log};
use super::connection::{self, BUSY_TIMEOUT, SqliteConnection};
use super::driver::SqliteDriver;
use super::open_file::OpenFile;
use super::settings::SqliteSettings;
use super::space::{Size, Space};
use super::written_pages::WrittenPages;
use super::{directory, upgrade};
use crate::store::cipher::Keyring;
use crate::store::error::{Error, Result};
use crate::store::health::SharedHealth;

/// Most pages are written once and never read again, so a larger cache would only take memory.
const CACHE_KIB: u64 = 1 << 10;
/// SQLite reuses free pages before it grows the file, so they are worth moving only when there are many.
const VACUUM_ABOVE: u64 = 1 << 20;

pub struct Writer {
    checkpointer: Checkpointer,
    pub driver: SqliteDriver,
    page_size: u64,
    file: OpenFile,
    wal: OpenFile,
    vacuuming: bool,
    /// It is kept only while a scrub clears pages.
    pub written: Option<WrittenPages>,
    /// The database's file. Closing it drops the process's locks on it, so it must outlive the connections above.
    pages: Arc<File>,
}

impl Writer {
    pub fn open(settings: &SqliteSettings, health: SharedHealth, keyring: Keyring) -> Result<Self> {
        let pages = directory::open_private(&settings.file())
            .map(Arc::new)
            .map_err(|error| Error::Failed(error.to_string()))?;
        let connect = || connection::open(&settings.file(), OpenFlags::SQLITE_OPEN_READ_WRITE);
        let mut inner = connect()?;
        upgrade::prepare(&mut inner, &settings.dir)?;
        let page_size: u64 = inner
            .query_row("PRAGMA page_size", [], |row| row.get::<_, u32>(0))?
            .into();
        inner.execute_batch(&format!(
            "PRAGMA cache_size = -{CACHE_KIB}; PRAGMA secure_delete = FAST"
        ))?;
        let checkpointer = Checkpointer::start(connect()?, pages.clone(), &mut inner)?;
        let connection = SqliteConnection {
            inner,
            health,
            keyring,
        };
        let mut writer = Self {
            checkpointer,
            driver: SqliteDriver::new(connection)?,
            page_size,
            file: OpenFile::new(settings.file()),
            wal: OpenFile::new(settings.wal_file()),
            vacuuming: false,
            written: None,
            pages,
        };
        writer.set_limit(settings)?;
        Ok(writer)
    }

    /// Applies `max_size`, on which the sizes of the reserve and of the log depend.
    pub fn set_limit(&mut self, settings: &SqliteSettings) -> Result<()> {
        self.driver.space = Space::new(settings);
        let reserve = self.driver.space.reserve;
        self.checkpointer.limit_frames = reserve / 8 * 7 / self.page_size;
        self.run_without_waiting(&format!("PRAGMA journal_size_limit = {reserve}"))?;
        self.measure()
    }

    pub fn run(&self, statement: &str) -> Result<()> {
        self.driver.connection.run(statement)
    }

    pub fn in_transaction(&self) -> bool {
        !self.driver.connection.inner.is_autocommit()
    }

    pub fn begin(&mut self) -> Result<()> {
        self.run("BEGIN IMMEDIATE")?;
        if self.driver.space.is_limited() || self.driver.space.is_short() {
            self.measure()
        } else {
            Ok(())
        }
    }

    /// Returns once the transaction is durable.
    pub fn commit(&mut self) -> Result<()> {
        let step = self.driver.keys.step(&self.driver.connection)?;
        self.file.check().and(self.wal.check())?;
        self.run("COMMIT")?;
        self.note_written_pages();
        if let Some(step) = step {
            self.driver.keys.on_commit(step);
        }
        Ok(())
    }

    /// Call this after answering the callers of a commit, because it may have to wait for a checkpoint.
    pub fn after_commit(&mut self) {
        self.checkpointer
            .after_commit(&self.driver.connection.inner);
    }

    pub fn roll_back(&mut self, cause: Option<&Error>) {
        self.driver.cache.clear();
        if self.in_transaction() {
            let _ = self.run("ROLLBACK");
        }
        if let Some(Error::DiskFull) = cause {
            self.driver.space.on_disk_full();
        }
        if let Some(Error::DiskFull | Error::Failed(_)) = cause {
            // A log that cannot grow can still be reused from its beginning.
            let _ = self.checkpoint(Mode::Restart);
        }
    }

    /// Undoes what the transaction has done since the savepoint.
    pub fn roll_back_to(&mut self, savepoint: &str) -> Result<()> {
        self.driver.cache.clear();
        self.run(&format!("ROLLBACK TO {savepoint}"))
    }

    /// Why the writer must stop, if it must.
    pub fn failure(&self) -> Option<&Error> {
        self.checkpointer.failure.as_ref()
    }

    fn checkpoint(&mut self, mode: Mode) -> Result<bool> {
        let connection = &self.driver.connection.inner;
        without_waiting(connection, || self.checkpointer.run(connection, mode))
    }

    /// Commits as much as a small batch would, because a failing disk often still takes a page or two.
    pub fn probe_commit(&mut self) -> Result<()> {
        let statements = [
            "INSERT OR REPLACE INTO metadata (name, value) VALUES ('probe', hex(randomblob(32768)))",
            "DELETE FROM metadata WHERE name = 'probe'",
        ];
        for statement in statements {
            let written = self.run_without_waiting("BEGIN IMMEDIATE").and_then(|()| {
                self.run(statement)?;
                self.commit()
            });
            written.inspect_err(|cause| self.roll_back(Some(cause)))?;
        }
        Ok(())
    }

    /// Gives space back between transactions. Returns whether there is more to do later.
    pub fn maintain(&mut self, idle: bool) -> bool {
        let unfinished = self.checkpoint_and_vacuum(idle).unwrap_or(true);
        self.driver.space.recover();
        unfinished || self.driver.space.is_short()
    }

    fn checkpoint_and_vacuum(&mut self, idle: bool) -> Result<bool> {
        self.measure()?;
        let space = &self.driver.space;
        let Size {
            file, free, wal, ..
        } = space.size();
        let reserve = space.reserve;
        // Under load, the pages that retention frees are about to be used again.
        let tolerated = VACUUM_ABOVE.max(if idle { file / 10 } else { file / 2 });
        self.vacuuming =
            free > 0 && (space.is_short() || free > tolerated || self.vacuuming && idle);
        if self.vacuuming {
            for _ in 0..if idle || space.is_short() { 16 } else { 1 } {
                self.vacuum_step()?;
            }
        }
        // A full store needs the log's space back, and is never idle while senders keep trying.
        let wants_empty_log = idle || self.driver.space.is_short();
        if wal > reserve || wants_empty_log && (wal > 0 || self.vacuuming) {
            self.truncate_log()?;
        }
        let wal = self.measured()?.wal;
        Ok(self.vacuuming || wal > 0)
    }

    /// The pages that a step moves pass through the log, so each step is small.
    pub fn vacuum_step(&mut self) -> Result<()> {
        let pages = (self.driver.space.reserve / 4 / self.page_size).max(1);
        self.run_without_waiting(&format!("PRAGMA incremental_vacuum({pages})"))?;
        self.note_written_pages();
        self.after_commit();
        Ok(())
    }

    pub fn record_written_pages(&mut self) -> Result<()> {
        let written = WrittenPages::new(&self.wal.path, self.page_size);
        self.written = Some(written.map_err(|error| {
            Error::Failed(format!("cannot read {}: {error}", self.wal.path.display()))
        })?);
        Ok(())
    }

    fn note_written_pages(&mut self) {
        let frames = || frames_in_log(&self.driver.connection.inner);
        self.written = self
            .written
            .take()
            .and_then(|written| written.updated(frames()));
    }

    /// Runs `work` on the database's file, with the number of its pages and those that have been written, at a moment when the
    /// file holds every commit and nothing else can write to it. Returns `None` if another connection prevents that.
    pub fn with_file<T>(
        &mut self,
        work: impl FnOnce(&File, u32, BTreeSet<u32>) -> Result<T>,
    ) -> Result<Option<T>> {
        let version = self.number("PRAGMA data_version")?;
        if !self.checkpoint(Mode::Passive)? || self.run_without_waiting("BEGIN IMMEDIATE").is_err()
        {
            return Ok(None);
        }
        let result = (|| {
            let is_unchanged = self.number("PRAGMA data_version")? == version;
            let count = self.number("PRAGMA page_count")?;
            let written = self.written.as_mut().filter(|_| is_unchanged);
            written
                .map(|written| work(&self.pages, count, written.take()))
                .transpose()
        })();
        self.run("ROLLBACK")?;
        // A cached page would bring its old bytes back with its next change.
        self.driver.connection.inner.release_memory()?;
        result
    }

    fn number(&self, pragma: &str) -> Result<u32> {
        Ok(self
            .driver
            .connection
            .query_one(pragma, [], |row| row.take())?
            .unwrap_or(0))
    }

    /// The log stays as it is if a reader still needs it.
    pub fn truncate_log(&mut self) -> Result<()> {
        self.checkpoint(Mode::Truncate).map(drop)
    }

    pub fn measured(&mut self) -> Result<Size> {
        self.measure().map(|()| self.driver.space.size())
    }

    fn measure(&mut self) -> Result<()> {
        let bytes = |pragma| {
            self.number(pragma)
                .map(|pages| u64::from(pages) * self.page_size)
        };
        let file = bytes("PRAGMA page_count")?;
        let free = bytes("PRAGMA freelist_count")?.min(file);
        let wal = self.wal.size();
        // The pragma cannot run inside a transaction.
        let last = self.driver.space.size();
        let [checkpointed, uncheckpointed] = match self.in_transaction() {
            true => [last.checkpointed, last.uncheckpointed],
            false => {
                let log = checkpoint(&self.driver.connection.inner, Mode::Noop)?;
                [log.copied, log.frames - log.copied]
                    .map(|frames| u64::try_from(frames).unwrap_or(0) * self.page_size)
            }
        };
        self.driver.space.set_size(Size {
            file,
            free,
            wal,
            checkpointed,
            uncheckpointed,
        });
        Ok(())
    }

    fn run_without_waiting(&mut self, statement: &str) -> Result<()> {
        let connection = &self.driver.connection;
        without_waiting(&connection.inner, || {
            connection.query_shared(statement, &[], &mut |_| Ok(()))
        })
    }
}

impl Drop for Writer {
    /// Closing the connection runs a last checkpoint, which must not follow a failed sync.
    fn drop(&mut self) {
        self.checkpointer.wait();
        let Some(cause) = self.failure() else { return };
        tracing::error!(%cause, "the store has stopped");
        let _ = connection::keep_log_on_close(&self.driver.connection.inner);
        // Without the lock, another program's commit could write the old header again.
        let locked = self.run("BEGIN IMMEDIATE").map_err(std::io::Error::other);
        if let Err(error) = forget_checkpoints(&self.file.path).and(locked) {
            tracing::error!(%error, "close every program that has the database open, before the relay starts again");
        }
    }
}

/// SQLite notes how much of the log it has copied in the `-shm` file, which lasts for as long as any program, such as
/// Litestream, has the database open. A header of zeros makes the next reader build that file again, with nothing copied.
fn forget_checkpoints(database: &Path) -> std::io::Result<()> {
    const HEADER_BYTES: usize = 96;
    let mut path = database.as_os_str().to_owned();
    path.push("-shm");
    // Closing the file would drop the locks that this process's connections have on it.
    let index = ManuallyDrop::new(File::options().write(true).open(path)?);
    index.write_all_at(&[0; HEADER_BYTES], 0)
}

/// Maintenance never waits for another program's lock, because events may be queued behind it.
fn without_waiting<T>(
    connection: &rusqlite::Connection,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    connection.busy_timeout(Duration::ZERO)?;
    let done = work();
    connection.busy_timeout(BUSY_TIMEOUT)?;
    done
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sqlite_is_new_enough_to_keep_commits_across_a_wal_reset() {
        assert!(
            rusqlite::version_number() >= 3_051_003,
            "{}",
            rusqlite::version()
        );
    }

    fn open_in(dir: &Path) -> Writer {
        let settings = SqliteSettings::new(dir.into());
        Writer::open(&settings, SharedHealth::default(), Keyring::default()).unwrap()
    }

    #[test]
    fn a_busy_writer_empties_a_small_log_only_if_the_disk_is_full() {
        let dir = tempfile::tempdir().unwrap();
        let mut writer = open_in(dir.path());
        writer.probe_commit().unwrap();
        writer.maintain(false);
        assert!(writer.measured().unwrap().wal > 0);
        writer.roll_back(Some(&Error::DiskFull));
        writer.maintain(false);
        assert_eq!(writer.measured().unwrap().wal, 0);
    }

    /// A reader keeps the first checkpoint from copying the whole log, so SQLite does not sync the pages that it copies.
    #[test]
    fn after_a_failed_sync_the_next_start_copies_the_log_again() {
        for (is_in_background, stays_open) in [(true, false), (false, false), (true, true)] {
            let dir = tempfile::tempdir().unwrap();
            let path = SqliteSettings::new(dir.path().into()).file();
            drop(open_in(dir.path()));
            let last_synced = std::fs::read(&path).unwrap();

            let mut writer = open_in(dir.path());
            let connect = || connection::open(&path, OpenFlags::SQLITE_OPEN_READ_WRITE).unwrap();
            let cannot_sync = File::from(std::os::fd::OwnedFd::from(std::io::pipe().unwrap().1));
            let inner = &mut writer.driver.connection.inner;
            writer.checkpointer =
                Checkpointer::start(connect(), cannot_sync.into(), inner).unwrap();
            writer.run("CREATE TABLE kept AS SELECT 1").unwrap();
            let reader = connect();
            reader.execute_batch("BEGIN; SELECT * FROM kept").unwrap();
            writer.run("CREATE TABLE later AS SELECT 2").unwrap();
            if is_in_background {
                writer.checkpointer.limit_frames =
                    frames_in_log(&writer.driver.connection.inner) + 1;
                writer.after_commit();
                writer.checkpointer.wait();
            } else {
                writer.truncate_log().unwrap();
            }
            reader.execute_batch("ROLLBACK").unwrap();
            let _still_open = stays_open.then_some(reader);
            assert!(writer.failure().is_some() && writer.truncate_log().is_err());
            drop(writer);

            std::fs::write(&path, last_synced).unwrap();
            let mut writer = open_in(dir.path());
            writer.truncate_log().unwrap();
            assert_eq!(
                writer.number("SELECT count(*) FROM kept, later").unwrap(),
                1
            );
        }
    }

    #[test]
    fn the_writer_syncs_the_wal_at_every_commit() {
        let dir = tempfile::tempdir().unwrap();
        let writer = open_in(dir.path());
        let connection = &writer.driver.connection.inner;
        let mode: String = connection
            .query_row("PRAGMA journal_mode", [], |row| row.get(0))
            .unwrap();
        let synchronous: i64 = connection
            .query_row("PRAGMA synchronous", [], |row| row.get(0))
            .unwrap();
        assert_eq!((mode.as_str(), synchronous), ("wal", 2), "2 is FULL");
    }
}
