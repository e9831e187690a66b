//! Faults of the cluster, under transfers that are open.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use anyhow::Result;
use rescind_tests::{Cluster, eventually};

use crate::{
    book::{self, Entry},
    relay::{Flow, Relay},
    say,
    service::Told,
    stage::{Stage, credit, debit},
};

#[derive(Clone, Copy)]
pub enum LeaderFault {
    Killed,
    Paused,
    CutOff,
}

/// Three nodes, each of which its peers reach through a relay.
pub async fn cluster_with_relays() -> (Cluster, Vec<Relay>) {
    let mut relays = Vec::new();
    let cluster = Cluster::start_advertised(3, |listen| {
        relays.push(Relay::to(listen));
        relays[relays.len() - 1].address.clone()
    })
    .await;
    (cluster, relays)
}

impl LeaderFault {
    pub fn strike(self, cluster: &mut Cluster, relays: &[Relay], node: usize) -> &'static str {
        match self {
            Self::Killed => cluster.kill(node),
            Self::Paused => cluster.signal(node, "STOP"),
            Self::CutOff => relays[node].set(Flow::Cut),
        }
        ["killed", "paused", "cut off"][self as usize]
    }

    pub async fn mend(self, cluster: &mut Cluster, relays: &[Relay], node: usize) {
        match self {
            Self::Killed => cluster.restart(node).await,
            Self::Paused => cluster.signal(node, "CONT"),
            Self::CutOff => relays[node].set(Flow::Open),
        }
    }
}

pub async fn leader(urls: [String; 2], fault: LeaderFault) -> Result<()> {
    let (cluster, relays) = cluster_with_relays().await;
    let mut stage = Stage::on(cluster, urls).await?;
    let mut service = stage.west_service().await?;
    let (kept, undone) = (stage.prepare(1, &mut service).await?, stage.prepare(2, &mut service).await?);

    let leader = stage.cluster.leader().await;
    say!("{} node {}, the leader", fault.strike(&mut stage.cluster, &relays, leader), leader + 1);
    let struck = Instant::now();
    kept.commit().await?;
    say!("a transfer that was open committed {:.2?} later", struck.elapsed());
    undone.rollback().await?;
    say!("another rolled back");

    fault.mend(&mut stage.cluster, &relays, leader).await;
    // With the new leader gone too, no quorum is possible without the old one.
    let mut successor = leader;
    eventually("the old leader steps down", async || {
        successor = stage.cluster.leader().await;
        successor != leader
    })
    .await;
    stage.cluster.kill(successor);
    stage.rescind.transaction("empty", async { anyhow::Ok(()) }).await?;
    stage.prepare(3, &mut service).await?.commit().await?;
    say!("brought node {} back and killed node {}; a third transfer committed", leader + 1, successor + 1);
    stage.reckon([(1, Told::Committed), (2, Told::RolledBack), (3, Told::Committed)]).await.map(drop)
}

pub async fn all_killed(urls: [String; 2]) -> Result<()> {
    let mut stage = Stage::new(urls, 3).await?;
    let mut service = stage.west_service().await?;
    let (kept, undone) = (stage.prepare(1, &mut service).await?, stage.prepare(2, &mut service).await?);
    stage.prepare(3, &mut service).await?.commit().await?;

    (0..3).for_each(|node| stage.cluster.kill(node));
    say!("killed all three nodes, just after a commit and with two transfers open");
    for node in 0..3 {
        stage.cluster.restart(node).await;
    }
    kept.commit().await?;
    undone.rollback().await?;
    say!("restarted them; one open transfer committed, and the other rolled back");
    stage.reckon([(1, Told::Committed), (2, Told::RolledBack), (3, Told::Committed)]).await.map(drop)
}

pub async fn rolling_restart(urls: [String; 2]) -> Result<()> {
    let mut stage = Stage::new(urls, 3).await?;
    let west = book::open(&stage.rescind, &stage.urls[1]).await?;
    let (is_done, longest) = (Cell::new(false), Cell::new(Duration::ZERO));
    let Stage { cluster, rescind, east, .. } = &mut stage;
    let restarts = async {
        for _ in 0..3 {
            let leader = cluster.leader().await;
            let stops = |cluster: &Cluster| cluster.log(leader).matches("stopped\n").count();
            let stops_before = stops(cluster);
            cluster.signal(leader, "TERM");
            eventually("it stops", async || stops(cluster) > stops_before).await;
            cluster.restart(leader).await;
            say!("stopped node {}, the leader, with SIGTERM, and started it again", leader + 1);
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
        is_done.set(true);
        anyhow::Ok(())
    };
    let traffic = async {
        let mut told = Vec::new();
        while !is_done.get() {
            let (transfer, began) = (told.len() as i64, Instant::now());
            let [debit, credit] =
                [debit(transfer), credit(transfer)].map(|side| Entry { account: 1, ..side });
            let post = async {
                east.post(debit).await?;
                west.post(credit).await
            };
            rescind.transaction("transfer", post).await?;
            longest.set(longest.get().max(began.elapsed()));
            told.push((transfer, Told::Committed));
        }
        Ok(told)
    };
    let ((), told) = tokio::try_join!(restarts, traffic)?;
    say!("{} transfers ran meanwhile; none failed, and the slowest took {:.2?}", told.len(), longest.get());
    stage.reckon(told).await.map(drop)
}
