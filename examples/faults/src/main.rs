//! Breaks real processes on purpose, tells what happened, and checks the rows.
//!
//! Each scenario moves money between two new databases, east and west, through a cluster of its own.

mod bank;
mod book;
mod errands;
mod relay;
mod scenarios;
mod service;
mod stage;

use std::{panic::AssertUnwindSafe, process::ExitCode, time::Duration};

use anyhow::{Result, anyhow, bail};
use clap::Parser;
use futures_util::FutureExt;

use crate::{book::Databases, scenarios::Scenario};

/// Breaks real processes on purpose, and checks that every transfer is still all or nothing.
#[derive(Parser)]
struct Cli {
    /// A scenario, the start of several scenarios' names, `all` or `bank`. With none, lists them.
    name: Option<String>,
    /// A server on which to create, and then drop, the two databases. Give it twice for two servers
    /// [default: temporary SQLite files].
    #[arg(long, value_name = "URL")]
    db: Vec<String>,
    /// How long `bank` runs.
    #[arg(long, default_value_t = 30)]
    seconds: u64,
    /// Fixes the transfers and faults of `bank`, though not their timing [default: random].
    #[arg(long)]
    seed: Option<u64>,
}

#[tokio::main]
async fn main() -> Result<ExitCode> {
    let filter = tracing_subscriber::EnvFilter::try_from_default_env().unwrap_or_else(|_| "off".into());
    tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr).init();
    if let Ok(setup) = std::env::var(service::SETUP_VARIABLE) {
        service::serve(serde_json::from_str(&setup)?).await?;
        std::process::exit(0);
    }

    let cli = Cli::parse();
    let Some(name) = cli.name.as_deref() else {
        list();
        return Ok(ExitCode::SUCCESS);
    };
    if name == "bank" {
        let (time, seed) =
            (Duration::from_secs(cli.seconds), cli.seed.unwrap_or_else(|| rand::random_range(0..1_000_000)));
        println!("bank: random transfers under random faults for {} s, with --seed {seed}", cli.seconds);
        let held = play(&cli.db, async |urls| bank::run(urls, time, seed).await).await?;
        return Ok(if held { ExitCode::SUCCESS } else { ExitCode::FAILURE });
    }

    let mut chosen = scenarios::all();
    chosen.retain(|scenario| name == "all" || scenario.name.starts_with(name));
    if chosen.is_empty() {
        bail!("no scenario's name starts with {name:?}; run with no arguments for the list");
    }
    let (mut passed, mut failed) = (0, Vec::new());
    for Scenario { name: this, what, needs_postgres, run } in chosen {
        println!("{this}: {what}");
        if needs_postgres && name == "all" && !cli.db.iter().any(|url| url.starts_with("postgres")) {
            println!("  NOT RUN: it starts PostgreSQL servers, so name it, or give a postgres:// --db\n");
        } else if play(&cli.db, async |urls| run(urls).await).await? {
            passed += 1;
        } else {
            failed.push(this);
        }
    }
    println!("{passed} passed, {} failed {}", failed.len(), failed.join(" "));
    Ok(if failed.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn list() {
    for Scenario { name, what, .. } in scenarios::all() {
        println!("{name:36} {what}");
    }
    println!("{:36} every scenario above", "all");
    println!("{:36} random transfers under random faults; see --help", "bank");
}

/// Runs one story on new databases, and says whether every check held.
async fn play(servers: &[String], story: impl AsyncFnOnce([String; 2]) -> Result<()>) -> Result<bool> {
    let databases = Databases::create(servers).await?;
    // The harness reports by panicking. Dropping the story ends its processes.
    let ended = tokio::select! {
        ended = AssertUnwindSafe(story(databases.urls.clone())).catch_unwind() => Some(ended),
        _ = tokio::signal::ctrl_c() => None,
    };
    databases.remove().await?;
    let Some(ended) = ended else { bail!("interrupted") };
    let verdict = ended.unwrap_or_else(|_| Err(anyhow!("see the panic above")));
    match &verdict {
        Ok(()) => println!("  ok\n"),
        Err(error) => println!("  VIOLATION: {error:#}\n"),
    }
    Ok(verdict.is_ok())
}
