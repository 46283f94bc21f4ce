//! An open SQLite store: its directory lock, its writer's thread and its reading connections.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use rusqlite::OpenFlags;
use rusqlite::config::DbConfig;
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::committer::{Call, Committer};
use super::connection::{self, SqliteConnection, run_now};
use super::inbox::{Inbox, ScrubRequest, Work};
use super::key_index::RecentKeys;
use super::read_threads::ReadThreads;
use super::scrub::{ScrubProgress, ScrubStep};
use super::settings::SqliteSettings;
use super::upgrade::{self, CURRENT_FORMAT};
use super::writer::Writer;
use super::{backup, directory};
use crate::model::{EventId, NewEvent};
use crate::store::cipher::{EncryptionKey, KEY_IN_USE, KeyId, Keyring, require_keys};
use crate::store::context::Context;
use crate::store::error::{Error, Result};
use crate::store::health::SharedHealth;
use crate::store::insert_queue::{InsertLimit, InsertResult};
use crate::store::sql::{Connection, Data, DbFuture, OnRow, ReadFn, Value};
use crate::store::transaction::WriteFn;
use crate::time::Timestamp;

const IDLE_READERS_KEPT: usize = 4;

pub struct Database {
    queue: UnboundedSender<Work>,
    insert_limit: InsertLimit,
    writer_stopped: CancellationToken,
    readers: Arc<Readers>,
    read_threads: ReadThreads,
    /// When a relay last ran on this directory, before this one.
    pub last_ran: Option<Timestamp>,
}

struct Readers {
    /// This is `None` once the store is closed.
    idle: Mutex<Option<Vec<SqliteConnection>>>,
    keys: Arc<Mutex<RecentKeys>>,
    settings: SqliteSettings,
    health: SharedHealth,
    keyring: Keyring,
    /// The directory stays locked until the store is closed, or its readers and its writer have been dropped.
    lock: Arc<File>,
}

/// A reading connection, for the length of one snapshot.
struct Snapshot {
    connection: SqliteConnection,
    keys: RecentKeys,
}

impl Connection for Snapshot {
    fn query<'a>(
        &'a mut self,
        statement: &'a str,
        params: &'a [Value<'a>],
        on_row: OnRow<'a>,
    ) -> DbFuture<'a, ()> {
        self.connection
            .reply(self.connection.query_shared(statement, params, on_row))
    }

    fn find_webhook_ids<'a>(&'a mut self, ids: &'a [String]) -> DbFuture<'a, Vec<EventId>> {
        self.connection.reply(self.keys.find(&self.connection, ids))
    }
}

pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work)
        .await
        .unwrap_or(Err(Error::Stopped))
}

impl Database {
    pub async fn open(settings: &SqliteSettings, context: &Context) -> Result<Self> {
        let settings = settings.clone();
        let context = context.clone();
        blocking(|| Self::start(settings, context)).await
    }

    fn start(settings: SqliteSettings, context: Context) -> Result<Self> {
        let last_ran = directory::last_ran(&settings.dir);
        let lock = Arc::new(directory::acquire(&settings)?);
        let health = context.health.clone();
        let keyring = context.keyring.clone();
        let writer = check_file(&settings, &keyring.ids())
            .and_then(|()| Writer::open(&settings, health.clone(), keyring.clone()))
            .map_err(|cause| cannot_open(&settings, &cause))?;
        health.set_usage(writer.driver.space.usage());
        let keys = writer.driver.keys.published.clone();

        let writer_stopped = CancellationToken::new();
        let on_exit = (lock.clone(), writer_stopped.clone().drop_guard());
        let runtime = tokio::runtime::Handle::current();
        let (queue, inbox) = Inbox::start(&runtime);
        let commit = move || {
            let _on_exit = on_exit;
            Committer {
                writer,
                inbox,
                context,
                runtime,
            }
            .run();
        };
        let thread = std::thread::Builder::new()
            .name("store-writer".into())
            .spawn(commit);
        thread
            .map_err(|error| Error::Failed(format!("cannot start the store's writer: {error}")))?;
        Ok(Self {
            queue,
            insert_limit: InsertLimit::default(),
            writer_stopped,
            last_ran,
            read_threads: ReadThreads::new()?,
            readers: Arc::new(Readers {
                idle: Mutex::new(Some(Vec::new())),
                keys,
                settings,
                health,
                keyring,
                lock,
            }),
        })
    }

    pub async fn read<A: Data, T: Data>(&self, args: A, query: ReadFn<A, T>) -> Result<T> {
        let readers = self.readers.clone();
        self.read_threads
            .run(move || {
                let keys = readers.keys.lock().clone();
                let mut snapshot = Snapshot {
                    connection: readers.take()?,
                    keys,
                };
                snapshot.connection.run("BEGIN")?;
                let result = run_now(query(&mut snapshot, &args))?;
                snapshot.connection.run("ROLLBACK")?;
                readers.put_back(snapshot.connection);
                Ok(result)
            })
            .await
    }

