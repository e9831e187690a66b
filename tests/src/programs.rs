//! Finds the workspace's programs, and ports for them.

use std::{
    collections::BTreeSet,
    env,
    net::TcpListener,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use parking_lot::Mutex;
use tokio::io::AsyncWriteExt;

use crate::PATIENCE;

/// A command that runs an up-to-date build of `rescind`, `rescind-sql` or a demo, with no `RESCIND_*`
/// setting inherited.
pub fn program(name: &str) -> Command {
    let mut command = Command::new(built(name));
    remove_variables(&mut command, &["RESCIND_", "DATABASE_URL"]);
    command
}

/// How a program ended, and what it printed.
#[derive(Debug)]
pub struct Finished {
    pub ok: bool,
    pub stdout: String,
    pub stderr: String,
}

/// Runs a program to its end, with this text as its input.
pub async fn run_program(name: &str, arguments: &[&str], input: &str) -> Finished {
    let mut command = tokio::process::Command::from(program(name));
    command
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true);
    let mut process = command.spawn().expect("the program starts");
    let mut stdin = process.stdin.take().expect("piped");
    // It may end without reading everything.
    let feed = async move { drop(stdin.write_all(input.as_bytes()).await) };
    let ((), output) = tokio::join!(feed, tokio::time::timeout(PATIENCE, process.wait_with_output()));
    let output = output.expect("the program ends in time").expect("the program's output");
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).expect("UTF-8"));
    Finished { ok: output.status.success(), stdout, stderr }
}

/// Cargo builds only a package's own programs for its tests, so ask it for the others, once each.
/// `TEST_PROGRAMS_BUILT` says that the caller has done so already.
fn built(name: &str) -> PathBuf {
    static BUILT: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

    let this = env::current_exe().expect("this program's path");
    let folder =
        this.ancestors().skip(1).find(|folder| !folder.ends_with("deps")).expect("a profile's folder");
    let mut done = BUILT.lock();
    if env::var_os("TEST_PROGRAMS_BUILT").is_none() && !done.contains(name) {
        let mut cargo = Command::new(env!("CARGO"));
        cargo.current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(".."));
        cargo.args(["build", "--workspace", "--bin", name, "--target-dir"]).arg(folder.join(".."));
        cargo.args(folder.ends_with("release").then_some("--release"));
        // Cargo sets these for a test, and build scripts that watch them would run again.
        remove_variables(&mut cargo, &["CARGO_PKG_", "CARGO_MANIFEST_", "OUT_DIR"]);
        let output = cargo.output().expect("cargo runs");
        assert!(output.status.success(), "can't build {name}:\n{}", String::from_utf8_lossy(&output.stderr));
        done.insert(name.to_owned());
    }
    folder.join(name)
}

fn remove_variables(command: &mut Command, prefixes: &[&str]) {
    for (name, _) in env::vars_os() {
        if prefixes.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            command.env_remove(name);
        }
    }
}

/// A loopback address that stays free while its server is down: it is never handed out twice, and lies
/// below the ports that the kernel gives to outgoing connections.
pub fn free_address() -> String {
    static TAKEN: Mutex<BTreeSet<u16>> = Mutex::new(BTreeSet::new());

    loop {
        let port = rand::random_range(20_000..32_000);
        if TAKEN.lock().insert(port) && TcpListener::bind(("127.0.0.1", port)).is_ok() {
            return format!("127.0.0.1:{port}");
        }
    }
}
