//! Cuts the power at each stage of a store's life.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;

use rustix::process::Signal;

use super::disk::{Disk, Loss, Losses, Mount};
use super::history::Totals;
use super::load::Load;
use super::scene::Scene;
use super::snapshot::Snapshot;
use super::{CRASHES_PER_STORE, seeds};
use crate::store::upgrade_format_2::{FORMAT_2, assert_files_are_whole};
use crate::support::{Relay, Setup, run, until};

/// On its first start, the relay has to create all three directories.
const CONFIG: &str = "store = { dir = 'disk/var/lib/data', allow_network_filesystem = true }";
const DATABASE: &str = "var/lib/data/hookhold.db";
const BACKUP: &str = "backups/backup.db";
const FORMAT_1: &[u8] = include_bytes!("../fixtures/format-1.db");
/// The log is created, removed and created again. Its header is synced, and then the migration's commit. The last cut comes
/// after those.
const SYNCS_OF_A_MIGRATION: usize = 6;

/// What the relay is doing when the power is cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    /// Creating a store, or taking its first events.
    FirstStart,
    /// Upgrading a store of format 1.
    Migration,
    /// Committing events, attempts, leases and replays.
    Load,
    /// Copying the write-ahead log into the database.
    Checkpoint,
    /// Writing to a log that it has just truncated.
    AfterIdle,
    Retention,
    Backup,
    /// Taking events into a backup or a copy that was put in place without a sync.
    AfterRestore,
    /// Recovering from a kill, which left unsynced writes in the kernel's cache.
    AfterKill,
    Shutdown,
}

fn stages(seed: u64) -> [Stage; CRASHES_PER_STORE as usize] {
    let mut stages = [
        [Stage::FirstStart, Stage::Migration][seed as usize % 2],
        Stage::Load,
        Stage::Load,
        Stage::Checkpoint,
        Stage::AfterIdle,
        Stage::Retention,
        Stage::Backup,
        Stage::AfterRestore,
        Stage::AfterKill,
        Stage::Shutdown,
    ];
    fastrand::shuffle(&mut stages[2..]);
    stages
}

#[tokio::test]
#[ignore = "needs root, to mount a FUSE filesystem"]
async fn power_cuts_break_no_promise() {
    let mut totals = Totals::default();
    let mut losses = Losses::default();
    let mut cuts = BTreeMap::<_, usize>::new();
    for seed in seeds("SOAK_POWER_CUTS") {
        fastrand::seed(seed);
        let mut machine = Machine::new();
        for stage in stages(seed) {
            println!("power cuts: SOAK_SEED={seed}, {stage:?}");
            machine.scene.has_short_retention = stage == Stage::Retention;
            let backup = machine.run_until_cut(stage).await;
            machine = machine.reboot(Loss::random, &mut losses);

            let snapshot = machine.snapshot(DATABASE).expect("the store is damaged");
            machine.scene.check_after_crash(&snapshot);
            if stage == Stage::Migration {
                assert_eq!(snapshot.bodies, format_1().bodies);
            }
            if let Some(backup) = backup {
                machine.check_backup(&backup);
            }
            *cuts.entry(stage).or_default() += 1;
        }
        machine.finish(&mut totals).await;
    }
    println!("{} power cuts: {totals}", cuts.values().sum::<usize>());
    println!("by stage: {cuts:?}");
    println!(
        "the cuts dropped {} writes, tore {} and undid {} directory changes",
        losses.dropped_writes, losses.torn_writes, losses.directory_changes
    );
    totals.assert_every_kind_of_work_was_done();
}

