//! Concurrent one-row updates share local transactions, and no caller can tell.

use futures_util::{FutureExt, future::join_all};
use rescind::{GlobalTransaction, WrapOptions};
use rescind_tests::{Cluster, Engine, Statement, TestDb, on_engines, on_every_server};

use crate::service::{Db, Service, add, client, execute};

on_every_server!(
    members_commit_and_roll_back_apart<DB>,
    each_member_gets_its_own_answer<DB>,
    a_held_row_delays_only_its_own_update<DB>,
    a_dropped_member_never_commits_unseen<DB>,
    a_shared_counter_never_oversells<DB>,
    one_stopped_rollback_stops_no_other<DB>,
);
on_engines!([postgres]
    a_refused_commit_fails_only_the_member_that_caused_it<DB>,
    each_rollback_s_trigger_reads_only_its_own_session<DB>,
    rollbacks_that_wait_for_a_counter_never_hold_up_its_holder<DB>,
);

const ROWS: u32 = 40;

async fn start<DB: Db>(engine: Engine, options: WrapOptions) -> (Cluster, Service<DB>) {
    let rows: Vec<_> = (1..=ROWS).map(|id| format!("({id}, 100)")).collect();
    let setup = [
        "create table account (id integer primary key, balance integer not null check (balance >= 0))".into(),
        format!("insert into account values {}", rows.join(", ")),
    ];
    let (cluster, db) = (Cluster::start(1).await, TestDb::new(engine, &setup).await);
    let rescind = client(&cluster);
    let pool = rescind.wrap_with(db.pool::<DB>().await, options).allow_lone_writes();
    // Only a table that has been seen is grouped.
    execute(&pool, &add(1, 0)).await.unwrap();
    (cluster, Service { rescind, pool, db })
}

async fn begin_all<DB: Db>(service: &Service<DB>) -> Vec<GlobalTransaction> {
    join_all((0..ROWS).map(async |_| service.rescind.begin("member").await.unwrap())).await
}

async fn members_commit_and_roll_back_apart<DB: Db>(engine: Engine) {
    for (options, shares) in [(WrapOptions::new(), true), (WrapOptions::new().separate_commits(), false)] {
        let (_cluster, service) = start::<DB>(engine, options).await;
        let open = begin_all(&service).await;
        let updates = (1..).zip(&open).map(|(id, one)| one.scope(service.add(id, id as i32)));
        join_all(updates).await.into_iter().for_each(Result::unwrap);
        let inserts = service.db.number("select count(distinct written_at_us) from undo_log").await;
        assert_eq!(inserts < i64::from(ROWS) - 5, shares, "{inserts} inserts wrote the records");

        for (id, one) in (1..).zip(open) {
            if id % 2 == 0 { one.commit().await } else { one.rollback().await }.unwrap();
        }
        let expected: Vec<_> = (1..=ROWS).map(|id| (100 + id * (1 - id % 2)).to_string()).collect();
        assert_eq!(service.final_balances().await, expected.join(", "));
    }
}

async fn each_member_gets_its_own_answer<DB: Db>(engine: Engine) {
    let (_cluster, service) = start::<DB>(engine, WrapOptions::new()).await;
    // Some break the CHECK, some find no row, and some meet on one row, half of them outside any transaction.
    let run = async |id: u32| {
        let sql = match id % 5 {
            0 => add(id, -101),
            1 => add(1000 + id, 1),
            2 => add(2, 1),
            _ => add(id, 1),
        };
        let work = execute(&service.pool, &sql);
        let answer =
            if id.is_multiple_of(2) { work.await } else { service.rescind.transaction("member", work).await };
        answer.map_err(|error| error.kind())
    };
    for (id, answer) in (1..).zip(join_all((1..=ROWS).map(run)).await) {
        let expected = [Err(rescind::ErrorKind::Database), Ok(0), Ok(1), Ok(1), Ok(1)];
        assert_eq!(answer, expected[id % 5], "row {id}");
    }
    let balance = |id| if id == 2 { 100 + ROWS / 5 } else { 100 + u32::from(id % 5 > 2) }.to_string();
    assert_eq!(service.final_balances().await, (1..=ROWS).map(balance).collect::<Vec<_>>().join(", "));

    let setting =
        engine.pick("show lock_timeout", "select @@lock_wait_timeout, @@innodb_lock_wait_timeout", "");
    let usual = service.db.run(setting).await.rows;
    for mut connection in join_all((0..service.pool.size()).map(|_| service.pool.acquire())).await {
        let own = Statement::Text(setting).run(&mut **connection.as_mut().unwrap()).await.unwrap();
        assert_eq!(own.rows, usual, "a group left its time-outs on a connection");
    }
}

