//! Watches a file that SQLite has open, by its path.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::store::error::{Error, Result};

pub struct OpenFile {
    pub path: PathBuf,
    /// What the path led to when SQLite opened it.
    identity: Option<FileId>,
}

#[derive(PartialEq)]
struct FileId {
    device: u64,
    inode: u64,
}

fn identity_and_size(path: &Path) -> Option<(FileId, u64)> {
    // `metadata` also asks for the file's timestamps. Linux then updates them at the next write, so each commit would dirty
    // the inode. `statx` can leave them out.
    #[cfg(target_os = "linux")]
    {
        use rustix::fs::{AtFlags, CWD, StatxFlags, makedev, statx};
        if let Ok(file) = statx(
            CWD,
            path,
            AtFlags::empty(),
            StatxFlags::INO | StatxFlags::SIZE,
        ) {
            let device = makedev(file.stx_dev_major, file.stx_dev_minor);
            let inode = file.stx_ino;
            return Some((FileId { device, inode }, file.stx_size));
        }
    }
    let file = path.metadata().ok()?;
    let (device, inode) = (file.dev(), file.ino());
    Some((FileId { device, inode }, file.len()))
}

fn identity(path: &Path) -> Option<FileId> {
    identity_and_size(path).map(|(identity, _)| identity)
}

impl OpenFile {
    pub fn new(path: PathBuf) -> Self {
        Self {
            identity: identity(&path),
            path,
        }
    }

    pub fn size(&self) -> u64 {
        identity_and_size(&self.path).map_or(0, |(_, size)| size)
    }

    /// SQLite would go on committing to a deleted file, and a restart would find none of those events.
    pub fn check(&self) -> Result<()> {
        if identity(&self.path) == self.identity {
            return Ok(());
        }
        Err(Error::Unavailable(format!(
            "{} was deleted, moved or replaced: put it back, or restart the relay",
            self.path.display()
        )))
    }
}
