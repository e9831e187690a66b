//! The stories that need only SQL. Each reads the rows back, and fails if they are wrong.

use std::{pin::pin, time::Duration};

use anyhow::{Result, bail, ensure};
use rescind::Rescind;
use rescind_examples::{Catalogue, Order, Refusal, Shop};

pub async fn play(rescind: &Rescind, shop: &Shop) -> Result<()> {
    let catalogue = Catalogue::open(shop).await?;
    let (lamp, clock) = (catalogue.new_item(10).await?, catalogue.new_item(1).await?);
    let (rich, poor) = (catalogue.new_customer(100).await?, catalogue.new_customer(5).await?);

    commits(rescind, shop, catalogue.new_order(rich, lamp, 2)).await?;
    rolls_back(rescind, shop, catalogue.new_order(poor, lamp, 3)).await?;
    races(rescind, shop, catalogue.new_order(poor, clock, 1), catalogue.new_order(rich, clock, 1)).await?;
    crate::till_scenes::play(rescind, shop, &catalogue).await?;
    println!("\nEvery row is as it should be.");
    Ok(())
}

async fn commits(rescind: &Rescind, shop: &Shop, order: Order) -> Result<()> {
    println!("1. A checkout that commits: two lamps at 30.");
    show(shop, order, "before", [0, 10, 100]).await?;
    rescind.transaction("checkout", shop.checkout(order)).await?;
    show(shop, order, "committed", [1, 8, 40]).await
}

async fn rolls_back(rescind: &Rescind, shop: &Shop, order: Order) -> Result<()> {
    println!("\n2. A checkout that fails at payment: three lamps, for a customer who has 5.");
    show(shop, order, "before", [0, 8, 5]).await?;
    // Held by hand, to look inside before the end. `Rescind::transaction` would roll back by itself.
    let transaction = rescind.begin("checkout").await?;
    declined(transaction.scope(shop.checkout(order)).await)?;
    show(shop, order, "declined", [1, 5, 5]).await?;

    println!("   Two databases have committed already, each with an undo record. The rollback runs:");
    for store in [&shop.stock, &shop.orders] {
        for sql in store.pending_undo(transaction.xid()).await? {
            println!("     {sql}");
        }
    }
    transaction.rollback().await?;
    show(shop, order, "rolled back", [0, 8, 5]).await
}

async fn races(rescind: &Rescind, shop: &Shop, first: Order, second: Order) -> Result<()> {
    println!("\n3. Two checkouts race for the last clock.");
    let holder = rescind.begin("checkout").await?;
    holder.scope(shop.place(first)).await?;
    show(shop, first, "first has it", [1, 0, 5]).await?;

    let mut waiter = pin!(rescind.transaction("checkout", shop.checkout(second)));
    if let Ok(outcome) = tokio::time::timeout(Duration::from_millis(500), &mut waiter).await {
        bail!("the second checkout did not wait for the first: {outcome:?}");
    }
    println!("   The second is not told \"sold out\": it waits, since the first is undecided.");
    let give_up = async {
        declined(holder.scope(shop.charge(first)).await)?;
        println!("   The first one's payment is declined, so the clock goes to the second.");
        anyhow::Ok(holder.rollback().await?)
    };
    tokio::try_join!(give_up, waiter)?;
    show(shop, first, "first", [0, 0, 5]).await?;
    show(shop, second, "second", [1, 0, 10]).await
}

fn declined(outcome: Result<()>) -> Result<()> {
    match outcome {
        Err(error) if error.downcast_ref() == Some(&Refusal::Declined) => Ok(()),
        Err(error) => Err(error),
        Ok(()) => bail!("the payment should have been declined"),
    }
}

/// Prints the three rows that an order touches, and holds them against what they should be.
async fn show(shop: &Shop, order: Order, moment: &str, wanted: [i64; 3]) -> Result<()> {
    let found @ [orders, quantity, balance] = [
        shop.orders.number(&format!("SELECT COUNT(*) FROM demo_orders WHERE id = {}", order.id)).await?,
        shop.stock.number(&format!("SELECT quantity FROM demo_stock WHERE id = {}", order.item)).await?,
        shop.accounts
            .number(&format!("SELECT balance FROM demo_accounts WHERE id = {}", order.customer))
            .await?,
    ];
    let placed = if orders == 1 { "placed" } else { "absent" };
    println!("   {moment:<12}  order {} {placed}   in stock {quantity:>2}   balance {balance:>3}", order.id);
    ensure!(found == wanted, "the orders, stock and balance should be {wanted:?}, and are {found:?}");
    Ok(())
}
