//! A shop whose checkout spans three databases: orders, stock and accounts.

mod provider;
mod scenes;
mod till;
mod till_scenes;
mod traffic;

use anyhow::Result;
use clap::Parser;
use rescind::WrapOptions;
use rescind_examples::{Addresses, Demo};

/// Plays checkouts across three databases and a payment provider, and checks the rows.
#[derive(Parser)]
struct Options {
    /// Afterwards keep the shop busy, with one stopped rollback to repair in the dashboard
    #[arg(long, conflicts_with = "Addresses")]
    serve: bool,
    #[command(flatten)]
    addresses: Addresses,
}

#[tokio::main]
async fn main() -> Result<()> {
    let options = Options::parse();
    let demo = Demo::open("shop", options.addresses, WrapOptions::new()).await?;
    let mut outcome = scenes::play(&demo.rescind, &demo.shop).await;
    if let (Ok(()), true, Some(node)) = (&outcome, options.serve, &demo.embedded) {
        outcome = traffic::serve(&demo.rescind, &demo.shop, node).await;
    }
    demo.close().await;
    outcome
}
