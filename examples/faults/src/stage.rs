//! What every story has: a cluster, two databases, a client in this process, and the final reckoning.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Context, Result, ensure};
use rescind::{Call, GlobalTransaction, Rescind, TransactionOptions};
use rescind_tests::{ADMIN_TOKEN, Cluster, PATIENCE, eventually, program};

use crate::{
    book::{self, Book, Entry},
    service::{Order, Service, Told},
};

/// Tells one step of the story.
#[macro_export]
macro_rules! say {
    ($($text:tt)+) => { println!("  {}", format_args!($($text)+)) };
}

pub struct Stage {
    pub cluster: Cluster,
    pub urls: [String; 2],
    pub rescind: Rescind,
    /// This process serves east. West is left to the story's services.
    pub east: Arc<dyn Book>,
}

/// Transfer `n` moves 10 between the accounts numbered `n`, from east to west.
pub fn debit(transfer: i64) -> Entry {
    Entry { amount: -10, ..credit(transfer) }
}

pub fn credit(transfer: i64) -> Entry {
    Entry { transfer, account: transfer, amount: 10, together: true }
}

impl Stage {
    pub async fn new(urls: [String; 2], nodes: usize) -> Result<Self> {
        Self::on(Cluster::start(nodes).await, urls).await
    }

    pub async fn on(cluster: Cluster, urls: [String; 2]) -> Result<Self> {
        let rescind =
            Rescind::builder(cluster.addresses()).quorum_wait(PATIENCE).timeout(2 * PATIENCE).build()?;
        let east = book::open(&rescind, &urls[0]).await?;
        Ok(Self { cluster, urls, rescind, east })
    }

    pub async fn west_service(&self) -> Result<Service> {
        Service::start(&self.cluster.addresses(), &self.urls[1..]).await
    }

    /// Begins a transfer, debits east, and asks the service to credit west.
    pub async fn call(
        &self,
        options: impl Into<TransactionOptions>,
        transfer: i64,
        service: &mut Service,
    ) -> Result<(GlobalTransaction, Call)> {
        let transaction = self.rescind.begin_with(options).await?;
        transaction.scope(self.east.post(debit(transfer))).await?;
        let call = transaction.scope(async { Call::start() }).await?.context("no transaction in scope")?;
        service.order(Order::Join { context: call.context(), entry: credit(transfer) }).await?;
        Ok((transaction, call))
    }

    /// A transfer that is written on both sides, and not decided.
    pub async fn prepare(&self, transfer: i64, service: &mut Service) -> Result<GlobalTransaction> {
        let (transaction, call) = self.call("transfer", transfer, service).await?;
        let (reply, error) = service.reply().await?;
        ensure!(error.is_none(), "the credit failed: {error:?}");
        call.finish(&reply);
        Ok(transaction)
    }

    /// Runs an admin's command, and returns what it printed.
    pub async fn admin(&self, arguments: &[&str]) -> Result<String> {
        let mut command = tokio::process::Command::from(program("rescind"));
        command.args(arguments).env("RESCIND_ADMIN_TOKEN", ADMIN_TOKEN);
        let output = command
            .env("RESCIND_HTTP", self.cluster.http_address(self.cluster.leader().await))
            .output()
            .await?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8(output.stdout)?)
    }

    /// Waits for all to settle, and holds the rows against what each caller was told. Returns the transfers
    /// that were kept, with their amounts.
    pub async fn reckon(&self, told: impl IntoIterator<Item = (i64, Told)>) -> Result<BTreeMap<i64, i64>> {
        let none = |json: String| {
            serde_json::from_str(&json).is_ok_and(|locks: serde_json::Value| locks["total"] == 0)
        };
        eventually("no lock is held", async || self.admin(&["locks", "--json"]).await.is_ok_and(none)).await;
        for url in &self.urls {
            let count = async || book::numbers(url, "select count(*) from undo_log").await;
            eventually("no undo record is left", async || count().await.is_ok_and(|count| count == [[0]]))
                .await;
        }
        let told: BTreeMap<_, _> = told.into_iter().collect();
        let (east, west) = (book::audit(&self.urls[0]).await?, book::audit(&self.urls[1]).await?);
        for transfer in east.keys().chain(west.keys()).chain(told.keys()) {
            let (debit, credit) = (east.get(transfer), west.get(transfer));
            ensure!(
                debit.map(|it| -it) == credit.copied(),
                "transfer {transfer} is {debit:?} east and {credit:?} west"
            );
            match (told.get(transfer), debit.is_some()) {
                (Some(Told::Committed), true) | (Some(Told::RolledBack), false) => {}
                (Some(Told::Unknown | Told::Nothing), _) => {}
                (told, kept) => {
                    anyhow::bail!("transfer {transfer}: its caller was told {told:?}, and kept is {kept}")
                }
            }
        }
        let (kept, undone) = (east.len(), told.len() - east.len());
        say!(
            "checked: {kept} kept and {undone} undone on both sides, balances right, no lock or undo record left"
        );
        Ok(east)
    }
}
