//! Where a SQLite store is, and how large it may grow.

use std::path::PathBuf;

pub const FILE_NAME: &str = "hookhold.db";
pub const LOCK_NAME: &str = "hookhold.lock";

#[derive(Clone, Debug, PartialEq)]
pub struct SqliteSettings {
    pub dir: PathBuf,
    pub max_size: Option<u64>,
    pub allow_network_filesystem: bool,
}

impl SqliteSettings {
    pub fn new(dir: PathBuf) -> Self {
        Self {
            dir,
            max_size: None,
            allow_network_filesystem: false,
        }
    }

    pub fn file(&self) -> PathBuf {
        self.dir.join(FILE_NAME)
    }

    pub fn lock_file(&self) -> PathBuf {
        self.dir.join(LOCK_NAME)
    }

    pub fn wal_file(&self) -> PathBuf {
        self.dir.join(format!("{FILE_NAME}-wal"))
    }
}