/// Unlike the store of format 1, this one has leases, tool results, kept requests and audit entries.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs root, to mount a FUSE filesystem"]
async fn a_store_of_the_second_format_is_whole_after_a_power_cut_in_its_upgrade() {
    let mut formats = BTreeSet::new();
    for seed in seeds("SOAK_POWER_CUTS") {
        fastrand::seed(seed);
        for allowed in 0..SYNCS_OF_A_MIGRATION {
            println!("upgrade: SOAK_SEED={seed}, after {allowed} syncs");
            let machine = Machine::new();
            let setup = machine.scene.setup().without("targets");
            machine.cut_migration(&setup, FORMAT_2, allowed).await;
            let machine = machine.reboot(Loss::random, &mut Losses::default());
            let snapshot = machine.snapshot(DATABASE).expect("the store is damaged");
            formats.insert(snapshot.format);
            assert_files_are_whole(|suffix| machine.read(DATABASE, suffix)).await;
        }
    }
    assert_eq!(formats, [2, 3].into());
}

/// This shows that `power_cuts_break_no_promise` can fail, and that it is the syncs that make it pass.
#[tokio::test]
#[ignore = "needs root, to mount a FUSE filesystem"]
async fn a_disk_that_ignores_syncs_loses_acknowledged_events() {
    fastrand::seed(0);
    for loss in [Loss::Everything, Loss::Changes(0.5), Loss::Sectors(0.5)] {
        let machine = Machine::new();
        machine.start().await.stop().await;
        machine.mount.disk().sync_all();
        machine.mount.disk().ignores_syncs = true;
        machine.load_until_cut(machine.start().await).await;
        let machine = machine.reboot(|| loss, &mut Losses::default());

        let acknowledged = machine.scene.history.lock().acknowledged.len();
        match machine.snapshot(DATABASE) {
            Ok(snapshot) => {
                let lost = machine.scene.lost_events(&snapshot, acknowledged).len();
                println!("without syncs, {loss:?}: lost {lost} of {acknowledged} events");
                assert!(lost > 0);
            }
            Err(_) => {
                println!("without syncs, {loss:?}: the store is damaged");
                assert!(!matches!(loss, Loss::Everything));
            }
        }
    }
}

/// The random cuts lose a particular directory or file only now and then. These cuts lose all that they may.
#[tokio::test]
#[ignore = "needs root, to mount a FUSE filesystem"]
async fn a_store_that_is_new_or_was_just_put_in_place_is_durable_from_its_first_event() {
    for restore in [None, Some(Restore::Backup), Some(Restore::Copy)] {
        let machine = Machine::new();
        if let Some(restore) = restore {
            machine.start().await.stop().await;
            machine.mount.disk().sync_all();
            machine.restore(restore).await;
        }
        let relay = machine.start().await;
        let ids = relay.accept_many(1).await;
        machine.cut_and_kill(relay);
        let machine = machine.reboot(|| Loss::Everything, &mut Losses::default());
        let snapshot = machine.snapshot(DATABASE).expect("the store is damaged");
        assert_eq!(ids, snapshot.bodies.into_keys().collect(), "{restore:?}");
    }
}

#[tokio::test]
#[ignore = "needs root, to mount a FUSE filesystem"]
async fn a_generated_secret_survives_a_power_cut() {
    let machine = Machine::new();
    let init = format!("cd disk && {} init", env!("CARGO_BIN_EXE_hookhold"));
    machine.shell(&init).await;
    let secret = machine.mount.disk().read("omnara.secret").unwrap().to_vec();
    let machine = machine.reboot(|| Loss::Everything, &mut Losses::default());
    assert_eq!(machine.mount.disk().read("omnara.secret"), Some(&*secret));
}

fn format_1() -> Snapshot {
    Snapshot::take(|suffix| suffix.is_empty().then(|| FORMAT_1.to_vec())).unwrap()
}

#[derive(Clone, Copy, Debug)]
enum Restore {
    /// A backup, by the commands in the manual.
    Backup,
    /// A copy of the stopped relay's directory.
    Copy,
}

struct BackupCommand {
    /// How many events had been acknowledged when it started.
    acknowledged: usize,
    succeeded: bool,
}

/// The mount comes first, so that it is dropped before the directory that it is in.
struct Machine {
    mount: Mount,
    scene: Scene,
}

impl Machine {
    fn new() -> Self {
        Self::boot(Disk::empty(), Scene::new(CONFIG))
    }

