//! Waiting messages cost the others nothing: each database counts the work of sending and relaying beside them.

use std::sync::{
    Arc,
    atomic::{AtomicI64, Ordering},
};

use rescind_tests::{Cluster, Engine, TestDb, eventually, on_engines};
use sqlx::{MySql, Postgres, Sqlite, pool::PoolOptions};

use super::{Seen, TOPIC, news};
use crate::service::{Db, client};

on_engines!([postgres newest_postgres] postgres_reads_few_rows);
on_engines!([mariadb mysql] mysql_reads_few_rows);

const WAITING: i64 = 50_000;

/// A relay meets an empty table, which then fills up with no statistics taken. Half of the rows are due on a topic
/// that has no relay, and half are delayed on the relay's own. Then three more messages go through.
async fn relay_beside_a_backlog<DB: Db>(db: &TestDb, options: PoolOptions<DB>) {
    let cluster = Cluster::start(1).await;
    let rescind = client(&cluster);
    let pool = rescind.wrap(options.connect(&db.url).await.unwrap());
    let seen = Seen::by(&pool);
    let deliver = async || {
        rescind.transaction("send", pool.send(news("one"))).await.unwrap();
        seen.expect(&["one"]).await;
        // This reads one row at most.
        let gone = async || {
            db.rows("select id from rescind_outbox where id < 'w' order by id limit 1").await.is_empty()
        };
        eventually("it is deleted", gone).await;
    };
    for _ in 0..7 {
        deliver().await;
    }
    let id = db.engine.pick(
        "'w' || (a.n * 250 + b.n)",
        "concat('w', a.n * 250 + b.n)",
        "'w' || (a.n * 250 + b.n)",
    );
    db.run(&format!(
        "insert into rescind_outbox with recursive s (n) as (select 0 union all select n + 1 from s where n < 249)
         select {id}, case when b.n < 125 then 'other' else '{TOPIC}' end, '', 0,
           case when b.n < 125 then 0 else 9000000000000 end, 0, 0, '*', '', '' from s a, s b where a.n < {WAITING} / 250"
    ))
    .await;
    for _ in 0..3 {
        deliver().await;
    }
    rescind.shutdown().await;
    pool.close().await;
}

async fn postgres_reads_few_rows(engine: Engine) {
    let db = TestDb::empty(engine).await;
    db.run("set enable_seqscan = off; set enable_bitmapscan = off").await;
    relay_beside_a_backlog(&db, PoolOptions::<Postgres>::new()).await;
    // A session reports its counts as it ends.
    let others = "select count(*) from pg_stat_activity where datname = current_database() and pid <> pg_backend_pid()";
    eventually("the sessions end", async || db.number(others).await == 0).await;
    let counted = async |what| {
        db.number(&format!("select {what} from pg_stat_user_tables where relname = 'rescind_outbox'")).await
    };
    eventually("the deletes are counted", async || counted("n_tup_del").await == 10).await;
    let read = counted("seq_tup_read + idx_tup_fetch").await;
    assert!((1..WAITING / 4).contains(&read), "{read} rows were read");
}

async fn mysql_reads_few_rows(engine: Engine) {
    let (db, most) = (TestDb::empty(engine).await, Arc::new(AtomicI64::new(0)));
    let noted = most.clone();
    let options = PoolOptions::<MySql>::new().after_release(move |connection, _| {
        let noted = noted.clone();
        Box::pin(async move {
            let status = sqlx::query_as(
                "show session status where variable_name in ('Handler_read_next', 'Handler_read_rnd_next')",
            );
            for (_, read) in status.fetch_all(connection).await? as Vec<(String, String)> {
                noted.fetch_max(read.parse().unwrap(), Ordering::SeqCst);
            }
            Ok(true)
        })
    });
    relay_beside_a_backlog(&db, options).await;
    let read = most.load(Ordering::SeqCst);
    assert!((1..WAITING / 2).contains(&read), "a session read {read} rows");
}

#[tokio::test]
async fn sqlite_takes_few_steps() {
    let (db, thousands) = (TestDb::empty(Engine::Sqlite).await, Arc::new(AtomicI64::new(0)));
    let counted = thousands.clone();
    let options = PoolOptions::<Sqlite>::new().after_connect(move |connection, _| {
        let counted = counted.clone();
        Box::pin(async move {
            let count = move || counted.fetch_add(1, Ordering::SeqCst) >= 0;
            connection.lock_handle().await?.set_progress_handler(1000, count);
            Ok(())
        })
    });
    relay_beside_a_backlog(&db, options).await;
    // A scan takes at least four steps for a row, and each of the three messages would cause one.
    let steps = thousands.load(Ordering::SeqCst) * 1000;
    assert!((1..WAITING * 6).contains(&steps), "{steps} steps");
}
