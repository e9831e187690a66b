//! The client as services use it: transactions, layers, outages, secrets and the examples.

mod examples;
mod layers;
mod outages;
mod own_tests;
mod pgbouncer;
mod telemetry;
mod transactions;

use anyhow::Result;
use rescind::{Error, ErrorKind, Rescind, SqlitePool};
use rescind_coordinator::Embedded;
use rescind_tests::{Engine, PATIENCE, TestDb, eventually};

const ACCOUNTS: &str = "create table accounts (id bigint primary key, balance bigint not null);
                        insert into accounts values (1, 100), (2, 100)";
const UNTOUCHED: &str = "100, 100";

/// A service with a database of two accounts.
struct Bank {
    rescind: Rescind,
    pool: SqlitePool,
    db: TestDb,
}

impl Bank {
    async fn embedded() -> (Embedded, Self) {
        let coordinator = rescind_coordinator::embed().await.unwrap();
        let bank = Self::at(coordinator.address()).await;
        (coordinator, bank)
    }

    async fn at(addresses: &str) -> Self {
        Self::with(patient(addresses).build().unwrap()).await
    }

    async fn with(rescind: Rescind) -> Self {
        let db = TestDb::new(Engine::Sqlite, &[ACCOUNTS]).await;
        Self { pool: rescind.wrap(db.pool().await), rescind, db }
    }

    async fn add(&self, account: i64, amount: i64) -> Result<()> {
        add(&self.pool, account, amount).await
    }

    async fn balances(&self) -> String {
        self.db.rows("select balance from accounts order by id").await
    }

    async fn settles_at(&self, balances: &str) {
        eventually(balances, async || self.balances().await == balances).await;
        self.db.drained().await;
    }
}

/// A client that a slow machine won't time out.
fn patient(addresses: &str) -> rescind::Builder {
    Rescind::builder(addresses)
        .quorum_wait(PATIENCE)
        .lock_wait(PATIENCE)
        .shutdown_wait(PATIENCE)
        .timeout(5 * PATIENCE)
}

async fn add(pool: &SqlitePool, account: i64, amount: i64) -> Result<()> {
    let update =
        sqlx::query("update accounts set balance = balance + $1 where id = $2").bind(amount).bind(account);
    update.execute(pool).await.map_err(Error::from)?;
    Ok(())
}

#[track_caller]
fn error_of<T: std::fmt::Debug>(result: Result<T>) -> Error {
    result.unwrap_err().downcast().unwrap()
}

#[track_caller]
fn kind_of<T: std::fmt::Debug>(result: Result<T>) -> ErrorKind {
    error_of(result).kind()
}
