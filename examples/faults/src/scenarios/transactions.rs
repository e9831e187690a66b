//! An initiator that dies, is not answered, is too slow, or is in a deadlock.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use rescind::{ErrorKind, Outcome, TransactionOptions, Xid, failpoint::Point};
use rescind_tests::eventually;

use super::services::{carries_on, rolls_back};
use crate::{
    book::{self, Entry},
    relay::{Flow, Relay},
    say,
    service::{News, Order, Service, Told},
    stage::{Stage, credit, debit},
};

/// A service that has run transfer 1 as far as a point.
async fn halted_initiator(stage: &Stage, coordinator: &str, point: Point) -> Result<(Service, Xid)> {
    let mut initiator = Service::start(coordinator, &stage.urls).await?;
    initiator.halt_at(point).await?;
    initiator.order(Order::Transfer { entries: [(0, debit(1)), (1, credit(1))], declined: false }).await?;
    let News::Began { xid, .. } = initiator.hear().await? else { bail!("the transfer did not begin") };
    initiator.expect(News::Halted).await?;
    Ok((initiator, xid.parse()?))
}

pub async fn initiator_killed(urls: [String; 2], point: Point) -> Result<()> {
    let stage = Stage::new(urls, 1).await?;
    let mut other = stage.west_service().await?;
    let (mut initiator, xid) = halted_initiator(&stage, &stage.cluster.addresses(), point).await?;
    initiator.kill().await?;
    let killed = Instant::now();
    say!("sent the initiator SIGKILL");
    if point == Point::BeforeCommit {
        rolls_back(&stage, xid).await;
        say!("its lease lapsed; the rows were restored and free after {:.1?}", killed.elapsed());
        return carries_on(&stage, &mut other).await;
    }
    ensure!(stage.rescind.outcome(xid).await? == Outcome::Committed, "the decision was lost");
    say!("asked by id, the coordinator says that it committed");
    stage.reckon([(1, Told::Committed)]).await.map(drop)
}

pub async fn reply_lost(urls: [String; 2]) -> Result<()> {
    let stage = Stage::new(urls, 1).await?;
    let relay = Relay::to(stage.cluster.address(0));
    let (mut initiator, xid) = halted_initiator(&stage, &relay.address, Point::BeforeCommit).await?;
    relay.set(Flow::LosesReplies);
    initiator.order(Order::GoOn).await?;
    let decided =
        async || stage.rescind.outcome(xid).await.is_ok_and(|outcome| outcome == Outcome::Committed);
    eventually("the commit arrives", decided).await;
    say!("the commit arrived, and its answer vanished");
    relay.set(Flow::Open);
    initiator.expect(News::Told { transfer: 1, told: Told::Committed }).await?;
    say!("the initiator asked again on a new connection, and was told that it committed");
    stage.reckon([(1, Told::Committed)]).await.map(drop)
}

pub async fn deadline(urls: [String; 2]) -> Result<()> {
    let stage = Stage::new(urls, 1).await?;
    let mut service = stage.west_service().await?;
    let options = TransactionOptions::new("transfer").timeout(Duration::from_secs(5));
    let (transaction, call) = stage.call(options, 1, &mut service).await?;
    call.finish(&service.reply().await?.0);
    say!("wrote both sides with a timeout of 5 s, and waited");
    rolls_back(&stage, transaction.xid()).await;
    let Err(error) = transaction.commit().await else { bail!("it committed after its rollback") };
    say!("the late commit was told: {error}");
    carries_on(&stage, &mut service).await
}

pub async fn deadlock(urls: [String; 2]) -> Result<()> {
    let stage = Stage::new(urls, 1).await?;
    let west = book::open(&stage.rescind, &stage.urls[1]).await?;
    let same_account = |entry| Entry { account: 1, ..entry };
    let older = stage.rescind.begin("older").await?;
    older.scope(stage.east.post(debit(1))).await?;
    tokio::time::sleep(Duration::from_secs(1)).await;
    let younger = stage.rescind.begin("younger").await?;
    younger.scope(west.post(same_account(credit(2)))).await?;
    say!("one transfer holds the row in east and another the row in west; each now asks for the other");
    let (won, lost) = tokio::join!(
        older.scope(west.post(credit(1))),
        younger.scope(stage.east.post(same_account(debit(2))))
    );
    won?;
    let Err(error) = lost else { bail!("both got the rows") };
    ensure!(error.kind() == ErrorKind::Deadlock && error.is_retryable(), "the younger was told: {error}");
    say!("the younger was told: {error}");
    older.commit().await?;
    stage.reckon([(1, Told::Committed), (2, Told::RolledBack)]).await.map(drop)
}
