//! Measures Rescind beside Seata and beside unprotected SQL. `tests/bench` sets it up and runs it.

mod driver;
mod locks;
mod messages;
mod report;
mod seata;
mod steps;
mod sweep;
mod systems;
mod usage;
mod workloads;

use anyhow::{Result, ensure};
use clap::{Parser, Subcommand, ValueEnum};
use rescind_tests::Engine;
use sqlx::{MySql, Postgres, Sqlite};

use crate::{
    report::{HEADING, Line},
    systems::{Running, System},
    workloads::Workload,
};

/// Runs each workload on each system in turn, several times over, checks the rows, and prints medians.
#[derive(Parser)]
#[command(name = "tests/bench")]
struct Options {
    #[command(subcommand)]
    command: Option<Command>,
    /// [default: all]
    #[arg(long, value_delimiter = ',')]
    workload: Vec<Workload>,
    #[arg(long, value_delimiter = ',', default_value = "postgres,mysql")]
    database: Vec<Database>,
    #[arg(long, value_delimiter = ',', default_value = "rescind,seata,unprotected")]
    system: Vec<System>,
    /// The length of a run
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u16).range(1..))]
    seconds: u16,
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    runs: u16,
    /// Seata's first warm-up on a database, for its JIT compiler. Each workload also gets one unmeasured run
    #[arg(long, default_value_t = 90)]
    jvm_warm_up_seconds: u16,
    /// Use TLS to the coordinator, between its nodes, and to the databases. Not for Seata
    #[arg(long)]
    tls: bool,
    /// Print a JSON line for each result
    #[arg(long)]
    json: bool,
    /// Prints the databases and systems that the other options ask for
    #[arg(long, hide = true, global = true)]
    needs: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Times each kind of statement on few rows and on many, beside plain sqlx
    Sweep {
        #[arg(long, value_delimiter = ',', default_value = "1,100,10000")]
        rows: Vec<u32>,
    },
    #[command(hide = true)]
    Drive(driver::Options),
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Database {
    Postgres,
    Mysql,
    Sqlite,
}

impl Database {
    fn engine(self) -> (Engine, &'static str) {
        match self {
            Self::Postgres => (Engine::Postgres, "postgres"),
            Self::Mysql => (Engine::MySql, "mysql"),
            Self::Sqlite => (Engine::Sqlite, "sqlite"),
        }
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let mut options = Options::parse();
    if options.tls || options.command.is_some() {
        options.system.retain(|system| *system != System::Seata);
    }
    match options.command.take() {
        _ if options.needs => println!("{:?} {:?}", options.database, options.system),
        Some(Command::Drive(options)) => return driver::serve(options).await,
        Some(Command::Sweep { rows }) => {
            println!("{}", sweep::HEADING);
            for (engine, name) in options.database.iter().map(|database| database.engine()) {
                match engine {
                    Engine::Postgres => sweep::sweep::<Postgres>(engine, name, &rows, options.runs).await?,
                    Engine::MySql => sweep::sweep::<MySql>(engine, name, &rows, options.runs).await?,
                    _ => sweep::sweep::<Sqlite>(engine, name, &rows, options.runs).await?,
                }
            }
        }
        None => compare(&options).await?,
    }
    Ok(())
}

async fn compare(options: &Options) -> Result<()> {
    if !options.json {
        println!("{HEADING}");
    }
    let mut workloads =
        if options.workload.is_empty() { Workload::value_variants() } else { &options.workload }.to_vec();
    // Its client speaks no TLS.
    workloads.retain(|&workload| !options.tls || workload != Workload::Coordinator);
    let mut rows_ok = true;
    for database in &options.database {
        let (engine, name) = database.engine();
        let mut systems = Vec::new();
        for &system in
            options.system.iter().filter(|system| workloads.iter().any(|w| w.systems().contains(system)))
        {
            if (system, engine) == (System::Seata, Engine::Sqlite) {
                continue;
            }
            eprintln!("==> starting {system:?} on {name}");
            let mut running = Running::start(system, engine, options.tls).await?;
            if system == System::Seata {
                running.measure(Workload::Transfer, options.jvm_warm_up_seconds.into()).await?;
            }
            systems.push(running);
        }
        for &workload in &workloads {
            let lines = interleave(options, workload, name, &mut systems).await?;
            let rescind =
                lines.iter().find(|line| line.system == System::Rescind).map(|line| line.per_second);
            for line in lines {
                println!("{}", if options.json { serde_json::to_string(&line)? } else { line.row(rescind) });
                rows_ok &= line.rows_ok || line.system == System::Seata;
            }
        }
        // It uses no database, so once is enough.
        workloads.retain(|&workload| workload != Workload::Coordinator);
    }
    ensure!(rows_ok, "some run left wrong rows");
    Ok(())
}

/// The systems take turns, so that a change in the machine's speed falls on all alike.
async fn interleave(
    options: &Options,
    workload: Workload,
    database: &'static str,
    systems: &mut [Running],
) -> Result<Vec<Line>> {
    let takes_part = systems.iter_mut().filter(|running| workload.systems().contains(&running.system));
    let mut entrants: Vec<_> = takes_part.map(|running| (running, Vec::new())).collect();
    for run in 0..=options.runs {
        for (running, samples) in &mut entrants {
            let sample = running.measure(workload, options.seconds.into()).await?;
            // The first run only warms up, unless it did harm.
            if run > 0 || !sample.rows_ok {
                samples.push(sample);
            }
        }
    }
    let database = if workload == Workload::Coordinator { "none" } else { database };
    Ok(entrants
        .iter()
        .map(|(running, samples)| Line::new(workload.name(), database, running.system, samples))
        .collect())
}
