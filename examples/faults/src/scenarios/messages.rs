//! Transfers whose credit travels as a message: sent with the debit in east, and applied once in west.

use std::time::Duration;

use anyhow::{Result, ensure};
use rescind::failpoint::Point::{self, *};
use rescind_tests::{PATIENCE, eventually};

use super::{Scenario, scenario};
use crate::{
    book,
    errands::Errand,
    say,
    service::{News, Order, Service, Told},
    stage::Stage,
};

const SENDING: [Point; 5] = [BranchWritten, BranchRegistered, BranchCommitted, BeforeCommit, AfterCommit];
const TAKING_BACK: [Point; 3] = [UndoReceived, UndoApplied, UndoFinished];
const DELIVERING: [Point; 5] = [MessageClaimed, KeyClaimed, BeforeCommit, AfterCommit, MessageDelivered];

pub fn all() -> [Scenario; 3] {
    [
        scenario(
            "message-sender-killed",
            "a sender dies at each step, while another service relays",
            sender_killed,
        ),
        scenario(
            "message-relay-killed",
            "a relay dies at each step of delivering and applying",
            relay_killed,
        ),
        scenario("message-leader-killed", "the leader dies at each step of a message's way", leader_killed),
    ]
}

/// A service on both databases, which will halt at a point.
pub(super) async fn halting(stage: &Stage, point: Point) -> Result<Service> {
    let mut service = Service::start(&stage.cluster.addresses(), &stage.urls).await?;
    service.halt_at(point).await?;
    Ok(service)
}

/// Waits until it has halted, and returns what it told on the way.
pub(super) async fn halted(service: &mut Service) -> Result<Option<(i64, Told)>> {
    let mut heard = None;
    loop {
        match service.hear().await? {
            News::Told { transfer, told } => heard = Some((transfer, told)),
            News::Halted => return Ok(heard),
            _ => {}
        }
    }
}

pub(super) async fn told(service: &mut Service) -> Result<(i64, Told)> {
    loop {
        if let News::Told { transfer, told } = service.hear().await? {
            return Ok((transfer, told));
        }
    }
}

/// Kills the leader, lets the halted service go on at once, and brings the node back as a follower.
pub(super) async fn replace_leader(stage: &mut Stage, service: &mut Service) -> Result<()> {
    let leader = stage.cluster.leader().await;
    stage.cluster.kill(leader);
    service.order(Order::GoOn).await?;
    stage.cluster.leader().await;
    stage.cluster.restart(leader).await;
    Ok(())
}

fn send(transfer: i64, declined: bool) -> Order {
    Order::Errand(Errand::Send { transfer, declined })
}

fn relay(transfer: i64, timeout: Duration) -> Order {
    Order::Errand(Errand::Relay { transfer, timeout })
}

async fn outbox_empties(stage: &Stage) {
    let count = async || book::numbers(&stage.urls[0], "select count(*) from rescind_outbox").await;
    eventually("no message is left", async || count().await.is_ok_and(|count| count == [[0]])).await;
}

async fn sender_killed(urls: [String; 2]) -> Result<()> {
    let stage = Stage::new(urls, 1).await?;
    let mut relays = Service::start(&stage.cluster.addresses(), &stage.urls).await?;
    let mut due = Vec::new();
    for (transfer, point) in (1..).zip(SENDING) {
        relays.order(relay(transfer, PATIENCE)).await?;
        let mut sender = halting(&stage, point).await?;
        sender.order(send(transfer, false)).await?;
        halted(&mut sender).await?;
        sender.kill().await?;
        say!("sent SIGKILL to the sender of message {transfer} at {point:?}");
        due.push((transfer, if point == AfterCommit { Told::Committed } else { Told::RolledBack }));
    }
    outbox_empties(&stage).await;
    say!("the outbox is empty; only the last should have arrived");
    stage.reckon(due).await.map(drop)
}

async fn relay_killed(urls: [String; 2]) -> Result<()> {
    let stage = Stage::new(urls, 1).await?;
    let mut survivor = Service::start(&stage.cluster.addresses(), &stage.urls).await?;
    let mut due = Vec::new();
    for (transfer, point) in (1..).zip(DELIVERING) {
        survivor.order(send(transfer, false)).await?;
        due.push(told(&mut survivor).await?);
        let mut victim = halting(&stage, point).await?;
        victim.order(relay(transfer, Duration::from_secs(3))).await?;
        halted(&mut victim).await?;
        victim.kill().await?;
        say!("sent SIGKILL to the relay of message {transfer} at {point:?}");
        survivor.order(relay(transfer, PATIENCE)).await?;
    }
    ensure!(due.iter().all(|(_, told)| *told == Told::Committed), "the senders were told {due:?}");
    outbox_empties(&stage).await;
    say!("another relay delivered each, the last two for the second time");
    stage.reckon(due).await.map(drop)
}

async fn leader_killed(urls: [String; 2]) -> Result<()> {
    let mut stage = Stage::new(urls, 3).await?;
    let mut service = Service::start(&stage.cluster.addresses(), &stage.urls).await?;
    // Rollbacks must go to the service that halts.
    stage.rescind.shutdown().await;
    let mut due = Vec::new();
    let steps = SENDING.into_iter().chain([MessageClaimed, KeyClaimed, MessageDelivered]).chain(TAKING_BACK);
    for (transfer, point) in (1..).zip(steps) {
        let declined = TAKING_BACK.contains(&point);
        service.order(Order::HaltAt(point)).await?;
        while service.hear().await? != News::Ready {}
        service.order(relay(transfer, PATIENCE)).await?;
        service.order(send(transfer, declined)).await?;
        let heard = halted(&mut service).await?;
        replace_leader(&mut stage, &mut service).await?;
        let (_, told) = if let Some(heard) = heard { heard } else { told(&mut service).await? };
        say!("killed the leader with message {transfer} at {point:?}; its sender was told {told:?}");
        due.push((transfer, told));
        outbox_empties(&stage).await;
    }
    stage.reckon(due).await.map(drop)
}
