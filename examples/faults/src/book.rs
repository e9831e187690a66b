//! A database of accounts, with a ledger line for each transfer that touched it.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::BoxFuture;
use rescind::{Error, Rescind};
use rescind_sql::{Argument::Integer, Driver, Output, Statement};
use rescind_tests::Engine;
use sqlx::Connection;
use tempfile::TempDir;
use url::Url;

use crate::errands::Mailbox;

pub const ACCOUNTS: i64 = 20;
pub const OPENING_BALANCE: i64 = 1000;

/// One side of a transfer.
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
pub struct Entry {
    pub transfer: i64,
    pub account: i64,
    pub amount: i64,
    /// In one hand-held local transaction, and so one branch; otherwise each statement is a branch.
    pub together: bool,
}

/// A wrapped pool of any kind.
pub trait Book: Send + Sync {
    fn post(&self, entry: Entry) -> BoxFuture<'_, Result<(), Error>>;

    fn mailbox(&self) -> &dyn Mailbox;
}

struct Wrapped<DB: rescind::Database>(rescind::Pool<DB>, Engine);

impl<DB: rescind::Database + Driver> Book for Wrapped<DB> {
    fn mailbox(&self) -> &dyn Mailbox {
        &self.0
    }

    fn post(&self, Entry { transfer, account, amount, together }: Entry) -> BoxFuture<'_, Result<(), Error>> {
        Box::pin(async move {
            let update = self.1.spell("update accounts set balance = balance + ? where id = ?");
            let insert = self.1.spell("insert into ledger (amount, account, transfer) values (?, ?, ?)");
            let values = [Integer(amount), Integer(account), Integer(transfer)];
            let statements =
                [Statement::Prepared(&update, &values[..2]), Statement::Prepared(&insert, &values)];
            if together {
                let mut local = self.0.begin().await?;
                for statement in statements {
                    statement.run(&mut *local).await?;
                }
                local.commit().await?;
            } else {
                for statement in statements {
                    statement.run(&self.0).await?;
                }
            }
            Ok(())
        })
    }
}

/// Returns once the database is attached.
pub async fn open(rescind: &Rescind, url: &str) -> Result<Arc<dyn Book>> {
    async fn open_as<DB: rescind::Database + Driver>(rescind: &Rescind, url: &str) -> Result<Arc<dyn Book>> {
        let pool = rescind.wrap(sqlx::Pool::<DB>::connect(url).await?);
        pool.ready().await?;
        Ok(Arc::new(Wrapped(pool, engine(url)?)))
    }
    match engine(url)? {
        Engine::Postgres => open_as::<sqlx::Postgres>(rescind, url).await,
        Engine::MySql => open_as::<sqlx::MySql>(rescind, url).await,
        _ => open_as::<sqlx::Sqlite>(rescind, url).await,
    }
}

pub fn engine(url: &str) -> Result<Engine> {
    Ok(match url.split(':').next() {
        Some("postgres" | "postgresql") => Engine::Postgres,
        Some("mysql" | "mariadb") => Engine::MySql,
        Some("sqlite") => Engine::Sqlite,
        _ => bail!("--db takes a postgres:// or mysql:// URL"),
    })
}

/// Runs SQL past Rescind, on a connection of its own, since servers come and go.
pub async fn plain(url: &str, sql: &str) -> Result<Output> {
    let sql = Statement::Text(sql);
    Ok(match engine(url)? {
        Engine::Postgres => sql.run(&mut sqlx::PgConnection::connect(url).await?).await?,
        Engine::MySql => sql.run(&mut sqlx::MySqlConnection::connect(url).await?).await?,
        _ => sql.run(&mut sqlx::SqliteConnection::connect(url).await?).await?,
    })
}

pub async fn numbers<const N: usize>(url: &str, sql: &str) -> Result<Vec<[i64; N]>> {
    let number =
        |cell: &serde_json::Value| cell.as_str().and_then(|text| text.parse().ok()).expect("an integer");
    Ok(plain(url, sql)
        .await?
        .rows
        .iter()
        .map(|row| std::array::from_fn(|column| number(&row[column])))
        .collect())
}

/// The amount of each transfer in the ledger, having checked that the balances are the ledger's sums.
pub async fn audit(url: &str) -> Result<BTreeMap<i64, i64>> {
    let ledger = numbers(url, "select transfer, account, amount from ledger").await?;
    let accounts = numbers(url, "select id, balance from accounts").await?;
    ensure!(accounts.len() as i64 == ACCOUNTS, "{} of {ACCOUNTS} accounts are left", accounts.len());
    for [id, balance] in accounts {
        let due = OPENING_BALANCE
            + ledger.iter().filter(|[_, account, _]| *account == id).map(|[.., amount]| amount).sum::<i64>();
        ensure!(balance == due, "account {id} holds {balance}, and its ledger says {due}");
    }
    Ok(ledger.into_iter().map(|[transfer, _, amount]| (transfer, amount)).collect())
}

pub async fn create_tables(url: &str) -> Result<()> {
    let rows: Vec<_> = (1..=ACCOUNTS).map(|id| format!("({id}, {OPENING_BALANCE})")).collect();
    let sql = format!(
        "{}create table accounts (id bigint primary key, balance bigint not null);
         create table ledger (transfer bigint primary key, account bigint not null, amount bigint not null);
         insert into accounts values {}",
        engine(url)?.pick("", "", "pragma journal_mode = wal;"),
        rows.join(", ")
    );
    plain(url, &sql).await.map(drop)
}

/// East and west, under new names, so that nothing of the user's is touched.
pub struct Databases {
    pub urls: [String; 2],
    made: Vec<(String, String)>,
    _folder: TempDir,
}

impl Databases {
    pub async fn create(servers: &[String]) -> Result<Self> {
        ensure!(servers.len() <= 2, "there are two databases, so give --db at most twice");
        let (folder, mut made, mut urls) = (tempfile::tempdir()?, Vec::new(), [String::new(), String::new()]);
        for (url, server) in urls.iter_mut().zip([servers.first(), servers.last()]) {
            let name = format!("rescind_faults_{:08x}", rand::random::<u32>());
            *url = match server {
                Some(server) if engine(server)? != Engine::Sqlite => {
                    plain(server, &format!("create database {name}"))
                        .await
                        .context("can't create a database")?;
                    let mut url = Url::parse(server)?;
                    url.set_path(&name);
                    made.push((server.clone(), name));
                    url.into()
                }
                _ => format!("sqlite://{}/{name}.db?mode=rwc", folder.path().display()),
            };
            create_tables(url).await?;
        }
        Ok(Self { urls, made, _folder: folder })
    }

    pub async fn remove(self) -> Result<()> {
        for (server, name) in &self.made {
            plain(server, &format!("drop database {name} {}", engine(server)?.pick("with (force)", "", "")))
                .await?;
        }
        Ok(())
    }
}
