//! Drops a future at each of its awaits in turn. Nothing may be half done, lost, locked or hung afterwards.

use std::{future::poll_fn, pin::pin, task::Poll};

use rescind::{Error, Pool};
use rescind_tests::{Cluster, Engine, PATIENCE, on_every_engine};

use crate::service::{Db, Service, add, client, execute};

on_every_engine!(
    of_a_whole_transaction<DB>,
    of_a_pools_first_use<DB>,
    of_a_statement_whose_transaction_goes_on<DB>,
    within_a_local_transaction_that_goes_on<DB>,
    of_a_lone_local_transaction<DB>,
);

/// Each await is two moments: as it begins to wait, and when it has been woken.
async fn cancel_at<F: Future>(mut moment: u32, future: F) -> Option<F::Output> {
    let mut future = pin!(future);
    let mut has_come = || moment.checked_sub(1).map(|left| moment = left).is_none();
    poll_fn(|context| {
        if has_come() {
            return Poll::Ready(None);
        }
        match future.as_mut().poll(context) {
            Poll::Pending if has_come() => Poll::Ready(None),
            polled => polled.map(Some),
        }
    })
    .await
}

struct Sweep<DB: Db> {
    service: Service<DB>,
    _cluster: Cluster,
}

impl<DB: Db> Sweep<DB> {
    /// With one connection, the next user gets whatever a cancelled one left behind.
    async fn start(engine: Engine) -> Self {
        let cluster = Cluster::start(1).await;
        let mut service = Service::<DB>::start(engine, client(&cluster)).await;
        service.pool = Self::new_pool(&service).await;
        service.rescind.transaction("warm up", transfer(&service.pool)).await.unwrap();
        Self { service, _cluster: cluster }
    }

    async fn new_pool(service: &Service<DB>) -> Pool<DB> {
        service
            .rescind
            .wrap(sqlx::pool::PoolOptions::new().max_connections(1).connect(&service.db.url).await.unwrap())
    }

    /// Tries later and later moments, until the attempt says that it finished. Attempts only ever move
    /// one unit from account 1 to account 2.
    async fn run(&self, attempt: impl AsyncFn(u32) -> bool) {
        let Service { rescind, pool, db } = &self.service;
        for moment in 0..2000 {
            let round = async {
                let finished = attempt(moment).await;
                // This waits for any locks that are left, and so for the cancelled work's outcome.
                rescind.retrying("afterwards", || transfer(pool)).await.unwrap();
                assert_eq!(db.number("select sum(balance) from account").await, 300, "at moment {moment}");
                finished
            };
            if tokio::time::timeout(PATIENCE, round)
                .await
                .unwrap_or_else(|_| panic!("hung at moment {moment}"))
            {
                assert!(moment > 2, "there was nothing to cancel");
                return db.drained().await;
            }
        }
        panic!("the attempt never finished");
    }
}

/// A statement of its own, then a local transaction with a savepoint.
async fn transfer<DB: Db>(pool: &Pool<DB>) -> Result<(), Error> {
    execute(pool, &add(1, -1)).await?;
    let mut local = pool.begin().await?;
    execute(&mut *local, &add(2, 3)).await?;
    let mut savepoint = local.begin().await?;
    execute(&mut *savepoint, &add(2, -2)).await?;
    savepoint.commit().await?;
    Ok(local.commit().await?)
}

const MOVE_ONE: &str = "update account set balance = balance + 2 * id - 3 where id < 3";

async fn of_a_whole_transaction<DB: Db>(engine: Engine) {
    let sweep = Sweep::<DB>::start(engine).await;
    let Service { rescind, pool, .. } = &sweep.service;
    let attempt = async |moment| cancel_at(moment, rescind.transaction("cancelled", transfer(pool))).await;
    sweep.run(async |moment| attempt(moment).await.map(Result::unwrap).is_some()).await;
}

/// Reading the catalogue and preparing statements are cancelled too.
async fn of_a_pools_first_use<DB: Db>(engine: Engine) {
    let sweep = Sweep::<DB>::start(engine).await;
    let rescind = &sweep.service.rescind;
    let attempt = async |moment| {
        let pool = Sweep::new_pool(&sweep.service).await;
        let outcome = cancel_at(moment, rescind.transaction("cancelled", execute(&pool, MOVE_ONE))).await;
        rescind.retrying("same pool", || transfer(&pool)).await.unwrap();
        pool.close().await;
        outcome.map(Result::unwrap).is_some()
    };
    sweep.run(attempt).await;
}

async fn of_a_statement_whose_transaction_goes_on<DB: Db>(engine: Engine) {
    let sweep = Sweep::<DB>::start(engine).await;
    let service = &sweep.service;
    let attempt = async |moment| {
        let before = service.balances().await;
        let transaction = service.rescind.begin("goes on").await.unwrap();
        let outcome = cancel_at(moment, transaction.scope(service.add(3, 50))).await;
        transaction.rollback().await.unwrap();
        assert_eq!(service.balances().await, before, "at moment {moment}");
        outcome.map(Result::unwrap).is_some()
    };
    sweep.run(attempt).await;
}

/// In plain sqlx, a dropped nested `begin` rolls back the outer work while `commit` says Ok.
async fn within_a_local_transaction_that_goes_on<DB: Db>(engine: Engine) {
    let sweep = Sweep::<DB>::start(engine).await;
    let service = &sweep.service;
    let attempt = async |moment| {
        let before = service.balances().await;
        let transaction = service.rescind.begin("goes on").await.unwrap();
        let mut local = service.pool.begin().await.unwrap();
        transaction.scope(execute(&mut *local, &add(3, 50))).await.unwrap();
        let nested = async {
            let mut savepoint = local.begin().await?;
            execute(&mut *savepoint, MOVE_ONE).await?;
            Ok::<_, Error>(savepoint.commit().await?)
        };
        let finished = cancel_at(moment, transaction.scope(nested)).await.map(Result::unwrap).is_some();

        let committed = local.commit().await.is_ok();
        assert!(committed || !finished);
        let wanted = if committed { 150 } else { 100 };
        assert_eq!(
            service.db.number("select balance from account where id = 3").await,
            wanted,
            "at moment {moment}"
        );
        transaction.rollback().await.unwrap();
        assert_eq!(service.balances().await, before, "at moment {moment}");
        finished
    };
    sweep.run(attempt).await;
}

async fn of_a_lone_local_transaction<DB: Db>(engine: Engine) {
    let sweep = Sweep::<DB>::start(engine).await;
    let pool = sweep.service.pool.allow_lone_writes();
    let work = async || {
        let mut local = pool.begin().await?;
        execute(&mut *local, &add(1, -1)).await?;
        execute(&mut *local, &add(2, 1)).await?;
        Ok::<_, Error>(local.commit().await?)
    };
    sweep.run(async |moment| cancel_at(moment, work()).await.map(Result::unwrap).is_some()).await;
}
