//! A database that is away, or was written behind Rescind's back, when a rollback needs it.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use rescind::{ErrorKind, Outcome};
use rescind_tests::{Engine, eventually};
use sqlx::{Connection, SqliteConnection};

use super::services::{carries_on, rolls_back};
use crate::{
    book,
    relay::{Flow, Relay},
    say,
    service::Service,
    stage::Stage,
};

/// Longer than sqlx waits for a busy SQLite file.
const OUTAGE: Duration = Duration::from_secs(7);

pub async fn down(urls: [String; 2]) -> Result<()> {
    let stage = Stage::new(urls, 1).await?;
    let west = &stage.urls[1];
    let (relay, url) = match book::engine(west)? {
        Engine::Sqlite => (None, west.clone()),
        _ => Relay::before(west).map(|(relay, url)| (Some(relay), url))?,
    };
    let mut service = Service::start(&stage.cluster.addresses(), &[url]).await?;
    let transaction = stage.prepare(1, &mut service).await?;
    let xid = transaction.xid();

    let mut hog = None;
    if let Some(relay) = &relay {
        relay.set(Flow::Cut);
        say!("cut every connection to west, and rolled back");
    } else {
        sqlx::raw_sql("begin exclusive").execute(hog.insert(SqliteConnection::connect(west).await?)).await?;
        say!("locked west's file from outside, and rolled back");
    }
    drop(transaction);
    eventually("east is restored", async || book::audit(&stage.urls[0]).await.is_ok_and(|it| it.is_empty()))
        .await;
    tokio::time::sleep(OUTAGE).await;
    ensure!(stage.rescind.outcome(xid).await? == Outcome::RollingBack, "the rollback did not wait for west");
    say!("east is restored, and the rollback waits for west");

    relay.iter().for_each(|relay| relay.set(Flow::Open));
    drop(hog);
    rolls_back(&stage, xid).await;
    say!("brought west back, and the rollback finished");
    carries_on(&stage, &mut service).await
}

pub async fn outside_write(urls: [String; 2]) -> Result<()> {
    let stage = Stage::new(urls, 1).await?;
    let mut service = stage.west_service().await?;
    let transaction = stage.prepare(1, &mut service).await?;
    let (xid, west) = (transaction.xid(), &stage.urls[1]);
    book::plain(west, "update accounts set balance = 7777 where id = 1").await?;
    say!("set the credited balance to 7777 on a plain connection, and rolled back");

    let Err(error) = transaction.rollback().await else { bail!("the rollback did not stop") };
    ensure!(error.kind() == ErrorKind::DirtyWrite, "it was told: {error}");
    say!("it was told: {error}");
    let rows =
        book::numbers(west, "select balance, (select count(*) from ledger) from accounts where id = 1")
            .await?;
    ensure!(rows == [[7777, 1]], "west was changed: {rows:?}");
    ensure!(book::audit(&stage.urls[0]).await?.is_empty(), "east was not restored");
    say!("west is untouched, and east is restored");

    book::plain(west, &format!("update accounts set balance = {} where id = 1", book::OPENING_BALANCE + 10))
        .await?;
    stage.admin(&["tx", "retry", &xid.to_string(), "--reason", "the outside write is taken back"]).await?;
    rolls_back(&stage, xid).await;
    say!("as an admin, took the outside write back and ran `rescind tx retry`; the rollback finished");
    carries_on(&stage, &mut service).await
}
