//! Plain connections that work beside a statement while it runs. Its images must hold its own change, all of
//! it, and nobody else's.

use std::{cell::Cell, time::Duration};

use futures_util::future::join_all;
use rescind_tests::{Engine, Output, Shell, Statement, on_engines, on_every_engine, on_every_server};

use crate::stage::Stage;

on_every_server!(
    an_image_holds_what_was_committed_while_it_waited,
    a_row_that_appears_midway_is_never_changed_unlogged,
    an_old_snapshot_yields_no_image,
    generated_keys_are_told_from_a_bystanders,
    a_database_deadlock_lets_nothing_commit_unlogged,
);
on_every_engine!(racing_services_undo_once);
on_engines!([postgres newest_postgres] a_local_commit_after_a_failed_statement_is_an_error);

/// The test's own connection holds `theirs` uncommitted until `ours` is blocked on it.
async fn blocked_by(stage: &Stage, shell: &mut Shell, theirs: &str, ours: &str) -> Output {
    stage.db.run(&format!("begin; {theirs}")).await;
    shell.send_sql(ours, &[]).await;
    let early = shell.poll::<Output>(Duration::from_millis(300)).await;
    assert!(early.is_none(), "{ours} did not wait for {theirs}: {early:?}");
    stage.db.run("commit").await;
    shell.output().await.unwrap_or_else(|failure| panic!("{ours}: {failure:?}"))
}

async fn an_image_holds_what_was_committed_while_it_waited(engine: Engine) {
    let stage = Stage::with_items(engine, &[]).await;
    let mut shell = stage.shell(&[]).await;
    stage.assert_undone(&mut shell, "delete from item").await;
    let upsert = |id| {
        let clause = engine.pick(
            "on conflict (id) do update set qty = item.qty + 1",
            "on duplicate key update qty = qty + 1",
            "",
        );
        format!("insert into item values ({id}, 'ours', 0) {clause}")
    };
    let ignore = engine.pick(
        "insert into item values (5, 'ours', 0) on conflict do nothing",
        "insert ignore into item values (5, 'ours', 0)",
        "",
    );
    let raise = "update item set qty = qty + 100 where id = 1";

    for (theirs, ours, left) in [
        (raise, "update item set qty = qty + 1 where id = 1", "110, 20, 30"),
        (raise, "delete from item where sku = 'bolt'", "210, 20, 30"),
        (raise, &upsert(1), "310, 20, 30"),
        (raise, "update item set qty = 0 where qty = 310", "410, 20, 30"),
        ("insert into item values (4, 'theirs', 40)", &upsert(4), "410, 20, 30, 40"),
        ("insert into item values (5, 'theirs', 50)", ignore, "410, 20, 30, 40, 50"),
        ("delete from item where id = 5", &upsert(5), "410, 20, 30, 40"),
        (
            "update item set id = 9 where id = 4",
            "update item set qty = 0 where sku = 'theirs'",
            "410, 20, 30, 40",
        ),
    ] {
        shell.begin().await;
        blocked_by(&stage, &mut shell, theirs, ours).await;
        shell.op("rollback").await;
        assert_eq!(stage.db.rows("select qty from item order by id").await, left, "{ours} beside {theirs}");
    }
}

async fn a_row_that_appears_midway_is_never_changed_unlogged(engine: Engine) {
    let children = [
        "create table part (id integer primary key, item integer, foreign key (item) references item (id) on delete cascade)",
        "insert into part values (1, 3)",
    ];
    let stage = Stage::with_items(engine, &children).await;
    // MySQL's locking reads leave gaps open only at READ COMMITTED.
    let level = engine.pick("set session characteristics as", "set session", "");
    let mut shell =
        stage.shell(&["--on-connect", &format!("{level} transaction isolation level read committed")]).await;

    // Ours stops at row 3, past the place where the new row then appears.
    for (id, ours) in [(0, "update item set qty = qty + 1"), (-1, "delete from item")] {
        shell.begin().await;
        stage.db.run("begin; select * from item where id = 3 for update").await;
        shell.send_sql(ours, &[]).await;
        assert!(shell.poll::<Output>(Duration::from_millis(300)).await.is_none());
        // If ours holds gap locks after all, this is a deadlock, which either side may lose.
        let late = format!("insert into item values ({id}, 'late', 10); insert into part values ({id}, 3)");
        let kept = stage.db.attempt(Statement::Text(&late)).await.is_ok();
        stage.db.run("commit").await;
        let _ = shell.output().await;
        shell.op("rollback").await;

        let rows = format!(
            "select qty, (select count(*) from part p where p.id = item.id) from item where id in ({id}, 3) order by id"
        );
        assert_eq!(stage.db.rows(&rows).await, if kept { "10 1, 30 0" } else { "30 0" }, "{ours}");
    }
}

