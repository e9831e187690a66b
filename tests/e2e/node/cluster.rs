//! A cluster through kills, restarts, changes of members, overload and a restore.

use std::{fs, ops::Range, process::Command};

use rescind_proto::{outcome::State, refusal::Code};
use rescind_tests::{Cluster, eventually, program};

use super::{
    Process, Site, admin_command, ask, assert_refused, files, run,
    wire::{Access, Client, LONG_LEASE},
};

async fn start(size: usize, variables: &[(&str, &str)]) -> (Cluster, Client) {
    let cluster = Cluster::start_with(size, &[variables, &[LONG_LEASE]].concat()).await;
    let client = Client::connect(&cluster.addresses(), Access::default()).await;
    (cluster, client)
}

/// Keys that take as much room as real hashes do.
fn hashes(range: Range<u64>) -> impl Iterator<Item = u64> {
    range.map(|key| key.wrapping_mul(0x9e37_79b9_7f4a_7c15))
}

async fn await_all_caught_up(http: &str, count: usize) {
    eventually("every node has caught up", async || {
        let nodes = ask(http, &["cluster", "status"]).await["nodes"].as_array().cloned().unwrap_or_default();
        nodes.len() == count
            && nodes.iter().all(|node| {
                node["reachable"] == true && node["lag"].as_u64() < Some(2) && node["lag"].is_u64()
            })
    })
    .await;
}

#[tokio::test]
async fn open_transactions_outlive_the_leader_and_then_every_node() {
    let (mut cluster, mut client) = start(3, &[]).await;
    let (first, second) = (client.open([1]).await, client.open([2]).await);
    let leader = cluster.leader().await;
    cluster.kill(leader);
    client.assert_locked(1).await;
    client.commit(&first).await;

    (0..3).for_each(|node| cluster.kill(node));
    for node in 0..3 {
        cluster.restart(node).await;
    }
    assert_eq!(client.outcome(&first).await, State::Committed);
    client.assert_locked(2).await;
    client.commit(&second).await;
    client.transact([1, 2]).await;
}

#[tokio::test]
async fn five_nodes_outlive_two_leaders_and_wait_out_the_loss_of_a_third() {
    let (mut cluster, mut client) = start(5, &[]).await;
    let (open, mut dead, mut committed) = (client.open([0]).await, Vec::new(), Vec::new());
    for key in 1..=3 {
        committed.push(client.transact([key]).await);
        dead.push(cluster.leader().await);
        cluster.kill(dead[dead.len() - 1]);
    }
    let survivor = (0..5).find(|node| !dead.contains(node)).unwrap();
    eventually("two of five can do nothing", async || {
        let status = &mut admin_command(cluster.http_address(survivor), &["cluster", "move-leader"]);
        !Process::spawn(status).end().await.0
    })
    .await;
    // The one that has missed the most.
    cluster.restart(dead[0]).await;
    client.assert_locked(0).await;
    client.commit(&open).await;
    for context in &committed {
        assert_eq!(client.outcome(context).await, State::Committed);
    }
}

#[tokio::test]
async fn a_folder_put_back_from_a_copy_cannot_make_a_quorum_forget() {
    let (mut cluster, mut client) = start(3, &[]).await;
    await_all_caught_up(cluster.http_address(0), 3).await;
    let (folder, copy) = (cluster.data_dir(2), cluster.data_dir(2).with_extension("copy"));
    cluster.kill(2);
    run(Command::new("cp").arg("-a").args([&folder, &copy])).await;
    cluster.restart(2).await;
    for key in 0..10 {
        client.transact([key]).await;
    }
    await_all_caught_up(cluster.http_address(0), 3).await;
    client.transact([10]).await;
    await_all_caught_up(cluster.http_address(0), 3).await;
    client.transact([11]).await;
    await_all_caught_up(cluster.http_address(0), 3).await;

    // Only nodes 1 and 3 have this one. With node 1 away, the other two would elect a leader that lacks it.
    cluster.kill(1);
    let last = client.transact([12]).await;
    [0, 2].into_iter().for_each(|node| cluster.kill(node));
    fs::remove_dir_all(&folder).and_then(|()| fs::rename(&copy, &folder)).unwrap();
    cluster.restart(1).await;
    assert_refused(&mut cluster.serve_command(2), &["put back from a copy", "rescind cluster replace 3"])
        .await;
    cluster.restart(0).await;
    assert_eq!(client.outcome(&last).await, State::Committed);
}

#[tokio::test]
async fn a_leader_that_joined_later_reaches_a_founder_that_was_down_from_the_start() {
    let sites: [Site; 4] = std::array::from_fn(|_| Site::new());
    let peers = format!("1={},2={},3={}", sites[0].address, sites[1].address, sites[2].address);
    let founder = async |id: usize| {
        Process::start(&mut sites[id - 1].serve(&["--id", &id.to_string(), "--peers", &peers])).await
    };
    let _founders = (founder(1).await, founder(2).await);
    let _joiner = Process::start(&mut sites[3].serve(&["--id", "4", "--join"])).await;
    Client::connect(&format!("{},{}", sites[0].address, sites[1].address), Access::default()).await;
    run(&mut admin_command(&sites[0].http, &["cluster", "add", "4", &sites[3].address])).await;
    run(&mut admin_command(&sites[0].http, &["cluster", "move-leader", "4"])).await;
    let _late = founder(3).await;
    await_all_caught_up(&sites[3].http, 4).await;
}

