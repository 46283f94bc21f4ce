//! What can go wrong in the store, sorted by what the caller does about it.

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("the disk is full: free some space, or cancel events that are no longer wanted")]
    DiskFull,
    #[error(
        "the store has reached max_size: raise it, shorten retention, or cancel events that are no longer wanted"
    )]
    OverMaxSize,
    /// Nothing that is tried now will work.
    #[error("{0}")]
    Unavailable(String),
    #[error(
        "the database is damaged ({0}): stop the relay, move hookhold.db and its -wal file aside, and restore a \
         backup or salvage it with `sqlite3 hookhold.db .recover`"
    )]
    Damaged(String),
    /// The work now belongs to another replica.
    #[error("another replica holds the lease")]
    Fenced,
    #[error("the store has stopped")]
    Stopped,
    #[error("{0}")]
    Failed(String),
}

impl Error {
    pub(super) fn newer(found: i64, known: usize) -> Self {
        Self::Failed(format!(
            "it was written by a newer version of hookhold (storage format {found}, and this one reads up to \
             {known}): upgrade hookhold, or restore a backup made by this version"
        ))
    }

    pub(super) fn unexpected(what: &str) -> Self {
        Self::Damaged(format!("unexpected {what}"))
    }
}