async fn an_old_snapshot_yields_no_image(engine: Engine) {
    let stage = Stage::with_items(engine, &[]).await;
    let mut shell = stage.shell(&[]).await;
    shell.begin().await;
    shell.op("local_begin").await;
    shell.sql("select * from item").await;
    stage.db.run("update item set qty = 77, sku = 'theirs'").await;
    let theirs = stage.db.dump().await;
    // The first leaves its row as it is, so MySQL goes on showing the snapshot's version.
    shell.sql("update item set qty = 77 where id = 1").await;
    shell.sql("update item set qty = qty + 1 where id = 2").await;
    shell.sql("delete from item where id = 3").await;
    shell.op("local_commit").await;
    shell.op("rollback").await;
    stage.db.dump().await.assert_same(&theirs);
}

async fn generated_keys_are_told_from_a_bystanders(engine: Engine) {
    let event = format!(
        "create table event (id {} primary key, who varchar(9))",
        engine.pick("serial", "integer auto_increment", "")
    );
    let stage = Stage::with_items(engine, &[&event]).await;
    let mut shell = stage.shell(&[]).await;
    let (done, theirs) = (Cell::new(false), Cell::new(0));
    let bystander = async {
        while !done.get() && theirs.get() < 20_000 {
            stage.db.run("insert into event (who) values ('theirs')").await;
            theirs.update(|count| count + 1);
        }
    };
    let ours = async {
        for _ in 0..10 {
            shell.begin().await;
            shell
                .sql("insert into event (who) select 'ours' from item a, item b, item c, item d, item e")
                .await;
            shell
                .sql("insert into event (id, who) values (default, 'ours'), (-1, 'ours'), (default, 'ours')")
                .await;
            shell.op("rollback").await;
        }
        done.set(true);
    };
    tokio::join!(bystander, ours);
    assert_eq!(
        stage.db.rows("select who, count(*) from event group by who").await,
        format!("theirs {}", theirs.get())
    );
}

/// After MySQL's deadlock error, a plain connection's later statements commit one by one.
async fn a_database_deadlock_lets_nothing_commit_unlogged(engine: Engine) {
    let stage = Stage::with_items(engine, &[]).await;
    let start = stage.db.dump().await;
    let mut shells = [stage.shell(&[]).await, stage.shell(&[]).await];
    for (shell, id) in shells.iter_mut().zip([1, 2]) {
        shell.begin().await;
        shell.op("local_begin").await;
        shell.sql(&format!("update item set qty = 0 where id = {id}")).await;
    }
    let crossings = shells.iter_mut().zip([2, 1]).map(async |(shell, id)| {
        let crossed = shell.try_sql(&format!("update item set qty = 1 where id = {id}"), &[]).await.is_ok();
        let _ = shell.try_sql(&format!("insert into item values ({id}0, 'after', 0)"), &[]).await;
        let committed = shell.try_op("local_commit").await.is_ok();
        shell.op("rollback").await;
        (crossed, committed)
    });
    let outcomes = join_all(crossings).await;
    assert!(outcomes.contains(&(false, false)), "one must lose, and be told: {outcomes:?}");
    stage.db.dump().await.assert_same(&start);
}

async fn racing_services_undo_once(engine: Engine) {
    let mut stage = Stage::with_items(engine, &[]).await;
    let flags = ["--counter", "item.qty"];
    let (mut first, _second) = (stage.shell(&flags).await, stage.shell(&flags).await);
    first.begin().await;
    first.sql("update item set qty = qty - 3 where id = 1").await;

    // The undo is stuck behind this lock while the coordinator restarts, and so hands it out again.
    stage.db.run(engine.pick("begin", "begin", "begin immediate")).await;
    stage.db.run("update item set sku = 'held' where id = 1").await;
    first.send_line(br#"{"op":"rollback"}"#).await;
    for _ in 0..2 {
        assert!(first.poll::<Output>(Duration::from_millis(700)).await.is_none());
        stage.cluster.restart(0).await;
    }
    stage.db.run("commit").await;
    first.reply().await.unwrap();
    stage.db.drained().await;
    assert_eq!(stage.db.rows("select sku, qty from item where id = 1").await, "held 10");
}

/// Plain sqlx says Ok here, though the server rolled back.
async fn a_local_commit_after_a_failed_statement_is_an_error(engine: Engine) {
    let stage = Stage::with_items(engine, &[]).await;
    let (mut shell, start) = (stage.shell(&[]).await, stage.db.dump().await);
    shell.begin().await;
    shell.op("local_begin").await;
    shell.sql("update item set qty = 0").await;
    shell.try_sql("select 1 / 0", &[]).await.unwrap_err();
    shell.try_op("local_commit").await.unwrap_err();
    shell.op("rollback").await;
    stage.db.dump().await.assert_same(&start);
}
