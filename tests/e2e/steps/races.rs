//! A try against its own cancel, and phase two against itself.

use rescind::failpoint::{self, Armed, Point};
use rescind_tests::on_every_engine;
use sqlx::Sqlite;
use tokio::sync::watch;

use super::*;

on_every_engine!(
    a_cancel_waits_for_a_try_in_flight<DB>,
    a_try_that_outlasts_that_wait_is_cancelled_again<DB>,
    a_cancel_waits_for_a_record_in_flight<DB>,
);

/// Holds one transaction at a point until it is dropped.
struct Gate {
    reached: watch::Sender<bool>,
    _armed: Armed,
    _shut: watch::Sender<()>,
}

impl Gate {
    fn at(point: Point, own: Xid) -> Self {
        let (reached, (shut, opened)) = (watch::Sender::new(false), watch::channel(()));
        let tell = reached.clone();
        let hook = move |xid| {
            let (tell, mut opened) = (tell.clone(), opened.clone());
            async move {
                if xid == own {
                    tell.send_replace(true);
                    let _ = opened.changed().await;
                }
            }
        };
        Self { reached, _armed: failpoint::on(point, hook), _shut: shut }
    }

    async fn reached(&self) {
        eventually("the point is reached", async || *self.reached.borrow()).await;
    }
}

impl<DB: Db> Till<DB> {
    fn pay_aside(&self, transaction: &rescind::GlobalTransaction) -> tokio::task::JoinHandle<Result<String>> {
        let pay = self.pay.clone();
        tokio::spawn(transaction.scope(async move { pay.run("a".into()).await }))
    }

    /// Returns once the coordinator has handed out the step's phase two, and got an answer.
    async fn roll_back_in_vain(&self, transaction: rescind::GlobalTransaction) {
        let answered = Gate::at(Point::UndoFinished, transaction.xid());
        drop(transaction);
        answered.reached().await;
    }
}

async fn a_cancel_waits_for_a_try_in_flight<DB: Db>(engine: Engine) {
    let till = Till::<DB>::open(engine, LONG).await;
    till.provider.break_at("try", Fault::Hangs);
    let transaction = till.begin().await;
    let paying = till.pay_aside(&transaction);
    till.provider.sees("try", 1).await;
    till.roll_back_in_vain(transaction).await;
    assert_eq!(till.provider.begun("cancel"), []);
    till.provider.mend();
    paying.await.unwrap().unwrap();
    assert_eq!(till.settled().await, "try a, cancel a held-a");
}

async fn a_try_that_outlasts_that_wait_is_cancelled_again<DB: Db>(engine: Engine) {
    let till = Till::<DB>::open(engine, SHORT).await;
    let transaction = till.begin().await;
    let (xid, frozen) = (transaction.xid(), Gate::at(Point::StepTried, transaction.xid()));
    let paying = till.pay_aside(&transaction);
    frozen.reached().await;
    drop(transaction);
    rolls_back(&till.service.rescind, xid).await;
    assert_eq!(till.settled().await, "try a, cancel a -");

    drop(frozen);
    assert!(error_of(paying.await.unwrap()).to_string().contains("overtaken by its cancel"));
    till.provider.sees("cancel", 2).await;
    assert_eq!(till.settled().await, "try a, cancel a -, cancel a held-a");
    assert_eq!(till.provider.begun("cancel"), till.provider.begun("try").repeat(2));
}

async fn a_cancel_waits_for_a_record_in_flight<DB: Db>(engine: Engine) {
    let till = Till::<DB>::open(engine, LONG).await;
    let transaction = till.begin().await;
    let uncommitted = Gate::at(Point::BranchRegistered, transaction.xid());
    let received = Gate::at(Point::UndoReceived, transaction.xid());
    let paying = till.pay_aside(&transaction);
    uncommitted.reached().await;
    drop(transaction);
    received.reached().await;
    drop(received);
    // Time for the cancel to find no record, and wrongly call it a day.
    tokio::time::sleep(SHORT).await;
    drop(uncommitted);
    paying.await.unwrap().unwrap();
    assert_eq!(till.settled().await, "try a, cancel a held-a");
}

#[tokio::test]
async fn a_try_whose_cancel_came_first_never_begins() {
    let till = Till::<Sqlite>::open(Engine::Sqlite, SHORT).await;
    let transaction = till.begin().await;
    let frozen = Gate::at(Point::StepRecorded, transaction.xid());
    let paying = till.pay_aside(&transaction);
    frozen.reached().await;
    transaction.rollback().await.unwrap();
    drop(frozen);
    assert_eq!(error_of(paying.await.unwrap()).kind(), ErrorKind::RolledBack);
    assert_eq!(till.settled().await, "cancel a -");
}

#[tokio::test]
async fn a_dropped_call_dooms_the_transaction_and_its_try_ends_before_its_cancel() {
    let till = Till::<Sqlite>::open(Engine::Sqlite, LONG).await;
    till.provider.break_at("try", Fault::Hangs);
    let transaction = till.begin().await;
    tokio::select! {
        ended = transaction.scope(till.pay.run("a".into())) => panic!("{ended:?}"),
        () = till.provider.sees("try", 1) => till.provider.mend(),
    }
    assert_eq!(transaction.commit().await.unwrap_err().kind(), ErrorKind::RolledBack);
    assert_eq!(till.settled().await, "try a, cancel a held-a");
}

#[tokio::test]
async fn a_repeated_job_repeats_the_call_with_its_id_only_while_the_record_is_there() {
    for (point, calls) in [(Point::StepHandled, 2), (Point::UndoFinished, 1)] {
        let mut till = Till::<Sqlite>::open(Engine::Sqlite, LONG).await;
        let transaction = tried(&till.service.rescind, &[(&till.pay, "a")]).await;
        let (xid, halted) = (transaction.xid(), Gate::at(point, transaction.xid()));
        transaction.commit().await.unwrap();
        halted.reached().await;
        halted.reached.send_replace(false);
        till.cluster.restart(0).await;
        halted.reached().await;
        drop(halted);
        till.settled().await;
        assert_eq!(till.provider.begun("confirm"), till.provider.begun("try").repeat(calls));
        assert_eq!(till.service.rescind.outcome(xid).await.unwrap(), Outcome::Committed);
    }
}