async fn a_held_row_delays_only_its_own_update<DB: Db>(engine: Engine) {
    let (_cluster, service) = start::<DB>(engine, WrapOptions::new()).await;
    service.db.run("begin; update account set balance = 0 where id = 20").await;
    let (done, mut finished) = tokio::sync::mpsc::unbounded_channel();
    let updates = join_all((1..=ROWS).map(async |id| {
        service.rescind.transaction("member", service.add(id, 1)).await.unwrap();
        done.send(id).unwrap();
    }));
    let holder = async {
        for _ in 1..ROWS {
            assert_ne!(finished.recv().await, Some(20));
        }
        service.db.run("commit").await;
    };
    tokio::join!(updates, holder);
    service.db.drained().await;
    assert_eq!(service.db.rows("select id, balance from account where balance <> 101").await, "20 1");
}

async fn a_dropped_member_never_commits_unseen<DB: Db>(engine: Engine) {
    let (_cluster, service) = start::<DB>(engine, WrapOptions::new()).await;
    let open = begin_all(&service).await;
    // Each odd one is dropped at its own moment, and its transaction then tries to commit all the same.
    let update = async |(id, one): (u32, &GlobalTransaction)| {
        let limit = std::time::Duration::from_millis(if id % 2 == 0 { 100_000 } else { id.into() });
        tokio::time::timeout(limit, one.scope(service.add(id, 1)))
            .map(|ended| ended.map(Result::unwrap))
            .await
    };
    let answers = join_all((1..).zip(&open).map(update)).await;
    let mut expected = Vec::new();
    for (answer, one) in answers.into_iter().zip(open) {
        let committed = one.commit().await;
        assert!(committed.is_ok() || answer.is_err(), "{committed:?}");
        expected.push(if answer.is_ok() { "101" } else { "100" });
    }
    assert_eq!(service.final_balances().await, expected.join(", "));
}

async fn a_shared_counter_never_oversells<DB: Db>(engine: Engine) {
    let (_cluster, service) = start::<DB>(engine, WrapOptions::new().counter("account.balance")).await;
    let buy = async |buyer: u32| {
        let one = service.rescind.begin("buyer").await.unwrap();
        let take = "update account set balance = balance - 4 where id = 1 and balance >= 4";
        let taken = one.scope(execute(&service.pool, take)).await.unwrap();
        let pays = !buyer.is_multiple_of(4);
        if pays { one.commit().await } else { one.rollback().await }.unwrap();
        taken * u64::from(pays)
    };
    let sold: u64 = join_all((0..ROWS).map(buy)).await.into_iter().sum();
    service.db.drained().await;
    assert_eq!((sold, service.db.number("select balance from account where id = 1").await), (25, 0));
}

async fn one_stopped_rollback_stops_no_other<DB: Db>(engine: Engine) {
    let (_cluster, service) = start::<DB>(engine, WrapOptions::new()).await;
    for outside_write in ["select 1", "update account set balance = 7 where id = 30"] {
        let open = begin_all(&service).await;
        for (id, one) in (1..).zip(&open) {
            one.scope(service.add(id, id as i32)).await.unwrap();
        }
        service.db.run(outside_write).await;
        let ended = join_all(open.into_iter().map(GlobalTransaction::rollback)).await;
        let stopped: Vec<_> =
            (1..).zip(ended).filter_map(|(id, end)| Some((id, end.err()?.kind()))).collect();
        let left = service.db.rows("select id, balance from account where balance <> 100").await;
        match outside_write {
            "select 1" => assert_eq!((stopped, &*left), (vec![], "")),
            _ => assert_eq!((stopped, &*left), (vec![(30, rescind::ErrorKind::DirtyWrite)], "30 7")),
        }
    }
    assert_eq!(service.db.undo_records().await, 1);
}

