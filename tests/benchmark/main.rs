//! Measures Rescind beside Seata and beside unprotected SQL. `tests/bench` sets it up and runs it.

mod driver;
mod locks;
mod report;
mod seata;
mod systems;
mod usage;
mod workloads;

use anyhow::{Result, ensure};
use clap::{Parser, Subcommand, ValueEnum};
use rescind_tests::Engine;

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
    /// Print a JSON line for each result
    #[arg(long)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    #[command(hide = true)]
    Drive(driver::Options),
    /// Prints the databases and systems that the options ask for
    #[command(hide = true)]
    Needs,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Database {
    Postgres,
    Mysql,
}

#[tokio::main]
async fn main() -> Result<()> {
    let mut options = Options::parse();
    match options.command.take() {
        Some(Command::Drive(options)) => return driver::serve(options).await,
        Some(Command::Needs) => println!("{:?} {:?}", options.database, options.system),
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
    let mut rows_ok = true;
    for database in &options.database {
        let (engine, name) = match database {
            Database::Postgres => (Engine::Postgres, "postgres"),
            Database::Mysql => (Engine::MySql, "mysql"),
        };
        let mut systems = Vec::new();
        for &system in
            options.system.iter().filter(|system| workloads.iter().any(|w| w.systems().contains(system)))
        {
            eprintln!("==> starting {system:?} on {name}");
            let mut running = Running::start(system, engine).await?;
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
