//! The coordinator as a process: its settings, its guards, its data folder and its cluster.

mod cluster;
mod folder;
mod security;
mod settings;

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Child, Command},
};

use rescind_tests::{ADMIN_TOKEN, eventually, free_address, program, wire};
use serde_json::Value;

/// A `rescind` process that a test has given flags of its own. It is killed when dropped.
struct Process {
    child: Child,
    log: tempfile::NamedTempFile,
}

impl Process {
    fn spawn(command: &mut Command) -> Self {
        let log = tempfile::NamedTempFile::new().unwrap();
        let file = || log.as_file().try_clone().unwrap();
        Self { child: command.stdout(file()).stderr(file()).spawn().unwrap(), log }
    }

    async fn start(command: &mut Command) -> Self {
        let mut process = Self::spawn(command);
        eventually("the node has started", async || {
            assert!(process.child.try_wait().unwrap().is_none(), "{}", process.log());
            process.log().contains("started")
        })
        .await;
        process
    }

    fn log(&self) -> String {
        fs::read_to_string(self.log.path()).unwrap()
    }

    /// Whether it ended well, and all that it printed.
    async fn end(mut self) -> (bool, String) {
        eventually("the process ends", async || self.child.try_wait().unwrap().is_some()).await;
        (self.child.wait().unwrap().success(), self.log())
    }

    async fn assert_fails(self, words: &[&str]) -> String {
        let (ok, log) = self.end().await;
        assert!(
            !ok && words.iter().all(|word| log.contains(word)),
            "expected a failure with {words:?}:\n{log}"
        );
        log
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

/// The ports and folder of a node outside any harness cluster.
struct Site {
    address: String,
    http: String,
    root: tempfile::TempDir,
}

impl Site {
    fn new() -> Self {
        Self { address: free_address(), http: free_address(), root: tempfile::tempdir().unwrap() }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    fn serve(&self, flags: &[&str]) -> Command {
        let mut command = program("rescind");
        command.current_dir(self.root.path()).envs([("RESCIND_ADMIN_TOKEN", ADMIN_TOKEN), wire::LONG_LEASE]);
        command
            .args(["serve", "--listen", &self.address, "--http", &self.http, "--data-dir", "data"])
            .args(flags);
        command
    }
}

async fn assert_refused(command: &mut Command, words: &[&str]) -> String {
    Process::spawn(command).assert_fails(words).await
}

fn admin_command(http: &str, arguments: &[&str]) -> Command {
    let mut command = program("rescind");
    command
        .args(arguments)
        .args(["--http", http, "--yes", "--reason", "a test"])
        .env("RESCIND_ADMIN_TOKEN", ADMIN_TOKEN);
    command
}

async fn run(command: &mut Command) -> String {
    let (ok, log) = Process::spawn(command).end().await;
    assert!(ok, "{log}");
    log
}

/// Null if the command fails.
async fn ask(http: &str, arguments: &[&str]) -> Value {
    let mut command = program("rescind");
    command.args(arguments).args(["--http", http, "--json"]).env("RESCIND_ADMIN_TOKEN", ADMIN_TOKEN);
    serde_json::from_str(&Process::spawn(&mut command).end().await.1).unwrap_or_default()
}

fn files(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}