async fn a_refused_commit_fails_only_the_member_that_caused_it<DB: Db>(engine: Engine) {
    let (_cluster, service) = start::<DB>(engine, WrapOptions::new()).await;
    let cap = "create function cap() returns trigger language plpgsql
                 as 'begin if new.balance > 500 then raise exception ''over the cap''; end if; return null; end';
               create constraint trigger cap after update on account initially deferred for each row execute function cap()";
    service.db.run(cap).await;
    // The first has the trigger seen, and the second has its calls trusted.
    for _ in 0..2 {
        service.add(1, 0).await.unwrap();
    }
    let run = async |id: u32| {
        service.add(id, if id.is_multiple_of(10) { 1000 } else { 1 }).await.map_err(|error| error.to_string())
    };
    for (id, answer) in (1..).zip(join_all((1..=ROWS).map(run)).await) {
        let is_capped = answer.as_ref().map_err(|error| error.contains("over the cap"));
        assert_eq!(is_capped, if id % 10 == 0 { Err(true) } else { Ok(&()) }, "row {id}: {answer:?}");
    }
}

async fn each_rollback_s_trigger_reads_only_its_own_session<DB: Db>(engine: Engine) {
    let (_cluster, service) = start::<DB>(engine, WrapOptions::new()).await;
    let stamp = "alter table account add column who text;
                 create function stamp() returns trigger language plpgsql
                   as 'begin new.who := current_setting(''app.who'', true); return new; end';
                 create trigger stamp before update on account for each row execute function stamp()";
    service.db.run(stamp).await;
    let open = begin_all(&service).await;
    for (id, one) in (1_u32..).zip(&open) {
        let who = if id.is_multiple_of(2) { "ann" } else { "" };
        let work = async {
            let mut local = service.pool.begin().await?;
            execute(&mut *local, &format!("select set_config('app.who', '{who}', true)")).await?;
            execute(&mut *local, &add(id, 1)).await?;
            anyhow::Ok(local.commit().await?)
        };
        one.scope(work).await.unwrap();
    }
    join_all(open.into_iter().map(GlobalTransaction::rollback)).await.into_iter().for_each(Result::unwrap);
    let wrong = "select id from account where (who is not distinct from 'ann') <> (id % 2 = 0)";
    assert_eq!(service.db.rows(wrong).await, "");
}

async fn rollbacks_that_wait_for_a_counter_never_hold_up_its_holder<DB: Db>(engine: Engine) {
    let (_cluster, service) = start::<DB>(engine, WrapOptions::new().counter("account.balance")).await;
    let mut open = begin_all(&service).await;
    let holder = open.pop().unwrap();
    for one in &open {
        one.scope(service.add(1, 1)).await.unwrap();
    }
    let mut local = service.pool.begin().await.unwrap();
    holder.scope(execute(&mut *local, &add(1, 1))).await.unwrap();
    let goes_on = async {
        // Phase two has five connections. By now the service must also ask the server about itself again.
        let waiting = "select count(*) from pg_stat_activity where datname = current_database()
                       and wait_event_type = 'Lock' and query_start < now() - interval '1.5 s'";
        rescind_tests::eventually("the rollbacks wait", async || service.db.number(waiting).await >= 5).await;
        execute(&mut *local, &add(2, 1)).await.unwrap();
        assert_eq!(service.db.number(waiting).await, 5, "it had to wait until rollbacks timed out");
        local.commit().await.unwrap();
    };
    tokio::join!(join_all(open.into_iter().map(GlobalTransaction::rollback)), holder.scope(goes_on));
    holder.commit().await.unwrap();
    service.db.drained().await;
    assert_eq!(
        service.db.rows("select id, balance from account where balance <> 100 order by id").await,
        "1 101, 2 101"
    );
}
