//! What the `shop` and `flash-sale` demos share: a shop on three databases, and the flags that say where.
//!
//! `checkout.rs` is the part that an application would write.

mod checkout;
mod store;

use std::time::Duration;

use anyhow::Result;
use rescind::{Rescind, WrapOptions};
use rescind_coordinator::Embedded;
use tempfile::TempDir;

pub use crate::{
    checkout::{Catalogue, Order, Refusal, Shop},
    store::Store,
};

#[derive(clap::Args)]
#[command(
    after_help = "With no addresses it uses a coordinator of its own and temporary SQLite files. In a database \
                        that you name, it creates tables named demo_*, and adds rows of its own."
)]
pub struct Addresses {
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

pub struct Demo {
    pub rescind: Rescind,
    pub shop: Shop,
    pub embedded: Option<Embedded>,
    _folder: TempDir,
}

impl Demo {
    pub async fn open(service: &str, addresses: Addresses, stock_options: WrapOptions) -> Result<Self> {
        let (address, embedded) = match addresses.coordinator {
            Some(address) => (address, None),
            None => {
                let node = rescind_coordinator::embed().await?;
                (node.address().to_string(), Some(node))
            }
        };
        let rescind =
            Rescind::builder(&address).service(service).lock_wait(Duration::from_secs(20)).build()?;

        let folder = tempfile::tempdir()?;
        let open = async |url: Option<String>, name: &str, options| {
            let scratch = || format!("sqlite://{}.db?mode=rwc", folder.path().join(name).display());
            Store::open(&rescind, &url.unwrap_or_else(scratch), options).await
        };
        let shop = Shop {
            orders: open(addresses.orders, "orders", WrapOptions::new()).await?,
            stock: open(addresses.stock, "stock", stock_options).await?,
            accounts: open(addresses.accounts, "accounts", WrapOptions::new()).await?,
        };
        Ok(Self { rescind, shop, embedded, _folder: folder })
    }

    pub async fn close(self) {
        self.rescind.shutdown().await;
        if let Some(node) = self.embedded {
            node.stop().await;
        }
    }
}
