//! Creates the tables, and upgrades a database to the current storage format in one transaction.

use std::path::Path;

use bytesize::ByteSize;
use rusqlite::Connection;
use rusqlite_migration::{M, Migrations};

use super::space;
use crate::store::error::{Error, Result};
use crate::store::upgrade_log::UpgradeLog;

/// The storage format is the number of these that have been applied. A released one is never edited.
const MIGRATIONS: &[M] = &[
    M::up(include_str!("../../../schema/sqlite/0001_outbox.sql")),
    M::up(include_str!("../../../schema/sqlite/0002_operations.sql")),
    M::up(include_str!("../../../schema/sqlite/0003_outbox.sql")),
];
pub const CURRENT_FORMAT: usize = MIGRATIONS.len();
/// "hhld", which marks the file's header as hookhold's.
pub const APPLICATION_ID: i64 = 0x6868_6c64;

fn number(connection: &Connection, statement: &str) -> Result<i64> {
    Ok(connection.query_row(statement, [], |row| row.get(0))?)
}

/// The database's storage format, which is 0 if it is empty. Fails if this version cannot read it.
pub fn format_of(connection: &Connection) -> Result<usize> {
    let version = number(connection, "PRAGMA user_version")?;
    let is_empty = number(connection, "SELECT count(*) FROM sqlite_schema")? == 0;
    if !is_empty && number(connection, "PRAGMA application_id")? != APPLICATION_ID {
        return Err(Error::Failed(
            "it is another program's database: choose another data directory".into(),
        ));
    }
    let known = usize::try_from(version)
        .ok()
        .filter(|&version| version <= CURRENT_FORMAT);
    known.ok_or_else(|| Error::newer_format(version, CURRENT_FORMAT))
}

/// Sets what can only be chosen before the first table is created.
pub fn initialize(connection: &Connection) -> Result<()> {
    let settings =
        format!("PRAGMA auto_vacuum = INCREMENTAL; PRAGMA application_id = {APPLICATION_ID}");
    Ok(connection.execute_batch(&settings)?)
}

pub fn upgrade_to(connection: &mut Connection, format: usize) -> Result<()> {
    let migrated = Migrations::from_slice(MIGRATIONS).to_version(connection, format);
    migrated.map_err(|error| match error {
        rusqlite_migration::Error::RusqliteError { err, .. } => err.into(),
        other => Error::Failed(other.to_string()),
    })
}

/// An upgrade writes the deliveries and the index of webhook ids anew, first to the log and then to the database.
fn require_space(connection: &Connection, dir: &Path) -> Result<()> {
    let statement = "
        SELECT coalesce(sum((SELECT pgsize FROM dbstat WHERE aggregate = TRUE AND dbstat.name = part.name)), 0)
        FROM sqlite_schema part WHERE tbl_name = 'deliveries' OR name = 'events_by_webhook_id'";
    let needed = 2 * number(connection, statement)?.unsigned_abs() + (1 << 20);
    match space::disk_free(dir) {
        Some(free) if free < needed => Err(Error::Failed(format!(
            "upgrading its storage format needs {} of free disk space, and there is {}. Nothing was changed: free some \
             space, or go on with the version that wrote it",
            ByteSize(needed),
            ByteSize(free)
        ))),
        _ => Ok(()),
    }
}

/// Makes the database ready for a relay: in WAL mode, and in the current format.
pub fn prepare(connection: &mut Connection, dir: &Path) -> Result<()> {
    let format = format_of(connection)?;
    if format == 0 {
        initialize(connection)?;
    } else if format < CURRENT_FORMAT {
        require_space(connection, dir)?;
    }
    let mode: String = connection.query_row("PRAGMA journal_mode = WAL", [], |row| row.get(0))?;
    if mode != "wal" {
        return Err(Error::Failed(
            "this filesystem cannot hold a write-ahead log: choose a local disk".into(),
        ));
    }
    let log = (1..CURRENT_FORMAT)
        .contains(&format)
        .then(|| UpgradeLog::start(format, CURRENT_FORMAT));
    upgrade_to(connection, CURRENT_FORMAT)?;
    if format == 0 {
        // A public id is a time and a row's id. If all stores counted from 1, two relays behind a load balancer would
        // often make the same one, and JetStream would drop the second event as a duplicate.
        let statement = "INSERT INTO counters (counter, name, value) VALUES ('last_event', '', ?)";
        connection.execute(statement, [fastrand::i64(0..1 << 23)])?;
    }
    if let Some(log) = log {
        log.finish();
    }
    Ok(())
}
