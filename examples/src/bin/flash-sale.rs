//! Far more buyers than items, all after one row.
//!
//! The stock is declared a counter, so buyers don't queue behind each other's payments, and a failed payment
//! adds its item back. A buyer is told "sold out" only once no undecided purchase could return one.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Parser;
use futures_util::{StreamExt, TryStreamExt, stream};
use rescind::WrapOptions;
use rescind_examples::{Addresses, Catalogue, Demo, Order, Refusal};

/// Sells a few items to many buyers, a tenth of whose payments fail, and checks the rows.
#[derive(Parser)]
struct Options {
    #[arg(long, default_value_t = 10_000)]
    buyers: u32,
    #[arg(long, default_value_t = 1_000)]
    items: u32,
    /// How many buyers are being served at any moment
    #[arg(long, default_value_t = 32, value_parser = clap::value_parser!(u16).range(1..))]
    at_once: u16,
    #[command(flatten)]
    addresses: Addresses,
}

const PAYMENT_TAKES: Duration = Duration::from_millis(5);

#[tokio::main]
async fn main() -> Result<()> {
    let Options { buyers, items, at_once, addresses } = Options::parse();
    let demo = Demo::open("flash-sale", addresses, WrapOptions::new().counter("demo_stock.quantity")).await?;
    let outcome = sell(&demo, buyers, items, at_once).await;
    demo.close().await;
    outcome
}

async fn sell(demo: &Demo, buyers: u32, items: u32, at_once: u16) -> Result<()> {
    let catalogue = Catalogue::open(&demo.shop).await?;
    let item = catalogue.new_item(items.into()).await?;
    println!("{buyers} buyers, {at_once} at a time, for {items} items in one row.");

    let start = Instant::now();
    let visits =
        stream::iter(1..=buyers).map(|buyer| visit(demo, catalogue.new_order(buyer.into(), item, 1)));
    let visits: Vec<_> = visits.buffer_unordered(at_once.into()).try_collect().await?;
    println!("All were answered in {:.1} s:", start.elapsed().as_secs_f64());

    let report = |what: &str, refusal| {
        let mut waits: Vec<_> =
            visits.iter().filter(|visit| visit.0 == refusal).map(|visit| visit.1).collect();
        waits.sort();
        let median = waits.get(waits.len() / 2).copied().unwrap_or_default();
        println!("{:>8} {what:<18} median wait {median:.1?}", waits.len());
        waits.len() as i64
    };
    let bought = report("bought", None);
    report("could not pay", Some(Refusal::Declined));
    let turned_away = report("were turned away", Some(Refusal::SoldOut));

    let left = demo.shop.stock.number(&format!("SELECT quantity FROM demo_stock WHERE id = {item}")).await?;
    let orders =
        demo.shop.orders.number(&format!("SELECT COUNT(*) FROM demo_orders WHERE item = {item}")).await?;
    println!("{orders} orders are recorded, and {left} items are left.");
    ensure!(
        orders == bought && left >= 0 && orders + left == i64::from(items),
        "the orders and the stock disagree"
    );
    ensure!(left == 0 || turned_away == 0, "buyers were turned away with items left");
    Ok(())
}

/// Why the buyer got nothing, if so, and how long the answer took.
async fn visit(demo: &Demo, order: Order) -> Result<(Option<Refusal>, Duration)> {
    let start = Instant::now();
    let purchase = demo.rescind.retrying("purchase", || async {
        demo.shop.take_stock(order).await?;
        tokio::time::sleep(PAYMENT_TAKES).await;
        ensure!(order.customer % 10 != 0, Refusal::Declined);
        demo.shop.record(order).await
    });
    let refusal = purchase.await.err().map(anyhow::Error::downcast).transpose()?;
    Ok((refusal, start.elapsed()))
}
