//! Serves a [`Disk`] through FUSE. The kernel passes on each write at once, and handles file locks by itself.
//!
//! Only other processes may open the mounted files. A process that is killed while it has files open on a
//! filesystem that it serves can never exit.

use std::ffi::OsStr;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use fuser::{
    BackgroundSession, BsdFileFlags, Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags,
    Generation, INodeNo, LockOwner, OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate,
    ReplyData, ReplyDirectory, ReplyEmpty, ReplyEntry, ReplyStatfs, ReplyWrite, Request, TimeOrNow,
    WriteFlags,
};
use parking_lot::{Mutex, MutexGuard};

use super::Disk;
use super::node::{Directory, File, FileChange, Inode, Node};

/// Every change passes through the kernel, so what it has cached stays true.
const CACHED_FOR: Duration = Duration::from_secs(3600);

/// Dropping this unmounts the disk, which discards the kernel's cache as a power cut does.
pub struct Mount {
    disk: Arc<Mutex<Disk>>,
    _session: BackgroundSession,
}

impl Mount {
    pub fn new(disk: Disk, at: &Path) -> Self {
        std::fs::create_dir_all(at).unwrap();
        let disk = Arc::new(Mutex::new(disk));
        let session = fuser::spawn_mount(Server(disk.clone()), at, &fuser::Config::default());
        Self {
            disk,
            _session: session.expect("cannot mount a FUSE filesystem: run this test as root"),
        }
    }

    pub fn disk(&self) -> MutexGuard<'_, Disk> {
        self.disk.lock()
    }
}

struct Server(Arc<Mutex<Disk>>);

fn attributes(disk: &Disk, inode: Inode) -> FileAttr {
    let (kind, size) = match disk.file(inode) {
        Ok(file) => (FileType::RegularFile, file.current.len() as u64),
        Err(_) => (FileType::Directory, 0),
    };
    FileAttr {
        ino: INodeNo(inode),
        size,
        blocks: size.div_ceil(512),
        atime: UNIX_EPOCH,
        mtime: UNIX_EPOCH,
        ctime: UNIX_EPOCH,
        crtime: UNIX_EPOCH,
        kind,
        perm: 0o700,
        nlink: 1,
        uid: rustix::process::getuid().as_raw(),
        gid: rustix::process::getgid().as_raw(),
        rdev: 0,
        blksize: 4096,
        flags: 0,
    }
}

fn text(name: &OsStr) -> &str {
    name.to_str().unwrap()
}

fn reply_empty(reply: ReplyEmpty, result: Result<(), Errno>) {
    match result {
        Ok(()) => reply.ok(),
        Err(error) => reply.error(error),
    }
}

fn reply_entry(reply: ReplyEntry, disk: &Disk, result: Result<Inode, Errno>) {
    match result {
        Ok(inode) => reply.entry(&CACHED_FOR, &attributes(disk, inode), Generation(0)),
        Err(error) => reply.error(error),
    }
}

impl Filesystem for Server {
    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let disk = self.0.lock();
        reply_entry(reply, &disk, disk.child(parent.0, text(name)));
    }

    fn getattr(&self, _: &Request, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        reply.attr(&CACHED_FOR, &attributes(&self.0.lock(), inode.0));
    }

    fn setattr(
        &self,
        _: &Request,
        inode: INodeNo,
        _mode: Option<u32>,
        _uid: Option<u32>,
        _gid: Option<u32>,
        size: Option<u64>,
        _: Option<TimeOrNow>,
        _: Option<TimeOrNow>,
        _: Option<SystemTime>,
        _: Option<FileHandle>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        _: bool,
        reply: ReplyAttr,
    ) {
        let mut disk = self.0.lock();
        let resize = |size| disk.change_file(inode.0, FileChange::Resize(size as usize));
        match size.map(resize) {
            Some(Err(error)) => reply.error(error),
            _ => reply.attr(&CACHED_FOR, &attributes(&disk, inode.0)),
        }
    }

    fn create(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        _mode: u32,
        _umask: u32,
        _flags: i32,
        _: bool,
        _: Owner,
        reply: ReplyCreate,
    ) {
        let mut disk = self.0.lock();
        match disk.create(parent.0, text(name), Node::File(File::default())) {
            Ok(inode) => reply.created(
                &CACHED_FOR,
                &attributes(&disk, inode),
                Generation(0),
                FileHandle(0),
                FopenFlags::empty(),
            ),
            Err(error) => reply.error(error),
        }
    }

    fn mkdir(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        _mode: u32,
        _umask: u32,
        _: Owner,
        reply: ReplyEntry,
    ) {
        let mut disk = self.0.lock();
        let created = disk.create(parent.0, text(name), Node::Directory(Directory::default()));
        reply_entry(reply, &disk, created);
    }

    fn unlink(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        reply_empty(reply, self.0.lock().remove(parent.0, text(name)));
    }

    fn rmdir(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        reply_empty(reply, self.0.lock().remove(parent.0, text(name)));
    }

    /// The kernel has refused a rename that must not replace an existing name before it gets here.
    fn rename(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        new_parent: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        if parent != new_parent || flags.contains(RenameFlags::RENAME_EXCHANGE) {
            return reply.error(Errno::EINVAL);
        }
        let renamed = self.0.lock().rename(parent.0, text(name), text(new_name));
        reply_empty(reply, renamed);
    }

    fn read(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        match self.0.lock().file(inode.0) {
            Ok(file) => {
                let rest = file.current.get(offset as usize..).unwrap_or_default();
                reply.data(&rest[..rest.len().min(size as usize)]);
            }
            Err(error) => reply.error(error),
        }
    }

    fn write(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        data: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let change = FileChange::Write {
            offset: offset as usize,
            data: data.to_vec(),
        };
        match self.0.lock().change_file(inode.0, change) {
            Ok(()) => reply.written(data.len() as u32),
            Err(error) => reply.error(error),
        }
    }

    fn fsync(&self, _: &Request, inode: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        reply_empty(reply, self.0.lock().sync(inode.0));
    }

    fn fsyncdir(&self, _: &Request, inode: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        reply_empty(reply, self.0.lock().sync(inode.0));
    }

    /// An entry's position is its inode, so that removing entries during a listing skips none of the others.
    fn readdir(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        mut reply: ReplyDirectory,
    ) {
        let disk = self.0.lock();
        let mut entries: Vec<_> = disk.entries(inode.0).into_iter().flatten().collect();
        entries.sort_by_key(|(_, child)| **child);
        for (name, &child) in entries.into_iter().filter(|(_, child)| **child > offset) {
            if reply.add(INodeNo(child), child, attributes(&disk, child).kind, name) {
                break;
            }
        }
        reply.ok();
    }

    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        let blocks = 1 << 20;
        reply.statfs(blocks, blocks, blocks, blocks, blocks, 4096, 255, 4096);
    }
}
