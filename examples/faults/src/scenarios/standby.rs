//! A failover, on two PostgreSQL servers that the scenario starts for itself.

use std::{
    fs,
    os::unix::fs::{MetadataExt, chown},
    path::{Path, PathBuf},
    process::Stdio,
};

use anyhow::{Context, Result, ensure};
use rescind_tests::{eventually, free_address};
use tokio::process::{Child, Command};

use crate::{book, relay::Relay, say, service::Told, stage::Stage};

/// PostgreSQL refuses to run as root.
const NOBODY: u32 = 65534;

struct Server {
    process: Child,
    address: String,
    url: String,
}

impl Drop for Server {
    /// QUIT, unlike KILL, takes the server's children and shared memory with it.
    fn drop(&mut self) {
        if let Some(id) = self.process.id() {
            let _ = std::process::Command::new("kill").args(["-s", "QUIT", &id.to_string()]).status();
            while matches!(self.process.try_wait(), Ok(None)) {
                std::thread::sleep(std::time::Duration::from_millis(10));
            }
        }
    }
}

pub async fn promoted([east, _]: [String; 2]) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let folder = folder.path();
    if fs::metadata(folder)?.uid() == 0 {
        chown(folder, Some(NOBODY), Some(NOBODY))?;
    }
    run(folder, "initdb", &["-D", "primary", "-U", "postgres", "-A", "trust", "--no-sync"]).await?;
    let primary = serve(folder, "primary").await?;
    book::create_tables(&primary.url).await?;
    run(folder, "pg_basebackup", &["-D", "standby", "-d", &primary.url, "-R", "-c", "fast", "--no-sync"])
        .await?;
    let standby = serve(folder, "standby").await?;
    book::plain(&primary.url, "alter system set synchronous_standby_names = '*'").await?;
    book::plain(&primary.url, "select pg_reload_conf()").await?;
    let synchronous = "select count(*) from pg_stat_replication where sync_state = 'sync'";
    eventually("the standby is synchronous", async || {
        book::numbers(&primary.url, synchronous).await.is_ok_and(|it| it == [[1]])
    })
    .await;

    let (relay, west) = Relay::before(&primary.url)?;
    let stage = Stage::new([east, west], 1).await?;
    let mut service = stage.west_service().await?;
    let (undone, kept) = (stage.prepare(1, &mut service).await?, stage.prepare(2, &mut service).await?);
    say!("wrote two transfers to a primary with a synchronous standby");

    drop(primary);
    book::plain(&standby.url, "select pg_promote()").await?;
    relay.retarget(&standby.address);
    say!("stopped the primary, promoted the standby, and pointed west's address at it");
    undone.rollback().await?;
    kept.commit().await?;
    stage.prepare(3, &mut service).await?.commit().await?;
    say!("with no operator, one rolled back, the other committed, and so did a new one");
    stage.reckon([(1, Told::RolledBack), (2, Told::Committed), (3, Told::Committed)]).await.map(drop)
}

/// Debian keeps the server's programs off the PATH.
fn command(folder: &Path, program: &str) -> Result<Command> {
    let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let debian =
        versions.map(|version| version.path().join("bin")).filter(|bin| bin.join("initdb").exists()).max();
    let mut command = Command::new(debian.map_or(PathBuf::from(program), |bin| bin.join(program)));
    let owner = fs::metadata(folder)?;
    command.current_dir(folder).uid(owner.uid()).gid(owner.gid()).stdin(Stdio::null());
    Ok(command)
}

async fn run(folder: &Path, program: &str, arguments: &[&str]) -> Result<()> {
    let output = command(folder, program)?.args(arguments).output().await;
    let output = output.with_context(|| format!("can't run {program}; install PostgreSQL's server"))?;
    ensure!(output.status.success(), "{program}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

async fn serve(folder: &Path, data: &str) -> Result<Server> {
    let address = free_address();
    let port = address.rsplit(':').next().unwrap_or_default();
    let arguments = ["-D", data, "-h", "127.0.0.1", "-p", port, "-k", ""];
    let process = command(folder, "postgres")?.args(arguments).stderr(Stdio::null()).spawn()?;
    let server = Server { process, url: format!("postgres://postgres@{address}/postgres"), address };
    eventually("PostgreSQL starts", async || book::plain(&server.url, "select 1").await.is_ok()).await;
    Ok(server)
}