    /// The queue of these is bounded because each caller awaits one write before it asks for the next.
    pub async fn write<A: Data, T: Data>(&self, args: A, operation: WriteFn<A, T>) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        let _ = self.queue.send(Work::Job(Box::new(Call {
            args,
            operation,
            result: None,
            reply,
        })));
        answer.await.unwrap_or(Err(Error::Stopped))
    }

    pub async fn insert(&self, events: Vec<NewEvent>) -> InsertResult {
        self.insert_limit
            .submit(events, |request| _ = self.queue.send(Work::Insert(request)))
            .await
    }

    pub async fn scrub(&self, step: ScrubStep) -> Result<ScrubProgress> {
        let (reply, answer) = oneshot::channel();
        let _ = self.queue.send(Work::Scrub(ScrubRequest { step, reply }));
        answer.await.unwrap_or(Err(Error::Stopped))
    }

    pub async fn backup(&self) -> Result<(File, u64)> {
        let readers = self.readers.clone();
        blocking(move || backup::copy(&readers.settings, &readers.health.get().usage)).await
    }

    pub async fn stopped(&self) {
        self.writer_stopped.cancelled().await;
    }

    pub async fn close(&self) {
        self.readers.idle.lock().take();
        let _ = self.queue.send(Work::Close);
        self.stopped().await;
        // The relay that replaces this one must not have to wait for every handle to be dropped.
        let _ = self.readers.lock.unlock();
    }

    pub fn has_litestream(&self) -> bool {
        directory::has_litestream(&self.readers.settings.dir)
    }

    pub fn set_max_size(&self, max_size: Option<u64>) {
        let _ = self.queue.send(Work::SetLimit(SqliteSettings {
            max_size,
            ..self.readers.settings.clone()
        }));
    }

    /// Sets the time of the lock file, which costs no commit. A crash can only make it seem earlier.
    pub async fn mark_running(&self, now: Timestamp) {
        let lock = self.readers.lock.clone();
        let at = std::time::UNIX_EPOCH + now.since(Timestamp::EPOCH);
        let _ = tokio::task::spawn_blocking(move || lock.set_modified(at)).await;
    }
}

impl Readers {
    fn take(&self) -> Result<SqliteConnection> {
        if let Some(connection) = self.idle.lock().as_mut().ok_or(Error::Stopped)?.pop() {
            return Ok(connection);
        }
        let inner = connection::open(&self.settings.file(), OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        connection::keep_log_on_close(&inner)?;
        // Every commit empties a reader's cache, so a large one would be wasted.
        inner.execute_batch("PRAGMA query_only = ON; PRAGMA cache_size = -512")?;
        Ok(SqliteConnection {
            inner,
            health: self.health.clone(),
            keyring: self.keyring.clone(),
        })
    }

    fn put_back(&self, connection: SqliteConnection) {
        if let Some(idle) = self
            .idle
            .lock()
            .as_mut()
            .filter(|idle| idle.len() < IDLE_READERS_KEPT)
        {
            idle.push(connection);
        }
    }
}

/// The number of pending and dead deliveries in a data directory, or `None` if its store is in another format. It changes
/// nothing, and returns 0 if there is no database that it can read.
pub fn undelivered_in(dir: &Path) -> Option<i64> {
    let count = || {
        let connection = connection::open(
            &SqliteSettings::new(dir.into()).file(),
            OpenFlags::SQLITE_OPEN_READ_ONLY,
        )?;
        let statement =
            "SELECT coalesce(sum(value), 0) FROM counters WHERE counter IN ('pending', 'dead')";
        let is_current = upgrade::format_of(&connection)? == CURRENT_FORMAT;
        Ok::<_, Error>(
            is_current
                .then(|| connection.query_row(statement, [], |row| row.get(0)))
                .transpose()?,
        )
    };
    count().unwrap_or(Some(0))
}

/// Finds what it can of the reasons why the store could not be opened, while another relay still has it. It changes nothing.
pub fn check_can_open(settings: &SqliteSettings, keys: &[EncryptionKey]) -> Result<()> {
    directory::check_filesystem(settings)?;
    let ids: Vec<_> = keys.iter().map(|key| key.id).collect();
    check_file(settings, &ids).map_err(|cause| cannot_open(settings, &cause))
}

fn check_file(settings: &SqliteSettings, keys: &[KeyId]) -> Result<()> {
    let has_log = settings.wal_file().exists();
    let connection = connection::open(&settings.file(), OpenFlags::SQLITE_OPEN_READ_WRITE)?;
    // On closing, the connection removes a log that it has made, and leaves one that it found.
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, has_log)?;
    if upgrade::format_of(&connection)? < CURRENT_FORMAT {
        return Ok(());
    }
    let mut statement = connection.prepare("SELECT name FROM metadata WHERE name GLOB ? || '*'")?;
    let names: Vec<String> = statement
        .query_map([KEY_IN_USE], |row| row.get(0))?
        .collect::<rusqlite::Result<_>>()?;
    require_keys(names.iter().map(String::as_str), keys)
}

fn cannot_open(settings: &SqliteSettings, cause: &Error) -> Error {
    if let Error::MissingKey(_) = cause {
        return cause.clone();
    }
    Error::Failed(format!(
        "cannot open {}: {cause}",
        settings.file().display()
    ))
}