#[tokio::test]
async fn a_rolling_restart_fails_no_transaction() {
    let (mut cluster, mut client) = start(3, &[]).await;
    let (is_done, long_lived) = (std::cell::Cell::new(false), client.open([0]).await);
    let restarts = async {
        for _ in 0..3 {
            await_all_caught_up(cluster.http_address(0), 3).await;
            let node = cluster.leader().await;
            let stops = cluster.log(node).matches("stopped\n").count();
            cluster.signal(node, "TERM");
            eventually("it stops", async || cluster.log(node).matches("stopped\n").count() > stops).await;
            cluster.restart(node).await;
        }
        is_done.set(true);
    };
    let traffic = async {
        while !is_done.get() {
            client.transact([1]).await;
        }
    };
    tokio::join!(restarts, traffic);
    client.commit(&long_lived).await;
}

#[tokio::test]
async fn a_node_that_was_away_catches_up_by_a_snapshot_of_several_frames() {
    let (mut cluster, mut client) = start(3, &[("RESCIND_SNAPSHOT_BYTES", "10000")]).await;
    await_all_caught_up(cluster.http_address(0), 3).await;
    let away = (cluster.leader().await + 1) % 3;
    cluster.kill(away);
    let mut open = Vec::new();
    for step in 0..30 {
        open.push(client.open(hashes(step * 10_000..(step + 1) * 10_000)).await);
    }
    cluster.restart(away).await;
    await_all_caught_up(cluster.http_address(away), 3).await;
    // What it was sent must also be on its disk.
    cluster.restart(away).await;
    await_all_caught_up(cluster.http_address(away), 3).await;
    run(&mut admin_command(cluster.http_address(away), &["cluster", "move-leader", &(away + 1).to_string()]))
        .await;
    client.assert_locked(hashes(5..6).next().unwrap()).await;
    client.commit(&open[0]).await;
}

#[tokio::test]
async fn the_folder_stays_small_however_much_is_logged() {
    let (mut cluster, mut client) = start(1, &[("RESCIND_SNAPSHOT_BYTES", "1000000")]).await;
    let kept = client.open([0]).await;
    // Labels are the cheapest way to a large entry: about 120 MB in all.
    let label = "x".repeat(1000);
    let set = rescind_proto::LockSet { keys: vec![1], labels: vec![label; 16], ..Default::default() };
    for _ in 0..120 {
        let context = client.begin();
        let register = rescind_proto::Register {
            context: Some(context.clone()),
            database: "main".into(),
            locks: vec![set.clone(); 64],
            branch: None,
        };
        client.ask(rescind_proto::client_message::Body::Register(register)).await;
        client.commit(&context).await;
    }
    cluster.kill(0);
    let bytes: u64 = files(&cluster.data_dir(0)).iter().map(|file| file.metadata().unwrap().len()).sum();
    assert!(bytes < 64 << 20, "the folder has {bytes} bytes");
    cluster.restart(0).await;
    client.commit(&kept).await;
}

#[tokio::test]
async fn a_wiped_node_stops_and_is_replaced_while_the_cluster_serves() {
    let (mut cluster, mut client) = start(3, &[]).await;
    let open = client.open([1]).await;
    await_all_caught_up(cluster.http_address(0), 3).await;
    cluster.kill(2);
    fs::remove_dir_all(cluster.data_dir(2)).unwrap();
    assert_refused(&mut cluster.serve_command(2), &["wiped", "rescind cluster replace 3"]).await;

    let (site, http) = (Site::new(), cluster.http_address(0).to_owned());
    let _fourth = Process::start(&mut site.serve(&["--id", "4", "--join"])).await;
    client.transact([2]).await;
    assert_refused(
        &mut admin_command(&http, &["cluster", "replace", "9", "4", &site.address]),
        &["not a member"],
    )
    .await;
    let said = run(&mut admin_command(&http, &["cluster", "replace", "3", "4", &site.address])).await;
    assert_eq!(said.trim(), "Node 4 has replaced node 3.");
    assert_refused(&mut admin_command(&http, &["cluster", "add", "3", &site.address]), &["new id"]).await;

    await_all_caught_up(&http, 3).await;

    // The newcomer's vote is now needed.
    cluster.kill(0);
    client.addresses.push(site.address.clone());
    client.assert_locked(1).await;
    client.commit(&open).await;
    eventually("the dead node is missed", async || {
        ask(&site.http, &["cluster", "status"]).await["nodes"][0]["reachable"] == false
    })
    .await;
    let refusal = &mut admin_command(&site.http, &["cluster", "remove", "4"]);
    assert_refused(refusal, &["quorum"]).await;
}

