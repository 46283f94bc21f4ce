//! Checks that the disk loses what it may lose, and nothing else.

use std::collections::BTreeSet;

use super::node::{File, FileChange, Inode, Node};
use super::{Disk, Loss, Losses, ROOT};

fn create(disk: &mut Disk, name: &str) -> Inode {
    let file = Node::File(File::default());
    disk.create(ROOT, name, file).unwrap()
}

fn write(disk: &mut Disk, file: Inode, offset: usize, data: &[u8]) {
    let data = data.to_vec();
    let change = FileChange::Write { offset, data };
    disk.change_file(file, change).unwrap();
}

/// Everything that `observe` can see after a cut.
fn outcomes<T: Ord>(disk: &Disk, observe: impl Fn(&Disk) -> T) -> BTreeSet<T> {
    fastrand::seed(1);
    let cut = |_| observe(&disk.after_cut(Loss::random, &mut Losses::default()));
    (0..500).map(cut).collect()
}

#[test]
fn unsynced_sectors_survive_in_every_combination_and_synced_ones_always() {
    let mut disk = Disk::empty();
    let file = create(&mut disk, "file");
    write(&mut disk, file, 0, &[1; 1536]);
    disk.sync_all();
    write(&mut disk, file, 0, &[2; 1024]);
    write(&mut disk, file, 1024, &[2; 512]);
    let sectors = |disk: &Disk| [0, 512, 1024].map(|at| disk.read("file").unwrap()[at]);
    assert_eq!(outcomes(&disk, sectors).len(), 8);
    disk.sync(file).unwrap();
    assert_eq!(outcomes(&disk, sectors), [[2; 3]].into());
}

#[test]
fn a_name_is_durable_only_once_its_directory_is_synced() {
    let mut disk = Disk::empty();
    let file = create(&mut disk, "old");
    disk.sync(file).unwrap();
    disk.rename(ROOT, "old", "new").unwrap();
    let names = |disk: &Disk| ["old", "new"].map(|name| disk.read(name).is_some());
    let possible = [[false, false], [true, false], [false, true]];
    assert_eq!(outcomes(&disk, names), possible.into());
    disk.sync(ROOT).unwrap();
    assert_eq!(outcomes(&disk, names), [[false, true]].into());
}
