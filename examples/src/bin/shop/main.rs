//! A shop whose checkout spans three databases: orders, stock and accounts.
//!
//! `checkout.rs` is the part that an application would write. The rest plays it and checks the rows.

mod checkout;
mod scenes;
mod store;
mod traffic;

use std::time::Duration;

use anyhow::Result;
use clap::Parser;
use rescind::Rescind;

use crate::{checkout::Shop, store::Store};

/// Plays three checkouts across three databases, and checks the rows.
///
/// With no addresses it uses a coordinator of its own and temporary SQLite files. In a database that you
/// name, it creates one table, demo_orders, demo_stock or demo_accounts, and only adds rows to it.
#[derive(Parser)]
struct Options {
    /// Afterwards keep the shop busy, with one stopped rollback to repair in the dashboard
    #[arg(long, conflicts_with_all = ["coordinator", "orders", "stock", "accounts"])]
    serve: bool,
    /// A running coordinator's nodes
    #[arg(long, value_name = "ADDR,...")]
    coordinator: Option<String>,
    /// The orders database: postgres://..., mysql://... or sqlite://...
    #[arg(long, value_name = "URL", requires = "coordinator")]
    orders: Option<String>,
    /// The stock database
    #[arg(long, value_name = "URL", requires = "coordinator")]
    stock: Option<String>,
    /// The accounts database
    #[arg(long, value_name = "URL", requires = "coordinator")]
    accounts: Option<String>,
}

#[tokio::main]
async fn main() -> Result<()> {
    let options = Options::parse();
    let (address, embedded) = match options.coordinator {
        Some(address) => (address, None),
        None => {
            let node = rescind_coordinator::embed().await?;
            (node.address().to_string(), Some(node))
        }
    };
    let rescind = Rescind::builder(&address).service("shop").lock_wait(Duration::from_secs(20)).build()?;

    let folder = tempfile::tempdir()?;
    let open = async |url: Option<String>, name: &str| {
        let scratch = || format!("sqlite://{}.db?mode=rwc", folder.path().join(name).display());
        Store::open(&rescind, &url.unwrap_or_else(scratch)).await
    };
    let shop = Shop {
        orders: open(options.orders, "orders").await?,
        stock: open(options.stock, "stock").await?,
        accounts: open(options.accounts, "accounts").await?,
    };

    let mut outcome = scenes::play(&rescind, &shop).await;
    if let (Ok(()), true, Some(node)) = (&outcome, options.serve, &embedded) {
        outcome = traffic::serve(&rescind, &shop, node).await;
    }
    rescind.shutdown().await;
    if let Some(node) = embedded {
        node.stop().await;
    }
    outcome
}
