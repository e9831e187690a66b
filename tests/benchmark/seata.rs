//! Apache Seata in raft mode, from the jars that `tests/bench` has gathered under `SEATA_JARS`.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result, ensure};
use rescind_tests::{Engine, TestDb, eventually};
use tempfile::TempDir;
use tokio::process::{Child, Command};
use url::Url;

use crate::driver::POOL_SIZE;

/// Seata will not advertise 127.0.0.1.
const HOST: &str = "127.0.0.2";

/// Ports are fixed, since the network namespace is the benchmark's own.
const FIRST_HTTP_PORT: usize = 7091;
const FIRST_RAFT_PORT: usize = 9091;

/// The throughput collector, which on a few cores leaves the most time for work.
const JVM_OPTIONS: [&str; 3] = ["-XX:+UseParallelGC", "-Xmx2g", "-Djava.net.preferIPv4Stack=true"];

pub struct SeataCluster {
    nodes: Vec<Child>,
    folder: TempDir,
}

pub fn undo_log_ddl(engine: Engine) -> String {
    let (id, blob, time) = engine.pick(
        ("id serial primary key,", "bytea", "timestamp"),
        ("", "longblob", "datetime(6)"),
        ("", "", ""),
    );
    format!(
        "create table undo_log ({id} branch_id bigint not null, xid varchar(128) not null, context varchar(128) not null,
         rollback_info {blob} not null, log_status integer not null, log_created {time} not null,
         log_modified {time} not null, unique (xid, branch_id))"
    )
}

fn java(jars: &str) -> Result<Command> {
    let folder =
        PathBuf::from(std::env::var_os("SEATA_JARS").context("run the benchmark through tests/bench")?);
    let mut command = Command::new("java");
    command.args(JVM_OPTIONS).arg("-cp").arg(folder.join(jars).join("*")).kill_on_drop(true);
    Ok(command)
}

fn addresses(first_port: usize, size: usize) -> String {
    (0..size).map(|node| format!("{HOST}:{}", first_port + node)).collect::<Vec<_>>().join(",")
}

impl SeataCluster {
    pub async fn start(size: usize) -> Result<Self> {
        let routes = fs::read_to_string("/proc/net/route")?.lines().skip(1).count();
        ensure!(
            routes == 0,
            "Seata listens on every interface, so it runs only where there is none but loopback"
        );

        let mut cluster = Self { nodes: Vec::new(), folder: tempfile::tempdir()? };
        for node in 0..size {
            let folder = cluster.folder.path().join(node.to_string());
            fs::create_dir(&folder)?;
            let log = fs::File::create(folder.join("out.log"))?;
            let mut command = java("seata-server")?;
            command.current_dir(&folder).stdout(log.try_clone()?).stderr(log).env("SEATA_IP", HOST);
            command.args([
                format!("-Dserver.port={}", FIRST_HTTP_PORT + node),
                format!("-Dserver.raftPort={}", FIRST_RAFT_PORT + node),
                format!("-Dseata.server.raft.server-addr={}", addresses(FIRST_RAFT_PORT, size)),
                format!("-Duser.home={}", folder.display()),
            ]);
            command.args([
                "-Dseata.store.mode=raft",
                "-Dseata.server.raft.group=default",
                "-Dseata.server.raft.sync=true",
                // On a saturated machine the default of a second costs Seata elections.
                "-Dseata.server.raft.election-timeout-ms=5000",
                "-Dseata.server.enable-parallel-request-handle=true",
                "-Dseata.metrics.enabled=false",
                // With its default on two cores, the JVM starts a thread for each of Seata's raft writes.
                "-Djava.util.concurrent.ForkJoinPool.common.parallelism=16",
                // Or it would log each failed try for a lock.
                "-Dlogging.level.io.seata=OFF",
                "-Dlogging.level.root=WARN",
                "io.seata.server.ServerApplication",
            ]);
            cluster.nodes.push(command.spawn().context("can't run java")?);
        }
        for (node, process) in cluster.nodes.iter_mut().enumerate() {
            let log = cluster.folder.path().join(format!("{node}/out.log"));
            eventually("Seata listens", async || {
                assert!(
                    matches!(process.try_wait(), Ok(None)),
                    "Seata exited:\n{}",
                    fs::read_to_string(&log).unwrap_or_default()
                );
                // Its services' port is always 1000 above its HTTP port.
                std::net::TcpStream::connect(format!("{HOST}:{}", FIRST_HTTP_PORT + 1000 + node)).is_ok()
            })
            .await;
        }
        Ok(cluster)
    }

    pub fn pids(&self) -> Vec<u32> {
        self.nodes.iter().filter_map(Child::id).collect()
    }

    pub fn driver(&self, databases: &[TestDb]) -> Result<Command> {
        let mut command = java("seata-driver")?;
        command
            .current_dir(self.folder.path())
            .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/seata/Driver.java"));
        command.arg(addresses(FIRST_HTTP_PORT, self.nodes.len())).arg(POOL_SIZE.to_string());
        for db in databases {
            let url = Url::parse(&db.url)?;
            // Seata's advice for MySQL's batches, and the statement cache that sqlx and the PostgreSQL driver have.
            let mysql = "sslMode=DISABLED&rewriteBatchedStatements=true&cachePrepStmts=true&useServerPrepStmts=true\
                         &prepStmtCacheSqlLimit=2048&useLocalSessionState=true";
            let (scheme, options) =
                db.engine.pick(("postgresql", "sslmode=disable"), ("mysql", mysql), ("", ""));
            let port = url.port().context("a server's port")?;
            command.arg(format!(
                "jdbc:{scheme}://127.0.0.1:{port}/{}?user={}&{options}",
                db.name,
                url.username()
            ));
        }
        Ok(command)
    }
}
