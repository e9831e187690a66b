//! The parts of a checkout that are not SQL: a card payment, an event, a time limit, and a key against double clicks.

use std::time::Duration;

use anyhow::{Result, ensure};
use rescind::{Delivery, IdempotencyKey, Message, RunningRelay, StepId, StepOf, Tcc};
use rescind_examples::{Order, Shop, with_pool};
use serde::{Deserialize, Serialize};

use crate::provider::Provider;

#[derive(Serialize, Deserialize)]
pub struct Charge {
    order: i64,
    amount: i64,
}

pub struct CardPayment(Provider);

impl Tcc for CardPayment {
    type Input = Charge;
    type Output = String;
    type Error = anyhow::Error;

    async fn attempt(&self, id: StepId, charge: Charge) -> Result<String> {
        self.0.authorize(id.to_string(), charge.amount).await
    }

    async fn confirm(&self, id: StepId, _: Charge, _approval: String) -> Result<()> {
        self.0.capture(id.to_string()).await
    }

    async fn cancel(&self, id: StepId, _: Charge, _approval: Option<String>) -> Result<()> {
        self.0.void(id.to_string()).await
    }
}

pub struct Till {
    pub shop: Shop,
    payment: StepOf<CardPayment>,
    relays: [RunningRelay; 2],
}

impl Till {
    /// Registers the handlers, as a service does once, when it starts.
    pub async fn open(shop: &Shop, provider: Provider) -> Result<Self> {
        shop.orders.unprotected("CREATE TABLE IF NOT EXISTS demo_invoices (id BIGINT PRIMARY KEY)").await?;
        let (rewarding, expiring) = (shop.clone(), shop.clone());
        with_pool!(&shop.orders, orders => {
            let payment = orders.tcc("card-payment", CardPayment(provider))?;
            let relays = [
                orders.relay("order.placed").spawn(move |event| reward(rewarding.clone(), event))?,
                orders.relay("order.due").spawn(move |event| expire(expiring.clone(), event))?,
            ];
            Ok(Self { shop: shop.clone(), payment, relays })
        })
    }

    pub async fn close(self) {
        for relay in self.relays {
            relay.stop().await;
        }
    }

    /// The card is charged, and the event goes out, if and only if the rows are kept.
    pub async fn checkout(&self, order: Order) -> Result<()> {
        self.shop.record(order).await?;
        self.pay(order).await?;
        with_pool!(&self.shop.orders, orders => orders.send(Message::json("order.placed", &order)).await?);
        self.shop.take_stock(order).await
    }

    /// Returns the id of the order that the first request with this key placed.
    pub async fn checkout_once(&self, key: &str, order: Order) -> Result<i64> {
        let key = IdempotencyKey::new("checkout", key).request(&(order.customer, order.item, order.quantity));
        let place = async { self.checkout(order).await.map(|()| order.id) };
        with_pool!(&self.shop.orders, orders => orders.once(key, place).await)
    }

    /// Takes the stock now, and has the order looked at again when its time to pay is over.
    pub async fn pay_later(&self, order: Order, within: Duration) -> Result<()> {
        self.shop.place(order).await?;
        self.shop.orders.execute("INSERT INTO demo_invoices (id) VALUES (?)", &[order.id]).await?;
        let due = Message::json("order.due", &order).after(within);
        with_pool!(&self.shop.orders, orders => orders.send(due).await?);
        Ok(())
    }

    pub async fn pay_invoice(&self, order: Order) -> Result<()> {
        ensure!(close_invoice(&self.shop, order).await?, "order {} is paid, or has expired", order.id);
        self.pay(order).await
    }

    async fn pay(&self, order: Order) -> Result<()> {
        self.payment.run(Charge { order: order.id, amount: order.total }).await?;
        Ok(())
    }
}

/// Paying and expiring both delete the invoice, so only one of them happens.
async fn close_invoice(shop: &Shop, order: Order) -> Result<bool> {
    Ok(shop.orders.execute("DELETE FROM demo_invoices WHERE id = ?", &[order.id]).await? == 1)
}

/// A tenth of each order comes back as credit. An event may be delivered twice, and is applied once.
async fn reward(shop: Shop, event: Delivery) -> Result<()> {
    let order: Order = event.json()?;
    let values = [order.total / 10, order.customer];
    let credit =
        shop.accounts.execute("UPDATE demo_accounts SET balance = balance + ? WHERE id = ?", &values);
    with_pool!(&shop.accounts, accounts => accounts.apply_once("reward", &event.id, credit).await?);
    Ok(())
}

async fn expire(shop: Shop, event: Delivery) -> Result<()> {
    let order: Order = event.json()?;
    let put_back = async {
        if close_invoice(&shop, order).await? {
            shop.orders.execute("DELETE FROM demo_orders WHERE id = ?", &[order.id]).await?;
            let restock = "UPDATE demo_stock SET quantity = quantity + ? WHERE id = ?";
            shop.stock.execute(restock, &[order.quantity, order.item]).await?;
        }
        anyhow::Ok(())
    };
    with_pool!(&shop.orders, orders => orders.apply_once("expire", &event.id, put_back).await?);
    Ok(())
}
