//! What a node makes of a data folder that is torn, damaged, full or somebody else's.

use std::{fs, os::unix::fs::FileExt, path::PathBuf, process::Command};

use rescind_proto::{Context, outcome::State};
use rescind_tests::free_address;

use super::{
    Process, Site, assert_refused, files,
    wire::{Access, Client},
};

/// The folder of a node that was killed after twenty commits.
async fn used() -> (Site, Client, Context) {
    let site = Site::new();
    let _node = Process::start(&mut site.serve(&[])).await;
    let mut client = Client::connect(&site.address, Access::default()).await;
    for key in 0..19 {
        client.transact([key]).await;
    }
    let last = client.transact([19]).await;
    (site, client, last)
}

/// The newest log file, and where its data ends.
fn log_file(site: &Site) -> (fs::File, u64) {
    let logs = files(&site.path("data/log"))
        .into_iter()
        .filter(|file| file.extension().is_some_and(|end| end == "raftlog"));
    let path: PathBuf = logs.max().unwrap();
    let end = fs::read(&path).unwrap().iter().rposition(|&byte| byte != 0).unwrap() as u64 + 1;
    (fs::File::options().write(true).open(path).unwrap(), end)
}

#[tokio::test]
async fn a_torn_tail_recovers() {
    let (site, mut client, last) = used().await;
    let (file, end) = log_file(&site);
    // A checksum may end in zeros, which must be left alone.
    file.write_all_at(&[0x5a; 300], end + 4).unwrap();
    let _node = Process::start(&mut site.serve(&[])).await;
    assert_eq!(client.outcome(&last).await, State::Committed);
    client.transact([1]).await;
}

#[tokio::test]
async fn damage_to_acknowledged_entries_stops_the_node_every_time() {
    let (site, ..) = used().await;
    let (file, end) = log_file(&site);
    file.write_all_at(&[0x5a; 16], end / 2).unwrap();
    for _ in 0..2 {
        assert_refused(&mut site.serve(&[]), &["log is damaged", "Replace this node"]).await;
    }
}

#[tokio::test]
async fn a_folder_that_has_lost_a_part_is_refused() {
    for part in ["data/log", "data/durable", "data/node.toml"] {
        let (site, ..) = used().await;
        fs::rename(site.path(part), site.path("elsewhere")).unwrap();
        assert_refused(&mut site.serve(&[]), &["Replace this node"]).await;
    }
}

#[tokio::test]
async fn a_folder_of_another_process_node_or_format_is_refused() {
    let (site, mut client, last) = used().await;
    assert_refused(&mut site.serve(&["--id", "2"]), &["belongs to node 1"]).await;
    let peers = format!("1={},2={},3={}", site.address, free_address(), free_address());
    assert_refused(&mut site.serve(&["--peers", &peers]), &["none of the other --peers"]).await;

    let node = Process::start(&mut site.serve(&[])).await;
    assert_refused(&mut site.serve(&[]), &["another process is using it"]).await;
    assert_eq!(client.outcome(&last).await, State::Committed);
    drop(node);

    fs::write(site.path("data/node.toml"), "format = 999\nsomething = 'new'\n").unwrap();
    assert_refused(&mut site.serve(&[]), &["format 999", "upgrade"]).await;
}

