//! Steps on a server that has settings of its own, or that was a standby when the service started.

use futures_util::future::try_join_all;
use rescind_tests::on_engines;

use super::*;
use crate::service::{add, execute};

on_engines!([postgres] a_serializable_default_fails_no_step<DB>, a_promoted_standby_gets_its_phase_two<DB>);

async fn a_serializable_default_fails_no_step<DB: Db>(engine: Engine) {
    let till = Till::<DB>::open(engine, LONG).await;
    // A table that is known to be small is scanned, so any two statements on it conflict.
    till.service.db.run("vacuum analyze undo_log").await;
    till.service.db.set_default("default_transaction_isolation = serializable").await;
    let run = |n: u32| till.service.rescind.transaction("checkout", till.pay.run(n.to_string()));
    try_join_all((0..60).map(run)).await.unwrap();
    till.service.db.drained().await;
    assert_eq!((till.provider.begun("confirm").len(), till.provider.begun("cancel").len()), (60, 0));
}

async fn a_promoted_standby_gets_its_phase_two<DB: Db>(engine: Engine) {
    let cluster = Cluster::start(1).await;
    let Service { rescind, db, .. } = Service::<DB>::start(engine, client(&cluster)).await;
    rescind.shutdown().await;
    let provider = Provider::default();
    for has_step in [true, false] {
        db.set_default("default_transaction_read_only = on").await;
        let rescind = client(&cluster);
        let pool = rescind.wrap(db.pool::<DB>().await);
        let pay = has_step.then(|| provider.on(&pool, "pay"));
        // It attaches in the background, and later goes for a second by what it has read of the server.
        tokio::time::sleep(Duration::from_secs(1)).await;
        db.set_default("default_transaction_read_only = off").await;
        tokio::time::sleep(Duration::from_secs(1)).await;

        let transaction = begin(&rescind).await;
        match &pay {
            Some(pay) => drop(transaction.scope(pay.run("a".into())).await.unwrap()),
            None => drop(transaction.scope(execute(&pool, &add(1, 1))).await.unwrap()),
        }
        let xid = transaction.xid();
        drop(transaction);
        rolls_back(&rescind, xid).await;
        rescind.shutdown().await;
    }
    assert_eq!(provider.done(), "try a, cancel a held-a");
}
