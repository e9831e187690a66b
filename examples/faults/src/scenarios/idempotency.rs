//! A request that is made twice under one key. Each attempt is a transfer with a number of its own, which is
//! also its result, so the ledgers and the answers show which of them committed.

use anyhow::{Result, ensure};
use rescind::failpoint::Point::{self, *};

use super::{
    Scenario,
    messages::{halted, halting, replace_leader, told},
    scenario,
};
use crate::{
    errands::Errand,
    say,
    service::{Order, Service, Told},
    stage::Stage,
};

const STEPS: [Point; 6] =
    [BranchWritten, BranchRegistered, BranchCommitted, KeyClaimed, BeforeCommit, AfterCommit];

pub fn all() -> [Scenario; 2] {
    [
        scenario(
            "idempotency-service-killed",
            "a service dies at each step, and its request is repeated",
            service_killed,
        ),
        scenario(
            "idempotency-leader-killed",
            "the leader dies at each step, while a duplicate waits",
            leader_killed,
        ),
    ]
}

/// Attempt `n` with key `k` is transfer `10k + n`.
fn attempt(key: i64, number: i64) -> Order {
    Order::Errand(Errand::Keyed { key, transfer: 10 * key + number })
}

async fn service_killed(urls: [String; 2]) -> Result<()> {
    let stage = Stage::new(urls, 1).await?;
    let mut survivor = Service::start(&stage.cluster.addresses(), &stage.urls).await?;
    let (mut due, mut wanted) = (Vec::new(), Vec::new());
    for (key, point) in (1..).zip(STEPS) {
        let mut victim = halting(&stage, point).await?;
        victim.order(attempt(key, 1)).await?;
        halted(&mut victim).await?;
        victim.kill().await?;
        survivor.order(attempt(key, 2)).await?;
        say!("sent SIGKILL to the service with key {key} at {point:?}, and asked another");
        let (stands, falls) = if point == AfterCommit { (1, 2) } else { (2, 1) };
        wanted.push((10 * key + stands, Told::Committed));
        due.push((10 * key + falls, Told::RolledBack));
    }
    let mut answers = Vec::new();
    for _ in STEPS {
        answers.push(told(&mut survivor).await?);
    }
    answers.sort();
    ensure!(answers == wanted, "the repeats were told {answers:?}, not {wanted:?}");
    say!("each repeat ran in the dead one's place, but the last, which got its stored result");
    stage.reckon(due.into_iter().chain(answers)).await.map(drop)
}

async fn leader_killed(urls: [String; 2]) -> Result<()> {
    let mut stage = Stage::new(urls, 3).await?;
    let mut second = Service::start(&stage.cluster.addresses(), &stage.urls).await?;
    let mut due = Vec::new();
    for (key, point) in (1..).zip(STEPS) {
        let mut first = halting(&stage, point).await?;
        first.order(attempt(key, 1)).await?;
        halted(&mut first).await?;
        second.order(attempt(key, 2)).await?;
        replace_leader(&mut stage, &mut first).await?;
        let answers = [told(&mut first).await?, told(&mut second).await?];
        second.order(attempt(key, 3)).await?;
        let (stands, later) = told(&mut second).await?;
        say!("killed the leader with key {key} at {point:?}; the two were told {answers:?}");
        ensure!(later == Told::Committed, "a later repeat was told {later:?}");
        // An attempt that failed tells of itself, and any other of the one that stands.
        let agrees = |(transfer, told): (i64, Told)| {
            told == Told::Unknown || (told == Told::Committed) == (transfer == stands)
        };
        ensure!(answers.into_iter().all(agrees), "a later repeat got transfer {stands}");
        let attempts = (1..=3).map(|number| 10 * key + number);
        due.extend(attempts.map(|one| (one, if one == stands { Told::Committed } else { Told::RolledBack })));
    }
    stage.reckon(due).await.map(drop)
}