#[tokio::test]
async fn a_write_that_fails_stops_the_node_and_loses_nothing_acknowledged() {
    let (site, mut client, last) = used().await;
    // A limit on file size stands in for a full disk. The unit is 512 bytes or 1024, as the shell has it.
    let serve = site.serve(&[]);
    let mut limited = Command::new("sh");
    limited
        .args(["-c", "trap '' XFSZ; ulimit -f 500; exec \"$@\"", "sh"])
        .arg(serve.get_program())
        .args(serve.get_args());
    limited
        .current_dir(site.path(""))
        .env_clear()
        .envs(serve.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let node = Process::start(&mut limited).await;
    let kept = client.open([1]).await;
    let large = client.begin();
    tokio::select! {
        answer = client.write(&large, (0..100_000).map(|key| u64::MAX - key)) => panic!("it answered {answer:?}"),
        _ = node.assert_fails(&["cannot write to the data folder", "Free space"]) => {}
    }
    let _node = Process::start(&mut site.serve(&[])).await;
    client.stream = None;
    assert_eq!(client.outcome(&last).await, State::Committed);
    client.commit(&kept).await;
}

/// A library to preload. It is not put in a site, whose file system may forbid running programs.
#[cfg(target_os = "linux")]
async fn bad_disk() -> tempfile::TempPath {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/e2e/node/bad_disk.c");
    let library = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap().into_temp_path();
    super::run(Command::new("cc").args(["-shared", "-fPIC", source, "-o"]).arg(&library)).await;
    library
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_leader_whose_disk_hangs_is_waited_for_and_then_replaced() {
    let (library, sites) = (bad_disk().await, [(); 3].map(|()| Site::new()));
    let peers = format!("1={},2={},3={}", sites[0].address, sites[1].address, sites[2].address);
    let mut nodes = Vec::new();
    for (site, id) in sites.iter().zip(["1", "2", "3"]) {
        nodes.push(
            Process::start(
                site.serve(&["--id", id, "--peers", &peers, "--election-timeout", "2s"])
                    .env("LD_PRELOAD", &library),
            )
            .await,
        );
    }
    let mut client =
        Client::connect(&sites.each_ref().map(|site| &*site.address).join(","), Access::default()).await;
    let open = client.open([1]).await;
    let leader = sites.iter().find(|site| site.address == client.addresses[0]).unwrap();
    fs::write(leader.path("hang"), "").unwrap();
    let hung = std::time::Instant::now();
    client.addresses.remove(0);
    client.stream = None;
    client.commit(&open).await;
    assert!(hung.elapsed().as_secs() >= 4, "it was replaced after only {:?}", hung.elapsed());
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_sync_that_fails_stops_the_node_and_acknowledges_nothing() {
    let (site, mut client, last) = used().await;
    let library = bad_disk().await;
    let node = Process::start(site.serve(&[]).env("LD_PRELOAD", &library)).await;
    let kept = client.open([1]).await;
    fs::write(site.path("fail"), "").unwrap();
    tokio::select! {
        () = client.commit(&kept) => panic!("it acknowledged a commit"),
        _ = node.assert_fails(&["cannot write to the data folder", "a sync failed", "mend the disk"]) => {}
    }
    let _node = Process::start(&mut site.serve(&[])).await;
    client.stream = None;
    assert_eq!(client.outcome(&last).await, State::Committed);
    client.commit(&kept).await;
}

#[tokio::test]
async fn a_folder_is_restored_as_a_backup_is() {
    let (site, mut client, last) = used().await;
    let node = Process::start(&mut site.serve(&[])).await;
    let (open, newest) = (client.open([1]).await, client.transact([2]).await);
    let (other, folder) = (Site::new(), site.path("data"));
    let mut restore = rescind_tests::program("rescind");
    restore.arg("restore").arg(&folder).arg("--data-dir").arg(other.path("data"));
    assert_refused(&mut restore, &["another process is using it"]).await;
    // The log's last entry is not known to be committed until another follows it.
    client.open([3]).await;
    drop(node);
    super::run(&mut restore).await;

    let _node = Process::start(&mut other.serve(&[])).await;
    let mut newcomer = Client::connect(&other.address, Access::default()).await;
    assert_ne!(newcomer.welcome.cluster, client.welcome.cluster);
    for committed in [&last, &newest] {
        assert_eq!(newcomer.outcome(committed).await, State::Committed);
    }
    let listed = super::ask(&other.http, &["tx", "list", "--state", "in-doubt"]).await.to_string();
    assert!(listed.contains(&open.xid.unwrap().to_string()), "{listed}");
}
