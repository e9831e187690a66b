//! The shop as three real services with a database each: order (axum), stock (tonic) and account (HTTP).
//!
//! With no subcommand it starts a coordinator and the three processes, and prints what to `curl`.

mod account;
mod db;
mod launch;
mod order;
mod serve;
mod stock;

use anyhow::Result;
use clap::{Args, Parser, Subcommand};
use rescind::Rescind;
use tracing_subscriber::EnvFilter;

use crate::{db::Db, serve::Serve};

/// Runs the shop's order, stock and account services as separate processes.
#[derive(Parser)]
#[command(args_conflicts_with_subcommands = true)]
struct Cli {
    #[command(subcommand)]
    service: Option<Service>,
    #[command(flatten)]
    launch: launch::Launch,
}

#[derive(Subcommand)]
enum Service {
    /// Runs the order service alone.
    Order {
        #[command(flatten)]
        common: Common,
        /// The stock service's URL.
        #[arg(long)]
        stock: String,
        /// The account service's URL.
        #[arg(long)]
        account: String,
    },
    /// Runs the stock service alone.
    Stock(Common),
    /// Runs the account service alone.
    Account(Common),
}

#[derive(Args)]
struct Common {
    /// The coordinator's addresses.
    #[arg(long, env = "RESCIND_COORDINATOR", default_value = "127.0.0.1:7450")]
    coordinator: String,
    /// A postgres://, mysql:// or sqlite:// URL.
    #[arg(long, env = "DATABASE_URL", hide_env_values = true)]
    db: String,
    #[command(flatten)]
    serve: Serve,
}

#[tokio::main]
async fn main() -> Result<()> {
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new("warn"));
    tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr).init();

    let cli = Cli::parse();
    let (name, common) = match &cli.service {
        None => return cli.launch.run().await,
        Some(Service::Order { common, .. }) => ("order", common),
        Some(Service::Stock(common)) => ("stock", common),
        Some(Service::Account(common)) => ("account", common),
    };
    let rescind = Rescind::builder(&common.coordinator).service(name).build()?;
    let db = Db::connect(&rescind, &common.db).await?;
    match &cli.service {
        Some(Service::Order { stock, account, .. }) => {
            order::run(&rescind, &db, &common.serve, stock, account).await?
        }
        Some(Service::Stock(_)) => stock::run(&rescind, &db, &common.serve).await?,
        _ => account::run(&rescind, &db, &common.serve).await?,
    }
    rescind.shutdown().await;
    Ok(())
}
