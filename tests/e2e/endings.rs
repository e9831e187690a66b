//! The ways in which a global transaction over two databases ends.

use std::{panic::AssertUnwindSafe, time::Duration};

use futures_util::FutureExt;
use rescind::{Error, ErrorKind, Rescind, TransactionOptions};
use rescind_tests::{Cluster, Engine, Shell, TestDb, eventually, on_every_engine};
use serde_json::json;
use sqlx::Sqlite;

use crate::service::{ACCOUNTS, Db, Service, add, client, execute};

on_every_engine!(
    ok_commits_and_an_error_a_panic_or_a_drop_rolls_back<DB>,
    a_passed_deadline_rolls_back<DB>,
    a_write_that_lost_its_context_is_an_error<DB>,
    a_lock_timeout_names_the_blocker_and_the_table<DB>,
    a_deadlock_costs_the_younger_a_retry<DB>,
    an_open_local_transaction_turns_commit_into_rollback<DB>,
    a_stopped_rollback_holds_up_only_its_own_database<DB>,
    a_killed_initiator_is_rolled_back_by_another_service,
    a_rollback_waits_for_a_killed_participant_to_return,
);

/// A statement that runs again keeps its connection, while the next writer has the turn to write.
#[tokio::test]
async fn sqlite_writers_share_one_connection_without_waiting_for_each_other() {
    let (cluster, db) = (Cluster::start(1).await, TestDb::new(Engine::Sqlite, &ACCOUNTS).await);
    let rescind = client(&cluster);
    let options =
        sqlx::sqlite::SqlitePoolOptions::new().max_connections(1).acquire_timeout(Duration::from_secs(8));
    let pool = rescind.wrap(options.connect(&db.url).await.unwrap());
    let write = async |sql: &'static str| {
        let written = async { Ok::<_, Error>(sqlx::query(sql).execute(&pool).await?.rows_affected()) };
        rescind.transaction("write", written).await.unwrap()
    };
    let guarded = write("update account set balance = 0 where id = 1 and balance > 500");
    let other = write("update account set balance = 0 where id = 2");
    assert_eq!(tokio::join!(guarded, other), (0, 1));
}

const UNTOUCHED: &str = "100, 100, 100";

async fn ok_commits_and_an_error_a_panic_or_a_drop_rolls_back<DB: Db>(engine: Engine) {
    let cluster = Cluster::start(1).await;
    let from = Service::<DB>::start(engine, client(&cluster)).await;
    let to = Service::<Sqlite>::start(Engine::Sqlite, from.rescind.clone()).await;
    let rescind = &from.rescind;
    let transfer = async || {
        from.add(1, -30).await.and(to.add(2, 30).await).unwrap();
        assert_eq!([from.balances().await, to.balances().await], ["70, 100, 100", "100, 130, 100"]);
    };
    let balances = async || [from.final_balances().await, to.final_balances().await];

    let failed = rescind.transaction("error", transfer().map(|()| Err::<(), _>(anyhow::anyhow!("declined"))));
    assert_eq!(failed.await.unwrap_err().to_string(), "declined");
    assert_eq!(balances().await, [UNTOUCHED; 2]);

    let panics = rescind.transaction::<(), Error>("panic", transfer().map(|()| panic!("on purpose")));
    assert_eq!(
        AssertUnwindSafe(panics).catch_unwind().await.unwrap_err().downcast_ref(),
        Some(&"on purpose")
    );
    assert_eq!(balances().await, [UNTOUCHED; 2]);

    let (written, has_written) = tokio::sync::oneshot::channel();
    let hangs = transfer().map(|()| written.send(())).then(|_| std::future::pending());
    tokio::select! {
        _ = rescind.transaction::<(), Error>("drop", hangs) => unreachable!(),
        _ = has_written => {}
    }
    assert_eq!(balances().await, [UNTOUCHED; 2]);

    let held = rescind.begin("dropped handle").await.unwrap();
    held.scope(transfer()).await;
    drop(held);
    assert_eq!(balances().await, [UNTOUCHED; 2]);

    assert_eq!(rescind.transaction("ok", transfer().map(|()| Ok::<_, Error>(7))).await.unwrap(), 7);
    assert_eq!(balances().await, ["70, 100, 100", "100, 130, 100"]);
}

