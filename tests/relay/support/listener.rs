//! A running `hookhold listen`.

use std::fs::File;
use std::process::Command;

use rustix::process::{Signal, kill_process};
use tempfile::TempDir;

use super::process::Process;
use super::{eventually, until};

pub struct Listener {
    process: Process,
    dir: TempDir,
}

impl Listener {
    /// Returns once the command has said that it is ready, after which it misses no event.
    pub async fn start(command: &mut Command) -> Self {
        let dir = tempfile::tempdir().unwrap();
        command.stdout(File::create(dir.path().join("stdout")).unwrap());
        let process = Process::spawn(command, dir.path().join("stderr"));
        let listener = Self { process, dir };
        listener.wait_for_message("Ready").await;
        listener
    }

    /// What it has printed to standard error.
    pub fn messages(&self) -> String {
        self.process.log()
    }

    pub async fn wait_for_message(&self, text: &str) {
        until(&format!("listen prints {text}"), async || {
            self.messages().contains(text)
        })
        .await;
    }

    /// The local secret that it printed.
    pub fn secret(&self) -> String {
        let messages = self.messages();
        let mut words = messages.split_whitespace();
        words
            .find(|word| word.starts_with("whsec_"))
            .unwrap()
            .into()
    }

    /// Waits for this many lines on standard output.
    pub async fn lines(&self, count: usize) -> Vec<String> {
        eventually(&format!("listen prints {count} lines"), async || {
            let text = std::fs::read_to_string(self.dir.path().join("stdout")).unwrap();
            (text.matches('\n').count() >= count).then(|| text.lines().map(Into::into).collect())
        })
        .await
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.process.pid(), signal).unwrap();
    }

    pub async fn exit_code(&mut self) -> Option<i32> {
        self.process.exit_code().await
    }
}
