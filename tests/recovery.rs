//! Measures how a cluster of three real processes recovers, and what a large state costs it. Linux only.

use std::{
    fs,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use rescind_tests::{
    Cluster, eventually,
    wire::{Access, Client, LONG_LEASE},
};

const KILLS: usize = 9;
const CLIENTS: u64 = 200;
const OPEN_TRANSACTIONS: u64 = 100_000;
const LOCKS_EACH: u64 = 10;

#[tokio::main]
async fn main() {
    kill_the_leader().await;
    lose_an_initiator().await;
    hold_a_large_state().await;
}

async fn connect(cluster: &Cluster) -> Client {
    Client::connect(&cluster.addresses(), Access::default()).await
}

async fn kill_the_leader() {
    let mut cluster = Cluster::start(3).await;
    let mut client = connect(&cluster).await;
    let mut pauses = Vec::new();
    for _ in 0..KILLS {
        let (leader, open) = (cluster.leader().await, client.open([1]).await);
        let killed = Instant::now();
        cluster.kill(leader);
        client.commit(&open).await;
        pauses.push(killed.elapsed());
        cluster.restart(leader).await;
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    pauses.sort_unstable();
    let (median, worst) = (pauses[KILLS / 2], pauses[KILLS - 1]);
    println!(
        "an open transaction commits after the leader is killed: median {median:.2?}, worst {worst:.2?} of {KILLS}"
    );
}

async fn lose_an_initiator() {
    let cluster = Cluster::start(3).await;
    let (mut doomed, mut watcher) = (connect(&cluster).await, connect(&cluster).await);
    let open = doomed.open([1]).await;
    let died = Instant::now();
    drop(doomed);
    eventually("it is rolled back", async || {
        watcher.outcome(&open).await != rescind_proto::outcome::State::Open
    })
    .await;
    println!("a dead initiator's transaction is rolled back after {:.2?}", died.elapsed());
}

async fn hold_a_large_state() {
    let mut cluster = Cluster::start_with(3, &[LONG_LEASE]).await;
    let mut witness = connect(&cluster).await;
    let open = witness.open([1]).await;
    let elections =
        |cluster: &Cluster| (0..3).map(|node| cluster.log(node).matches("now leads").count()).sum::<usize>();
    let (elections_before, started) = (elections(&cluster), Instant::now());
    let fill = async |_| {
        let mut client = connect(&cluster).await;
        for _ in 0..OPEN_TRANSACTIONS / CLIENTS {
            client.open((0..LOCKS_EACH).map(|_| rand::random())).await;
        }
    };
    join_all((0..CLIENTS).map(fill)).await;
    println!(
        "{OPEN_TRANSACTIONS} transactions with {LOCKS_EACH} locks each are opened in {:.1?}, with {} elections",
        started.elapsed(),
        elections(&cluster) - elections_before,
    );
    println!(
        "the largest node's peak memory is {} MB",
        (0..3).map(|node| peak_kilobytes(cluster.pid(node))).max().unwrap_or(0) / 1024
    );

    (0..3).for_each(|node| cluster.kill(node));
    let killed = Instant::now();
    // Side by side, as on three machines.
    let mut nodes: Vec<_> = (0..3).map(|node| quietly(cluster.serve_command(node))).collect();
    witness.commit(&open).await;
    println!(
        "after all three are killed and started again, a commit is answered in {:.2?}",
        killed.elapsed()
    );
    join_all(nodes.iter_mut().map(tokio::process::Child::kill)).await;
}

fn quietly(command: std::process::Command) -> tokio::process::Child {
    let mut command = tokio::process::Command::from(command);
    command.stderr(std::process::Stdio::null()).kill_on_drop(true).spawn().expect("rescind starts")
}

fn peak_kilobytes(pid: u32) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).expect("a running node");
    status
        .split_once("VmHWM:")
        .and_then(|(_, rest)| rest.split_whitespace().next()?.parse().ok())
        .expect("its peak")
}
