//! The shop's own logic: plain SQL, with no word of how to undo it.

use std::sync::atomic::{AtomicI64, Ordering};

use anyhow::{Result, ensure};

use crate::store::Store;

#[derive(Clone)]
pub struct Shop {
    pub orders: Store,
    pub stock: Store,
    pub accounts: Store,
}

#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
pub struct Order {
    pub id: i64,
    pub customer: i64,
    pub item: i64,
    pub quantity: i64,
    pub total: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("sold out")]
    SoldOut,
    #[error("payment declined")]
    Declined,
}

impl Shop {
    /// Each step commits in its own database at once. The global transaction around them makes them one.
    pub async fn checkout(&self, order: Order) -> Result<()> {
        self.place(order).await?;
        self.charge(order).await
    }

    pub async fn place(&self, order: Order) -> Result<()> {
        self.record(order).await?;
        self.take_stock(order).await
    }

    pub async fn record(&self, order: Order) -> Result<()> {
        let record = "INSERT INTO demo_orders (id, customer, item, quantity) VALUES (?, ?, ?, ?)";
        self.orders.execute(record, &[order.id, order.customer, order.item, order.quantity]).await?;
        Ok(())
    }

    pub async fn take_stock(&self, order: Order) -> Result<()> {
        let take = "UPDATE demo_stock SET quantity = quantity - ? WHERE id = ? AND quantity >= ?";
        let taken = self.stock.execute(take, &[order.quantity, order.item, order.quantity]).await?;
        ensure!(taken == 1, Refusal::SoldOut);
        Ok(())
    }

    pub async fn charge(&self, order: Order) -> Result<()> {
        let charge = "UPDATE demo_accounts SET balance = balance - ? WHERE id = ? AND balance >= ?";
        let charged = self.accounts.execute(charge, &[order.total, order.customer, order.total]).await?;
        ensure!(charged == 1, Refusal::Declined);
        Ok(())
    }
}

/// Sets the shop up past Rescind, with rows after whichever an earlier run left.
pub struct Catalogue<'s> {
    shop: &'s Shop,
    last_order: AtomicI64,
}

impl<'s> Catalogue<'s> {
    pub async fn open(shop: &'s Shop) -> Result<Self> {
        for (store, table, columns) in [
            (&shop.orders, "demo_orders", "customer BIGINT, item BIGINT, quantity BIGINT"),
            (&shop.stock, "demo_stock", "quantity BIGINT NOT NULL"),
            (&shop.accounts, "demo_accounts", "balance BIGINT NOT NULL"),
        ] {
            store
                .unprotected(&format!(
                    "CREATE TABLE IF NOT EXISTS {table} (id BIGINT PRIMARY KEY, {columns})"
                ))
                .await?;
        }
        Ok(Self { shop, last_order: last_id(&shop.orders, "demo_orders").await?.into() })
    }

    pub async fn new_item(&self, quantity: i64) -> Result<i64> {
        add_row(&self.shop.stock, "demo_stock", quantity).await
    }

    pub async fn new_customer(&self, balance: i64) -> Result<i64> {
        add_row(&self.shop.accounts, "demo_accounts", balance).await
    }

    /// Everything costs 30.
    pub fn new_order(&self, customer: i64, item: i64, quantity: i64) -> Order {
        let id = self.last_order.fetch_add(1, Ordering::Relaxed) + 1;
        Order { id, customer, item, quantity, total: 30 * quantity }
    }
}

async fn last_id(store: &Store, table: &str) -> Result<i64> {
    store.number(&format!("SELECT COALESCE(MAX(id), 0) FROM {table}")).await
}

async fn add_row(store: &Store, table: &str, amount: i64) -> Result<i64> {
    let id = last_id(store, table).await? + 1;
    store.unprotected(&format!("INSERT INTO {table} VALUES ({id}, {amount})")).await?;
    Ok(id)
}
