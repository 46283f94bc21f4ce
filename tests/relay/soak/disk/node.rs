//! A file or a directory, with its synced state, the changes since then, and what a power cut leaves of them.

use std::collections::BTreeMap;

pub type Inode = u64;

/// A sector is written completely or not at all, and writing it does not disturb its neighbours.
const SECTOR: usize = 512;

/// Which of one node's unsynced changes a cut loses.
#[derive(Clone, Copy, Debug)]
pub enum Loss {
    Nothing,
    Everything,
    /// Those after a random point.
    Latest,
    /// Each with this probability, so that a later change can survive an earlier one.
    Changes(f64),
    /// Each sector of each write with this probability. The file grows even if the new sectors are lost.
    Sectors(f64),
}

impl Loss {
    pub fn random() -> Self {
        let probability = fastrand::choice([0.02, 0.1, 0.5]).unwrap();
        let choices = [
            Self::Nothing,
            Self::Everything,
            Self::Latest,
            Self::Changes(probability),
            Self::Sectors(probability),
        ];
        fastrand::choice(choices).unwrap()
    }

    /// For each of `count` changes, whether it is lost as a whole.
    fn choose(self, count: usize) -> Vec<bool> {
        let first_lost = fastrand::usize(..=count);
        let is_lost = |index| match self {
            Self::Nothing => false,
            Self::Everything => true,
            Self::Latest => index >= first_lost,
            Self::Changes(probability) | Self::Sectors(probability) => {
                fastrand::f64() < probability
            }
        };
        (0..count).map(is_lost).collect()
    }
}

/// How much the cuts have destroyed.
#[derive(Default)]
pub struct Losses {
    pub dropped_writes: usize,
    pub torn_writes: usize,
    pub directory_changes: usize,
}

pub trait Change<State> {
    fn apply(&self, state: &mut State);
}

pub struct Cached<State, C> {
    /// What a running program reads.
    pub current: State,
    synced: State,
    unsynced: Vec<C>,
}

impl<State: Clone + Default, C: Change<State>> Default for Cached<State, C> {
    fn default() -> Self {
        Self::durable(State::default())
    }
}

impl<State: Clone, C: Change<State>> Cached<State, C> {
    fn durable(state: State) -> Self {
        Self {
            current: state.clone(),
            synced: state,
            unsynced: Vec::new(),
        }
    }

    pub fn change(&mut self, change: C) {
        change.apply(&mut self.current);
        self.unsynced.push(change);
    }

    fn sync(&mut self) {
        for change in self.unsynced.drain(..) {
            change.apply(&mut self.synced);
        }
    }
}

pub enum FileChange {
    Write { offset: usize, data: Vec<u8> },
    Resize(usize),
}

impl Change<Vec<u8>> for FileChange {
    fn apply(&self, bytes: &mut Vec<u8>) {
        match self {
            Self::Write { offset, data } => write(bytes, *offset, data),
            Self::Resize(length) => bytes.resize(*length, 0),
        }
    }
}

fn write(bytes: &mut Vec<u8>, offset: usize, data: &[u8]) {
    let end = offset + data.len();
    grow(bytes, end);
    bytes[offset..end].copy_from_slice(data);
}

/// `Vec::resize` fills one byte at a time in a debug build, which is too slow here.
fn grow(bytes: &mut Vec<u8>, length: usize) {
    bytes.extend_from_slice(&vec![0; length.saturating_sub(bytes.len())]);
}

/// Gives a name to a node, which loses any other name in that directory, or removes the name.
pub struct EntryChange {
    pub name: String,
    inode: Option<Inode>,
}

impl EntryChange {
    pub fn new(name: &str, inode: Option<Inode>) -> Self {
        let name = name.into();
        Self { name, inode }
    }
}

impl Change<BTreeMap<String, Inode>> for EntryChange {
    fn apply(&self, entries: &mut BTreeMap<String, Inode>) {
        entries.retain(|name, inode| *name != self.name && Some(*inode) != self.inode);
        entries.extend(self.inode.map(|inode| (self.name.clone(), inode)));
    }
}

pub type File = Cached<Vec<u8>, FileChange>;
pub type Directory = Cached<BTreeMap<String, Inode>, EntryChange>;

impl File {
    fn after_cut(&self, loss: Loss, losses: &mut Losses) -> Self {
        let mut bytes = self.synced.clone();
        for (change, is_lost) in self.unsynced.iter().zip(loss.choose(self.unsynced.len())) {
            match (change, loss) {
                (FileChange::Write { offset, data }, Loss::Sectors(probability)) => {
                    write_some_sectors(&mut bytes, *offset, data, probability, losses);
                }
                _ if is_lost => losses.dropped_writes += 1,
                _ => change.apply(&mut bytes),
            }
        }
        Self::durable(bytes)
    }
}

fn write_some_sectors(
    bytes: &mut Vec<u8>,
    offset: usize,
    data: &[u8],
    probability: f64,
    losses: &mut Losses,
) {
    let end = offset + data.len();
    grow(bytes, end);
    let sectors = offset / SECTOR..end.div_ceil(SECTOR);
    let mut written = 0;
    for sector in sectors.clone().filter(|_| fastrand::f64() >= probability) {
        let from = (sector * SECTOR).max(offset);
        let to = ((sector + 1) * SECTOR).min(end);
        write(bytes, from, &data[from - offset..to - offset]);
        written += 1;
    }
    if written == 0 {
        losses.dropped_writes += 1;
    } else if written < sectors.len() {
        losses.torn_writes += 1;
    }
}

impl Directory {
    fn after_cut(&self, loss: Loss, losses: &mut Losses) -> Self {
        let mut entries = self.synced.clone();
        for (change, is_lost) in self.unsynced.iter().zip(loss.choose(self.unsynced.len())) {
            if is_lost {
                losses.directory_changes += 1;
            } else {
                change.apply(&mut entries);
            }
        }
        Self::durable(entries)
    }
}

pub enum Node {
    File(File),
    Directory(Directory),
}

impl Node {
    pub fn sync(&mut self) {
        match self {
            Self::File(file) => file.sync(),
            Self::Directory(directory) => directory.sync(),
        }
    }

    pub fn after_cut(&self, loss: Loss, losses: &mut Losses) -> Self {
        match self {
            Self::File(file) => Self::File(file.after_cut(loss, losses)),
            Self::Directory(directory) => Self::Directory(directory.after_cut(loss, losses)),
        }
    }
}
