//! Backup files. A backup of either kind of store is a SQLite database, and is verified before it is used.

use std::fs::{File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rusqlite::{Connection, OpenFlags};
use tempfile::TempDir;

use super::connection;
use super::directory::{self, SCRATCH_PREFIX};
use super::settings::{FILE_NAME, SqliteSettings};
use super::upgrade::{self, CURRENT_FORMAT};
use crate::store::error::{Error, Result};
use crate::store::health::Usage;
use crate::store::sql::Value;

/// Space that a backup leaves free on the data directory's disk, for the events that arrive meanwhile.
const LEFT_FREE: u64 = 16 << 20;

/// A backup that is being written, in a private directory that is removed when this is dropped.
pub struct Draft {
    dir: TempDir,
}

impl Draft {
    /// Runs `write`, which must create the database at [`Self::path`]. Returns the verified file and its length.
    pub fn write_in(parent: &Path, write: impl FnOnce(&Self) -> Result<()>) -> Result<(File, u64)> {
        let io_failed = |error: std::io::Error| Error::Failed(error.to_string());
        let make = || {
            let mut builder = tempfile::Builder::new();
            builder
                .prefix(SCRATCH_PREFIX)
                .permissions(Permissions::from_mode(0o700));
            let draft = Self {
                dir: builder.tempdir_in(parent).map_err(io_failed)?,
            };
            write(&draft)?;
            draft.remove_rejections()?;
            verify_backup(&draft.path())?;
            let file = File::open(draft.path()).map_err(io_failed)?;
            let length = file.metadata().map_err(io_failed)?.len();
            Ok((file, length))
        };
        make().map_err(|cause| {
            let cause = match cause {
                Error::DiskFull => "its disk is full. Free some space there".into(),
                other => other.to_string(),
            };
            Error::Failed(format!(
                "cannot make the copy in {}: {cause}",
                parent.display()
            ))
        })
    }

    fn path(&self) -> PathBuf {
        self.dir.path().join(FILE_NAME)
    }

    /// A refused request may have credentials in any header, and a backup must hold none.
    fn remove_rejections(&self) -> Result<()> {
        let connection = connection::open(&self.path(), OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        Ok(connection.execute_batch(
            "PRAGMA journal_mode = MEMORY; PRAGMA secure_delete = ON; DELETE FROM rejections;
             DELETE FROM counters WHERE counter IN ('rejected', 'rejected_bytes')",
        )?)
    }

    /// Creates an empty store in the current format, to be filled row by row.
    pub fn create(&self) -> Result<TableWriter> {
        TableWriter::create(&self.path(), CURRENT_FORMAT)
    }
}

/// Fills a new database in one transaction. It has no journal, so a failure leaves a file that is unusable.
pub struct TableWriter(pub Connection);

impl TableWriter {
    pub fn create(file: &Path, format: usize) -> Result<Self> {
        directory::open_private(file).map_err(|error| Error::Failed(error.to_string()))?;
        let mut connection = connection::open(file, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        upgrade::initialize(&connection)?;
        upgrade::upgrade_to(&mut connection, format)?;
        connection.execute_batch("PRAGMA journal_mode = OFF; BEGIN")?;
        Ok(Self(connection))
    }

    fn names(&self, statement: &str, params: impl rusqlite::Params) -> Result<Vec<String>> {
        let mut statement = self.0.prepare(statement)?;
        let names = statement.query_map(params, |row| row.get(0))?;
        Ok(names.collect::<rusqlite::Result<_>>()?)
    }

    pub fn tables(&self) -> Result<Vec<String>> {
        self.names(
            "SELECT name FROM sqlite_schema WHERE type = 'table' ORDER BY name",
            [],
        )
    }

    pub fn columns(&self, table: &str) -> Result<Vec<String>> {
        self.names(
            "SELECT name FROM pragma_table_info(?) ORDER BY cid",
            [table],
        )
    }

    pub fn primary_key(&self, table: &str) -> Result<Vec<String>> {
        self.names(
            "SELECT name FROM pragma_table_info(?) WHERE pk > 0 ORDER BY pk",
            [table],
        )
    }

    /// `values` are in the order of [`Self::columns`]. A row that breaks a constraint is refused.
    pub fn insert<'v>(
        &mut self,
        table: &str,
        values: impl Iterator<Item = Value<'v>>,
    ) -> Result<()> {
        let values: Vec<_> = values.collect();
        let statement = format!(
            "INSERT INTO {table} VALUES ({})",
            vec!["?"; values.len()].join(", ")
        );
        let mut statement = self.0.prepare_cached(&statement)?;
        connection::bind(&mut statement, values)?;
        statement.raw_execute()?;
        Ok(())
    }

    pub fn finish(self) -> Result<()> {
        self.0.execute_batch("COMMIT")?;
        self.0.close().map_err(|(_, error)| error.into())
    }
}

/// Copies a live SQLite store.
pub fn copy(settings: &SqliteSettings, usage: &Usage) -> Result<(File, u64)> {
    Draft::write_in(&settings.dir, |draft| {
        if usage
            .disk_free_bytes
            .is_some_and(|free| free < usage.bytes + usage.wal_bytes + LEFT_FREE)
        {
            return Err(Error::DiskFull);
        }
        let source = connection::open(&settings.file(), OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        connection::keep_log_on_close(&source)?;
        source.execute(
            "VACUUM INTO CAST(?1 AS TEXT)",
            [draft.path().as_os_str().as_encoded_bytes()],
        )?;
        Ok(())
    })
}

/// Checks that the file is a hookhold database, and that every one of its pages is intact.
pub fn verify_backup(file: &Path) -> Result<()> {
    let check = || {
        let connection = connection::open(file, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
        let application_id: i64 =
            connection.query_row("PRAGMA application_id", [], |row| row.get(0))?;
        if application_id != upgrade::APPLICATION_ID {
            return Ok("it is not a hookhold database".to_owned());
        }
        Ok(connection.query_row("PRAGMA quick_check(1)", [], |row| row.get::<_, String>(0))?)
    };
    match check() {
        Ok(result) if result == "ok" => Ok(()),
        Ok(problem) | Err(Error::Damaged(problem)) => Err(Error::Failed(format!(
            "the backup is not usable ({})",
            crate::text::line(&problem, 200)
        ))),
        Err(other) => Err(other),
    }
}
