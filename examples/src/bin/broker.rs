//! Orders reach a loyalty service through a Redis stream: each that commits, and each exactly once.
//!
//! It starts a `redis-server` of its own, and keeps both services' data in temporary SQLite files.

use std::{path::Path, process::Stdio, time::Duration};

use anyhow::{Context, Result, ensure};
use redis::{
    AsyncTypedCommands,
    aio::MultiplexedConnection,
    streams::{StreamId, StreamReadOptions},
};
use rescind::{Delivery, Message, Rescind, SqlitePool};
use serde::{Deserialize, Serialize};
use tokio::process::{Child, Command};

const STREAM: &str = "orders";
const GROUP: &str = "loyalty";
const MOMENT: Duration = Duration::from_millis(20);

#[derive(Serialize, Deserialize)]
struct Order {
    id: i64,
    price: i64,
}

#[tokio::main]
async fn main() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (_server, mut redis) = start_redis(folder.path()).await?;
    redis.xgroup_create_mkstream(STREAM, GROUP, "0").await?;
    let coordinator = rescind_coordinator::embed().await?;
    let rescind = Rescind::new(coordinator.address())?;
    let orders = "CREATE TABLE orders (id INTEGER PRIMARY KEY, price INTEGER NOT NULL)";
    let orders = rescind.wrap(open(&folder.path().join("orders.db"), orders).await?);
    let points = "CREATE TABLE points (customer INTEGER PRIMARY KEY, points INTEGER NOT NULL);
                  INSERT INTO points VALUES (1, 0)";
    let loyalty = rescind.wrap(open(&folder.path().join("loyalty.db"), points).await?);

    let broker = redis.clone();
    orders.relay("order.placed").spawn(move |message| publish(broker.clone(), message))?;

    // The third order's event is published twice; see `publish`.
    for (order, entries) in
        [(Order { id: 1, price: 30 }, 1), (Order { id: 2, price: 500 }, 0), (Order { id: 3, price: 50 }, 2)]
    {
        match place(&rescind, &orders, &order).await {
            Ok(()) => println!("order {} committed", order.id),
            Err(error) => println!("order {} rolled back: {error}", order.id),
        }
        for _ in 0..entries {
            let entry = next_entry(&mut redis).await?;
            consume(&loyalty, &mut redis, entry).await?;
        }
    }
    let points: i64 = sqlx::query_scalar("SELECT points FROM points").fetch_one(&loyalty).await?;
    rescind.shutdown().await;
    println!("the stream has {} entries, and the customer has {points} points", redis.xlen(STREAM).await?);
    Ok(())
}

async fn place(rescind: &Rescind, orders: &SqlitePool, order: &Order) -> Result<()> {
    let work = async {
        let insert = sqlx::query("INSERT INTO orders VALUES ($1, $2)");
        insert.bind(order.id).bind(order.price).execute(orders).await?;
        orders.send(Message::json("order.placed", order)).await?;
        ensure!(order.price <= 100, "the card was declined"); // Err takes the message back.
        Ok(())
    };
    rescind.transaction("checkout", work).await
}

async fn publish(mut redis: MultiplexedConnection, message: Delivery) -> Result<()> {
    redis.xadd(STREAM, "*", &[("id", message.id.as_bytes()), ("order", &message.payload)]).await?;
    // Plays a network that loses the broker's answer, so that the relay can't know, and tries again.
    ensure!(message.json::<Order>()?.id != 3 || message.attempt > 1, "the connection was reset");
    Ok(())
}

async fn consume(loyalty: &SqlitePool, redis: &mut MultiplexedConnection, entry: StreamId) -> Result<()> {
    let id: String = entry.get("id").context("an entry with no id")?;
    let order: Order =
        serde_json::from_str(&entry.get::<String>("order").context("an entry with no order")?)?;
    let award = async {
        let update = sqlx::query("UPDATE points SET points = points + $1 WHERE customer = 1");
        anyhow::Ok(update.bind(order.price).execute(loyalty).await?)
    };
    match loyalty.apply_once("loyalty", &id, award).await? {
        Some(_) => println!("  loyalty gave {} points for order {}", order.price, order.id),
        None => println!("  loyalty had already seen order {}", order.id),
    }
    redis.xack(STREAM, GROUP, &[entry.id]).await?;
    Ok(())
}

/// It polls, since a blocking read would hold up the relay, with which it shares a connection.
async fn next_entry(redis: &mut MultiplexedConnection) -> Result<StreamId> {
    let options = StreamReadOptions::default().group(GROUP, "only").count(1);
    loop {
        let reply = redis.xread_options(&[STREAM], &[">"], &options).await?;
        match reply.into_iter().flat_map(|reply| reply.keys).flat_map(|stream| stream.ids).next() {
            Some(entry) => return Ok(entry),
            None => tokio::time::sleep(MOMENT).await,
        }
    }
}

/// The outbox forgets a message once the broker has answered, so the broker must have it on disk by then.
async fn start_redis(folder: &Path) -> Result<(Child, MultiplexedConnection)> {
    let socket = folder.join("redis.sock");
    let mut command = Command::new("redis-server");
    command
        .args(["--port", "0", "--appendonly", "yes", "--appendfsync", "always", "--unixsocket"])
        .arg(&socket);
    let server = command.current_dir(folder).stdout(Stdio::null()).kill_on_drop(true).spawn();
    let mut server =
        server.context("can't start redis-server; on Debian, run `apt-get install redis-server`")?;
    let client = redis::Client::open(redis::ConnectionAddr::Unix(socket))?;
    let patient = redis::AsyncConnectionConfig::new().set_response_timeout(Some(Duration::from_secs(30)));
    loop {
        if let Ok(connection) = client.get_multiplexed_async_connection_with_config(&patient).await {
            return Ok((server, connection));
        }
        ensure!(server.try_wait()?.is_none(), "redis-server ended at once");
        tokio::time::sleep(MOMENT).await;
    }
}

async fn open(file: &Path, schema: &'static str) -> Result<sqlx::SqlitePool> {
    let options = sqlx::sqlite::SqliteConnectOptions::new().filename(file).create_if_missing(true);
    let pool = sqlx::SqlitePool::connect_with(options).await?;
    sqlx::raw_sql(schema).execute(&pool).await?;
    Ok(pool)
}
