//! How a transaction ends, nests, spawns and retries.

use std::{
    sync::atomic::{AtomicU32, Ordering},
    time::Duration,
};

use anyhow::bail;
use rescind::{
    Call, Nesting, Outcome, TransactionOptions,
    failpoint::{self, Point},
};
use tokio::sync::{Barrier, oneshot};

use super::*;

#[tokio::test]
async fn ok_commits_and_err_returns_with_the_rows_restored() {
    let (_coordinator, bank) = Bank::embedded().await;
    let paid =
        bank.rescind.transaction("pay", async { bank.add(1, 5).await.map(|()| rescind::current_xid()) });
    let xid = paid.await.unwrap().unwrap();
    assert_eq!(bank.rescind.outcome(xid).await.unwrap(), Outcome::Committed);

    let failed: Result<()> = bank
        .rescind
        .transaction("pay", async {
            bank.add(1, 5).await?;
            bail!("my own error")
        })
        .await;
    assert_eq!(failed.unwrap_err().to_string(), "my own error");
    assert_eq!(bank.balances().await, "105, 100");
    bank.db.drained().await;
}

#[tokio::test]
async fn a_write_cut_short_after_registering_dooms_the_transaction() {
    let (_coordinator, bank) = Bank::embedded().await;
    let transaction = bank.rescind.begin("pay").await.unwrap();
    transaction.scope(bank.add(1, 5)).await.unwrap();
    let (mine, (reached, mut registered)) = (transaction.xid(), tokio::sync::mpsc::unbounded_channel());
    let _armed = failpoint::on(Point::BranchRegistered, move |xid| {
        let stalls = xid == mine && reached.send(()).is_ok();
        async move {
            if stalls {
                std::future::pending().await
            }
        }
    });
    tokio::select! {
        _ = transaction.scope(bank.add(2, 5)) => panic!("the write was not stalled"),
        _ = registered.recv() => {}
    }
    assert_eq!(transaction.commit().await.unwrap_err().kind(), ErrorKind::RolledBack);
    bank.settles_at(UNTOUCHED).await;
}

#[tokio::test]
async fn a_nested_transaction_joins_and_dooms_the_outer_only_if_it_wrote() {
    let (_coordinator, bank) = Bank::embedded().await;
    let outer = async |inner_writes: bool| {
        let work = async {
            let xid = rescind::current_xid();
            bank.add(1, 5).await?;
            let inner = bank.rescind.transaction::<(), anyhow::Error>("inner", async {
                assert_eq!(rescind::current_xid(), xid);
                if inner_writes {
                    bank.add(2, 5).await?;
                }
                bail!("the outer one ignores this")
            });
            inner.await.unwrap_err();
            Ok(())
        };
        bank.rescind.transaction("outer", work).await
    };
    assert_eq!(kind_of(outer(true).await), ErrorKind::RolledBack);
    assert_eq!(bank.balances().await, UNTOUCHED);
    outer(false).await.unwrap();
    assert_eq!(bank.balances().await, "105, 100");
}

#[tokio::test]
async fn new_and_outside_survive_the_outer_rollback_and_require_needs_one() {
    let (_coordinator, bank) = Bank::embedded().await;
    let nested = |nesting| TransactionOptions::new("inner").nesting(nesting);
    let alone = bank.rescind.transaction(nested(Nesting::Require), bank.add(1, 5));
    assert_eq!(kind_of(alone.await), ErrorKind::NoTransaction);

    let outer = bank.rescind.begin("outer").await.unwrap();
    let work = async {
        bank.rescind.transaction(nested(Nesting::Require), bank.add(1, 5)).await.unwrap();
        bank.rescind.transaction(nested(Nesting::New), bank.add(2, 5)).await.unwrap();
        assert_eq!(kind_of(rescind::outside(bank.add(2, 1)).await), ErrorKind::NoTransaction);
        rescind::outside(add(&bank.pool.allow_lone_writes(), 2, 1)).await.unwrap();
    };
    outer.scope(work).await;
    outer.rollback().await.unwrap();
    assert_eq!(bank.balances().await, "100, 106");
}

#[tokio::test]
async fn a_new_transaction_that_wants_its_outer_s_row_is_a_deadlock() {
    let (_coordinator, bank) = Bank::embedded().await;
    let outer = bank.rescind.begin("outer").await.unwrap();
    outer.scope(bank.add(1, 5)).await.unwrap();
    let inner =
        bank.rescind.transaction(TransactionOptions::new("inner").nesting(Nesting::New), bank.add(1, 5));
    assert_eq!(kind_of(outer.scope(inner).await), ErrorKind::Deadlock);
    outer.commit().await.unwrap();
    assert_eq!(bank.balances().await, "105, 100");
}

#[tokio::test]
async fn a_spawned_task_is_in_the_transaction_only_if_it_is_carried() {
    let (_coordinator, bank) = Bank::embedded().await;
    let write = || {
        let pool = bank.pool.clone();
        async move { add(&pool, 1, 5).await }
    };
    let transaction = bank.rescind.begin("pay").await.unwrap();
    let lost = transaction.scope(async { tokio::spawn(write()).await.unwrap() }).await;
    assert_eq!(kind_of(lost), ErrorKind::NoTransaction);
    transaction.scope(async { rescind::spawn(write()).await.unwrap() }).await.unwrap();
    assert_eq!(bank.balances().await, "105, 100");
    transaction.rollback().await.unwrap();
    assert_eq!(bank.balances().await, UNTOUCHED);
}

