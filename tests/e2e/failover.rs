//! Real coordinator processes die with `kill -9` while transactions are open.

use std::{cell::Cell, pin::pin, time::Duration};

use futures_util::future::join_all;
use rescind::{ErrorKind, GlobalTransaction, Outcome, Rescind, TransactionOptions};
use rescind_tests::{Cluster, Engine, PATIENCE, eventually, on_engines, on_every_engine};
use sqlx::Sqlite;

use crate::service::{Db, Service, client};

on_every_engine!(open_transactions_outlive_the_leader<DB>);
on_engines!([sqlite postgres] money_is_kept_while_leaders_die<DB>);

async fn begin(rescind: &Rescind, name: &str) -> GlobalTransaction {
    rescind.begin_with(TransactionOptions::new(name).timeout(3 * PATIENCE)).await.unwrap()
}

async fn open_transactions_outlive_the_leader<DB: Db>(engine: Engine) {
    let mut cluster = Cluster::start(3).await;
    let from = Service::<DB>::start(engine, client(&cluster)).await;
    let to = Service::<Sqlite>::start(Engine::Sqlite, client(&cluster)).await;
    let [commits, rolls_back, halfway, waiter] =
        <[_; 4]>::try_from(join_all([(); 4].map(|()| begin(&from.rescind, "transfer"))).await).ok().unwrap();
    let credit = async |transaction: &GlobalTransaction, id| {
        to.rescind.join(transaction.context()).unwrap().scope(to.add(id, 10)).await.unwrap()
    };
    for (transaction, id) in [(&commits, 1), (&rolls_back, 2), (&halfway, 3)] {
        transaction.scope(from.add(id, -10)).await.unwrap();
    }
    credit(&commits, 1).await;
    credit(&rolls_back, 2).await;
    let mut waiting = pin!(waiter.scope(from.add(2, -1)));
    assert!(tokio::time::timeout(Duration::from_millis(200), &mut waiting).await.is_err());

    let leader = cluster.leader().await;
    cluster.kill(leader);

    let survivors = async {
        commits.commit().await.unwrap();
        credit(&halfway, 3).await;
        halfway.commit().await.unwrap();
    };
    tokio::select! {
        () = survivors => {}
        outcome = &mut waiting => panic!("the lock was lost with the leader: {outcome:?}"),
    }
    tokio::try_join!(rolls_back.rollback(), waiting).unwrap();
    waiter.commit().await.unwrap();
    assert_eq!([from.final_balances().await, to.final_balances().await], ["90, 99, 90", "110, 100, 110"]);

    // The next quorum needs the node that was dead.
    cluster.restart(leader).await;
    cluster.kill((leader + 1) % 3);
    from.rescind.transaction("later", from.add(1, 1)).await.unwrap();
    assert_eq!(from.final_balances().await, "91, 99, 90");
}

