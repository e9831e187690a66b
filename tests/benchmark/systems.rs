//! A system ready to be measured: its coordinator, its two databases, and a driver process on them.

use std::{
    path::Path,
    process::Stdio,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use rescind_tests::{Cluster, Engine, TestDb, program};
use serde::Serialize;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    process::{Child, ChildStdin, ChildStdout, Command},
};

use crate::{
    report::Sample,
    seata::{self, SeataCluster},
    usage,
    workloads::{self, TOTAL, Workload},
};

const NODES: usize = 3;

/// How long phase two may lag behind a run, and a driver behind its plan.
const GRACE: Duration = Duration::from_secs(150);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum System {
    Rescind,
    Seata,
    Unprotected,
}

enum Coordinator {
    Rescind(Cluster),
    Seata(SeataCluster),
    None,
}

/// The fields drop in this order.
pub struct Running {
    pub system: System,
    driver: Child,
    plans: ChildStdin,
    tallies: Lines<BufReader<ChildStdout>>,
    coordinator: Coordinator,
    databases: [TestDb; 2],
    _secrets: tempfile::TempDir,
}

/// Makes one certificate for all the nodes. The first variable is the service's too.
fn tls_variables(folder: &Path) -> Result<Vec<(&'static str, String)>> {
    let made =
        program("rescind").current_dir(folder).args(["init", "127.0.0.1:7450", "--out", "."]).output()?;
    ensure!(made.status.success(), "{}", String::from_utf8_lossy(&made.stderr));
    let files = [("RESCIND_TLS_CA", "ca"), ("RESCIND_TLS_CERT", "cert"), ("RESCIND_TLS_KEY", "key")];
    Ok(files.map(|(name, file)| (name, format!("{}/node1/{file}.pem", folder.display()))).into())
}

impl Running {
    pub async fn start(system: System, engine: Engine, tls: bool) -> Result<Self> {
        let mut setup = workloads::setup(engine);
        setup.extend((system == System::Seata).then(|| seata::undo_log_ddl(engine)));
        let databases = [TestDb::new(engine, &setup).await, TestDb::new(engine, &setup).await];

        let mut command = Command::new(std::env::current_exe()?);
        let url = |db: &TestDb| match tls {
            true => db.url.replace("mode=disabled", "mode=required").replace("mode=disable", "mode=require"),
            false => db.url.clone(),
        };
        command.arg("drive").args(databases.iter().map(url));
        let secrets = tempfile::tempdir()?;
        let coordinator = match system {
            System::Unprotected => Coordinator::None,
            System::Rescind => {
                let variables = if tls { tls_variables(secrets.path())? } else { Vec::new() };
                command.envs(variables.first().cloned());
                let variables: Vec<_> = variables.iter().map(|(name, path)| (*name, path.as_str())).collect();
                let cluster = Cluster::start_with(NODES, &variables).await;
                if !tls {
                    cluster.leader().await;
                }
                command.args(["--coordinator", &cluster.addresses()]);
                Coordinator::Rescind(cluster)
            }
            System::Seata => {
                let cluster = SeataCluster::start(NODES).await?;
                command = cluster.driver(&databases)?;
                Coordinator::Seata(cluster)
            }
        };
        let mut driver = command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
        let plans = driver.stdin.take().expect("piped");
        let tallies = BufReader::new(driver.stdout.take().expect("piped")).lines();
        Ok(Self { system, driver, plans, tallies, coordinator, databases, _secrets: secrets })
    }

    fn node_pids(&self) -> Vec<u32> {
        match &self.coordinator {
            Coordinator::Rescind(cluster) => (0..NODES).map(|node| cluster.pid(node)).collect(),
            Coordinator::Seata(cluster) => cluster.pids(),
            Coordinator::None => Vec::new(),
        }
    }

    async fn totals(&self) -> [i64; 2] {
        [self.databases[0].number(TOTAL).await, self.databases[1].number(TOTAL).await]
    }

    /// Runs a workload, waits for its phase two, and checks the rows.
    pub async fn measure(&mut self, workload: Workload, seconds: f64) -> Result<Sample> {
        let (plan, effects) = workload.plan(seconds);
        let (nodes, driver) = (self.node_pids(), [self.driver.id().context("the driver has ended")?]);
        let cpu = || anyhow::Ok([usage::cpu_seconds(&nodes)?, usage::cpu_seconds(&driver)?]);
        let before = self.totals().await;
        usage::reset_peak_memory(&[&nodes[..], &driver].concat())?;
        let cpu_before = cpu()?;

        self.plans.write_all(format!("{}\n", serde_json::to_string(&plan)?).as_bytes()).await?;
        let answer = tokio::time::timeout(Duration::from_secs_f64(seconds) + GRACE, self.tallies.next_line());
        let Ok(Ok(Some(line))) = answer.await else { bail!("the {:?} driver gave no answer", self.system) };
        let tally: workloads::Tally = serde_json::from_str(&line)?;

        let ended = Instant::now();
        while self.undo_records().await > 0 && ended.elapsed() < GRACE {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        let clean_up_seconds = ended.elapsed().as_secs_f64();
        let cpu_after = cpu()?;
        let wanted = [0, 1].map(|db| before[db] + effects[db] * tally.done as i64);
        Ok(Sample {
            rows_ok: self.totals().await == wanted && self.undo_records().await == 0,
            clean_up_seconds,
            coordinator_cpu_seconds: cpu_after[0] - cpu_before[0],
            service_cpu_seconds: cpu_after[1] - cpu_before[1],
            coordinator_peak_mb: usage::peak_megabytes(&nodes)?,
            service_peak_mb: usage::peak_megabytes(&driver)?,
            tally,
        })
    }

    async fn undo_records(&self) -> i64 {
        let sql = match self.system {
            System::Unprotected => return 0,
            System::Rescind => "select count(*) from undo_log",
            // Status 1 marks a branch that was rolled back before it wrote. Those stay for days.
            System::Seata => "select count(*) from undo_log where log_status = 0",
        };
        self.databases[0].number(sql).await + self.databases[1].number(sql).await
    }
}
