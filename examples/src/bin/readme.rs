//! The README's and the guide's example. Start `rescind serve`, then run this in an empty folder.

use anyhow::{Result, ensure};
use rescind::{Rescind, SqlitePool};

#[tokio::main]
async fn main() -> Result<()> {
    let coordinator = std::env::var("RESCIND_COORDINATOR").unwrap_or("127.0.0.1:7450".into());
    let rescind = Rescind::new(coordinator)?;
    let stock = rescind.wrap(open("stock.db", STOCK).await?);
    let accounts = rescind.wrap(open("accounts.db", ACCOUNTS).await?);

    for price in [30, 500] {
        let result = checkout(&rescind, &stock, &accounts, price).await;
        let left: i64 = sqlx::query_scalar("SELECT qty FROM stock").fetch_one(&stock).await?;
        match result {
            Ok(()) => println!("committed: {left} left"),
            Err(error) => println!("rolled back ({error}): {left} left"),
        }
    }
    rescind.shutdown().await;
    Ok(())
}

#[rustfmt::skip]
async fn checkout(rescind: &Rescind, stock: &SqlitePool, accounts: &SqlitePool, price: i64) -> Result<()> {
    rescind.transaction("checkout", async {
        sqlx::query("UPDATE stock SET qty = qty - 1 WHERE sku = $1")
            .bind("A-1").execute(stock).await?;
        let paid = sqlx::query("UPDATE accounts SET balance = balance - $1 WHERE id = 1 AND balance >= $1")
            .bind(price).execute(accounts).await?;
        ensure!(paid.rows_affected() == 1, "not enough money"); // Err puts the stock back.
        Ok(())
    }).await
}

const STOCK: &str = "CREATE TABLE IF NOT EXISTS stock (sku TEXT PRIMARY KEY NOT NULL, qty INTEGER NOT NULL);
                     REPLACE INTO stock VALUES ('A-1', 10)";
const ACCOUNTS: &str =
    "CREATE TABLE IF NOT EXISTS accounts (id INTEGER PRIMARY KEY, balance INTEGER NOT NULL);
                        REPLACE INTO accounts VALUES (1, 100)";

async fn open(file: &str, schema: &'static str) -> Result<sqlx::SqlitePool> {
    let pool = sqlx::SqlitePool::connect(&format!("sqlite://{file}?mode=rwc")).await?;
    sqlx::raw_sql(schema).execute(&pool).await?;
    Ok(pool)
}