    fn boot(disk: Disk, scene: Scene) -> Self {
        let mount = Mount::new(disk, &scene.setup().dir().join("disk"));
        Self { mount, scene }
    }

    fn reboot(self, loss: impl FnMut() -> Loss, losses: &mut Losses) -> Self {
        let disk = self.mount.disk().after_cut(loss, losses);
        drop(self.mount);
        Self::boot(disk, self.scene)
    }

    async fn finish(self, totals: &mut Totals) {
        let setup = self.scene.setup();
        let Self { mount, scene } = self;
        scene.finish(totals).await;
        drop(mount);
        drop(setup);
    }

    async fn start(&self) -> Relay {
        self.scene.setup().start().await
    }

    async fn shell(&self, script: &str) {
        let mut command = Command::new("sh");
        command.args(["-ec", script]);
        run(command.current_dir(self.scene.setup().dir()))
            .await
            .ok();
    }

    fn snapshot(&self, path: &str) -> Result<Snapshot, String> {
        Snapshot::take(|suffix| self.read(path, suffix))
    }

    fn read(&self, path: &str, suffix: &str) -> Option<Vec<u8>> {
        let disk = self.mount.disk();
        disk.read(&format!("{path}{suffix}")).map(Vec::from)
    }

    /// Schedules the cut for one of the next `within` syncs or directory changes on matching paths.
    fn schedule_cut(&self, within: usize, counts_path: fn(&str) -> bool) {
        let allowed = fastrand::usize(..within);
        self.mount.disk().cut_after(allowed, counts_path);
    }

    /// Waits for the scheduled cut, but no longer than `work` takes.
    async fn until_cut(&self, work: impl Future) {
        let power = self.mount.disk().power.clone();
        power.run_until_cancelled(work).await;
    }

    fn cut_and_kill(&self, relay: Relay) {
        self.mount.disk().power.cancel();
        drop(relay);
    }

    async fn load_until_cut(&self, relay: Relay) {
        let Ok(mut load) = self.scene.try_load(&relay, 100).await else {
            // A relay does not outlive its disk for long.
            let is_off = self.mount.disk().power.is_cancelled();
            return assert!(is_off, "the relay is gone, although the power is on");
        };
        self.until_cut(load.wait_for_one_sender()).await;
        self.cut_and_kill(relay);
        load.finish().await;
    }

    /// Starts a relay that the scheduled cut may stop from starting.
    async fn try_start(&self, setup: &Setup) -> Option<Relay> {
        let started = setup.try_start().await;
        let is_off = self.mount.disk().power.is_cancelled();
        started.inspect_err(|log| assert!(is_off, "{log}")).ok()
    }

    async fn start_and_load_until_cut(&self) {
        if let Some(relay) = self.try_start(&self.scene.setup()).await {
            self.load_until_cut(relay).await;
        }
    }

    async fn start_with_load(&self) -> (Relay, Load) {
        let relay = self.start().await;
        let load = self.scene.load(&relay, fastrand::usize(1..40)).await;
        (relay, load)
    }

    async fn run_until_cut(&self, stage: Stage) -> Option<BackupCommand> {
        let is_log = |path: &str| path.ends_with("-wal");
        match stage {
            Stage::FirstStart => {
                self.schedule_cut(40, |_| true);
                self.start_and_load_until_cut().await;
            }
            Stage::Migration => {
                let allowed = fastrand::usize(..SYNCS_OF_A_MIGRATION);
                self.cut_migration(&self.scene.setup(), FORMAT_1, allowed)
                    .await;
            }
            Stage::Load => {
                let relay = self.start().await;
                self.schedule_cut(60, is_log);
                self.load_until_cut(relay).await;
            }
            Stage::Checkpoint => {
                let relay = self.start().await;
                self.schedule_cut(3, |path| path.ends_with(".db"));
                self.load_until_cut(relay).await;
            }
            Stage::AfterIdle => {
                let (relay, load) = self.start_with_load().await;
                load.finish().await;
                let log = format!("{DATABASE}-wal");
                until("the idle relay has truncated its log", async || {
                    self.mount.disk().read(&log) == Some(&[])
                })
                .await;
                self.schedule_cut(4, is_log);
                self.load_until_cut(relay).await;
            }
            // Retention makes its first pass as the relay starts.
            Stage::Retention => {
                self.schedule_cut(10, is_log);
                self.start_and_load_until_cut().await;
            }
            Stage::Backup => return Some(self.cut_backup().await),
            Stage::AfterRestore => {
                let restore = fastrand::choice([Restore::Backup, Restore::Copy]);
                self.restore(restore.unwrap()).await;
                let relay = self.start().await;
                self.schedule_cut(20, is_log);
                self.load_until_cut(relay).await;
            }
            Stage::AfterKill => {
                let (relay, mut load) = self.start_with_load().await;
                load.wait_for_one_sender().await;
                drop(relay);
                load.finish().await;
                self.schedule_cut(20, |_| true);
                self.start_and_load_until_cut().await;
            }
            Stage::Shutdown => self.cut_shutdown().await,
        }
        None
    }

