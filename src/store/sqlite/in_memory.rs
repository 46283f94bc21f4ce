//! A SQLite store in memory that runs each transaction on the caller's thread, for the simulator.

use std::fs::File;
use std::task::Poll;

use parking_lot::Mutex;

use super::connection::{SqliteConnection, run_now};
use super::driver::SqliteDriver;
use super::upgrade::{self, CURRENT_FORMAT};
use crate::model::NewEvent;
use crate::store::context::Context;
use crate::store::error::{Error, Result};
use crate::store::insert_queue::InsertResult;
use crate::store::sql::{Data, ReadFn};
use crate::store::transaction::{Txn, WriteFn};

thread_local! {
    /// Copying an empty store is much quicker than running the migrations again for each seed.
    static EMPTY: Vec<u8> = {
        let mut connection = rusqlite::Connection::open_in_memory().unwrap();
        upgrade::upgrade_to(&mut connection, CURRENT_FORMAT).unwrap();
        connection.serialize("main").unwrap().to_vec()
    };
}

pub struct InMemory {
    driver: Mutex<SqliteDriver>,
    context: Context,
    pub fault: Mutex<Option<SimulatedFault>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SimulatedFault {
    Unreachable,
    /// Writes commit, and are reported as failed.
    AnswersLost,
}

/// Is pending once. The simulator polls again when it chooses to.
async fn pause() {
    let mut paused = false;
    let poll = |context: &mut std::task::Context| {
        if std::mem::replace(&mut paused, true) {
            Poll::Ready(())
        } else {
            context.waker().wake_by_ref();
            Poll::Pending
        }
    };
    std::future::poll_fn(poll).await;
}

impl InMemory {
    pub fn new(context: &Context) -> Self {
        let mut inner = rusqlite::Connection::open_in_memory().unwrap();
        EMPTY.with(|empty| {
            inner
                .deserialize_read_exact("main", &empty[..], empty.len(), false)
                .unwrap()
        });
        inner
            .set_db_config(
                rusqlite::config::DbConfig::SQLITE_DBCONFIG_ENABLE_QPSG,
                true,
            )
            .unwrap();
        inner.set_prepared_statement_cache_capacity(128);
        let connection = SqliteConnection {
            inner,
            health: context.health.clone(),
            keyring: context.keyring.clone(),
        };
        Self {
            driver: Mutex::new(SqliteDriver::new(connection).unwrap()),
            context: context.clone(),
            fault: Mutex::default(),
        }
    }

    fn fail_on(&self, fault: SimulatedFault) -> Result<()> {
        match *self.fault.lock() == Some(fault) {
            true => Err(Error::Unavailable(format!("{fault:?}"))),
            false => Ok(()),
        }
    }

    pub async fn read<A: Data, T: Data>(&self, args: A, query: ReadFn<A, T>) -> Result<T> {
        pause().await;
        self.fail_on(SimulatedFault::Unreachable)?;
        run_now(query(&mut *self.driver.lock(), &args))
    }

    pub async fn write<A: Data, T: Data>(&self, args: A, operation: WriteFn<A, T>) -> Result<T> {
        pause().await;
        self.fail_on(SimulatedFault::Unreachable)?;
        let mut driver = self.driver.lock();
        driver.connection.run("BEGIN")?;
        let mut txn = Txn::new(&mut *driver, self.context.clock.timestamp());
        let result = run_now(operation(&mut txn, &args))?;
        let notifications = run_now(txn.finish())?;
        driver.connection.run("COMMIT")?;
        self.context.notifier.publish(notifications);
        self.fail_on(SimulatedFault::AnswersLost).and(Ok(result))
    }

    pub async fn insert(&self, events: Vec<NewEvent>) -> InsertResult {
        self.write((self.context.insert, events), |txn, (insert, events)| {
            Box::pin(async { insert(txn, &events.iter().collect::<Vec<_>>()).await })
        })
        .await
        .map_err(Into::into)
    }

    pub async fn backup(&self) -> Result<(File, u64)> {
        Err(Error::Failed("a store in memory has no backup".into()))
    }

    pub async fn stopped(&self) {
        std::future::pending::<()>().await;
    }

    pub async fn close(&self) {}
}
