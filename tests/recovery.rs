//! Measures how a cluster of three real processes recovers, and what a large state costs it. Linux only.

#[path = "benchmark/locks.rs"]
mod locks;

use std::{
    cell::RefCell,
    fs,
    path::Path,
    time::{Duration, Instant},
};

use clap::Parser;
use futures_util::future::join_all;
use locks::LockClient;
use rescind_tests::{
    Cluster, eventually,
    wire::{Access, Client, LONG_LEASE},
};

const KILLS: usize = 9;
const CLIENTS: u64 = 200;
const OPEN_TRANSACTIONS: u64 = 100_000;
const LOCKS_EACH: u64 = 10;

const LARGEST_REQUEST_LOCKS: usize = rescind_proto::MAX_LOCKS_PER_REQUEST;
const ADMITTED_A_SECOND: &str = "500";
const OVERLOAD: Duration = Duration::from_secs(5);
/// The long load comes in bursts, for 2,000 transactions a second.
const BURST: (usize, Duration) = (200, Duration::from_millis(100));

/// Measure how a cluster recovers, and what a large state, overload or a long load costs it.
#[derive(Parser)]
struct Options {
    /// Only keep up a steady load for this long, and print the nodes' memory and disk each minute
    #[arg(long)]
    load_minutes: Option<u64>,
}

#[tokio::main]
async fn main() {
    if let Some(minutes) = Options::parse().load_minutes {
        return keep_up_a_load(minutes).await;
    }
    kill_the_leader().await;
    lose_an_initiator().await;
    take_the_largest_request().await;
    hold_a_large_state().await;
    overload().await;
}

fn elections(cluster: &Cluster) -> usize {
    (0..3).map(|node| cluster.log(node).matches("now leads").count()).sum()
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort_unstable();
    times[times.len() / 2]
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

async fn take_the_largest_request() {
    let cluster = Cluster::start_with(3, &[LONG_LEASE]).await;
    let mut client = connect(&cluster).await;
    let keys: Vec<u64> = (0..LARGEST_REQUEST_LOCKS).map(|_| rand::random()).collect();
    let (elections_before, started) = (elections(&cluster), Instant::now());
    client.transact(keys).await;
    println!(
        "a transaction takes {LARGEST_REQUEST_LOCKS} locks at once and commits in {:.1?}, with {} elections",
        started.elapsed(),
        elections(&cluster) - elections_before,
    );
}

async fn lock_client(cluster: &Cluster) -> std::sync::Arc<LockClient> {
    LockClient::connect(cluster.address(cluster.leader().await)).await.expect("the leader answers")
}

async fn overload() {
    let cluster = Cluster::start_with(3, &[("RESCIND_MAX_RATE", ADMITTED_A_SECOND)]).await;
    let (client, started) = (lock_client(&cluster).await, Instant::now());
    let [committed, shed]: [RefCell<Vec<Duration>>; 2] = Default::default();
    let hammer = async |_| {
        while started.elapsed() < OVERLOAD {
            let asked = Instant::now();
            let times = match client.clone().transact().await {
                Ok(()) => &committed,
                Err(error) if error.to_string().contains("max-rate") => &shed,
                Err(error) => panic!("{error:#}"),
            };
            times.borrow_mut().push(asked.elapsed());
        }
    };
    join_all((0..CLIENTS).map(hammer)).await;
    let [committed, shed] = [committed, shed].map(RefCell::into_inner);
    println!(
        "in {OVERLOAD:?} with max-rate {ADMITTED_A_SECOND}, {} transactions commit and {} are shed, in medians of {:.1?} and {:.1?}",
        committed.len(),
        shed.len(),
        median(committed),
        median(shed),
    );
}

async fn keep_up_a_load(minutes: u64) {
    let cluster = Cluster::start(3).await;
    let (client, started, mut committed) = (lock_client(&cluster).await, Instant::now(), 0);
    let mut bursts = tokio::time::interval(BURST.1);
    bursts.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    println!("minute  committed  memory_mb  disk_mb  elections");
    for minute in 1..=minutes {
        let (mut memory, mut disk) = (0, 0);
        while started.elapsed().as_secs() < 60 * minute {
            bursts.tick().await;
            let burst = futures_util::future::try_join_all((0..BURST.0).map(|_| client.clone().transact()));
            committed += burst.await.expect("every transaction commits").len();
            memory = most_megabytes(&cluster, "VmRSS:").max(memory);
            disk = (0..3)
                .map(|node| folder_bytes(&cluster.data_dir(node).join("log")) >> 20)
                .fold(disk, u64::max);
        }
        println!("{minute:>6} {committed:>10} {memory:>10} {disk:>8} {:>10}", elections(&cluster) - 1);
    }
}

async fn hold_a_large_state() {
    let mut cluster = Cluster::start_with(3, &[LONG_LEASE]).await;
    let mut witness = connect(&cluster).await;
    let open = witness.open([1]).await;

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
    println!("the largest node's peak memory is {} MB", most_megabytes(&cluster, "VmHWM:"));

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

/// Of the node that has the most, by a line of its `/proc/PID/status`.
fn most_megabytes(cluster: &Cluster, line: &str) -> u64 {
    let kilobytes = |node| {
        let status = fs::read_to_string(format!("/proc/{}/status", cluster.pid(node))).ok()?;
        status.split_once(line)?.1.split_whitespace().next()?.parse::<u64>().ok()
    };
    (0..3).map(|node| kilobytes(node).expect("a running node")).fold(0, u64::max) / 1024
}

/// A file that goes meanwhile counts for nothing.
fn folder_bytes(folder: &Path) -> u64 {
    let files = fs::read_dir(folder).expect("a data folder");
    files.filter_map(|file| Some(file.ok()?.metadata().ok()?.len())).sum()
}
