//! The one command: a coordinator unless one is named, and a process for each service.

use std::{net::SocketAddr, path::Path, process::Stdio};

use anyhow::{Context, Result};
use clap::Args;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
};

use crate::serve::stop_signal;

#[derive(Args)]
pub struct Launch {
    /// Where the order service listens.
    #[arg(long, default_value = "127.0.0.1:7470")]
    listen: SocketAddr,
    /// The coordinator's addresses [default: one is started].
    #[arg(long, env = "RESCIND_COORDINATOR")]
    coordinator: Option<String>,
    /// The order service's database [default: a temporary SQLite file].
    #[arg(long)]
    order_db: Option<String>,
    /// The stock service's database [default: likewise].
    #[arg(long)]
    stock_db: Option<String>,
    /// The account service's database [default: likewise].
    #[arg(long)]
    account_db: Option<String>,
}

impl Launch {
    pub async fn run(self) -> Result<()> {
        let stopped = stop_signal(false)?;
        let (embedded, coordinator) = match self.coordinator {
            Some(addresses) => (None, addresses),
            None => {
                let embedded = rescind_coordinator::embed().await?;
                let address = embedded.address().to_string();
                (Some(embedded), address)
            }
        };
        let folder = tempfile::tempdir()?;
        let service = |name, db| command(name, &coordinator, db, folder.path());
        let (stock, stock_url) = start(&mut service("stock", self.stock_db)?).await?;
        let (account, account_url) = start(&mut service("account", self.account_db)?).await?;
        let mut order = service("order", self.order_db)?;
        order.args(["--listen", &self.listen.to_string(), "--stock", &stock_url, "--account", &account_url]);
        let (order, url) = start(&mut order).await?;

        println!("order    {url}\nstock    {stock_url}\naccount  {account_url}\n");
        let checkout = |item| {
            format!(
                r#"curl {url}/checkout -H content-type:application/json -d '{{"customer":1,"item":{item},"quantity":1}}'"#
            )
        };
        println!("A checkout that commits:\n  {}", checkout(1));
        println!("One that takes the stock, fails at payment and rolls back:\n  {}", checkout(2));
        println!("The rows of all three:\n  curl {url}");
        if let Some(embedded) = &embedded {
            println!(
                "The dashboard:\n  http://{}/#token={}",
                embedded.http_address(),
                embedded.admin_token()
            );
        }
        println!("\nCtrl-C stops it all.");

        stopped.await;
        // Waiting closes a service's input, which is its sign to drain and stop.
        for mut service in [order, stock, account] {
            service.wait().await?;
        }
        if let Some(embedded) = embedded {
            embedded.stop().await;
        }
        Ok(())
    }
}

fn command(name: &str, coordinator: &str, db: Option<String>, folder: &Path) -> Result<Command> {
    let db = db.unwrap_or_else(|| format!("sqlite://{}/{name}.db?mode=rwc", folder.display()));
    let mut command = Command::new(std::env::current_exe()?);
    // In the environment, since any user can read a command line.
    command.args([name, "--supervised", "--coordinator", coordinator]).env("DATABASE_URL", db);
    command.stdin(Stdio::piped()).stdout(Stdio::piped());
    Ok(command)
}

/// Returns with the service's URL, once it listens.
async fn start(command: &mut Command) -> Result<(Child, String)> {
    let mut service = command.spawn()?;
    let mut lines = BufReader::new(service.stdout.take().context("no output")?).lines();
    let url = lines.next_line().await?.context("a service did not start; its reason is above")?;
    Ok((service, url))
}
