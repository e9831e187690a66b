//! A service's life beside a coordinator that is late, gone, frozen or picky.

use std::time::Duration;

use rescind::Outcome;
use rescind_tests::Cluster;

use super::*;

/// Waits out the moment after an outage in which a hasty client still fails fast.
async fn commits_again(bank: &Bank, account: i64) {
    let commits = async || match bank.rescind.transaction("pay", bank.add(account, 5)).await {
        Ok(()) => true,
        failed => !error_of(failed).is_retryable() && panic!("only an outage may fail it"),
    };
    eventually("a transaction commits", commits).await;
}

fn hasty(cluster: &Cluster) -> Rescind {
    patient(&cluster.addresses()).quorum_wait(Duration::from_secs(1)).build().unwrap()
}

#[test]
fn a_client_is_made_without_a_runtime_and_outlives_one() {
    let runtime =
        || tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let host = runtime();
    let coordinator = host.block_on(rescind_coordinator::embed()).unwrap();
    let rescind = patient(coordinator.address()).build().unwrap();
    for _ in 0..2 {
        runtime().block_on(rescind.transaction("empty", async { anyhow::Ok(()) })).unwrap();
    }
    host.block_on(coordinator.stop());
}

#[tokio::test]
async fn a_service_starts_before_the_coordinator_and_reads_meanwhile() {
    let mut cluster = Cluster::start(1).await;
    cluster.kill(0);
    let bank = Bank::with(hasty(&cluster)).await;
    let error = error_of(bank.rescind.transaction("pay", bank.add(1, 5)).await);
    assert!(
        error.kind() == ErrorKind::Unavailable && error.to_string().contains(cluster.address(0)),
        "{error}"
    );
    let total: i64 =
        sqlx::query_scalar("select sum(balance) from accounts").fetch_one(&bank.pool).await.unwrap();
    assert_eq!(total, 200);

    cluster.restart(0).await;
    commits_again(&bank, 1).await;
    bank.settles_at("105, 100").await;
}

#[tokio::test]
async fn without_a_quorum_nothing_commits_and_the_caller_is_told_so() {
    let mut cluster = Cluster::start(3).await;
    let bank = Bank::with(hasty(&cluster)).await;
    commits_again(&bank, 1).await;
    let open = bank.rescind.begin("pay").await.unwrap();
    open.scope(bank.add(2, 5)).await.unwrap();

    let leader = cluster.leader().await;
    let lost = [leader, (leader + 1) % 3];
    lost.iter().for_each(|&node| cluster.kill(node));
    eventually("begin fails", async || bank.rescind.begin("pay").await.is_err()).await;
    assert_eq!(kind_of(add(&bank.pool.allow_lone_writes(), 1, 1).await), ErrorKind::Unavailable);
    let error = open.commit().await.unwrap_err();
    assert!(error.kind() == ErrorKind::RolledBack && error.is_retryable(), "{error}");

    cluster.restart(lost[0]).await;
    bank.settles_at("105, 100").await;
}

#[tokio::test]
async fn a_commit_that_no_quorum_answers_is_unknown_and_can_be_asked_after() {
    let cluster = Cluster::start(1).await;
    let bank = Bank::with(hasty(&cluster)).await;
    commits_again(&bank, 1).await;
    let transaction = bank.rescind.begin("pay").await.unwrap();
    transaction.scope(bank.add(2, 5)).await.unwrap();
    cluster.signal(0, "STOP");
    let error = transaction.commit().await.unwrap_err();
    cluster.signal(0, "CONT");
    assert_eq!((error.kind(), error.is_retryable()), (ErrorKind::Unknown, false), "{error}");

    let mut outcome = Outcome::Open;
    eventually("it is decided", async || {
        outcome = bank.rescind.outcome(error.xid().unwrap()).await.unwrap_or(Outcome::Open);
        outcome != Outcome::Open
    })
    .await;
    bank.settles_at(if outcome == Outcome::Committed { "105, 105" } else { "105, 100" }).await;
}

#[tokio::test]
async fn open_transactions_survive_a_killed_and_a_frozen_leader() {
    let mut cluster = Cluster::start(3).await;
    let bank = Bank::at(&cluster.addresses()).await;
    let (kept, undone) =
        (bank.rescind.begin("kept").await.unwrap(), bank.rescind.begin("undone").await.unwrap());
    kept.scope(bank.add(1, 1)).await.unwrap();
    undone.scope(bank.add(2, 1)).await.unwrap();

    let first = cluster.leader().await;
    cluster.kill(first);
    kept.scope(bank.add(1, 10)).await.unwrap();
    cluster.restart(first).await;
    cluster.signal(cluster.leader().await, "STOP");
    undone.scope(bank.add(2, 10)).await.unwrap();
    kept.commit().await.unwrap();
    undone.rollback().await.unwrap();
    bank.settles_at("111, 100").await;
}

#[tokio::test]
async fn shutdown_lets_open_transactions_end_and_leaves_no_undo_record() {
    let (_coordinator, bank) = Bank::embedded().await;
    let (open, dropped) =
        (bank.rescind.begin("open").await.unwrap(), bank.rescind.begin("dropped").await.unwrap());
    dropped.scope(bank.add(2, 5)).await.unwrap();
    let meanwhile = async {
        assert_eq!(bank.rescind.begin("new").await.unwrap_err().kind(), ErrorKind::Unavailable);
        open.scope(bank.add(1, 5)).await.unwrap();
        open.commit().await.unwrap();
        drop(dropped);
    };
    tokio::join!(biased; bank.rescind.shutdown(), meanwhile);
    assert_eq!((bank.balances().await.as_str(), bank.db.undo_records().await), ("105, 100", 0));
}

#[tokio::test]
async fn a_wrong_token_is_named_and_a_token_file_is_read_again() {
    const TOKEN: &str = "the-service-token-0123456789abcdef";
    let cluster = Cluster::start_with(1, &[("RESCIND_TOKEN", TOKEN)]).await;
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "hunter2").unwrap();
    let rescind = patient(&cluster.addresses()).token_file(file.path()).build().unwrap();
    let error = rescind.begin("pay").await.unwrap_err();
    assert!(error.kind() == ErrorKind::Config && error.to_string().contains("RESCIND_TOKEN"), "{error}");
    assert!(!error.to_string().contains("hunter2"));

    std::fs::write(&file, format!("\u{feff}{TOKEN}\r\n")).unwrap();
    eventually("the new token is used", async || rescind.begin("pay").await.is_ok()).await;
}
