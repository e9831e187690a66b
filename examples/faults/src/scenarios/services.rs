//! A participant that dies, freezes or dawdles.

use std::time::Duration;

use anyhow::{Result, ensure};
use rescind::{ErrorKind, Outcome, Xid, failpoint::Point};
use rescind_tests::eventually;
use tokio::time::sleep;

use crate::{
    say,
    service::{News, Order, Service, Told},
    stage::Stage,
};

/// Long enough for the coordinator to give a service up for dead.
const FREEZE: Duration = Duration::from_secs(9);
/// Time for something wrong to happen, where the right thing is to wait.
const A_WHILE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub enum Harm {
    Kill,
    Freeze,
}

impl Harm {
    async fn strike(self, victim: &mut Service) -> Result<()> {
        match self {
            Self::Kill => victim.kill().await?,
            Self::Freeze => victim.signal("STOP").await?,
        }
        say!("sent the service {}", if let Self::Kill = self { "SIGKILL" } else { "SIGSTOP" });
        Ok(())
    }

    /// Starts another service on west. A frozen one wakes beside it, and carries on where it was.
    async fn aftermath(self, stage: &Stage, victim: &mut Service) -> Result<Service> {
        say!("starting another service on the same database");
        let mut other = Service::spawn(&stage.cluster.addresses(), &stage.urls[1..])?;
        if let Self::Freeze = self {
            sleep(FREEZE).await;
            victim.signal("CONT").await?;
            victim.order(Order::GoOn).await?;
            say!("woke the frozen one after {FREEZE:?}");
        }
        other.expect(News::Ready).await?;
        Ok(other)
    }
}

pub(super) async fn rolls_back(stage: &Stage, xid: Xid) {
    let done = async || stage.rescind.outcome(xid).await.is_ok_and(|outcome| outcome == Outcome::RolledBack);
    eventually("the rollback finishes", done).await;
}

/// Shows that the rows are usable again, with a second transfer.
pub(super) async fn carries_on(stage: &Stage, service: &mut Service) -> Result<()> {
    stage.prepare(2, service).await?.commit().await?;
    say!("a later transfer committed");
    stage.reckon([(1, Told::RolledBack), (2, Told::Committed)]).await.map(drop)
}

pub async fn in_a_branch(urls: [String; 2], harm: Harm, point: Point) -> Result<()> {
    let stage = Stage::new(urls, 1).await?;
    let mut victim = stage.west_service().await?;
    victim.halt_at(point).await?;
    let (transaction, call) = stage.call("transfer", 1, &mut victim).await?;
    let xid = transaction.xid();
    victim.expect(News::Halted).await?;
    harm.strike(&mut victim).await?;

    drop(call);
    say!("the initiator gave up on the call, and carelessly tried to commit");
    let (committed, other) = tokio::join!(transaction.commit(), harm.aftermath(&stage, &mut victim));
    let error = committed.err().ok_or(anyhow::anyhow!("it committed"))?;
    ensure!(error.kind() == ErrorKind::RolledBack, "it was told: {error}");
    say!("it was told: {error}");
    if let Harm::Freeze = harm {
        victim.reply().await?;
    }
    rolls_back(&stage, xid).await;
    carries_on(&stage, &mut other?).await
}

/// A transfer whose rollback has halted at a point, in the only service on west.
async fn halted_rollback(stage: &Stage, point: Point) -> Result<(Xid, Service)> {
    let mut victim = stage.west_service().await?;
    let transaction = stage.prepare(1, &mut victim).await?;
    let xid = transaction.xid();
    victim.halt_at(point).await?;
    drop(transaction);
    victim.expect(News::Halted).await?;
    say!("wrote both sides, and began to roll back");
    Ok((xid, victim))
}

pub async fn in_a_rollback(urls: [String; 2], harm: Harm, point: Point) -> Result<()> {
    let stage = Stage::new(urls, 1).await?;
    let (xid, mut victim) = halted_rollback(&stage, point).await?;
    harm.strike(&mut victim).await?;
    let mut other = harm.aftermath(&stage, &mut victim).await?;
    rolls_back(&stage, xid).await;
    say!("the rollback finished");
    carries_on(&stage, &mut other).await
}

pub async fn overtaken(urls: [String; 2], point: Point) -> Result<()> {
    let stage = Stage::new(urls, 1).await?;
    let mut slow = stage.west_service().await?;
    slow.halt_at(point).await?;
    let (transaction, _call) = stage.call("transfer", 1, &mut slow).await?;
    let xid = transaction.xid();
    slow.expect(News::Halted).await?;
    say!("held the branch, and rolled back");
    drop(transaction);
    if point == Point::BranchWritten {
        rolls_back(&stage, xid).await;
    } else {
        sleep(A_WHILE).await;
        ensure!(stage.rescind.outcome(xid).await? == Outcome::RollingBack, "the rollback did not wait");
        say!("the rollback waits for the branch in flight");
    }
    slow.order(Order::GoOn).await?;
    let (_, error) = slow.reply().await?;
    say!("let the branch go on: {}", error.as_deref().unwrap_or("it committed locally, and was then undone"));
    rolls_back(&stage, xid).await;
    carries_on(&stage, &mut slow).await
}

pub async fn two_rollbacks(urls: [String; 2]) -> Result<()> {
    let stage = Stage::new(urls, 1).await?;
    let (xid, mut first) = halted_rollback(&stage, Point::UndoReceived).await?;
    let mut second = stage.west_service().await?;
    second.halt_at(Point::UndoApplied).await?;
    Harm::Freeze.strike(&mut first).await?;
    second.expect(News::Halted).await?;
    say!("the coordinator gave the rollback to a second service, which is about to commit it");
    first.signal("CONT").await?;
    first.order(Order::GoOn).await?;
    say!("woke the first, which runs it too");
    sleep(A_WHILE).await;
    second.order(Order::GoOn).await?;
    rolls_back(&stage, xid).await;
    sleep(A_WHILE).await;
    carries_on(&stage, &mut second).await
}