async fn money_is_kept_while_leaders_die<DB: Db>(engine: Engine) {
    let mut cluster = Cluster::start(3).await;
    let from = Service::<DB>::start(engine, client(&cluster)).await;
    let to = Service::<DB>::start(engine, from.rescind.clone()).await;
    let (committed, unknown, stop) = (Cell::new(0), Cell::new(0), Cell::new(false));

    let transfers = (0..6).map(async |worker: u32| {
        for round in (0..20_000).take_while(|_| !stop.get()) {
            let transfer = from.rescind.transaction("transfer", async {
                from.add(worker % 3 + 1, -1).await?;
                to.add(round % 3 + 1, 1).await?;
                anyhow::ensure!(round % 4 != 0, "declined");
                Ok(())
            });
            match transfer.await.map_err(|error| error.downcast_ref().map(rescind::Error::kind)) {
                Ok(()) => committed.update(|count| count + 1),
                Err(Some(ErrorKind::Unknown)) => unknown.update(|count| count + 1),
                Err(_) => {}
            }
        }
    });
    let killer = async {
        for _ in 0..3 {
            let seen = committed.get();
            eventually("transfers commit", async || committed.get() > seen + 10).await;
            let leader = cluster.leader().await;
            cluster.restart(leader).await;
        }
        stop.set(true);
    };
    tokio::join!(join_all(transfers), killer);

    let total = async |service: &Service<DB>| {
        service.db.drained().await;
        service.db.number("select sum(balance) from account").await
    };
    let moved = total(&to).await - 300;
    assert_eq!(300 - total(&from).await, moved);
    assert!(
        (committed.get()..=committed.get() + unknown.get()).contains(&moved),
        "{moved} moved, {committed:?} committed"
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn decisions_and_locks_survive_killing_every_node() {
    for size in [1, 3] {
        let mut cluster = Cluster::start(size).await;
        let service = Service::<Sqlite>::start(Engine::Sqlite, client(&cluster)).await;
        let mut transactions = Vec::new();
        for id in 1..=3 {
            transactions.push(begin(&service.rescind, "before the crash").await);
            transactions[id as usize - 1].scope(service.add(id, 5)).await.unwrap();
        }
        let xids: Vec<_> = transactions.iter().map(GlobalTransaction::xid).collect();
        transactions.remove(0).commit().await.unwrap();
        transactions.remove(0).rollback().await.unwrap();

        (0..size).for_each(|node| cluster.kill(node));
        for node in 0..size {
            cluster.restart(node).await;
        }

        let outcomes =
            join_all(xids.iter().map(async |&xid| service.rescind.outcome(xid).await.unwrap())).await;
        assert!(
            matches!(outcomes[..], [Outcome::Committed, Outcome::RolledBack, Outcome::Open]),
            "{outcomes:?}"
        );
        let mut waiting = pin!(service.rescind.transaction("after the crash", service.add(3, 1)));
        assert!(
            tokio::time::timeout(Duration::from_millis(500), &mut waiting).await.is_err(),
            "the lock was lost"
        );
        tokio::try_join!(transactions.remove(0).rollback(), waiting).unwrap();
        assert_eq!(service.final_balances().await, "105, 100, 101");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn without_a_quorum_commit_is_unknown_and_writes_change_nothing() {
    let mut cluster = Cluster::start(3).await;
    let service = Service::<Sqlite>::start(Engine::Sqlite, client(&cluster)).await;
    let hasty = Rescind::builder(cluster.addresses()).quorum_wait(Duration::from_secs(3)).build().unwrap();
    let pool = hasty.wrap(service.db.pool::<Sqlite>().await);
    eventually("the hasty client is attached", async || pool.ready().await.is_ok()).await;
    let (in_doubt, too_late) = (begin(&hasty, "in doubt").await, begin(&hasty, "too late").await);
    let xid = in_doubt.xid();
    service.rescind.join(in_doubt.context()).unwrap().scope(service.add(1, 5)).await.unwrap();

    let leader = cluster.leader().await;
    let followers = [(leader + 1) % 3, (leader + 2) % 3];
    followers.iter().for_each(|&node| cluster.kill(node));
    let sql = crate::service::add(2, 5);
    let (commit, write) =
        tokio::join!(in_doubt.commit(), too_late.scope(crate::service::execute(&pool, &sql)));
    let commit = commit.unwrap_err();
    assert_eq!((commit.kind(), commit.xid(), commit.is_retryable()), (ErrorKind::Unknown, Some(xid), false));
    assert_eq!(write.unwrap_err().kind(), ErrorKind::Unavailable);
    assert_eq!(service.balances().await, "105, 100, 100");

    cluster.restart(followers[0]).await;
    let balances = service.final_balances().await;
    let committed = matches!(service.rescind.outcome(xid).await.unwrap(), Outcome::Committed);
    assert_eq!(balances, if committed { "105, 100, 100" } else { "100, 100, 100" });
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_wiped_cluster_lets_no_write_onto_a_row_in_doubt() {
    let mut cluster = Cluster::start(1).await;
    let service = Service::<Sqlite>::start(Engine::Sqlite, client(&cluster)).await;
    let open = begin(&service.rescind, "in doubt").await;
    open.scope(service.add(1, 5)).await.unwrap();
    cluster.kill(0);
    std::fs::remove_dir_all(cluster.data_dir(0)).unwrap();

    let (lone, sql) = (service.pool.allow_lone_writes(), crate::service::add(1, 1));
    let write = async || crate::service::execute(&lone, &sql).await.unwrap_err().to_string();
    tokio::join!(write(), cluster.restart(0));
    eventually("it names the remedy", async || write().await.contains("admin")).await;
    assert_eq!(service.balances().await, "105, 100, 100");
}