#[tokio::test]
async fn a_spawned_task_that_is_left_behind_or_panics_stops_the_commit() {
    let (_coordinator, bank) = Bank::embedded().await;
    let (pool, (go, gone), mut task) = (bank.pool.clone(), oneshot::channel(), None);
    let left_behind = bank.rescind.transaction("pay", async {
        task = Some(rescind::spawn(async move {
            gone.await?;
            add(&pool, 2, 5).await
        }));
        bank.add(1, 5).await
    });
    assert_eq!(kind_of(left_behind.await), ErrorKind::RolledBack);
    go.send(()).unwrap();
    assert_eq!(kind_of(task.unwrap().await.unwrap()), ErrorKind::RolledBack);

    let pool = bank.pool.clone();
    let ignores_a_panic = bank.rescind.transaction("pay", async {
        let task = rescind::spawn(async move {
            add(&pool, 2, 5).await.unwrap();
            panic!("on purpose");
        });
        assert!(task.await.is_err());
        Ok(())
    });
    assert_eq!(kind_of(ignores_a_panic.await), ErrorKind::RolledBack);
    assert_eq!(bank.balances().await, UNTOUCHED);
}

#[tokio::test]
async fn retrying_reruns_a_deadlock_s_victim_and_not_a_caller_s_own_error() {
    let (_coordinator, bank) = Bank::embedded().await;
    let (runs, both_hold_one) = (AtomicU32::new(0), Barrier::new(2));
    let transfer = |from, to, amount: i64| {
        let (bank, runs, both_hold_one) = (&bank, &runs, &both_hold_one);
        bank.rescind.retrying("transfer", move || async move {
            bank.add(from, -amount).await?;
            if runs.fetch_add(1, Ordering::Relaxed) < 2 {
                both_hold_one.wait().await;
            }
            bank.add(to, amount).await
        })
    };
    tokio::try_join!(transfer(1, 2, 10), transfer(2, 1, 3)).unwrap();
    assert_eq!((runs.swap(0, Ordering::Relaxed), bank.balances().await.as_str()), (3, "93, 107"));

    let declined = bank.rescind.retrying::<(), anyhow::Error, _>("pay", || async {
        runs.fetch_add(1, Ordering::Relaxed);
        bail!("declined")
    });
    declined.await.unwrap_err();
    assert_eq!(runs.into_inner(), 1);
}

#[tokio::test]
async fn retrying_reruns_for_a_participant_s_lock_timeout_until_its_attempts_are_spent() {
    let (coordinator, bank) = Bank::embedded().await;
    let hasty = patient(coordinator.address()).lock_wait(Duration::from_millis(20));
    let remote = Bank::with(hasty.build().unwrap()).await;
    let holder = remote.rescind.begin("holder").await.unwrap();
    holder.scope(remote.add(1, 5)).await.unwrap();

    let runs = AtomicU32::new(0);
    let pay = bank.rescind.retrying(TransactionOptions::new("pay").attempts(3), || async {
        runs.fetch_add(1, Ordering::Relaxed);
        let call = Call::start()?.unwrap();
        let (result, reply) = remote.rescind.join(call.context())?.handle(remote.add(1, 5)).await;
        call.finish(&reply);
        let error = error_of(result);
        assert_eq!((error.kind(), error.blocker()), (ErrorKind::LockTimeout, Some(holder.xid())));
        Err::<(), _>(anyhow::anyhow!("all that the caller saw was a 500"))
    });
    pay.await.unwrap_err();
    assert_eq!(runs.into_inner(), 3);
}

#[tokio::test]
async fn a_participant_can_doom_but_not_after_the_commit() {
    let (_coordinator, bank) = Bank::embedded().await;
    let transaction = bank.rescind.begin("pay").await.unwrap();
    transaction.scope(bank.add(1, 5)).await.unwrap();
    bank.rescind.join(transaction.context()).unwrap().doom("fraud").await.unwrap();
    assert!(transaction.commit().await.unwrap_err().to_string().ends_with("fraud"));

    let transaction = bank.rescind.begin("pay").await.unwrap();
    let late = bank.rescind.join(transaction.context()).unwrap();
    transaction.scope(bank.add(2, 5)).await.unwrap();
    transaction.commit().await.unwrap();
    assert_eq!(kind_of(late.scope(bank.add(1, 5)).await), ErrorKind::TooLate);
    assert_eq!(late.doom("fraud").await.unwrap_err().kind(), ErrorKind::TooLate);
    bank.settles_at("100, 105").await;
}

#[tokio::test]
async fn bad_settings_are_refused_before_any_connection() {
    let builders = [
        (Rescind::builder(" , "), "no coordinator address"),
        (Rescind::builder("localhost"), "not HOST:PORT"),
        (Rescind::builder("http://localhost:7450"), "not HOST:PORT"),
        (Rescind::builder("me:hunter2@localhost:7450"), "holds no credentials"),
        (Rescind::builder("localhost:7450").token("two\nhunter2"), "one line"),
        (Rescind::builder("localhost:7450").token_file("no-such-file"), "no-such-file"),
        (Rescind::builder("localhost:7450").tls_ca("Cargo.toml"), "not a PEM file"),
    ];
    for (builder, cause) in builders {
        let error = builder.build().unwrap_err();
        assert!(error.kind() == ErrorKind::Config && error.to_string().contains(cause), "{error}");
        assert!(!error.to_string().contains("hunter2"));
    }
    let rescind = Rescind::new(rescind_tests::free_address()).unwrap();
    for options in ["x".repeat(129).into(), TransactionOptions::new("long").timeout(Duration::MAX)] {
        assert_eq!(rescind.begin_with(options).await.unwrap_err().kind(), ErrorKind::Config);
    }
}
