//! The stories with a card, messages and a key. Each waits for what follows its decision, and checks the result.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rescind::Rescind;
use rescind_examples::{Catalogue, Order, Refusal, Shop};

use crate::{provider::Provider, till::Till};

/// A real shop would allow half an hour.
const TIME_TO_PAY: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(60);

/// One customer, who buys chairs.
struct Stage<'a> {
    rescind: &'a Rescind,
    till: Till,
    provider: Provider,
    catalogue: &'a Catalogue<'a>,
    customer: i64,
    chair: i64,
}

pub async fn play(rescind: &Rescind, shop: &Shop, catalogue: &Catalogue<'_>) -> Result<()> {
    let provider = Provider::default();
    let (customer, chair) = (catalogue.new_customer(0).await?, catalogue.new_item(10).await?);
    let till = Till::open(shop, provider.clone()).await?;
    let stage = Stage { rescind, till, provider, catalogue, customer, chair };
    stage.pays_by_card().await?;
    stage.sells_out_after_paying().await?;
    stage.leaves_an_order_unpaid().await?;
    stage.clicks_twice().await?;
    stage.till.close().await;
    Ok(())
}

impl Stage<'_> {
    async fn pays_by_card(&self) -> Result<()> {
        println!(
            "\n4. Two chairs by card. The payment is a try, confirm and cancel, and an event earns credit."
        );
        let transaction = self.rescind.begin("checkout").await?;
        transaction.scope(self.till.checkout(self.order(2))).await?;
        self.show("undecided", [1, 8, 60, 0, 0]).await?;
        transaction.commit().await?;
        self.show("committed", [1, 8, 0, 60, 6]).await
    }

    async fn sells_out_after_paying(&self) -> Result<()> {
        println!("\n5. Nine more are sold out, after the card was authorized. No event goes out.");
        let transaction = self.rescind.begin("checkout").await?;
        let error = transaction.scope(self.till.checkout(self.order(9))).await.err();
        ensure!(
            error.as_ref().and_then(|error| error.downcast_ref()) == Some(&Refusal::SoldOut),
            "{error:?}"
        );
        self.show("sold out", [2, 8, 270, 60, 6]).await?;
        transaction.rollback().await?;
        self.show("rolled back", [1, 8, 0, 60, 6]).await
    }

    async fn leaves_an_order_unpaid(&self) -> Result<()> {
        println!(
            "\n6. Two orders must be paid within {TIME_TO_PAY:?}. A delayed message puts the unpaid one's stock back."
        );
        let (paid, unpaid) = (self.order(1), self.order(3));
        let transaction = self.rescind.begin("pay later").await?;
        transaction.scope(self.till.pay_later(paid, TIME_TO_PAY)).await?;
        transaction.scope(self.till.pay_later(unpaid, TIME_TO_PAY)).await?;
        transaction.scope(self.till.pay_invoice(paid)).await?;
        self.show("one is paid", [3, 4, 30, 60, 6]).await?;
        transaction.commit().await?;
        self.show("time is up", [2, 7, 0, 90, 6]).await
    }

    async fn clicks_twice(&self) -> Result<()> {
        println!("\n7. A double click sends one checkout twice, with one idempotency key.");
        let key = format!("{:032x}", rand::random::<u128>());
        let click = || self.rescind.transaction("checkout", self.till.checkout_once(&key, self.order(1)));
        let (first, second) = tokio::try_join!(click(), click())?;
        println!("   The clicks are answered with order {first} and order {second}.");
        ensure!(first == second, "they should be the same order");
        self.show("committed", [3, 6, 0, 120, 9]).await
    }

    fn order(&self, quantity: i64) -> Order {
        self.catalogue.new_order(self.customer, self.chair, quantity)
    }

    /// Confirms and messages follow the decision, so this waits for things to be as they should.
    async fn show(&self, moment: &str, wanted: [i64; 5]) -> Result<()> {
        let (Shop { orders, stock, accounts }, Self { customer, chair, .. }) = (&self.till.shop, self);
        let began = Instant::now();
        loop {
            let [held, captured] = self.provider.totals();
            let found @ [placed, quantity, .., credit] = [
                orders
                    .number(&format!("SELECT COUNT(*) FROM demo_orders WHERE customer = {customer}"))
                    .await?,
                stock.number(&format!("SELECT quantity FROM demo_stock WHERE id = {chair}")).await?,
                held,
                captured,
                accounts.number(&format!("SELECT balance FROM demo_accounts WHERE id = {customer}")).await?,
            ];
            if found == wanted {
                let card = format!("held {held:>3}   captured {captured:>3}");
                println!(
                    "   {moment:<12}  orders {placed}   in stock {quantity:>2}   {card}   credit {credit}"
                );
                return Ok(());
            }
            ensure!(
                began.elapsed() < PATIENCE,
                "the orders, stock, held, captured and credit should be {wanted:?}, and are {found:?}"
            );
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }
}
