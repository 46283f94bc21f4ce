//! Kills the relay under load, and sometimes while it recovers from the kill before.

use std::time::Duration;

use super::history::Totals;
use super::scene::Scene;
use super::snapshot::Snapshot;
use super::{CRASHES_PER_STORE, seeds};
use crate::support::{Process, hookhold};

#[tokio::test]
async fn kills_break_no_promise() {
    let mut totals = Totals::default();
    let mut kills = 0;
    for seed in seeds("SOAK_KILLS") {
        println!("kills: SOAK_SEED={seed}");
        fastrand::seed(seed);
        let mut scene = Scene::new("");
        for round in 0..CRASHES_PER_STORE {
            scene.has_short_retention = round % 4 == 3;
            if round == 5 {
                kill_while_starting(&scene).await;
            } else {
                kill_under_load(&scene).await;
            }
            kills += 1;
            let database = scene.setup().database();
            let read = |suffix: &str| std::fs::read(format!("{}{suffix}", database.display())).ok();
            scene.check_after_crash(&Snapshot::take(read).expect("the store is damaged"));
        }
        scene.finish(&mut totals).await;
    }
    println!("{kills} kills: {totals}");
    totals.assert_every_kind_of_work_was_done();
}

async fn kill_while_starting(scene: &Scene) {
    let setup = scene.setup();
    setup.write();
    let mut command = hookhold(setup.dir(), &["serve"]);
    let _relay = Process::spawn(&mut command, setup.dir().join("starting.log"));
    tokio::time::sleep(Duration::from_millis(fastrand::u64(..60))).await;
}

async fn kill_under_load(scene: &Scene) {
    let relay = scene.setup().start().await;
    let mut load = scene.load(&relay, fastrand::usize(1..80)).await;
    load.wait_for_one_sender().await;
    // Without a random delay, every kill would come just after a commit.
    tokio::time::sleep(Duration::from_millis(fastrand::u64(..10))).await;
    drop(relay);
    load.finish().await;
}
