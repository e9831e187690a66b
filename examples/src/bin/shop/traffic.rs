//! `--serve`: steady checkouts, and one stopped rollback, so that the dashboard has something to show.

use std::time::Duration;

use anyhow::{Result, bail};
use rescind::{ErrorKind, Rescind};
use rescind_coordinator::Embedded;
use rescind_examples::{Catalogue, Shop};
use tokio::time::sleep;

const PLENTY: i64 = 1_000_000_000;

pub async fn serve(rescind: &Rescind, shop: &Shop, node: &Embedded) -> Result<()> {
    let catalogue = Catalogue::open(shop).await?;
    let stuck = stop_a_rollback(rescind, shop, &catalogue).await?;
    let (mut items, mut customers) = (Vec::new(), Vec::new());
    for n in 0..10 {
        items.push(catalogue.new_item(PLENTY).await?);
        customers.push(catalogue.new_customer(if n == 0 { 0 } else { PLENTY }).await?);
    }

    let buy = async |items: &[i64], pause_ms: u64| {
        loop {
            let pick = |ids: &[i64]| ids[rand::random_range(0..ids.len())];
            let order = catalogue.new_order(pick(&customers), pick(items), 1);
            // Declined payments and lock time-outs are part of the show.
            let _ = rescind.transaction("checkout", shop.checkout(order)).await;
            sleep(Duration::from_millis(rand::random_range(0..2 * pause_ms))).await;
        }
    };
    println!("\nDashboard: http://{}/#token={}", node.http_address(), node.admin_token());
    println!("The shop stays open until Ctrl-C.");
    let stuck = [stuck];
    let buyers =
        async { tokio::join!(buy(&items, 150), buy(&items, 150), buy(&items[..2], 150), buy(&stuck, 2000)) };
    tokio::select! {
        _ = buyers => Ok(()),
        interrupted = tokio::signal::ctrl_c() => Ok(interrupted?),
    }
}

/// Changes a row past Rescind between a checkout's write and its rollback. Returns that item.
async fn stop_a_rollback(rescind: &Rescind, shop: &Shop, catalogue: &Catalogue<'_>) -> Result<i64> {
    let item = catalogue.new_item(50).await?;
    let order = catalogue.new_order(catalogue.new_customer(0).await?, item, 4);
    let transaction = rescind.begin("checkout").await?;
    let xid = transaction.xid();
    transaction.scope(shop.place(order)).await?;
    shop.stock.unprotected(&format!("UPDATE demo_stock SET quantity = 120 WHERE id = {item}")).await?;
    match transaction.rollback().await {
        Err(error) if error.kind() == ErrorKind::DirtyWrite => {
            println!(
                "\n8. A script that bypassed Rescind set item {item} to 120 in the middle of a checkout."
            );
            println!("   Its rollback would erase that, so {xid} has stopped, and waits for you.");
            Ok(item)
        }
        other => bail!("the rollback should have stopped, and gave {other:?}"),
    }
}