#[tokio::test]
async fn a_live_leader_is_replaced_with_its_transactions_open() {
    let (first, second) = (Site::new(), Site::new());
    let founder = Process::start(&mut first.serve(&[])).await;
    let _joiner = Process::start(&mut second.serve(&["--id", "2", "--join"])).await;
    let mut client =
        Client::connect(&format!("{},{}", first.address, second.address), Access::default()).await;
    let open = client.open([1]).await;
    run(&mut admin_command(&first.http, &["cluster", "replace", "1", "2", &second.address])).await;
    await_all_caught_up(&second.http, 1).await;
    founder.assert_fails(&["node 1 was removed"]).await;
    client.commit(&open).await;
}

#[tokio::test]
async fn another_clusters_folder_is_refused() {
    let ((mut ours, mut client), (mut theirs, mut other)) = (start(3, &[]).await, start(3, &[]).await);
    // With a follower down, these entries must reach the third node's disk, and tell it what is committed.
    let follower = (theirs.leader().await + 1) % 2;
    theirs.kill(follower);
    other.transact([1]).await;
    other.transact([2]).await;
    (0..3).for_each(|node| theirs.kill(node));
    ours.kill(2);
    fs::remove_dir_all(ours.data_dir(2)).unwrap();
    fs::rename(theirs.data_dir(2), ours.data_dir(2)).unwrap();
    assert_refused(&mut ours.serve_command(2), &["belongs to cluster", "empty folder"]).await;
    client.transact([1]).await;
}

#[tokio::test]
async fn a_restored_cluster_keeps_decisions_and_leaves_open_transactions_to_an_admin() {
    let (cluster, mut client) = start(1, &[]).await;
    let (committed, open) = (client.transact([1]).await, client.open([2]).await);
    let site = Site::new();
    let backup = site.path("backup");
    run(admin_command(cluster.http_address(0), &["cluster", "backup", "backup"]).current_dir(site.path("")))
        .await;
    let later = client.transact([3]).await;
    drop(cluster);

    let restore = |file: &str| {
        let mut command = program("rescind");
        command.current_dir(site.path("")).args(["restore", file, "--data-dir", "data"]);
        command
    };
    let bytes = fs::read(&backup).unwrap();
    fs::write(site.path("short"), &bytes[..bytes.len() - 1]).unwrap();
    assert_refused(&mut restore("short"), &["damaged or cut short"]).await;
    assert!(run(&mut restore("backup")).await.ends_with("admin: 1\n"));
    assert_refused(&mut restore("backup"), &["new folder"]).await;

    let _node = Process::start(&mut site.serve(&[])).await;
    let mut newcomer = Client::connect(&site.address, Access::default()).await;
    assert_ne!(newcomer.welcome.cluster, client.welcome.cluster);
    assert_eq!(newcomer.outcome(&committed).await, State::Committed);
    assert_eq!(newcomer.outcome(&later).await, State::Forgotten);
    let fresh = newcomer.begin();
    assert_eq!(newcomer.write(&fresh, [9]).await, Some(Code::DatabaseUnsettled));
    run(&mut admin_command(&site.http, &["tx", "commit", &open.xid.unwrap().to_string()])).await;
    newcomer.transact([2]).await;
}

#[tokio::test]
async fn past_its_rate_a_node_sheds_new_transactions_and_commits_the_rest() {
    let (_cluster, mut client) = start(1, &[("RESCIND_MAX_RATE", "1")]).await;
    let admitted = client.open([0]).await;
    let mut key = 0;
    eventually("a transaction is shed", async || {
        key += 1;
        let context = client.begin();
        client.write(&context, [key]).await == Some(Code::Overloaded)
    })
    .await;
    assert_eq!(client.write(&admitted, [key]).await, None);
    client.commit(&admitted).await;
}

#[tokio::test]
async fn past_its_locks_a_node_sheds_new_transactions_and_then_growth() {
    let (_cluster, mut client) = start(1, &[("RESCIND_MAX_LOCKS", "10")]).await;
    let (large, shed) = (client.open(0..10).await, client.begin());
    assert_eq!(client.write(&shed, [99]).await, Some(Code::Overloaded));
    assert_eq!(client.write(&large, 10..20).await, None);
    assert_eq!(client.write(&large, [20]).await, Some(Code::Overloaded));
    client.commit(&large).await;
    assert_eq!(client.write(&shed, [99]).await, None);
}

#[tokio::test]
async fn an_embedded_coordinator_serves_at_once_and_frees_its_ports() {
    let embedded = rescind_coordinator::embed().await.unwrap();
    let addresses = [embedded.address(), embedded.http_address()].map(str::to_owned);
    let mut client = Client::connect(embedded.address(), Access::default()).await;
    client.transact([1]).await;
    embedded.stop().await;
    assert!(client.stream.unwrap().next().await.is_err());
    eventually("its ports are free", async || {
        addresses.iter().all(|address| std::net::TcpListener::bind(address).is_ok())
    })
    .await;
}
