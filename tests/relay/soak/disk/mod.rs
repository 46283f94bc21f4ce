//! A filesystem in memory that can lose power.
//!
//! It promises no more than POSIX does. A file's data is durable once that file is synced, and a name is durable
//! once its directory is synced. At a cut, any of the other changes may be lost, whatever their order.

mod mount;
mod node;
mod tests;

use std::collections::BTreeMap;

use fuser::Errno;
use tokio_util::sync::CancellationToken;

pub use mount::Mount;
use node::{Directory, EntryChange, File, FileChange, Inode, Node};
pub use node::{Loss, Losses};

const ROOT: Inode = 1;

pub struct Disk {
    /// A node is never removed, because a lost deletion can bring it back.
    nodes: BTreeMap<Inode, Node>,
    scheduled_cut: Option<ScheduledCut>,
    /// Once this is cancelled, every change and every sync fails.
    pub power: CancellationToken,
    /// If set, a sync succeeds and does nothing.
    pub ignores_syncs: bool,
}

struct ScheduledCut {
    operations_left: usize,
    counts_path: fn(&str) -> bool,
}

impl Disk {
    pub fn empty() -> Self {
        Self {
            nodes: [(ROOT, Node::Directory(Directory::default()))].into(),
            scheduled_cut: None,
            power: CancellationToken::new(),
            ignores_syncs: false,
        }
    }

    /// Lets `allowed` syncs and directory changes on matching paths succeed, and cuts the power during the next.
    /// Writes need not be counted: losing the latest writes before a sync is the same as cutting among them.
    pub fn cut_after(&mut self, allowed: usize, counts_path: fn(&str) -> bool) {
        self.scheduled_cut = Some(ScheduledCut {
            operations_left: allowed,
            counts_path,
        });
    }

    /// What the disk holds when the power is back. `loss` is asked once for each file and each directory.
    pub fn after_cut(&self, mut loss: impl FnMut() -> Loss, losses: &mut Losses) -> Self {
        let mut disk = Self::empty();
        let mut reachable = vec![ROOT];
        while let Some(inode) = reachable.pop() {
            let node = self.nodes[&inode].after_cut(loss(), losses);
            if let Node::Directory(directory) = &node {
                reachable.extend(directory.current.values());
            }
            disk.nodes.insert(inode, node);
        }
        disk
    }

    pub fn read(&self, path: &str) -> Option<&[u8]> {
        let child = |parent, name| self.child(parent, name).ok();
        let inode = path.split('/').try_fold(ROOT, child)?;
        Some(&self.file(inode).ok()?.current)
    }

    /// Syncs everything, as the `sync` command does.
    pub fn sync_all(&mut self) {
        self.nodes.values_mut().for_each(Node::sync);
    }

    fn file(&self, inode: Inode) -> Result<&File, Errno> {
        match &self.nodes[&inode] {
            Node::File(file) => Ok(file),
            Node::Directory(_) => Err(Errno::EISDIR),
        }
    }

    fn entries(&self, inode: Inode) -> Result<&BTreeMap<String, Inode>, Errno> {
        match &self.nodes[&inode] {
            Node::Directory(directory) => Ok(&directory.current),
            Node::File(_) => Err(Errno::ENOTDIR),
        }
    }

    fn child(&self, parent: Inode, name: &str) -> Result<Inode, Errno> {
        let child = self.entries(parent)?.get(name);
        child.copied().ok_or(Errno::ENOENT)
    }

    fn path_of(&self, wanted: Inode, from: Inode) -> Option<String> {
        if wanted == from {
            return Some(String::new());
        }
        let mut entries = self.entries(from).ok()?.iter();
        entries.find_map(|(name, &child)| Some(format!("/{name}{}", self.path_of(wanted, child)?)))
    }

    fn check_power(&self) -> Result<(), Errno> {
        if self.power.is_cancelled() {
            return Err(Errno::EIO);
        }
        Ok(())
    }

    fn count_operation(&mut self, inode: Inode, suffix: &str) -> Result<(), Errno> {
        let path = self.path_of(inode, ROOT).unwrap_or_default() + suffix;
        if let Some(cut) = &mut self.scheduled_cut
            && (cut.counts_path)(&path)
        {
            match cut.operations_left.checked_sub(1) {
                Some(left) => cut.operations_left = left,
                None => self.power.cancel(),
            }
        }
        self.check_power()
    }

    fn sync(&mut self, inode: Inode) -> Result<(), Errno> {
        self.count_operation(inode, "")?;
        if !self.ignores_syncs {
            self.nodes.entry(inode).and_modify(Node::sync);
        }
        Ok(())
    }

    fn change_file(&mut self, inode: Inode, change: FileChange) -> Result<(), Errno> {
        self.check_power()?;
        let Some(Node::File(file)) = self.nodes.get_mut(&inode) else {
            return Err(Errno::EISDIR);
        };
        file.change(change);
        Ok(())
    }

    fn change_entry(&mut self, parent: Inode, change: EntryChange) -> Result<(), Errno> {
        self.count_operation(parent, &format!("/{}", change.name))?;
        let Some(Node::Directory(directory)) = self.nodes.get_mut(&parent) else {
            return Err(Errno::ENOTDIR);
        };
        directory.change(change);
        Ok(())
    }

    fn create(&mut self, parent: Inode, name: &str, node: Node) -> Result<Inode, Errno> {
        if self.child(parent, name).is_ok() {
            return Err(Errno::EEXIST);
        }
        let inode = self.nodes.keys().next_back().unwrap() + 1;
        self.nodes.insert(inode, node);
        self.change_entry(parent, EntryChange::new(name, Some(inode)))?;
        Ok(inode)
    }

    fn remove(&mut self, parent: Inode, name: &str) -> Result<(), Errno> {
        let entries = self.entries(self.child(parent, name)?);
        if entries.is_ok_and(|entries| !entries.is_empty()) {
            return Err(Errno::ENOTEMPTY);
        }
        self.change_entry(parent, EntryChange::new(name, None))
    }

    /// A rename is atomic, but it is not durable until the directory is synced.
    fn rename(&mut self, parent: Inode, from: &str, to: &str) -> Result<(), Errno> {
        let inode = self.child(parent, from)?;
        self.change_entry(parent, EntryChange::new(to, Some(inode)))
    }
}
