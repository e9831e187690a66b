//! Who gets a step's phase two, and what a bad handler can hold up.

use futures_util::future::join_all;
use sqlx::Sqlite;

use super::*;

#[tokio::test]
async fn phase_two_waits_for_a_service_that_has_the_handler() {
    let till = Till::<Sqlite>::open(Engine::Sqlite, LONG).await;
    let (rescind, pool) = till.neighbour().await;
    let (first, second) = (Provider::default(), Provider::default());
    let ship = first.on(&pool, "ship");
    let (kept, undone) = (tried(&rescind, &[(&ship, "a")]).await, tried(&rescind, &[(&ship, "b")]).await);
    undone.scope(till.service.add(1, -30)).await.unwrap();
    drop(ship);
    let xid = undone.xid();
    drop(undone);
    kept.commit().await.unwrap();

    // Two services are on the database, one of them with another handler. Only the SQL is undone.
    eventually("the row is restored", async || till.service.balances().await == "100, 100, 100").await;
    tried(&rescind, &[(&till.pay, "c")]).await.rollback().await.unwrap();
    assert_eq!(till.service.db.undo_records().await, 2);
    assert_eq!(rescind.outcome(xid).await.unwrap(), Outcome::RollingBack);

    let _ship = second.on(&till.service.pool, "ship");
    assert_eq!(till.settled().await, "try c, cancel c held-c");
    assert_eq!(first.done(), "try a, try b");
    assert_eq!(second.begun("confirm a held-a"), first.begun("try a"));
    assert_eq!(second.begun("cancel b held-b"), first.begun("try b"));
}

#[tokio::test]
async fn a_bad_handler_is_called_until_it_succeeds_and_holds_up_no_other_work() {
    for fault in [Fault::Fails, Fault::Hangs, Fault::Panics] {
        let till = Till::<Sqlite>::open(Engine::Sqlite, SHORT).await;
        let (rescind, provider) = (&till.service.rescind, &till.provider);
        provider.break_at("confirm bad", fault);
        provider.break_at("cancel bad", fault);
        // SQL on both sides of the step, in the database that has its record.
        let mut xids = Vec::new();
        for (account, commits) in [(1, true), (2, false)] {
            let transaction = till.begin().await;
            transaction.scope(till.service.add(account, -1)).await.unwrap();
            transaction.scope(till.pay.run("bad".into())).await.unwrap();
            transaction.scope(till.service.add(account, -1)).await.unwrap();
            xids.push(transaction.xid());
            if commits {
                transaction.commit().await.unwrap();
            }
        }
        provider.sees("confirm bad", 3).await;
        provider.sees("cancel bad", 3).await;

        for account in [1, 2] {
            let transaction = tried(rescind, &[(&till.pay, "good")]).await;
            transaction.scope(till.service.add(account, 10)).await.unwrap();
            transaction.commit().await.unwrap();
        }
        eventually("only the bad records are left", async || till.service.db.undo_records().await == 2).await;
        assert_eq!(till.service.balances().await, "108, 110, 100");
        assert_eq!(provider.begun("confirm good").len(), 2);
        assert_eq!(rescind.outcome(xids[0]).await.unwrap(), Outcome::Committed);
        assert_eq!(rescind.outcome(xids[1]).await.unwrap(), Outcome::RollingBack);

        provider.mend();
        let done = till.settled().await;
        assert_eq!([done.matches("confirm bad").count(), done.matches("cancel bad").count()], [1, 1]);
        assert!(provider.begun("confirm bad").iter().all(|id| *id == provider.begun("try bad")[0]));
        rolls_back(rescind, xids[1]).await;
    }
}

#[tokio::test]
async fn calls_that_are_being_retried_leave_room_for_new_ones() {
    // As many as a handler is given at once.
    const STUCK: usize = 128;
    let till = Till::<Sqlite>::open(Engine::Sqlite, LONG).await;
    let (rescind, provider) = (&till.service.rescind, &till.provider);
    provider.break_at("confirm bad", Fault::Fails);
    for _ in 0..STUCK / 8 {
        join_all([(); 8].map(async |()| tried(rescind, &[(&till.pay, "bad")]).await.commit().await.unwrap()))
            .await;
    }
    let distinct = |ids: &[StepId]| ids.iter().collect::<std::collections::HashSet<_>>().len();
    eventually("each has failed", async || distinct(&provider.begun("confirm bad")) == STUCK).await;
    provider.break_at("confirm bad", Fault::Hangs);
    let before = provider.begun("confirm bad").len();
    eventually("each hangs", async || distinct(&provider.begun("confirm bad")[before..]) == STUCK).await;

    let hanging = provider.begun("confirm bad").len();
    tried(rescind, &[(&till.pay, "good")]).await.commit().await.unwrap();
    provider.sees("confirm good", 1).await;
    assert_eq!(provider.begun("confirm bad").len(), hanging, "it did not wait for any to time out");
    provider.mend();
    assert_eq!(till.settled().await.matches("confirm").count(), STUCK + 1);
}

#[tokio::test]
async fn a_shutdown_finishes_every_step_that_is_decided() {
    let till = Till::<Sqlite>::open(Engine::Sqlite, LONG).await;
    let rescind = Rescind::builder(till.cluster.addresses()).shutdown_wait(PATIENCE).build().unwrap();
    let pool = rescind.wrap(till.service.db.pool::<Sqlite>().await);
    let (ship, mail) = (till.provider.on(&pool, "ship"), till.provider.on(&pool, "mail"));
    tried(&rescind, &[(&ship, "a"), (&ship, "b"), (&mail, "c")]).await.commit().await.unwrap();
    rescind.shutdown().await;
    assert_eq!(till.provider.begun("confirm").len(), 3);
    assert_eq!(till.service.db.undo_records().await, 0);
}