    /// The relay gets no events, so that the store must hold exactly those of the fixture.
    async fn cut_migration(&self, setup: &Setup, fixture: &[u8], allowed_syncs: usize) {
        std::fs::write(setup.dir().join("old.db"), fixture).unwrap();
        let install = format!("mkdir -p disk/var/lib/data; cp old.db disk/{DATABASE}");
        self.shell(&install).await;
        self.mount.disk().sync_all();
        self.mount
            .disk()
            .cut_after(allowed_syncs, |path| path.ends_with("-wal"));
        if let Some(relay) = self.try_start(setup).await {
            self.cut_and_kill(relay);
        }
    }

    async fn cut_backup(&self) -> BackupCommand {
        self.shell("mkdir disk/backups").await;
        self.mount.disk().sync_all();
        let (relay, load) = self.start_with_load().await;
        self.schedule_cut(24, |path| path.contains("backup"));
        let acknowledged = self.scene.history.lock().acknowledged.len();
        let output = relay.cli(&["backup", &format!("disk/{BACKUP}")]).await;
        let succeeded = output.code == 0;
        let is_off = self.mount.disk().power.is_cancelled();
        assert!(succeeded || is_off, "{output:?}");
        self.cut_and_kill(relay);
        load.finish().await;
        BackupCommand {
            acknowledged,
            succeeded,
        }
    }

    /// A backup must exist if its command succeeded, and be complete if it exists.
    fn check_backup(&self, command: &BackupCommand) {
        if self.mount.disk().read(BACKUP).is_none() {
            return assert!(!command.succeeded, "the backup was lost");
        }
        let snapshot = self.snapshot(BACKUP).expect("the backup is damaged");
        let lost = self.scene.lost_events(&snapshot, command.acknowledged);
        assert!(lost.is_empty(), "the backup lacks {lost:?}");
    }

    async fn restore(&self, restore: Restore) {
        let relay = self.start().await;
        let script = match restore {
            Restore::Backup => {
                // A backup does not know of a tool that runs after it was taken.
                // A call that a crash interrupted dies meanwhile.
                let drained = relay.cli(&["drain", "--target", "tools"]).await;
                assert!(
                    drained.code == 0 || drained.stderr.contains("died during the drain"),
                    "{drained:?}"
                );
                relay.cli(&["backup", "restored.db"]).await.ok();
                "install -d -m 0700 data; cp ../../../restored.db data/hookhold.db"
            }
            Restore::Copy => "cp -r data.old data",
        };
        relay.stop().await;
        let script = format!("cd disk/var/lib; mv data data.old; {script}");
        self.shell(&script).await;
    }

    /// A relay that stops makes a last checkpoint, and then deletes the log and its index.
    async fn cut_shutdown(&self) {
        let (mut relay, load) = self.start_with_load().await;
        load.finish().await;
        self.schedule_cut(5, |path| path.ends_with(".db") || path.ends_with("-shm"));
        relay.signal(Signal::TERM);
        self.until_cut(relay.wait_for_exit()).await;
        self.cut_and_kill(relay);
    }
}