async fn a_passed_deadline_rolls_back<DB: Db>(engine: Engine) {
    let cluster = Cluster::start(1).await;
    let service = Service::<DB>::start(engine, client(&cluster)).await;
    // The write must beat the deadline, so a slow machine gets a longer one.
    for seconds in [1, 10, 60] {
        let options = TransactionOptions::new("slow").timeout(Duration::from_secs(seconds));
        let transaction = service.rescind.begin_with(options).await.unwrap();
        if transaction.scope(service.add(1, 5)).await.is_ok() {
            assert_eq!(service.final_balances().await, UNTOUCHED);
            assert_eq!(transaction.scope(service.add(2, 5)).await.unwrap_err().kind(), ErrorKind::RolledBack);
            assert_eq!(transaction.commit().await.unwrap_err().kind(), ErrorKind::RolledBack);
            return assert_eq!(service.final_balances().await, UNTOUCHED);
        }
    }
    panic!("no write beat its deadline");
}

async fn a_write_that_lost_its_context_is_an_error<DB: Db>(engine: Engine) {
    let cluster = Cluster::start(1).await;
    let service = Service::<DB>::start(engine, client(&cluster)).await;
    let pool = service.pool.clone();
    let spawns = async { tokio::spawn(async move { execute(&pool, &add(1, 5)).await }).await.unwrap() };
    let error = service.rescind.transaction("spawns", spawns).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NoTransaction);
    assert!(error.to_string().contains("spawn"), "{error}");

    let mut local = service.pool.begin().await.unwrap();
    assert_eq!(execute(&mut *local, &add(1, 5)).await.unwrap_err().kind(), ErrorKind::NoTransaction);
    drop(local);
    execute(&service.pool, "select * from account").await.unwrap();
    assert_eq!(service.balances().await, UNTOUCHED);

    execute(&service.pool.allow_lone_writes(), &add(1, 5)).await.unwrap();
    assert_eq!(service.db.undo_records().await, 0);
    assert_eq!(service.balances().await, "105, 100, 100");
}

async fn a_lock_timeout_names_the_blocker_and_the_table<DB: Db>(engine: Engine) {
    let cluster = Cluster::start(1).await;
    let service = Service::<DB>::start(engine, client(&cluster)).await;
    let holder = service.rescind.begin("holder").await.unwrap();
    holder.scope(service.add(1, 5)).await.unwrap();

    let hasty = Rescind::builder(cluster.addresses()).lock_wait(Duration::from_millis(200)).build().unwrap();
    let pool = hasty.wrap(service.db.pool::<DB>().await).allow_lone_writes();
    let sql = add(1, 1);
    for error in [hasty.transaction("waiter", execute(&pool, &sql)).await, execute(&pool, &sql).await] {
        let error = error.unwrap_err();
        assert_eq!((error.kind(), error.blocker()), (ErrorKind::LockTimeout, Some(holder.xid())), "{error}");
        assert!(
            error.is_retryable() && error.table().is_some_and(|table| table.ends_with("account")),
            "{error:?}"
        );
    }
    holder.commit().await.unwrap();
    assert_eq!(service.final_balances().await, "105, 100, 100");
}

async fn a_deadlock_costs_the_younger_a_retry<DB: Db>(engine: Engine) {
    let cluster = Cluster::start(1).await;
    let service = Service::<DB>::start(engine, client(&cluster)).await;
    let older = service.rescind.begin("older").await.unwrap();
    older.scope(service.add(1, -1)).await.unwrap();

    let (attempts, mut attempt) = tokio::sync::mpsc::unbounded_channel();
    let younger = service.rescind.retrying("younger", || async {
        service.add(2, -10).await?;
        attempts.send(()).unwrap();
        service.add(1, 10).await
    });
    let older = async {
        attempt.recv().await;
        older.scope(service.add(2, 1)).await?;
        older.commit().await
    };
    tokio::try_join!(younger, older).unwrap();
    assert_eq!(attempt.len(), 1, "the younger ran exactly once more");
    assert_eq!(service.final_balances().await, "109, 91, 100");
}

async fn an_open_local_transaction_turns_commit_into_rollback<DB: Db>(engine: Engine) {
    let cluster = Cluster::start(1).await;
    let service = Service::<DB>::start(engine, client(&cluster)).await;
    let transaction = service.rescind.begin("unfinished").await.unwrap();
    transaction.scope(service.add(1, -30)).await.unwrap();
    let mut local = service.pool.begin().await.unwrap();
    transaction.scope(execute(&mut *local, &add(2, 30))).await.unwrap();

    assert_eq!(transaction.commit().await.unwrap_err().kind(), ErrorKind::RolledBack);
    assert_eq!(Error::from(local.commit().await.unwrap_err()).kind(), ErrorKind::RolledBack);
    assert_eq!(service.final_balances().await, UNTOUCHED);
}

async fn a_stopped_rollback_holds_up_only_its_own_database<DB: Db>(engine: Engine) {
    let cluster = Cluster::start(1).await;
    let dirty = Service::<DB>::start(engine, client(&cluster)).await;
    let clean = Service::<DB>::start(engine, dirty.rescind.clone()).await;
    let transaction = dirty.rescind.begin("stops").await.unwrap();
    let xid = transaction.xid();
    for (service, id) in [(&dirty, 1), (&clean, 1), (&dirty, 2)] {
        transaction.scope(service.add(id, 5)).await.unwrap();
    }
    dirty.db.run("update account set balance = 7 where id = 1").await;

    let error = transaction.rollback().await.unwrap_err();
    assert!(error.kind() == ErrorKind::DirtyWrite && !error.is_retryable(), "{error:?}");
    assert_eq!([dirty.balances().await, clean.balances().await], ["7, 105, 100", UNTOUCHED]);
    assert_eq!(dirty.db.undo_records().await, 2);
    clean.rescind.transaction("free again", clean.add(1, 1)).await.unwrap();

    let hasty = Rescind::builder(cluster.addresses()).lock_wait(Duration::from_millis(200)).build().unwrap();
    let pool = hasty.wrap(dirty.db.pool::<DB>().await);
    let error = hasty.transaction("still locked", execute(&pool, &add(2, 1))).await.unwrap_err();
    assert_eq!(error.blocker(), Some(xid), "{error}");
}

async fn a_killed_initiator_is_rolled_back_by_another_service(engine: Engine) {
    let (cluster, db) = (Cluster::start(1).await, TestDb::new(engine, &ACCOUNTS).await);
    let mut initiator = Shell::start(&cluster.addresses(), &db.url, &[]).await;
    let _survivor = Shell::start(&cluster.addresses(), &db.url, &[]).await;
    initiator.begin().await;
    initiator.sql("delete from account").await;
    drop(initiator);
    eventually("the rows are back", async || db.number("select count(*) from account").await == 3).await;
    db.drained().await;
}

async fn a_rollback_waits_for_a_killed_participant_to_return(engine: Engine) {
    let (cluster, db) = (Cluster::start(1).await, TestDb::new(engine, &ACCOUNTS).await);
    let start = db.dump().await;
    let transaction = client(&cluster).begin("calls out").await.unwrap();
    let mut participant = Shell::start(&cluster.addresses(), &db.url, &[]).await;
    participant.ask(json!({"op": "join", "context": transaction.context()})).await.unwrap();
    participant.sql(&add(1, 5)).await;
    drop(participant);

    let mut rollback = tokio::spawn(transaction.rollback());
    assert!(
        tokio::time::timeout(Duration::from_millis(300), &mut rollback).await.is_err(),
        "nobody can have undone it"
    );
    let _returned = Shell::start(&cluster.addresses(), &db.url, &[]).await;
    rollback.await.unwrap().unwrap();
    db.dump().await.assert_same(&start);
}
